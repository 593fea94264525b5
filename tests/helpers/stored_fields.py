"""Each operator's serialized plugin fields at opset 1, kept with inputs and expected results.

Engines in the field hold these bytes, so an entry never changes. Running this module
adds those of new operators.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

PATH = Path(__file__).parents[1] / "stored" / "plugin_fields.jsonl"


def encode(named_arrays):
    return [[name, x.dtype.name, list(x.shape), x.tobytes().hex()] for name, x in named_arrays]


def _decode(entries):
    return [
        (name, np.frombuffer(bytes.fromhex(data), dtype).reshape(shape))
        for name, dtype, shape, data in entries
    ]


def _entries():
    return {entry["op"]: entry for entry in map(json.loads, PATH.read_text().splitlines())}


OPS = sorted(_entries())


def load(op):
    """The fields, the inputs and the expected outputs."""
    entry = _entries()[op]
    inputs, outputs = ([x for _, x in _decode(entry[key])] for key in ("inputs", "outputs"))
    return _decode(entry["fields"]), inputs, outputs


def _new_entry(op):
    """Of the operator's smallest cases, the one with the most attributes."""
    from cases import CASES
    from plugin_host import BUILD, Plugin, parser_fields

    cases = [c for c in CASES if c.op == op.name and np.prod(c.shape) >= 20]
    cases.sort(key=lambda case: np.prod(case.shape))
    case = replace(max(cases[:3], key=lambda case: len(case.attributes)), type="f32")
    return {
        "op": op.name,
        "fields": encode(Plugin("cpp", op.name, parser_fields(case.attributes), BUILD).serialize()),
        "inputs": encode(zip((port.name for port in op.inputs), case.inputs, strict=False)),
        "outputs": encode(zip((port.name for port in op.outputs), case.expected, strict=False)),
    }


if __name__ == "__main__":
    from cases import UNFUSED_OPS
    from unpool import native

    with PATH.open("a") as file:
        for name in sorted(set(UNFUSED_OPS) - _entries().keys()):
            print(json.dumps(_new_entry(native.table()[name])), file=file)

"""Rewrite the reference at the end of operators.md from the kernels' operator table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from unpool import native

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- The rest is written by make_operators.py. -->\n"


def _ports(ports: Sequence[native.Port]) -> str:
    return ", ".join(f"`{port.name}`" + " (optional)" * port.optional for port in ports)


def _attribute_table(attributes: dict[str, native.AttributeInfo]) -> Iterator[str]:
    yield "\n| attribute | kind | meaning |\n| --- | --- | --- |"
    for name, info in attributes.items():
        yield f"| `{name}` | {info.kind.name.lower()} | {info.doc} |"


def _reference() -> Iterator[str]:
    ops = [
        op
        for op in native.table().values()
        if op.kind in (native.OpKind.PLAIN, native.OpKind.FUSED)
    ]
    common = {k: v for k, v in ops[0].attributes.items() if all(k in op.attributes for op in ops)}
    yield "\nEvery operator has these attributes:"
    yield from _attribute_table(common)
    described: dict[native.AttributeInfo, str] = {}
    for op in ops:
        types = ", ".join(ir.DataType(dtype).numpy().name for dtype in op.dtypes)
        yield f"\n### {op.name}\n\n{op.doc}\n"
        yield f"- Inputs: {_ports(op.inputs)}. Outputs: {_ports(op.outputs)}.\n- Types: {types}."
        own = {k: v for k, v in op.attributes.items() if k not in common}
        earlier: dict[str, list[str]] = {}
        for name in [name for name, info in own.items() if info in described]:
            earlier.setdefault(described[own.pop(name)], []).append(f"`{name}`")
        yield from (f"- As in {first}: {', '.join(names)}." for first, names in earlier.items())
        if own:
            yield from _attribute_table(own)
            described |= dict.fromkeys(own.values(), op.name)


def page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(_reference()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

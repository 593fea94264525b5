"""What `export` and `convert` were asked to replace, and what they did."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from unpool import native
from unpool.errors import UnpoolError, printable

TARGETS = ("default", "portable")
PRECISIONS = ("float32", "float16", "bfloat16", "int8")
_CHANGED_KEY = "unpool.changed_results"
_NAMES_SHOWN = 3
_IRREGULAR = {"IndexedMaxPool": "max_pool", "IndexedUnpool": "max_unpool"}


@cache
def _family_names() -> dict[str, str]:
    """A family is named after its forward operator, and holds that one's gradient too."""
    names = {}
    for op in native.table():
        if not native.is_optimized_form(op):
            forward = op.removesuffix("Grad")
            family = _IRREGULAR.get(forward) or re.sub("(?<=.)(?=[A-Z])", "_", forward).lower()
            names[op] = names[family] = family
    return names


def family_of(name: str) -> str:
    """Return the family that a family or operator name stands for, or raise UnpoolError."""
    names = _family_names()
    if not isinstance(name, str) or name not in names:
        choices = ", ".join(dict.fromkeys(names.values()))
        raise UnpoolError(f"there is no family {name!r}; choose from {choices}")
    return names[name]


def families(ops: str | Iterable[str] | None) -> frozenset[str]:
    """Return the families that an `ops=` argument selects. None selects all."""
    if ops is None:
        return frozenset(_family_names().values())
    names = ops if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    return frozenset(map(family_of, names))


def check_target(target: str | None) -> str:
    """Return the name of the target that a `target=` argument selects."""
    if target is not None and target not in TARGETS:
        raise UnpoolError(f"there is no target {target!r}; choose from {', '.join(TARGETS)}")
    return target or TARGETS[0]


class Replaced(NamedTuple):
    """A node that was replaced. `op_type` is what stands there now."""

    family: str
    node_name: str
    op_type: str


class Left(NamedTuple):
    """A node that looks like one of our operators but stays, and why."""

    family: str
    node_name: str
    reason: str


class Changed(NamedTuple):
    """A replaced node that the exporter wrote wrongly, so that the result changes on purpose."""

    family: str
    node_name: str
    reason: str


def changed_results(model: ir.Model) -> list[Changed]:
    """Return the changes of result that conversions have recorded in a model's metadata."""
    try:
        entries = json.loads(model.metadata_props.get(_CHANGED_KEY, "[]"))
        return [Changed(*(str(entry[key]) for key in Changed._fields)) for entry in entries]
    except (ValueError, TypeError, KeyError):  # another tool has rewritten the entry
        return []


def record_changed_results(model: ir.Model, changes: Iterable[Changed]) -> None:
    """Add to the changes that `changed_results` will find in this model."""
    if entries := [entry._asdict() for entry in (*changed_results(model), *changes)]:
        model.metadata_props[_CHANGED_KEY] = json.dumps(entries)


@dataclass
class Report:
    """What `export` or `convert` did. `str(report)` is a summary for people.

    Attributes:
        replaced: The nodes that were replaced.
        left: The nodes that stay, each with the reason.
        changed: Those replaced nodes whose result is no longer the original file's.
        kept: For the portable target, how many standard nodes stay because TensorRT takes them.
        notes: Further things that were done, such as a change of precision.
        data_file: The file of external weights that was written, if any.
    """

    replaced: list[Replaced] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    changed: list[Changed] = field(default_factory=list)
    kept: int = 0
    notes: list[str] = field(default_factory=list)
    data_file: Path | None = None

    def add_replaced(self, family: str, node_name: str | None, op_type: str) -> None:
        self.replaced.append(Replaced(family, node_name or "", op_type))

    def add_left(self, family: str, node_name: str | None, reason: str) -> None:
        self.left.append(Left(family, node_name or "", reason))

    def to_json(self) -> str:
        """Return the whole report as a JSON object with the attributes' names as keys."""
        lists = {"replaced": self.replaced, "left": self.left, "changed": self.changed}
        entries = {key: [entry._asdict() for entry in each] for key, each in lists.items()}  # type: ignore[attr-defined]
        data_file = self.data_file and str(self.data_file)
        others = {"kept": self.kept, "notes": self.notes, "data_file": data_file}
        return json.dumps(entries | others, indent=2)

    def __str__(self) -> str:
        counts = Counter((entry.family, entry.op_type) for entry in self.replaced)
        lines = [f"replaced {len(self.replaced)}, left {len(self.left)}"]
        lines += [f"  {family}: {n} -> {op_type}" for (family, op_type), n in counts.items()]
        lines += _grouped("left", self.left) + _grouped("CHANGED THE RESULT of", self.changed)
        if self.kept:
            lines.append(f"  standard nodes that TensorRT takes as they are: {self.kept}")
        return "\n".join(map(printable, lines + self.notes))


def _grouped(verb: str, entries: Iterable[tuple[str, str, str]]) -> list[str]:
    """Return one line for all the entries of a family that have the same reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for family, name, reason in entries:
        groups.setdefault((family, reason), []).append(f"'{name}'")
    lines = []
    for (family, reason), names in groups.items():
        shown = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
        nodes = shown if len(names) == 1 else f"{len(names)} nodes ({shown})"
        lines.append(f"  {family}: {verb} {nodes}: {reason}")
    return lines

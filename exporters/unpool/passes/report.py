"""What `export` and `convert` were asked to replace, and what they did."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from unpool import native
from unpool.errors import UnpoolError, printable

TARGETS = ("default", "portable")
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
    """The family that a family or operator name stands for."""
    names = _family_names()
    if not isinstance(name, str) or name not in names:
        choices = ", ".join(dict.fromkeys(names.values()))
        raise UnpoolError(f"there is no family {name!r}; choose from {choices}")
    return names[name]


def families(ops: str | Iterable[str] | None) -> frozenset[str]:
    """The families that an `ops=` argument selects. None selects all."""
    if ops is None:
        return frozenset(_family_names().values())
    names = ops if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    return frozenset(map(family_of, names))


def check_target(target: str | None) -> str:
    """The name of the target that a `target=` argument selects."""
    if target is not None and target not in TARGETS:
        raise UnpoolError(f"there is no target {target!r}; choose from {', '.join(TARGETS)}")
    return target or TARGETS[0]


class Replaced(NamedTuple):
    family: str
    node_name: str
    op_type: str  # what stands there now


class Left(NamedTuple):
    family: str
    node_name: str
    reason: str


@dataclass
class Report:
    replaced: list[Replaced] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    def add_replaced(self, family: str, node_name: str | None, op_type: str) -> None:
        self.replaced.append(Replaced(family, node_name or "", op_type))

    def add_left(self, family: str, node_name: str | None, reason: str) -> None:
        self.left.append(Left(family, node_name or "", reason))

    def to_json(self) -> str:
        return json.dumps(
            {
                "replaced": [entry._asdict() for entry in self.replaced],
                "left": [entry._asdict() for entry in self.left],
            },
            indent=2,
        )

    def __str__(self) -> str:
        counts = Counter((entry.family, entry.op_type) for entry in self.replaced)
        lines = [f"replaced {len(self.replaced)}, left {len(self.left)}"]
        lines += [f"  {family}: {n} -> {op_type}" for (family, op_type), n in counts.items()]
        lines += [f"  {family}: left '{name}': {reason}" for family, name, reason in self.left]
        return "\n".join(map(printable, lines))

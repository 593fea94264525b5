"""What `verify` found."""

from dataclasses import dataclass, field
from typing import NamedTuple

from unpool.errors import printable
from unpool.parity.comparison import Difference
from unpool.parity.flips import Flips


class Output(NamedTuple):
    name: str
    tolerance: float
    difference: Difference  # from the reference as it is
    settled: Difference | None = None  # from the reference with the same near-ties

    @property
    def verdict(self) -> str:
        if self.difference.agrees:
            return "ok"
        return "near-tie" if self.settled and self.settled.agrees else "MISMATCH"


@dataclass
class Check:
    """One back end on one set of inputs."""

    backend: str
    shapes: str
    outputs: list[Output] = field(default_factory=list)
    flips: list[Flips] = field(default_factory=list)
    failure: str = ""  # why there are no outputs to compare
    node: str | None = None  # the name of the first node that diverges
    diagnosis: str = ""

    def __bool__(self) -> bool:
        return not self.failure and all(output.verdict != "MISMATCH" for output in self.outputs)


@dataclass
class Result:
    """True if something was compared and nothing mismatched."""

    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        compared = any(o.difference.compared for check in self.checks for o in check.outputs)
        return compared and all(self.checks)

    def __str__(self) -> str:
        lines = []
        for name in dict.fromkeys(o.name for check in self.checks for o in check.outputs):
            rows = [
                _row(check, o) for check in self.checks for o in check.outputs if o.name == name
            ]
            lines += [f"output '{name}'", *_table([_HEADINGS, *rows])]
        for check in self.checks:
            if remarks := [*map(str, check.flips), *filter(None, (check.failure, check.diagnosis))]:
                lines += [f"{check.backend}, {check.shapes}:", *(f"  {line}" for line in remarks)]
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join(map(printable, [*lines, self._verdict()]))

    def _verdict(self) -> str:
        if failed := sum(not check for check in self.checks):
            return f"FAILED: {failed} of {len(self.checks)} checks"
        if not self:
            return "FAILED: there was no element to compare"
        ties = sum(bool(check.flips) for check in self.checks)
        but = f", {ties} of them once near-ties are settled alike" if ties else ""
        return f"passed: {len(self.checks)} of {len(self.checks)} checks{but}"


_HEADINGS = ("back end", "inputs", "tolerance", "max error", "beyond it", "verdict")


def _row(check: Check, output: Output) -> tuple[str, ...]:
    difference, verdict = output.difference, output.verdict
    if verdict == "near-tie" and output.settled:
        verdict += f": max error {output.settled.largest:.2g} with the same indices"
    elif difference.fault:
        verdict += f": {difference.fault}"
    return (
        check.backend,
        check.shapes,
        f"{output.tolerance:g}" if output.tolerance else "exact",
        f"{difference.largest:.2g}" if difference.compared else "-",
        f"{difference.wrong:,} of {difference.compared:,}",
        verdict,
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

"""What `verify` found, as objects, text and JSON."""

import json
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from unpool.errors import printable
from unpool.parity.comparison import Difference
from unpool.parity.near_ties import Flips


class Output(NamedTuple):
    """The comparison of one output."""

    name: str
    exact: bool  # whether it had to be equal bit for bit
    difference: Difference  # from the reference as it is
    settled: Difference | None = None  # from the reference with the model's near-ties

    @property
    def deciding(self) -> Difference:
        """The difference on which the verdict rests."""
        return self.settled or self.difference

    @property
    def tolerance(self) -> float:
        """The absolute error that was allowed where the error is largest."""
        return self.deciding.allowed

    @property
    def verdict(self) -> str:
        if not self.deciding.agrees:
            return "MISMATCH"
        return "ok" if self.difference.agrees else "near-tie"


@dataclass
class Check:
    """One back end on one set of inputs. True unless it found a mismatch."""

    backend: str
    shapes: str
    precision: str = ""  # whose rounding was allowed for
    outputs: list[Output] = field(default_factory=list)
    flips: list[Flips] = field(default_factory=list)
    failure: str = ""  # why there are no outputs to compare
    node: str | None = None  # the name of the first node that diverges
    diagnosis: str = ""
    original_at_fault: bool = False  # the only difference is one that `convert` made on purpose

    def __bool__(self) -> bool:
        return not self.failure and all(output.verdict != "MISMATCH" for output in self.outputs)


@dataclass
class Result:
    """All checks of one call of `verify`. True if something was compared and nothing mismatched."""

    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        compared = any(o.difference.compared for check in self.checks for o in check.outputs)
        return compared and all(self.checks)

    @property
    def original_at_fault(self) -> bool:
        """Whether there are mismatches, and `convert` made all of them to repair the reference."""
        failed = [check for check in self.checks if not check]
        return bool(failed) and all(check.original_at_fault for check in failed)

    def to_dict(self) -> dict[str, object]:
        """Return the result in the form of `to_json`. An infinite error is None."""
        checks = [
            vars(check)
            | {
                "passed": bool(check),
                "outputs": [_described(output) for output in check.outputs],
                "flips": [flips._asdict() for flips in check.flips],
            }
            for check in self.checks
        ]
        summary = {"passed": bool(self), "original_at_fault": self.original_at_fault}
        return summary | {"checks": checks, "notes": self.notes}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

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
        total, failed = len(self.checks), sum(not check for check in self.checks)
        if self.original_at_fault:
            return f"DIFFERENT: {failed} of {total} checks, and the original is at fault"
        if failed:
            return f"FAILED: {failed} of {total} checks"
        if not self:
            return "FAILED: there was no element to compare"
        ties = sum(bool(check.flips) for check in self.checks)
        return f"passed: {total} of {total} checks" + (f", {ties} with near-ties" if ties else "")


def _described(output: Output) -> dict[str, object]:
    compared, wrong, largest, allowed, fault = output.deciding
    return {
        "name": output.name,
        "verdict": output.verdict,
        "exact": output.exact,
        "compared": compared,
        "wrong": wrong,
        "max_error": largest if math.isfinite(largest) else None,
        "allowed": allowed if math.isfinite(allowed) else None,
        "fault": fault,
    }


_HEADINGS = ("back end", "inputs", "rounding", "max error", "allowed there", "wrong", "verdict")


def _row(check: Check, output: Output) -> tuple[str, ...]:
    difference, verdict = output.deciding, output.verdict
    if verdict == "near-tie":
        verdict += f": {output.difference.largest:.2g} off with the reference's own indices"
    elif difference.fault:
        verdict += f": {difference.fault}"
    return (
        check.backend,
        check.shapes,
        "exact" if output.exact else check.precision,
        f"{difference.largest:.2g}" if difference.compared else "-",
        f"{difference.allowed:.2g}" if difference.compared else "-",
        f"{difference.wrong:,} of {difference.compared:,}",
        verdict,
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

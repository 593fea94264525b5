"""Measurements as Markdown tables, printed as they arrive."""

import statistics
from collections.abc import Iterable, Sequence

from unpool.bench.operators import Measurement


def _line(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.{int(microseconds < 100)}f}"


def print_table(
    measurements: Iterable[Measurement], peers: Sequence[str], copy_rate: float | None = None
) -> list[Measurement]:
    """With a copy rate, in bytes per microsecond, the table has the floor too."""
    floor = ["floor", "unpool / floor"] if copy_rate else []
    heads = ["what", "shape", "type", *floor, "unpool", *peers, "best peer / unpool"]
    _line(*heads)
    _line(*["---"] * len(heads))
    seen = []
    for m in measurements:
        seen.append(m)
        ours, others = m.times["unpool"], [m.times.get(peer) for peer in peers]
        best = min(filter(None, others), default=None)
        if copy_rate:
            floor = [_time(m.bytes / copy_rate), f"{ours * copy_rate / m.bytes:.2f}"]
        dtype = m.dtype + ", channels last" * (m.layout == "channels_last")
        gain = f"{best / ours:.2f}" if best else "-"
        _line(m.name, m.shape, dtype, *floor, *map(_time, [ours, *others]), gain)
    return seen


def print_means(measurements: Sequence[Measurement], peers: Sequence[str], rate: float) -> None:
    for layout in dict.fromkeys(m.layout for m in measurements):
        rows = [m for m in measurements if m.layout == layout]
        gaps = [m.times["unpool"] * rate / m.bytes for m in rows]
        mean = statistics.geometric_mean(gaps)
        print(f"\n{layout}: over the floor, geometric mean {mean:.2f}, worst {max(gaps):.2f}")
        for peer in peers:
            if gains := [m.times[peer] / m.times["unpool"] for m in rows if peer in m.times]:
                print(
                    f"  {peer} / unpool over {len(gains)} rows: geometric mean "
                    f"{statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}"
                )

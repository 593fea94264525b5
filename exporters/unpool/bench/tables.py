"""Measurements as Markdown tables, printed as they arrive."""

import statistics
from collections.abc import Iterable, Sequence

from unpool.bench.networks import ModelTimes
from unpool.bench.operators import Measurement
from unpool.bench.portable import PortableTimes


def _line(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _head(*titles: str) -> None:
    _line(*titles)
    _line(*["---"] * len(titles))


def _ratio(top: float | None, bottom: float) -> str:
    return "-" if top is None else f"{top / bottom:.2f}"


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.{int(microseconds < 100)}f}"


def print_table(
    measurements: Iterable[Measurement], peers: Sequence[str], copy_rate: float
) -> list[Measurement]:
    """Print and return measurements of operators. The copy rate is in bytes per microsecond."""
    _head(
        "what", "shape", "type", "floor", "unpool / floor", "unpool", *peers, "best peer / unpool"
    )
    seen = []
    for m in measurements:
        seen.append(m)
        ours, others = m.times["unpool"], [m.times.get(peer) for peer in peers]
        floor, best = m.bytes / copy_rate, min(filter(None, others), default=None)
        dtype = m.dtype + ", channels last" * (m.layout == "channels_last")
        times = map(_time, [ours, *others])
        _line(m.name, m.shape, dtype, _time(floor), _ratio(ours, floor), *times, _ratio(best, ours))
    return seen


def print_times(measurements: Iterable[Measurement], peers: Sequence[str]) -> list[Measurement]:
    """Print and return measurements that have no memory floor to compare with."""
    _head("what", "shape", "unpool", *peers)
    seen = []
    for m in measurements:
        seen.append(m)
        _line(m.name, m.shape, *(_time(m.times.get(each)) for each in ("unpool", *peers)))
    print()
    _print_gains([m.times for m in seen], peers)
    return seen


def print_models(measurements: Iterable[ModelTimes], peers: Sequence[str]) -> list[ModelTimes]:
    """Print and return measurements of whole models, and then each setting's geometric means."""
    outside = "outside convolutions: unpool, torch.compile"
    _head(
        "model",
        "one sample",
        "setting",
        "unpool",
        *peers,
        outside,
        "error / PyTorch's",
        "start-up, s",
    )
    seen = []
    for m in measurements:
        seen.append(m)
        ours = m.times["unpool"]
        others = (
            f"{_time(m.times[p])} ({m.times[p] / ours:.2f}x)" if p in m.times else "-"
            for p in peers
        )
        rest = ", ".join(map(_time, m.outside_convolutions.values())) or "-"
        _line(
            m.name,
            m.shape,
            m.setting,
            _time(ours),
            *others,
            rest,
            _ratio(m.error_ratio, 1),
            f"{m.start_up:.1f}",
        )
    for setting in dict.fromkeys(m.setting for m in seen):
        print(f"\n{setting}:")
        _print_gains([m.times for m in seen if m.setting == setting], peers)
    return seen


def print_portable(measurements: Iterable[PortableTimes]) -> list[PortableTimes]:
    """Print and return measurements of portable files. A dash marks an unchanged stock file."""
    _head("model", "setting", "stock", "from stock / stock", "from ours / stock")
    seen = []
    for m in measurements:
        seen.append(m)
        ratios = (_ratio(m.times.get(k), m.times["stock"]) for k in ("from stock", "from ours"))
        _line(m.name, m.setting, _time(m.times["stock"]), *ratios)
    return seen


def _print_gains(rows: Sequence[dict[str, float]], peers: Sequence[str]) -> None:
    for peer in peers:
        if gains := [times[peer] / times["unpool"] for times in rows if peer in times]:
            print(
                f"  {peer} / unpool over {len(gains)} rows: geometric mean "
                f"{statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}"
            )


def print_means(measurements: Sequence[Measurement], peers: Sequence[str], rate: float) -> None:
    for layout in dict.fromkeys(m.layout for m in measurements):
        rows = [m for m in measurements if m.layout == layout]
        gaps = [m.times["unpool"] * rate / m.bytes for m in rows]
        mean = statistics.geometric_mean(gaps)
        print(f"\n{layout}: over the floor, geometric mean {mean:.2f}, worst {max(gaps):.2f}")
        _print_gains([m.times for m in rows], peers)

"""Draw operators.svg or models.svg from a file that `unpool bench --json` wrote.

Needs matplotlib.
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Record = dict[str, Any]

MARKS = {
    "pytorch": ("s", "#e69f00"),
    "onnxruntime": ("^", "#cc79a7"),
    "torch.compile": ("D", "#009e73"),
    "unpool": ("o", "#0060b0"),
}


def _chart(rows: list[Record], units: list[float], title: str, label: str) -> Figure:
    """Plot each row's times as multiples of its unit."""
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, (marker, colour) in MARKS.items():
        if timed := [i for i, row in enumerate(rows) if name in row["times"]]:
            ratios = [rows[i]["times"][name] / units[i] for i in timed]
            axes.plot(ratios, timed, marker, color=colour, label=name)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(xscale="log", xlabel=label, title=title)
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 30, 100) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.grid(axis="y", color="0.92")
    axes.legend()
    return figure


def operators_chart(record: Record) -> Figure:
    rows = [r for r in record["rows"] if (r["dtype"], r["layout"]) == ("float16", "channels_first")]
    floors = [row["bytes"] / record["copy_rate"] for row in rows]
    title = f"{record['hardware']}, float16, channels first"
    return _chart(rows, floors, title, "time over the copy floor")


def models_chart(record: Record) -> Figure:
    setting = "float16, batch 8"
    rows = [row for row in record["rows"] if row["setting"] == setting]
    ours = [row["times"]["unpool"] for row in rows]
    return _chart(rows, ours, f"{record['hardware']}, {setting}", "time over unpool's")


if __name__ == "__main__":
    record = json.loads(Path(sys.argv[1]).read_text())
    is_models = "setting" in record["rows"][0]
    chart = models_chart(record) if is_models else operators_chart(record)
    name = "models.svg" if is_models else "operators.svg"
    chart.savefig(Path(__file__).with_name(name), metadata={"Date": None})

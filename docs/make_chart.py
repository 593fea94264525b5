"""Draw operators.svg from the file that `unpool bench --json` wrote. Needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

MARKS = {
    "pytorch": ("s", "#e69f00"),
    "onnxruntime": ("^", "#cc79a7"),
    "torch.compile": ("D", "#009e73"),
    "unpool": ("o", "#0060b0"),
}


def draw(record_path: Path, chart_path: Path) -> None:
    record = json.loads(record_path.read_text())
    rows = [r for r in record["rows"] if (r["dtype"], r["layout"]) == ("float16", "channels_first")]
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    for name, (marker, colour) in MARKS.items():
        timed = [(i, row) for i, row in enumerate(rows) if name in row["times"]]
        gaps = [row["times"][name] * record["copy_rate"] / row["bytes"] for _, row in timed]
        axes.plot(gaps, [i for i, _ in timed], marker, color=colour, label=name)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(xscale="log", xlabel="time over the copy floor")
    axes.set_title(f"{record['hardware']}, float16, channels first")
    axes.set_xticks(ticks := [1, 2, 5, 10, 30, 100], map(str, ticks))
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.grid(axis="y", color="0.92")
    axes.legend()
    figure.savefig(chart_path, metadata={"Date": None})


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(__file__).with_name("operators.svg"))

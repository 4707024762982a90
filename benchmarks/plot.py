"""Draw the main figures of a run: `python benchmarks/plot.py FIGURES.json PICTURE.svg`.

The figures come from `run.py --json FIGURES.json`. It needs matplotlib.
"""

import argparse
import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

SPEED_UP = "times as fast as Gloo"
# The start of a table's title, the column to draw, and the axis's label.
PANELS = [
    ("GPT-2 medium", 1, "ms"),
    ("Llama", 1, "ms"),
    ("BERT", 1, "ms"),
    ("ResNet", 1, "ms"),
    ("Memory at", 1, "peak GiB"),
    ("Clip + step", 1, "ms"),
    ("All-reduce", -1, SPEED_UP),
    ("An fp32 step", 1, "ms"),
    ("A step with clipping on 2 hosts", 1, "ms"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    tables = json.loads(args.figures.read_text())["tables"]
    panels = [(t, *rest) for start, *rest in PANELS for t in tables if t["title"].startswith(start)]
    if not panels:
        parser.error(f"{args.figures} has no table that is drawn; run gpu_step or cpu_step")

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lockstep", "font.size": 9})
    heights = [len(table["rows"]) for table, *_ in panels]
    figure = Figure((7.5, 0.22 * sum(heights) + 0.8 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
    for (axes,), (table, column, label) in zip(grid, panels, strict=True):
        names, values = zip(*((row[0], row[column]) for row in table["rows"]), strict=True)
        colours = ["#1f6fb4" if "lockstep" in n or label == SPEED_UP else "#a0a0a0" for n in names]
        bars = axes.barh(names, values, color=colours)
        axes.bar_label(bars, fmt="%.3g" if max(values) < 100 else "%.0f", padding=3)
        axes.set(title=table["title"], xlabel=label, xlim=(0, 1.1 * max(values)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

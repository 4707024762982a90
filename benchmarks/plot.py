"""Draw the main figures of a run: `python benchmarks/plot.py FIGURES.json PICTURE.svg`.

The figures come from `run.py --json FIGURES.json`. It needs matplotlib.
"""

import argparse
import itertools
import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

OURS, PEERS = "#1f6fb4", "#a0a0a0"
ALONE = ", rank 0 of 8, no network"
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


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    tables = json.loads(args.figures.read_text())["tables"]
    for table in tables:  # Between hosts, bf16 times show the CPU and not the link.
        if "2 hosts" in table["title"]:
            table["rows"] = [row for row in table["rows"] if "fp32" in row[0]]
    panels = [(t, *rest) for start, *rest in PANELS for t in tables if t["title"].startswith(start)]
    if not panels:
        parser.error(f"{args.figures} has no table that is drawn; run gpu_step or cpu_step")

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lockstep", "font.size": 9})
    # Tables with the same contenders stand side by side.
    by_names = itertools.groupby(panels, lambda panel: [row[0] for row in panel[0]["rows"]])
    rows = [(names, list(group)) for names, group in by_names]
    heights = [0.2 * len(names) + 0.7 + 0.3 * (len(group) > 1) for names, group in rows]
    figure = Figure((8.5, sum(heights)), layout="constrained")
    strips = figure.subfigures(len(rows), height_ratios=heights, squeeze=False)
    for (strip,), (names, group) in zip(strips, rows, strict=True):
        (grid,) = strip.subplots(1, len(group), sharey=True, squeeze=False)
        grid[0].invert_yaxis()
        for axes, (table, column, label) in zip(grid, group, strict=True):
            values = [row[column] for row in table["rows"]]
            colours = [OURS if "lockstep" in n or label == SPEED_UP else PEERS for n in names]
            axes.bar_label(axes.barh(names, values, color=colours), fmt=rounded, padding=3)
            title = table["title"].removesuffix(ALONE)
            axes.set_title(title.replace(", ", "\n") if len(group) > 1 else title, fontsize=9)
            axes.set(xlabel=label, xticks=[], xlim=(0, (1.05 + 0.06 * len(group)) * max(values)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        if group[0][0]["title"].endswith(ALONE):
            strip.suptitle(f"A step as{ALONE[1:]}", fontsize=9)
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

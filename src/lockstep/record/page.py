"""`lockstep report --html`: one page that needs no other file, and runs no script."""

import html
import io
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from lockstep._terminal import shown
from lockstep.errors import LockstepError
from lockstep.record.report import Report, Section
from lockstep.record.summary import Summary, median

_MOST_LINES = 8  # More ranks than this are rows of an image.
_MOST_ROWS = 128  # Or a single rank's would be too thin to see.
_BLUE, _RED, _GREY = "#1f6fb2", "#c0392b", "#777777"
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
}
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; color: #222; background: #fff; overflow-wrap: anywhere }}
h1 {{ font-size: 1.4rem }} h2 {{ font-size: 1.1rem; margin-top: 2rem }}
th {{ text-align: left; vertical-align: top; font-weight: normal; color: #666;
  padding-right: 1.5rem; white-space: nowrap }}
svg {{ width: 100%; height: auto; margin-top: 1rem }}
</style></head>
<body><h1>{title}</h1>
{body}
</body></html>
"""


def write(file: Path, folder: Path, report: Report) -> None:
    """Text from the record goes into the page escaped, and never into a plot."""
    notes = [f"<p>{_text(note)}</p>" for note in report.notes]
    body = "\n".join([*notes, *map(_section, report.sections)])
    try:
        file.write_text(_PAGE.format(title=_text(f"The record in {folder}"), body=body), "utf-8")
    except OSError as error:
        raise LockstepError(f"cannot write {shown(file)}: {error.strerror}.") from None


def _text(value: object) -> str:
    return html.escape(shown(value))


def _table(rows: Iterable[tuple[object, object]]) -> str:
    cells = (f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in rows)
    return f"<table>{''.join(cells)}</table>"


def _section(section: Section) -> str:
    return (
        f"<h2>{_text(section.title)}</h2>\n{_table(section.rows)}\n{_plots(section.summary)}\n"
        f"<details><summary>Settings</summary>{_table(section.settings.items())}</details>"
    )


def _plots(model: Summary) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 9.5), layout="constrained")
        axes = figure.subplots(5, sharex=True, height_ratios=[3, 4, 3, 2, 1.5])
        _band(axes[0], model, model.steps.step_ms, "Step time, ms")
        _waiting(axes[1], model)
        _band(axes[2], model, model.grad_norm, "Gradient norm")
        _band(axes[3], model, model.steps.loss_scale, "Loss scale")
        _skips(axes[4], model)
        for plot, launch in itertools.product(axes, model.launches[1:]):
            plot.axvline(launch.start.first_step - 0.5, color=_GREY, linestyle="--", linewidth=0.8)
        axes[-1].set_xlim(model.steps.step[0] - 0.5, model.steps.step[-1] + 0.5)
        axes[-1].set_xlabel("Step. Dashed lines are restarts." if model.launches[1:] else "Step")
        axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        text = io.StringIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=metadata, dpi=144)
    svg = text.getvalue()
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :])  # HTML needs none.


def _binned(model: Summary, values: np.ndarray, reduce: Callable[[np.ndarray], Any]) -> np.ndarray:
    parts = (part[np.isfinite(part)] for part in np.split(values, model.edges[1:-1]))
    return np.array([reduce(part) if len(part) else np.nan for part in parts], dtype=np.float64)


def _borders(model: Summary) -> np.ndarray:
    return np.append(model.steps.step[model.edges[:-1]] - 0.5, model.steps.step[-1] + 0.5)


def _span(model: Summary) -> str:
    """What a bin is, in words. Nothing if it is one step."""
    return f" of each {model.edges[1]} steps" if model.edges[1] > 1 else ""


def _nothing(plot: Axes) -> None:
    plot.text(0.5, 0.5, "none", color=_GREY, ha="center", va="center", transform=plot.transAxes)
    plot.set_yticks([])


def _band(plot: Axes, model: Summary, values: np.ndarray, title: str) -> None:
    """The range of each bin keeps single spikes visible."""
    if not np.isfinite(values).any():
        plot.set_title(title)
        return _nothing(plot)
    plot.set_title(title + f": median and range{_span(model)}" * bool(_span(model)))
    low, middle, high = (_binned(model, values, reduce) for reduce in (np.min, median, np.max))
    plot.stairs(high, _borders(model), baseline=low, fill=True, color=_BLUE, alpha=0.25)
    plot.stairs(middle, _borders(model), baseline=None, color=_BLUE, linewidth=1.2)
    if np.nanmax(high) > 20 * np.nanmin(low) > 0:
        plot.set_yscale("log")
        plot.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        plot.set_ylim(0, 1.1 * np.nanmax(high) or 1)


def _waiting(plot: Axes, model: Summary) -> None:
    span = f", median{_span(model)}" * bool(_span(model))
    plot.set_title(f"Waiting for other ranks, ms a step{span}. A slow rank waits least.")
    ranks = sorted(model.waits)
    waits = np.array([model.waits[rank] for rank in ranks])
    if len(ranks) == 1 or not np.isfinite(waits).any():
        return _nothing(plot)
    top = 1.2 * np.nanpercentile(waits, 98) or 1  # Start-up would flatten all the rest.
    if len(ranks) <= _MOST_LINES:
        for rank, row in zip(ranks, waits, strict=True):
            plot.stairs(row, _borders(model), baseline=None, linewidth=1.2, label=f"rank {rank}")
        plot.set_ylim(0, top)
        plot.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return
    share = -(-len(ranks) // _MOST_ROWS)
    rows = np.fmin.reduceat(waits, np.arange(0, len(ranks), share))
    sides = np.array([*ranks[::share], ranks[-1] + 1]) - 0.5
    mesh = plot.pcolormesh(_borders(model), sides, rows, vmin=0, vmax=top, rasterized=True)
    plot.figure.colorbar(mesh, ax=plot, pad=0.01, label="ms")
    plot.set_ylabel("Rank" + f" (the least of each {share})" * (share > 1))
    plot.yaxis.set_major_locator(MaxNLocator(integer=True))
    plot.invert_yaxis()


def _skips(plot: Axes, model: Summary) -> None:
    plot.set_title("Skipped steps" + f", out{_span(model)}" * bool(_span(model)))
    if not model.skipped.any():
        return _nothing(plot)
    plot.stairs(_binned(model, model.skipped, np.sum), _borders(model), fill=True, color=_RED)
    plot.yaxis.set_major_locator(MaxNLocator(3, integer=True))

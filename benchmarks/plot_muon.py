"""Tune the example's learning rate for AdamW and for Muon, and draw the best run of each.

`python benchmarks/plot_muon.py PICTURE.svg`. It needs matplotlib.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_gpt.py"
RATES = [1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2]
STEPS, WINDOW = 500, 50


def losses(optimizer: str, rate: float) -> np.ndarray:
    """The mean loss over each `WINDOW` steps. Every run sees the same tokens."""
    flags = f"--optimizer {optimizer} --lr {rate} --steps {STEPS} --log-every 1".split()
    output = subprocess.check_output([sys.executable, EXAMPLE, *flags], text=True)
    values = np.array(re.findall(r"loss (\S+)", output), dtype=float)
    means = np.convolve(values, np.ones(WINDOW) / WINDOW, "valid")
    print(f"{optimizer}, lr {rate}: {means[-1]:.3f}", flush=True)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lockstep", "font.size": 9})
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    for name, colour in [("AdamW", "#808080"), ("Muon", "#1f6fb4")]:
        runs = {rate: losses(name.lower(), rate) for rate in RATES}
        best = min(runs, key=lambda rate: runs[rate][-1])
        label = f"{name}, lr {best}: ends at {runs[best][-1]:.2f}"
        axes.plot(range(WINDOW, STEPS + 1, 10), runs[best][::10], color=colour, label=label)
    axes.set(xlabel="step", ylabel=f"training loss in nats a byte, mean of {WINDOW} steps")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

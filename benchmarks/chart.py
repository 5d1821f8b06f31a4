"""The chart of stagejit's speed over the best of its peers."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ratios import STAGED, TORCH, WHOLE, Race


def draw(race: Race, path: Path) -> None:
    figure = Figure(figsize=(7.5, 1.3 + 0.5 * len(race)), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(race))
    for comparison, offset, colour in [(WHOLE, -0.28, "#1f5fa8"), (STAGED, 0.0, "#e8a33d"), (TORCH, 0.28, "#3d9970")]:
        ratios = [comparison.ratio(rows) for rows in race.values()]
        label = comparison.title.replace("`", "")
        bars = axes.barh(places + offset, [x or 0.0 for x in ratios], 0.27, color=colour, label=label)
        axes.bar_label(bars, ["no figure" if x is None else f"{x:.2f}" for x in ratios], padding=3, fontsize=8)
    axes.axvline(1.0, color="0.3", linewidth=1, linestyle="--")
    axes.set_yticks(places, list(race))
    axes.set(xlabel="Times as fast (left of the dashed line, a peer wins)", ylim=(len(race) - 0.4, -0.6))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)

"""Draws runs of compare.py as bars, one panel for each device and unit."""

from pathlib import Path
from typing import Any

COLOURS = {"attnkit": "#d1495b", "FA3": "#00798c", "cuDNN": "#66a182", "FA2": "#8d96a3", "PyTorch": "#8d96a3"}
OTHER_COLOUR = "#edae49"


def draw(runs: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt  # only drawing needs it

    panels = [
        (f"{run['device']}: {unit}", rows)
        for run in runs
        for unit in ("TFLOP/s", "GFLOP/s", "GB/s")
        if (rows := [row for row in run["cases"] if row["unit"] == unit])
    ]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "attnkit", "font.size": 8})
    figure, axes = plt.subplots(len(panels), figsize=(9, 2.1 * len(panels)), layout="constrained", squeeze=False)
    for axis, (title, rows) in zip(axes[:, 0], panels, strict=True):
        labelled = set()
        for place, row in enumerate(rows):
            for n, (name, speed) in enumerate(row["speed"].items()):
                x = place + 0.2 * (n - (len(row["speed"]) - 1) / 2)
                bar = axis.bar(
                    x, speed, 0.19, color=COLOURS.get(name, OTHER_COLOUR), label=None if name in labelled else name
                )
                axis.bar_label(bar, fmt="%.0f", fontsize=6)
                labelled.add(name)
        axis.set_xticks(range(len(rows)), [row["name"] for row in rows])
        axis.set_title(title, loc="left")
        axis.margins(y=0.12)
        axis.spines[["top", "right"]].set_visible(False)
        axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, metadata={"Date": None})

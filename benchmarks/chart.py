"""The in-memory ratios as a picture."""

import matplotlib
from matplotlib.figure import Figure


def draw(ratios, targets, file):
    names = sorted(ratios, key=ratios.get)
    figure = Figure((7, 1 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if ratios[name] >= 1 else "#c8553d" for name in names]
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1, color=colours)
    axes.bar_label(bars, [f"{ratios[name]:.1f}×" for name in names], padding=6, fontsize=8)
    aimed = [name for name in names if targets[name]]
    axes.plot([targets[name] for name in aimed], aimed, "k|", markersize=11, label="our aim")
    axes.set(xscale="log", xlabel="knnpipe's speed over that of the fastest peer that is right")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min(0.8, *ratios.values()) / 1.3, max(ratios.values()) * 1.4)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(file, metadata={"Date": None})

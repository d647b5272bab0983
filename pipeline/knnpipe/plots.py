"""Pictures of scores, drawn with matplotlib, which is optional."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from knnpipe.errors import InputError
from knnpipe.options import PathLike
from knnpipe.voting.scores import MOST_CONFUSION_CLASSES

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MOST_NAMED, _MOST_COUNTED = 60, 15  # classes, for their names and counts to be legible


def check(file: PathLike) -> None:
    """Refuse, before any work, a plot that could not be saved."""
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError('--plot needs matplotlib. Install "knnpipe[plot]".')
    if not str(file).lower().endswith(_FORMATS):
        raise InputError(f"Cannot draw {file}. End its name with one of {', '.join(_FORMATS)}.")
    if not os.path.isdir(folder := os.path.dirname(os.path.expanduser(file)) or "."):
        raise InputError(f"Cannot draw {file}, as there is no folder {folder}. Make it first.")


def check_confusion(class_count: int) -> None:
    """Refuse to plot a confusion matrix that will not be counted."""
    if not 0 < class_count <= MOST_CONFUSION_CLASSES:
        raise InputError(
            f"--plot draws the confusion matrix of 1 to {MOST_CONFUSION_CLASSES:,} classes, but "
            f"there are {class_count:,}. Leave it out."
        )


def _axes(size: tuple[float, float]) -> Any:
    from matplotlib.figure import Figure

    return Figure(size, dpi=150, layout="compressed").subplots()


def draw_tuning(summary: Mapping[str, Any], file: PathLike) -> None:
    """Draw the score against k, with each fold's behind it."""
    axes, results = _axes((6, 4)), summary["results"]
    score, ks = "accuracy" if "accuracy" in results[0] else "rmse", [r["k"] for r in results]
    if "fold_accuracies" in results[0]:
        folds = np.array([result["fold_accuracies"] for result in results], float)
        axes.plot(ks, folds, color="0.8", linewidth=0.8)[0].set_label("each fold")
    axes.plot(ks, np.array([r[score] for r in results], float), marker="o", label="all rows")
    if (best := summary["best_k"]) is not None:
        axes.axvline(best, color="C1", linestyle=":", label=f"best k = {best}")
    axes.set(xlabel="k", ylabel="RMSE" if score == "rmse" else score)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend()
    axes.figure.savefig(os.path.expanduser(file))


def draw_confusion(summary: Mapping[str, Any], file: PathLike) -> None:
    """Draw the confusion matrix."""
    counts, names = np.array(summary["confusion"]), [str(name) for name in summary["classes"]]
    side = min(4 + len(names) / 5, 14)
    axes = _axes((side + 1, side))
    axes.figure.colorbar(axes.imshow(counts, cmap="Blues"), label="test rows")
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= _MOST_NAMED:  # a $ in a name is text, and no formula
        axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    for (row, column), count in np.ndenumerate(counts) if len(names) <= _MOST_COUNTED else ():
        colour = "white" if count > counts.max() / 2 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=8)
    axes.figure.savefig(os.path.expanduser(file))

"""How good predictions are: tallies for some rows, and scores from the sum of those."""

import math
from fractions import Fraction

import numpy as np

from knnpipe.arrays import Array
from knnpipe.tally import Tally
from knnpipe.voting.classes import NO_CLASS, NO_LABEL

MOST_CONFUSION_CLASSES = 1024  # with more, the matrix is left out


def is_right(truth: Array, winners: Array) -> Array:
    """Tell which predictions are right. Making none, or having an unseen class, is wrong."""
    right: Array = (truth == winners) & (winners != NO_CLASS)
    return right


def tally_classes(truth: Array, winners: Array, places: Array, class_count: int) -> Tally:
    """Tally predictions. `places` counts the classes that beat the true one."""
    scored, right = truth != NO_LABEL, is_right(truth, winners)
    predicted, known = scored & (winners != NO_CLASS), truth >= 0
    tally = Tally(
        scored=int(scored.sum()),
        correct=int(right.sum()),
        top5=int((predicted & (places < 5)).sum()),
        hits=np.bincount(truth[right], minlength=class_count),
        actual=np.bincount(truth[known], minlength=class_count),
        predicted=np.bincount(winners[predicted], minlength=class_count),
    )
    if class_count <= MOST_CONFUSION_CLASSES:
        cells = (truth * class_count + winners)[known & predicted]
        tally["confusion"] = np.bincount(cells, minlength=class_count**2).reshape(class_count, -1)
    return tally


def share(part: int, whole: int) -> float | None:
    """Return a fraction, or None if it is of nothing."""
    return int(part) / int(whole) if whole else None


def class_scores(tally: Tally) -> dict[str, float | None]:
    """Return the scores of all classes together."""
    scored = tally["scored"]
    return {
        "accuracy": share(tally["correct"], scored),
        "top5_accuracy": share(tally["top5"], scored),
    }


def scores_by_class(tally: Tally, class_count: int) -> dict[str, Array]:
    """Return precision and recall, NaN where a class was never predicted or never true."""
    hits = tally["hits"] + np.zeros(class_count)
    with np.errstate(invalid="ignore"):
        scores = {"precision": hits / tally["predicted"], "recall": hits / tally["actual"]}
    if class_count <= MOST_CONFUSION_CLASSES:
        scores["confusion"] = tally["confusion"] + np.zeros((class_count, class_count), np.int64)
    return scores


def tally_values(truth: Array, values: Array) -> Tally:
    """Tally (rows, t) predictions against the truth, on the rows that have both."""
    scored = ~(np.isnan(truth) | np.isnan(values)).any(axis=1)
    truth, values, count = truth[scored], values[scored], int(scored.sum())
    if not count:
        return Tally()
    # Summed about the first row and then moved exactly, so that a large offset cancels nothing.
    origin, centred = _exact(truth[0]), truth - truth[0]
    sums, squares = _exact(centred.sum(axis=0)), _exact((centred**2).sum(axis=0))
    return Tally(
        scored=count,
        errors=_exact(((truth - values) ** 2).sum(axis=0)),
        sums=sums + count * origin,
        squares=squares + 2 * origin * sums + count * origin**2,
    )


def _exact(values: Array) -> Array:
    return np.array([Fraction(value) for value in values.tolist()], object)


def value_scores(tally: Tally) -> dict[str, float | None]:
    """Return RMSE and R², each the mean over the targets, as scikit-learn has them."""
    if not (count := tally["scored"]):
        return {"rmse": None, "r2": None}
    errors, spreads = tally["errors"], tally["squares"] - tally["sums"] ** 2 / Fraction(count)
    fits = [
        max(1 - error / spread, -1e300) if spread > 0 else int(error == 0)
        for error, spread in zip(errors, spreads, strict=True)
    ]
    rmse = math.fsum(math.sqrt(error / count) for error in errors) / len(errors)
    return {"rmse": rmse, "r2": math.fsum(fits) / len(fits)}

"""From a run's tally to what it reports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.run.columns import Column
from knnpipe.run.job import Job
from knnpipe.run.searching import SCREENS
from knnpipe.search.choosing import screens_for
from knnpipe.tally import Tally
from knnpipe.voting import scores

Summary = dict[str, Any]


def screen_of(job: Job, tally: Tally) -> str:
    """Name the screen that saw the most pairs, or the one that a search would start with."""
    if job.command in ("vote", "distances"):
        return "none"
    names = [screen.name for screen in screens_for(job.metric)]
    pairs = tally.section(SCREENS)
    return max([*names, *pairs], key=pairs.__getitem__)


def class_arrays(job: Job, tally: Tally) -> dict[str, Array]:
    """Return the arrays of the result that have a row for each class."""
    arrays = {}
    for column in job.columns:
        if column.classes is not None:
            arrays[column.key("classes")] = column.classes.values
            if column.truth is not None:
                by_class = scores.scores_by_class(tally.section(column.name), column.class_count)
                arrays |= {column.key(name): array for name, array in by_class.items()}
    return arrays


def outcome(job: Job, tally: Tally) -> Summary:
    """Return the counts and scores that depend on the inputs and options alone."""
    summary: Summary = {"rows": job.samples, "rows_invalid": tally["invalid"]}
    for column in job.columns:
        own = tally.section(column.name)
        figures: Summary = {}
        if (abstained := own["unpredicted"] - tally["invalid"]) or job.settings.min_confidence:
            figures["rows_abstained"] = abstained
        if column.truth is not None:
            figures |= (scores.value_scores if column.is_regression else scores.class_scores)(own)
        if column.name:
            summary.setdefault("columns", {})[column.name] = figures
        else:
            summary |= figures
    return summary


def with_class_scores(job: Job, summary: Summary, arrays: Mapping[str, Any]) -> Summary:
    """Add the scores by class, as lists, where there are few enough classes to read."""

    def listed(column: Column) -> Summary:
        if column.key("confusion") not in arrays:
            return {}
        found = {name: arrays[column.key(name)][:] for name in ("classes", "confusion")}
        for name in ("precision", "recall"):
            shares = arrays[column.key(name)][:]
            found[name] = np.where(np.isnan(shares), None, shares)
        return {name: array.tolist() for name, array in found.items()}

    if "columns" not in summary:
        return summary | (listed(job.columns[0]) if job.columns else {})
    return summary | {
        "columns": {c.name: summary["columns"][c.name] | listed(c) for c in job.columns}
    }


def tuning(job: Job, tally: Tally) -> Summary:
    """Return each k's score over all held-out rows, and the best k: the smallest, on a tie."""
    results: list[Summary] = []
    for k in job.ks:
        if job.settings.regress:
            results.append({"k": k} | scores.value_scores(tally.section(str(k))))
            continue
        correct, scored = np.atleast_1d(tally[f"{k}/correct"], tally["scored"])
        results.append({"k": k, "accuracy": scores.share(correct.sum(), scored.sum())})
        if len(scored) > 1:
            results[-1]["fold_accuracies"] = list(map(scores.share, correct, scored))
    name, sign = ("rmse", 1) if job.settings.regress else ("accuracy", -1)
    losses = {result["k"]: sign * result[name] for result in results if result[name] is not None}
    best = min(losses, key=losses.__getitem__, default=None)
    return {
        "rows": job.samples,
        "rows_invalid": tally["invalid"],
        "best_k": best,
        "results": results,
    }

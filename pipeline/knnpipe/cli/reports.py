"""Summaries as people read them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from knnpipe.options import Options
from knnpipe.storage.requests import without_credentials

_TITLES = {"accuracy": "Accuracy", "top5_accuracy": "Top-5 accuracy", "rmse": "RMSE", "r2": "R²"}
_MOST_LISTED = 30  # classes; the result has the scores of all


def in_words(summary: Mapping[str, Any], options: Options) -> str:
    """Describe a command's summary."""
    out = without_credentials(str(options.out))
    if options.check:
        return f"{out} is {'up to date' if summary['up_to_date'] else 'missing or out of date'}."
    if options.dry_run:
        return _plan(summary)
    return _tuning(summary) if "best_k" in summary else _outcome(summary, out)


def _plan(summary: Mapping[str, Any]) -> str:
    from dask.utils import format_bytes

    lines = {
        "Search": "{rows:,} test rows in {train_rows:,} train rows of width {width:,}, k = {k:,}",
        "Screen": "{screen}, on {threads:,} thread(s)",
        "Passes": "{passes:,} over the train set, for bands of {band_rows:,} test rows",
        "Tasks": "{tasks:,}, on blocks of {block_rows:,} train rows",
        "Memory": f"{format_bytes(summary['memory'])} at most",
        "Read": f"{format_bytes(summary['bytes_read'])}, as decoded",
        "Written": f"{format_bytes(summary['bytes_written'])}, before compression",
    }
    return "\n".join(f"{title:<8} {line.format(**summary)}" for title, line in lines.items())


def _outcome(summary: Mapping[str, Any], out: str) -> str:
    lines = [f"Wrote {summary['rows']:,} rows to {out} in {summary['seconds']:.1f} s."]
    if invalid := summary.get("rows_invalid"):
        lines.append(f"Rows with NaN, infinity or no data, marked false in `valid`: {invalid:,}")
    for name, scores in summary.get("columns", {"": summary}).items():
        lines += [f"\n{name}"] * bool(name) + list(_scores(scores))
    return "\n".join(lines)


def _scores(scores: Mapping[str, Any]) -> Iterator[str]:
    if abstained := scores.get("rows_abstained"):
        yield f"Valid rows without a prediction: {abstained:,}"
    for name, title in _TITLES.items():
        if scores.get(name) is not None:
            yield f"{title}: {_figure(scores[name])}"
    if scores.get("accuracy") is not None and 0 < len(scores.get("classes", ())) <= _MOST_LISTED:
        columns = scores["classes"], scores["precision"], scores["recall"]
        rows = [
            (_name(name), *map(_figure, shares)) for name, *shares in zip(*columns, strict=True)
        ]
        yield _table([("class", "precision", "recall"), *rows])


def _tuning(summary: Mapping[str, Any]) -> str:
    names = [name for name in _TITLES if name in summary["results"][0]]
    rows = [("k", *(_TITLES[name] for name in names), "")]
    for result in summary["results"]:
        mark = "best" * (result["k"] == summary["best_k"])
        rows.append((str(result["k"]), *(_figure(result[name]) for name in names), mark))
    return _table(rows)


def _name(label: Any) -> str:
    return str(label) if str(label).isprintable() and str(label) else repr(label)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 < abs(value) < 1e6 else f"{value:.3e}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)

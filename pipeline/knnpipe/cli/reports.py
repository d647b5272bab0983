"""Summaries as people read them."""

from collections.abc import Mapping
from typing import Any

from knnpipe.options import Options
from knnpipe.storage.requests import without_credentials


def in_words(summary: Mapping[str, Any], options: Options) -> str:
    """Describe a command's summary."""
    out = without_credentials(str(options.out))
    if options.check:
        return f"{out} is {'up to date' if summary['up_to_date'] else 'missing or out of date'}."
    return _plan(summary) if options.dry_run else _outcome(summary, out)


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
        lines.append(f"Rows with NaN or infinity, marked false in `valid`: {invalid:,}")
    if (accuracy := summary.get("accuracy")) is not None:
        lines.append(f"Accuracy: {accuracy:.4f}")
    return "\n".join(lines)

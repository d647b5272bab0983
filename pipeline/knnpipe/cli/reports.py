"""Summaries as people read them."""

from collections.abc import Mapping
from typing import Any

from knnpipe.options import Options


def plan(summary: Mapping[str, Any]) -> str:
    """Describe what a run would do."""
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


def outcome(summary: Mapping[str, Any], options: Options) -> str:
    """Describe what a run did."""
    lines = [f"Wrote {summary['rows']:,} rows to {options.out} in {summary['seconds']:.1f} s."]
    if invalid := summary.get("rows_invalid"):
        lines.append(f"Rows with NaN or infinity, marked false in `valid`: {invalid:,}")
    if (accuracy := summary.get("accuracy")) is not None:
        lines.append(f"Accuracy: {accuracy:.4f}")
    return "\n".join(lines)

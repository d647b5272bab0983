"""Run the benchmarks, print their tables, and put them into the docs."""

import importlib.metadata
import itertools
import os
import platform
import re
import sys
from pathlib import Path

import click
from llvmlite.binding import get_host_cpu_name

from benchmarks import commands, from_zarr, in_memory, ladder, long_runs, readers, serial
from benchmarks.cases import CASES
from benchmarks.processes import best_environment

DOCS = Path(__file__).parent.parent / "docs"
SECTIONS = {
    "avx2": in_memory.held_to_avx2,
    "metrics": commands.metrics,
    "commands": commands.others,
    "ladder": ladder.report,
    "from-zarr": from_zarr.against_faiss,
    "chunks": from_zarr.chunks_and_caps,
    "small-jobs": from_zarr.small_jobs,
    "serial": serial.report,
    "growth": from_zarr.growth,
    "memory": from_zarr.memory,
    "readers": readers.throughput,
    "readers-memory": readers.memory,
    "cluster": long_runs.cluster,
    "latency": long_runs.latency,
    "resume": long_runs.resume,
}
PACKAGES = ("numba", "numpy", "zarr", "dask", "faiss-cpu", "scikit-learn", "scikit-learn-intelex")


def versions():
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    yield f"{platform.system()}, Python {platform.python_version()}, {versions}."


def show(section, lines, *, record):
    """Print a section as it is measured, and replace what stands between its marks in the docs."""
    click.echo(f"\n## {section}\n")
    text, cpu = "", f"On {os.cpu_count()} cores of a `{get_host_cpu_name()}` CPU."
    for line in itertools.chain(lines, ["", cpu] * (section != "versions")):
        click.echo(line)
        text += line + "\n"
    if record:
        marks = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
        for page in DOCS.glob("*.md"):
            page.write_text(marks.sub(lambda found: found[1] + text + found[2], page.read_text()))


@click.command()
@click.argument("only", nargs=-1, type=click.Choice(["in-memory", *SECTIONS, *CASES]))
@click.option("--data", default="build/bench", show_default=True, help="Where to keep the stores.")
@click.option("--record", is_flag=True, help="Write the tables into the docs.")
def main(only, data, record):
    """Run all the benchmarks, or ONLY some sections or in-memory cases."""
    if os.environ != (best := best_environment()):  # BLAS has read its settings by now
        os.execve(sys.executable, sys.orig_argv, best)
    os.environ["BENCH_DATA"] = data
    only = only or ["in-memory", *SECTIONS]
    show("versions", versions(), record=record)
    cases = [case for case in CASES if case in only or "in-memory" in only]
    if cases:
        is_whole = record and "in-memory" in only
        # CPUs with and without an 8-bit dot product each have a table and a chart.
        kind = "int8" if in_memory.HAS_BYTE_DOT else "plain"
        picture = DOCS / f"performance-{kind}.svg" if is_whole else None
        show(f"in-memory-{kind}", in_memory.report(cases, picture), record=is_whole)
    for section in filter(SECTIONS.__contains__, only):
        show(section, SECTIONS[section](data), record=record)


main()

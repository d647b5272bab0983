"""`knnpipe.neighbors` and its peers on arrays in memory, taking turns on the same cores."""

import contextlib
import importlib.util
import json
import statistics
import subprocess
import sys
import time

from benchmarks.cases import CASES
from benchmarks.contestant import TOOLS
from benchmarks.processes import best_environment

ROUNDS = 9
_HOPELESS = 2.5  # a peer this many times slower than the best right one is timed only twice
_KDTREE_MAX_WIDTH = 8
_SETTLE_SECONDS = 0.2  # for the last library's threads to stop spinning


def _ask(process, request):
    time.sleep(_SETTLE_SECONDS)
    process.stdin.write(request + "\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline())


def race(case):
    """Return each tool's median seconds, share of right rows, and BLAS libraries."""
    tools = [tool for tool in TOOLS if tool != "KDTree" or CASES[case].width <= _KDTREE_MAX_WIDTH]
    tools = [tool for tool in tools if tool != "intelex" or importlib.util.find_spec("sklearnex")]
    with contextlib.ExitStack() as stack:
        processes, results = {}, {}
        for tool in tools:
            command = [sys.executable, "-m", "benchmarks.contestant", tool, case]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, env=best_environment(), **pipes)
            processes[tool] = stack.enter_context(process)
            results[tool] = _ask(process, "check")  # also the warm-up
        right = [
            r["seconds"] for tool, r in results.items() if tool != "knnpipe" and r["right"] == 1
        ]
        times = {tool: [] for tool in tools}
        for turn in range(ROUNDS):
            for tool, process in processes.items():
                if (
                    tool == "knnpipe"
                    or not turn
                    or times[tool][0] < _HOPELESS * min(right, default=0)
                ):
                    times[tool].append(_ask(process, "time")["seconds"])
    return {tool: results[tool] | {"seconds": statistics.median(times[tool])} for tool in tools}


def report(cases):
    """Yield the lines of a Markdown table."""
    peers, libraries = list(TOOLS)[1:], set()
    yield f"| case | test × train × width, k | knnpipe | {' | '.join(peers)} | ratio |"
    yield "| --- | --- |" + " ---: |" * (len(TOOLS) + 1)
    for case in cases:
        results = race(case)
        if results["knnpipe"]["right"] < 1:
            raise SystemExit(f"knnpipe disagrees with the oracle on {case}.")
        libraries.update(results["FAISS"]["blas"])
        right = [results[p]["seconds"] for p in peers if results.get(p, {}).get("right") == 1]
        ratio = (
            f"**{min(right) / results['knnpipe']['seconds']:.1f}×**" if right else "no right peer"
        )
        cells = " | ".join(_cell(results.get(tool)) for tool in TOOLS)
        yield f"| {case} | {CASES[case]} | {cells} | {ratio} |"
    yield ""
    yield f"BLAS in FAISS's process: {', '.join(sorted(libraries))}."


def _cell(result):
    if result is None:
        return ""
    wrong = f" ({1 - result['right']:.1%} wrong)" if result["right"] < 1 else ""
    return f"{result['seconds']:.3f} s{wrong}"

"""`knnpipe.neighbors` and its peers on arrays in memory, taking turns on the same cores."""

import contextlib
import importlib.util
import json
import platform
import statistics
import subprocess
import sys
import time

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks import ceiling, chart
from benchmarks.cases import CASES
from benchmarks.contestant import TOOLS, checked_rows
from benchmarks.processes import best_environment
from knnpipe.search.instructions import DOT

HAS_BYTE_DOT = DOT is not None and DOT.codes == 4  # which the cases' own aims assume
_AIM_ELSEWHERE = 2
ROUNDS = 7
_HOPELESS = 2  # a peer this many times slower than the best right one is timed only once
_WARM_SECONDS = 3  # a first run that is longer than this has had no warming up to speak of
_SETTLE_SECONDS = 0.2  # for the last library's threads to stop spinning
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def _ask(process, request):
    time.sleep(_SETTLE_SECONDS)
    process.stdin.write(request + "\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline())


def _judge(case):
    """Return a function that gives the share of sampled rows with the oracle's neighbours."""
    train, test = case.arrays()
    distances = cdist(test[checked_rows(len(test))], train)
    kth = np.partition(distances, case.k - 1, axis=1)[:, case.k - 1].copy()
    return lambda found: np.mean(np.take_along_axis(distances, np.array(found), 1).max(1) <= kth)


def race(case, tools=TOOLS, environment=()):
    """Return each tool's median seconds, share of right rows, and BLAS libraries."""
    tools = [tool for tool in tools if tool != "KDTree" or CASES[case].suits_trees]
    tools = [tool for tool in tools if tool != "intelex" or importlib.util.find_spec("sklearnex")]
    judge, environment = _judge(CASES[case]), best_environment() | dict(environment)
    with contextlib.ExitStack() as stack:
        processes, results = {}, {}
        for tool in tools:
            command = [sys.executable, "-m", "benchmarks.contestant", tool, case]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[tool] = stack.enter_context(
                subprocess.Popen(command, env=environment, **pipes)
            )
            results[tool] = _ask(processes[tool], "check")  # also the warm-up
            results[tool]["right"] = judge(results[tool]["indices"])
        if results["knnpipe"]["right"] < 1:
            raise SystemExit(f"knnpipe disagrees with the oracle on {case}.")
        hopeless = _HOPELESS * (_best_peer(results) or 0)
        times = {
            t: [r["seconds"]] * (r["seconds"] > max(hopeless, _WARM_SECONDS))
            for t, r in results.items()
        }
        times["knnpipe"] = []
        for _ in range(ROUNDS):
            for tool, process in processes.items():
                is_rival = results[tool]["right"] == 1 and min(times[tool], default=0) < hopeless
                if tool == "knnpipe" or is_rival or not times[tool]:
                    times[tool].append(_ask(process, "time")["seconds"])
    return {tool: results[tool] | {"seconds": statistics.median(times[tool])} for tool in tools}


def _best_peer(results):
    peers = (result for tool, result in results.items() if tool != "knnpipe")
    return min((peer["seconds"] for peer in peers if peer["right"] == 1), default=None)


def report(cases, picture=None):
    """Yield the lines of a Markdown table, and draw the ratios if a file is named."""
    libraries, ratios, peak = set(), {}, ceiling.operations_per_second()
    aims = {name: CASES[name].target if HAS_BYTE_DOT else _AIM_ELSEWHERE for name in cases}
    yield f"| case | test × train × width, k | {' | '.join(TOOLS)} | ratio | aim | of the ceiling |"
    yield "| --- | --- |" + " ---: |" * (len(TOOLS) + 3)
    for name in cases:
        case, results = CASES[name], race(name)
        libraries.update(results["FAISS"]["blas"])
        ours, ratio, share = results["knnpipe"], "no right peer", ""
        if best := _best_peer(results):
            ratios[name] = best / ours["seconds"]
            ratio = f"**{ratios[name]:.1f}×**"
        rate = 2 * case.test_rows * case.train_rows * case.width / ours["seconds"]
        if peak and ours["screen"] == "int8" and rate < peak:  # or most pairs were never screened
            share = f"{rate / peak:.0%}"
        cells = " | ".join(_cell(results.get(tool)) for tool in TOOLS)
        aim = f"{aims[name]:g}×" if aims[name] else ""
        yield f"| {name} | {case} | {cells} | {ratio} | {aim} | {share or ours['screen']} |"
    yield ""
    if peak:
        yield f"The ceiling is {peak / 1e9:,.0f} billion 8-bit operations a second."
    yield f"BLAS in FAISS's process: {', '.join(sorted(libraries))}."
    if picture:
        chart.draw(ratios, aims, picture)


def held_to_avx2(_):
    yield "| case | screen | knnpipe | FAISS | ratio |"
    yield "| --- | --- | ---: | ---: | ---: |"
    for case in ("d128", "d768") if platform.machine() == "x86_64" else ():
        ours, theirs = race(case, ["knnpipe", "FAISS"], _AVX2).values()
        ratio = theirs["seconds"] / ours["seconds"]
        yield f"| {case} | {ours['screen']} | {_cell(ours)} | {_cell(theirs)} | **{ratio:.1f}×** |"


def _cell(result):
    if result is None:
        return ""
    wrong = f" ({1 - result['right']:.1%} wrong)" if result["right"] < 1 else ""
    return f"{result['seconds']:.3f} s{wrong}"

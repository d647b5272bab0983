"""The screen for rows of few effective dimensions, or in far clusters: it skips most pairs.

A block is put in the order of a k-d tree, and cut into leaves of 64 rows, branches of 64 leaves and
trunks of 64 branches. A test row is compared with 64 boxes or rows at once, by direct differences.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array, aligned_empty, ceil_divide, round_up
from knnpipe.jit import kernel, passed_whole, step
from knnpipe.search import rescore, simd
from knnpipe.search.bound import CEILING, PANEL, stretch_of
from knnpipe.search.frame import LANES, Frame, as_seen
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import QUEUE_LENGTH, Pairing
from knnpipe.search.rough import limit_for, within
from knnpipe.search.rows import Rows
from knnpipe.search.screen import SLOWNESS, Costs, Packed, Screen

_WIDEST = 4096  # beyond this, a block has hardly more than one leaf
_SAMPLED = 16  # rows of a node, to find its widest column


@passed_whole
class Tree(NamedTuple):
    """Each level is (panel, column, member)."""

    order: Array  # the block's rows, leaf by leaf
    rows: Array
    leaf_lows: Array
    leaf_highs: Array
    branch_lows: Array
    branch_highs: Array


class TreeScreen(Screen):
    """For any CPU, and any metric but dot."""

    name = "tree"

    def supports(self, metric: Metric) -> bool:
        return metric.is_centred and metric.width <= _WIDEST

    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        share = min((2 + 2 ** min(dimension, 20)) * PANEL / block_rows, 0.25)
        visit = (14 + 1.5 * width) * SLOWNESS
        return Costs(80 + 2 * width, 0, visit, share / PANEL + 6 / block_rows)

    def pack_train(self, rows: Rows, frame: Frame, tests: Iterable[Rows]) -> Packed:
        seen, width = rows.as_seen(frame.metric), frame.metric.width
        panels = [len(seen)]
        for _ in range(3):
            panels.append(ceil_divide(panels[-1], PANEL))
        levels = (aligned_empty((panels[n], width, PANEL), seen.dtype) for n in (1, 2, 2, 3, 3))
        tree = Tree(_kd_order(seen).astype(np.int32), *levels)
        _fill(tree, rows, frame, np.empty(round_up(width, LANES), seen.dtype))
        return Packed(tree)

    def scan(self, test: None, train: Tree, pairing: Pairing, probed_rows: int) -> None:
        _scan(train, pairing, np.empty(round_up(pairing.metric.width, LANES), train.rows.dtype))


def suits_trees(metric: Metric) -> bool:
    """Tell whether rows are so narrow that a tree is likely to pay, whatever their values."""
    return TreeScreen().supports(metric) and metric.width <= 8


def _kd_order(values: Array) -> Array:
    """Halve all the nodes of a level at once, each along its widest column."""
    count, width = values.shape
    order, size = np.arange(count), 1 << (count - 1).bit_length()
    while size > PANEL:
        whole = count - count % size
        for nodes in (order[:whole].reshape(-1, size), order[None, whole:]):
            if nodes.size and nodes.shape[1] > size // 2:
                sample = values[nodes[:, :: max(1, nodes.shape[1] // _SAMPLED)].T]
                columns = np.argmax(sample.max(axis=0) / 2 - sample.min(axis=0) / 2, axis=1)
                halves = values.take(nodes * width + columns[:, None]).argpartition(size // 2)
                nodes[...] = nodes.take(halves + np.arange(0, nodes.size, size)[:, None])
        size //= 2
    return order


@step
def _load_point(metric: Metric, rows: Rows, row: int, unit: Any, point: Array) -> None:
    for column in range(0, metric.width, LANES):
        values = as_seen(metric, rows, row, column, metric.width - column) * unit
        simd.store(point, column, simd.clip(values, CEILING))  # which brings no two rows apart


@step
def _enclose(lows: Array, highs: Array, outer_lows: Array, outer_highs: Array) -> None:
    """Give each panel a box in the level above. The last fills up its own panel."""
    width = lows.shape[1]
    for box in range(len(outer_lows) * PANEL):
        for column in range(width):
            at = (min(box, len(lows) - 1) * width + column) * PANEL
            place = box // PANEL, column, box % PANEL
            outer_lows[place] = simd.smallest(simd.load(lows, at, PANEL))
            outer_highs[place] = simd.largest(simd.load(highs, at, PANEL))


@kernel
def _fill(tree: Tree, rows: Rows, frame: Frame, point: Array) -> None:
    for place in range(len(tree.rows) * PANEL):
        row = tree.order[min(place, len(tree.order) - 1)]
        _load_point(frame.metric, rows, row, frame.unit, point)
        for column in range(frame.metric.width):
            tree.rows[np.uintp(place // PANEL), column, np.uintp(place % PANEL)] = point[column]
    _enclose(tree.rows, tree.rows, tree.leaf_lows, tree.leaf_highs)
    _enclose(tree.leaf_lows, tree.leaf_highs, tree.branch_lows, tree.branch_highs)


@step
def _to_boxes(metric: Metric, point: Array, lows: Array, highs: Array, panel: int) -> Any:
    sums = simd.splat(point.dtype.type(0), PANEL)
    for column in range(metric.width):
        at, x = (panel * metric.width + column) * PANEL, simd.splat(point[column], PANEL)
        above_low = simd.maximum(x, simd.load(lows, at, PANEL))
        sums = metric.plus_rough_term(sums, x, simd.minimum(above_low, simd.load(highs, at, PANEL)))
    return simd.convert(sums, np.float32)


@step
def _to_rows(metric: Metric, point: Array, rows: Array, panel: int) -> Any:
    sums = simd.splat(point.dtype.type(0), PANEL)
    for column in range(metric.width):
        others = simd.load(rows, (panel * metric.width + column) * PANEL, PANEL)
        sums = metric.plus_rough_term(sums, simd.splat(point[column], PANEL), others)
    return simd.convert(sums, np.float32)


@step
def _nearest(sums: Any, pending: int) -> Any:
    least = simd.smallest(simd.select(pending, sums, simd.splat(np.float32(np.inf), PANEL)))
    return simd.lowest_bit(pending & within(sums, least))


@step
def _nearest_trunk(metric: Metric, point: Array, tree: Tree) -> int:
    nearest = np.float32(np.inf), 0
    for trunk in range(len(tree.branch_lows)):
        sums = _to_boxes(metric, point, tree.branch_lows, tree.branch_highs, trunk)
        if simd.smallest(sums) < nearest[0]:
            nearest = simd.smallest(sums), trunk
    return nearest[1]


@step
def _survivors(tree: Tree, pairing: Pairing, row: int, leaf: int, sums: Any, limit: Any) -> Any:
    mask = within(sums, limit) & rescore.first_bits(len(tree.order) - leaf * PANEL)
    rest = mask if len(pairing.test.groups) else 0
    while rest:
        member = simd.lowest_bit(rest)
        rest &= rest - 1
        is_own = pairing.train.groups[tree.order[leaf * PANEL + member]] == pairing.test.groups[row]
        mask ^= np.int64(is_own) << member
    return mask


@step
def _search(
    tree: Tree, pairing: Pairing, point: Array, row: int, queued: int, guesses: bool
) -> int:
    """Queue a test row's survivors, nearest box first, and return the length of the queue."""
    metric, k, leaves = pairing.metric, pairing.heaps.distances.shape[1], len(tree.rows)
    _load_point(metric, pairing.test, row, pairing.unit, point)
    stretch, trunks = stretch_of(metric.width), len(tree.branch_lows)
    limit, fresh, visits = limit_for(pairing, row, stretch), 0, 0
    first_trunk = _nearest_trunk(metric, point, tree) if trunks > 1 else 0
    for turn in range(first_trunk, first_trunk + trunks):
        trunk = turn if turn < trunks else turn - trunks
        to_branches = _to_boxes(metric, point, tree.branch_lows, tree.branch_highs, trunk)
        branches = rescore.first_bits(len(tree.leaf_lows) - trunk * PANEL)
        while branches := branches & within(to_branches, limit):
            branch = trunk * PANEL + _nearest(to_branches, branches)
            branches ^= 1 << branch % PANEL
            to_leaves = _to_boxes(metric, point, tree.leaf_lows, tree.leaf_highs, branch)
            pending, visits = rescore.first_bits(leaves - branch * PANEL), visits + 2
            while pending := pending & within(to_leaves, limit):
                leaf = branch * PANEL + _nearest(to_leaves, pending)
                pending, visits = pending ^ 1 << leaf % PANEL, visits + 1
                for member in range(0, PANEL, 16):
                    simd.prefetch(tree.order, leaf * PANEL + member)
                sums = _to_rows(metric, point, tree.rows, leaf)
                mask = _survivors(tree, pairing, row, leaf, sums, limit)
                if guesses and simd.count_bits(mask) > 2 * k:
                    others = simd.splat(np.float32(np.inf), PANEL)
                    kth = rescore.kth_smallest(simd.select(mask, sums, others), k)
                    reach = metric.radius_of(kth) * stretch / pairing.unit
                    rescore.set_guess(pairing, row, metric.distance(metric.total_at(reach), False))
                    limit, guesses = limit_for(pairing, row, stretch), False
                    mask &= within(sums, limit)
                fresh += simd.count_bits(mask)
                while mask:
                    other = tree.order[leaf * PANEL + simd.lowest_bit(mask)]
                    rescore.enqueue(pairing, queued, row, other)
                    mask, queued = mask & (mask - 1), queued + 1
                guesses &= fresh == 0  # one that came later would disown pairs already offered
                if fresh >= k + 2 * rescore.LANES or queued > QUEUE_LENGTH - PANEL - rescore.LANES:
                    rescore.rescore_queue(pairing, queued)
                    limit, fresh, queued = limit_for(pairing, row, stretch), 0, 0
    pairing.counts[rescore.VISITS] += visits + 2
    return queued


@kernel
def _scan(tree: Tree, pairing: Pairing, point: Array) -> None:
    rescore.begin(pairing)
    queued = 0
    for attempt in range(2):
        for row in range(len(pairing.test.values)):
            if attempt == 0 or rescore.withdraw_wrong_guesses(pairing, range(row, row + 1)):
                queued = _search(tree, pairing, point, row, queued, attempt == 0)
        rescore.settle(pairing, range(len(pairing.test.values)), queued)
        queued -= queued

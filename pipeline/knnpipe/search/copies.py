"""Leaving out copies of a train row. Only its first k can be neighbours, but all would tie."""

import numpy as np

from knnpipe.arrays import Array
from knnpipe.search.frame import sample_rows, spaced
from knnpipe.search.rows import Rows


def without_spare_copies(block: Rows, k: int) -> Rows:
    """Return a block without the copies that k earlier ones beat, if it seems to have many."""
    values, sampled = block.values, sample_rows(block.values.shape[1])
    if len(block.groups) or len(values) < 8 * max(k, sampled):
        return block
    if len({row.tobytes() for row in values[spaced(len(values), sampled)]}) == sampled:
        return block
    order, places = np.argsort(_hashes(values), kind="stable"), np.arange(len(values))
    bits = values[order].view(np.uint32)
    is_new = np.append(True, (bits[1:] != bits[:-1]).any(axis=1))
    is_kept = np.empty(len(values), bool)
    is_kept[order] = places - np.maximum.accumulate(places * is_new) < k
    return block.where(is_kept)


def _hashes(values: Array) -> Array:
    """Bring copies together. A collision can only part them, so that more are kept."""
    words = values.view(np.uint16)
    factors = np.random.default_rng(0).integers(1 << 32, size=words.shape[1], dtype=np.uint32)
    hashes: Array = np.einsum("rw,w", words, factors)
    return hashes

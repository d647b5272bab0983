"""The test for screens that sum direct differences. Nothing cancels, so errors are relative."""

from typing import Any

import numpy as np

from knnpipe.jit import step
from knnpipe.search import rescore, simd
from knnpipe.search.bound import FLOOR, PANEL
from knnpipe.search.rescore import Pairing


@step
def limit_for(pairing: Pairing, row: int, stretch: float) -> Any:
    """Return the largest rough sum that a test row's neighbour can have."""
    distance = rescore.distance_to_beat(pairing, row)
    reach = (pairing.metric.radius(distance) * pairing.unit + FLOOR) * stretch
    return np.float32(pairing.metric.total_at(reach) if distance >= 0 else -1)


@step
def within(sums: Any, limit: Any) -> Any:
    """Return a bit for each of a panel's sums that is not above a limit."""
    return simd.not_above(sums, simd.splat(limit, PANEL))

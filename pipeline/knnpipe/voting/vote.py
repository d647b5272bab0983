"""The weighted vote, and the weighted mean. Sums run from the nearest neighbour outwards."""

from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel
from knnpipe.voting.classes import NO_CLASS


class Ballot(NamedTuple):
    """The outcome of a vote. A row in which nothing counted has NO_CLASS and NaN."""

    winners: Array
    confidence: Array
    codes: Array  # (rows, k), as voted
    shares: Array  # (rows, k): each class's share, at its first neighbour; 0 at its others

    def proba(self, class_count: int) -> Array:
        """Return every class's share of each row's vote."""
        proba = np.zeros((len(self.codes), class_count))
        rows, places = np.nonzero(self.shares)
        proba[rows, self.codes[rows, places]] = self.shares[rows, places]
        proba[np.isnan(self.confidence)] = np.nan
        return proba

    def places_of(self, truth: Array) -> Array:
        """Return how many classes beat the true one, or infinity if it has no vote."""
        wanted = truth[:, None]
        own = np.where(self.codes == wanted, self.shares, 0).max(axis=1, keepdims=True)
        beats = (self.shares > own) | ((self.shares == own) & (self.codes < wanted))
        return np.where(own[:, 0] > 0, beats.sum(axis=1), np.inf)


def vote(codes: Array, weights: Array, class_weights: Array) -> Ballot:
    """Count the votes of neighbours with these class codes. A tie goes to the smallest code."""
    codes, rows = np.ascontiguousarray(codes), len(codes)
    ballot = Ballot(np.empty(rows, np.int32), np.empty(rows), codes, np.empty(codes.shape))
    _count(ballot, np.ascontiguousarray(weights), class_weights, np.zeros(len(class_weights)))
    return ballot


@kernel
def _count(ballot: Ballot, weights: Array, class_weights: Array, votes: Array) -> None:
    codes, shares, k = ballot.codes, ballot.shares, ballot.codes.shape[1]
    for row in range(len(codes)):
        for neighbor in range(k):
            votes[max(codes[row, neighbor], 0)] += weights[row, neighbor]  # 0 if it has no class
        winner, most, total = NO_CLASS, 0.0, 0.0
        for neighbor in range(k):
            code = codes[row, neighbor]
            amount = 0.0
            if code >= 0:
                amount, votes[code] = votes[code] * class_weights[code], 0
            shares[row, neighbor], total = amount, total + amount
            leads = (amount > most) | ((amount == most) & (code < winner))
            winner, most = code if leads else winner, max(most, amount)
        ballot.winners[row] = winner if total > 0 else NO_CLASS
        ballot.confidence[row] = most / total
        for neighbor in range(k if total > 0 else 0):
            shares[row, neighbor] /= total


def weighted_mean(targets: Array, weights: Array) -> Array:
    """Return the mean of (rows, k, t) targets, or NaN for a row in which nothing counts."""
    sums, total = np.zeros_like(targets[:, 0]), np.zeros((len(targets), 1))
    # A power of two changes no digit, and keeps weights such as 1/d from overflowing the products.
    weights = np.ldexp(weights, -np.frexp(weights.max(axis=1, keepdims=True))[1])
    for neighbor in range(weights.shape[1]):
        weight = weights[:, neighbor, None]
        sums += np.where(weight > 0, weight * targets[:, neighbor], 0)
        total += weight
    with np.errstate(invalid="ignore"):
        return sums / total

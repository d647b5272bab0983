"""The majority vote."""

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel
from knnpipe.voting.classes import NO_CLASS


def majority(codes: Array, class_count: int) -> tuple[Array, Array]:
    """Return each row's winning code and its share of the vote. A tie goes to the smallest code.

    A row without neighbours gets NO_CLASS and NaN.
    """
    winners, shares = np.empty(len(codes), np.int32), np.empty(len(codes))
    _count_votes(codes, np.zeros(class_count, np.int64), winners, shares)
    return winners, shares


@kernel
def _count_votes(codes: Array, votes: Array, winners: Array, shares: Array) -> None:
    k = codes.shape[1]
    for row in range(len(codes)):
        if codes[row, 0] == NO_CLASS:
            winners[row], shares[row] = NO_CLASS, np.nan
            continue
        winner = most = 0
        for neighbor in range(k):
            code = codes[row, neighbor]
            votes[code] += 1
            leads = (votes[code] > most) | ((votes[code] == most) & (code < winner))
            winner, most = code if leads else winner, max(most, votes[code])
        for neighbor in range(k):
            votes[codes[row, neighbor]] = 0
        winners[row], shares[row] = winner, most / k

"""Which band and which train rows the next task gets. Pure bookkeeping.

Free threads go to new bands while there are any, since a band that one thread has to itself needs
no merging. After that they share bands, each taking the next run of train rows. Runs are sized by
time, from the speed seen so far: short enough that little is lost with a worker, and shorter still
towards the end, so that all threads stop together.
"""

import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from knnpipe.arrays import ceil_divide, round_up
from knnpipe.results.saved import Partial
from knnpipe.run import spans
from knnpipe.run.cluster.assignments import Assignment, Report
from knnpipe.run.plan import Plan
from knnpipe.run.resuming import Backlog, keys_of
from knnpipe.run.spans import Spans

LONGEST_TASK_SECONDS = 30.0
SHORTEST_TASK_SECONDS = 0.15
_TASKS_IN_A_JOB = 12  # for each thread
_BANDS_IN_A_JOB = 4  # for each thread, where the train set is too small to share
_READING_ROWS = 1000  # reading and packing a train row costs as much as searching for so many rows
_FIRST_GUESS = 4e-12  # seconds for each unit of work; twice what a recent core takes


@dataclass
class _Band:
    span: range
    partials: list[Partial]
    running: list[Assignment] = field(default_factory=list)
    left: Spans = ()  # train rows that are neither saved nor being searched

    @property
    def is_merging(self) -> bool:
        return any(assignment.inherits for assignment in self.running)

    @property
    def has_work(self) -> bool:
        return bool(self.left) or not self.running


def band_rows_for(plan: Plan, lanes: int) -> int:
    """Return a band's rows: fewer than would fit, if the train set is too small to go round."""
    runs = ceil_divide(plan.shape.train.rows, max(plan.train.piece_rows, plan.train.window_rows))
    bands = ceil_divide(_BANDS_IN_A_JOB * lanes, runs) if lanes > 1 else 1
    even = round_up(max(1, ceil_divide(plan.shape.test.rows, bands)), plan.chunk_rows)
    return min(plan.band_rows, even)


class Dealer:
    """Hands out assignments, and takes their reports, until every band is finished."""

    def __init__(self, plan: Plan, backlog: Backlog, lanes: int) -> None:
        self._plan, self._train_rows = plan, backlog.train_rows
        self.band_rows = band_rows_for(plan, lanes)
        self._waiting: Iterator[tuple[range, list[Partial]]] = backlog.bands(self.band_rows)
        self._open: dict[range, _Band] = {}
        self._obsolete: list[str] = []
        self._speeds: deque[float] = deque(maxlen=9)
        self._setups: deque[float] = deque(maxlen=9)
        self._rows_at_start = self._rows_undealt = backlog.test_rows - backlog.rows_done

    def rows_worth(self, assignment: Assignment) -> float:
        """Return an assignment's share of the search, in test rows."""
        return len(assignment.span) * spans.count(assignment.train) / self._train_rows

    def _work(self, test_rows: float, train_rows: int) -> float:
        return (test_rows + _READING_ROWS) * train_rows * (self._plan.shape.train.width + 32)

    def run_rows(self, test_rows: int, lanes: int) -> int:
        """Return how many train rows to search in one task, for a band of so many test rows."""
        row_seconds = self._work(test_rows, 1) * statistics.median(self._speeds or [_FIRST_GUESS])

        def seconds_for(rows_worth: float) -> float:
            return rows_worth / test_rows * self._train_rows * row_seconds / lanes

        left = seconds_for(self._rows_undealt)
        wanted = min(seconds_for(self._rows_at_start) / _TASKS_IN_A_JOB, left / 2)
        worth_starting = min(10 * min(self._setups), left) if len(self._setups) > lanes else 0
        shortest = min(SHORTEST_TASK_SECONDS, seconds_for(self._rows_at_start))
        seconds = min(max(wanted, worth_starting, shortest), LONGEST_TASK_SECONDS)
        return max(1, min(round(seconds / row_seconds), self._train_rows))

    def deal(self, lanes: int) -> Assignment | None:
        """Return the next assignment, or None if there is none until a report comes in."""
        band = min(
            (band for band in self._open.values() if band.has_work),
            key=lambda band: (len(band.running), -spans.count(band.left)),
            default=None,
        )
        if (band is None or band.running) and (new := next(self._waiting, None)):
            band = self._open[new[0]] = self._updated(_Band(new[0], list(new[1])))
        if band is None:
            return None
        train = self._next_run(band.left, self.run_rows(len(band.span), lanes))
        assignment = Assignment(band.span, train, obsolete=tuple(self._obsolete))
        if band.is_merging:
            largest = max(band.partials, key=lambda partial: spans.count(partial.covered))
            assignment = replace(assignment, hints=(largest,))
        else:
            is_last = not band.running and spans.count(train) == spans.count(band.left)
            assignment = replace(assignment, inherits=tuple(band.partials), finishes=is_last)
        self._obsolete = []
        self._rows_undealt -= self.rows_worth(assignment)
        band.running.append(assignment)
        self._updated(band)
        return assignment

    def _next_run(self, left: Spans, rows: int) -> Spans:
        """Take about so many rows from the first span, ending where a read does."""
        if not left:
            return ()
        reading, first = self._plan.train, left[0]
        stripe = reading.layout.stripe_rows
        # A far shorter run is worth decoding its stripe once more, to keep tasks short.
        unit = stripe if 4 * rows >= min(stripe, self._train_rows) else reading.piece_rows
        return (range(first.start, min(round_up(first.start + rows, unit), first.stop)),)

    def settle(self, assignment: Assignment, report: Report | None) -> None:
        """Take in a task's report, or None for a task that was lost."""
        band, chunk_rows = self._open[assignment.span], self._plan.chunk_rows
        band.running.remove(assignment)
        if report is None or report.lost_token:
            self._rows_undealt += self.rows_worth(assignment)
            band.partials = [p for p in band.partials if not report or p.token != report.lost_token]
        else:
            if report.search_seconds:
                work = self._work(len(band.span), spans.count(assignment.train))
                self._speeds.append(report.search_seconds / work)
                self._setups.append(report.setup_seconds)
            self._obsolete += keys_of(assignment.inherits, band.span, chunk_rows)
            band.partials = [p for p in band.partials if p not in assignment.inherits]
            if report.partial is None:
                del self._open[band.span]
                return
            band.partials.append(report.partial)
        self._updated(band)

    def _updated(self, band: _Band) -> _Band:
        taken = [p.covered for p in band.partials] + [a.train for a in band.running]
        band.left = spans.missing(spans.union(*taken), self._train_rows)
        return band

"""What runs a job's tasks: this process's threads, or a cluster."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from knnpipe.progress import Advance
from knnpipe.results.outputs import Output
from knnpipe.results.saved import SavedWork
from knnpipe.run.job import Job
from knnpipe.run.machine import Resources
from knnpipe.run.plan import Plan
from knnpipe.run.resuming import Backlog
from knnpipe.run.threads import Threads

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Context:
    """What a task works with, in whichever process it runs."""

    job: Job
    plan: Plan
    threads: Threads
    saved: SavedWork


Task: TypeAlias = Callable[[Context, Item], Value]


class Runner(ABC):
    """Runs tasks. The same functions do the work in every runner."""

    resources: Resources  # of the smallest place that a task can run in
    lanes: int  # tasks that run at once

    @abstractmethod
    def plan(self, job: Job) -> Plan:
        """Return the job's plan, or refuse it."""

    @abstractmethod
    def map(
        self, job: Job, saved: SavedWork, task: Task[Item, Value], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Value]]:
        """Run a task for each item, and yield the outcomes in any order."""

    @abstractmethod
    def search(
        self, job: Job, saved: SavedWork, backlog: Backlog, output: Output, advance: Advance
    ) -> Counter[str]:
        """Search and finish all the bands that are left, and return their counts."""

    def describe(self, job: Job) -> dict[str, int]:
        """Return the figures that a dry run reports."""
        return self.plan(job).describe()

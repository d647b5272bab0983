"""What runs a job's tasks: this process's threads, or a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from knnpipe.progress import Advance
from knnpipe.results.outputs import MemoryOutput, Output, StagedOutput
from knnpipe.results.saved import SavedWork
from knnpipe.run.job import Job
from knnpipe.run.machine import Resources
from knnpipe.run.plan import Plan
from knnpipe.run.resuming import Backlog
from knnpipe.run.streaming import Consumer
from knnpipe.run.threads import Threads
from knnpipe.tally import Tally

Item = TypeVar("Item")
Value = TypeVar("Value")


class Workspace(NamedTuple):
    """Where tasks put unfinished and finished work."""

    saved: SavedWork
    output: Output

    @classmethod
    def none(cls) -> "Workspace":
        """Return a workspace for tasks that keep nothing."""
        return cls(SavedWork(None), MemoryOutput({}))

    @classmethod
    def staged(cls, saved: SavedWork, job: Job) -> "Workspace":
        """Return the workspace of a run that has a folder."""
        assert saved.folder is not None
        return cls(saved, StagedOutput(saved.folder, job.fields()))


@dataclass(frozen=True)
class Context:
    """What a task works with, in whichever process it runs."""

    job: Job
    plan: Plan
    threads: Threads
    saved: SavedWork
    output: Output

    def stream(self, key: str, span: range, consumer: Consumer, *, in_order: bool = False) -> None:
        """Hand some rows of one of the job's sources to a consumer, piece by piece."""
        source = self.job.test if key == "test" else self.job.sources[key]
        reading = self.plan.readings[key]
        self.threads.stream(source, reading, reading.windows_of(span), consumer, in_order=in_order)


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
        self, job: Job, workspace: Workspace, task: Task[Item, Value], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Value]]:
        """Run a task for each item, and yield the outcomes in any order."""

    @abstractmethod
    def search(self, job: Job, workspace: Workspace, backlog: Backlog, advance: Advance) -> Tally:
        """Search and finish all the bands that are left."""

    def describe(self, job: Job) -> dict[str, int]:
        """Return the figures that a dry run reports."""
        return self.plan(job).describe()

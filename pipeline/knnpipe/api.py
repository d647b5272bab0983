"""One function for each command, with the same options."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

from knnpipe.options import Input, Options, PathLike, with_config
from knnpipe.results.result import Result
from knnpipe.run.example_data import make_example_data
from knnpipe.run.execute import execute

Arguments = ParamSpec("Arguments")


def _configurable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Fill the arguments that a caller leaves out from the file that `config` names."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = signature.bind(*args, **kwargs).arguments
        settings = with_config(given, [*signature.parameters, "json"])
        settings.pop("json", None)  # a result always has its summary
        return function(**settings)  # type: ignore[call-arg]

    return call


@_configurable
def predict(
    train: Input = None,
    test: Input = None,
    *,
    labels: Input = None,
    test_labels: Input = None,
    k: int = 5,
    out: PathLike | None = None,
    save_neighbors: bool = False,
    drop_invalid: bool = False,
    allow_unwritten: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    check: bool = False,
    quiet: bool = True,
    config: PathLike | None = None,
) -> Result:
    """Label each test row by a majority vote of its k nearest train rows.

    Args:
        train: The train features: a path, a URL, or a NumPy, Zarr, Dask, xarray or SciPy sparse
            array. A Zarr group stands for its array `X`. Axes after the first are flattened.
        test: The test features, likewise.
        labels: The train labels: whole numbers, booleans or text. By default, the group's `y`.
        test_labels: The true labels, for `Result.accuracy`. By default, the test group's `y`.
        k: The number of neighbours that vote. A tie goes to the smallest label.
        out: Where to write the result. Without it, the result is NumPy arrays.
        save_neighbors: Also return `indices` and `distances`.
        drop_invalid: Skip train rows with NaN or infinity instead of refusing them.
        allow_unwritten: Accept long runs of rows that have no chunk, as the fill value.
        memory: A cap on what the call adds to the process, in bytes or as "1GiB".
        workers: The number of local threads. By default, a current `distributed.Client` is
            used if there is one, and otherwise the cores available.
        scheduler: The address of a Dask scheduler to run on.
        scheduler_file: A file that a Dask scheduler has written its address to.
        storage_options: Passed to fsspec, for the paths that are URLs.
        overwrite: Replace an earlier knnpipe result at `out`.
        dry_run: Return only the plan, as `Result.summary`.
        check: Only tell whether `out` holds this call's result, as `summary["up_to_date"]`.
        quiet: Set it to False for a progress bar.
        config: A TOML file of these options, for those that the call leaves out.

    Returns:
        A result with `labels`, `confidence`, `valid` and `classes`.

    Raises:
        InputError: An option or input is wrong. The message says what to change.
    """
    return execute("predict", Options(**locals()))


@_configurable
def neighbors(
    train: Input = None,
    test: Input = None,
    *,
    k: int = 5,
    out: PathLike | None = None,
    drop_invalid: bool = False,
    allow_unwritten: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    check: bool = False,
    quiet: bool = True,
    config: PathLike | None = None,
) -> Result:
    """Find each test row's k nearest train rows, ordered by (distance, train row).

    Without `test`, each train row is searched for among the others. The options are those of
    `predict`.

    Returns:
        A result with `indices`, `distances` and `valid`.
    """
    return execute("neighbors", Options(**locals()))


@_configurable
def make_data(
    out: PathLike | None = None,
    *,
    train_rows: int = 100_000,
    test_rows: int = 10_000,
    width: int = 64,
    classes: int = 10,
    seed: int = 0,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    quiet: bool = True,
    config: PathLike | None = None,
) -> Result:
    """Write example data of any size: `out`/train.zarr and `out`/test.zarr, each with X and y.

    Each class is a Gaussian around a random centre. The same seed and sizes give the same data.

    Returns:
        A result whose summary has the two paths, as "train" and "test".
    """
    return make_example_data(Options(**locals()))

"""One function for each command, with the same options."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypedDict, Unpack, get_args

from knnpipe.options import TUNED_KS, Input, Options, PathLike, with_config
from knnpipe.results.result import Result
from knnpipe.run.converting import run_conversion
from knnpipe.run.example_data import make_example_data
from knnpipe.run.execute import execute
from knnpipe.voting.weights import Weighting

Arguments = ParamSpec("Arguments")


class Running(TypedDict, total=False):
    """How a job is run. Every search takes these, and none changes its result.

    Attributes:
        memory: A cap on what the call adds to the process, in bytes or as "1GiB".
        workers: The number of local threads. By default, a current `distributed.Client` is used if
            there is one, and otherwise the cores available.
        scheduler: The address of a Dask scheduler to run on.
        scheduler_file: A file that a Dask scheduler has written its address to.
        storage_options: Passed to fsspec, for the paths that are URLs.
        dry_run: Return only the plan, as `Result.summary`.
        quiet: Set it to False for a progress bar.
        config: A TOML file of options, for those that the call leaves out.
    """

    memory: int | str | None
    workers: int | None
    scheduler: str | None
    scheduler_file: PathLike | None
    storage_options: Mapping[str, Any] | None
    dry_run: bool
    quiet: bool
    config: PathLike | None


class Reading(TypedDict, total=False):
    """How features are taken from a source. Every function that reads features takes these.

    Attributes:
        feature_dim: The name of a cube's feature axis. The other axes are samples, and the result
            keeps them.
        features: The names of the variables or columns to use, in order.
        exclude: The names of those to leave out.
        nodata: A stored value that marks no data, besides the source's own; or "none".
        by_position: Match train and test features by their order, even if their names differ.
        allow_unwritten: Accept long runs of rows that have no chunk, as the fill value.
    """

    feature_dim: str | None
    features: Sequence[str] | None
    exclude: Sequence[str] | None
    nodata: float | str | None
    by_position: bool
    allow_unwritten: bool


class Searching(Reading, Running, total=False):
    """The options of `Reading` and of `Running`."""


def option_names(function: Callable[..., Result]) -> list[str]:
    """Return the options that one of these functions takes."""
    parameters = dict(inspect.signature(function).parameters)
    more = (
        get_args(parameters.pop("more").annotation)[0].__annotations__
        if "more" in parameters
        else {}
    )
    return [*parameters, *more]


def _configurable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Fill the arguments that a caller leaves out from the file that `config` names."""
    signature, names = inspect.signature(function), option_names(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = signature.bind(*args, **kwargs).arguments
        given |= given.pop("more", {})
        for name in given.keys() - names:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        settings = with_config(given, [*names, "json"])
        settings.pop("json", None)  # a result always has its summary
        return function(**settings)  # type: ignore[call-arg]

    return call


def _execute(command: str, more: Running, **options: Any) -> Result:
    return execute(command, Options(**{"quiet": True, **options, **more}))


@_configurable
def predict(
    train: Input = None,
    test: Input = None,
    *,
    labels: Input = None,
    test_labels: Input = None,
    k: int = 5,
    out: PathLike | None = None,
    metric: str = "euclidean",
    standardize: bool = False,
    drop_invalid: bool = False,
    weights: Weighting = "uniform",
    temperature: float = 0.07,
    regress: bool = False,
    class_weight: str | Mapping[Any, float] | None = None,
    min_confidence: float | None = None,
    proba: bool = False,
    save_neighbors: bool = False,
    plot: PathLike | None = None,
    overwrite: bool = False,
    check: bool = False,
    **more: Unpack[Searching],
) -> Result:
    """Label each test row by a vote of its k nearest train rows, or predict its targets.

    Args:
        train: The train features: a path, a URL, or a NumPy, Zarr, Dask, xarray or SciPy sparse
            array. A Zarr group stands for its array `X`. Axes after the first are flattened.
        test: The test features, likewise.
        labels: The train labels: whole numbers, booleans or text. By default, the group's `y`.
            A dict of several, by name, gives a result for each from one search.
        test_labels: The true labels, for the scores. By default, the test group's.
        k: The number of neighbours that vote. A tie goes to the smallest label.
        out: Where to write the result. Without it, the result is NumPy arrays.
        metric: "euclidean", "cosine" (1 − cos), "dot" (−x·y) or "manhattan".
        standardize: Scale features by the train set's mean and deviation.
        drop_invalid: Skip train rows with NaN or infinity instead of refusing them.
        weights: "uniform", "distance" (1/d), "softmax" (exp(−d/T)) or "scarches" (exp(−d·σ²/4));
            or, without `out`, a function from an array of distances to their weights.
        temperature: T, for softmax weights.
        regress: Predict the weighted mean of numeric targets, of shape (n,) or (n, t).
        class_weight: "balanced", or a dict of weights by class, to multiply the votes by.
        min_confidence: Make no prediction where the winner has a smaller share of the vote.
        proba: Also return every class's share of the vote.
        save_neighbors: Also return `indices` and `distances`.
        plot: A file to draw the confusion matrix in.
        overwrite: Replace an earlier knnpipe result at `out`.
        check: Only tell whether `out` holds this call's result, as `summary["up_to_date"]`.
        **more: `memory`, `feature_dim` and the rest of `knnpipe.api.Running` and `Reading`.

    Returns:
        A result with `labels`, `confidence`, `classes` and `valid`, or with `values` and `valid`.

    Raises:
        InputError: An option or input is wrong. The message says what to change.
        RunError: Storage or the cluster failed, or an input changed during the run.
    """
    return _execute("predict", **locals())


@_configurable
def neighbors(
    train: Input = None,
    test: Input = None,
    *,
    k: int = 5,
    out: PathLike | None = None,
    metric: str = "euclidean",
    standardize: bool = False,
    drop_invalid: bool = False,
    overwrite: bool = False,
    check: bool = False,
    **more: Unpack[Searching],
) -> Result:
    """Find each test row's k nearest train rows, ordered by (distance, train row).

    Without `test`, each train row is searched for among the others. The options are those of
    `predict`.

    Returns:
        A result with `indices`, `distances` and `valid`.
    """
    return _execute("neighbors", **locals())


@_configurable
def vote(
    neighbors: Input = None,
    labels: Input = None,
    *,
    test_labels: Input = None,
    k: int = 5,
    out: PathLike | None = None,
    weights: Weighting = "uniform",
    temperature: float = 0.07,
    regress: bool = False,
    class_weight: str | Mapping[Any, float] | None = None,
    min_confidence: float | None = None,
    proba: bool = False,
    plot: PathLike | None = None,
    overwrite: bool = False,
    check: bool = False,
    **more: Unpack[Running],
) -> Result:
    """Label test rows from their saved neighbours, without searching again.

    Args:
        neighbors: What `neighbors` returned or wrote, or `predict` with `save_neighbors`.
        labels: A label for each train row. A neighbour whose label is missing does not count.
        k: How many of the saved neighbours vote.

    The other options, and the result, are those of `predict`.
    """
    return _execute("vote", **locals())


@_configurable
def tune(
    train: Input = None,
    test: Input = None,
    *,
    labels: Input = None,
    test_labels: Input = None,
    k: int | Sequence[int] = TUNED_KS,
    folds: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    groups: Input = None,
    metric: str = "euclidean",
    standardize: bool = False,
    drop_invalid: bool = False,
    weights: Weighting = "uniform",
    temperature: float = 0.07,
    regress: bool = False,
    class_weight: str | Mapping[Any, float] | None = None,
    plot: PathLike | None = None,
    **more: Unpack[Searching],
) -> Result:
    """Score several values of k from one search. By default, each train row is left out in turn.

    Args:
        test: Score on this held-out set instead.
        k: The values to try.
        folds: Cross-validate on so many folds, contiguous as `numpy.array_split` cuts them.
        shuffle: Draw the folds at random, as scikit-learn's `KFold` does with this `seed`.
        groups: A group for each train row, such as its patient. Each group is left out in turn.
        plot: A file to draw the score against k in.

    The other options are those of `predict`.

    Returns:
        A result with `best_k`, and `results`: for each k its accuracy, or its RMSE and R².
    """
    return _execute("tune", **locals())


@_configurable
def distances(
    train: Input = None,
    test: Input = None,
    *,
    out: PathLike | None = None,
    metric: str = "euclidean",
    standardize: bool = False,
    drop_invalid: bool = False,
    overwrite: bool = False,
    check: bool = False,
    **more: Unpack[Searching],
) -> Result:
    """Compute the distance of every test row to every train row.

    Each entry is within 1e-9 of the direct float64 value, relatively, and is exactly 0 for equal
    rows. A pair with an invalid row is at infinity. The options are those of `predict`.

    Returns:
        A result with `distances`, of shape (m, n), and `valid`.
    """
    return _execute("distances", **locals())


@_configurable
def convert(
    inputs: Input = None,
    out: PathLike | None = None,
    *,
    label_column: str | int | None = None,
    labels: Input = None,
    regress: bool = False,
    header: str | None = None,
    decimal: str | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = True,
    config: PathLike | None = None,
    **more: Unpack[Reading],
) -> Result:
    """Copy data into a well-chunked Zarr group with X and y, or a result out to a table.

    Args:
        inputs: Any source, a CSV or TSV table, or an IDX file; or a list of paths to join.
        out: Where to write. A name that ends in .csv, .tsv or .parquet takes a result.
        label_column: The column of labels, by name or by number from 1 (−1 is the last).
        labels: Or else a source of labels. By default, the input's `y`, if it has one.
        regress: Read a CSV file's labels as numeric targets.
        header: "yes" or "no", for a CSV file whose first row could be names or data.
        decimal: "." or ",", for a CSV file in which either could be the decimal mark.
        **more: `features`, `exclude` and the rest of `knnpipe.api.Reading`.

    Returns:
        A result whose summary has the number of `rows`.
    """
    given = dict(locals())
    return run_conversion(Options(**given.pop("more"), **given), is_program=False)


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

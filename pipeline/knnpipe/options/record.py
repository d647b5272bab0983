"""Every option, with its kind, default and help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike as _PathLike
from typing import Any, TypeAlias

from knnpipe.errors import InputError
from knnpipe.options import kinds
from knnpipe.options.kinds import PATH, SOURCE, SOURCES, Kind, choice, number, whole

Input: TypeAlias = Any  # a path, a URL, or a NumPy, Zarr, Dask, xarray or SciPy sparse array
PathLike: TypeAlias = str | _PathLike[str]

TUNED_KS = (1, 3, 5, 7, 10, 15, 20, 30)  # what `tune` tries unless it is told

_MOST_PATHS = 100_000  # a longer list is the labels themselves
_WEB = {"http", "https"}
_CONFLICTS = (
    ("scheduler", "scheduler_file", "workers"),
    ("folds", "groups", "test"),
    ("features", "exclude"),
    ("labels", "label_column"),
    ("regress", "proba"),
    ("regress", "class_weight"),
    ("regress", "min_confidence"),
)


def _option(kind: Kind, text: str, default: Any = None) -> Any:
    return field(default=default, metadata={"kind": kind, "help": text})


def _flag(text: str) -> Any:
    return _option(kinds.FLAG, text, False)


@dataclass(frozen=True, repr=False)  # a repr would show credentials
class Options:
    """Every option of every command. A command's function says which of them it takes."""

    train: Input = _option(SOURCE, "The train set: an array, or a group with X and y.")
    test: Input = _option(SOURCE, "The test set: an array, or a group with X.")
    neighbors: Input = _option(SOURCE, "A result that has saved neighbours.")
    labels: Input = _option(SOURCES, "The train labels; repeat for several.  [default: its y]")
    test_labels: Input = _option(SOURCES, "The true labels, to score against.  [default: its y]")
    out: PathLike | None = _option(PATH, "Where to write.")
    k: int | Sequence[int] = _option(kinds.KS, "Neighbours for each test row.", 5)

    feature_dim: str | None = _option(kinds.NAME, "A cube's feature axis; the others are samples.")
    features: Any = _option(kinds.NAMES, "The variables or columns to use.  [default: all]")
    exclude: Any = _option(kinds.NAMES, "Variables or columns to leave out, such as an id.")
    nodata: Any = _option(
        kinds.NODATA, "A stored value that marks no data, besides the source's own."
    )
    by_position: bool = _flag("Match features by their order, even if their names differ.")

    inputs: Input = _option(kinds.INPUTS, "What to convert.")
    label_column: str | None = _option(kinds.NAME, "The table's column of labels: name or number.")
    header: str | None = _option(choice("yes", "no"), "Whether a CSV file has a row of names.")
    decimal: str | None = _option(choice(".", ","), "The decimal mark of a CSV file.")

    metric: str = _option(
        choice("euclidean", "cosine", "dot", "manhattan"), "How near two rows are.", "euclidean"
    )
    standardize: bool = _flag("Scale features by the train set's mean and deviation.")
    drop_invalid: bool = _flag("Skip train rows with NaN or infinity instead of refusing them.")
    allow_unwritten: bool = _flag("Accept long runs of rows that have no chunk, as the fill value.")

    weights: Any = _option(
        choice("uniform", "distance", "softmax", "scarches", or_function=True),
        "How much each neighbour counts.",
        "uniform",
    )
    temperature: float = _option(number("above 0", lambda t: t > 0), "T of softmax weights.", 0.07)
    regress: bool = _flag("Take the weighted mean of numeric targets, and not a vote.")
    class_weight: str | Mapping[Any, float] | None = _option(
        kinds.CLASS_WEIGHTS, """Multiply each class's votes, as in '{"rare": 3}'."""
    )
    min_confidence: float | None = _option(
        number("from 0 to 1", lambda s: 0 <= s <= 1), "Abstain below this share of the vote."
    )
    proba: bool = _flag("Also write every class's share of the vote.")
    save_neighbors: bool = _flag("Also write the neighbours' indices and distances.")
    plot: PathLike | None = _option(PATH, "Draw the scores in this PNG, SVG or PDF file.")

    folds: int | None = _option(whole(2), "Cross-validate on so many contiguous folds.")
    shuffle: bool = _flag("Draw the folds at random, from --seed.")
    groups: Input = _option(SOURCE, "Leave out each row's whole group, as this source names it.")
    seed: int = _option(whole(0, 2**32 - 1), "The same seed gives the same draws.", 0)

    memory: int | str | None = _option(
        kinds.SIZE, "Cap on resident memory, such as 1GiB.  [default: from what is available]"
    )
    workers: int | None = _option(whole(1, 4096), "Threads to use.  [default: the cores available]")
    scheduler: str | None = _option(kinds.ADDRESS, "Run on the Dask cluster with this scheduler.")
    scheduler_file: PathLike | None = _option(PATH, "Run on the cluster that this file names.")
    storage_options: Any = _option(kinds.SECRETS, "Passed to fsspec, for the paths that are URLs.")
    overwrite: bool = _flag("Replace what knnpipe wrote there before.")
    dry_run: bool = _flag("Print the plan, from metadata alone, and stop.")
    check: bool = _flag("Only tell whether --out is up to date: exit with 0 if so, else with 1.")
    quiet: bool = _flag("Show no progress and no notes.")
    json: bool = _flag("Print one JSON summary on stdout.")
    config: PathLike | None = _option(PATH, "A TOML file of these options. Flags win over it.")

    train_rows: int = _option(whole(1), "Rows in the train set.", 100_000)
    test_rows: int = _option(whole(0), "Rows in the test set.", 10_000)
    width: int = _option(whole(1), "Features in a row.", 64)
    classes: int = _option(whole(1), "Classes to draw rows from.", 10)

    def __post_init__(self) -> None:
        given = set()
        for name, option in FIELDS.items():
            if (value := getattr(self, name)) is not option.default:
                object.__setattr__(self, name, value := checked(name, value))
                given |= set() if value is False else {name}
        for names in _CONFLICTS:
            if len(both := [flag_of(name) for name in names if name in given]) > 1:
                raise InputError(f"{both[0]} and {both[1]} do not go together. Leave one out.")
        if self.shuffle and self.folds is None:
            raise InputError("--shuffle draws folds at random. Give --folds too.")
        if callable(self.weights) and self.out is not None:
            raise InputError("A result on disk cannot record a weights function. Leave out `out`.")

    @property
    def ks(self) -> tuple[int, ...]:
        """The values of k, in order."""
        return (self.k,) if isinstance(self.k, int) else tuple(self.k)

    def single_k(self) -> int:
        """Return k, for a command that takes one."""
        if len(self.ks) > 1:
            raise InputError("Only tune takes several values of k. Give one.")
        return self.ks[0]

    @property
    def memory_bytes(self) -> int | None:
        """The cap, which checking has turned into a number."""
        return None if self.memory is None else int(self.memory)

    def storage_options_for(self, location: Input) -> dict[str, Any]:
        """Return a URL's storage options: those under its protocol's name, or else all.

        A web server gets all only if no other kind of URL is in use, so that it sees no keys.
        """
        options, protocol = self.storage_options or {}, _protocol(location)
        places = [self.train, self.test, self.neighbors, self.groups, self.out]
        for several in (self.labels, self.test_labels, self.inputs):
            is_list = isinstance(several, list | tuple) and len(several) <= _MOST_PATHS
            places += (
                several.values()
                if isinstance(several, Mapping)
                else several
                if is_list
                else [several]
            )
        in_use = set(map(_protocol, [location, *places])) - {"", "file"}
        if "::" not in protocol and in_use & options.keys():
            return dict(options.get(protocol, {}))
        return {} if protocol in _WEB and in_use - _WEB else dict(options)

    def require(self, *names: str) -> None:
        """Refuse to go on without these options."""
        for name in names:
            if getattr(self, name) is None:
                raise InputError(
                    f"No {name} was given. Pass {flag_of(name)}, or set it in --config."
                )


FIELDS = {option.name: option for option in fields(Options)}


def _protocol(location: Input) -> str:
    return location.partition("://")[0] if isinstance(location, str) and "://" in location else ""


def flag_of(name: str) -> str:
    """Return an option's spelling on the command line."""
    if name == "inputs":
        return "INPUT"
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


def checked(name: str, value: Any) -> Any:
    """Return a value in the plain type of its option, or refuse it."""
    kind = FIELDS[name].metadata["kind"]
    if (plain := kind.convert(value)) is None:
        shown = "not valid" if kind is kinds.SECRETS else repr(value)
        raise InputError(f"{name} is {shown}, but it must be {kind.wanted}.")
    return plain

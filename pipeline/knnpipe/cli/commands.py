"""The commands, in the order of a workflow. Their flags come from `Options`."""

import json
import logging
import sys
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from knnpipe import __version__
from knnpipe.cli import reports
from knnpipe.errors import InputError, KnnpipeError, describe
from knnpipe.options import FIELDS, TUNED_KS, Options, by_name, flag_of, with_config

Summary = dict[str, Any]

_READING = ("feature_dim", "features", "exclude", "nodata", "by_position", "allow_unwritten")
_SEARCHING = (*_READING, "metric", "standardize", "drop_invalid")
_VOTING = ("weights", "temperature", "regress", "class_weight")
_PREDICTING = (*_VOTING, "min_confidence", "proba", "plot")
_WRITING = ("overwrite", "check")
_ALWAYS = ("storage_options", "config", "json", "quiet")
_RUNNING = ("memory", "workers", "scheduler", "scheduler_file", "dry_run", *_ALWAYS)


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrder, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Exact k-nearest-neighbour classification for data larger than memory."""


def _flag(name: str, default: Any) -> click.Parameter:
    kind, text = FIELDS[name].metadata["kind"], FIELDS[name].metadata["help"]
    spellings = [flag_of(name), name]
    if kind.flag_type is tuple:
        return click.Argument([name], nargs=-1, metavar=kind.metavar)
    if kind.flag_type is bool:
        return click.Option(spellings, is_flag=True, help=text)
    if kind.flag_type is list:
        return click.Option(spellings, multiple=True, metavar=kind.metavar, help=text)
    shown = {"metavar": kind.metavar, "default": default, "show_default": True, "help": text}
    return click.Option(spellings, type=kind.flag_type, **shown)


def _value(name: str, given: Any) -> Any:
    """Return a flag's value. Labels that are given several times become columns by name."""
    if FIELDS[name].metadata["kind"].flag_type is not list:
        return given
    return given[0] if len(given) == 1 else by_name(given)


def _command(
    *names: str, **defaults: Any
) -> Callable[[Callable[[Options], Summary]], click.Command]:
    """Register a function from options to a summary as a command with these flags."""

    def register(function: Callable[[Options], Summary]) -> click.Command:
        @click.pass_context
        def run(context: click.Context, /, **flags: Any) -> None:
            typed = (n for n in flags if context.get_parameter_source(n) != ParameterSource.DEFAULT)
            try:
                given = with_config({name: _value(name, flags[name]) for name in typed}, names)
                options = Options(**defaults | given)
                options.require(*["out"] * ("out" in names and not options.dry_run))
                _run(function, options)
            except (KnnpipeError, OSError, MemoryError) as error:
                click.echo(f"Error: {_message(error)}", err=True)
                context.exit(2 if isinstance(error, InputError) else 1)
            except KeyboardInterrupt:
                click.echo("Interrupted. Run the same command again to go on.", err=True)
                context.exit(1)

        name = function.__name__.replace("_", "-")
        flags = [_flag(n, defaults.get(n, FIELDS[n].default)) for n in names]
        cli.add_command(click.Command(name, callback=run, params=flags, help=function.__doc__))
        return cli.commands[name]

    return register


def _run(function: Callable[[Options], Summary], options: Options) -> None:
    log = logging.getLogger("knnpipe")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.WARNING if options.quiet else logging.INFO)
    summary = function(options)
    if options.json:
        click.echo(json.dumps(summary))
    else:
        click.echo(reports.in_words(summary, options))
    if options.check and not summary["up_to_date"]:
        sys.exit(1)


def _message(error: BaseException) -> str:
    if isinstance(error, KnnpipeError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Run again with a lower --memory."
    return f"{describe(error)}. Put that right, then run the same command again."


def _execute(command: str, options: Options) -> Summary:
    from knnpipe.run.execute import execute

    return dict(execute(command, options, is_program=True).summary)


@_command(
    "out", "train_rows", "test_rows", "width", "classes", "seed", "workers", "overwrite", *_ALWAYS
)
def make_data(options: Options) -> Summary:
    """Write seeded example data of any size.

    The folder that --out names gets train.zarr and test.zarr, each a group with X and y.
    """
    from knnpipe.run.example_data import make_example_data

    return dict(make_example_data(options).summary)


@_command(
    *("inputs", "out", "label_column", "labels", "regress", "header", "decimal", *_READING),
    *("overwrite", "memory", "workers", *_ALWAYS),
)
def convert(options: Options) -> Summary:
    """Copy data into well-chunked Zarr, or a result out to CSV or Parquet.

    An INPUT is any source, a CSV or TSV table, or an IDX file. Several follow each other.

    \b
    Examples:
      knnpipe convert table.csv --label-column species --out train.zarr
      knnpipe convert pred.zarr --out pred.csv
    """
    from knnpipe.run.converting import run_conversion

    return dict(run_conversion(options, is_program=True).summary)


@_command(
    *("train", "k", "folds", "shuffle", "seed", "groups", "test", "labels", "test_labels"),
    *(*_SEARCHING, *_VOTING, "plot", *_RUNNING),
    k=",".join(map(str, TUNED_KS)),
)
def tune(options: Options) -> Summary:
    """Score several values of k from one search.

    Each train row is left out in turn, unless --folds, --groups or --test says otherwise.
    """
    return _execute("tune", options)


@_command(
    *("train", "test", "out", "k", "labels", "test_labels"),
    *(*_SEARCHING, *_PREDICTING, "save_neighbors", *_WRITING, *_RUNNING),
)
def predict(options: Options) -> Summary:
    """Label test rows by a vote of their nearest train rows.

    A SOURCE is the path or URL of an array, or of a group with features X and labels y: in Zarr,
    .npy, Parquet, HDF5, .h5ad, .fvecs and the like, or a folder or glob of such files.

    \b
    Example:
      knnpipe predict --train train.zarr --test test.zarr --out pred.zarr -k 5
    """
    return _execute("predict", options)


@_command("train", "test", "out", "k", *_SEARCHING, *_WRITING, *_RUNNING)
def neighbors(options: Options) -> Summary:
    """Find the nearest train rows of each test row.

    Without --test, each train row is searched for among the others.
    """
    return _execute("neighbors", options)


@_command("neighbors", "labels", "out", "k", "test_labels", *_PREDICTING, *_WRITING, *_RUNNING)
def vote(options: Options) -> Summary:
    """Label test rows from saved neighbours, without searching again."""
    return _execute("vote", options)


@_command("train", "test", "out", *_SEARCHING, *_WRITING, *_RUNNING)
def distances(options: Options) -> Summary:
    """Write the distance of every test row to every train row."""
    return _execute("distances", options)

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
from knnpipe.options import FIELDS, Options, flag_of, with_config

Summary = dict[str, Any]

_SEARCHING = ("drop_invalid", "allow_unwritten", "memory", "workers", "scheduler", "scheduler_file")
_ASKING = ("dry_run", "check")
_WRITING = ("storage_options", "overwrite", "config", "json", "quiet")


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrder, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Exact k-nearest-neighbour classification for data larger than memory."""


def _flag(name: str) -> click.Option:
    option = FIELDS[name]
    spellings, text = [flag_of(name), name], option.metadata["help"]
    if (kind := option.metadata["kind"]) == "flag":
        return click.Option(spellings, is_flag=True, help=text)
    return click.Option(
        spellings,
        type=int if kind == "N" else str,
        metavar=kind,
        default=option.default,
        show_default=True,
        help=text,
    )


def _command(*names: str) -> Callable[[Callable[[Options], Summary]], click.Command]:
    """Register a function from options to a summary as a command with these flags."""

    def register(function: Callable[[Options], Summary]) -> click.Command:
        @click.pass_context
        def run(context: click.Context, /, **flags: Any) -> None:
            source_of = context.get_parameter_source
            given = {n: v for n, v in flags.items() if source_of(n) != ParameterSource.DEFAULT}
            try:
                _run(function, Options(**with_config(given, names)))
            except (KnnpipeError, OSError, MemoryError) as error:
                click.echo(f"Error: {_message(error)}", err=True)
                context.exit(2 if isinstance(error, InputError) else 1)
            except KeyboardInterrupt:
                click.echo("Interrupted. Run the same command again to go on.", err=True)
                context.exit(1)

        name = function.__name__.replace("_", "-")
        params: list[click.Parameter] = list(map(_flag, names))
        cli.add_command(click.Command(name, callback=run, params=params, help=function.__doc__))
        return cli.commands[name]

    return register


def _run(function: Callable[[Options], Summary], options: Options) -> None:
    log = logging.getLogger("knnpipe")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.WARNING if options.quiet else logging.INFO)
    if not options.dry_run:
        options.require("out")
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


def _search(command: str, options: Options) -> Summary:
    from knnpipe.run.execute import execute

    return dict(execute(command, options, is_program=True).summary)


@_command("out", "train_rows", "test_rows", "width", "classes", "seed", "workers", *_WRITING)
def make_data(options: Options) -> Summary:
    """Write seeded example data of any size.

    The folder that --out names gets train.zarr and test.zarr, each a group with X and y.
    """
    from knnpipe.run.example_data import make_example_data

    return dict(make_example_data(options).summary)


@_command(
    "train",
    "test",
    "out",
    "k",
    "labels",
    "test_labels",
    "save_neighbors",
    *_SEARCHING,
    *_ASKING,
    *_WRITING,
)
def predict(options: Options) -> Summary:
    """Label test rows by a vote of their nearest train rows.

    A SOURCE is the path or URL of a Zarr array, or of a group with features X and labels y.

    \b
    Example:
      knnpipe predict --train train.zarr --test test.zarr --out pred.zarr -k 5
    """
    return _search("predict", options)


@_command("train", "test", "out", "k", *_SEARCHING, *_ASKING, *_WRITING)
def neighbors(options: Options) -> Summary:
    """Find the nearest train rows of each test row.

    Without --test, each train row is searched for among the others.
    """
    return _search("neighbors", options)

"""The `unireco` command. It imports only the module of the subcommand that was asked for."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from infra import cli, console
from infra.commands import PROGRAM
from infra.errors import unknown
from infra.parser import Parser

DESCRIPTION = "One image-text model from reports, captions and labels."


class Subcommand(NamedTuple):
    """A subcommand. `module` has a `cli.Command` called `main`, and also runs as `python -m MODULE`."""

    module: str
    summary: str


COMMANDS = {
    "shard": Subcommand("pipeline.shard", "Turn raw data into a data set of WebDataset shards"),
    "check": Subcommand("trainer.check", "Verify a data set, and show what is wrong with it"),
    "train": Subcommand("trainer.run", "Train a dual encoder, or resume a run; with no flags, the demo"),
    "evaluate": Subcommand("trainer.evaluate", "Score a model on a data set"),
    "predict": Subcommand("trainer.predict", "Score each picture for each class, into a CSV"),
    "embed": Subcommand("trainer.embed", "Write a data set's image embeddings as Parquet"),
    "search": Subcommand("trainer.search", "Find the samples nearest to a text or an image"),
    "export": Subcommand("trainer.export", "Write a model in another library's form"),
    "sweep": Subcommand("tune.sweep_lambda", "Search for the best settings of a loss"),
    "compare": Subcommand("tune.compare", "Compare losses or runs over several seeds"),
    "cache": Subcommand("trainer.cache", "Show or clear the caches"),
    "ui": Subcommand("infra.ui", "Open MLflow's pages on the runs"),
}


def command(name: str) -> cli.Command:
    """Import a subcommand."""
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    return importlib.import_module(COMMANDS[name].module).main


def dispatch(argv: Sequence[str]) -> Any:
    """Run the command line that follows `unireco`."""
    wants_help = list(argv) in ([], ["help"])
    given = Parser(PROGRAM, _add_flags, description=DESCRIPTION).given(["--help"] if wants_help else argv)
    return command(given.pop("command")).function(**given)


def main() -> NoReturn:
    """The entry point of the installed command."""
    # As under `python -m`, a plug-in may lie in the working folder. It comes last, so that it hides no package.
    if not sys.flags.safe_path:
        sys.path.append(str(Path.cwd()))
    cli.run(dispatch)


def _add_flags(parser: Parser) -> None:
    parser.add_subcommands("command", {name: entry.summary for name, entry in COMMANDS.items()}, _add_command_flags)
    parser.add_request("version", "Show the version.", _say_version)


def _add_command_flags(parser: Parser, name: str) -> None:
    parser.description = command(name).description
    command(name).add_flags(parser)


def _say_version() -> None:
    from importlib import metadata

    console.say(f"{PROGRAM} {metadata.version(PROGRAM)}")

"""The `unireco` command. It imports a subcommand's module by name, and only when that one is asked for."""

import importlib
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from infra import console
from infra.errors import UserError, unknown

PROGRAM = "unireco"


class Command(NamedTuple):
    """A subcommand. `module` has a `main(argv)`, and also runs as `python -m MODULE`."""

    module: str
    summary: str


COMMANDS = {
    "shard": Command("pipeline.shard", "Turn raw data into a data set of WebDataset shards"),
    "check": Command("pipeline.check", "Verify a data set, and write a page that shows it"),
    "train": Command("trainer.run", "Train a dual encoder, or carry on a run; with no flags, the demo"),
    "evaluate": Command("trainer.evaluate", "Score a model on a data set"),
    "predict": Command("trainer.predict", "Score each picture for each class, into a CSV"),
    "embed": Command("trainer.embed", "Write a data set's image embeddings as Parquet"),
    "search": Command("trainer.search", "Find the samples nearest to a text or an image"),
    "export": Command("trainer.export", "Write a model in another library's form"),
    "sweep": Command("tune.sweep_lambda", "Search for the best settings of a loss"),
    "compare": Command("tune.compare", "Compare losses or runs over several seeds"),
    "ui": Command("infra.ui", "Open MLflow's pages on the runs"),
}

_typed_program = False  # whether the user typed `unireco`, and not `python -m`


def spelled(module: str, *arguments: object) -> str:
    """A command line for a usage or a hint, in the form that the user typed, and quoted for a shell."""
    name = next((name for name, command in COMMANDS.items() if command.module == module), None)
    start = [PROGRAM, name] if _typed_program and name else ["python", "-m", module]
    return shlex.join([*start, *map(str, arguments)])


def usage() -> str:
    """What `unireco --help` prints."""
    width = max(map(len, COMMANDS))
    lines = "\n".join(f"  {name:<{width}}  {command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: {PROGRAM} COMMAND [ARGUMENTS]\n\nOne image-text model from reports, captions and labels.\n\n"
        f"commands:\n{lines}\n\n`{PROGRAM} COMMAND --help` lists a command's arguments, and `--version` the version."
    )


def main() -> None:
    """The entry point of the installed command."""
    if sys.argv[1:2] in ([], ["-h"], ["--help"], ["help"]):
        console.say(usage())
    elif sys.argv[1] == "--version":
        from importlib import metadata

        console.say(f"{PROGRAM} {metadata.version(PROGRAM)}")
    else:
        from infra import cli

        cli.run(_dispatch)


def _dispatch(argv: list[str]) -> None:
    global _typed_program
    name, *arguments = argv
    if name.startswith("-"):
        raise UserError(f"Name a command before {name}. See `{PROGRAM} --help`.")
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    _typed_program = True
    # As under `python -m`, a plug-in may lie in the working folder. It comes last, so that it hides no package.
    if not sys.flags.safe_path:
        sys.path.append(str(Path.cwd()))
    importlib.import_module(COMMANDS[name].module).main(arguments)


if __name__ == "__main__":
    main()

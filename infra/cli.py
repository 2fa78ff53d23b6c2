"""What every command shares: its parser and its exit codes."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from infra import console
from infra.errors import Failure, Stopped, UserError


class Parser(ArgumentParser):
    """A jsonargparse parser whose complaints are one line, without the usage."""

    def __init__(self, command: str = "", description: str | None = None, **options: Any) -> None:
        options.setdefault("prog", f"python -m {command}")
        super().__init__(description=description, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{' '.join(message.split()).rstrip('.')}. See `{self.prog} --help`.")


def run(main: Callable[[list[str]], object]) -> NoReturn:
    """Call a command's `main(argv)`, and exit as it deserves."""
    try:
        main(sys.argv[1:])
    except Stopped as stop:
        console.say(str(stop))
        sys.exit(stop.exit_code)
    except Failure as failure:
        console.error(str(failure))
        sys.exit(failure.exit_code)
    except KeyboardInterrupt:
        console.say("Interrupted. Run the same command again to carry on.")
        sys.exit(Stopped.exit_code)
    sys.exit(0)

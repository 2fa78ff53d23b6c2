"""What every command shares: how its flags are declared and parsed, and its exit codes."""

import argparse
import inspect
import os
import select
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, get_type_hints

from docstring_parser import DocstringStyle
from docstring_parser import parse as parse_docstring
from jsonargparse import ArgumentParser, DefaultHelpFormatter

from infra import commands, console, env
from infra.errors import Failure, Stopped, UserError, storage_faults, unknown

YES_OR_NO = ("true", "false", "yes", "no", "on", "off")


class Flag(NamedTuple):
    """One field of a dataclass, or one parameter of a function. `default` is MISSING if it is not a plain value."""

    name: str
    type: Any
    default: Any
    help: str
    required: bool
    positional: bool


def flags_of(declared: Any, skip: Collection[str] = (), prefix: str = "") -> Iterator[Flag]:
    """The flags that a dataclass or a function declares. A field that is a dataclass gives dotted flags."""
    types = get_type_hints(declared, include_extras=True)
    documented = reversed(declared.__mro__) if is_dataclass(declared) else [declared]  # type: ignore[union-attr]
    texts = {
        entry.arg_name: " ".join((entry.description or "").split())
        for each in documented
        for entry in parse_docstring(each.__doc__ or "", DocstringStyle.GOOGLE).params
    }
    defaults = {each.name: each.default for each in fields(declared)} if is_dataclass(declared) else {}
    for name, each in inspect.signature(declared).parameters.items():
        if each.kind is each.VAR_KEYWORD or name in skip:
            continue
        if is_dataclass(types[name]):
            yield from flags_of(types[name], prefix=f"{prefix}{name}.")
            continue
        required = each.default is each.empty
        default = MISSING if required else defaults.get(name, each.default)
        positional = required and each.kind is not each.KEYWORD_ONLY
        yield Flag(prefix + name, types[name], default, texts[name], required, positional)


def summary(declared: Any) -> str:
    """A docstring without its Args, Returns and Raises."""
    return (parse_docstring(declared.__doc__, DocstringStyle.GOOGLE).description or "").strip()


def chosen(argv: list[str], what: str, names: Collection[str]) -> str | None:
    """The source or task that a command line names, whose own flags the parser then needs."""
    name = next((word for word in argv if word in names), None)
    if name is None and argv and not argv[0].startswith("-"):
        raise unknown(what, argv[0], names)
    return name


class _Help(DefaultHelpFormatter):
    """States a default that is a plain value, and leaves out the types that jsonargparse would append."""

    def _get_help_string(self, action: argparse.Action) -> str:
        default = action.default
        is_plain = default is not None and default is not False and default not in (argparse.SUPPRESS, "default")
        words = " ".join(map(str, default)) if isinstance(default, tuple) else "true" if default is True else default
        return (action.help or "") + (f" Default: {words}." if is_plain else "")


class Parser(ArgumentParser):
    """A jsonargparse parser whose flags are declared by dataclasses and functions, and whose errors are one line."""

    def __init__(self, command: str = "", description: str | None = None, **options: Any) -> None:
        options.setdefault("prog", commands.spelled(command))
        super().__init__(description=description, formatter_class=_Help, allow_abbrev=True, **options)
        self._counts: dict[str, int | Literal["switch", "several", "one or several"]] = {}
        self._positional_count = 0

    def add_flags(
        self,
        declared: Any,
        *,
        skip: Collection[str] = (),
        choices: Mapping[str, Collection[str]] | None = None,
        nullable: bool = False,
    ) -> None:
        """Add a flag for each field of a dataclass, or each parameter of a function.

        The docstring's Args are the help. What has no default is positional, unless it is keyword-only. By type:
        `bool` is `--flag` or `--flag false`; `Literal` gives choices; `list[T]` takes several words, and
        `list[list[T]]` may be given again; `str | list[str]` takes several, or one in front of the positional
        arguments; `Annotated[T, "DIR"]` names the value in the help.

        Args:
            declared: The dataclass or function.
            skip: Names that get no flag.
            choices: The values of a flag, by its name, where a registry holds them.
            nullable: The word null is None wherever the type allows it, so that a flag can undo a file's key.
        """
        groups: dict[str, Any] = {"": self}
        for flag in flags_of(declared, skip):
            group, _, short = flag.name.rpartition(".")
            if group not in groups:
                groups[group] = self.add_argument_group(group)
            options, count = _reading(flag.type, nullable)
            options["help"] = flag.help
            if names := (choices or {}).get(flag.name):
                options |= {
                    "choices": list(names),
                }
                options["help"] += f" It is one of {', '.join(names)}." if flag.positional else ""
            if flag.positional or "choices" not in options:
                options.setdefault("metavar", short.upper())
            if flag.positional:
                self._positional_count += 1
                groups[group].add_argument(flag.name, **options)
                continue
            if flag.required:
                options["required"] = True
            else:
                options["default"] = argparse.SUPPRESS if flag.default in (None, MISSING) else flag.default
            self._counts[f"--{flag.name}"] = count
            groups[group].add_argument(f"--{flag.name}", **options)

    def given(self, argv: list[str]) -> dict[str, Any]:
        """The values that a command line gives, by their dotted names. Defaults are left to what declared them."""
        words = self._without_greed(argv) if self._positional_count else argv
        return dict(self.parse_args(words, defaults=False).items())

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{' '.join(message.split()).rstrip('.')}. See `{self.prog} --help`.")

    def _without_greed(self, argv: list[str]) -> list[str]:
        """argparse gives a flag every word after it. Join each to its own value, so that positionals may follow."""
        words, free, spare, singles = list(argv), 0, 0, []
        starts = [place for place, word in enumerate(argv) if word.startswith("--")]
        greedy: dict[int, int] = {}  # where the words of each flag that takes several end, by where it starts
        for start, end in zip([-1, *starts], [*starts, len(argv)], strict=True):
            following = argv[start + 1 : end]
            count = 0 if start < 0 or "=" in argv[start] else self._count_of(argv[start])
            if count == "switch":
                count = int(bool(following) and following[0].lower() in YES_OR_NO)
                words[start] += "" if count else "=true"
            if count == "one or several" and len(following) > 1:
                singles.append(start)
                spare += len(following) - 1
            free += len(following[count:]) if isinstance(count, int) else 0
            greedy |= {} if isinstance(count, int) else {start: end}
        if free + spare == self._positional_count:
            for start in reversed(singles):
                words[start : start + 2] = ["=".join(words[start : start + 2])]
        elif singles and 0 < self._positional_count - free < greedy[singles[-1]] - singles[-1] - 1:
            # As in `INPUT --label_column A B OUT`: its last words stay, and the flags that take several go to the end.
            greedy[singles[-1]] -= self._positional_count - free
            moved = {place for start, end in greedy.items() for place in range(start, end)}
            words = [words[place] for place in sorted(range(len(words)), key=moved.__contains__)]
        return words

    def _count_of(self, word: str) -> int | str:
        """How many words a flag takes. It may be abbreviated, as argparse allows."""
        matches = [word] if word in self._counts else [name for name in self._counts if name.startswith(word)]
        return self._counts[matches[0]] if len(matches) == 1 else 0


def _reading(kind: Any, nullable: bool) -> tuple[dict[str, Any], Any]:
    """The arguments of `add_argument` that read a value of this type, and how many words it takes."""
    if get_origin(kind) is Annotated:
        kind, *names = get_args(kind)
        metavar = names[0] if len(names) == 1 else tuple(names)
        options, count = _reading(kind, nullable)
        return options | {"metavar": metavar}, count
    kinds = (
        [each for each in get_args(kind) if each is not NoneType] if get_origin(kind) in (Union, UnionType) else [kind]
    )
    if several := next((each for each in kinds if get_origin(each) in (list, Sequence)), None):
        (item,) = get_args(several)
        if get_origin(item) is list:
            return {"nargs": "+", "action": "append"}, "several"
        options = {"type": dict[str, Any] | str} if is_dataclass(item) else _reading(item, nullable)[0]
        return options | {"nargs": "+"}, "one or several" if str in kinds else "several"
    if bool in kinds:
        return {"type": kind, "nargs": "?", "const": True, "metavar": "true|false"}, "switch"
    # With no type, a word stays as it was typed: YAML would read '' and null as None.
    options = {"type": kind} if nullable or {int, float} & set(kinds) else {}
    if len(kinds) == 1 and get_origin(kinds[0]) is Literal:
        names = list(get_args(kinds[0]))
        options |= {"metavar": f"{{{','.join(names)}}}"} if nullable else {"choices": names}
    return options, 1


def run(main: Callable[[list[str]], object]) -> NoReturn:
    """Call a command's `main(argv)`, and exit as it deserves."""
    env.apply()
    try:
        with console.command_output(), storage_faults():
            main(sys.argv[1:])
    except Stopped as stop:
        console.say(str(stop))
        sys.exit(stop.exit_code)
    except Failure as failure:
        console.error(str(failure))
        sys.exit(failure.exit_code)
    except BrokenPipeError:
        if not _has_lost_its_reader():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail as well
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        console.say("Interrupted. Run the same command again to carry on.")
        sys.exit(Stopped.exit_code)
    sys.exit(0)


def _has_lost_its_reader() -> bool:
    """Whether standard output is a pipe that was closed at its other end, as by `head`."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))

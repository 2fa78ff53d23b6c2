"""The parser of every command: argparse, with flags that functions and dataclasses declare."""

import argparse
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, NoReturn, get_origin

from infra.errors import UserError, unknown
from infra.flags import YES_OR_NO, Flag, flags_of, members, read_value
from infra.flags import choices as literal_values

LOCAL = Flag("local", (bool,), (), False, "Start no Ray. This command never does.", required=False, positional=False)


class _Call(argparse.Action):
    """Hands a flag's words to a function."""

    def __init__(self, receive: Callable[[Any], object], **options: Any) -> None:
        options.update(required=False, default=argparse.SUPPRESS)  # the parser names what is missing itself
        super().__init__(**options)
        self.receive = receive

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        self.receive(values)


class Parser(argparse.ArgumentParser):
    """Reads one command line. A mistake raises a UserError of one line.

    Args:
        prog: The words that lead to it, such as "unireco shard".
        add_flags: Declares its flags. It is called only when the parser is used, so that a command imports nothing
            for the sake of another.
    """

    def __init__(self, prog: str, add_flags: Callable[["Parser"], object], **options: Any) -> None:
        layout = partial(argparse.HelpFormatter, max_help_position=34)
        super().__init__(prog, add_help=False, allow_abbrev=False, formatter_class=layout, **options)
        self._declare = add_flags
        self._flags: dict[str, Flag] = {}
        self._rare: list[argparse.Action] = []
        self._subcommands: Any = None
        self._passed_on: str | None = None
        self._given: dict[str, Any] = {}
        self._words: list[str] = []  # the positional arguments
        self._last_names: tuple[str, int] | None = None  # the last `str | list[str]` flag, and the words before it

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values that a command line gives, by their dotted names. Defaults are left to what declared them."""
        return vars(self.parse_args(argv))

    def add_flags(
        self,
        declared: Any,
        *,
        common: Collection[str] | None = None,
        skip: Collection[str] = (),
        choices: Mapping[str, Collection[str]] | None = None,
        renamed: Mapping[str, str] | None = None,
        as_words: bool = False,
    ) -> None:
        """Add a flag for each field of a dataclass, or each parameter of a function.

        The docstring's Args are the help. What has no default is positional, unless it is keyword-only. By type:
        `bool` is `--flag` or `--flag false`; `Literal` gives choices; `list[T]` takes several words, and
        `list[list[T]]` may be given again; a `dict` also takes `--flag.KEY VALUE`; `Annotated[T, "DIR"]` names the
        value in the help. A last positional of the type `T | list[T]` takes all the words that are left.

        Args:
            declared: The dataclass or function.
            common: The optional flags that --help shows. --help_all adds the rest. Default: all of them.
            skip: Names that get no flag.
            choices: The values of a flag, by its name, where a registry holds them.
            renamed: The flag for a name that means something else on another command.
            as_words: Leave the values as they were typed, for a caller that reads them as it reads a file's.
        """
        for flag in flags_of(declared, skip):
            if names := (choices or {}).get(flag.name):
                flag = flag._replace(types=(Literal[tuple(names)],))
            is_common = common is None or flag.name in common or flag.required
            self._add(flag, (renamed or {}).get(flag.name, flag.name), is_common, as_words)

    def add_subcommands(
        self, name: str, summaries: Mapping[str, str], add_flags: Callable[["Parser", str], object]
    ) -> None:
        """Make the first word choose among subcommands. It is given as `name`.

        Args:
            name: What they are, such as "source".
            summaries: A line on each.
            add_flags: Declares the flags of the one that was chosen. A `module:Class` may be chosen too.
        """
        subparsers = self.add_subparsers(dest=name, metavar=name.upper(), title=f"{name}s", prog=self.prog)

        def add(choice: str) -> None:
            line = summaries.get(choice, "").replace("%", "%%")
            subparsers.add_parser(choice, help=line, add_flags=lambda parser: add_flags(parser, choice))

        for choice in summaries:
            add(choice)
        self._subcommands = subparsers, add
        self.usage = f"%(prog)s {name.upper()} ..."
        self.epilog = f"`{self.prog} {name.upper()} --help` lists the arguments."

    def pass_on(self, name: str, usage: str) -> None:
        """Give all words but --help as a list called `name`, for another program to read."""
        self._passed_on, self.usage = name, f"%(prog)s {usage}"

    def add_request(self, flag: str, help: str, answer: Callable[[], object]) -> None:
        """Add a flag such as --version, which calls `answer` and exits."""

        def receive(_: object) -> None:
            answer()
            self.exit()

        self._add_spellings(flag, receive, nargs=0, help=help)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        self._declare(self)
        self._add_shared_flags()
        if self._subcommands:
            self._check_subcommand(args)
        for word in {word.partition("=")[0] for word in args}:
            self._add_mapping_key(word)
        namespace, rest = super().parse_known_args(args, namespace)
        if self._passed_on:
            self._given[self._passed_on] = rest
        else:
            self._refuse_unknown_flags(rest)
            self._assign_positionals([*self._words, *rest])
        vars(namespace).update(self._given)
        return namespace, []

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith(("?", ".")) else "."
        raise UserError(f"{message[0].upper()}{message[1:]}{stop} See `{self.prog} --help`.")

    def _add(self, flag: Flag, spelling: str, is_common: bool, as_words: bool = False) -> None:
        self._flags[spelling] = flag
        metavar, text = flag_metavar(flag), flag_help(flag)
        if flag.positional:
            self.add_argument(flag.name, action=_Call, receive=self._words.append, metavar=metavar, help=text)
            return
        nargs = "+" if flag.item else "?" if bool in flag.types else None
        receive = partial(self._receive, spelling, as_words)
        action = self._add_spellings(spelling, receive, nargs=nargs, metavar=metavar, help=text)
        if not is_common:
            self._rare.append(action)

    def _add_spellings(self, name: str, receive: Callable[[Any], object], **options: Any) -> argparse.Action:
        """A hyphen works for an underscore. The help shows only the underscore, which YAML and Python use too."""
        if "_" in name:
            hidden: dict[str, Any] = options | {"help": argparse.SUPPRESS}
            self.add_argument(f"--{name.replace('_', '-')}", action=_Call, receive=receive, **hidden)
        return self.add_argument(f"--{name}", action=_Call, receive=receive, **options)

    def _add_shared_flags(self) -> None:
        if not (self._subcommands or self._passed_on):
            needed = [
                f"{flag_metavar(flag)}" if flag.positional else f"--{name} {flag_metavar(flag)}"
                for name, flag in self._flags.items()
                if flag.required
            ]
            self.usage = " ".join(["%(prog)s", *needed, "[FLAGS]"])
            if "out" in self._flags and self._flags["out"].positional:
                self._add_spellings("out", partial(self._given.__setitem__, "out"), help="Another way to give OUT.")
            if "local" not in self._flags:
                self._add(LOCAL, "local", is_common=False)
        self.add_argument("-h", "--help", action=_Call, receive=self._show_short_help, nargs=0, help="Show this page.")
        self.add_request("help_all", "Show every flag." if self._rare else argparse.SUPPRESS, self.print_help)

    def _show_short_help(self, _: object) -> None:
        for action in self._rare:
            action.help = argparse.SUPPRESS
        self.print_help()
        self.exit()

    def _check_subcommand(self, args: Sequence[str]) -> None:
        subparsers, add = self._subcommands
        what, first = subparsers.dest, args[0] if args else ""
        if not first or first.startswith("-"):
            super().parse_known_args(args[:1] if first else [])  # --help and --version answer and exit here
            self.error(f"Name the {what} first: {', '.join(subparsers.choices)}")
        elif ":" in first:
            add(first)
        elif first not in subparsers.choices:
            raise unknown(what, first, subparsers.choices)

    def _add_mapping_key(self, word: str) -> None:
        """Declare a flag such as --loss.options.bias, whose last part is the user's own."""
        for name, flag in self._flags.items():
            for prefix in {f"--{name}.", f"--{name.replace('_', '-')}."}:
                if flag.is_mapping and word.startswith(prefix):
                    receive = partial(self._given.__setitem__, f"{flag.name}.{word.removeprefix(prefix)}")
                    self.add_argument(word, action=_Call, receive=receive, help=argparse.SUPPRESS)

    def _receive(self, spelling: str, as_words: bool, words: Any) -> None:
        flag = self._flags[spelling]
        if bool in flag.types and not (words and (as_words or words.lower() in YES_OR_NO)):
            if words is not None:  # argparse gave a switch the positional argument that follows it
                self._words.append(words)
            words = "true"
        try:
            if as_words:
                value = words
            elif get_origin(flag.item) is list:
                value = [*self._given.get(flag.name, []), words]
            elif flag.item:
                value = [read_value(members(flag.item), word) for word in words]
            else:
                value = _read_word(flag, words)
        except ValueError as error:
            self.error(f"--{spelling} {error}")
        if flag is not LOCAL:
            self._given[flag.name] = value
        if flag.item and str in flag.types:
            self._last_names = flag.name, len(self._words)

    def _refuse_unknown_flags(self, words: Sequence[str]) -> None:
        if flag := next((word.partition("=")[0] for word in words if word.startswith("-")), None):
            known = {f"--{name}": each.name for name, each in self._flags.items() if not each.positional}
            typed = flag.lstrip("-").replace("-", "_")
            near = [spelling for spelling, name in known.items() if typed in spelling or typed == name][:3]
            near = near or get_close_matches(f"--{typed}", known, cutoff=0.7)
            self.error(f"Unknown flag {flag}. Did you mean {' or '.join(near)}?" if near else f"Unknown flag {flag}")

    def _assign_positionals(self, words: list[str]) -> None:
        wanted = [flag for flag in self._flags.values() if flag.positional and flag.name not in self._given]
        if self._last_names and len(words) < len(wanted):
            # As in `--label_column kind INPUT OUT`, where argparse gave the flag all three words.
            (name, place), lacking = self._last_names, len(wanted) - len(words)
            if lacking < len(names := self._given[name]):
                self._given[name], words[place:place] = names[:-lacking], names[-lacking:]
        self._given |= {flag.name: word for flag, word in zip(wanted, words, strict=False)}
        if len(words) > len(wanted):
            if not (wanted and wanted[-1].item):
                self.error(f"There is one argument too many: {words[len(wanted)]!r}")
            self._given[wanted[-1].name] = words[len(wanted) - 1 :]
        missing = [
            f"{flag_metavar(flag)}" if flag.positional else f"--{name}"
            for name, flag in self._flags.items()
            if flag.required and flag.name not in self._given
        ]
        if missing:
            self.error(f"Give {' and '.join(missing)}")


def _read_word(flag: Flag, word: str) -> Any:
    """A path, or any other type that is not a number, a switch or a choice, gets the word as it was typed."""
    is_checked = literal_values(flag.types) or {bool, int, float} & set(flag.types)
    return read_value(flag.types, word) if is_checked else word


def flag_metavar(flag: Flag) -> str | tuple[str, ...]:
    if flag.metavar:
        return flag.metavar[0] if len(flag.metavar) == 1 else flag.metavar
    if bool in flag.types:
        return "true|false"
    if len(flag.types) == 1 and (names := literal_values(flag.types)):
        return f"{{{','.join(names)}}}"
    return flag.name.rpartition(".")[2].upper()


def flag_help(flag: Flag) -> str:
    """The flag's line of the docstring, and its default if that is a plain value and the line gives none."""
    text, default = flag.help, None if "Default:" in flag.help else flag.default
    if default is True:
        text += " Default: true."
    elif isinstance(default, tuple) and default:
        text += f" Default: {' '.join(map(str, default))}."
    elif default is not False and default not in (None, MISSING, "default", ()):
        text += f" Default: {default}."
    return text.replace("%", "%%")

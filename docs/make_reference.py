"""Write reference.md and api.md from the flags and the docstrings: `python docs/make_reference.py`."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import unireco
from infra.flags import Flag
from infra.parser import Parser, flag_help, flag_metavar
from trainer.model.dual_encoder import DualEncoder
from unireco.cli import COMMANDS, command

NOTICE = "<!-- Written by docs/make_reference.py. To change this page, edit the docstrings and run that script. -->"
COMMANDS_INTRO = """Every command takes `--local`, which starts no Ray, and a hyphen works for an underscore.
`--help` shows a command's usual flags, and `--help_all` the rest. The flags of `train` are also the keys of a YAML
file and of `Config`. Their defaults are those of a manual run: `auto` chooses its own, and a recipe or a resumed run
[comes before them](training.md#keys)."""
API_INTRO = """Import these names from `unireco`. The commands call the same functions, so each
[flag](reference.md) is a keyword argument. Wrong input raises `ValueError`. The [tutorial](tutorial.md#5-in-python)
has an example."""
# The public methods of each class. `load_model` gives the model.
METHODS = {
    "Config": ["changed", "to_dict"],
    "DataSet": ["rows", "read", "extra"],
    "Searcher": ["search"],
    "Source": ["read"],
}
MODEL_METHODS = ["predict", "embed_images", "embed_texts", "classify", "heat_map"]


class Recorder(Parser):
    """Collects what a command declares: a table row for each flag, and a Recorder for each subcommand."""

    def __init__(self, prog: str, add_flags: Callable[[Parser], object], description: str | None = None) -> None:
        super().__init__(prog, add_flags, description=description)
        self.rows: list[str] = []
        self.positionals: list[str] = []
        self.children: list[Recorder] = []
        add_flags(self)
        self.rows.sort(key=lambda row: row.startswith("| `--"))

    def _add(self, flag: Flag, spelling: str, is_common: bool, as_words: bool = False) -> None:
        metavar = flag_metavar(flag)
        value = metavar if isinstance(metavar, str) else " ".join(metavar)
        if flag.types == (bool,):
            value = f"[{value}]"
        if flag.item:
            value += " ..."
        if flag.positional:
            self.positionals.append(value)
        cells = f"`{value}`" if flag.positional else f"`--{spelling} {value}`", escaped(flag_help(flag))
        self.rows.append("| {} | {} |".format(*(cell.replace("|", r"\|") for cell in cells)))

    def add_subcommands(
        self, name: str, summaries: Mapping[str, str], add_flags: Callable[[Parser, str], object]
    ) -> None:
        for choice in summaries:
            self.children.append(Recorder(f"{self.prog} {choice}", lambda parser, c=choice: add_flags(parser, c)))
        self.positionals = [name.upper(), *self.children[0].positionals]
        self.rows = [row for row in self.children[0].rows if all(row in each.rows for each in self.children)]


def escaped(text: str) -> str:
    """Help text as Markdown that shows the same characters."""
    return re.sub(r"`[^`]*`|[*<\[]", lambda found: found[0] if len(found[0]) > 1 else "\\" + found[0], text)


def table(rows: list[str]) -> list[str]:
    return ["\n".join(["| Argument | Meaning |", "|---|---|", *rows])] if rows else []


def command_sections() -> Iterator[str]:
    training_rows: list[str] = []
    for name in COMMANDS:
        found = Recorder(name, command(name).add_flags, command(name).description)
        yield from (f"## {name}", f"`{' '.join(['unireco', name, *found.positionals])}`", described(found))
        if name in ("sweep", "compare"):
            yield "It also takes the keys of [`train`](#train)."
            found.rows = [row for row in found.rows if row not in training_rows]
        elif name == "train":
            training_rows = found.rows
        yield from table(found.rows)
        for child in found.children:
            yield from (f"### {child.prog}", described(child))
            yield from table([row for row in child.rows if row not in found.rows])


def described(found: Recorder) -> str:
    return escaped(inspect.cleandoc(found.description or ""))


def api_entry(heading: str, name: str, value: Any) -> Iterator[str]:
    """A signature without its annotations, and the docstring with each of its sections as a list."""
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    summary, *sections = re.split(r"^(\w+):$", inspect.getdoc(value) or "", flags=re.MULTILINE)
    yield f"{heading} {name}"
    if name == "Config":
        yield from ("`Config(**keys)`, with the keys of [`train`](reference.md#train)", escaped(summary.strip()))
        return
    yield from (f"`{name}{signature}`", escaped(summary.strip()))
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [" ".join(entry.split()) for entry in re.split(r"\n {4}(?! )", body) if entry.strip()]
        if title in ("Args", "Attributes"):
            yield "\n".join(re.sub(r"^([\w, ]+):", r"- `\1`:", escaped(entry)) for entry in entries)
        else:
            yield f"**{title}:** {escaped(' '.join(entries))}"


def api_sections() -> Iterator[str]:
    for name in sorted(unireco.__all__, key=lambda name: (name[0].isupper(), name)):
        value = getattr(unireco, name)
        yield from api_entry("##", name, value)
        for method in METHODS.get(name, []):
            yield from api_entry("###", f"{name}.{method}", getattr(value, method))
        if name == "load_model":
            for method in MODEL_METHODS:
                yield from api_entry("###", f"model.{method}", getattr(DualEncoder, method))


def pages() -> dict[str, str]:
    """The text of each generated page, by its file name."""
    parts = {
        "reference.md": ["# Commands and keys", NOTICE, COMMANDS_INTRO, *command_sections()],
        "api.md": ["# Python API", NOTICE, API_INTRO, *api_sections()],
    }
    return {name: "\n\n".join(filter(None, paragraphs)) + "\n" for name, paragraphs in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")

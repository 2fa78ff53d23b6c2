"""The code in the manual, so that tests can run it."""

import re
import shlex
from pathlib import Path

from unireco.cli import COMMANDS

DOCS = Path(__file__).parents[1] / "docs"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for kind, code in FENCED.findall((DOCS / page).read_text("utf-8")) if kind == language]


def commands(text):
    """Each `unireco COMMAND ...` or `python -m MODULE ...` in the text, as (module, arguments)."""
    lines = re.findall(rf"(?:python -m (\S+)|(?<!`)unireco ({'|'.join(COMMANDS)})) (.*)", text.replace("\\\n", " "))
    return [(module or COMMANDS[name].module, shlex.split(rest, comments=True)) for module, name, rest in lines]

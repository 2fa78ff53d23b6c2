"""The code in the manual, so that tests can run it."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(text):
    """Each `python -m MODULE ...` in the text, as (module, arguments)."""
    lines = re.findall(r"python -m (\S+) (.*)", text.replace("\\\n", " "))
    return [(module, shlex.split(rest, comments=True)) for module, rest in lines]

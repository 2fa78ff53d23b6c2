"""How a message counts and lists things."""

from collections.abc import Collection, Sequence
from itertools import islice


def plural(count: int, noun: str, several: str | None = None) -> str:
    """Such as `1 class` or `1,200 classes`. `several` is the plural of a noun that does not just add s or es."""
    if count == 1:
        return f"1 {noun}"
    regular = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {several or regular}"


def counted(names: Collection[str], noun: str, several: str | None = None) -> str:
    """Such as `3 tables (a.csv, b.csv, …)`."""
    return f"{plural(len(names), noun, several)} ({first_few(names, 2)})"


def first_few(names: Collection[str], most: int) -> str:
    """Such as `a, b, …`, for a message that gives their number itself."""
    shown = ", ".join(name[:100] for name in islice(names, most))
    return f"{shown}, …" if len(names) > most else shown


def some_of(names: Sequence[str], most: int = 20) -> str:
    """Such as `a, b and 3 more`. Names that hold commas are set apart by semicolons."""
    separator = "; " if any("," in name for name in names) else ", "
    shown = separator.join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def shortened(text: str, most: int) -> str:
    """The text, or its first `most` characters and an ellipsis."""
    return text if len(text) <= most else f"{text[:most]}…"

"""All that unireco prints. Text is never read as markup, so users' words come out as written."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

SECONDS_BETWEEN_LINES = 20

Report = Callable[..., None]
_in_progress = ContextVar("in_progress", default=False)


def say(text: str = "") -> None:
    print(text, flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def error(text: str) -> None:
    print(f"error: {text}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns: the first to the left, the others to the right, floats with one decimal."""
    cells = [[f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        say("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


@contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Report]:
    """Yield `report(done, note="")`. It draws a bar on a terminal, and writes a line now and then in a log.

    Work inside other work that shows its progress shows none of its own.
    """
    if _in_progress.get():
        yield lambda done, note="": None
        return
    token = _in_progress.set(True)
    try:
        with (_bar if sys.stdout.isatty() else _lines)(title, total, start) as report:
            yield report
    finally:
        _in_progress.reset(token)


@contextmanager
def _bar(title: str, total: int, start: int) -> Iterator[Report]:
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    with bars.Progress(*columns, transient=True, speed_estimate_period=300) as bar:
        task = bar.add_task(title, total=total, completed=start, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)


@contextmanager
def _lines(title: str, total: int, start: int) -> Iterator[Report]:
    began = printed = time.monotonic()

    def report(done: int, note: str = "") -> None:
        nonlocal printed
        now = time.monotonic()
        if now - printed >= SECONDS_BETWEEN_LINES and done > start:
            printed = now
            left = timedelta(seconds=round((now - began) / (done - start) * (total - done)))
            say(f"{title} {done:,}/{total:,}, {left} left  {note}".rstrip())

    yield report

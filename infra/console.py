"""All that unireco prints. Text is never read as markup, so users' words come out as written."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

SECONDS_BETWEEN_LINES = 20

Report = Callable[..., None]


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
    """Yield `report(done, note="")`. It draws a bar on a terminal, and writes a line now and then in a log."""
    if not sys.stdout.isatty():
        yield _Lines(title, total, start)
        return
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


class _Lines:
    def __init__(self, title: str, total: int, start: int) -> None:
        self.title, self.total, self.start = title, total, start
        self.began = self.printed = time.monotonic()

    def __call__(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        if now - self.printed < SECONDS_BETWEEN_LINES or done <= self.start:
            return
        self.printed = now
        left = timedelta(seconds=round((now - self.began) / (done - self.start) * (self.total - done)))
        say(f"{self.title} {done:,}/{self.total:,}, {left} left  {note}".rstrip())

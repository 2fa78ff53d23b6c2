"""All that unireco prints. It goes through the logger "unireco", so a host program can silence or redirect it.

Users' text stays text: it is never read as markup, and a control character in it is shown as its escape.
"""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING

from infra.streams import StreamsHandler, escape_what_cannot_be_encoded, printable

if TYPE_CHECKING:
    from rich.progress import Progress, Task, TaskID

SECONDS_BETWEEN_LINES = 20.0  # of progress in a log
SECONDS_BEFORE_A_BAR = 1.0  # shorter work would only flicker
SECONDS_OF_SILENCE = 30.0  # after which a command says that it is still working
SECONDS_OF_PACE = 300.0  # the time left follows the pace of this long, since a validation may pause the steps
TICK_SECONDS = 0.5
# What moves the cursor, starts an escape code, ends a line or reorders one. A tab is harmless.
CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

Report = Callable[..., None]
_is_quiet = ContextVar("is_quiet", default=False)

# As in transformers, the logger has a handler of its own, so that a script or a notebook needs no set-up.
_handler = StreamsHandler()
logger = logging.getLogger("unireco")
logger.setLevel(logger.level or logging.INFO)
if not logger.handlers:
    logger.addHandler(_handler)
    logger.propagate = False


def say(*lines: str) -> None:
    """Log lines for standard output, or one empty line. A line may begin with \\n, to leave an empty one above it."""
    if not _is_quiet.get():
        for line in lines or [""]:
            text = line.lstrip("\n")
            logger.info(line.removesuffix(text) + escaped(text))


def warn(text: str) -> None:
    """Log a warning of one line, for standard error."""
    if not _is_quiet.get():
        logger.warning(escaped(text))


def error(text: str) -> None:
    """Log an error, for standard error. Its further lines are indented, so that none passes for a message."""
    logger.error("\n  ".join(map(escaped, text.split("\n"))))


def escaped(text: str) -> str:
    """The text with each control character written as Python would: \\n, \\x1b."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop what this thread says and warns of inside the block. Progress and errors are still shown."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Say aligned columns: the first to the left, the others to the right, floats with one decimal."""
    cells = [[f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in [header, *rows]]
    cells = [[printable(sys.stdout, escaped(cell)) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        say("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


@contextmanager
def progress(title: str, total: int | None = None, start: int = 0) -> Iterator[Report]:
    """Show the progress of a block: as a bar on a terminal, one live line in Jupyter, and a line every 20 s in a log.

    It is shown whether or not reports come, and also when the block lies inside another.

    Args:
        title: What is being done: "Sharding".
        total: The units of work, if they can be counted.
        start: How many were done before.

    Yields:
        `report(done, note="")`, to be called as the work goes on.
    """
    tracker = _tracker()
    with ExitStack() as stack:
        if not tracker.tasks:  # the outermost shows them all
            stack.enter_context(_display())
        task = tracker.add_task(title, total=total, completed=start, note="", relayed="")
        stack.callback(tracker.remove_task, task)
        yield partial(_report, task)


def inner_progress() -> str:
    """A line on the innermost work in progress, or "". A Ray worker sends it to its driver's `relay`."""
    return next(map(_line, reversed(_shown_tasks())), "")


def relay(line: str) -> None:
    """Show another process's `inner_progress` with the work in progress here. An empty line takes it away."""
    for task in _tracker().tasks[-1:]:
        task.fields["relayed"] = line


@contextmanager
def command_output() -> Iterator[None]:
    """Around a whole command: no library's printing raises for a character, and no silence lasts over 30 s."""
    escape_what_cannot_be_encoded()
    began = time.monotonic()

    def break_silence() -> None:
        now = time.monotonic()
        if now - max(_handler.wrote_at, began) > SECONDS_OF_SILENCE and not _tracker().tasks:
            logger.info(f"Still working, {_clock_time(now - began)} so far", extra={"to_stderr": True})

    with _ticking(break_silence, TICK_SECONDS):
        yield


@cache
def _tracker() -> "Progress":
    """The work in progress, from the outermost to the innermost. rich measures its pace, and we draw it."""
    from rich.progress import Progress

    return Progress(speed_estimate_period=SECONDS_OF_PACE, disable=True)


def _report(task: "TaskID", done: int, note: str = "") -> None:
    with suppress(KeyError):  # a thread reported after the block had ended
        _tracker().update(task, completed=done, note=note)


def _shown_tasks() -> list["Task"]:
    return [task for task in _tracker().tasks if (task.elapsed or 0) >= SECONDS_BEFORE_A_BAR]


def _line(task: "Task") -> str:
    return f"{task.description}, {_state(task)}" if task.total is None else f"{task.description} {_state(task)}"


def _state(task: "Task") -> str:
    """How far a task is, and how long it has left or else has taken."""
    left = task.time_remaining
    count = "" if task.total is None else f"{task.completed:,}/{task.total:,}, "
    timing = f"{_clock_time(task.elapsed or 0)} so far" if left is None else f"{_clock_time(left)} left"
    state = f"{count}{timing}  {task.fields['note']}".rstrip()
    return f"{state} | {task.fields['relayed']}" if task.fields["relayed"] else state


def _clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _display() -> AbstractContextManager[None]:
    if _handler not in logger.handlers or not logger.isEnabledFor(logging.INFO):  # the host program has taken over
        return _lines()
    if hasattr(sys.stdout, "parent_header"):  # a stream of ipykernel, which Jupyter, Colab and VS Code run
        return _live_line()
    return _bars() if sys.stdout.isatty() else _lines()


@contextmanager
def _live_line() -> Iterator[None]:
    """A notebook draws rich's bars only with widgets, but it does obey a carriage return."""
    try:
        with _ticking(lambda: _handler.show_status(escaped(" | ".join(map(_line, _shown_tasks())))), TICK_SECONDS):
            yield
    finally:
        _handler.show_status("")


@contextmanager
def _lines() -> Iterator[None]:
    def log_line() -> None:
        if tasks := _shown_tasks():
            logger.info(escaped(" | ".join(map(_line, tasks))))

    with _ticking(log_line, SECONDS_BETWEEN_LINES):
        yield


@contextmanager
def _bars() -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    stream = sys.stdout

    def draw() -> Table:
        grid = Table.grid(padding=(0, 1))
        for task in _shown_tasks():
            title, state = (Text(printable(stream, escaped(text))) for text in (task.description, _state(task)))
            grid.add_row(title, ProgressBar(task.total, task.completed, width=24), state)
        return grid

    with Live(console=Console(), get_renderable=draw, transient=True):
        yield


@contextmanager
def _ticking(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` at this interval, from a thread, for the length of the block."""
    ended = threading.Event()

    def tick() -> None:
        with suppress(OSError, ValueError):  # the stream was closed
            while not ended.wait(seconds):
                action()

    thread = threading.Thread(target=tick, name="unireco-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

"""Handlers for Ctrl-C and SIGTERM that last for a block."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handled_by(handler: Callable[[int, Any], object], numbers: Sequence[int] = STOP_SIGNALS) -> Iterator[None]:
    """Give these stop signals a handler for the block. Outside the main thread this does nothing, as Python demands."""
    with restored():
        for number in numbers if _in_main_thread() else ():
            signal.signal(number, handler)
        yield


@contextmanager
def restored() -> Iterator[None]:
    """After the block, put back the handlers of both stop signals, whoever has replaced them."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS if _in_main_thread()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

"""Holds a signal back until the step is over and a checkpoint is written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from qgrad.training.machine import ranks


@contextmanager
def _handling(handlers: dict[int, Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _handlers() -> dict[int, Any]:
    """What each signal is to do in the end. A launcher's own handlers stay, such as submitit's, which requeues."""
    handlers: dict[int, Any] = dict.fromkeys((signal.SIGINT, signal.SIGTERM), signal.default_int_handler)
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
    return handlers | {number: handler for number in numbers if callable(handler := signal.getsignal(number))}


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """Let SIGTERM raise KeyboardInterrupt, so that the run can record its end."""
    with _handling(_handlers()):
        yield


class HeldSignals:
    """Inside `holding`, a signal only sets `pending`. A second SIGINT acts at once."""

    def __init__(self) -> None:
        self._handlers = _handlers()
        self._held: list[int] = []

    @property
    def pending(self) -> int:
        """The number of the earliest signal that waits, or 0."""
        return self._held[0] if self._held else 0

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold signals back. One that nobody delivered is delivered at the end."""
        with _handling(dict.fromkeys(self._handlers, self._hold)):
            yield
        while self._held:
            self.deliver(self.pending)

    def deliver(self, number: int) -> None:
        """Let a signal, which may have reached another rank only, have its effect."""
        self._held = [held for held in self._held if held != number]
        self._handlers.get(number, signal.default_int_handler)(number, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes on the terminal's SIGINT, so there one Ctrl-C can arrive twice.
        if number == signal.SIGINT and number in self._held and ranks.count() == 1:
            self.deliver(number)
        self._held.append(number)

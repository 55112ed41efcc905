"""Holds back Ctrl-C, and the signals with which schedulers stop a job, while the state is changing.

Their handlers often save the state, which in mid-step is half old and half new.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_LONGEST_READ_SECONDS = 1.0


class Signals:
    """In `with`, their Python handlers wait from `hold` until `release`.

    A second Ctrl-C does not wait, in case a step hangs. The others do, since launchers pass a signal on twice.
    While `is_reading`, none waits for more than a second: an iterator may be waiting for what its handler does.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self.pending: set[int] = set()
        self._is_holding = self.is_reading = self._is_overdue = False
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self)
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_timer()
        for number, handler in self._handlers.items():
            current: Any = signal.getsignal(number)
            if current is self:  # a handler may have put another in its place
                signal.signal(number, handler)
        self.release()

    def hold(self) -> None:
        self._is_holding = True

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.is_reading = True
        try:
            yield
        finally:
            self.is_reading = False

    def release(self) -> None:
        self._stop_timer()
        self._is_holding = False
        if self.pending:
            pending, self.pending = self.pending, set()
            with ExitStack() as calls:  # each is made, even if another raises
                for number in pending:
                    calls.callback(self._handlers[number], number, sys._getframe())

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_overdue:
            self._is_overdue = False
            if self.is_reading:
                self.release()
                self.hold()
        elif self._is_holding and not (number == signal.SIGINT and number in self.pending):
            self.pending.add(number)
            if self.is_reading and self._timer is None:
                self._timer = threading.Timer(_LONGEST_READ_SECONDS, self._interrupt_reading, [number])
                self._timer.start()
        else:
            self.pending.discard(number)
            self._handlers[number](number, frame)

    def _interrupt_reading(self, number: int) -> None:
        if self.is_reading and number in self.pending:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()
            timer.join()

"""Holds back Ctrl-C, and the signals with which schedulers stop a job, while the state is changing.

Their handlers often save the state, which in mid-step is half old and half new.
"""

import signal
import sys
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Signals:
    """In `with`, their Python handlers wait from `hold` until `release`.

    A second Ctrl-C does not wait, in case a step hangs. The others do, since launchers pass a signal on twice.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: set[int] = set()
        self._is_holding = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            current: Any = signal.getsignal(number)
            if current is self:  # a handler may have put another in its place
                signal.signal(number, handler)
        self.release()

    def hold(self) -> None:
        self._is_holding = True

    def release(self) -> None:
        self._is_holding = False
        if self._pending:
            pending, self._pending = self._pending, set()
            with ExitStack() as calls:  # each is made, even if another raises
                for number in pending:
                    calls.callback(self._handlers[number], number, sys._getframe())

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_holding and not (number == signal.SIGINT and number in self._pending):
            self._pending.add(number)
        else:
            self._pending.discard(number)
            self._handlers[number](number, frame)

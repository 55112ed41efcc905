"""Holds Ctrl-C back while the state is changing."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """In `with`, Ctrl-C waits from `hold` until `release`. A second one does not wait, in case a step hangs."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_holding = self._is_pending = False

    def __enter__(self) -> Self:
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._handler = handler
            signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *error: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        self.release()

    def hold(self) -> None:
        self._is_holding = True

    def release(self) -> None:
        self._is_holding = False
        if self._is_pending:
            self._receive(signal.SIGINT, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = self._is_holding and not self._is_pending
        if not self._is_pending:
            self._handler(number, frame)

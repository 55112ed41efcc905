"""Ctrl-C during a trace. It waits while stand-ins are put in or taken out, so that none is left behind."""

import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, Self, TypeVar

Result = TypeVar("Result")


class HeldInterrupts:
    """Inside `with`, SIGINT's handler runs only within `allowing`, or else at the end."""

    def __init__(self) -> None:
        self._handler: Any = signal.getsignal(signal.SIGINT)
        self._is_allowed = self._is_pending = False

    def __enter__(self) -> Self:
        if callable(self._handler):
            with suppress(ValueError):  # only the main thread handles signals
                signal.signal(signal.SIGINT, self)
        return self

    def __exit__(self, *error: object) -> None:
        current: Any = signal.getsignal(signal.SIGINT)
        if current is self:
            signal.signal(signal.SIGINT, self._handler)
        self._is_allowed = True  # the step may have kept this handler, to pass signals on to it
        self._deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = True
        self._deliver(frame)

    def _deliver(self, frame: FrameType | None = None) -> None:
        if self._is_pending and self._is_allowed:
            self._is_pending = self._is_allowed = False  # if the handler raises, the tidying up has begun
            self._handler(signal.SIGINT, frame)
            self._is_allowed = True

    def allowing(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
        try:
            self._is_allowed = True
            self._deliver()
            return function(*arguments, **keywords)
        finally:
            self._is_allowed = False

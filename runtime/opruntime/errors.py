"""The exceptions that opruntime raises, and where in the user's code it is working."""

import os
import sys
from types import FrameType

import numpy as np

Line = tuple[str, int]

_LIBRARY_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep, "<opruntime")


class TraceError(Exception):
    """The step does something that cannot be recorded into a graph."""


class DeviceError(RuntimeError):
    """A device is missing or has failed."""


class AssumptionFailed(Exception):  # noqa: N818 - a signal between stages, which users never see
    """A size found during a run differs from what the trace assumed. The caller's arrays are unwritten."""


def user_line() -> Line | None:
    """The innermost line on the stack outside opruntime and NumPy."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_LIBRARY_FOLDERS):
            return filename, frame.f_lineno
        frame = frame.f_back
    return None


def at_line(message: str, line: Line | None) -> str:
    return message if line is None else f"{message} (at {line[0]}, line {line[1]})"


def trace_error(problem: str, rewrite: str) -> TraceError:
    return TraceError(f"{at_line(problem, user_line())}. {rewrite}")

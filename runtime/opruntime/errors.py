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


class LimitError(ValueError):
    """An input is past a stated limit. `jit` does not go on to try it as plain Python."""


class AssumptionFailed(Exception):  # noqa: N818 - a signal between stages, which users never see
    """A run found something other than the trace assumed. The caller's arrays are unwritten.

    `guard` is the label of the guard that failed, if it has one.
    """

    def __init__(self, message: str, guard: object = None) -> None:
        super().__init__(message)
        self.guard = guard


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
    return f"{message} (at {line[0]}, line {line[1]})" if line and line[0] else message


def is_library_frame(frame: FrameType) -> bool:
    """Whether it runs Python's own code, or that of opruntime or an array library."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    filename = frame.f_code.co_filename
    is_pythons = package in sys.stdlib_module_names and filename.startswith((os.path.dirname(os.__file__), "<"))
    return is_pythons or package in ("scipy", "cupy", "cupyx", "pandas") or filename.startswith(_LIBRARY_FOLDERS)


def outside_line() -> Line | None:
    """The innermost line that is no library's. It is slower than `user_line`, and better for a message."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_frame(frame):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def is_from_signal(error: BaseException | None) -> bool:
    """Whether a signal handler raised it, which is the only kind of function to be given its caller's frame."""
    # The first frame has caught it. A copy of that one's variables would put the error in a cycle, with all it holds.
    traceback = error.__traceback__.tb_next if error is not None and error.__traceback__ else None
    while traceback is not None:
        frame = traceback.tb_frame
        given = [part for item in frame.f_locals.values() for part in (item if type(item) is tuple else [item])]
        if any(type(item) is FrameType and item is frame.f_back for item in given):
            return True
        traceback = traceback.tb_next
    return False


def trace_error(problem: str, rewrite: str) -> TraceError:
    return TraceError(f"{at_line(problem, outside_line())}. {rewrite}")


def too_big(what: str) -> ValueError:
    return ValueError(at_line(f"{what} is too big: it would take 2**63 bytes or more", outside_line()))


def type_name(item: object) -> str:
    """For messages. Another library's tensor gets its package's name, or it would read as one of ours."""
    kind = type(item)
    return f"{kind.__module__.partition('.')[0]}.Tensor" if kind.__name__ == "Tensor" else kind.__name__

"""The ranks of an MPI job.

Note: why ranks meet before every exchange
MPI and NCCL wait for ever for a rank that has gone, and mix up the data of calls that do not match. So each exchange
starts with a meeting, at which every rank states a digest of its purpose. A rank that exits goes on attending
meetings, with no purpose, until all have exited. The others thus hear of it, and raise.
"""

import atexit
import os
import sys
import time
from contextlib import suppress
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from opruntime import launcher
from opruntime.backends import get_device
from opruntime.errors import DeviceError
from opruntime.ir.collective import Kind, digest

_EXITED = 0
_SECONDS_BEFORE_YIELD = 100e-6
_SECONDS_BEFORE_SLEEP = 0.02
_NAP = 0.0005
_MOST_BYTES_IN_MESSAGE = 1 << 30  # before MPI 4, a count is a C int


@cache
def current_job() -> "Job | None":
    """None for a process that runs alone."""
    size = launcher.launched_size()
    if size <= 1:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # it raises the latter if it finds no MPI library
        raise ImportError(
            f"this process is one of {size} ranks, but mpi4py could not be imported ({error}). Install it with "
            '`pip install "opruntime[mpi]"`.'
        ) from error
    if MPI.COMM_WORLD.size != size:
        raise RuntimeError(
            f"{size} ranks were launched, but mpi4py sees {MPI.COMM_WORLD.size}. Use the mpiexec that belongs to "
            f"its MPI library, {MPI.get_vendor()[0]}."
        )
    job = Job(MPI)
    if "cupy" in sys.modules:
        with suppress(DeviceError):
            get_device("cuda")  # it makes this rank's GPU the current one
    return job


class Job:
    """The `Ranks` of ir/collective.py."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._process = os.getpid()
        self._end_with_this_process()
        self._communicator = mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank: int = self._communicator.rank
        self.size: int = self._communicator.size
        self.allows_threads: bool = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self.meetings = 0
        self.exchanges_seen = 0  # traced or run
        self._said, self._heard = np.zeros(3, np.int64), np.zeros((self.size, 3), np.int64)
        self._pending: Any = None
        self._received = np.empty(0, np.uint8)

    def meet(self, purpose: str, offer: tuple[int, int] = (0, 0)) -> list[tuple[int, int]]:
        heard = self._attend(digest(purpose), *offer)
        digests = [said[0] for said in heard]
        if _EXITED in digests:
            raise RuntimeError(f"rank {digests.index(_EXITED)} has exited, so {purpose.splitlines()[0]} cannot finish")
        if len(set(digests)) > 1:
            raise ValueError(_first_difference(self.gather(purpose)))
        return [(first, second) for _, first, second in heard]

    def gather(self, item: Any) -> list[Any]:
        return self._communicator.allgather(item)

    def exchange(self, kind: Kind, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if self._received.size < array.nbytes:
            self._received = np.empty(array.nbytes, np.uint8)
        received = self._received[: array.nbytes].view(array.dtype)
        array = np.ascontiguousarray(array)
        result = received if kind == "sum" or self.rank else array
        step = _MOST_BYTES_IN_MESSAGE // array.itemsize
        for start in range(0, array.size, step):
            part = slice(start, start + step)
            if kind == "sum":
                self._communicator.Allreduce(array[part], result[part])
            else:
                self._communicator.Bcast(result[part].view(np.uint8))
        return result

    def _attend(self, *said: int) -> list[list[int]]:
        if os.getpid() != self._process:
            raise RuntimeError("a forked process is not a rank; call rt.distributed from the process that forked it")
        if self._pending is not None:  # Ctrl-C ended the last meeting, so the others are a step ahead
            self._abort("a rank was interrupted while it waited for the others\n")
        self._said[:] = said
        self._pending = self._communicator.Iallgather(self._said, self._heard)
        # MPI's own wait would spin on a core that the awaited rank may need, and would ignore Ctrl-C.
        start = time.monotonic()
        while not self._pending.Test():
            waited = time.monotonic() - start
            if waited > _SECONDS_BEFORE_SLEEP:
                time.sleep(_NAP)
            elif waited > _SECONDS_BEFORE_YIELD:
                os.sched_yield()
        self._pending = None
        self.meetings += 1
        return self._heard.tolist()

    def _end_with_this_process(self) -> None:
        report = sys.excepthook

        def report_and_abort(*error: Any) -> None:
            try:
                report(*error)
            finally:
                if os.getpid() == self._process:
                    self._abort("")

        sys.excepthook = report_and_abort
        atexit.register(self._exit)

    def _exit(self) -> None:
        if os.getpid() == self._process and not self._mpi.Is_finalized():
            _flush()
            while any(said[0] != _EXITED for said in self._attend(_EXITED, 0, 0)):
                pass

    def _abort(self, message: str) -> None:
        sys.stderr.write(message)
        _flush()
        time.sleep(0.1)  # the launcher drops output that it has not yet passed on
        if not self._mpi.Is_finalized():
            self._mpi.COMM_WORLD.Abort(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _first_difference(purposes: list[str]) -> str:
    other = next(rank for rank, purpose in enumerate(purposes) if purpose != purposes[0])
    pairs = zip_longest(purposes[0].splitlines(), purposes[other].splitlines(), fillvalue="nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return (
        f"the ranks disagree: where rank 0 has {first}, rank {other} has {second}. Every rank must call broadcast "
        "and mean in the same order, on trees of the same names, shapes and dtypes."
    )

"""Loads the build of pyx/kernels that suits this processor, and finds its kernels by name."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

from opruntime.backends.base import KernelMod, Launch
from opruntime.errors import DeviceError
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Size
from opruntime.launcher import share_of_cores


def _path(instruction_set: str) -> str | None:
    spec = find_spec(f"{__package__}._kernels_{instruction_set}")
    return spec.origin if spec else None


def runnable_instruction_sets() -> list[str]:
    """Those that were built and that this processor can run, the fastest last."""
    built = {name: path for name in ("baseline", "avx512_emulated", "avx2", "avx512") if (path := _path(name))}
    if not built:
        raise DeviceError("opruntime's CPU kernels are not built; install the package with `pip install .`")
    plainest = ctypes.CDLL(next(iter(built.values())))
    avx2, avx512 = plainest.supports_avx2(), plainest.supports_avx512()
    supported = {"baseline": True, "avx512_emulated": avx2, "avx2": avx2, "avx512": avx512}
    return [name for name in built if supported[name]]


def _choose_instruction_set() -> str:
    runnable = runnable_instruction_sets()
    choice = os.environ.get("OPRUNTIME_ISA") or runnable[-1]
    if choice not in runnable:
        raise DeviceError(
            f"OPRUNTIME_ISA is {choice!r}, which cannot run here; unset it, or choose from {', '.join(runnable)}"
        )
    return choice


def cores_in_quota(path: str = "/sys/fs/cgroup/cpu.max") -> int | None:
    """A container may see every core, but be stopped whenever it has used the time of a few."""
    try:
        with open(path) as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):  # no such limit
        return None
    return -(-quota // period)


def _wanted_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return min(cores, asked or share_of_cores(cores_in_quota()) or cores)


INSTRUCTION_SET = _choose_instruction_set()
LIBRARY = ctypes.CDLL(_path(INSTRUCTION_SET))
VECTOR_BYTES: int = LIBRARY.vector_bytes()
THREADS: int = LIBRARY.configure_threads(_wanted_threads())


@cache
def kernel(name: str) -> int:
    """The address of an exported function. A `Launch` takes a kernel's as its `function`."""
    return ctypes.c_void_p.from_buffer(LIBRARY[name]).value or 0


def single_launch(name: str, words: Sequence[Size | Ref], work: Size) -> KernelMod:
    return KernelMod(work, Launch(kernel(name), words))

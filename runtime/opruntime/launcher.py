"""What `mpiexec` and its kin tell a process through its environment. None of this starts MPI."""

import atexit
import os
import signal
import sys

# MPICH and Intel MPI, Open MPI, MVAPICH
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_LOCAL_RANKS = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def _number(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)


def launched_size() -> int:
    """How many ranks the job has. Slurm's tasks are ranks only if it offers them a way to find each other."""
    return _number((*_SIZES, "SLURM_STEP_NUM_TASKS") if "PMIX_RANK" in os.environ else _SIZES, 1)


def local_rank() -> int:
    """This rank's number among those on its machine."""
    return _number(_LOCAL_RANKS, 0) if launched_size() > 1 else 0


def share_of_cores(quota: int | None) -> int | None:
    """The cores that each rank on this machine may keep busy, or `quota` for a process that is alone."""
    ranks = _number(_LOCAL_SIZES, 1)
    if ranks <= 1:
        return quota
    try:
        cores = len(os.sched_getaffinity(os.getppid()))  # the launcher may have bound this rank to its share already
    except (AttributeError, OSError):
        cores = os.cpu_count() or 1
    return max(1, min(cores, quota or cores) // ranks)


def _end_job_after_exception() -> None:
    """Until a rank has started MPI, MPICH ends the job only if a signal kills it. The others would wait for ever."""
    if hasattr(sys, "last_value") and "mpi4py.MPI" not in sys.modules and os.getpid() == _PROCESS:
        sys.stdout.flush()
        os.kill(_PROCESS, signal.SIGKILL)


_PROCESS = os.getpid()
if "PMI_SIZE" in os.environ and launched_size() > 1:
    atexit.register(_end_job_after_exception)

"""Exchanges between ranks: by NCCL, inside the capture, or through the host where NCCL cannot serve."""

import warnings
from functools import cache, lru_cache

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.stream import CudaStream, Operation
from opruntime.ir.collective import Collective, Ranks
from opruntime.ir.kernel import KernelSpec

ONE_BY_ONE = (0, 0)  # the offer of a rank that launches no CUDA graph


class Exchange(Operation):
    """Its words are the vector's address and length, and then the sizes of the arrays in it."""

    def __init__(self, collective: Collective, dtype: np.dtype) -> None:
        self.ranks = collective.ranks
        self.has_met = False  # for the next launch
        self.is_capturable = False  # known after the first launch
        self._kind, self._dtype = collective.kind, dtype
        self._purpose = lru_cache(maxsize=64)(lambda sizes: f"{collective.purpose(sizes)}\narrays on a GPU")

    def purpose(self, words: list[int]) -> str:
        return self._purpose(tuple(words[2:]))

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        has_met, self.has_met = self.has_met, False
        if not (has_met or stream.is_capturing):
            self.ranks.meet(self.purpose(words), ONE_BY_ONE)
        nccl = _communicator(self.ranks, stream.gpu.index)
        self.is_capturable = nccl is not None
        address, count = words[:2]
        if not count:
            return
        if nccl is None:
            self._through_host(stream, address, count)
        elif self._kind == "sum":
            nccl.sum(address, count, self._dtype, stream.current)
        else:
            nccl.broadcast(address, count * self._dtype.itemsize, stream.current)

    def _through_host(self, stream: CudaStream, address: int, count: int) -> None:
        size = count * self._dtype.itemsize
        memory, host_address = stream.gpu.allocate_pinned(size)
        driver.copy(host_address, address, size, stream.current)
        driver.wait_for(stream.current)
        vector = memory.view(self._dtype)
        vector[...] = self.ranks.exchange(self._kind, vector)
        driver.copy(address, host_address, size, stream.current)
        driver.wait_for(stream.current)


@cache
def _communicator(ranks: Ranks, index: int) -> driver.Nccl | None:
    """All ranks get here together, in their first exchange on a GPU, and come to the same answer."""
    gpus, identifiers = zip(
        *ranks.gather((driver.gpu_identity(index), driver.nccl_identifier(ranks.rank))), strict=True
    )
    if len(set(gpus)) < len(gpus):
        problem = "ranks share a GPU, which NCCL refuses. For speed, give each rank a GPU of its own"
    elif None in identifiers:
        problem = "NCCL is missing. For speed, `pip install nvidia-nccl-cu13`, or nvidia-nccl-cu12 for CUDA 12"
    else:
        return driver.Nccl(ranks.size, identifiers[0], ranks.rank)
    if ranks.rank == 0:
        warnings.warn(f"arrays travel between ranks through the host, as {problem}.", RuntimeWarning, stacklevel=1)
    return None


def collective(spec: KernelSpec) -> KernelMod:
    (vector,), (details, sizes) = spec.outputs, spec.attributes
    # An empty vector is work too, since the other ranks wait.
    return KernelMod(1, Launch(Exchange(details, vector.dtype), [vector, vector.shape[0], *sizes]))

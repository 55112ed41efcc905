"""Stands in for `cupy.cuda.nccl` in the ranks of an MPI job, and refuses what NCCL's manual rules out."""

import os

import numpy as np

from support.simulated import cuda_api, machine

_DTYPES = {1: "uint8", 7: "float32", 8: "float64"}
_SUM = 0


class NcclError(RuntimeError):
    pass


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        from mpi4py import MPI

        self._world = MPI.COMM_WORLD.Dup()
        self._device = machine.thread.device
        self._calls = 0
        identifiers, devices = zip(*self._world.allgather((commId, self._device)), strict=True)
        if (ndev, rank) != (self._world.size, self._world.rank) or len(set(identifiers)) > 1:
            raise NcclError("NCCL_ERROR_INVALID_ARGUMENT")
        if len(set(devices)) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: duplicate GPU detected")

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == _SUM
        self._submit("sum", sum, sendbuf, recvbuf, count, datatype, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._submit(root, lambda parts: parts[root], sendbuff, recvbuff, count, datatype, stream)

    def _submit(self, name, combine, source, target, count, datatype, stream):
        if self._device != machine.thread.device:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: another device is current")
        stream = cuda_api.stream_at(stream)
        given, result = (machine.host_view(at, (count,), np.dtype(_DTYPES[datatype])) for at in (source, target))
        self._calls += 1
        # A captured call matches only the calls that the other ranks captured along with it.
        call = (name, count, datatype, self._calls, stream.is_capturing())

        def run():
            calls, parts = zip(*self._world.allgather((call, given.copy())), strict=True)
            assert len(set(calls)) == 1, f"the ranks' NCCL calls do not match: {calls}"
            result[...] = combine(parts)

        run.is_awaited = True
        stream.submit(run)


MEMBERS = {
    "available": "SIMULATED_NO_NCCL" not in os.environ,
    "NcclError": NcclError,
    "NcclCommunicator": NcclCommunicator,
    "get_unique_id": lambda: os.urandom(128),
    "NCCL_SUM": _SUM,
    **{f"NCCL_{name.upper()}": code for code, name in _DTYPES.items()},
}

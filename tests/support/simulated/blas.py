"""Stands in for libcublas: C function pointers with the prototypes of cublas_api.h, and its argument checks."""

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from support.simulated import cuda_api, machine

SUCCESS, INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 0, 7, 13, 15
_DTYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}
# (compute type, type of a and b, type of c), from the manual's table for cublasGemmEx
_SUPPORTED = {(68, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1), (77, 0, 0)}
_handles = {}


def _create(result):
    handle = len(_handles) + 1
    _handles[handle] = SimpleNamespace(device=machine.thread.device, stream=0, workspace=None)
    c_void_p.from_address(result).value = handle
    return SUCCESS


def _set_math_mode(handle, mode):
    return SUCCESS if mode in (0, 16) else NOT_SUPPORTED


def _set_stream(handle, stream):
    _handles[handle].stream, _handles[handle].workspace = stream, None
    return SUCCESS


def _set_workspace(handle, workspace, size):
    _handles[handle].workspace = workspace, size
    return INVALID_VALUE if workspace % 256 else SUCCESS


def _gemm(handle, trans_a, trans_b, m, n, k, alpha, *rest):
    a, b, beta, c, (compute, algorithm) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]
    return _gemm_batched(handle, trans_a, trans_b, m, n, k, alpha, *a, 0, *b, 0, beta, *c, 0, 1, compute, algorithm)


def _gemm_batched(handle, trans_a, trans_b, m, n, k, alpha, *rest):
    a, b, beta, c, (batch, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    state = _handles[handle]
    stream = cuda_api.stream_at(state.stream)
    stored = [(a, (k, m) if trans_a else (m, k)), (b, (n, k) if trans_b else (k, n)), (c, (m, n))]
    if min(m, n, k, batch) < 0 or {trans_a, trans_b} - {0, 1} or algorithm != -1:
        return INVALID_VALUE
    if any(leading < max(1, rows) for (_, _, leading, _), (rows, _) in stored):
        return INVALID_VALUE
    if a[1] != b[1] or (compute, a[1], c[1]) not in _SUPPORTED:
        return NOT_SUPPORTED
    # Without a workspace, the real library may put allocations into a graph, and round otherwise outside one.
    if state.device != machine.thread.device or state.workspace is None:
        return EXECUTION_FAILED
    scalar = ctypes.c_double if compute == 70 else ctypes.c_float
    alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
    left, right, result = (_column_major(*matrix, batch, *shape) for matrix, shape in stored)
    left, right = left.mT if trans_a else left, right.mT if trans_b else right

    workspace, workspace_size = state.workspace

    def run():
        ctypes.memset(workspace, 0xFF, workspace_size)  # so that whoever has been given that memory since will notice
        with np.errstate(all="ignore"):
            total = alpha * (_operand(left, scalar, compute) @ _operand(right, scalar, compute))
            result[...] = total + beta * result.astype(scalar) if beta else total

    try:
        stream.submit(run)
    except machine.CUDARuntimeError:
        return EXECUTION_FAILED
    return SUCCESS


def _operand(matrices, scalar, compute):
    wide = matrices.astype(scalar)
    return (wide.view(np.int32) >> 13 << 13).view(scalar) if compute == 77 else wide  # TF32 has 10 bits of fraction


def _column_major(address, data_type, leading, stride, batch, rows, columns):
    dtype = np.dtype(_DTYPES[data_type])
    strides = tuple(step * dtype.itemsize for step in (stride, 1, leading))
    return machine.host_view(address, (batch, rows, columns), dtype, strides)


def _exported(function, *parameters):
    """As from a shared library, the caller gets a bare address and has to state the parameters itself."""
    callback = ctypes.CFUNCTYPE(c_int, *parameters)(function)
    return ctypes.cast(callback, ctypes.CFUNCTYPE(c_int))


def open_library():
    head = (c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p)
    matrix = (c_void_p, c_int, c_int)
    matrices = (*matrix, c_longlong)
    return SimpleNamespace(
        cublasCreate_v2=_exported(_create, c_void_p),
        cublasSetMathMode=_exported(_set_math_mode, c_void_p, c_int),
        cublasSetStream_v2=_exported(_set_stream, c_void_p, c_void_p),
        cublasSetWorkspace_v2=_exported(_set_workspace, c_void_p, c_void_p, c_size_t),
        cublasGemmEx=_exported(_gemm, *head, *matrix, *matrix, c_void_p, *matrix, c_int, c_int),
        cublasGemmStridedBatchedEx=_exported(
            _gemm_batched, *head, *matrices, *matrices, c_void_p, *matrices, c_int, c_int, c_int
        ),
    )

"""Every call into CuPy, the CUDA driver, NVRTC, cuBLAS and NCCL. Their failures leave here as `DeviceError`."""

import ctypes
import functools
import importlib
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple, ParamSpec, TypeVar

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc, runtime

from opruntime.backends.base import Array
from opruntime.errors import DeviceError

xp = cupy
Stream = Any  # cupy.cuda.Stream
Event = Any  # cupy.cuda.Event
Graph = Any  # cupy.cuda.Graph

_CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)
_INSTALL_TOOLKIT = 'Install it with `pip install "cupy-cuda13x[ctk]"`, or "cupy-cuda12x[ctk]" for CUDA 12.'
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _reported(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except _CUDA_ERRORS as error:
            raise DeviceError(f"the GPU failed in {function.__name__}: {error}") from error

    return call


# Devices


def device_count() -> int:
    try:
        return runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"CuPy is installed, but found no NVIDIA driver or no GPU ({error}). Install a driver from "
            "https://www.nvidia.com/drivers that is new enough for CuPy's CUDA, and see that `nvidia-smi` lists a GPU."
        ) from error


@_reported
def current_device() -> int:
    return runtime.getDevice()


@_reported
def use_device(index: int) -> int:
    """Returns the device that was current. It also gives a new thread the context that launches need."""
    previous = runtime.getDevice()
    runtime.setDevice(index)
    return previous


@contextmanager
def on_device(index: int) -> Iterator[None]:
    previous = use_device(index)
    try:
        yield
    finally:
        use_device(previous)


@_reported
def is_untouched() -> bool:
    """Whether the program has neither chosen a GPU nor put an array on the first."""
    return runtime.getDevice() == 0 and cupy.get_default_memory_pool().total_bytes() == 0


@_reported
def gpu_identity(index: int) -> tuple[str, str]:
    """The same in every process that uses this GPU, whichever number it has there."""
    return socket.gethostname(), runtime.deviceGetPCIBusId(index)


@_reported
def compute_capability(index: int) -> int:
    return int(cupy.cuda.Device(index).compute_capability)


@_reported
def synchronize_device() -> None:
    runtime.deviceSynchronize()


# Memory


@_reported
def empty(shape: tuple[int, ...], dtype: np.dtype[Any], size: int, strides: tuple[int, ...] | None = None) -> Array:
    """An array in `size` bytes from the pool of the current stream."""
    return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)


@_reported
def allocate_apart(size: int, stream: Stream) -> Array:
    """Bytes that CuPy's own pool keeps for `stream`.

    An allocator that the user has chosen may order its frees on `stream`. That is idle, so it would unmap them at once,
    while kernels on other streams still use them.
    """
    callers = cupy.cuda.get_current_stream()
    try:
        stream.use()  # leaving a `with` block would undo the caller's own `use`
        return cupy.ndarray((size,), np.uint8, cupy.get_default_memory_pool().malloc(size))
    finally:
        callers.use()


def view(
    index: int, owner: Any, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    # CuPy looks for overlap only between arrays of one allocation, so the owner's is kept where there is one.
    memory = owner.data.mem if isinstance(owner, cupy.ndarray) else cupy.cuda.UnownedMemory(address, 0, owner, index)
    offset = address - memory.ptr if memory.ptr else 0  # CuPy takes none from an empty allocation, which is null
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


@_reported
def copy_to_current_device(array: Array) -> Array:
    return cupy.asarray(array)


@_reported
def download(array: Array) -> np.ndarray[Any, Any]:
    return array.get(order="A")


@_reported
def allocate_pinned(size: int) -> tuple[np.ndarray[Any, Any], int]:
    """Host bytes that kernels and asynchronous copies can reach, and their address."""
    memory = cupy.cuda.alloc_pinned_memory(size)
    return np.ndarray((size,), np.uint8, memory), memory.ptr


@_reported
def copy(target: int, source: int, size: int, stream: Stream) -> None:
    """Between any two kinds of memory. Unlike `MemoryPointer`'s copies, it may be captured."""
    runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)


@_reported
def clear(address: int, size: int, stream: Stream) -> None:
    runtime.memsetAsync(address, 0, size, stream.ptr)


# Streams, events and graphs


@_reported
def current_stream(index: int) -> Stream:
    return cupy.cuda.get_current_stream(index)


def stream_identity(stream: Stream) -> object:
    """The handle of the per-thread default stream means another stream on each thread."""
    return threading.current_thread() if stream.ptr == runtime.streamPerThread else stream


@_reported
def new_stream() -> Stream:
    return cupy.cuda.Stream(non_blocking=True)


@_reported
def new_event() -> Event:
    return cupy.cuda.Event(disable_timing=True)


@_reported
def record(event: Event, stream: Stream) -> None:
    event.record(stream)


def has_happened(event: Event) -> bool:
    return event.done


@_reported
def order_after(stream: Stream, event: Event) -> None:
    stream.wait_event(event)


@_reported
def wait_for(stream_or_event: Stream | Event) -> None:
    stream_or_event.synchronize()


@_reported
def capture(stream: Stream, enqueue: Callable[[], None]) -> Graph:
    try:
        stream.begin_capture()
        enqueue()
        return stream.end_capture()
    except BaseException:
        # Only ending the capture makes the stream usable again. If that succeeds, the graph is partial.
        with suppress(*_CUDA_ERRORS):
            stream.end_capture()
        raise


@_reported
def launch_graph(graph: Graph, stream: Stream) -> None:
    graph.launch(stream)


# Kernels


def compiler_version() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """NVRTC's version, and the compute capabilities that it knows."""
    try:
        return nvrtc.getVersion(), nvrtc.getSupportedArchs()
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC, which compiles the kernels, is missing ({error}). {_INSTALL_TOOLKIT}") from error


def compile_module(source: str, headers: Mapping[str, str], options: Sequence[str]) -> bytes:
    """A cubin, or PTX if the options name a virtual architecture. RawModule would flush subnormals to zero."""
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = nvrtc.createProgram(source, "kernels.cu", texts, names)
    try:
        nvrtc.compileProgram(program, list(options))
        is_virtual = any(option.startswith("-arch=compute_") for option in options)
        return (nvrtc.getPTX(program) if is_virtual else nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC could not compile a kernel ({error}):\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


@_reported
def load_module(image: bytes) -> Any:
    module = cupy.cuda.Module()
    module.load(image)
    return module


@_reported
def find_function(module: Any, name: str) -> Any:
    """The function keeps its module loaded."""
    return module.get_function(name)


@_reported
def launch(function: Any, blocks: int, threads: int, parameter: bytes, stream: Stream) -> None:
    """Launch a kernel that has one parameter. The driver copies it before this returns."""
    parameters = c_char_p(parameter)
    driver.launchKernel(function.ptr, blocks, 1, 1, threads, 1, 1, 0, stream.ptr, ctypes.addressof(parameters), 0)


@_reported
def launch_raw_kernel(
    kernel: Any, grid: tuple[int, ...], block: tuple[int, ...], arguments: tuple[Any, ...], shared: int, stream: Stream
) -> None:
    kernel(grid, block, arguments, shared_mem=shared, stream=stream)


# cuBLAS, by ctypes because CuPy's wrappers refuse to run during a capture

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_SUMS = 16


def _gemm_signature(matrix: list[Any], batch: list[Any]) -> list[Any]:
    return [c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, *batch, c_int, c_int]


_BLAS_SIGNATURES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": _gemm_signature([c_void_p, c_int, c_int], []),
    "cublasGemmStridedBatchedEx": _gemm_signature([c_void_p, c_int, c_int, c_longlong], [c_int]),
}


class Matrix(NamedTuple):
    """A batch of column-major matrices."""

    address: int
    dtype_name: str
    transposed: bool
    leading: int
    batch_stride: int


def open_blas_library() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLAS, which multiplies matrices, is missing ({error}). {_INSTALL_TOOLKIT}") from error


def blas_workspace_size(capability: int) -> int:
    """As the cuBLAS manual recommends."""
    return (32 if capability >= 90 else 4) << 20


class Blas:
    """A cuBLAS handle on the current device. It is never destroyed, since that would break a capture in progress."""

    def __init__(self) -> None:
        self._library = open_blas_library()
        for name, signature in _BLAS_SIGNATURES.items():
            getattr(self._library, name).argtypes = signature
        self._lock = threading.Lock()
        self._handle = c_void_p()
        self._call("cublasCreate_v2", ctypes.addressof(self._handle))
        self._call("cublasSetMathMode", self._handle, _NO_REDUCED_PRECISION_SUMS)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"{name} failed with cuBLAS status {status}")

    def gemm(
        self,
        sizes: tuple[int, int, int, int],
        matrices: tuple[Matrix, Matrix, Matrix],
        accumulate: bool,
        stream: Stream,
        workspace: Array,
        tf32: bool = False,
    ) -> None:
        """c = a @ b, or c += a @ b, for sizes (batch, m, n, k)."""
        batch, m, n, k = sizes
        a, b, c = matrices
        if max(*sizes, a.leading, b.leading, c.leading) >= 2**31:
            raise ValueError(f"matmul: cuBLAS takes sizes and strides below 2**31, not {sizes}; split the product")
        is_double = c.dtype_name == "float64"
        scalar = ctypes.c_double if is_double else ctypes.c_float
        alpha, beta = scalar(1), scalar(accumulate)
        batched = batch > 1
        a_words, b_words, c_words = (
            [matrix.address, _DATA_TYPES[matrix.dtype_name], matrix.leading] + [matrix.batch_stride] * batched
            for matrix in matrices
        )
        with self._lock:
            self._call("cublasSetStream_v2", self._handle, stream.ptr)  # it resets the workspace, so it comes first
            self._call("cublasSetWorkspace_v2", self._handle, workspace.data.ptr, workspace.nbytes)
            self._call(
                "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx",
                *(self._handle, a.transposed, b.transposed, m, n, k),
                *(ctypes.addressof(alpha), *a_words, *b_words, ctypes.addressof(beta), *c_words, *[batch] * batched),
                *(_COMPUTE_64F if is_double else _COMPUTE_TF32 if tf32 else _COMPUTE_32F, _DEFAULT_ALGORITHM),
            )


# NCCL


@functools.cache
def _nccl() -> Any:
    with warnings.catch_warnings(action="ignore"):  # CuPy warns if it is missing
        return importlib.import_module("cupy.cuda.nccl")


def nccl_identifier(rank: int) -> bytes | None:
    """Rank 0's is what the ranks of a new communicator find each other by. None if NCCL is missing or cannot start."""
    if not _nccl().available:
        return None
    try:
        return b"" if rank else _nccl().get_unique_id()  # each one keeps a thread listening until it is used
    except RuntimeError:
        return None


class Nccl:
    """A communicator on the current device. Its calls work in place, and may be captured."""

    def __init__(self, size: int, identifier: Any, rank: int) -> None:
        self._communicator = self._call(_nccl().NcclCommunicator, size, identifier, rank)
        # It must outlive the interpreter: destroying it waits for every graph that has captured one of its calls.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._communicator))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except _nccl().NcclError as error:
            raise DeviceError(f"NCCL failed ({error}); run with NCCL_DEBUG=WARN to see why") from error

    def sum(self, address: int, count: int, dtype: np.dtype[Any], stream: Stream) -> None:
        data_type = getattr(_nccl(), f"NCCL_{dtype.name.upper()}")
        self._call(self._communicator.allReduce, address, address, count, data_type, _nccl().NCCL_SUM, stream.ptr)

    def broadcast(self, address: int, size: int, stream: Stream) -> None:
        self._call(self._communicator.broadcast, address, address, size, _nccl().NCCL_UINT8, 0, stream.ptr)

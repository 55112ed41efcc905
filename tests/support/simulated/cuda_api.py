"""Stands in for the classes and functions of `cupy.cuda`, and refuses what they and a real capture refuse."""

import ctypes
import itertools
import weakref

from support.native import CompileError
from support.simulated import machine, toolchain
from support.simulated.machine import CUDADriverError, CUDARuntimeError, thread

_streams = weakref.WeakValueDictionary()
_stream_handles = itertools.count(0x1000)
_legacy_queues = [machine.Queue() for _ in range(machine.DEVICE_COUNT)]
_functions = weakref.WeakValueDictionary()


def set_device(device):
    if not 0 <= device < machine.DEVICE_COUNT:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    thread.device, thread.has_context = device, True


def synchronize_device():
    for stream in list(machine.capturing):
        stream.refuse_while_capturing()
    machine.drain_all()


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = thread.device if device is None else int(device)
        self._previous = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        self._previous.append(thread.device)
        set_device(self.id)
        return self

    def __exit__(self, *_):
        set_device(self._previous.pop())

    def synchronize(self):
        synchronize_device()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_stream_handles)
        self.device_id = -1 if null else thread.device
        self._own_queue = machine.Queue() if non_blocking else None  # other streams keep step with the legacy one
        self._captured = None
        self._is_invalidated = False
        _streams.setdefault(self.ptr, self)

    @property
    def queue(self):
        return self._own_queue or _legacy_queues[thread.device if self.ptr == 0 else self.device_id]

    def _require_device(self):
        if self.device_id not in (-1, thread.device):
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle: the stream belongs to another device")

    def use(self):
        self._require_device()
        thread.current_streams[thread.device] = self
        return self

    def __enter__(self):
        thread.entered_streams[thread.device].append(self.use())
        return self

    def __exit__(self, *_):
        entered = thread.entered_streams[thread.device]
        entered.pop()
        (entered[-1] if entered else Stream.null).use()

    def submit(self, work):
        """CUDA takes work on any stream. But on another than this one it would miss the graph, or its turn."""
        self._require_device()
        assert self is (thread.capturing or get_current_stream()), "work went to a stream that is not the current one"
        self._enqueue(work)

    def _enqueue(self, work):
        if self._is_invalidated:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated: operation failed due to a previous error")
        if self.is_capturing():
            self._captured.append(work)
        else:
            self.queue.submit(work)

    def refuse_while_capturing(self):
        if self.is_capturing():
            self._is_invalidated = True
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted when capturing")

    def synchronize(self):
        self.refuse_while_capturing()
        self.queue.drain()

    @property
    def done(self):
        self.refuse_while_capturing()
        return self.queue.finished == self.queue.submitted

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.refuse_while_capturing()
        queue, count = event.position
        if queue is not self.queue:
            self._enqueue(lambda: queue.run_until(count))

    def is_capturing(self):
        return self._captured is not None

    def begin_capture(self, mode=None):
        if self.ptr == 0:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self.is_capturing():
            raise CUDARuntimeError("cudaErrorIllegalState: the stream is already capturing")
        self._captured, thread.capturing = [], self
        machine.capturing.add(self)

    def end_capture(self):
        captured, was_invalidated = self._captured, self._is_invalidated
        self._captured, self._is_invalidated, thread.capturing = None, False, None
        machine.capturing.discard(self)
        if captured is None or was_invalidated:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated: operation failed due to a previous error")
        return Graph(captured)


Stream.null = Stream(null=True)


def stream_at(ptr):
    return _streams[ptr or 0]


def get_current_stream(device_id=-1):
    return thread.current_streams.get(thread.device if device_id == -1 else device_id, Stream.null)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device = thread.device
        self.position = (machine.Queue(), 0)

    def record(self, stream=None):
        stream = stream or get_current_stream()
        stream.refuse_while_capturing()
        if self._device != (thread.device if stream.ptr == 0 else stream.device_id):
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle: the event belongs to another device")
        self.position = (stream.queue, stream.queue.submitted)

    @property
    def done(self):
        queue, count = self.position
        return queue.finished >= count

    def synchronize(self):
        queue, count = self.position
        queue.run_until(count)


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes

    def launch(self, stream=None):
        stream = stream or get_current_stream()
        stream.refuse_while_capturing()
        for node in self._nodes:
            stream.submit(node)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = thread.device if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        assert mem.ptr != 0 or offset == 0
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class MemoryPool:
    def malloc(self, size):
        return MemoryPointer(machine.PooledMemory(size, get_current_stream().ptr, thread.device), 0)

    def used_bytes(self):
        return machine.PooledMemory.used_bytes

    def total_bytes(self):
        return machine.PooledMemory.used_bytes + machine.PooledMemory.idle_bytes


def alloc(size):
    return MemoryPool().malloc(size)


def alloc_pinned_memory(size):
    memory = machine.PooledMemory(size, "pinned", None)
    pointer = (ctypes.c_byte * (1 << 40)).from_address(memory.ptr)  # one type for all sizes, since ctypes keeps each
    pointer.mem, pointer.ptr = memory, memory.ptr
    return pointer


def copy_async(dst, src, size, kind, stream):
    stream_at(stream).submit(lambda: ctypes.memmove(dst, src, size))


def memset_async(ptr, value, size, stream):
    stream_at(stream).submit(lambda: ctypes.memset(ptr, value, size))


class Module:
    def load(self, cubin):
        self.library, self.device_id = toolchain.load_image(cubin), thread.device

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, funcname):
        self.module, self.ptr, self.name = module, id(self), funcname
        try:
            self.entry, sizes = module.library[f"run_{funcname}"], module.library[f"sizes_{funcname}"]
        except AttributeError:
            raise CUDADriverError("CUDA_ERROR_NOT_FOUND: named symbol not found") from None
        sizes.restype = ctypes.POINTER(ctypes.c_int)
        self.parameter_sizes = list(itertools.takewhile(bool, sizes()))
        _functions[self.ptr] = self


def launch_kernel(f, gx, gy, gz, bx, by, bz, shared_mem_bytes, stream, kernel_params, extra):
    if not thread.has_context:
        raise CUDADriverError("CUDA_ERROR_INVALID_CONTEXT: invalid device context")
    function = _functions.get(f)
    if function is None or function.module.device_id != thread.device:
        raise CUDADriverError("CUDA_ERROR_INVALID_HANDLE: invalid resource handle")
    fits = 0 < gx < 2**31 and 0 < gy < 2**16 and 0 < gz < 2**16 and 0 < bx * by * bz <= 1024
    if not fits or sum(function.parameter_sizes) > 32764:
        raise CUDADriverError("CUDA_ERROR_INVALID_VALUE: invalid argument")
    sizes = function.parameter_sizes
    pointers = (ctypes.c_void_p * len(sizes)).from_address(kernel_params)
    values = (ctypes.c_char_p * len(sizes))(*map(ctypes.string_at, pointers, sizes))
    shape = (ctypes.c_uint * 6)(gx, gy, gz, bx, by, bz)

    def run():
        assert f in _functions, "a kernel ran after its module was unloaded"
        if error := toolchain.scheduler().simulated_launch(entry, values, shape):
            raise AssertionError(f"{name}: {error.decode()}")

    entry, name = function.entry, function.name
    stream_at(stream).submit(run)


class NVRTCError(RuntimeError):
    pass


class Program:
    def __init__(self, src, name, headers, include_names):
        self.source, self.log = src, ""
        self.headers = {name.decode(): text.decode() for name, text in zip(include_names, headers, strict=True)}

    def compile(self, options):
        try:
            self.image = toolchain.compile_source(self.source, self.headers)
        except CompileError as error:
            self.log = str(error)
            raise NVRTCError("NVRTC_ERROR_COMPILATION (6)") from None

    def cubin(self):
        assert self.image[-1] == 0
        return self.image[:-1]  # CuPy drops the last byte too


RUNTIME = {
    "CUDARuntimeError": CUDARuntimeError,
    "memcpyDefault": 4,
    "streamPerThread": 2,
    "getDeviceCount": lambda: machine.DEVICE_COUNT,
    "getDevice": lambda: thread.device,
    "deviceGetPCIBusId": lambda device: f"0000:{device:02x}:00.0",
    "setDevice": set_device,
    "deviceSynchronize": synchronize_device,
    "memcpyAsync": copy_async,
    "memsetAsync": memset_async,
}
DRIVER = {"CUDADriverError": CUDADriverError, "launchKernel": launch_kernel}
NVRTC = {
    "NVRTCError": NVRTCError,
    # It keeps the host code apart from real cubins on disk.
    "getVersion": lambda: (0, int(toolchain.fingerprint(), 16)),
    "getSupportedArchs": lambda: (80, 90),
    "createProgram": Program,
    "compileProgram": Program.compile,
    "getProgramLog": lambda prog: prog.log,
    "getCUBIN": Program.cubin,
    "destroyProgram": lambda prog: None,
}
CUDA = {
    "is_available": lambda: True,
    **{item.__name__: item for item in (Device, Stream, Event, Graph, UnownedMemory, MemoryPointer, Module, Function)},
    **{item.__name__: item for item in (get_current_stream, alloc, alloc_pinned_memory)},
}

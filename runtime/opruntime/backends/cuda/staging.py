"""Copies between the caller's arrays and the fixed buffers that captured graphs read and write."""

import array as packed
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.base import Array
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.gpu import Gpu
from opruntime.backends.cuda.kernel import BLOCK, blocks_for, ceil_divide, define_kernel
from opruntime.backends.cuda.stream import CudaStream

_COPY_WORDS = 5
_WORDS_PER_LAUNCH = 32 * _COPY_WORDS
COPY_SPANS = define_kernel("copy_spans", "copy.cuh", _WORDS_PER_LAUNCH, "copy_spans(words.as<Copy>(), words.status);")
_COPY_STRIDED = define_kernel("copy_strided", "copy.cuh", 5 + 2 * 64, "copy_strided(words.as<StridedCopy>());")
_ALIGNMENT = 256
_CHUNK = 16  # bytes that a thread copies at once
TARGET, SOURCE = range(2)
LARGEST_READ_BY_KERNEL = 1 << 16  # for more host bytes, the copy engine is worth a call of its own


class Span(NamedTuple):
    """The bytes from an array's lowest address to its highest. Its first element lies `lead` bytes in."""

    lead: int
    size: int


def span_of(array: Array) -> Span:
    if array.flags.c_contiguous or array.size == 0:
        return Span(0, array.nbytes)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return Span(-sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + array.itemsize)


def room_for(span: Span) -> int:
    """In pinned memory, so that the next span is aligned."""
    return ceil_divide(span.size, _CHUNK) * _CHUNK


class FixedBuffer:
    """Device memory for one array at a time. The `address` of its first element changes only when it has to grow."""

    __slots__ = ("_after", "_before", "address", "memory")

    def __init__(self) -> None:
        self.memory: Array = None
        self.address = self._before = self._after = 0

    def reserve(self, gpu: Gpu, span: Span) -> bool:
        """Returns whether it moved."""
        if span.lead <= self._before and span.size - span.lead <= self._after:
            return False
        before, after = _grown(self._before, span.lead), _grown(self._after, span.size - span.lead)
        self.memory = gpu.allocate(before + after)
        self.address, self._before, self._after = self.memory.data.ptr + before, before, after
        return True


def _grown(capacity: int, needed: int) -> int:
    return capacity if needed <= capacity else ceil_divide(max(needed, 2 * capacity), _ALIGNMENT) * _ALIGNMENT


class Staged(NamedTuple):
    """An array, and where its span lies on the device with the same strides."""

    array: Array
    span: Span
    start: int


class _Parameter:
    """Of one launch of COPY_SPANS."""

    __slots__ = ("blocks", "end", "words")

    def __init__(self, status: Sequence[int]) -> None:
        self.words = packed.array("q", COPY_SPANS.pack(status, ()))
        self.blocks, self.end = 0, len(status)


class Copies:
    """Gathers copies, so that one launch makes many. `guarded` ones are not made after a fault."""

    def __init__(self, stream: CudaStream, *, guarded: bool) -> None:
        self._stream = stream
        self._guarded = guarded
        self._function = stream.gpu.library.function(COPY_SPANS)
        self._launches: list[_Parameter] = []

    def add(self, target: int, source: int, size: int, byte_after_fault: int = -1) -> memoryview:
        """Returns its target and its source, which may be changed before each `launch`."""
        if not size:
            return memoryview(packed.array("q", [target, source]))
        if not self._launches or self._launches[-1].end == len(self._launches[-1].words):
            self._launches.append(_Parameter(self._stream.status_words(checks=self._guarded)))
        parameter, blocks = self._launches[-1], blocks_for(ceil_divide(size, _CHUNK))
        copy = memoryview(parameter.words)[parameter.end : parameter.end + _COPY_WORDS]
        copy[:] = packed.array("q", [blocks, target, source, size, byte_after_fault])
        parameter.blocks += blocks
        parameter.end += _COPY_WORDS
        return copy[1:3]

    def add_result(self, target: int, source: int, size: int, dtype: np.dtype[Any]) -> memoryview:
        """After a fault, floats become NaN, lest they pass for an answer, and integers 0, which is safe as an index."""
        return self.add(target, source, size, 0 if dtype.kind in "biu" else 0xFF)

    def add_elements(self, target: int, source: int, like: Array, span: Span) -> None:
        """Between the first elements of two arrays that have the layout of `like`."""
        if span.size == like.nbytes:
            self.add(target - span.lead, source - span.lead, span.size)
        else:
            axes = [word for axis in zip(like.shape, like.strides, strict=True) for word in axis]
            words = [like.size, like.itemsize, target, source, like.ndim, *axes]
            self._stream.run(_COPY_STRIDED, blocks_for(like.size), words, guarded=self._guarded)

    def launch(self) -> None:
        for parameter in self._launches:
            driver.launch(self._function, parameter.blocks, BLOCK, parameter.words.tobytes(), self._stream.current)


def copy_in(stream: CudaStream, on_device: list[Staged], on_host: list[Staged]) -> None:
    """The host's arrays may be changed as soon as this returns, though it does not wait for the GPU."""
    copies = Copies(stream, guarded=False)
    for array, span, start in on_device:
        copies.add_elements(start + span.lead, array.data.ptr, array, span)
    if not on_host:
        copies.launch()
        return
    memory, mirrors = _pinned_mirrors(stream.gpu, on_host)
    try:
        for (array, span, start), (mirror, address) in zip(on_host, mirrors, strict=True):
            mirror[...] = array
            if span.size > LARGEST_READ_BY_KERNEL:
                driver.copy(start, address, span.size, stream.current)
            else:
                copies.add(start, address, span.size)
        copies.launch()
    finally:
        stream.gpu.keep_while_in_use(memory, stream.current)


def fetch(stream: CudaStream, on_host: list[Staged]) -> list[np.ndarray[Any, Any]]:
    """What the device now holds for these NumPy arrays. It waits for the GPU."""
    _, mirrors = _pinned_mirrors(stream.gpu, on_host)
    try:
        for (_, span, start), (_, address) in zip(on_host, mirrors, strict=True):
            driver.copy(address, start, span.size, stream.current)
    finally:
        driver.wait_for(stream.current)
    return [mirror for mirror, _ in mirrors]


def _pinned_mirrors(gpu: Gpu, on_host: list[Staged]) -> tuple[Any, list[tuple[np.ndarray[Any, Any], int]]]:
    """One block of pinned memory, and in it an array of each layout with the address of its span."""
    rooms = [room_for(staged.span) for staged in on_host]
    memory, address = gpu.allocate_pinned(sum(rooms))
    mirrors = []
    offset = 0
    for (array, span, _), room in zip(on_host, rooms, strict=True):
        mirrors.append(
            (np.ndarray(array.shape, array.dtype, memory, offset + span.lead, array.strides), address + offset)
        )
        offset += room
    return memory, mirrors

# cython: auto_pickle=False, cdivision=True
"""Copies between the caller's arrays and the fixed buffers that captured graphs read and write."""

cimport cython

import numpy as np

from opruntime.backends.cuda import driver
from opruntime.backends.cuda.kernel import BLOCK, MOST_BLOCKS, blocks_for, define_kernel

cdef enum:
    ALIGNMENT = 256
    CHUNK = 16  # bytes that a thread copies at once
    LARGEST_READ_BY_KERNEL = 1 << 16  # for more host bytes, the copy engine is worth a call of its own

_COPY_EACH = "copy_spans(words.as<Copy>(), words.status);"
COPY_SPANS = define_kernel("copy_spans", "copy.cuh", ALL_WORDS - FIRST_COPY, _COPY_EACH)
_COPY_STRIDED = define_kernel("copy_strided", "copy.cuh", 5 + 2 * 64, "copy_strided(words.as<StridedCopy>());")
cdef int64_t bytes_per_block = BLOCK * CHUNK, most_blocks = MOST_BLOCKS


cdef inline int64_t rounded_up(int64_t size, int64_t unit) noexcept:
    return (size + unit - 1) // unit * unit


cdef inline int64_t grown(int64_t capacity, int64_t needed) noexcept:
    return capacity if needed <= capacity else rounded_up(max(needed, 2 * capacity), ALIGNMENT)


cdef class FixedBuffer:
    """Device memory for one array at a time, which lies there with its own strides."""

    cdef int measure(self) except -1:
        """Find the span of `array`."""
        cdef tuple shape = self.array.shape, strides = self.array.strides
        cdef int64_t reach
        self.lead, self.size = 0, 0 if 0 in shape else self.array.itemsize
        for axis in range(len(shape) if self.size else 0):
            reach = (<int64_t>shape[axis] - 1) * <int64_t>strides[axis]
            self.lead, self.size = self.lead - min(reach, 0), self.size + abs(reach)

    cdef bint reserve(self, gpu) except -1:
        """Make room for the span. Returns whether the buffer moved."""
        if self.lead <= self.before and self.size - self.lead <= self.after:
            return False
        before, after = grown(self.before, self.lead), grown(self.after, self.size - self.lead)
        self.memory = gpu.allocate(before + after)
        self.address, self.before, self.after = self.memory.data.ptr + before, before, after
        return True


@cython.final
cdef class Copies:
    """Gathers copies, so that one launch makes many. `guarded` ones are not made after a fault."""

    def __init__(self, stream, bint guarded):
        self.stream, self.guarded, self.end = stream, guarded, FIRST_COPY
        self.function = stream.gpu.library.function(COPY_SPANS)

    cdef int add(self, intptr_t target, intptr_t source, int64_t size, int byte_after_fault=-1) except -1:
        cdef int64_t blocks = min(rounded_up(size, bytes_per_block) // bytes_per_block, most_blocks)
        if size:
            self.words[self.end : self.end + COPY_WORDS] = [blocks, target, source, size, byte_after_fault]
            self.end, self.blocks = self.end + COPY_WORDS, self.blocks + blocks
        if self.end == ALL_WORDS:
            self.launch()

    cdef int add_elements(self, intptr_t target, intptr_t source, FixedBuffer like) except -1:
        """Between the first elements of two arrays that have the layout of `like`. Gaps are left alone."""
        array = like.array
        if like.size == array.nbytes:
            return self.add(target - like.lead, source - like.lead, like.size)
        axes = [word for axis in zip(array.shape, array.strides) for word in axis]
        words = [array.size, array.itemsize, target, source, array.ndim, *axes]
        self.stream.run(_COPY_STRIDED, blocks_for(array.size), words, guarded=self.guarded)

    cdef int add_from_host(self, list buffers) except -1:
        """And launch. The arrays may be changed as soon as this returns, though it does not wait for the GPU."""
        cdef FixedBuffer buffer
        memory, mirrors = pinned_mirrors(self.stream.gpu, buffers)
        try:
            for buffer, mirror, address in mirrors:
                mirror[...] = buffer.array
                if buffer.size > LARGEST_READ_BY_KERNEL:
                    driver.copy(buffer.address - buffer.lead, address, buffer.size, self.stream.current)
                else:
                    self.add(buffer.address - buffer.lead, address, buffer.size)
            self.launch()
        finally:
            self.stream.gpu.keep_while_in_use(memory, self.stream.current)

    cdef int launch(self) except -1:
        if not self.blocks:
            return 0
        if self.guarded and self.stream.status is not None:
            self.words[0], self.words[1], self.words[2] = self.stream.status_words(checks=True)
        driver.launch(self.function, self.blocks, BLOCK, (<char*>self.words)[: sizeof(self.words)], self.stream.current)
        self.discard()

    cdef void discard(self) noexcept:
        self.end, self.blocks = FIRST_COPY, 0


cdef list fetch(stream, list buffers):
    """What these buffers of NumPy arrays now hold. It waits for the GPU."""
    cdef FixedBuffer buffer
    _, mirrors = pinned_mirrors(stream.gpu, buffers)
    try:
        for buffer, _, address in mirrors:
            driver.copy(address, buffer.address - buffer.lead, buffer.size, stream.current)
    finally:
        driver.wait_for(stream.current)
    return [mirror for _, mirror, _ in mirrors]


cdef tuple pinned_mirrors(gpu, list buffers):
    """One block of pinned memory. And each buffer, with an array of its layout there and the address of that span."""
    cdef FixedBuffer buffer
    cdef int64_t offset = 0
    memory, address = gpu.allocate_pinned(sum([rounded_up(buffer.size, CHUNK) for buffer in buffers]))
    mirrors = []
    for buffer in buffers:
        mirror = np.ndarray(buffer.array.shape, buffer.array.dtype, memory, offset + buffer.lead, buffer.array.strides)
        mirrors.append((buffer, mirror, address + offset))
        offset += rounded_up(buffer.size, CHUNK)
    return memory, mirrors

# cython: auto_pickle=False
"""What fusion knows of each buffer of some statements, in one table. Dicts would miss the cache several times an op."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from opruntime.ir._refs cimport ARENA, Ref
from opruntime.passes._statements cimport Statement

from opruntime.ir.symbolic import hint


cdef double arena_bytes(Buffer buffer) except -1:
    if buffer.home is not ARENA:
        return 0
    return <double>(buffer.count if type(buffer.count) is int else hint(buffer.count)) * <double>buffer.dtype.itemsize


@cython.final
cdef class Usages:
    def __cinit__(self, list statements not None):
        cdef Statement statement
        cdef Py_ssize_t position, most = 1
        for statement in statements:
            most += len(statement.inputs) + len(statement.outputs) + len(statement.reads) + 1
        self.buffers, self.table = [], <Usage*>PyMem_Malloc(most * sizeof(Usage))
        if self.table == NULL:
            raise MemoryError()
        for position, statement in enumerate(statements):
            self.note(statement.inputs, position)
            self.note(statement.outputs, position)
            if statement.shape is not None:
                self.note([statement.write, *statement.reads], position)

    def __dealloc__(self):
        PyMem_Free(self.table)

    cdef int note(self, list refs, Py_ssize_t position) except -1:
        cdef Ref ref
        for ref in refs:
            buffer = ref.buffer
            if buffer.number >= len(self.buffers) or self.buffers[buffer.number] is not buffer:
                buffer.number = len(self.buffers)
                self.buffers.append(buffer)
                self.table[buffer.number] = Usage(arena_bytes(buffer), position, -1, -1, 0, -1, -1, -1, -1)
            self.table[buffer.number].death = position

"""A launch's arguments: packed once, then completed from the current plan's sizes and addresses."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from opruntime.backends._slots cimport DeviceAddress

from opruntime.backends._slots import slot_of
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Expr


@cython.final
cdef class PackedArguments:
    def __cinit__(self, words, SizeTable sizes not None):
        cdef Py_ssize_t index
        cdef LateWord late
        self.count, self.sizes, self.slots = len(words), sizes, []
        self.words = <int64_t*>PyMem_Calloc(self.count + 1, sizeof(int64_t))
        self.late_words = <LateWord*>PyMem_Calloc(sum([type(word) is not int for word in words]) + 1, sizeof(LateWord))
        if self.words == NULL or self.late_words == NULL:
            raise MemoryError()
        for index, word in enumerate(words):
            late = LateWord(index, -1, NULL, 0, 1)
            if type(word) is Ref:
                self.slots.append(slot := slot_of(word.buffer))
                late.slot, late.scale, word = <void*>slot, slot.dtype.itemsize, word.offset
            if type(word) is not int and isinstance(word, Expr):
                late.position = sizes.position(word)
            else:
                self.words[index] = word
                late.offset = self.words[index] * late.scale
            if late.slot != NULL or late.position >= 0:
                self.late_words[self.late_count] = late
                self.late_count += 1

    def __dealloc__(self):
        PyMem_Free(self.words)
        PyMem_Free(self.late_words)

    cdef int64_t* bind(self) except NULL:
        """Fill `words`, and the offsets of `late_words`, for the current plan."""
        cdef Py_ssize_t index
        cdef LateWord* late
        for index in range(self.late_count):
            late = &self.late_words[index]
            if late.position >= 0:
                late.offset = self.sizes.values[late.position] * late.scale
            self.words[late.word] = late.offset + (0 if late.slot == NULL else (<DeviceAddress>late.slot).ptr)
        return self.words

    def resolve(self):
        """The words for the current plan, as a list of ints."""
        cdef int64_t* words = self.bind()
        return [words[index] for index in range(self.count)]

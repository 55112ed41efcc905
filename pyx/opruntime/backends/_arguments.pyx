"""A launch's arguments: packed once, then completed from the current plan's sizes and addresses."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from opruntime.backends._slots cimport DeviceAddress

from opruntime.backends._slots import slot_of
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Expr


cdef void* zeroed(Py_ssize_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError()
    return memory


@cython.final
cdef class PackedArguments:
    def __cinit__(self, words, SizeTable sizes not None):
        cdef Py_ssize_t index
        self.count = len(words)
        self.sizes = sizes
        self.slots = []
        self.template = <int64_t*>zeroed(self.count, sizeof(int64_t))
        self.words = <int64_t*>zeroed(self.count, sizeof(int64_t))
        addresses = sum([type(word) is Ref for word in words])
        self.itemsizes = <int64_t*>zeroed(addresses, sizeof(int64_t))
        self.address_words = <AddressWord*>zeroed(addresses, sizeof(AddressWord))
        self.size_words = <SizeWord*>zeroed(sum([type(word) is not int for word in words]), sizeof(SizeWord))
        for index, word in enumerate(words):
            if type(word) is Ref:
                slot = slot_of(word.buffer)
                self.slots.append(slot)
                self.itemsizes[self.address_count] = slot.dtype.itemsize
                self.address_words[self.address_count] = AddressWord(index, <void*>slot, 0)
                self.address_count += 1
                word = word.offset
            if type(word) is not int and isinstance(word, Expr):
                self.size_words[self.size_count] = SizeWord(index, sizes.position(word))
                self.size_count += 1
            else:
                self.template[index] = self.words[index] = word

    def __dealloc__(self):
        PyMem_Free(self.template)
        PyMem_Free(self.words)
        PyMem_Free(self.itemsizes)
        PyMem_Free(self.size_words)
        PyMem_Free(self.address_words)

    cdef int64_t* bind(self) except NULL:
        """Fill `words`, and the byte offsets of `address_words`, for the current plan."""
        cdef Py_ssize_t index
        cdef SizeWord size
        cdef AddressWord* address
        for index in range(self.size_count):
            size = self.size_words[index]
            self.template[size.word] = self.words[size.word] = self.sizes.values[size.position]
        for index in range(self.address_count):
            address = &self.address_words[index]
            address.offset = self.template[address.word] * self.itemsizes[index]
            self.words[address.word] = (<DeviceAddress>address.slot).ptr + address.offset
        return self.words

    def resolve(self):
        """The words for the current plan, as a list of ints."""
        cdef int64_t* words = self.bind()
        return [words[index] for index in range(self.count)]

    def resolve_address(self):
        """Where the words for the current plan lie, until the next call."""
        return <size_t>self.bind()

"""The cache: each node's formats, dtypes, sizes and device addresses."""

cimport cython

import numpy as np

from opruntime.ir.kernel import Home
from opruntime.ir.symbolic import evaluate


@cython.final
@cython.auto_pickle(False)
cdef class DeviceAddress:
    """A slot for one buffer. Binding or resizing changes `ptr` in place, and every holder sees it."""

    def __init__(self):
        raise TypeError("a DeviceAddress comes from an OpRuntimeInfo, and cannot be made directly")

    def __repr__(self):
        return f"DeviceAddress(ptr={self.ptr:#x}, size={self.size}, dtype={self.dtype}, format={self.format!r})"


cpdef void point_at(DeviceAddress slot, intptr_t ptr, object owner) noexcept:
    slot.ptr = ptr
    slot.owner = owner


def set_size(DeviceAddress slot not None, int64_t size):
    slot.size = size


def arena_offset(DeviceAddress slot not None):
    return None if slot.arena_offset < 0 else slot.arena_offset


cpdef DeviceAddress slot_of(buffer):
    """The buffer's slot, made at first use."""
    cdef DeviceAddress slot = buffer.slot
    if slot is None:
        slot = buffer.slot = DeviceAddress.__new__(DeviceAddress)
        slot.dtype = buffer.dtype
        slot.format = buffer.format
        slot.arena_offset = -1
        slot.rebound_each_call = buffer.home is Home.INPUT or buffer.home is Home.RESULT
        if type(buffer.count) is int:
            slot.size = buffer.count * buffer.dtype.itemsize
    return slot


@cython.final
cdef class SizeTable:
    """The distinct size expressions of one graph, and their values in the current plan."""

    def __cinit__(self):
        self.expressions = []
        self.known = {}
        self.positions = {}
        self.values = np.zeros(16, np.int64)

    cpdef Py_ssize_t position(self, object expression) except -1:
        position = self.positions.get(expression)
        if position is None:
            position = self.positions[expression] = len(self.expressions)
            self.expressions.append(expression)
            if len(self.expressions) > self.values.shape[0]:
                self.values = np.resize(self.values, 2 * len(self.expressions))
        return position

    def assign(self, list positions, tuple values):
        cdef Py_ssize_t index
        for index in range(len(positions)):
            self.values[<Py_ssize_t>positions[index]] = values[index]

    cpdef object at(self, Py_ssize_t position):
        return self.values[position]

    cpdef object value(self, object size):
        """The current value of a size, or of each in a tuple."""
        return size if type(size) is int else evaluate(size, self.known.get)


@cython.final
@cython.auto_pickle(False)
cdef class OpRuntimeInfo:
    """What a node needs at run time, as the current plan has it."""

    cdef str op
    cdef tuple input_refs, output_refs
    cdef tuple input_slots, output_slots, workspace_slots
    cdef SizeTable sizes

    def __cinit__(self):
        self.input_refs = self.output_refs = self.input_slots = self.output_slots = self.workspace_slots = ()

    def __init__(self):
        raise TypeError("an OpRuntimeInfo comes from cache_graph_op_runtime_info, and cannot be made directly")

    cdef object pick(self, tuple items, index, str noun):
        if not 0 <= index < len(items):
            raise IndexError(f"{self.op}: {noun} index {index} is out of range; the {noun} count is {len(items)}")
        return items[index]

    @property
    def input_count(self):
        return len(self.input_slots)

    @property
    def output_count(self):
        return len(self.output_slots)

    @property
    def workspace_count(self):
        return len(self.workspace_slots)

    def output_format(self, index):
        return self.output_device_address(index).format

    def output_type(self, index):
        return self.output_device_address(index).dtype

    def output_shape(self, index):
        shape = self.pick(self.output_refs, index, "output").shape
        return self.sizes.value(shape)

    def output_tensor_size(self, index):
        size = self.output_type(index).itemsize
        for length in self.output_shape(index):
            size *= length
        return size

    def output_device_address(self, index):
        return self.pick(self.output_slots, index, "output")

    def workspace_device_address(self, index):
        return self.pick(self.workspace_slots, index, "workspace")

    def input_device_address(self, index):
        """The producer's own slot, whatever no-op nodes lie between."""
        return self.pick(self.input_slots, index, "input")

    def input_layout(self, index):
        """How the node reads that slot: (shape, byte strides, byte offset)."""
        ref = self.pick(self.input_refs, index, "input")
        itemsize = ref.buffer.dtype.itemsize
        shape, strides, offset = self.sizes.value((ref.shape, ref.strides, ref.offset))
        return shape, tuple([stride * itemsize for stride in strides]), offset * itemsize

    def __repr__(self):
        return f"<OpRuntimeInfo of {self.op}: {self.input_count} inputs, {self.output_count} outputs>"


cpdef OpRuntimeInfo describe(str op, reads, writes, workspaces, SizeTable sizes):
    cdef OpRuntimeInfo info = OpRuntimeInfo.__new__(OpRuntimeInfo)
    info.op = op
    info.sizes = sizes
    info.input_refs = tuple(reads)
    info.output_refs = tuple(writes)
    info.input_slots = tuple([slot_of(ref.buffer) for ref in reads])
    info.output_slots = tuple([slot_of(ref.buffer) for ref in writes])
    info.workspace_slots = tuple([slot_of(buffer) for buffer in workspaces])
    return info


def cache_graph_op_runtime_info(graph):
    """Give each input and each node of the execution order its `runtime_info`, and place the buffers."""
    if not hasattr(graph, "_select_kernels"):
        raise TypeError(f"cache_graph_op_runtime_info takes a KernelGraph, not {type(graph).__name__}")
    sizes = graph._select_kernels()
    if sizes is None:
        return
    for node in (*graph.inputs, *graph._nodes):
        node.runtime_info = describe(node.op, node._reads, node._writes, node._workspaces, sizes)
    graph._place_buffers()

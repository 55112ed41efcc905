"""The cache: each node's formats, dtypes, sizes and device addresses, and the launches bound from them."""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from opruntime.backends._arguments cimport PackedArguments
from opruntime.backends._slots cimport SizeTable, slot_of


@cython.final
@cython.auto_pickle(False)
cdef class OpRuntimeInfo:
    """What a node is launched from, as the current plan has it.

    `launches` are (function, arguments) pairs for a stream. The arguments read their addresses from the slots.
    """

    cdef readonly tuple launches
    cdef str op
    cdef object input_refs, output_refs, workspaces
    cdef SizeTable sizes
    cdef int64_t fixed_work
    cdef Py_ssize_t work_position  # in the size table, or -1

    def __cinit__(self):
        self.input_refs = self.output_refs = self.workspaces = ()
        self.launches, self.work_position = (), -1

    def __init__(self):
        raise TypeError("an OpRuntimeInfo comes from cache_graph_op_runtime_info, and cannot be made directly")

    cdef object pick(self, items, index, str noun):
        if not 0 <= index < len(items):
            raise IndexError(f"{self.op}: {noun} index {index} is out of range; the {noun} count is {len(items)}")
        return items[index]

    @property
    def work_size(self):
        """A measure of the node's work. While it is 0, the node is not launched."""
        return self.fixed_work if self.work_position < 0 else self.sizes.at(self.work_position)

    @property
    def input_count(self):
        return len(self.input_refs)

    @property
    def output_count(self):
        return len(self.output_refs)

    @property
    def workspace_count(self):
        return len(self.workspaces)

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
        return slot_of(self.pick(self.output_refs, index, "output").buffer)

    def workspace_device_address(self, index):
        return slot_of(self.pick(self.workspaces, index, "workspace"))

    def input_device_address(self, index):
        """The producer's own slot, whatever no-op nodes lie between."""
        return slot_of(self.pick(self.input_refs, index, "input").buffer)

    def input_layout(self, index):
        """How the node reads that slot: (shape, byte strides, byte offset)."""
        ref = self.pick(self.input_refs, index, "input")
        itemsize = ref.buffer.dtype.itemsize
        shape, strides, offset = self.sizes.value((ref.shape, ref.strides, ref.offset))
        return shape, tuple([stride * itemsize for stride in strides]), offset * itemsize

    def __repr__(self):
        return f"<OpRuntimeInfo of {self.op}: {self.input_count} inputs, {self.output_count} outputs>"


cdef OpRuntimeInfo describe(node, SizeTable sizes):
    cdef OpRuntimeInfo info = OpRuntimeInfo.__new__(OpRuntimeInfo)
    spec, kernel = node.spec, node.kernel
    info.op, info.sizes = node.op, sizes
    info.input_refs, info.output_refs, info.workspaces = spec.inputs, spec.outputs, kernel.workspaces
    info.launches = tuple([(function, PackedArguments(words, sizes)) for function, words in kernel.launches])
    if isinstance(kernel.work, int):
        info.fixed_work = min(kernel.work, INT64_MAX)
    else:
        info.work_position = sizes.position(kernel.work)
    return info


def cache_graph_op_runtime_info(graph):
    """Give each input and each node of the execution order its `runtime_info`, and place the buffers."""
    if not hasattr(graph, "select_kernels"):
        raise TypeError(f"cache_graph_op_runtime_info takes a KernelGraph, not {type(graph).__name__}")
    if graph.plan is None and (nodes := graph.select_kernels()) is not None:
        sizes = SizeTable()
        for node in nodes:
            node.runtime_info = describe(node, sizes)
        graph.place_buffers(sizes)

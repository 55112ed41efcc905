# cython: auto_pickle=False
"""Turns groups of statements into kernel specifications."""

cimport cython

from opruntime.ir._instructions cimport ELEMENT, ROW, SCALAR, Instruction, new_instruction
from opruntime.ir._refs cimport INPUT, IOTA, LITERAL, SIZE, Buffer, Ref, moves, new_ref
from opruntime.passes._groups cimport Access, Group, Member
from opruntime.passes._statements cimport Statement
from opruntime.passes._usage cimport arena_bytes

from opruntime.ir.kernel import KernelSpec, Loop
from opruntime.passes._memory_budget import SLACK_BYTES
from opruntime.primitives.views import INDEX


def kernel_specs(list groups not None, Py_ssize_t max_loops, Py_ssize_t max_operands):
    """A spec for each group; but neighbouring loops that are independent share one, up to the limits."""
    cdef list specs = []
    cdef set reads, writes, read = set(), written = set()
    cdef bint checking = False
    cdef Group group
    cdef Ref ref
    cdef Buffer buffer
    cdef double size, written_size = 0
    for group in groups:
        root = group.root
        if group.shape is None:
            specs.append(KernelSpec(root.op, root.inputs, root.outputs, root.detail, root.line, False, [root.name]))
            continue
        spec = LoopWriter(group).spec()
        reads, writes = {ref.buffer for ref in spec.inputs}, {ref.buffer for ref in spec.outputs}
        size = sum([arena_bytes(buffer) for buffer in writes])
        last = specs[-1] if specs else None
        if (
            last is not None
            and last.op == "fused"
            and len(last.attributes) < max_loops
            and len(last.inputs) + len(last.outputs) + len(spec.inputs) + len(spec.outputs) <= 4 * max_operands
            and written.isdisjoint(reads)
            and written.isdisjoint(writes)
            and read.isdisjoint(writes)
            and written_size + size <= SLACK_BYTES  # none can take the place of another's operand
            and not (checking and any([buffer.home is INPUT for buffer in writes]))
        ):
            last.attributes += spec.attributes
            last.inputs += spec.inputs
            last.outputs += spec.outputs
            last.names += spec.names
            read |= reads
            written |= writes
            written_size += size
        else:
            specs.append(spec)
            read, written, written_size, checking = reads, writes, size, False
        checking = checking or "check_index" in spec.names
    return specs


@cython.final
cdef class LoopWriter:
    cdef Group group
    cdef list axes, instructions, inputs
    cdef tuple shape
    cdef Py_ssize_t row_rank

    def __cinit__(self, Group group):
        self.group = group
        self.axes, self.shape = _merged_axes(group)
        self.row_rank = sum([axis < (group.row_rank or 0) for axis in self.axes])
        self.instructions, self.inputs = [], []

    cdef spec(self):
        cdef dict values = {}  # what each (buffer, strides, offset) holds so far
        cdef list arguments, outputs = [], names = []
        cdef Member member
        cdef Statement statement
        cdef Ref ref, write
        line = None
        for member in reversed(self.group.members):
            statement, write, arguments = member.statement, member.refs[0], []
            op, dtype = statement.op, write.buffer.dtype
            for index in range(2 if op == "gather" else 1, len(member.refs)):
                ref = member.refs[index]
                key = (ref.buffer, ref.strides, ref.offset)
                found = values.get(key)
                if found is None:
                    found = values[key] = self.fetch(ref, statement.inputs[index - 1])
                arguments.append(found)
            if op == "copy" or op == "column_sum":
                result = arguments[0]
            elif op == "gather":
                self.inputs.append(statement.inputs[0])
                result = self.gather(self.merged(member.refs[1]), arguments, statement.detail)
            elif op == "reduce":
                if len(arguments) == 2:  # a small matrix product
                    arguments = [self.emit("multiply", dtype, tuple(arguments), None, SCALAR)]
                result = self.emit(op, dtype, tuple(arguments), statement.detail, ROW)
            else:
                result = self.emit(op, dtype, tuple(arguments), statement.detail, SCALAR)
            values[write.buffer, write.strides, write.offset] = result
            names.append(statement.name)
            line = statement.line or line
            if member.stored:
                level = ROW if member.is_row_access(0) else ELEMENT
                self.emit(op if op == "column_sum" else "store", dtype, (result,), self.merged(write), level)
                outputs += statement.outputs
        loop = tuple.__new__(Loop, (self.shape, self.row_rank, tuple(self.instructions)))
        return KernelSpec("fused", self.inputs, outputs, (loop,), line, False, names)

    cdef emit(self, str op, dtype, tuple arguments, detail, int level):
        """The position of a new instruction. One that computes changes at least as often as its arguments."""
        if op != "reduce" and op != "store" and op != "column_sum":
            for argument in arguments:
                level = max(level, (<Instruction>self.instructions[argument]).frequency)
        self.instructions.append(new_instruction(op, dtype, arguments, detail, level))
        return len(self.instructions) - 1

    cdef gather(self, Ref table, list indices, tuple strides):
        offset = None
        for term, stride in zip(indices, strides):
            if stride != 1:
                op, detail = ("literal", INDEX.type(stride)) if isinstance(stride, int) else ("size", stride)
                term = self.emit("multiply", INDEX, (term, self.emit(op, INDEX, (), detail, SCALAR)), None, SCALAR)
            offset = term if offset is None else self.emit("add", INDEX, (offset, term), None, SCALAR)
        return self.emit("gather", table.dtype, (offset,), table, self.level_of(table))

    cdef int level_of(self, Ref ref) except -1:
        return ELEMENT if moves(ref.strides, self.row_rank) else ROW if moves(ref.strides, 0) else SCALAR

    cdef Ref merged(self, Ref ref):
        return new_ref(ref.buffer, self.shape, tuple([ref.strides[axis] for axis in self.axes]), ref.offset)

    cdef fetch(self, Ref ref, Ref given):
        cdef Buffer buffer = ref.buffer
        if buffer.home is LITERAL or buffer.home is SIZE:
            return self.emit("literal" if buffer.home is LITERAL else "size", buffer.dtype, (), buffer.contents, SCALAR)
        ref = self.merged(ref)
        if buffer.home is IOTA:
            return self.emit("iota", buffer.dtype, (), ref.layout, self.level_of(ref))
        self.inputs.append(given)
        return self.emit("load", buffer.dtype, (), ref, self.level_of(ref))


cdef tuple _merged_axes(Group group):
    """Neighbouring axes that every operand walks as one become one: the innermost axis of each run, and the sizes."""
    cdef tuple strides, shape = group.shape
    cdef Member member
    cdef Access access
    cdef Ref ref
    if len(shape) < 2:
        return list(range(len(shape))), shape
    cdef set patterns = {ref.strides for member in group.members for ref in member.refs if ref.buffer.home is IOTA}
    for found in group.accesses.values():
        for access in <list>found:
            patterns.add(access.ref().strides)
    axes, sizes = [0], [shape[0]]
    for axis in range(1, len(shape)):
        if axis != group.row_rank and all([strides[axis - 1] == strides[axis] * shape[axis] for strides in patterns]):
            axes[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
        else:
            axes.append(axis)
            sizes.append(shape[axis])
    return axes, tuple(sizes)

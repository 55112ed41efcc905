"""Turns groups of statements into kernel specifications."""

from typing import Any

import numpy as np

from opruntime.ir.kernel import Buffer, Home, Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.symbolic import Shape
from opruntime.passes.groups import Group
from opruntime.passes.memory_budget import SLACK_BYTES, arena_bytes
from opruntime.primitives.views import INDEX

SCALAR, ROW, ELEMENT = Level


def kernel_specs(groups: list[Group], max_loops: int, max_operands: int) -> list[KernelSpec]:
    """A spec for each group; but neighbouring loops that are independent share one, up to the limits."""
    specs: list[KernelSpec] = []
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    checking = False
    for group in groups:
        root = group.root
        if group.shape is None:
            spec = KernelSpec(root.op, root.inputs, root.outputs, root.detail, root.line, names=[root.name])
        else:
            spec = _LoopWriter(group).spec()
        reads, writes = {ref.buffer for ref in spec.inputs}, {ref.buffer for ref in spec.outputs}
        last = specs[-1] if specs else None
        if (
            last is not None
            and last.op == spec.op == "fused"
            and len(last.attributes) < max_loops
            and len(last.inputs + last.outputs + spec.inputs + spec.outputs) <= 4 * max_operands
            and written.isdisjoint(reads | writes)
            and read.isdisjoint(writes)
            and sum(map(arena_bytes, writes | written)) <= SLACK_BYTES  # none can take the place of another's operand
            and not (checking and any(buffer.home is Home.INPUT for buffer in writes))
        ):
            last.attributes += spec.attributes
            last.inputs += spec.inputs
            last.outputs += spec.outputs
            last.names += spec.names
            read, written = read | reads, written | writes
        else:
            specs.append(spec)
            read, written, checking = reads, writes, False
        checking = checking or "check_index" in spec.names
    return specs


class _LoopWriter:
    def __init__(self, group: Group) -> None:
        assert group.shape is not None
        self.group = group
        self.axes, self.shape = _merged_axes(group)
        self.row_rank = sum([axis < (group.row_rank or 0) for axis in self.axes])
        self.instructions: list[Instruction] = []
        self.values: dict[Any, int] = {}  # what each (buffer, strides, offset) holds so far
        self.inputs: list[Ref] = []

    def spec(self) -> KernelSpec:
        instructions, values = self.instructions, self.values
        outputs, names = [], []
        for member in reversed(self.group.members):
            statement = member.statement
            write, *reads = member.refs
            arguments = []
            for ref, given in [*zip(reads, statement.inputs, strict=True)][statement.op == "gather" :]:
                key = (ref.buffer, ref.strides, ref.offset)
                if key not in values:
                    values[key] = self._fetch(ref, given)
                arguments.append(values[key])
            op, dtype = statement.op, write.buffer.dtype
            if op == "copy" or op == "column_sum":
                result = arguments[0]
            elif op == "gather":
                self.inputs.append(statement.inputs[0])
                result = self._gather(self._merged(reads[0]), arguments, statement.detail)
            else:
                if op == "reduce" and len(arguments) == 2:  # a small matrix product
                    level = max(instructions[a].level for a in arguments)
                    arguments = [self._emit("multiply", dtype, tuple(arguments), None, level)]
                level = ROW if op == "reduce" else max([instructions[a].level for a in arguments])
                result = self._emit(op, dtype, tuple(arguments), statement.detail, level)
            values[write.buffer, write.strides, write.offset] = result
            names.append(statement.name)
            if member.stored:
                level = ROW if member.is_row_access(0) else ELEMENT
                self._emit(op if op == "column_sum" else "store", dtype, (result,), self._merged(write), level)
                outputs += statement.outputs
        loop = Loop(self.shape, self.row_rank, tuple(instructions))
        line = next((member.statement.line for member in self.group.members if member.statement.line), None)
        return KernelSpec("fused", self.inputs, outputs, (loop,), line, names=names)

    def _emit(self, op: str, dtype: np.dtype[Any], arguments: tuple[int, ...], detail: Any, level: Level) -> int:
        self.instructions.append(Instruction(op, dtype, arguments, detail, level))
        return len(self.instructions) - 1

    def _gather(self, table: Ref, indices: list[int], strides: Shape) -> int:
        offset = None
        for term, stride in zip(indices, strides, strict=True):
            if stride != 1:
                op, detail = ("literal", INDEX.type(stride)) if isinstance(stride, int) else ("size", stride)
                factor = self._emit(op, INDEX, (), detail, SCALAR)
                term = self._on_indices("multiply", term, factor)
            offset = term if offset is None else self._on_indices("add", offset, term)
        assert offset is not None
        return self._emit(
            "gather", table.dtype, (offset,), table, max(self.instructions[offset].level, self._level(table))
        )

    def _on_indices(self, op: str, *arguments: int) -> int:
        return self._emit(op, INDEX, arguments, None, max([self.instructions[each].level for each in arguments]))

    def _level(self, ref: Ref) -> Level:
        return ELEMENT if any(ref.strides[self.row_rank :]) else ROW if any(ref.strides) else SCALAR

    def _merged(self, ref: Ref) -> Ref:
        return Ref(ref.buffer, self.shape, tuple([ref.strides[axis] for axis in self.axes]), ref.offset)

    def _fetch(self, ref: Ref, given: Ref) -> int:
        buffer = ref.buffer
        if buffer.home is Home.LITERAL or buffer.home is Home.SIZE:
            return self._emit(
                "literal" if buffer.home is Home.LITERAL else "size", buffer.dtype, (), buffer.contents, SCALAR
            )
        ref = self._merged(ref)
        level = self._level(ref)
        if buffer.home is Home.IOTA:
            return self._emit("iota", buffer.dtype, (), ref.layout, level)
        self.inputs.append(given)
        return self._emit("load", buffer.dtype, (), ref, level)


def _merged_axes(group: Group) -> tuple[list[int], Shape]:
    """Neighbouring axes that every operand walks as one become one: the innermost axis of each run, and the sizes."""
    shape = group.shape
    assert shape is not None
    if len(shape) < 2:
        return list(range(len(shape))), shape
    patterns = {member.refs[index].strides for found in group.accesses.values() for member, index in found}
    patterns.update([ref.strides for member in group.members for ref in member.refs if ref.buffer.home is Home.IOTA])
    axes, sizes = [0], [shape[0]]
    for axis in range(1, len(shape)):
        if axis != group.row_rank and all(s[axis - 1] == s[axis] * shape[axis] for s in patterns):
            axes[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
        else:
            axes.append(axis)
            sizes.append(shape[axis])
    return axes, tuple(sizes)

"""Gives every value a place in a buffer, and puts updates in place where the old value is dead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opruntime.backends.base import Device
from opruntime.errors import Line
from opruntime.ir.graph import Graph, Node, Primitive, Value
from opruntime.ir.kernel import Buffer, Home, Ref
from opruntime.ir.layout import Layout, channels_last, inverse_permutation
from opruntime.ir.symbolic import hint, product
from opruntime.passes._placing import Placer, fresh, fresh_image, fresh_like, is_image, stretched
from opruntime.passes._walks import nodes_of, primitives_of
from opruntime.passes.epilogues import GEMM
from opruntime.passes.statements import (
    COMPUTED,
    Statement,
    memory_order,
    row_major_strides,
    same_elements,
)
from opruntime.primitives.control import Branch, Loop
from opruntime.primitives.elementwise import CHECK_INDEX, Elementwise
from opruntime.primitives.host import Opaque
from opruntime.primitives.indexing import GATHER, SCATTER
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.reductions import Reduce
from opruntime.primitives.views import (
    COMMIT,
    EMPTY,
    IDENTITY,
    IOTA,
    RESHAPE,
    SIZE,
    TRANSPOSE,
    UPDATE,
    Alias,
    Path,
    View,
)

_COPY_OVERHEAD = 64  # in elements
_LONGEST_SUMMED_ROW = 4096  # each thread keeps a row of partial sums


class Check(NamedTuple):
    error: Callable[[str], Exception]
    message: str  # a format of `index` and `size`
    line: Line | None


@dataclass(eq=False, repr=False)
class LoweredGraph:
    """`checks[code - 1]` is the check with that fault code."""

    inputs: list[Ref]
    statements: list[Statement]
    results: list[Ref]
    checks: list[Check]


def assign_buffers(graph: Graph, device: Device, checks: list[Check], places: Sequence[Ref] | None) -> LoweredGraph:
    """A subgraph has `places` for its inputs. Those that it writes are scratch until it has finished."""
    return _Assigner(graph, device, checks, places).run()


def _result_orders(graph: Graph) -> dict[Value, list[int]]:
    """For what updates or gathers make for a transposed result: the order of axes that needs no copy at the end."""
    orders: dict[Value, list[int]] = {}
    outputs = set(graph.outputs)
    for node in reversed(nodes_of(graph, {TRANSPOSE, UPDATE})):
        if node.primitive is TRANSPOSE and node.outputs[0] in outputs:
            orders[node.operands[0]] = list(node.attributes[0])
        elif node.primitive is TRANSPOSE and node.outputs[0] in orders:
            orders[node.operands[0]] = [node.attributes[0][axis] for axis in orders[node.outputs[0]]]
        elif node.primitive is UPDATE and node.outputs[0] in orders:
            orders |= {x: orders[node.outputs[0]] for x in node.operands if x.ndim == node.outputs[0].ndim}
    return orders


def _may_fail(primitive: Primitive) -> bool:
    return primitive.assumes or isinstance(primitive, Opaque) or primitive is CHECK_INDEX


def _last_failure(nodes: Sequence[Node]) -> int:
    """The position of the last node that may end the run, or -1."""
    for position in reversed(range(len(nodes))):
        primitive = nodes[position].primitive
        if isinstance(primitive, Branch):
            if any(_last_failure(side.nodes) >= 0 for side in primitive.subgraphs):
                return position
        elif _may_fail(primitive):
            return position
    return -1


def _updated_inputs(graph: Graph) -> list[int | None]:
    """For each output, the position of the input that it is, but for some updates."""
    origins: dict[Value, int | None] = {given.value: position for position, given in enumerate(graph.inputs)}
    for node in graph.nodes:
        primitive = node.primitive
        if isinstance(primitive, Loop):
            origins.update(zip(node.outputs, map(origins.get, node.operands[1 : 1 + primitive.width]), strict=False))
        elif isinstance(primitive, Branch):
            for side in primitive.subgraphs:
                pairs = zip(node.outputs, _updated_inputs(side), strict=True)
                origins.update({out: origins.get(node.operands[1 + at]) for out, at in pairs if at is not None})
        elif primitive in (UPDATE, TRANSPOSE) or primitive.overwrites_first or isinstance(primitive, Alias):
            origins[node.outputs[0]] = origins.get(node.operands[0])
    return list(map(origins.get, graph.outputs))


class _Assigner(Placer):
    def __init__(self, graph: Graph, device: Device, checks: list[Check], places: Sequence[Ref] | None) -> None:
        super().__init__(graph)
        self.graph = graph
        self.device = device
        self.lowered = LoweredGraph([], self.statements, [], checks)
        self.row_major_copies: dict[Value, Ref] = {}
        self.image_copies: dict[Value, Ref] = {}
        for position, (value, strides, _) in enumerate(graph.inputs):
            own = Ref(Buffer(Home.INPUT, value.dtype, product(value.shape)), value.shape, strides)
            self._bind(value, places[position] if places else own)
            self.lowered.inputs.append(self.refs[value])
        self.scratch = {self.refs[value].buffer for value in graph.writes} if places else set()
        # A call that fails starts again, so until this node the caller's memory is written only if that can be undone.
        self.last_failure = (
            _last_failure(graph.nodes) if graph.writes and any(map(_may_fail, primitives_of(graph))) else -1
        )
        self.committed = self._committed_values()
        self.result_orders = _result_orders(graph)

    def _committed_values(self) -> dict[Value, Ref]:
        """The values that may go straight into the caller's memory, each with its place there."""
        committed: dict[Value, Ref] = {}
        for node in reversed(nodes_of(self.graph, {COMMIT, RESHAPE, TRANSPOSE, IDENTITY}) if self.graph.writes else ()):
            primitive = node.primitive
            if primitive is COMMIT and node.attributes[0] in self.graph.writes:
                committed[node.outputs[0]] = committed[node.operands[0]] = self.refs[node.attributes[0]]
            elif primitive in (RESHAPE, TRANSPOSE, IDENTITY) and node.outputs[0] in committed:
                (x,), place = node.operands, committed[node.outputs[0]]
                if primitive is TRANSPOSE:
                    committed[x] = Ref(place.buffer, *place.layout.transposed(inverse_permutation(*node.attributes)))
                elif layout := place.layout.reshaped(x.shape):
                    committed[x] = Ref(place.buffer, *layout)
        return committed

    def run(self) -> LoweredGraph:
        for self.now, node in enumerate(self.graph.nodes):  # noqa: B020
            self.line = node.line
            primitive = node.primitive
            if isinstance(primitive, Elementwise):
                ref = self._check(node) if primitive is CHECK_INDEX else self._elementwise(node)
            elif isinstance(primitive, View):
                ref = self._view(node, primitive)
            elif primitive is GEMM or primitive is MATMUL:
                ref = self._matmul(node)
            elif isinstance(primitive, Reduce):
                ref = self._reduce(node, primitive)
            elif primitive is GATHER and self._ref(node.operands[0]).buffer.home is Home.LITERAL:
                shape = node.outputs[0].shape  # a loop would fill the table anew for each row that it takes
                ref = Ref(self._ref(node.operands[0]).buffer, shape, (0,) * len(shape))
            elif primitive is GATHER and self.device.gathers_in_loops:
                ref = self._gather(node)
            elif primitive is UPDATE:
                ref = self._update(node)
            elif primitive is EMPTY:
                shape, dtype = node.attributes
                ref = fresh(shape, dtype, self.result_orders.get(node.outputs[0]))
            elif primitive is IOTA or primitive is SIZE:
                shape, dtype, *size = node.attributes
                ref = Ref(Buffer(Home.SIZE if size else Home.IOTA, dtype, 0, *size), shape, (1,) * len(shape))
            elif isinstance(primitive, Loop):
                self._loop(node, primitive)
                continue
            else:
                self._kernel(node)
                continue
            self._bind(node.outputs[0], ref)
        self.line = None
        self._deliver()
        return self.lowered

    def _is_free(self, buffer: Buffer) -> bool:
        return self.busy_until.get(buffer, -1) <= self.now

    def _may_overwrite(self, ref: Ref, result: Value | None, when: int) -> bool:
        if self.busy_until.get(ref.buffer, -1) > when:
            return False
        if ref.buffer.home is Home.ARENA or ref.buffer in self.scratch:
            return ref.layout.is_dense()
        may_write = self.now > self.last_failure or self.device.undoes_writes
        return may_write and result in self.committed and same_elements(ref, self.committed[result])

    def _check(self, node: Node) -> Ref:
        error, message = node.attributes
        self.lowered.checks.append(Check(error, message, node.line))
        return self._elementwise(node, len(self.lowered.checks))

    def _view(self, node: Node, primitive: View) -> Ref:
        ref = self._ref(node.operands[0])
        if isinstance(primitive, Alias):
            target = (
                self.committed.get(node.outputs[0]) if primitive is COMMIT and self.now > self.last_failure else None
            )
            if target is not None and target is self.refs[node.attributes[0]] and self._is_free(target.buffer):
                return self._copy(ref, target)
            return ref
        layout = primitive.layout(ref.layout, *node.attributes)
        if layout is None:
            ref = self._copy(ref, fresh(ref.shape, ref.dtype))
            layout = primitive.layout(ref.layout, *node.attributes)
            assert layout is not None
        return Ref(ref.buffer, *layout)

    def _reduce(self, node: Node, primitive: Reduce) -> Ref:
        source, (reduced,) = self._ref(node.operands[0]), node.attributes
        order = memory_order(source)
        rows, along = [a for a in order if a not in reduced], [a for a in order if a in reduced]
        rest = [axis for axis in range(len(source.shape)) if axis not in rows]
        result = fresh(node.outputs[0].shape, source.dtype, None if rows == sorted(rows) else rows + rest)
        op = "reduce"
        if rows and order == along + rows and primitive.combine == "add" and self.device.sums_columns:
            width = hint(product([source.shape[axis] for axis in rows]))
            if source.dtype in (np.float32, np.float64) and 1 < width <= _LONGEST_SUMMED_ROW:
                op, rows, along = "column_sum", along, rows
        statement = Statement(op, primitive.name, [source], [result], primitive.combine, node.line)
        statement.loop_over([source], stretched(result, source.shape), rows + along).row_rank = len(rows)
        self.lowered.statements.append(statement)
        return result

    def _gather(self, node: Node) -> Ref:
        table, indices = self._operand(node.operands[0], strided=True), [*map(self._ref, node.operands[1:])]
        shape, leading, count = node.outputs[0].shape, len(indices[0].shape), len(indices)
        reads = [Ref(table.buffer, shape, (0,) * leading + table.strides[count:], table.offset)]
        reads += [Ref(ref.buffer, shape, ref.strides + (0,) * (len(shape) - leading), ref.offset) for ref in indices]
        rest = reads[0].layout.axis_order() if len(shape) > leading + 1 else ()  # lies as it does in the table
        order = [*range(leading), *[axis for axis in rest if axis >= leading]]
        result = fresh(shape, table.dtype, self.result_orders.get(node.outputs[0], order if rest else None))
        statement = Statement("gather", "gather", [table, *indices], [result], table.strides[:count], node.line)
        self.lowered.statements.append(statement.loop_over(reads, result))
        return result

    def _owned(self, ref: Ref, node: Node) -> Ref:
        """`ref`, or a copy of it, that `node` may overwrite."""
        if self._may_overwrite(ref, node.outputs[0], len(self.graph.nodes)) and self._vacate(ref):
            return ref
        order = self.result_orders.get(node.outputs[0]) if node.primitive is UPDATE else None  # a scatter wants rows
        return self._copy(ref, fresh(ref.shape, ref.dtype, order) if order else fresh_like(ref.shape, ref.dtype, [ref]))

    def _vacate(self, ref: Ref) -> bool:
        """Free the buffer by copying out the views that are still needed, if they are less than all of `ref`."""
        if self._is_free(ref.buffer):
            return True
        views = self.views[ref.buffer] = [x for x in self.views[ref.buffer] if self.last_use.get(x, -1) > self.now]
        sizes = [hint(product(view.shape)) + _COPY_OVERHEAD for view in views]
        if 2 * sum(sizes) > hint(product(ref.shape)) or any(view.node is None for view in views):
            return False
        self.views[ref.buffer], self.busy_until[ref.buffer] = [], self.now
        for view in views:
            old = self.refs[view]
            self._bind(view, self._copy(old, fresh_like(old.shape, old.dtype, [old])))
        return True

    def _view_written_back(self, node: Node) -> Ref | None:
        """The view that `node` overwrites, if the next node only puts the result back there: `x[:, i] = v`."""
        ref, result = self._ref(node.operands[0]), node.outputs[0]
        update = self.graph.nodes[min(self.now + 1, len(self.graph.nodes) - 1)]
        if update.primitive is not UPDATE or update.operands[1] is not result or self.last_use[result] > self.now + 1:
            return None
        base = self.refs.get(update.operands[0])
        if base is None or base.buffer is not ref.buffer:
            return None
        layout: Layout | None = base.layout
        for view, attributes in update.attributes[0]:
            layout = layout and view.layout(layout, *attributes)
        return ref if layout == ref.layout and self._may_overwrite(base, update.outputs[0], self.now + 1) else None

    def _update(self, node: Node) -> Ref:
        whole, part = node.operands[0], self._ref(node.operands[1])
        if (
            whole.node is not None
            and whole.node.primitive is EMPTY
            and whole.ndim == len(part.shape)
            and is_image(part)
        ):
            base = fresh_image(whole.shape, whole.dtype)  # a concatenation stays in NHWC
        else:
            base = self._owned(self._ref(whole), node)
        self._write_at(base, node.attributes[0], part, base)
        return base

    def _write_at(self, target: Ref, path: Path, source: Ref, whole: Ref) -> None:
        for step, (view, attributes) in enumerate(path):
            layout = view.layout(target.layout, *attributes)
            if layout is None:  # a reshape that NumPy's strides allowed and ours do not
                copy = self._copy(target, fresh(target.shape, target.dtype))
                self._write_at(copy, path[step:], source, copy)
                source = copy
                break
            target = Ref(target.buffer, *layout)
        self._copy(source, target, whole)

    def _operand(self, value: Value, strided: bool) -> Ref:
        """The value in real memory, row-major unless `strided`."""
        ref = self._ref(value)
        if ref.buffer.home not in COMPUTED and (strided or ref.layout.is_row_major()):
            return ref if strided else ref._replace(strides=row_major_strides(ref.shape))
        if value not in self.row_major_copies:
            self.row_major_copies[value] = self._copy(ref, fresh(ref.shape, ref.dtype))
        return self.row_major_copies[value]

    def _scattered(self, values: Value, leading: int) -> Ref:
        """Row-major; but if every index gets the same slice, only that is in memory."""
        ref = self._ref(values)
        if any(ref.strides[:leading]) or product(ref.shape[:leading]) in (0, 1):
            return self._operand(values, strided=False)
        one = Ref(ref.buffer, ref.shape[leading:], ref.strides[leading:], ref.offset)
        return stretched(self._copy(one, fresh(one.shape, one.dtype)), ref.shape)

    def _image_operand(self, value: Value) -> Ref:
        ref = self._ref(value)
        wanted = ref._replace(strides=channels_last(ref.shape).strides)
        if ref.buffer.home not in COMPUTED and same_elements(ref, wanted):
            return wanted
        if value not in self.image_copies:
            self.image_copies[value] = self._copy(ref, fresh_image(ref.shape, ref.dtype))
        return self.image_copies[value]

    def _matmul(self, node: Node) -> Ref:
        out = node.outputs[0]
        inputs = [self._operand(x, strided=True) for x in node.operands]
        result = fresh(out.shape, out.dtype)
        if len(inputs) == 3:
            addend = inputs[2] = stretched(inputs[2], out.shape)
            is_own = addend.buffer.home is Home.ARENA and self._ref(node.operands[2]).buffer is addend.buffer
            is_alone = addend.buffer is not inputs[0].buffer and addend.buffer is not inputs[1].buffer
            if is_own and is_alone and self._is_free(addend.buffer) and addend.strides == result.strides:
                result = addend
        attributes = node.attributes if node.primitive is GEMM else (False, *node.attributes)
        self.lowered.statements.append(Statement("matmul", "matmul", inputs, [result], attributes, node.line))
        return result

    def _kernel(self, node: Node) -> None:
        primitive = node.primitive
        is_host = isinstance(primitive, Opaque)
        inputs = [
            self._image_operand(x)
            if position in primitive.image_operands and x.ndim > 2
            else self._scattered(x, node.operands[2].ndim)
            if position == 1 and primitive is SCATTER and self.device.repeats_scattered_slices
            else self._operand(x, is_host or position in primitive.strided_operands)
            for position, x in enumerate(node.operands)
            if position or not primitive.overwrites_first
        ]
        new = fresh_image if primitive.format == "NHWC" else fresh
        outputs = [new(out.shape, out.dtype) for out in node.outputs]
        for position, model in enumerate(primitive.laid_out_like):
            out, last = node.outputs[position], node.outputs[position].ndim - 1
            order = [axis for axis in inputs[model].layout.axis_order() if axis != last]
            outputs[position] = fresh(out.shape, out.dtype, [*order, last])
        if primitive.overwrites_first:
            first = self._ref(node.operands[0])
            inputs = [self._copy(x, fresh(x.shape, x.dtype)) if x.buffer is first.buffer else x for x in inputs]
            outputs[0] = self._view_written_back(node) or self._owned(first, node)
        if isinstance(primitive, Branch):
            self._keep_in_place(node, inputs[1:], outputs)
        op, detail = ("host", (primitive, *node.attributes)) if is_host else (primitive.name, node.attributes)
        self.lowered.statements.append(Statement(op, primitive.name, inputs, outputs, detail, node.line))
        for out, ref in zip(node.outputs, outputs, strict=True):
            self._bind(out, ref)

    def _keep_in_place(self, node: Node, inputs: list[Ref], outputs: list[Ref]) -> None:
        """Where one side of a branch passes an input on or updates it, both sides overwrite that input."""
        taken: set[Buffer] = set()
        for side in node.primitive.subgraphs:
            for position, origin in enumerate(_updated_inputs(side)):
                out = node.outputs[position]
                if origin is None or (ref := inputs[origin]).shape != out.shape or not ref.layout.is_dense():
                    continue
                is_new = ref.buffer not in taken and outputs[position].buffer not in taken
                if is_new and self._may_overwrite(ref, out, len(self.graph.nodes)) and self._vacate(ref):
                    outputs[position] = ref
                    taken.add(ref.buffer)

    def _loop(self, node: Node, loop: Loop) -> None:
        """Its body overwrites the condition and the carried values, so each needs a buffer that nothing else reads."""
        given = [self._ref(x) for x in node.operands[: 1 + loop.width]]
        fixed = [self._operand(x, strided=True) for x in node.operands[1 + loop.width :]]
        largest: dict[Buffer, int] = {}
        for ref in given:
            largest[ref.buffer] = max(largest.get(ref.buffer, 0), hint(product(ref.shape)))

        def copied(ref: Ref) -> Ref:
            return self._copy(ref, fresh_like(ref.shape, ref.dtype, [ref]))

        def is_small_part(ref: Ref) -> bool:
            return 2 * hint(product(ref.shape)) < largest.get(ref.buffer, 0)

        fixed = [copied(ref) if is_small_part(ref) else ref for ref in fixed]
        taken, carried = {ref.buffer for ref in fixed}, []
        for ref, result in zip(given, (None, *node.outputs), strict=True):
            is_alone = ref.buffer not in taken and not is_small_part(ref) and ref.layout.is_dense()
            if is_alone and self._may_overwrite(ref, result, len(self.graph.nodes)) and self._vacate(ref):
                taken.add(ref.buffer)
                carried.append(ref)
            else:
                carried.append(copied(ref))
        detail = (loop, *node.attributes)
        self.lowered.statements.append(Statement("host", loop.name, carried + fixed, carried, detail, node.line))
        for out, ref in zip(node.outputs, carried[1:], strict=True):
            self._bind(out, ref)

    def _deliver(self) -> None:
        """Copy out the results, and make the writes that could not happen at their place in the program."""
        for value in self.graph.outputs:
            ref = self._ref(value)
            fills_buffer = ref.offset == 0 and product(ref.shape) == ref.buffer.count and ref.layout.is_row_major()
            if not (ref.buffer.home is Home.ARENA and fills_buffer):
                ref = self._copy(ref, fresh(ref.shape, ref.dtype))
            ref.buffer.home = Home.RESULT
            self.lowered.results.append(ref)
        moves = [(self._ref(value), self.refs[target]) for target, value in self.graph.writes.items()]
        moves = [(source, target) for source, target in moves if not same_elements(source, target)]
        overwritten = {target.buffer for _, target in moves}
        moves = [
            (self._copy(source, fresh(source.shape, source.dtype)) if source.buffer in overwritten else source, target)
            for source, target in moves
        ]
        for source, target in moves:
            self._copy(source, target)

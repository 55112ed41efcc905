"""Gives each thread its own rows of a loop's batch, for all the iterations.

Note [Side by side]. The kernels of a recurrent cell are too brief to share among threads one by one. But no example
of the batch depends on another, so each thread can run the whole loop on a part of it, and wait for the others once.
Every kernel is cut along its first axis, and the parts then differ only in their addresses: by a fixed *step* for each
buffer. That is right if each part of each buffer that the loop writes is met by one thread alone. What is not cut,
such as a counter, each thread computes for itself in a copy.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from opruntime.ir.kernel import Buffer, Home, Instruction, KernelSpec, Loop, Ref
from opruntime.ir.symbolic import Size, expressions_in, hint, symbols_of
from opruntime.passes.packing import pack_shared_operands

_FEWEST_ROWS = 4
_MOST_WEIGHT_BYTES = 512 << 10  # which each thread reads whole, and should find in its own cache
_MOST_COPIED_BYTES = 64 << 10
# Multiplications in all. Fewer are not worth a thread, and more would keep Ctrl-C waiting.
_LEAST_WORK, _MOST_WORK = 1 << 20, 1 << 34


class _EntangledError(Exception):
    """The parts would not be independent."""


def side_by_side(specs: list[KernelSpec], iterations: Size, threads: int, panel_bytes: int) -> list[KernelSpec]:
    """`specs` run from a loop's first jump to its last. They are returned as they are unless they can be cut."""
    first, *body, last = specs
    products = [spec for spec in body if spec.op == "matmul"]
    rows = products[0].outputs[0].shape[0] if products else 0
    parts = [n for n in range(2, threads + 1) if type(rows) is int and rows % n == 0 and rows >= n * _FEWEST_ROWS]
    if not (parts and _is_worthwhile(products, iterations)):
        return specs
    refs = [ref for spec in specs for ref in spec.inputs + spec.outputs]
    written = {ref.buffer: None for spec in specs for ref in spec.outputs}
    sizes = expressions_in((iterations, *[ref.layout for ref in refs]))
    if any(symbol.is_late for symbol in symbols_of(sizes)) or any(buffer.home is Home.INPUT for buffer in written):
        return specs
    cutter = _Cutter(parts[-1], written)
    try:
        body = list(map(cutter.cut, body))
    except _EntangledError:
        return specs
    copied = [buffer for buffer in written if not cutter.steps.get(buffer)]
    if sum(hint(buffer.count) * buffer.dtype.itemsize for buffer in copied) > _MOST_COPIED_BYTES:
        return specs
    loop = pack_shared_operands([first, *body, last], panel_bytes)
    packs, loop = loop[: loop.index(first)], loop[loop.index(first) :]
    read = {ref.buffer: None for spec in loop for ref in spec.inputs if ref.buffer not in written}
    carried = {ref.buffer for ref in first.outputs}
    outputs = [*first.outputs, *[_whole(buffer) for buffer in written if buffer not in carried]]
    attributes = (loop, parts[-1], cutter.steps)
    return [
        *packs,
        KernelSpec("side_by_side", [*map(_whole, read)], outputs, attributes, first.line, names=first.names),
    ]


def _whole(buffer: Buffer) -> Ref:
    return Ref(buffer, (buffer.count,), (1,))


def _is_worthwhile(products: list[KernelSpec], iterations: Size) -> bool:
    weights = [prod(map(hint, spec.inputs[1].shape)) for spec in products]
    work = hint(iterations) * sum(n * hint(spec.inputs[0].shape[0]) for n, spec in zip(weights, products, strict=True))
    return (
        sum(weights) * products[0].inputs[1].dtype.itemsize <= _MOST_WEIGHT_BYTES and _LEAST_WORK <= work <= _MOST_WORK
    )


class _Cutter:
    def __init__(self, parts: int, written: dict[Buffer, None]) -> None:
        self.parts, self.written = parts, written
        self.steps: dict[Buffer, Size] = {}

    def cut(self, spec: KernelSpec) -> KernelSpec:
        """The kernel for the first part."""
        if spec.op == "fused":
            return replace(spec, attributes=tuple(map(self._loop, spec.attributes)))
        if spec.op == "matmul" and len(spec.outputs[0].shape) == 2:
            a, b, *addends = spec.inputs
            inputs = [self._part(a), self._part(b, None), *map(self._part, addends)]
            return replace(spec, inputs=inputs, outputs=[self._written_part(spec.outputs[0])])
        if spec.op == "scatter" and len(spec.inputs) == 2 and not spec.inputs[1].shape:
            (values, index), (stack,) = spec.inputs, spec.outputs
            inputs = [self._part(values, 0 if values.shape else None), self._part(index, None)]
            part = self._written_part(stack, 1) if values.shape else self._part(stack, None)
            return replace(spec, inputs=inputs, outputs=[part])
        raise _EntangledError

    def _loop(self, loop: Loop) -> Loop:
        axis = 0 if loop.shape else None
        return Loop(self._shape(loop.shape, axis), loop.row_rank, tuple(self._instructions(loop, axis)))

    def _instructions(self, loop: Loop, axis: int | None) -> Iterator[Instruction]:
        for step in loop.instructions:
            op, detail = step.op, step.detail
            spans_rows = op == "column_sum" or (op == "reduce" and loop.row_rank == 0)
            is_late = op == "size" and any(symbol.is_late for symbol in symbols_of(expressions_in((detail,))))
            if (
                spans_rows
                or is_late
                or op in ("check_index", "iota")
                or (op == "gather" and detail.buffer in self.written)
            ):
                raise _EntangledError
            if op == "store" and axis is not None:
                step = step._replace(detail=self._written_part(detail))
            elif type(detail) is Ref:
                step = step._replace(detail=self._part(detail, axis))
            yield step

    def _shape(self, shape: Any, axis: int | None) -> Any:
        if axis is not None and (type(shape[axis]) is not int or shape[axis] % self.parts):
            raise _EntangledError
        return shape if axis is None else (*shape[:axis], shape[axis] // self.parts, *shape[axis + 1 :])

    def _written_part(self, ref: Ref, axis: int = 0) -> Ref:
        part = self._part(ref, axis)
        if self.steps[ref.buffer] == 0:  # each thread would fill only a part of its copy
            raise _EntangledError
        return part

    def _part(self, ref: Ref, axis: int | None = 0) -> Ref:
        """With no axis, all of it."""
        part = ref._replace(shape=self._shape(ref.shape, axis))
        step = 0 if axis is None else part.shape[axis] * part.strides[axis]
        if self.steps.setdefault(ref.buffer, step) != step:
            raise _EntangledError
        if step != 0 and ref.buffer in self.written and not self._stays_in_first_part(part, step):
            raise _EntangledError
        return part

    def _stays_in_first_part(self, ref: Ref, step: Any) -> bool:
        """An element belongs to the part `offset // step % parts`."""
        axes: Any = [(size, stride) for size, stride in zip(ref.shape, ref.strides, strict=True) if size != 1]
        if not all(type(number) is int and number >= 0 for number in (step, ref.offset, *[s for _, s in axes])):
            return False
        period = step * self.parts
        reach = ref.offset % period + sum([(size - 1) * stride for size, stride in axes if stride % period])
        return type(reach) is int and reach < step

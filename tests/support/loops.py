"""Builds fused loops by hand, working out with NumPy what each should write."""

from typing import Any, NamedTuple

import numpy as np

from opruntime.backends import get_device
from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import SizeTable, point_at, slot_of
from opruntime.ir.kernel import Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import evaluate
from support.cpu_kernels import Guards, refer, run_spec


class Term(NamedTuple):
    position: int
    level: Level
    values: Any  # of the loop's rank, or a scalar


class LoopBuilder:
    def __init__(self, shape, row_rank=0, guards=None):
        self.shape, self.row_rank = tuple(shape), row_rank
        self.guards = guards or Guards()
        self.instructions = []
        self.buffers = {}
        self.outputs = []  # each array, with what it should hold

    def shape_at(self, level):
        kept = (0, self.row_rank, len(self.shape))[level]
        return self.shape[:kept] + (1,) * (len(self.shape) - kept)

    def add(self, op, arguments, values, detail=None, level=None):
        level = max(term.level for term in arguments) if level is None else level
        positions = tuple(term.position for term in arguments)
        self.instructions.append(Instruction(op, np.asarray(values).dtype, positions, detail, level))
        return Term(len(self.instructions) - 1, level, values)

    def ref(self, array):
        ref = refer(np.broadcast_to(array, self.shape) if 0 not in self.shape else array)
        strides = (0,) * (len(self.shape) - len(ref.shape)) + ref.strides
        if 0 in self.shape:
            strides = tuple(0 if size == 1 else stride or 1 for size, stride in zip(array.shape, strides, strict=True))
        return ref._replace(buffer=self.buffers.setdefault(id(array), ref.buffer), shape=self.shape, strides=strides)

    def level_of(self, strides):
        return Level.ELEMENT if any(strides[self.row_rank :]) else Level.ROW if any(strides) else Level.SCALAR

    def load(self, array):
        """Reads the array where it lies."""
        ref = self.ref(array)
        return self.add("load", (), array.copy(), ref, self.level_of(ref.strides))

    def input(self, values, order=None, steps=None):
        return self.load(self.guards.copy(values, order, steps))

    def literal(self, value):
        return self.add("literal", (), value, value, Level.SCALAR)

    def size(self, size):
        return self.add("size", (), np.int64(size), size, Level.SCALAR)

    def iota(self, strides, offset=0):
        indices = np.indices(self.shape, sparse=True)
        values = np.int64(offset) + sum(index * step for index, step in zip(indices, strides, strict=True) if step)
        return self.add("iota", (), values, Layout(self.shape, tuple(strides), offset), self.level_of(strides))

    def apply(self, op, *arguments):
        """A ufunc or `where`. A Python number is a literal of the other arguments' dtype."""
        dtype = [term for term in arguments if isinstance(term, Term)][-1].values.dtype
        terms = [term if isinstance(term, Term) else self.literal(dtype.type(term)) for term in arguments]
        with np.errstate(all="ignore"):
            return self.add(op, terms, getattr(np, op)(*[term.values for term in terms]))

    def cast(self, x, dtype):
        with np.errstate(all="ignore"):
            return self.add("cast", (x,), x.values.astype(dtype))

    def _fold(self, ufunc, x, axes, **options):
        values, dtype = np.broadcast_to(x.values, self.shape), x.values.dtype
        wide = {"f": np.float64, "c": np.complex128}.get(dtype.kind, dtype)
        with np.errstate(all="ignore"):
            return getattr(np, ufunc).reduce(values, tuple(axes), wide, keepdims=True, **options).astype(dtype)

    def reduce(self, ufunc, x, **options):
        values = self._fold(ufunc, x, range(self.row_rank, len(self.shape)), **options)
        return self.add("reduce", (x,), values, ufunc, Level.ROW)

    def store(self, x, level=Level.ELEMENT, into=None, order=None, steps=None):
        expected = np.broadcast_to(x.values, self.shape_at(level))
        into = self.guards.copy(np.ones_like(expected), order, steps) if into is None else into
        self.add("store", (x,), x.values, self.ref(into), level)
        self.outputs.append((into, expected))
        return into

    def column_sum(self, x, order=None, steps=None):
        expected = self._fold("add", x, range(self.row_rank))
        into = self.guards.copy(np.ones_like(expected), order, steps)
        self.add("column_sum", (x,), expected, self.ref(into), Level.ELEMENT)
        self.outputs.append((into, expected))
        return into

    def loop(self):
        return Loop(self.shape, self.row_rank, tuple(self.instructions))

    def run(self):
        run_spec(fused(self), self.guards)

    def compare(self, rtol=0.0, atol=0.0):
        for actual, expected in self.outputs:
            if rtol or atol:
                np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)

    def check(self, rtol=0.0, atol=0.0):
        self.run()
        self.compare(rtol, atol)


def fused(*builders):
    return KernelSpec("fused", [], [], tuple(builder.loop() for builder in builders))


def run_with_sizes(module, values):
    """Launches a kernel whose sizes are expressions, for these values of their symbols."""
    device = get_device("cpu")
    guards = Guards()
    for buffer in module.workspaces:
        memory = guards.copy(np.ones(evaluate(buffer.count, values.get), buffer.dtype))
        point_at(slot_of(buffer), memory.ctypes.data, memory)
    for function, words in module.launches:
        numbers = [word if isinstance(word, Ref) else evaluate(word, values.get) for word in words]
        device.binding([], [], [], None).stream.launch(function, PackedArguments(numbers, SizeTable()))
    guards.check()

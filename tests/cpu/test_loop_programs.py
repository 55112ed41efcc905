"""Random loops against NumPy. Their values are small whole numbers, so any order of rounding gives the same bits."""

import os

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.ir.kernel import KernelSpec, Level
from opruntime.ir.symbolic import Symbol
from support.cpu_kernels import Guards, run_spec
from support.loops import LoopBuilder, fused, run_with_sizes

PROGRAMS = int(os.environ.get("OPRUNTIME_TEST_LOOPS", "400"))
SIZES = [1, 2, 3, 4, 7, 8, 10, 16, 17, 33, 50, 64, 88, 129, 700, 9000, 40000]
NUMBERS = [np.float32, np.float32, np.float64, np.int64, np.int32]
UNARY = ["negative", "negative", "negative", "absolute", "square", "sign", "positive"]
BINARY = ["add", "add", "subtract", "subtract", "multiply", "multiply", "maximum", "minimum"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor", "bitwise_and", "not_equal"]
EXACT = 2**24


class RandomLoop:
    def __init__(self, seed, guards):
        self.rng = np.random.default_rng(seed)
        shape = []
        for _ in range(self.rng.integers(5)):
            shape.append(self.pick([size for size in SIZES if size * np.prod(shape) <= 90000]))
        shape = self.rng.permutation(shape).astype(int).tolist()
        self.builder = LoopBuilder(shape, int(self.rng.integers(len(shape) + 1)), guards)
        self.order = self.rng.permutation(len(shape)) if self.chance(0.3) else None
        self.terms, self.overwritable = [], []
        self.folds = self.chance(0.6)
        self.load(self.pick(NUMBERS))
        for _ in range(self.rng.integers(1, 25)):
            term = self.operation()
            if np.abs(term.values).max() < 1000:
                self.terms.append(term)
        for term in [self.terms[-1], *(self.pick(self.terms) for _ in range(self.rng.integers(4)))]:
            self.write(term)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, probability):
        return self.rng.random() < probability

    def layout(self):
        rank = len(self.builder.shape)
        order = self.rng.permutation(rank) if self.chance(0.15) else self.order
        return {"order": order, "steps": [self.pick([1, 1, 2, -1]) for _ in range(rank)] if self.chance(0.2) else None}

    def load(self, dtype):
        shape = self.builder.shape
        if self.chance(0.35):
            shape = tuple(self.pick([size, 1]) for size in shape)
        array = self.builder.guards.copy(self.rng.integers(-3, 4, shape).astype(dtype), **self.layout())
        if shape == self.builder.shape:
            self.overwritable.append(array)
        self.terms.append(self.builder.load(array))
        return self.terms[-1]

    def term(self, dtype):
        found = [term for term in self.terms if term.values.dtype == dtype]
        if found and self.chance(0.75):
            return self.pick(found[-2:] if self.chance(0.5) else found)
        return self.load(dtype) if self.chance(0.7) else self.builder.literal(np.dtype(dtype).type(self.pick([0, 2])))

    def sums_exactly(self, term):
        return np.abs(np.broadcast_to(term.values, self.builder.shape)).sum(dtype=np.float64) < EXACT

    def operation(self):
        builder, choice = self.builder, self.rng.random()
        x = self.term(self.pick([term.values.dtype for term in self.terms[-4:]]))
        dtype = x.values.dtype
        if choice < 0.08:
            return builder.cast(x, self.pick([*NUMBERS, np.bool_]))
        if choice < 0.1:
            strides = [self.pick([0, 1, -2, 5]) for _ in builder.shape]
            return builder.apply("remainder", builder.iota(strides, self.pick([0, 9])), builder.size(5))
        if choice < 0.25 and self.folds and self.sums_exactly(x):
            return builder.reduce(self.pick(["add", "add", "maximum", "minimum"]), x)
        if dtype == np.bool_:
            if choice < 0.65:
                number = self.pick(NUMBERS)
                return builder.apply("where", x, self.term(number), self.term(number))
            return (
                builder.apply("logical_not", x)
                if choice < 0.75
                else builder.apply(self.pick(LOGICAL), x, self.term(dtype))
            )
        if choice < 0.35:
            return builder.apply(self.pick(UNARY), x)
        if choice < 0.42:
            return builder.apply("where", self.term(np.bool_), *(x, self.term(dtype))[:: self.pick([1, -1])])
        return builder.apply(self.pick(COMPARISONS if choice < 0.55 else BINARY), x, self.term(dtype))

    def write(self, term):
        fitting = [index for index, array in enumerate(self.overwritable) if array.dtype == term.values.dtype]
        if self.folds and self.chance(0.25) and self.sums_exactly(term):
            self.builder.column_sum(term, **self.layout())
        elif term.level < Level.ELEMENT and self.chance(0.7):
            self.builder.store(term, Level.ROW, **self.layout())
        elif fitting and self.chance(0.5):
            self.builder.store(term, into=self.overwritable.pop(self.pick(fitting)))
        else:
            self.builder.store(term, **self.layout())


def run_with_misleading_hints(program):
    builder = program.builder
    sizes = {Symbol("size", program.pick(SIZES)): size for size in builder.shape}
    loop = builder.loop()._replace(shape=tuple(sizes))
    run_with_sizes(*get_device("cpu").kernels([KernelSpec("fused", [], [], (loop,))]), sizes)
    builder.guards.check()


@pytest.mark.parametrize("symbolic", [False, True])
def test_random_loops_match_numpy(symbolic):
    for seed in range(symbolic, PROGRAMS, 2):
        program = RandomLoop(seed, Guards())
        try:
            run_with_misleading_hints(program) if symbolic else program.builder.run()
            program.builder.compare()
        except Exception as error:
            error.add_note(f"the seed was {seed}")
            raise


def test_independent_loops_share_a_kernel():
    for first_seed in range(10000, 10060, 6):
        guards = Guards()
        builders = [RandomLoop(seed, guards).builder for seed in range(first_seed, first_seed + 6)]
        run_spec(fused(*builders), guards)
        for builder in builders:
            builder.compare()

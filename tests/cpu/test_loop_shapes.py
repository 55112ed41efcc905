"""Fused loops over rows of every length, in every layout, and over sizes that are known only when they run."""

import itertools

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.backends._slots import point_at, slot_of
from opruntime.ir.kernel import Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.symbolic import Symbol
from support.cpu_kernels import Guards, record, refer
from support.loops import LoopBuilder, fused, run_with_sizes


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def softmax(builder, x):
    powers = builder.apply("exp", builder.apply("subtract", x, builder.reduce("maximum", x)))
    return builder.apply("divide", powers, builder.reduce("add", powers))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softmax_in_place_for_every_row_length(dtype):
    for length in [*range(1, 140), 1000, 20011]:
        builder = LoopBuilder((3, length), 1)
        array = builder.guards.copy(normal(builder.shape, dtype))
        builder.store(softmax(builder, builder.load(array)), into=array)
        builder.check(rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(1, 300001), (2000, 3), (513, 50), (300, 1000)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_softmax_with_its_column_sums(shape, order):
    for sums_columns in (False, True):
        builder = LoopBuilder(shape, 1)
        weights = softmax(builder, builder.input(normal(shape), order))
        builder.store(weights, order=order)
        if sums_columns:
            builder.column_sum(weights)
        builder.check(rtol=3e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sums_are_as_accurate_as_pairwise_ones(dtype):
    builder = LoopBuilder([3_000_001])
    builder.store(builder.reduce("add", builder.input(np.full(builder.shape, 0.1, dtype))), Level.ROW)
    ((actual, _),) = builder.outputs
    builder.run()
    np.testing.assert_allclose(actual, float(dtype(0.1)) * 3_000_001, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_reductions_keep_nan_and_infinity_wherever_they_lie(special, order):
    for rows, length in [(75, 75), (2, 50000)]:
        values = np.ones((rows, length), np.float32)
        values[np.arange(rows), np.arange(rows)] = special
        builder = LoopBuilder(values.shape, 1)
        x = builder.input(values, order)
        for ufunc in ("add", "multiply", "maximum", "minimum"):
            builder.store(builder.reduce(ufunc, x), Level.ROW)
        builder.check()


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, np.complex128])
def test_copies_between_all_layouts(dtype):
    values = (np.arange(5 * 67 * 35) % 251).reshape(5, 67, 35).astype(dtype)
    for source, target in itertools.product(itertools.permutations(range(3)), [(0, 1, 2), (2, 0, 1)]):
        builder = LoopBuilder(values.shape)
        builder.store(builder.input(values, source), order=target)
        builder.check()


def test_two_arrays_can_be_swapped():
    builder = LoopBuilder([1000])
    a, b = builder.guards.copy(np.arange(1000.0)), builder.guards.copy(-np.arange(1000.0))
    old_a, old_b = builder.load(a), builder.load(b)
    builder.store(old_a, into=b)
    builder.store(old_b, into=a)
    builder.check()


def test_empty_rows_reduce_to_the_identity_and_no_rows_sum_to_zero():
    builder = LoopBuilder((4, 0), 1)
    for dtype, lowest in [(np.float32, -np.inf), (np.int16, -(2**15))]:
        x = builder.input(np.zeros((4, 0), dtype))
        builder.store(builder.reduce("multiply", x), Level.ROW)
        builder.store(builder.reduce("maximum", x, initial=lowest), Level.ROW)
    builder.check()
    builder = LoopBuilder((0, 4), 1)
    builder.column_sum(builder.input(np.zeros((0, 4))))
    builder.check()


def test_a_rerun_gives_the_same_bits():
    builder = LoopBuilder((3000, 70), 1)
    sums = builder.column_sum(builder.input(normal(builder.shape)))
    (module,) = get_device("cpu").kernels([fused(builder)])
    replay = record(module)
    results = set()
    for _ in range(20):
        replay()
        results.add(sums.tobytes())
    assert len(results) == 1
    builder.compare(atol=1e-3)


@pytest.mark.parametrize("hints", [(4, 3), (500, 64), (1, 500000), (100000, 2)])
@pytest.mark.parametrize("sums_columns", [False, True])
def test_one_kernel_serves_sizes_far_from_their_hints(hints, sums_columns):
    shape = tuple(Symbol(name, hint) for name, hint in zip("nm", hints, strict=True))
    dtype = np.dtype(np.float32)
    strides = [(shape[1], 1), (shape[1], 1), (1, 0), (0, 1)]
    refs = [Ref(refer(np.zeros(1, dtype)).buffer, shape, each) for each in strides]
    instructions = [
        Instruction("load", dtype, (), refs[0], Level.ELEMENT),
        Instruction("reduce", dtype, (0,), "add", Level.ROW),
        Instruction("subtract", dtype, (0, 1), None, Level.ELEMENT),
        Instruction("store", dtype, (2,), refs[1], Level.ELEMENT),
        Instruction("store", dtype, (1,), refs[2], Level.ROW),
        *[Instruction("column_sum", dtype, (0,), refs[3], Level.ELEMENT)] * sums_columns,
    ]
    (module,) = get_device("cpu").kernels([KernelSpec("fused", [], [], (Loop(shape, 1, tuple(instructions)),))])
    for rows, length in [(0, 0), (0, 5), (5, 0), (1, 1), (1, 70000), (70000, 1), (300, 333)]:
        x = np.round(normal((rows, length)))
        expected = [x, x - x.sum(1, keepdims=True), x.sum(1), x.sum(0) if sums_columns else np.ones(length, dtype)]
        guards = Guards()
        arrays = [guards.copy(x), *[guards.copy(np.ones_like(each)) for each in expected[1:]]]
        for ref, array in zip(refs, arrays, strict=True):
            point_at(slot_of(ref.buffer), array.ctypes.data, array)
        run_with_sizes(module, {shape[0]: rows, shape[1]: length})
        guards.check()
        for array, values in zip(arrays, expected, strict=True):
            np.testing.assert_array_equal(array, values)

"""Fused loops under each geometry: packs and tails, lanes, warps, blocks, and rows split over several launches."""

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.ir.kernel import Level
from opruntime.ir.layout import Layout
from support.cuda_specs import LoopBuilder, Operands, fused

pytestmark = pytest.mark.usefixtures("cuda")

LAYOUTS = {
    "by rows": lambda x: x,
    "by columns": np.asfortranarray,
    "reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
    "misaligned": lambda x: np.concatenate([x[..., :1], x], -1)[..., 1:],
}
ROW_SHAPES = [(1, 2), (300, 3), (37, 10), (5, 129), (3, 1500), (2, 70_001), (9, 4100), (17_000, 2), (0, 5)]


def sample(shape, dtype=np.float32):
    return (np.random.default_rng(0).standard_normal(shape) * 3).astype(dtype)


def per_row(ref, shape):
    return ref._replace(shape=shape, strides=(*ref.strides, *[0] * (len(shape) - len(ref.shape))))


def scaled(operands, x, bias, factor):
    loop, out = LoopBuilder(x.shape), operands.blank(x.shape, x.dtype)
    product = loop.add("multiply", x.dtype, loop.load(operands.add(x)), loop.literal(x.dtype.type(factor)))
    loop.store(loop.add("add", x.dtype, product, loop.load(operands.add(bias, x.shape))), out)
    return loop, out


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.float64])
def test_elementwise_loops_of_many_sizes_share_a_launch(layout, dtype):
    operands = Operands()
    arrays = [LAYOUTS[layout](sample(shape, dtype)) for shape in [(3, 7), (2, 8), (0, 4), (40, 33), (2, 3, 5)]]
    biases = [sample(x.shape[-1:], dtype) for x in arrays]
    loops, outs = zip(*(scaled(operands, x, bias, 2) for x, bias in zip(arrays, biases, strict=True)), strict=True)
    assert len(get_device("cuda").kernels([fused(*loops)])[0].launches) == 1
    operands.run(fused(*loops))
    for x, bias, out in zip(arrays, biases, outs, strict=True):
        np.testing.assert_array_equal(operands[out], x * 2 + bias)


def test_one_kernel_serves_every_size_and_literal():
    specs = [fused(scaled(Operands(), sample(shape), sample(shape[1]), shape[0])[0]) for shape in [(3, 7), (64, 256)]]
    first, second = (mod.launches[0].function.kernel for mod in get_device("cuda").kernels(specs))
    assert first == second


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_softmax_in_place_with_its_row_sums(layout, shape):
    x = LAYOUTS[layout](sample(shape))
    operands, loop = Operands(), LoopBuilder(shape, 1)
    ref, sums = operands.add(x), per_row(operands.add(np.ones(shape[0], x.dtype)), shape)
    value = loop.load(ref)
    exp = loop.add("exp", x.dtype, loop.add("subtract", x.dtype, value, loop.reduce("maximum", value)))
    total = loop.reduce("add", exp)
    loop.store(loop.add("add", x.dtype, loop.load(sums, Level.ROW), total), sums, Level.ROW)
    loop.store(loop.add("divide", x.dtype, exp, total), ref)
    operands.run(fused(loop))
    expected = np.exp(x - x.max(1, keepdims=True), dtype=np.float64)
    np.testing.assert_allclose(operands[sums], 1 + expected.sum(1), rtol=1e-5)
    np.testing.assert_allclose(operands[ref], expected / expected.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int64, np.float16, np.float64])
def test_several_reductions_over_several_axes(dtype):
    ufuncs = [np.add, np.multiply, np.maximum, np.minimum]
    x = np.random.default_rng(0).choice([-1, 1, 1, 0 if dtype is np.bool_ else 1], (6, 3, 50, 2)).astype(dtype)
    x = x.transpose(1, 3, 0, 2)
    if x.dtype.kind == "f":
        x[0, 0, 3, 7] = np.nan
    operands, loop = Operands(), LoopBuilder(x.shape, 2)
    value = loop.load(operands.add(x))
    outs = [per_row(operands.blank(x.shape[:2], dtype), x.shape) for _ in ufuncs]
    for ufunc, out in zip(ufuncs, outs, strict=True):
        loop.store(loop.reduce(ufunc.__name__, value), out, Level.ROW)
    operands.run(fused(loop))
    for ufunc, out in zip(ufuncs, outs, strict=True):
        np.testing.assert_array_equal(operands[out], ufunc.reduce(x, (2, 3), dtype))


def test_empty_rows_reduce_to_the_identity():
    operands, loop = Operands(), LoopBuilder((3, 0), 1)
    value = loop.load(operands.add(np.ones((3, 0))))
    outs = {name: per_row(operands.blank(3, float), (3, 0)) for name in ("add", "multiply", "maximum", "minimum")}
    for name, out in outs.items():
        loop.store(loop.reduce(name, value), out, Level.ROW)
    operands.run(fused(loop))
    assert [operands[out].tolist() for out in outs.values()] == [[edge] * 3 for edge in (0, 1, -np.inf, np.inf)]


def test_loops_with_different_numbers_of_stages_share_launches():
    operands, loops, outs = Operands(), [], []
    for count in (200_000, 7):
        loop, out = LoopBuilder((count,)), per_row(operands.blank((), np.int64), (count,))
        iota = loop.add("iota", np.int64, detail=Layout((count,), (3,), 5), level=Level.ELEMENT)
        loop.store(
            loop.add("add", np.int64, loop.reduce("add", iota), loop.add("size", int, detail=count)), out, Level.ROW
        )
        loops.append(loop)
        outs.append(out)
    flat, doubled = scaled(operands, sample(9), np.zeros(9, np.float32), 2)
    operands.run(fused(*loops, flat))
    assert [operands[out] for out in outs] == [(5 + 3 * np.arange(count)).sum() + count for count in (200_000, 7)]
    np.testing.assert_array_equal(operands[doubled], sample(9) * 2)


def test_loads_see_what_was_there_before_the_loop():
    operands, loop = Operands(), LoopBuilder((11,))
    a, b = operands.add(np.arange(11.0)), operands.add(-np.arange(22.0)[::2])
    loop.store(loop.load(b), a)
    loop.store(loop.load(a), b)
    operands.run(fused(loop))
    np.testing.assert_array_equal([operands[a], operands[b]], [-np.arange(22.0)[::2], np.arange(11.0)])

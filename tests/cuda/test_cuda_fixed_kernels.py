"""Matrix products, indexing, scans and sorts."""

import itertools

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.ir.kernel import KernelSpec
from support.cuda_specs import Operands

pytestmark = pytest.mark.usefixtures("cuda")


def whole_numbers(shape, dtype, low=-3, high=4):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


MATRIX_LAYOUTS = {
    "by rows": lambda x: x,
    "by columns": lambda x: x.mT.copy().mT,
    "padded": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]],
    "spread": lambda x: x.repeat(2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "batch inside": lambda x: x.swapaxes(0, -2).copy().swapaxes(0, -2),
}


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(4, 5, 6), (1, 5, 6), (4, 1, 6), (4, 5, 1), (4, 5, 0)])
def test_products_take_any_strides(batch, m, n, k):
    a, b = whole_numbers((*batch, m, k), np.float32), whole_numbers((*batch, k, n), np.float32)
    operands, specs = Operands(), []
    for left, right in itertools.product(MATRIX_LAYOUTS.values(), repeat=2):
        for result in ("by rows", "by columns", "batch inside"):
            c = operands.add(MATRIX_LAYOUTS[result](np.full((*batch, m, n), np.nan, np.float32)))
            specs.append(KernelSpec("matmul", [operands.add(left(a)), operands.add(right(b))], [c], (False,)))
    operands.run(*specs)
    for spec in specs:
        np.testing.assert_array_equal(operands[spec.outputs[0]], a @ b)


def test_transposed_and_broadcast_operands_are_not_copied():
    operands = Operands()
    inputs = [operands.add(np.ones((3, 6, 4)).mT), operands.add(np.ones((6, 9))[:, :5], (3, 6, 5))]
    (mod,) = get_device("cuda").kernels([KernelSpec("matmul", inputs, [operands.blank((3, 4, 5), float)], (False,))])
    assert (len(mod.launches), mod.workspaces) == (1, [])


@pytest.mark.parametrize("k", [0, 6])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("addend", ["bias", "result"])
@pytest.mark.parametrize(("given", "wanted"), ["dd", "ef", "ee", ("bfloat16", "f")])
def test_products_with_an_addend(k, relu, addend, given, wanted):
    if given == "bfloat16":
        pytest.importorskip("ml_dtypes")
        if not get_device("cuda").half_matmul:
            pytest.skip("this GPU has no bfloat16")
    a, b, old = whole_numbers((4, k), given), whole_numbers((k, 5), given), whole_numbers((4, 5), wanted)
    operands = Operands()
    c = operands.add(old)
    extra = c if addend == "result" else operands.add(old[0], old.shape)
    operands.run(KernelSpec("matmul", [operands.add(a), operands.add(b), extra], [c], (relu,)))
    expected = a.astype(float) @ b.astype(float) + (old if addend == "result" else old[0])
    np.testing.assert_array_equal(operands[c], np.maximum(expected, 0) if relu else expected)


@pytest.mark.parametrize("indexed", [1, 2, 4])
@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_gather(indexed, dtype):
    x = np.arange(4 * 5 * 6 * 7).astype(dtype).reshape(4, 5, 6, 7).transpose(2, 0, 3, 1)[::-1]
    indices = tuple(whole_numbers((30, 9), np.int64, 0, size) for size in x.shape[:indexed])
    operands = Operands()
    out = operands.blank(x[indices].shape, dtype)
    operands.run(KernelSpec("gather", [operands.add(item) for item in (x, *indices)], [out]))
    np.testing.assert_array_equal(operands[out], x[indices])


@pytest.mark.parametrize("combine", [None, "add", "multiply", "maximum", "minimum"])
def test_scatter_with_repeated_indices(combine):
    indices = whole_numbers((300,), np.int64, 0, 40), whole_numbers((300,), np.int64, 0, 3)[::-1].copy()
    operands, specs, expected = Operands(), [], []
    for dtype in "?bHiLefd":
        x, values = whole_numbers((3, 3, 41), dtype).T[::-1], whole_numbers((300, 3), dtype, -2, 3)
        expected.append(x.copy())
        if combine is None:
            expected[-1][indices] = values
        else:
            getattr(np, combine).at(expected[-1], indices, values)
        specs.append(
            KernelSpec("scatter", [operands.add(a) for a in (values, *indices)], [operands.add(x)], (combine,))
        )
    operands.run(*specs)
    for spec, wanted in zip(specs, expected, strict=True):
        np.testing.assert_array_equal(operands[spec.outputs[0]], wanted)


@pytest.mark.parametrize("shape", [(300, 5), (3, 33), (2, 700), (2, 9001)], ids=str)
def test_scan(shape):
    cases = [(np.add, "l"), (np.add, "f"), (np.add, "e"), (np.multiply, "B"), (np.maximum, "d"), (np.subtract, "i")]
    operands, specs, expected = Operands(), [], []
    for ufunc, dtype in cases:
        x = whole_numbers(shape, dtype) | 1 if dtype == "B" else whole_numbers(shape, dtype)
        if dtype in "fd":
            x[0, 0], x[1, -3] = -0.0, np.nan
        expected.append(ufunc.accumulate(x, -1, dtype))
        specs.append(KernelSpec("scan", [operands.add(x)], [operands.blank(shape, dtype)], (ufunc.__name__,)))
    operands.run(*specs)
    for spec, wanted in zip(specs, expected, strict=True):
        np.testing.assert_array_equal(operands[spec.outputs[0]], wanted)
        assert np.signbit(operands[spec.outputs[0]][0, 0]) == np.signbit(wanted[0, 0])


@pytest.mark.parametrize("length", [1, 64, 65, 129, 1000])
@pytest.mark.parametrize("dtype", [np.int16, np.float16, np.float64])
def test_stable_sort_and_search(length, dtype):
    x = whole_numbers((3, length), dtype, -9, 9)
    if x.dtype.kind == "f":
        x[:, ::7] = np.nan
    operands = Operands()
    order, left, right = (operands.blank(x.shape, np.int64) for _ in range(3))
    keys, row = operands.add(x), operands.add(np.sort(x[0]))
    searches = [KernelSpec("searchsorted", [row, keys], [out], (out is right,)) for out in (left, right)]
    operands.run(KernelSpec("argsort", [keys], [order]), *searches)
    np.testing.assert_array_equal(operands[order], np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(operands[left], np.searchsorted(operands[row], x))
    np.testing.assert_array_equal(operands[right], np.searchsorted(operands[row], x, "right"))


def test_an_empty_array_is_never_indexed():
    operands = Operands()
    x, indices, values = operands.add(np.ones((0, 2))), operands.add(np.zeros(3, int)), operands.blank((3, 2), float)
    operands.run(KernelSpec("gather", [x, indices], [values]), KernelSpec("scatter", [values, indices], [x], (None,)))
    np.testing.assert_array_equal(operands[values], np.full((3, 2), 99))

"""Every real loop of every NumPy ufunc, on the values where C and NumPy part ways."""

import itertools
import math

import numpy as np
import pytest

from support.cuda_specs import LoopBuilder, Operands, fused

pytestmark = pytest.mark.usefixtures("cuda")

CODES = "?bBhHiIlLefd"
UFUNCS = {item for item in vars(np).values() if isinstance(item, np.ufunc) and item.nout == 1 and not item.signature}
UFUNCS = sorted(UFUNCS | {np._core.umath.clip}, key=lambda ufunc: ufunc.__name__)
# NumPy's own answer varies with the processor for these, in the sign of a zero.
EITHER_ZERO = {"maximum", "minimum", "fmax", "fmin", "clip", "nextafter"}


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 100, info.max, info.smallest_subnormal, np.inf]
        return np.array([*sizes, *[-float(size) for size in sizes], np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 6, 7, info.bits - 1, info.bits, 100, info.max - 1, info.max]
    return np.array(values + [-1, -2, -3, -7, info.min + 1, info.min] * (info.min < 0), dtype)


def real_loops(ufunc):
    signatures = dict.fromkeys(text.replace("q", "l").replace("Q", "L").replace("->", "") for text in ufunc.types)
    return [[np.dtype(code) for code in codes] for codes in signatures if set(codes) <= set(CODES)]


def assert_same(actual, expected, label, *, zeros_too=True):
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    info = np.finfo(expected.dtype)
    atol = 4 * info.eps if label.startswith("logaddexp") else info.smallest_subnormal  # their last sum cancels
    np.testing.assert_allclose(actual, expected, rtol=8 * info.eps, atol=atol, err_msg=label)
    if zeros_too:
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), err_msg=label)


def elementwise(operands, op, arrays, dtype):
    loop = LoopBuilder(arrays[0].shape)
    # A stride keeps the loop to one element at a time, which compiles sooner.
    loads = [loop.load(operands.add(array.repeat(2)[::2])) for array in arrays]
    out = operands.add(np.ones(2 * len(arrays[0]), dtype)[::2])
    loop.store(loop.add(op, dtype, *loads), out)
    return loop, out


@pytest.mark.parametrize("code", CODES, ids=lambda code: np.dtype(code).name)
def test_ufuncs_match_numpy(code):
    operands, loops, cases = Operands(), [], []
    for ufunc in UFUNCS:
        for *dtypes, result in real_loops(ufunc):
            if dtypes[0] != np.dtype(code):
                continue
            arrays = [grid.ravel() for grid in np.meshgrid(*map(edge_values, dtypes))]
            if ufunc is np.power and result.kind == "i":
                arrays[1] = np.maximum(arrays[1], 0)
            if ufunc is np.reciprocal and result.kind in "iu":
                arrays[0] = arrays[0][arrays[0] != 0]
            loop, out = elementwise(operands, ufunc.__name__, arrays, result)
            loops.append(loop)
            with np.errstate(all="ignore"):
                cases.append((ufunc.__name__, out, ufunc(*arrays)))
    operands.run(fused(*loops))
    for name, out, expected in cases:
        assert_same(operands[out], expected, name, zeros_too=name not in EITHER_ZERO)
        if name in ("nextafter", "spacing"):
            np.testing.assert_array_equal(operands[out], expected, err_msg=name)


def test_casts_match_numpy():
    operands, loops, cases = Operands(), [], []
    for source, target in itertools.product(map(np.dtype, CODES), repeat=2):
        values = edge_values(source)
        if source.kind == "f" and target.kind in "iu":
            values = values[np.abs(values) < 128]
            values = values[values > -1] if target.kind == "u" else values
        loop, out = elementwise(operands, "cast", [values], target)
        loops.append(loop)
        with np.errstate(all="ignore"):
            cases.append((out, values.astype(target)))
    operands.run(fused(*loops))
    for out, expected in cases:
        np.testing.assert_array_equal(operands[out], expected, strict=True)


def test_narrow_floats_are_rounded_once_and_to_even():
    bfloat16 = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)
    doubles = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 65519.9, 65520, 2.0**-25])
    singles = np.array([1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-8 + 2.0**-20, 3.4e38, -np.inf, np.nan], np.float32)
    operands = Operands()
    to_half, half = elementwise(operands, "cast", [doubles], np.float16)
    to_brain, brain = elementwise(operands, "cast", [singles], bfloat16)
    operands.run(fused(to_half, to_brain))
    np.testing.assert_array_equal(operands[half], [1 + 2.0**-10, 1, 65504, np.inf, 0])
    np.testing.assert_array_equal(operands[brain].astype(np.float32), singles.astype(bfloat16).astype(np.float32))


def test_erf():
    x = np.linspace(-4, 4, 33)
    operands = Operands()
    loop, out = elementwise(operands, "erf", [x], x.dtype)
    operands.run(fused(loop))
    np.testing.assert_allclose(operands[out], [math.erf(value) for value in x], rtol=1e-14)


def test_random_bits_give_the_known_answers_of_philox():
    keys = np.array([0, 0xFFFFFFFF, 0x13198A2E, 0x13198A2E << 32], np.uint64)
    counters = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88, 0x85A308D3_243F6A88], np.uint64)
    operands = Operands()
    loop, out = elementwise(operands, "random_bits", [keys, counters], np.uint64)
    operands.run(fused(loop))
    assert operands[out].tolist() == [0x6CD10DF2_FF1DAE59, 0xAB4FD7AD_2C3F628B, *[0xF62A4C12_DD7CE038] * 2]


def test_complex_is_refused_with_a_remedy():
    operands = Operands()
    loop, _ = elementwise(operands, "negative", [np.ones(3, np.complex64)], np.complex64)
    with pytest.raises(TypeError, match=r'not complex64.*device="cpu"'):
        operands.run(fused(loop))

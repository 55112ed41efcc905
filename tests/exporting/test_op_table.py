"""The rows of the op table, exported once and run by ONNX Runtime at other sizes, against NumPy."""

import numpy as np
import pytest

import opruntime as rt
from opruntime import trees
from ops.comparing import arrays_in, assert_same, outcome_of
from ops.rows import COMPLEX, EMPTY_SIZES, OTHER_SIZES, SIZES, UNIT_SIZES, Array, Row
from ops.table import all_rows

SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, -1e-9, 30.0, -700.0, 1e30, np.inf, -np.inf, np.nan]
NO_ONNX_OP = ("nextafter", "spacing", "gcd", "lcm", "bitwise_count", "reinterpret")


def is_about_values(row):
    """A model cannot return `flags` or a dtype, and ONNX Runtime's Where loses the sign of modf's zeros."""
    names = getattr(getattr(row.function, "__code__", None), "co_names", ())
    return not row.raises and not {"flags", "result_type", "modf"} & set(names)


ROWS = [row for row in all_rows() if is_about_values(row) and set(row.dtypes) - set(COMPLEX)]


def without_writes(function):
    def pure(*arguments):
        copies = trees.map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, arguments)
        return function(*copies), arrays_in(copies)

    return pure


def writes_through_a_reshape(row):
    return row.function.__name__ in ("poke_flattened", "through_flat")


def check(row, dtype, exported):
    function = without_writes(row.function)
    model = exported(function, *row.sample(dtype))
    for sizes in (SIZES, OTHER_SIZES, UNIT_SIZES, EMPTY_SIZES):
        sample = row.sample(dtype, sizes)
        want = outcome_of(function, sample)
        try:
            got = model(*[leaf for leaf in trees.leaves(sample) if isinstance(leaf, np.ndarray | np.generic)])
        except Exception as error:
            is_static = "invalid dimensions" in str(error) and (row.specialises or writes_through_a_reshape(row))
            is_checked = "Gather node" in str(error) and (
                sizes != OTHER_SIZES or row.specialises or "size0" in str(error)
            )
            is_corner = "invalid dimensions" in str(error) and sizes in (UNIT_SIZES, EMPTY_SIZES)
            assert sizes != SIZES and (want.error or is_static or is_checked or is_corner), (dtype, sizes, error)
            continue
        assert want.error is None, (dtype, sizes)
        wanted = [leaf for leaf in trees.leaves(want.result) if leaf is not None]
        assert_same(got, wanted, row.tolerance, scalars=False, where=f"{dtype} at {sizes}")


def valid_dtypes(row):
    real = [dtype for dtype in row.dtypes if dtype not in COMPLEX]
    return [dtype for dtype in real if not outcome_of(without_writes(row.function), row.sample(dtype)).error]


def test_only_what_onnx_lacks_excuses_a_refusal():
    excused = [needs_what_onnx_lacks(Row(f, Array(3, 3)), "float32") for f in (np.exp, np.linalg.inv, np.spacing)]
    assert excused == [False, True, True]


def needs_what_onnx_lacks(row, dtype):
    """Judged by the jitted graph, and so apart from the exporter, which cannot excuse itself by refusing."""
    nodes = rt.jit(without_writes(row.function)).graph(*row.sample(dtype)).execution_order
    outputs = [node.runtime_info.output_type(at) for node in nodes for at in range(node.runtime_info.output_count)]
    return (
        any(node.is_host or node.op.startswith("linalg.") for node in nodes)
        or any(name in node.op for node in nodes for name in NO_ONNX_OP)
        or any(dtype.kind == "c" for dtype in outputs)
    )


@pytest.mark.parametrize("turn", range(len(ROWS)), ids=lambda turn: repr(ROWS[turn]))
def test_row_matches_numpy_or_is_refused(turn, exported):
    row, dtypes = ROWS[turn], valid_dtypes(ROWS[turn])
    dtype = dtypes[turn % len(dtypes)]
    try:
        check(row, dtype, exported)
    except rt.TraceError as error:
        causes = str(error).splitlines()[1:]
        assert causes and all(any(word in cause for word in ("library", "complex", *NO_ONNX_OP)) for cause in causes)
        assert needs_what_onnx_lacks(row, dtype), error


def ufuncs_for(dtype):
    found = {ufunc for ufunc in vars(np).values() if isinstance(ufunc, np.ufunc) and not ufunc.signature}
    loops = [ufunc for ufunc in found if any(loop.startswith(np.dtype(dtype).char * ufunc.nin) for loop in ufunc.types)]
    return sorted((u for u in loops if u.__name__ not in (*NO_ONNX_OP, "frexp")), key=lambda ufunc: ufunc.__name__)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int16", "int64", "uint16", "uint64", "bool"])
def test_ufuncs_at_special_values(dtype, exported):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        values = np.array([n for n in (limits.min, -7, -1, 0, 1, 2, 7, 63, limits.max) if n >= limits.min], dtype)
    else:
        values = np.array(SPECIAL).astype(dtype)
    ufuncs = ufuncs_for(dtype)

    def each(x, y):
        defined = {np.power: (x, np.maximum(y, 0)), np.reciprocal: (x + (x == 0),)} if x.dtype.kind in "iu" else {}
        return {ufunc.__name__: ufunc(*defined.get(ufunc, (x, y)[: ufunc.nin])) for ufunc in ufuncs}

    arguments = values[:, None], values
    model = exported(each, *arguments)
    wanted = trees.leaves(outcome_of(each, arguments).result)
    for name, got, want in zip(model.outputs, model(*arguments), wanted, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 100 * np.finfo(want.dtype).eps, 1e-37, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name, strict=True)


def test_erf_in_float64(exported):
    special = pytest.importorskip("scipy.special")
    x = np.concatenate([np.linspace(-7, 7, 1001), SPECIAL])
    np.testing.assert_allclose(exported(lambda x: special.erf(x), x)(x)[0], special.erf(x), rtol=1e-13)


def test_reductions_keep_nan_and_every_bit_of_an_integer(exported):
    def reductions(x, big):
        return x.max(1), x.min(), np.argmax(x, 1), np.sort(x), np.maximum.accumulate(x, 1), big.sum(), big.prod(0)

    x, big = np.linspace(1, -1, 80).reshape(2, 40), np.array([[2**60 + 1, 3], [2**31 + 1, -(2**55)]])
    x[0, 17], x[0, 30] = np.nan, np.inf
    assert_same(exported(reductions, x, big)(x, big), list(reductions(x, big)), scalars=False)

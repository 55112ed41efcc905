"""Every elementwise ufunc, its keywords, and the methods `outer`, `at` and `reduceat`."""

import numpy as np

from ops.rows import EVERY_DTYPE, FLOATS, INTEGERS, REALS, Array, M, N, Row, indices, mask

X, LINE, POSITIVE = Array(N, M), Array(M), Array(N, M, low=0.2, high=3)
UNIT, DIVISOR = Array(N, M, low=-0.9, high=0.9), Array(M, low=1, high=3)
SOME = ("float32", "float64", "float16", "int32", "uint8", "bool", "complex128")
WHOLE = (*INTEGERS, "bool")
SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -2.5, 8.0, 1e-310, 1e300])


def signs_too(*results):
    """Equality does not tell the two zeros apart."""
    return [(result, np.signbit(result) & (result == 0)) for result in results]


def masked_into(x, y, keep):
    total = np.ones_like(x)
    return np.divide(x, y, out=total, where=keep) is total, total


def at(ufunc):
    def update(x, index, *values):
        x = x.copy()
        ufunc.at(x, index, *values)
        return x

    return update


ROWS = [
    *[
        Row(ufunc, X, dtypes=SOME, grad=True, zero_d=True)
        for ufunc in (np.negative, np.positive, np.absolute, np.fabs, np.square, np.conjugate, np.cbrt, np.sign)
    ],
    *[
        Row(ufunc, X, dtypes=SOME, grad=True)
        for ufunc in (np.exp, np.exp2, np.expm1, np.sin, np.cos, np.sinh, np.cosh, np.tanh, np.arctan, np.arcsinh)
    ],
    *[Row(ufunc, X, dtypes=SOME, grad=True) for ufunc in (np.deg2rad, np.radians, np.rad2deg, np.degrees)],
    *[Row(ufunc, X, dtypes=SOME, grad=True) for ufunc in (np.floor, np.ceil, np.trunc, np.rint, np.modf, np.frexp)],
    *[Row(ufunc, POSITIVE, dtypes=SOME, grad=True) for ufunc in (np.sqrt, np.log, np.log2, np.log10, np.log1p)],
    *[Row(ufunc, UNIT, dtypes=SOME, grad=True) for ufunc in (np.tan, np.arcsin, np.arccos, np.arctanh)],
    *[Row(ufunc, Array(N, M, low=1.5, high=4), dtypes=SOME, grad=True) for ufunc in (np.arccosh, np.reciprocal)],
    *[Row(ufunc, X, dtypes=SOME) for ufunc in (np.isnan, np.isinf, np.isfinite, np.signbit, np.logical_not)],
    Row(np.spacing, X, dtypes=FLOATS),
    *[Row(ufunc, X, dtypes=WHOLE) for ufunc in (np.invert, np.bitwise_count)],
    *[
        Row(ufunc, X, LINE, dtypes=EVERY_DTYPE, grad=True, zero_d=True)
        for ufunc in (np.add, np.subtract, np.multiply, np.maximum, np.minimum)
    ],
    *[
        Row(ufunc, X, DIVISOR, dtypes=EVERY_DTYPE, grad=True)
        for ufunc in (np.divide, np.floor_divide, np.remainder, np.fmod, np.divmod)
    ],
    *[
        Row(ufunc, X, LINE, dtypes=SOME, grad=True)
        for ufunc in (np.fmax, np.fmin, np.hypot, np.arctan2, np.logaddexp, np.logaddexp2, np.copysign, np.heaviside)
    ],
    *[Row(ufunc, POSITIVE, DIVISOR, dtypes=SOME, grad=True) for ufunc in (np.power, np.float_power)],
    *[
        Row(ufunc, X, LINE, dtypes=SOME)
        for ufunc in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal, np.nextafter)
    ],
    *[Row(ufunc, X, LINE, dtypes=SOME) for ufunc in (np.logical_and, np.logical_or, np.logical_xor)],
    *[
        Row(ufunc, X, LINE, dtypes=WHOLE)
        for ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift, np.gcd, np.lcm)
    ],
    Row(np.ldexp, X, Array(M, dtype="int32", low=-3, high=3), dtypes=FLOATS, grad=True),
    Row(lambda x, y: (x // y, x % y), X, LINE, dtypes=INTEGERS),
    Row(lambda x: signs_too(*np.modf(x), *np.frexp(x)), SPECIAL, dtypes=["float64"]),
    Row(lambda x: signs_too(x**2, x**0.5, x**-1, x**3, x**0, x**1, x**-0.5, x**7.0), SPECIAL, dtypes=["float64"]),
    Row(lambda x: [f(x[:, None], x) for f in (np.maximum, np.fmin, np.power)], SPECIAL, dtypes=["float64"]),
    Row(np.power, Array(N, dtype="int64"), Array(N, dtype="int64", high=-1), raises=ValueError),
    Row(lambda x: x**-1, Array(N, dtype="int32"), raises=ValueError),
    Row(np.add, Array(N, M), Array(3), raises=ValueError),
    Row(np.invert, X, raises=TypeError),
    Row(lambda x, y: np.multiply(x, y, out=x), X, LINE, grad=True),
    Row(lambda x, y: np.add(y, 1, out=x), X, LINE, grad=True),
    Row(lambda x: np.subtract(x[1:], x[:-1], x[1:]), X, grad=True),
    Row(lambda x, y: np.divmod(x, 2, out=(None, y)), X, X),
    Row(masked_into, X, DIVISOR, mask(N, M), dtypes=FLOATS, grad=True),
    Row(lambda x: np.log(x, out=np.zeros_like(x), where=x > 0), X, dtypes=FLOATS, grad=True),
    Row(lambda x, y: np.power(x, y, out=np.zeros_like(x), where=y >= 0), X, LINE, dtypes=["int64"]),
    Row(lambda x: (np.add(x, 1, dtype=np.float64), np.exp(x, dtype="float32")), X, dtypes=REALS),
    Row(lambda x: np.multiply(x, 2.5, dtype=np.int32, casting="unsafe"), X),
    Row(lambda x, y: np.multiply(x, 2.5, out=y, casting="unsafe"), X, Array(N, M, dtype="int64")),
    Row(lambda x: [np.add(x, x, order=order) for order in "CFAK"], X),
    Row(lambda x, y: np.add(x, 0.5, out=y), X, Array(N, M, dtype="int64"), raises=TypeError),
    Row(lambda x, y: np.add(x, 1, out=y), X, LINE, raises=ValueError),
    Row(lambda x: np.add(x, 1, out=x, where=x), X, raises=TypeError),
    Row(lambda x: np.add(x, 1, out=x.sum()), Array(), raises=TypeError),
    Row(lambda x, y: (np.subtract.outer(x, y), np.maximum.outer(y, 0.5)), X, LINE, grad=True),
    *[
        Row(at(ufunc), X, indices(N, 9), Array(9, M), dtypes=REALS, grad=ufunc is not np.multiply, name=ufunc.__name__)
        for ufunc in (np.add, np.subtract, np.multiply, np.maximum, np.minimum)
    ],
    Row(lambda x, i, j: at(np.add)(x, (i, j), 1), X, indices(N, 9), indices(M, 9), dtypes=REALS),
    Row(at(np.add), LINE, indices(M, 9), -0.5, dtypes=["int64"]),
    Row(at(np.negative), LINE, indices(M, 9)),
    Row(lambda x: np.add.at(x, [99], 1), X, raises=IndexError),
    Row(lambda x, i: np.add.reduceat(x, i), X, indices(N, 3, negative=False), grad=True),
    Row(lambda x: np.maximum.reduceat(x, [0, 1, 3], axis=1), X, grad=True),
    Row(lambda x: np.add.reduceat(x, [0, 99]), X, raises=IndexError),
]

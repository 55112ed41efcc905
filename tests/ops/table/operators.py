"""Python's operators, promotion with weak scalars, and casts."""

import numpy as np

from ops.rows import COMPLEX, EVERY_DTYPE, FLOATS, INTEGERS, REALS, Array, M, N, Row

X, LINE, POSITIVE = Array(N, M), Array(M), Array(N, M, low=1, high=3)
NUMBERS = (*FLOATS, *INTEGERS)


def update_in_place(x, y):
    alias = x[:]
    x += y
    x *= 3
    x -= y
    x **= 2
    return alias


def divide_in_place(x):
    x /= 2


def update_bits(x, y):
    x |= y
    x <<= 2
    x ^= y
    x >>= 1
    x &= 29
    x //= 2
    x %= 5


def rebind_scalar(x):
    total = before = x.sum()
    total += 0.5
    return total, before


def multiply_in_place(x, y):
    x @= y


def compare_beyond_range(x, n):
    x = x.flatten()  # NumPy 2.1 crashes on a strided operand here
    return x < -1, x >= 300, x != 2**63, x > -(2**70), x == 3, x <= 0.5, x < n, n == x, x > -n


def set_parts(z):
    z.real = 2
    z.imag = z.real[0]


ROWS = [
    Row(lambda x, y: (x + y, x - y, x * y, y / x, y // x, y % x, x**y), POSITIVE, Array(M, low=0), grad=True),
    Row(lambda x: (2 + x, 9 - x, 2 * x, 2 / x, 7 // x, 7 % x, 2**x, divmod(7, x)), POSITIVE, dtypes=REALS),
    Row(lambda x: (x + 0.5, x * True, 1j * x, x + np.float32(2), np.int16(2) * x), X, dtypes=EVERY_DTYPE, cuda=False),
    Row(lambda x, a, b: (x * a, b + x, x / b, np.sqrt(a) * x), X, 0.5, 3, dtypes=REALS, grad=True, zero_d=True),
    Row(lambda x: (x / x.shape[0], x * x.shape[1] ** -0.5, x - x.shape[1]), X, dtypes=NUMBERS, grad=True),
    Row(lambda x, y: (x + y, x < y, y == x, x >= y), X, Array(M, dtype="uint64"), dtypes=REALS),
    Row(lambda x, y: x * y, X, Array(N, 1, dtype="float32"), dtypes=REALS),
    Row(lambda x, y: (x + y, x.T * y.T, x[:, None] - y), X, Array(N, M, then=np.asfortranarray)),
    Row(lambda x: (x + [1, 2, 3], (0.5, 1, 2) * x, np.arange(3) - x), Array(N, 3)),  # noqa: RUF005
    Row(lambda x: (-x, +x, abs(x)), X, dtypes=NUMBERS, zero_d=True),
    Row(lambda x: (x**2, x**3, x**4, x**0, x**1, x**5.0), X, dtypes=EVERY_DTYPE, grad=True, zero_d=True),
    Row(lambda x: (x**0.5, x**-1.0, x**-0.5, x**1.5, 0.5**x), POSITIVE, dtypes=REALS, grad=True),
    Row(lambda x, y: (x & y, x | y, x ^ y, ~x, 1 & x, x << 2, 64 >> x), X, LINE, dtypes=(*INTEGERS, "bool")),
    Row(compare_beyond_range, X, 1000, dtypes=NUMBERS),
    Row(lambda x: (x == None, x != None), X),  # noqa: E711
    Row(lambda x: x + 300, Array(N, dtype="uint8"), raises=OverflowError),
    Row(lambda x, n: x * n, Array(N, dtype="uint8"), -1, raises=OverflowError),
    Row(lambda x: x + None, X, raises=TypeError),
    Row(lambda x: -x, Array(N, dtype="bool"), raises=TypeError),
    Row(update_in_place, X, LINE, dtypes=(*NUMBERS, *COMPLEX), grad=True, zero_d=True, tolerance=4),
    Row(update_in_place, X, Array(M, dtype="float64"), dtypes=["float32"]),
    Row(update_bits, X, LINE, dtypes=INTEGERS),
    Row(divide_in_place, Array(N, dtype="int64"), raises=TypeError),
    Row(update_in_place, LINE, X, raises=ValueError),
    Row(rebind_scalar, X),
    Row(multiply_in_place, X, Array(M, M)),
    Row(lambda x: [x.astype(dtype) for dtype in REALS], Array(N, M, low=0), dtypes=REALS, zero_d=True),
    Row(lambda x: (x.astype(complex), x.astype(np.float32), x.astype(bool)), X, dtypes=EVERY_DTYPE, cuda=False),
    Row(lambda x: [x.astype(np.float32, order, copy=False) for order in "CFAK"], X),
    Row(lambda x: (np.astype(x, np.float64), np.real(x), x.sum().astype(int), x.astype(x.dtype)), X, grad=True),
    Row(lambda x: x.astype(np.int8, casting="safe"), X, raises=TypeError),
    Row(lambda x: (x.view(), x.view(x.dtype)), X),
    Row(lambda x: (x.copy().view(np.uint32), x.copy().view(np.uint8)), X, layout=False),
    Row(lambda z: (np.real(z), np.imag(z), z.real, z.imag, z.conj()), X, dtypes=(*FLOATS, *COMPLEX), layout=False),
    Row(lambda z: (np.angle(z), np.angle(z, deg=True), np.isreal(z), np.iscomplex(z)), X, dtypes=(*COMPLEX, "float32")),
    Row(lambda z: (z.real, z.imag), np.array([complex(np.inf, 1), complex(2, np.nan)]), layout=False, cuda=False),
    Row(set_parts, X, dtypes=COMPLEX),
    Row(lambda x: (np.iscomplexobj(x), np.isrealobj(x), np.result_type(x, 0.5).itemsize), X, dtypes=EVERY_DTYPE),
]

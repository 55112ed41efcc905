"""What a row of the op table is, and how its arguments are made."""

import sys
from itertools import cycle
from pathlib import Path

import numpy as np

from ops.comparing import arrays_in

FLOATS = ("float32", "float64", "float16")
SIGNED = ("int64", "int32", "int8", "int16")
UNSIGNED = ("uint8", "uint64", "uint16", "uint32")
INTEGERS = SIGNED + UNSIGNED
COMPLEX = ("complex128", "complex64")
REALS = (*FLOATS, *INTEGERS, "bool")
EVERY_DTYPE = REALS + COMPLEX
TYPICAL = ("float32", "float64", "int32")

# Sizes that the runner varies. A function of both, such as `lambda n, m: n + 1`, is a size too.
N, M = (lambda n, m: n), (lambda n, m: m)
SIZES, OTHER_SIZES, UNIT_SIZES, EMPTY_SIZES = (6, 4), (10, 8), (1, 1), (0, 4)


def _gapped(array):
    spread = np.zeros([2 * size for size in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim]
    spread[...] = array
    return spread


STRIDES = {
    "contiguous": lambda array: array,
    "transposed": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "gapped": _gapped,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
}


def _rotated(array):
    """With its last axis outermost, which from three axes on is neither row-major nor column-major."""
    return np.moveaxis(np.moveaxis(array, -1, 0).copy(), 0, -1)


def _size(size, sizes):
    return size(*sizes) if callable(size) else size


class Array:
    """An argument of this shape, of the dtype under test unless it has its own, with values in [low, high).

    Floats are distinct and away from 0. `then` makes the final array of those, such as a sorted one.
    """

    def __init__(self, *shape, dtype=None, low=None, high=None, then=None):
        self.shape, self.dtype, self.low, self.high, self.then = shape, dtype, low, high, then

    def build(self, rng, dtype, sizes):
        dtype = np.dtype(self.dtype or dtype)
        array = np.array(self._values(rng, dtype, [_size(size, sizes) for size in self.shape], sizes)).astype(dtype)
        return array if self.then is None else self.then(array)

    def _values(self, rng, dtype, shape, sizes):
        if dtype.kind == "b":
            return rng.random(shape) < 0.5
        reach = 9 if dtype.kind in "iu" else 2
        low = -reach if self.low is None else _size(self.low, sizes)
        high = reach if self.high is None else _size(self.high, sizes)
        if dtype.kind in "iu":
            low = max(int(np.ceil(low)), np.iinfo(dtype).min)
            return rng.integers(low, max(int(np.ceil(high)), low + 1), shape)

        def spaced():
            count = int(np.prod(shape))
            places = (rng.permutation(count) + rng.uniform(0.15, 0.4, count)) / max(count, 1)
            return (low + (high - low) * places).reshape(shape)

        return spaced() + 1j * spaced() if dtype.kind == "c" else spaced()


def indices(bound, *shape, negative=True, dtype="int64"):
    """Integers that index an axis of size `bound`."""
    return Array(*shape, dtype=dtype, low=(lambda *sizes: -_size(bound, sizes)) if negative else 0, high=bound)


def mask(*shape):
    return Array(*shape, dtype="bool")


class Row:
    """`function(*arguments)` must do under opruntime what it does in NumPy: return, write or raise the same.

    An argument that is no `Array` is passed as it is. The options:

    dtypes       the dtypes under test; the first also meets every stride and size
    grad         the result is differentiable in the floating-point arrays
    raises       the arguments are invalid, and this is NumPy's exception
    zero_d       also try it with every array 0-d
    specialises  a new size may need a new trace, even with `dynamic=True`
    layout       results have NumPy's memory order, writeability and sharing with the arguments. It is off only for
                 the exceptions that are listed in docs/functions.md
    cuda         it runs on the GPU too
    tolerance    a multiple of the usual rounding tolerance
    covers       NumPy's functions that it tests, beside those that `function` names as `np.*`
    """

    def __init__(
        self,
        function,
        *arguments,
        dtypes=TYPICAL,
        grad=False,
        raises=None,
        zero_d=False,
        specialises=False,
        layout=True,
        cuda=True,
        tolerance=1,
        covers=(),
        name=None,
    ):
        self.function, self.arguments, self.dtypes = function, arguments, tuple(dtypes)
        self.grad, self.raises, self.zero_d, self.specialises = grad, raises, zero_d, specialises
        self.layout, self.cuda, self.tolerance = layout, cuda, tolerance
        self.covers = (*covers, *_numpy_functions(function))
        caller = sys._getframe(1)
        while caller.f_code.co_name != "<module>" and caller.f_back:
            caller = caller.f_back
        name = name or getattr(self.covers[0] if self.covers else function, "__name__", "").strip("<>")
        self.name = f"{Path(caller.f_code.co_filename).stem}-{caller.f_lineno}-{name}"

    def __repr__(self):
        return self.name

    def variants(self):
        """Options for `sample`: each dtype and each kind of strides at least once, then the corner cases."""
        dtypes, strides, count = cycle(self.dtypes), cycle(STRIDES), max(len(self.dtypes), len(STRIDES))
        variants = [{"dtype": next(dtypes), "strides": next(strides)} for _ in range(count)]
        if any(array.ndim > 2 for array in arrays_in(self.sample())):
            variants.append({"strides": "rotated"})
        return [*variants, {"sizes": EMPTY_SIZES}, *[{"zero_d": True}] * self.zero_d]

    def sample(self, dtype=None, sizes=SIZES, strides="contiguous", *, zero_d=False, seed=0):
        """Fresh arguments, the same on every call."""
        rng = np.random.default_rng([seed, *sizes])

        def built(argument):
            if type(argument) in (list, tuple):
                return type(argument)(map(built, argument))
            if not isinstance(argument, Array):
                return argument.copy() if isinstance(argument, np.ndarray) else argument
            array = argument.build(rng, dtype or self.dtypes[0], sizes)
            if zero_d:
                return np.array(array.flat[0])
            return (_rotated if strides == "rotated" else STRIDES[strides])(array) if array.ndim else array

        return built(self.arguments)


def _numpy_functions(function):
    if isinstance(function, np.ufunc) or str(getattr(function, "__module__", "")).startswith("numpy"):
        return [function]
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    found = [vars(place).get(name) for name in names for place in (np, np.linalg, np.lib.stride_tricks)]
    return [item for item in found if callable(item) and not isinstance(item, type)]

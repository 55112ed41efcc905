"""NumPy's ufuncs, casts and index checks on the variables of a scalar program."""

from typing import Any

import numpy as np

from opruntime.backends.cpu._ufunc_loops import inner_loop
from opruntime.backends.cpu.library import kernel
from opruntime.backends.cpu.scalar.builder import BOOL, INT, Builder, Op, Relation, Test

_RELATIONS = {
    "equal": Relation.EQUAL, "not_equal": Relation.NOT_EQUAL, "less": Relation.LESS,
    "less_equal": Relation.LESS_OR_EQUAL,
}  # fmt: skip
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_ARITHMETIC = {"add": Op.ADD, "subtract": Op.SUBTRACT, "multiply": Op.MULTIPLY}
_ON_FLOATS = _ARITHMETIC | {"divide": Op.DIVIDE}
_ON_INTEGERS = _ARITHMETIC | {"bitwise_and": Op.AND, "bitwise_or": Op.OR, "bitwise_xor": Op.XOR}
_LOGICAL = {"logical_and": Op.AND, "logical_or": Op.OR, "logical_xor": Op.XOR}
_ON_BOOLS = {
    "add": "logical_or", "maximum": "logical_or", "bitwise_or": "logical_or", "bitwise_xor": "logical_xor",
    "multiply": "logical_and", "minimum": "logical_and", "bitwise_and": "logical_and", "invert": "logical_not",
}  # fmt: skip
_ROUNDINGS = ("rint", "floor", "ceil", "trunc")

# For one number, these take a fraction of the time of NumPy's loops.
_OF_THE_C_LIBRARY = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "hypot", "cbrt")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
}

# What takes a few instructions. Any other ufunc is a call.
CHEAP = {
    *(*_RELATIONS, *_MIRRORED, *_ON_FLOATS, *_ON_INTEGERS, *_LOGICAL, *_ROUNDINGS, "logical_not", "invert"),
    *("negative", "absolute", "square", "sqrt", "reciprocal", "maximum", "minimum", "sign"),
    *("isnan", "isinf", "isfinite"),
}


def holds_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize in (4, 8))


def can_cast(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if source.kind == "f" and target.kind in "iu":
        return target in (np.int32, np.int64)
    return not (source == np.uint64 and target.kind == "f")


def can_apply(name: str, dtype: np.dtype[Any]) -> bool:
    """NumPy's loop for the power of integers may raise, which needs the GIL."""
    ufunc = getattr(np, name, None)
    if name in _OF_THE_C_LIBRARY:
        return dtype.kind == "f"
    return isinstance(ufunc, np.ufunc) and ufunc.nin <= 2


class Arithmetic(Builder):
    def cast(self, x: int, dtype: np.dtype[Any]) -> int:
        if self.dtypes[x] == dtype:
            return x
        if dtype == BOOL:
            return self.boolean(self.test_of(x))
        if x in self.integers:
            return self.constant(np.int64(self.integers[x]).astype(dtype), dtype)
        return self.pure(Op.CONVERT, dtype, x)

    def apply(self, name: str, dtype: np.dtype[Any], *operands: int) -> int:
        source = self.dtypes[operands[0]]
        name = _ON_BOOLS.get(name, name) if source == BOOL else name
        if name in _LOGICAL:
            return self.pure(_LOGICAL[name], BOOL, *[self.cast(operand, BOOL) for operand in operands])
        if name == "logical_not":
            return self.boolean(Test(Relation.EQUAL, operands[0], self.constant(0, source)))
        result = None
        if name in _ON_INTEGERS and source.kind != "f":
            result = self.integer(_ON_INTEGERS[name], *operands)
        elif any(self.dtypes[operand] == np.uint64 for operand in operands):
            pass  # the rest takes its integers to be signed
        elif name in _RELATIONS:
            result = self.boolean(Test(_RELATIONS[name], *operands))
        elif name in _MIRRORED:
            result = self.boolean(Test(_RELATIONS[_MIRRORED[name]], *operands[::-1]))
        else:
            result = (self._on_floats if source.kind == "f" else self._on_integers)(name, *operands)
        if result is None:
            loop, extra = inner_loop(getattr(np, name), (*[self.dtypes[operand] for operand in operands], dtype))
            result = self.pure(Op.UFUNC, dtype, *operands, number=loop, detail=extra)
        return self.cast(result, dtype)

    def _extreme(self, name: str, x: int, y: int) -> int:
        return self.select(Test(Relation.LESS, *((y, x) if name == "maximum" else (x, y))), x, y)

    def _on_floats(self, name: str, x: int, *others: int) -> int | None:
        dtype = self.dtypes[x]
        is_nan = Test(Relation.NOT_EQUAL, x, x)
        match name, others:
            case _, (y,) if name in _ON_FLOATS:
                return self.pure(_ON_FLOATS[name], dtype, x, y)
            case _, () if name in _ROUNDINGS:
                return self.pure(Op.ROUND, dtype, x, number=_ROUNDINGS.index(name))
            case "negative", ():
                return self.pure(Op.XOR, dtype, x, self.constant(-0.0, dtype))
            case "absolute" | "fabs", ():
                return self.pure(
                    Op.AND, dtype, x, self.pure(Op.CONSTANT, dtype, number=2 ** (8 * dtype.itemsize - 1) - 1)
                )
            case "square", ():
                return self.pure(Op.MULTIPLY, dtype, x, x)
            case "sqrt", ():
                return self.pure(Op.SQRT, dtype, x)
            case "reciprocal", ():
                return self.pure(Op.DIVIDE, dtype, self.constant(1, dtype), x)
            case "isnan", ():
                return self.boolean(is_nan)
            case "sign", ():
                return self.select(is_nan, x, self._sign(x))
            case "maximum" | "minimum", (y,):
                return self.select(is_nan, x, self._extreme(name, x, y))
            case "isinf" | "isfinite", ():
                relation = Relation.EQUAL if name == "isinf" else Relation.LESS
                return self.boolean(Test(relation, self.apply("absolute", dtype, x), self.constant(np.inf, dtype)))
            case "power", (y,) if (result := self._power(x, y)) is not None:
                return result
            case _ if name in _OF_THE_C_LIBRARY:
                function = kernel(_OF_THE_C_LIBRARY[name] + "f" * (dtype.itemsize == 4))
                return self.pure(Op.FUNCTION, dtype, x, *others, number=function)
        return None

    def _power(self, x: int, exponent: int) -> int | None:
        """As NumPy's arrays do."""
        for number, name in ((2, "square"), (0.5, "sqrt"), (-1, "reciprocal")):
            if exponent == self.constant(number, self.dtypes[x]):
                return self._on_floats(name, x)
        return x if exponent == self.constant(1, self.dtypes[x]) else None

    def _sign(self, x: int) -> int:
        zero, one, minus_one = (self.constant(number, self.dtypes[x]) for number in (0, 1, -1))
        return self.select(
            Test(Relation.LESS, zero, x), one, self.select(Test(Relation.LESS, x, zero), minus_one, zero)
        )

    def _on_integers(self, name: str, x: int, *others: int) -> int | None:
        zero = self.constant(0)
        match name, others:
            case "negative", ():
                return self.integer(Op.SUBTRACT, zero, x)
            case "absolute", ():
                return self.select(Test(Relation.LESS, x, zero), self.integer(Op.SUBTRACT, zero, x), x)
            case "square", ():
                return self.integer(Op.MULTIPLY, x, x)
            case "invert", ():
                return self.integer(Op.XOR, x, self.constant(-1))
            case "sign", ():
                return self._sign(x)
            case "maximum" | "minimum", (y,):
                return self._extreme(name, x, y)
            case "floor_divide" | "remainder", (y,):
                return self.divmod(x, y)[name == "remainder"]
            case "left_shift" | "right_shift", (y,) if 0 <= self.integers.get(y, -1) < 64:
                return self.pure(
                    Op.SHIFT_LEFT if name == "left_shift" else Op.SHIFT_RIGHT, INT, x, number=self.integers[y]
                )
        return None

    def divmod(self, x: int, y: int) -> tuple[int, int]:
        """Rounding down. As in NumPy, a divisor of 0 gives zeros."""
        zero, one, known = self.constant(0), self.constant(1), self.integers.get(y, 0)
        if known > 0 and known.bit_count() == 1:
            quotient = self.pure(Op.SHIFT_RIGHT, INT, x, number=known.bit_length() - 1)
            return quotient, self.integer(Op.AND, x, self.constant(known - 1))
        would_trap = Test(Relation.UNSIGNED_LESS, self.integer(Op.ADD, y, one), self.constant(2))  # for -1 or 0
        divisor = self.select(would_trap, one, y)
        quotient = self.integer(Op.DIVIDE, x, divisor)
        rest = self.integer(Op.SUBTRACT, x, self.integer(Op.MULTIPLY, quotient, divisor))
        signed_rest = self.select(Test(Relation.LESS, divisor, zero), self.integer(Op.SUBTRACT, zero, rest), rest)
        is_above = Test(Relation.LESS, signed_rest, zero)
        quotient = self.select(is_above, self.integer(Op.SUBTRACT, quotient, one), quotient)
        rest = self.select(is_above, self.integer(Op.ADD, rest, divisor), rest)
        return self.select(would_trap, self.integer(Op.MULTIPLY, x, y), quotient), rest

    def from_end(self, index: int, size: int, overflow: int = 0) -> int:
        zero = self.constant(0)
        if overflow:
            return self.integer(Op.ADD, index, self.select(Test(Relation.LESS, index, zero), size, zero), overflow)
        return self.select(Test(Relation.LESS, index, zero), self.integer(Op.ADD, index, size), index)

    def checked(self, index: int, size: int, code: int) -> int:
        """As a loop's `check_index`. The usual index costs one comparison."""

        def check() -> int:
            is_invariant = self.depth_for(index, size) < len(self.scopes) - 1
            out = self.from_end(index, size) if is_invariant else self.computed(Op.MOVE, INT, index)
            with self.unless(is_inside := Test(Relation.UNSIGNED_LESS, out, size), is_rare=True):
                if not is_invariant:
                    self.add(Op.ADD, out, out, size)
                with self.unless(is_inside, is_rare=False):
                    self.add(Op.FAIL, a=index, b=size, number=code)
            return out

        return self.once((index, size), check)

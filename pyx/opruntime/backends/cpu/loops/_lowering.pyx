# cython: auto_pickle=False
"""Rewrites a loop's instructions into the ones that run fastest, or that have a routine at all.

No rewrite may change the bits of `+`, `-`, `*`, `/` or `sqrt`. So a product is never fused into a sum without being
rounded, and only a power of two is divided by through its reciprocal.
"""

import math

import numpy as np

cimport cython

from opruntime.backends.cpu.loops._nest cimport EFFECTS, FOLDS, Nest
from opruntime.ir._instructions cimport SCALAR, Instruction, new_instruction

from opruntime.backends.cpu.loops.routines import (
    BOOL,
    CHAIN_FLOATS,
    FLOAT16,
    FLOAT32,
    FLOAT_LINKS,
    cast_stopover,
    is_bfloat16,
)

_ON_BOOLS = {
    "add": "logical_or", "maximum": "logical_or", "bitwise_or": "logical_or",
    "multiply": "logical_and", "minimum": "logical_and", "bitwise_and": "logical_and",
    "not_equal": "logical_xor", "bitwise_xor": "logical_xor", "invert": "logical_not",
}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_SYNONYMS = {"true_divide": "divide", "fabs": "absolute"}
_THROUGH_FLOAT32 = {*FLOAT_LINKS, *_MIRRORED, *_SYNONYMS, "power", "reciprocal", "logaddexp"} - {"where"}
_LARGEST_EXPANDED_POWER = 4  # each multiplication adds to the rounding error


@cython.final
cdef class Builder:
    cdef list instructions

    def __cinit__(self):
        self.instructions = []

    cdef add(self, str op, dtype, tuple arguments, detail, int level):
        self.instructions.append(new_instruction(op, dtype, arguments, detail, level))
        return len(self.instructions) - 1

    cdef Instruction at(self, position):
        return self.instructions[position]

    cdef int level_of(self, arguments) except -1:
        cdef int level = SCALAR
        for argument in arguments:
            level = max(level, self.at(argument).frequency)
        return level

    def emit(self, str op, *arguments, dtype=None):
        dtype = self.at(arguments[-1]).dtype if dtype is None else dtype
        return self.add(op, dtype, arguments, None, self.level_of(arguments))

    cdef literal(self, value, like):
        dtype = self.at(like).dtype
        return self.add("literal", dtype, (), dtype.type(value).tobytes(), SCALAR)

    cdef literal_value(self, position):
        """NaN if it is no literal."""
        cdef Instruction step = self.at(position)
        return float(np.frombuffer(step.detail, step.dtype)[0]) if step.op == "literal" else math.nan

    cdef lower(self, str op, dtype, list arguments, detail, int level):
        if op == "cast":
            return self.cast(arguments[0], dtype)
        if op in FOLDS and self.at(arguments[0]).dtype == FLOAT16:
            wide = (self.cast(arguments[0], FLOAT32),)
            if op == "column_sum":
                return self.add(op, dtype, wide, detail, level)
            return self.cast(self.add(op, FLOAT32, wide, detail, level), dtype)
        if (
            op == "reduce"
            and detail == "add"
            and dtype in CHAIN_FLOATS
            and (x := self.negated(arguments[0])) is not None
        ):
            return self.emit("subtract", self.literal(0, x), self.add(op, dtype, (x,), detail, level))
        if op == "reduce" and detail == "add" and dtype == np.int64 and self.at(arguments[0]).op == "cast":
            if self.at(source := self.at(arguments[0]).arguments[0]).dtype == BOOL:  # a fold counts those as they are
                return self.add(op, dtype, (source,), detail, level)
        if detail is not None:
            return self.add(op, dtype, tuple(arguments), detail, level)
        return self.elementwise(op, dtype, arguments)

    cdef cast(self, x, dtype):
        source = self.at(x).dtype
        if source == dtype:
            return x
        if dtype == BOOL and not is_bfloat16(source):
            return self.elementwise("not_equal", BOOL, [x, self.literal(0, x)])
        if (stopover := cast_stopover(source, dtype)) is not None:
            return self.cast(self.cast(x, stopover), dtype)
        if source == FLOAT16 and dtype == FLOAT32 and not math.isnan(value := self.literal_value(x)):
            return self.add("literal", dtype, (), np.float32(value).tobytes(), SCALAR)
        return self.emit("cast", x, dtype=dtype)

    cdef elementwise(self, str op, dtype, list arguments):
        source = self.at(arguments[0]).dtype
        if source == FLOAT16 and op in _THROUGH_FLOAT32:  # as NumPy's own loops do, one element at a time
            wide = [self.cast(argument, FLOAT32) for argument in arguments]
            return self.cast(self.elementwise(op, BOOL if dtype == BOOL else FLOAT32, wide), dtype)
        op = _ON_BOOLS.get(op, op) if source == BOOL else _SYNONYMS.get(op, op)
        if source in CHAIN_FLOATS and (result := self.without_negation(op, arguments)) is not None:
            return result
        if source in CHAIN_FLOATS and (result := self.on_floats(op, arguments[0], arguments[-1])) is not None:
            return result
        if op == "power" and source.kind in "iu":
            wide = [self.cast(argument, np.dtype(source.kind + "8")) for argument in arguments]
            return self.cast(self.emit("integer_power", *wide), dtype)
        return self.add(op, dtype, tuple(arguments), None, self.level_of(arguments))

    cdef negated(self, position):
        """What it is the negative of, if it is one."""
        return self.at(position).arguments[0] if self.at(position).op == "negative" else None

    cdef without_negation(self, str op, list arguments):
        """Gradients are full of negations. Moved outwards, which is exact, they cancel or turn into subtractions."""
        dtype, level = self.at(arguments[0]).dtype, self.level_of(arguments)
        for index, argument in enumerate(arguments):
            if (inner := self.negated(argument)) is None:
                continue
            other = arguments[index - 1]
            if op == "negative":
                return inner
            if op == "add" or (op == "subtract" and index == 1):
                return self.elementwise("subtract" if op == "add" else "add", dtype, [other, inner])
            if op in ("multiply", "divide") and self.at(argument).frequency == level:
                is_literal = not math.isnan(value := self.literal_value(other))
                pair = [inner, self.literal(-value, other) if is_literal else other]
                result = self.elementwise(op, dtype, pair[::-1] if index else pair)
                return result if is_literal else self.elementwise("negative", dtype, [result])
        return None

    cdef on_floats(self, str op, x, y):
        """A faster form, if there is one. `x` and `y` are the first argument and the last."""
        if op in ("positive", "conjugate"):
            return x
        if op == "reciprocal":
            return self.emit("divide", self.literal(1, x), x)
        if op == "isnan":
            return self.emit("not_equal", x, x, dtype=BOOL)
        if op in ("isinf", "isfinite"):
            relation = "equal" if op == "isinf" else "less"
            return self.emit(relation, self.emit("absolute", x), self.literal(math.inf, x), dtype=BOOL)
        if op in ("greater", "greater_equal"):
            return self.emit(_MIRRORED[op], y, x, dtype=BOOL)
        if op == "multiply" and x == y:
            return self.emit("square", x)
        if op == "divide" and _is_modest_power_of_two(divisor := self.literal_value(y)):
            return self.emit("multiply", x, self.literal(1 / divisor, x))
        if op == "logaddexp":
            same = self.emit("equal", x, y, dtype=BOOL)  # the difference of two infinities would be NaN
            gap = self.emit("where", same, self.literal(0, x), self.emit("subtract", x, y))
            excess = self.emit("log1p", self.emit("exp", self.emit("negative", self.emit("absolute", gap))))
            return self.emit("add", self.emit("maximum", x, y), excess)
        if op == "power":
            return self.power(x, self.literal_value(y))
        return None

    cdef power(self, x, exponent):
        if exponent == 0.5:  # NumPy takes the square root too
            return self.emit("sqrt", x)
        if exponent in (-1.5, -0.5, 1.5):  # pow, unlike sqrt, ignores the sign of a zero or an infinity
            is_lowest = self.emit("equal", x, self.literal(-math.inf, x), dtype=BOOL)
            base = self.emit("where", is_lowest, self.literal(math.inf, x), self.emit("add", x, self.literal(0, x)))
            if exponent == 1.5:
                return self.emit("multiply", base, self.emit("sqrt", base))
            inverse_root = self.emit("divide", self.literal(1, x), self.emit("sqrt", base))
            return inverse_root if exponent == -0.5 else self.emit("divide", inverse_root, base)
        if not exponent.is_integer() or not 1 <= abs(exponent) <= _LARGEST_EXPANDED_POWER:
            return None
        result = base = x if exponent > 0 else self.emit("divide", self.literal(1, x), x)
        for bit in f"{int(abs(exponent)):b}"[1:]:
            result = self.emit("square", result)
            if bit == "1":
                result = self.emit("multiply", result, base)
        return result


cdef bint _is_modest_power_of_two(value) except -1:
    fraction, exponent = math.frexp(value)
    return abs(fraction) == 0.5 and abs(exponent) < 100


cdef Nest _with_joined_products(Nest nest):
    """Turns c + a * b and c - a * b into single instructions that round twice, where nothing else needs the product."""
    cdef list steps = list(nest.instructions), uses = [0] * len(steps)
    cdef Instruction step, term
    for step in steps:
        for argument in step.arguments:
            uses[argument] += 1
    for position, step in enumerate(steps):
        if step.op not in ("add", "subtract") or step.dtype not in CHAIN_FLOATS:
            continue
        products = []
        for at in step.arguments[step.op == "subtract" :]:
            term = steps[at]
            if uses[at] == 1 and term.frequency == step.frequency and term.op in ("multiply", "square"):
                # Factors that are in memory anyway leave the accumulator free for the other term.
                products.append((all([uses[x] > 1 or not steps[x].arguments for x in term.arguments]), at))
        if products:
            at = max(products)[1]
            factors, addend = steps[at].arguments, step.arguments[step.arguments[0] == at]
            op = "multiply_add" if step.op == "add" else "multiply_subtract"
            steps[position] = new_instruction(op, step.dtype, (factors[0], factors[-1], addend), None, step.frequency)
    return nest.with_instructions(steps)


cdef Nest _pruned(Nest nest):
    return nest.only(nest.positions(EFFECTS))


def lower(Nest nest not None):
    cdef Builder builder = Builder()
    cdef Instruction step
    cdef list moved = []
    for step in nest.instructions:
        arguments = [moved[argument] for argument in step.arguments]
        moved.append(builder.lower(step.op, step.dtype, arguments, step.detail, step.frequency))
    return _pruned(_with_joined_products(_pruned(nest.with_instructions(builder.instructions))))

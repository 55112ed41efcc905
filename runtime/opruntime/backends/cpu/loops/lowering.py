"""Rewrites a loop's instructions into the ones that run fastest, or that have a routine at all.

No rewrite may change the bits of `+`, `-`, `*`, `/` or `sqrt`. So a product is never fused into a sum without being
rounded, and only a power of two is divided by through its reciprocal.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from opruntime.backends.cpu.loops.nest import EFFECTS, FOLDS, Nest
from opruntime.backends.cpu.loops.routines import (
    BOOL,
    CHAIN_FLOATS,
    FLOAT16,
    FLOAT32,
    FLOAT_LINKS,
    cast_stopover,
    is_bfloat16,
)
from opruntime.ir.kernel import Instruction, Level

_ON_BOOLS = {
    "add": "logical_or", "maximum": "logical_or", "bitwise_or": "logical_or",
    "multiply": "logical_and", "minimum": "logical_and", "bitwise_and": "logical_and",
    "not_equal": "logical_xor", "bitwise_xor": "logical_xor", "invert": "logical_not",
}  # fmt: skip
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_SYNONYMS = {"true_divide": "divide", "fabs": "absolute"}
_THROUGH_FLOAT32 = {*FLOAT_LINKS, *_MIRRORED, *_SYNONYMS, "power", "reciprocal", "logaddexp"} - {"where"}
_LARGEST_EXPANDED_POWER = 4  # each multiplication adds to the rounding error


class _Builder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def dtype(self, position: int) -> np.dtype[Any]:
        return self.instructions[position].dtype

    def emit(self, op: str, *arguments: int, dtype: np.dtype[Any] | None = None) -> int:
        level = max([self.instructions[argument].level for argument in arguments])
        return self.add(Instruction(op, self.dtype(arguments[-1]) if dtype is None else dtype, arguments, None, level))

    def literal(self, value: float, like: int) -> int:
        dtype = self.dtype(like)
        return self.add(Instruction("literal", dtype, (), dtype.type(value).tobytes(), Level.SCALAR))

    def literal_value(self, position: int) -> float:
        """NaN if it is no literal."""
        op, dtype, _, detail, _ = self.instructions[position]
        return float(np.frombuffer(detail, dtype)[0]) if op == "literal" else math.nan

    def lower(self, op: str, dtype: np.dtype[Any], arguments: list[int], detail: Any, level: Level) -> int:
        if op == "cast":
            return self.cast(arguments[0], dtype)
        if op in FOLDS and self.dtype(arguments[0]) == FLOAT16:
            wide = (self.cast(arguments[0], FLOAT32),)
            if op == "column_sum":
                return self.add(Instruction(op, dtype, wide, detail, level))
            return self.cast(self.add(Instruction(op, FLOAT32, wide, detail, level)), dtype)
        if (
            op == "reduce"
            and detail == "add"
            and dtype in CHAIN_FLOATS
            and (x := self.negated(arguments[0])) is not None
        ):
            return self.emit("subtract", self.literal(0, x), self.add(Instruction(op, dtype, (x,), detail, level)))
        if detail is not None:
            return self.add(Instruction(op, dtype, tuple(arguments), detail, level))
        return self.elementwise(op, dtype, arguments)

    def cast(self, x: int, dtype: np.dtype[Any]) -> int:
        source = self.dtype(x)
        if source == dtype:
            return x
        if dtype == BOOL and not is_bfloat16(source):
            return self.elementwise("not_equal", BOOL, [x, self.literal(0, x)])
        if (stopover := cast_stopover(source, dtype)) is not None:
            return self.cast(self.cast(x, stopover), dtype)
        if source == FLOAT16 and dtype == FLOAT32 and not math.isnan(value := self.literal_value(x)):
            return self.add(Instruction("literal", dtype, (), np.float32(value).tobytes(), Level.SCALAR))
        return self.emit("cast", x, dtype=dtype)

    def elementwise(self, op: str, dtype: np.dtype[Any], arguments: list[int]) -> int:
        source = self.dtype(arguments[0])
        if source == FLOAT16 and op in _THROUGH_FLOAT32:  # as NumPy's own loops do, one element at a time
            wide = [self.cast(argument, FLOAT32) for argument in arguments]
            return self.cast(self.elementwise(op, BOOL if dtype == BOOL else FLOAT32, wide), dtype)
        op = _ON_BOOLS.get(op, op) if source == BOOL else _SYNONYMS.get(op, op)
        for rewrite in (self.without_negation, self.on_floats) if source in CHAIN_FLOATS else ():
            if (result := rewrite(op, *arguments)) is not None:
                return result
        if op == "power" and source.kind in "iu":
            wide = [self.cast(argument, np.dtype(source.kind + "8")) for argument in arguments]
            return self.cast(self.emit("integer_power", *wide), dtype)
        return self.emit(op, *arguments, dtype=dtype)

    def negated(self, position: int) -> int | None:
        """What it is the negative of, if it is one."""
        op, _, arguments, _, _ = self.instructions[position]
        return arguments[0] if op == "negative" else None

    def without_negation(self, op: str, *arguments: int) -> int | None:
        """Gradients are full of negations. Moved outwards, which is exact, they cancel or turn into subtractions."""
        dtype, level = self.dtype(arguments[0]), max([self.instructions[each].level for each in arguments])
        for index, argument in enumerate(arguments):
            if (inner := self.negated(argument)) is None:
                continue
            other = arguments[index - 1]
            if op == "negative":
                return inner
            if op == "add" or (op == "subtract" and index == 1):
                return self.elementwise("subtract" if op == "add" else "add", dtype, [other, inner])
            if op in ("multiply", "divide") and self.instructions[argument].level == level:
                is_literal = not math.isnan(value := self.literal_value(other))
                pair = [inner, self.literal(-value, other) if is_literal else other]
                result = self.elementwise(op, dtype, pair[::-1] if index else pair)
                return result if is_literal else self.elementwise("negative", dtype, [result])
        return None

    def on_floats(self, op: str, x: int, *others: int) -> int | None:
        """A faster form, if there is one."""
        match op, others:
            case "positive" | "conjugate", ():
                return x
            case "reciprocal", ():
                return self.emit("divide", self.literal(1, x), x)
            case "isnan", ():
                return self.emit("not_equal", x, x, dtype=BOOL)
            case "isinf" | "isfinite", ():
                relation = "equal" if op == "isinf" else "less"
                return self.emit(relation, self.emit("absolute", x), self.literal(math.inf, x), dtype=BOOL)
            case "greater" | "greater_equal", (y,):
                return self.emit(_MIRRORED[op], y, x, dtype=BOOL)
            case "multiply", (y,) if x == y:
                return self.emit("square", x)
            case "divide", (y,) if _is_modest_power_of_two(divisor := self.literal_value(y)):
                return self.emit("multiply", x, self.literal(1 / divisor, x))
            case "logaddexp", (y,):
                same = self.emit("equal", x, y, dtype=BOOL)  # the difference of two infinities would be NaN
                gap = self.emit("where", same, self.literal(0, x), self.emit("subtract", x, y))
                excess = self.emit("log1p", self.emit("exp", self.emit("negative", self.emit("absolute", gap))))
                return self.emit("add", self.emit("maximum", x, y), excess)
            case "power", (y,):
                return self.power(x, self.literal_value(y))
        return None

    def power(self, x: int, exponent: float) -> int | None:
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


def _is_modest_power_of_two(value: float) -> bool:
    fraction, exponent = math.frexp(value)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def _with_joined_products(nest: Nest) -> Nest:
    """Turns c + a * b and c - a * b into single instructions that round twice, where nothing else needs the product."""
    steps = list(nest.instructions)
    uses = Counter([argument for step in steps for argument in step.arguments])

    def merit(term: int) -> tuple[bool, int]:
        """Factors that are in memory anyway leave the accumulator free for the other term."""
        return all(uses[factor] > 1 or not steps[factor].arguments for factor in steps[term].arguments), term

    for position, (op, dtype, arguments, _, level) in enumerate(steps):
        if op in ("add", "subtract") and dtype in CHAIN_FLOATS:
            terms = [term for term in arguments[op == "subtract" :] if uses[term] == 1 and steps[term].level == level]
            if products := [term for term in terms if steps[term].op in ("multiply", "square")]:
                product = max(products, key=merit)
                factors, addend = steps[product].arguments, arguments[arguments[0] == product]
                steps[position] = Instruction(f"multiply_{op}", dtype, (factors[0], factors[-1], addend), None, level)
    return nest._replace(instructions=tuple(steps))


def _pruned(nest: Nest) -> Nest:
    return nest.only(nest.positions(EFFECTS))


def lower(nest: Nest) -> Nest:
    builder = _Builder()
    moved: list[int] = []
    for op, dtype, arguments, detail, level in nest.instructions:
        moved.append(builder.lower(op, dtype, [moved[argument] for argument in arguments], detail, level))
    return _pruned(_with_joined_products(_pruned(nest._replace(instructions=tuple(builder.instructions)))))

"""Writes a fused loop as the body of a CUDA C++ function of `w` (its words), `block` and `status`.

Sizes, addresses, literals and strides other than 0 and 1 are words, so the text depends only on the loop's form,
and on whether it is known to be small.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from opruntime.backends.axes import Axis
from opruntime.backends.cuda.expressions import COMBINERS, arithmetic_type, c_type, converted, ufunc_call
from opruntime.backends.cuda.loop_plan import LoopPlan
from opruntime.ir.kernel import Level, Ref
from opruntime.ir.symbolic import Size, product

# The words with which each loop's arguments begin, as in loop.cuh. A flat loop has none from LANES on.
Header = IntEnum("Header", "BLOCKS BODY WORD_COUNT ROWS UNITS LANES PITCH SPLITS SLICES STAGE", start=0)
_LONGEST_UNROLLED = 6  # instructions


class LoopSource:
    def __init__(self, plan: LoopPlan, partials: Mapping[int, Ref] | None) -> None:
        """`partials` has the workspace of each reduction. It is None if rows are never split."""
        self.plan = plan
        self.words: list[Size | Ref] = [0] * (Header.LANES if plan.is_flat else len(Header))
        self._steps = plan.instructions
        self._partials = partials
        self._word_names: dict[Hashable, str] = {}
        self._lines: list[str] = []
        self._depth = 1
        if plan.is_flat:
            self._write_flat()
        else:
            self._write_rows()
        self.words[Header.ROWS], self.words[Header.UNITS] = plan.rows, plan.units
        self.words[Header.WORD_COUNT] = len(self.words)
        self.text = "".join(self._lines)

    def _write_flat(self) -> None:
        self._line("const i64 first_unit = block * BLOCK + threadIdx.x;")
        self._line("if (first_unit >= w[UNITS]) return;")
        self._write_row_values(0)
        self._line("#pragma unroll 1")
        with self._scope("for (i64 unit = first_unit; unit < w[UNITS]; unit += w[BLOCKS] * BLOCK)"):
            self._write_unit(self.plan.element_effects, [])

    def _write_rows(self) -> None:
        plan = self.plan
        self._line(f"const Team<{'false' if self._partials is None else 'true'}> team(w, block);")
        if plan.row_axes:
            self._write_coordinates("r", "team.row", [axis.size for axis in plan.row_axes])
        self._write_row_values(0)
        for number in range(plan.reducing_passes):
            self._write_reducing_pass(number)
            if number + 1 == plan.passes:
                self._line("if (!team.leads()) return;")
            self._write_row_values(number + 1)
        # Every store waits for the last pass, because an earlier one may load what it overwrites.
        last = plan.reducing_passes
        if plan.element_effects:
            with self._scope(f"if (team.runs({last}))"), self._units_of_lane():
                self._write_unit(plan.element_effects, [])
            self._line(f"if (team.stops_after({last})) return;")
        if plan.row_stores and (plan.element_effects or not last):
            self._line("__syncthreads();")
            self._line("if (!team.leads()) return;")
        for at in plan.row_stores:
            self._line(("if (team.row == 0) " if self._steps[at].level == Level.SCALAR else "") + self._store(at))

    def _write_reducing_pass(self, number: int) -> None:
        ready_after = self.plan.ready_after
        reductions = [
            at for at, step in enumerate(self._steps) if step.op == "reduce" and ready_after[at] == number + 1
        ]
        combiners = {at: COMBINERS[self._steps[at].detail] for at in reductions}
        partials = {at: self._word(self._partials[at]) if self._partials else "0" for at in reductions}
        for at in reductions:
            self._line(f"auto total{at} = {combiners[at]}::identity<{arithmetic_type(self._steps[at].dtype)}>();")
        is_light = len(self.plan.needed_for([self._steps[at].arguments[0] for at in reductions])) <= _LONGEST_UNROLLED
        with self._scope(f"if (team.runs({number}))"), self._units_of_lane(is_light and self.plan.width == 1):
            self._write_unit([], reductions)
        with self._scope("else"):
            for at in reductions:
                self._line(f"total{at} = team.restore<{combiners[at]}>({partials[at]}, total{at});")
        for at in reductions:
            self._line(f"total{at} = team.reduce<{combiners[at]}>(total{at});")
        with self._scope(f"if (team.stops_after({number}))"):
            for at in reductions:
                self._line(f"team.save({partials[at]}, total{at});")
            self._line("return;")

    def _write_row_values(self, passes: int) -> None:
        for at, step in enumerate(self._steps):
            if not self.plan.per_element[at] and self.plan.ready_after[at] == passes and step.op != "store":
                self._define(at)

    @contextmanager
    def _units_of_lane(self, unrolled: bool = False) -> Iterator[None]:
        """Unrolling lets the loads of several units wait for memory together."""
        self._line(f"#pragma unroll {4 if unrolled else 1}")
        with self._scope("for (i64 unit = team.first_unit, n = team.unit_count; n > 0; --n, unit += team.unit_step)"):
            yield

    def _write_unit(self, effects: list[int], reductions: list[int]) -> None:
        plan, width = self.plan, self.plan.width
        needed = plan.needed_for(effects + [self._steps[at].arguments[0] for at in reductions])
        self._write_coordinates("i", "unit", [axis.size for axis in plan.element_axes[:-1]] + [plan.inner_units])
        if width == 1:
            self._write_element(needed, reductions)
            return
        inner = f"i{len(plan.element_axes) - 1}"
        self._line(f"{inner} *= {width};")
        length = self._word(plan.element_axes[-1].size, key="length")
        self._line(f"const int count = np::minimum<i64>({width}, {length} - {inner});")
        packed = [at for at in needed if at in plan.packed]
        stored = [at for at in packed if self._steps[at].op == "store"]
        for at in packed:
            if at in stored:
                self._line(f"Pack<{c_type(self._steps[at].detail.dtype)}, {width}> pack{at} = {{}};")
            else:
                self._line(f"const auto pack{at} = load_pack<{width}>(&{self._element(at)}, count);")
        self._line("#pragma unroll")
        with self._scope(f"for (int k = 0; k < {width}; ++k) if (k < count)"):
            self._write_element(needed, reductions)
        for at in stored:
            self._line(f"store_pack(&{self._element(at)}, count, pack{at});")

    def _write_element(self, needed: list[int], reductions: list[int]) -> None:
        stores = [at for at in needed if self._steps[at].op == "store"]
        for at in needed:
            if at not in stores:
                self._define(at)
        for at in reductions:
            step = self._steps[at]
            value = self._as(step.arguments[0], arithmetic_type(step.dtype))
            self._line(f"total{at} = np::{step.detail}(total{at}, {value});")
        for at in stores:
            self._line(self._store(at))

    def _write_coordinates(self, letter: str, flat: str, sizes: list[Size]) -> None:
        self._line(f"i64 {letter}0 = {flat};")
        count = product(sizes)
        peel = "peel_narrow" if isinstance(count, int) and count < 2**32 else "peel"
        for axis in range(len(sizes) - 1, 0, -1):
            self._line(f"i64 {letter}{axis} = {peel}({letter}0, {self._word(sizes[axis], key=(letter, axis))});")

    def _define(self, at: int) -> None:
        self._line(f"const {c_type(self._steps[at].dtype)} v{at} = {self._value(at)};")

    def _value(self, at: int) -> str:
        step = self._steps[at]
        names = [f"v{argument}" for argument in step.arguments]
        match step.op:
            case "load" if not (self.plan.is_flat or self.plan.per_element[at]):
                return f"team.live ? {self._place(at)} : {c_type(step.dtype)}{{}}"  # row 0's team may be writing it
            case "load":
                return self._place(at)
            case "literal":
                return f"bits_as<{c_type(step.dtype)}>({self._word(_bits(step.dtype.type(step.detail)), key=at)})"
            case "size":
                return self._word(step.detail, key=at)
            case "iota":
                return f"{self._word(step.detail.offset, key=at)} + {self._offset(at)}"
            case "cast":
                return self._as(step.arguments[0], c_type(step.dtype))
            case "where":
                return f"{self._as(step.arguments[0], 'bool')} ? {names[1]} : {names[2]}"
            case "reduce":
                return converted(f"total{at}", arithmetic_type(step.dtype), c_type(step.dtype))
            case "check_index":
                check = f"status.check_index({names[0]}, {names[1]}, {self._word(step.detail, key=at)})"
                return check if self.plan.is_flat else f"team.live ? {check} : 0"
        return ufunc_call(step.op, names, [self._steps[argument].dtype for argument in step.arguments], step.dtype)

    def _as(self, at: int, target: str) -> str:
        return converted(f"v{at}", c_type(self._steps[at].dtype), target)

    def _store(self, at: int) -> str:
        step = self._steps[at]
        return f"{self._place(at)} = {self._as(step.arguments[0], c_type(step.detail.dtype))};"

    def _place(self, at: int) -> str:
        return f"pack{at}.at[k]" if at in self.plan.packed else self._element(at)

    def _element(self, at: int) -> str:
        ref = self._steps[at].detail
        return f"pointer<{c_type(ref.dtype)}>({self._word(ref, key=at)})[{self._offset(at)}]"

    def _offset(self, at: int) -> str:
        """Of the unit's element `k`, or for a packed operand of its first."""
        plan = self.plan
        operand = plan.operands.index(at)
        coordinates: list[tuple[str, Axis]] = [(f"r{number}", axis) for number, axis in enumerate(plan.row_axes)]
        if plan.per_element[at]:
            coordinates += [(f"i{number}", axis) for number, axis in enumerate(plan.element_axes)]
            if plan.width > 1 and at not in plan.packed:
                coordinates.append(("k", plan.element_axes[-1]))
        terms = [
            name if stride == 1 else f"{name} * {self._word(stride, key=(id(axis), stride))}"
            for name, axis in coordinates
            if (stride := axis.strides[operand]) != 0
        ]
        return " + ".join(terms) or "0"

    def _word(self, word: Size | Ref, key: Hashable = None) -> str:
        """A new word, or the one that was already made for `key`."""
        if key is None or key not in self._word_names:
            self._word_names[key] = f"w[{len(self.words)}]"
            self.words.append(word)
        return self._word_names[key]

    def _line(self, text: str) -> None:
        self._lines.append(f"{'  ' * self._depth}{text}\n")

    @contextmanager
    def _scope(self, opening: str) -> Iterator[None]:
        self._line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")


def _bits(scalar: np.generic) -> int:
    return int.from_bytes(scalar.tobytes(), "little", signed=True)

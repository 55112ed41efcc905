"""Turns an arranged loop into stages of steps, and gives each value a place."""

from collections import defaultdict
from heapq import heappop, heappush
from typing import Any

import numpy as np

from opruntime.backends.cpu.loops.nest import EFFECTS, Nest, Operand
from opruntime.backends.cpu.loops.routines import CHAIN_FLOATS, chain_dtypes, identity
from opruntime.backends.cpu.loops.tiling import expands_broadcasts, holds_whole_rows
from opruntime.backends.cpu.loops.values import Place, Span, Stage, Value
from opruntime.ir.kernel import Instruction, Level

_LONGEST_UNCOMPENSATED_ROW = 4096


def _span_of(operand: Operand) -> Span:
    return Span(operand.strides[-1] != 0, operand.strides[-2] != 0)


def _is_vectorisable(operand: Operand) -> bool:
    outer, inner = operand.strides[-2:]
    return inner == 1 or (inner == 0 and outer in (0, 1))


def _in_memory(dtype: np.dtype[Any], level: Level, operand: Operand, itemsize: int) -> Value:
    span = _span_of(operand)
    return Value("load", dtype, [], span, level, place=Place(itemsize, span, operand))


class _Passes:
    """Makes the values of each pass over a row, each as late as it can be."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.floats = chain_dtypes(nest.instructions)
        self.tile = Span(nest.shape[-1] != 1, nest.shape[-2] != 1)
        self.expands = expands_broadcasts(nest)
        self.known: dict[int, Value] = {}
        self.constants: dict[bytes, Place] = {}
        self.loads: dict[int, Value] = {}
        self.current: dict[Level, list[Value]] = {Level.SCALAR: []}
        self.stages = [(Level.SCALAR, self.current[Level.SCALAR])]
        self.stores: list[tuple[Instruction, Value, int]] = []  # with the stage in which each must happen

        stores = [nest.instructions[position] for position in nest.positions(["store"])]
        stored, overwritten = {store.arguments[0] for store in stores}, {store.detail.buffer for store in stores}
        self.read_first = nest.early_overwritten_loads()
        loads = [at for at in nest.positions(["load"]) if nest.instructions[at].detail.buffer in overwritten]
        self.copied = {*self.read_first, *stored.intersection(loads)}  # a store could hit these before they are used

    def run(self) -> None:
        nest, steps = self.nest, self.nest.instructions
        depths, passes, whole_rows = nest.depths(), nest.pass_count(), holds_whole_rows(nest)
        effects = nest.positions(EFFECTS)
        for depth in range(passes):
            roots = [position for position in nest.positions(["reduce"]) if depths[position] == depth + 1]
            if depth == passes - 1:  # not before, in case a store overwrites what a later pass loads
                roots += [position for position in effects if steps[position].level == Level.ELEMENT]
            self._open(Level.ROW)
            self._open(Level.ELEMENT)
            self._make(roots + self.read_first)
            if not whole_rows:
                self.known = {at: value for at, value in self.known.items() if steps[at].level < Level.ELEMENT}
        self._open(Level.ROW)
        self._make([position for position in effects if steps[position].level < Level.ELEMENT])

    def _open(self, level: Level) -> None:
        self.current[level] = []
        self.stages.append((level, self.current[level]))

    def _add(self, value: Value) -> Value:
        self.current[value.level].append(value)
        return value

    def _copy(self, source: Value, span: Span, level: Level) -> Value:
        return self._add(Value("copy", source.dtype, [source], span, level))

    def _constant(self, dtype: np.dtype[Any], contents: bytes) -> Value:
        place = self.constants.setdefault(contents, Place(dtype.itemsize, Span(), constant=contents))
        return Value("literal", dtype, [], Span(), Level.SCALAR, place=place)

    def _make(self, roots: list[int]) -> None:
        for position in self.nest.needed_for(roots, self.known):
            step = self.nest.instructions[position]
            arguments = [self.known[argument] for argument in step.arguments]
            if step.op == "store":
                self.stores.append((step, arguments[0], len(self.stages) - 1))
            else:
                self.known[position] = self._value(position, step, arguments)

    def _value(self, position: int, step: Instruction, arguments: list[Value]) -> Value:
        op, dtype, _, detail, level = step
        if op == "literal":
            return self._constant(dtype, detail)
        if op == "iota":
            return self._add(Value(op, dtype, [_in_memory(dtype, level, detail, 1)], _span_of(detail), level))
        if op == "load":
            load = self.loads.setdefault(position, _in_memory(dtype, level, detail, dtype.itemsize))
            in_place = _is_vectorisable(detail) and position not in self.copied
            return load if in_place else self._copy(load, load.span, level)
        if op == "column_sum":
            return self._fold("add", arguments[0], _in_memory(dtype, level, detail, dtype.itemsize))
        if op == "reduce":
            return self._reduce(detail, arguments[0])
        if op == "gather":
            arguments, detail = [_in_memory(dtype, level, detail, dtype.itemsize), *arguments], None
        span = Span(any(each.span.inner for each in arguments), any(each.span.outer for each in arguments))
        if self.expands and all(span) and op != "gather":
            arguments = [self._expanded(argument, level) for argument in arguments]
        return self._add(Value(op, dtype, arguments, span, level, detail, self.floats[position]))

    def _expanded(self, value: Value, level: Level) -> Value:
        if sum(value.span) != 1:
            return value
        op = "expand" if value.dtype.itemsize in (4, 8) else "copy"
        made = (user for user in value.users if user.op == op and all(user.span) and user in self.current[level])
        return next(made, None) or self._add(Value(op, value.dtype, [value], Span(True, True), level))

    def _reduce(self, ufunc: str, x: Value) -> Value:
        rows, length = self.nest.rows, self.nest.size(rows=False)
        span = Span(self.tile.inner and rows[-1], self.tile.outer and rows[-2])
        start = self._constant(x.dtype, identity(ufunc, x.dtype))
        totals = self._copy(start, span, Level.ROW)
        is_short = holds_whole_rows(self.nest) or (isinstance(length, int) and length <= _LONGEST_UNCOMPENSATED_ROW)
        if ufunc == "add" and x.dtype in CHAIN_FLOATS and not is_short and not span.inner:
            self._fold("compensated", x, self._copy(start, span, Level.ROW), totals)
        else:
            self._fold(ufunc, x, totals)
        return totals

    def _fold(self, name: str, x: Value, *totals: Value) -> Value:
        if self.tile.inner and not x.span.inner:
            x = self._copy(x, Span(True, x.span.outer), Level.ELEMENT)
        return self._add(Value("fold", x.dtype, [x, *totals], self.tile, Level.ELEMENT, name))


def _group(values: list[Value]) -> list[list[Value]]:
    """Orders one stage's values into few and long chains, with the other values between them."""
    order = {value: index for index, value in enumerate(values)}
    waits = {value: sum([argument in order for argument in value.arguments]) for value in values}
    ready: dict[Any, list[int]] = defaultdict(list)  # a heap for each kind of chain, and for None
    steps: list[list[Value]] = []

    def kind_of(value: Value) -> Any:
        return None if value.floats is None else (value.floats.itemsize, value.span)

    def take(value: Value, kind: Any) -> Value | None:
        """Returns a user that can follow it in its chain, and so finds it still in the accumulator."""
        steps[-1].append(value)
        follower = None
        for user in value.users:
            if user in waits:
                waits[user] -= 1
                if waits[user] == 0 and kind and not follower and kind_of(user) == kind:
                    follower = user
                elif waits[user] == 0:
                    heappush(ready[kind_of(user)], order[user])
        return follower

    for value in values:
        if waits[value] == 0:
            ready[kind_of(value)].append(order[value])
    while kinds := [kind for kind, heap in ready.items() if heap]:
        kind = None if None in kinds else min(kinds, key=lambda kind: (sum(kind[1]), ready[kind][0]))
        steps.append([])
        while ready[kind] and (kind or not steps[-1]):
            next_value: Value | None = values[heappop(ready[kind])]
            while next_value is not None:
                next_value = take(next_value, kind)
    return steps


def _place_stores(passes: _Passes, stages: list[Stage]) -> None:
    """Has a value computed straight into its destination where that is safe, and else copied when its stage ends."""
    order = [value for stage in stages for step in stage.steps for value in step]
    times = {value: time for time, value in enumerate(order)}
    last_reads: dict[int, int] = defaultdict(int)
    for position, load in passes.loads.items():
        buffer = passes.nest.instructions[position].detail.buffer
        last_reads[buffer] = max([last_reads[buffer], *[times[user] for user in load.users]])
    stored = [value for _, value, _ in passes.stores]

    for store, value, stage in passes.stores:
        place = Place(value.dtype.itemsize, _span_of(store.detail), store.detail)
        only_moved = value.op == "copy" and not value.users and stored.count(value) == 1
        fits = value.place is None and (value.level, value.span) == (store.level, place.span)
        if fits and (only_moved or _is_vectorisable(store.detail)) and last_reads[store.detail.buffer] <= times[value]:
            value.place = place
        else:
            stages[stage].steps.append([Value("copy", value.dtype, [value], place.span, store.level, place=place)])


def _place_in_scratch(stages: list[Stage]) -> None:
    """Values of one level share slots. Across levels they cannot, since a stage runs again for each tile or chunk."""
    steps = [step for stage in stages for step in stage.steps]
    times = {value: time for time, step in enumerate(steps) for value in step}
    free: dict[tuple[int, Span, Level], list[Place]] = defaultdict(list)
    expiring: dict[int, list[tuple[list[Place], Place]]] = defaultdict(list)
    for time, step in enumerate(steps):
        for value in step:
            last_use = max([times[user] for user in value.users], default=time)
            if value.place is None and value.op != "fold" and (value.floats is None or last_use > time):
                pool = free[value.dtype.itemsize, value.span, value.level]
                value.place = pool.pop() if pool else Place(value.dtype.itemsize, value.span)
                expiring[last_use].append((pool, value.place))
        for pool, place in expiring.pop(time, ()):
            pool.append(place)


def schedule(nest: Nest) -> list[Stage]:
    """The first stage runs once."""
    passes = _Passes(nest)
    passes.run()
    stages = [Stage(level, _group(values)) for level, values in passes.stages]
    _place_stores(passes, stages)
    _place_in_scratch(stages)
    return stages

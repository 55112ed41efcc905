"""Which sizes, strides and Python scalars of a call are run-time values, and the guards for the rest."""

from collections.abc import Hashable, Iterable
from typing import Any

from opruntime.backends import is_cuda_array
from opruntime.calls.guards.history import History
from opruntime.calls.guards.recipe import Place, Recipe, Stage
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Size, Symbol, hint
from opruntime.jit._guard import Equals, Extent, HasType, IsDeviceArray, IsHostArray, Rule


class Symbols:
    """`static` holds the keys of the numbers that this attempt at a trace keeps static, whatever the history."""

    def __init__(self, recipe: Recipe, history: History, static: set[Hashable]) -> None:
        self.registers: dict[Symbol, int] = {}
        self._keys: dict[Symbol, list[Hashable]] = {}
        self._recipe = recipe
        self._history = history
        self._static = static
        self._argument_sizes: dict[int, Symbol] = {}

    def varies(self, key: Hashable, number: Any, *, is_argument: bool = False) -> bool:
        return self._history.varies(key, number, is_argument=is_argument) and key not in self._static

    def _new(self, key: Hashable, name: str, example: Any, register: int | None = None, *, size: bool = True) -> Symbol:
        symbol = Symbol(name, example, dimension=size)
        self.registers[symbol] = self._recipe.register(example) if register is None else register
        self._keys[symbol] = [key]
        return symbol

    def fixed(self, key: Hashable, name: str, number: float) -> Symbol:
        """A symbol that has this value on every call."""
        return self._new(key, name, number, self._recipe.constant(number).register, size=False)

    def keys_of(self, symbols: Iterable[Symbol]) -> set[Hashable]:
        return {key for symbol in symbols for key in self._keys.get(symbol, ())}

    def likeliest_culprits(self) -> set[Hashable]:
        """The keys to make static first after a failure: of the ints, else the floats, else the sizes."""
        scalars = [symbol for symbol in self._keys if not symbol.is_dimension]
        return self.keys_of([symbol for symbol in scalars if symbol.kind is int] or scalars or self._keys)

    def number(self, place: Place, stage: Stage, *, size: bool = False) -> Any:
        """The int or float at `place`, or a symbol for it."""
        key: tuple[int, Any] = (place.key, type(place.value))
        if not self.varies(key, place.value, is_argument=place.is_argument):
            stage.check(Equals(place.register, place.value), place)
            return place.value
        stage.check(HasType(place.register, type(place.value)), place)
        return self._new(key, place.name, place.value, place.register, size=size)

    def layout(self, place: Place) -> tuple[Layout, Extent]:
        """The layout of the array at `place`, and the step that guards it."""
        array = place.value
        sizes = [self._size(place, axis) for axis in range(array.ndim)]
        shape = tuple([size for size, _, _ in sizes])
        strides: list[Size] = [0] * array.ndim
        rules = [(Rule.ANY, 0)] * array.ndim  # a stride means nothing along an axis of one element
        packed: Size = 1  # the stride that would leave no gap after the axes so far
        inner = None
        innermost_first = range(array.ndim)[::-1]
        for axis in sorted(innermost_first, key=lambda axis: abs(array.strides[axis]) if array.size else 0):
            stride = array.strides[axis] // array.itemsize
            if array.size == 0 or shape[axis] == 1:
                strides[axis] = packed
                if array.size == 0:
                    packed = packed * (shape[axis] or 1)
                continue
            key = (place.key, "stride", array.ndim, axis)
            strides[axis], rules[axis] = stride, (Rule.FIXED, array.strides[axis])
            if stride == hint(packed):
                if inner is not None and not isinstance(packed, int):
                    strides[axis], rules[axis] = packed, (Rule.FOLLOWS, inner)
            elif stride > 1 and self.varies(key, stride):
                symbol = strides[axis] = self._new(key, f"{place.name}.strides[{axis}]", stride)
                rules[axis] = (Rule.BINDS, self.registers[symbol])
            if stride:
                packed, inner = strides[axis] * shape[axis] * (1 if stride > 0 else -1), axis
        axes = [(rule, operand, *stride_rule) for (_, rule, operand), stride_rule in zip(sizes, rules, strict=True)]
        step = (IsDeviceArray if is_cuda_array(array) else IsHostArray)(place.register, array, axes)
        self._recipe.guard.check(step, place)
        return Layout(shape, tuple(strides)), step

    def _size(self, place: Place, axis: int) -> tuple[Size, Rule, int]:
        size, key = place.value.shape[axis], (place.key, "size", place.value.ndim, axis)
        if not self.varies(key, size, is_argument=place.is_argument) or size < 2:  # 0 and 1 broadcast differently
            return size, Rule.FIXED, size
        # Arguments whose sizes are equal are taken to stay so, which lets more loops fuse. The guard checks it.
        if place.is_argument and size in self._argument_sizes:
            symbol = self._argument_sizes[size]
            self._keys[symbol].append(key)
            return symbol, Rule.BOUND, self.registers[symbol]
        symbol = self._new(key, f"{place.name}.shape[{axis}]", size)
        if place.is_argument:
            self._argument_sizes[size] = symbol
        return symbol, Rule.BINDS, self.registers[symbol]

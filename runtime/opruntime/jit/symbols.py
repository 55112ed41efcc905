"""Which sizes, strides and Python scalars of a block are run-time values, and the guards for the rest."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from opruntime.backends import is_cuda_array
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Size, Symbol, hint
from opruntime.jit._steps import Equals, Extent, HasType, IsDeviceArray, IsHostArray, Rule, is_equal
from opruntime.jit.places import Place, ScriptWriter

_MOST_ROUTES = 100_000
_DATA_LENGTHS = range(5, 4096)  # a shorter list may be a shape, or settings


class History:
    """What the earlier traces of one function have taught. Everything starts static."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self.has_failed = False  # whether an assumption has failed in a graph, such as a library call's shape
        self.rolls = True  # whether loops may roll
        self.has_rolled = False  # in the latest block
        self.changed_decisions = 0  # how often a block missed because Python needed a run-time number itself
        self.idle_operations = 0  # traced so far, beyond those that came with array work
        self._first: dict[Hashable, Any] = {}
        self._varying: set[Hashable] = set()

    def varies(self, key: Hashable, value: Any, *, is_argument: bool) -> bool:
        """Note the value that a trace found at `key`, and say whether it should be a run-time value."""
        if self.dynamic is False:
            return False
        if len(self._first) > _MOST_ROUTES:
            self._first.clear()
        if not is_equal(self._first.setdefault(key, value), value):
            self._varying.add(key)
        return key in self._varying or (is_argument and self.dynamic is True)

    def varying_axes(self, key: Hashable, shape: tuple[int, ...], *, is_argument: bool) -> Sequence[int]:
        """`varies` for each size of an array."""
        if not self.varies((key, len(shape)), shape, is_argument=is_argument):
            return ()
        first = self._first[key, len(shape)]
        self._varying.update(
            [(key, "size", len(shape), axis) for axis, size in enumerate(shape) if size != first[axis]]
        )
        is_forced = is_argument and self.dynamic
        return [axis for axis in range(len(shape)) if is_forced or (key, "size", len(shape), axis) in self._varying]


class Symbols:
    """`static` holds the keys of the numbers that this trace keeps static, whatever the history."""

    def __init__(self, script: ScriptWriter, history: History, static: set[Hashable]) -> None:
        self._keys: dict[Symbol, list[Hashable]] = {}
        self._script = script
        self._history = history
        self._static = static
        self._sizes: dict[int, Symbol] = {}
        self._lists: dict[Place, bool] = {}
        self._fixed_layouts: dict[Hashable, tuple[Layout, list[Any]]] = {}  # of contiguous arrays

    def __bool__(self) -> bool:
        return bool(self._keys)

    def varies(self, key: Hashable, value: Any, *, is_argument: bool = False) -> bool:
        return self._history.varies(key, value, is_argument=is_argument) and key not in self._static

    def _new(self, key: Hashable, name: str, example: Any, register: int | None = None, *, size: bool = True) -> Symbol:
        symbol = Symbol(name, example, dimension=size)
        self._script.expressions[symbol] = self._script.register() if register is None else register
        self._keys[symbol] = [key]
        return symbol

    def keys_of(self, symbols: Iterable[Symbol]) -> set[Hashable]:
        return {key for symbol in symbols for key in self._keys.get(symbol, ())}

    def number(self, place: Place, *, size: bool = False) -> Any:
        """The int or float at `place`, or a symbol for it."""
        key: tuple[Any, Any] = (place.key, type(place.value))
        is_unsteady = (place.is_unsteady or self._is_data(place.parent)) and key not in self._static
        if not (is_unsteady or self.varies(key, place.value, is_argument=place.is_argument)):
            self._script.guard(Equals(place.register, place.value), place)
            return place.value
        self._script.guard(HasType(place.register, type(place.value)), place)
        return self._new(key, place.name, place.value, place.register, size=size)

    def _is_data(self, owner: Place | None) -> bool:
        """Whether it is a list of numbers of which any has changed, as token ids do. The others soon will."""
        if owner is None or type(owner.value) is not list or len(owner.value) not in _DATA_LENGTHS:
            return False
        if owner not in self._lists:
            is_numbers = set(map(type, owner.value)) in ({int}, {float})
            self._lists[owner] = is_numbers and self.varies((owner.key, list), tuple(owner.value))
        return self._lists[owner]

    def layout(self, place: Place) -> tuple[Layout, Extent]:
        """The layout of the array at `place`, and the step that guards it."""
        array = place.value
        varying = self._history.varying_axes(place.key, array.shape, is_argument=place.is_argument)
        if varying or not array.flags.c_contiguous:
            layout, axes = self._layout(place, varying)
        elif (key := (array.shape, array.itemsize)) in self._fixed_layouts:
            layout, axes = self._fixed_layouts[key]
        else:
            layout, axes = self._fixed_layouts[key] = self._layout(place, ())
        step = (IsDeviceArray if is_cuda_array(array) else IsHostArray)(place.register, array, axes)
        self._script.guard(step, place)
        return layout, step

    def _layout(self, place: Place, varying: Sequence[int]) -> tuple[Layout, list[Any]]:
        """With a rule and an operand for the size and the stride of each axis."""
        array = place.value
        sizes = [self._size(place, axis, axis in varying) for axis in range(array.ndim)]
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
                rules[axis] = (Rule.BINDS, self._script.expressions[symbol])
            if stride:
                packed, inner = strides[axis] * shape[axis] * (1 if stride > 0 else -1), axis
        axes = [(rule, operand, *stride_rule) for (_, rule, operand), stride_rule in zip(sizes, rules, strict=True)]
        return Layout(shape, tuple(strides)), axes

    def _size(self, place: Place, axis: int, varies: bool) -> tuple[Size, Rule, int]:
        size, key = place.value.shape[axis], (place.key, "size", place.value.ndim, axis)
        if not varies or key in self._static or size < 2:  # 0 and 1 broadcast differently
            return size, Rule.FIXED, size
        # Changing sizes that are equal are taken to stay so, which lets more loops fuse. The guard checks it.
        if size in self._sizes:
            symbol = self._sizes[size]
            self._keys[symbol].append(key)
            return symbol, Rule.BOUND, self._script.expressions[symbol]
        symbol = self._sizes[size] = self._new(key, f"{place.name}.shape[{axis}]", size)
        return symbol, Rule.BINDS, self._script.expressions[symbol]

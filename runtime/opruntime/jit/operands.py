"""An operation's operands, in the form that those who compute it take: array rules, checks, or opruntime's own code."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.jit import reports
from opruntime.jit._steps import ABSENT, Is, ReadCell, ReadClosure, ReadDict, dict_of, is_generic_access, lookup
from opruntime.jit.containers import (
    CONTAINERS,
    constant,
    entries,
    has_changing_length,
    items,
    place_of,
    real_type,
    shallow_copy,
)
from opruntime.jit.heap import IMMUTABLE_TYPE
from opruntime.jit.interpreter import NO_KEYWORDS, NULL
from opruntime.jit.matrices import Matrix
from opruntime.jit.packages import package_of
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import STAND_INS, Bound, Closure, Range, Setting
from opruntime.jit.tracer import DESCRIPTORS, NUMBERS, Tracer, is_plain, is_stateless
from opruntime.ops.host.library_arguments import map_nested
from opruntime.ops.registry import rule_of
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, read

_LEAVES = NUMBERS | {Tensor, Symbolic, str, type(None), type(...)}
_LONGEST_TAKEN_APART = 8  # numbers in a list; a longer one is converted to an array on each call
_VARIABLES = object()


def for_rule(t: Tracer, item: Any, *, as_array: bool = False, dtype: Any = None) -> Any:
    """For a rule of NumPy's functions. With `as_array`, NumPy would make a list or a range an array, of `dtype`."""
    item = t.value(item)
    kind = type(item)
    if kind in _LEAVES:
        return item
    if kind is Range and as_array:
        return t.natively(rule_of(np.arange), item.bounds)  # type: ignore[arg-type]
    if kind is Place and as_array and _is_list_of_numbers(t, item):
        t.heap.stores(item)
        array = t.value(t.derived(_array_of_numbers, [item, t.script.constant(for_rule(t, dtype))]))
        if type(array) is Tensor:
            return array
    if kind is slice:
        return slice(for_rule(t, item.start), for_rule(t, item.stop), for_rule(t, item.step))
    real = real_type(item)
    if issubclass(real, tuple):
        return tuple([for_rule(t, part) for part in items(t, item)])
    if real in (list, deque):
        return [for_rule(t, part) for part in items(t, item)]
    item = constant(t, item)
    if is_plain(item) or isinstance(item, Overrides) or (is_stateless(item) and isinstance(item, type | np.ufunc)):
        return item
    raise Stop(f"a {real.__name__} given to NumPy")


def _is_list_of_numbers(t: Tracer, place: Place) -> bool:
    found = place.value
    if type(found) not in (list, deque) or t.heap.is_changed(place):
        return False
    is_large = has_changing_length(t, place) or len(found) > _LONGEST_TAKEN_APART
    return is_large and bool(found) and _array_of_numbers(found) is not None


def _array_of_numbers(numbers: Any, dtype: Any = None) -> Any:
    """None if converting them could run the user's code, or gives no numbers."""
    kinds = set(map(type, numbers))
    if not kinds or not all(kind in NUMBERS or issubclass(kind, np.number | np.bool_) for kind in kinds):
        return None
    return np.array(numbers, dtype)


def compute(t: Tracer, function: Callable[..., Any], operands: Sequence[Any], keywords: Any = NO_KEYWORDS) -> Any:
    """Call a function that only computes: now if its operands are constants, and otherwise in a check."""
    given = [_settled(t, operand) for operand in (*operands, *keywords.values())]
    if is_plain(given):
        try:
            result = function(*given[: len(operands)], **dict(zip(keywords, given[len(operands) :], strict=True)))
        except (ArithmeticError, LookupError, ValueError, TypeError) as error:
            raise t.raising(error) from None
        return t.made(result) if is_plain(result) else t.unbuildable(result)
    try:
        places = [for_check(t, operand) for operand in given]
    except Stop:
        if t.skips_reports and (function in (format, str, repr) or t.type_of(given[0]) is str):
            return "?"
        if text := reports.text(t, function, given, keywords):
            return text
        raise
    place = t.derived(function, places, tuple(keywords))
    place.is_unsteady = True
    return place


def leave_to_numpy(t: Tracer, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    """For a function that takes no CuPy array, in a step that was written for NumPy and has been moved to a GPU."""
    cupy = sys.modules.get("cupy")
    if cupy and not t.depth and any(t.type_of(item) is cupy.ndarray for item in (*arguments, *keywords.values())):
        t.operation = _through_numpy, [function, *arguments], keywords
        raise Stop


def _through_numpy(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    cupy = sys.modules["cupy"]
    arguments, keywords = map_nested(lambda x: x.get() if type(x) is cupy.ndarray else x, (arguments, keywords))
    result = function(*arguments, **keywords)
    return map_nested(lambda x: cupy.asarray(x) if type(x) is np.ndarray and x.dtype.kind in "biufc" else x, result)


def is_constant(tensor: Tensor) -> bool:
    """Whether Python may have its contents while tracing. That would lose a gradient."""
    return read(tensor).constant and not tensor._is_tracked()


def _settled(t: Tracer, item: Any) -> Any:
    item = t.value(item)
    kind = real_type(item)
    if kind is Tensor and item._is_scalar and is_constant(item):
        return np.asarray(t.trace.contents(read(item)))[()]
    if kind in (list, tuple):
        return kind([_settled(t, part) for part in items(t, item)])
    if kind is dict:
        return {key: _settled(t, part) for key, part in entries(t, item).items()}
    return constant(t, item) if kind in (slice, Range) else item


def for_check(t: Tracer, item: Any) -> Place:
    """Where a check finds a number, a text, or an array that the graph has not changed, or lists of those."""
    item = t.value(item)
    kind = real_type(item)
    if kind in (list, tuple):
        whole = place_of(t, tuple([for_check(t, part) for part in items(t, item)]))
        return whole if kind is tuple else t.derived(list, [whole])
    if kind is Tensor:
        if is_constant(item):
            contents = t.trace.contents(read(item))
            return t.script.constant(np.asarray(contents)[()] if item._is_scalar else contents)
        if (place := t.trace.early(item)) and type(place.value) is not Tensor:
            return place
    elif kind is str or (kind is Symbolic and not item.expr.late):
        return place_of(t, item)
    elif is_plain(item) and kind is not set:  # a copy may be in another order
        return t.script.constant(item.copy() if kind is dict else item)
    raise Stop("a value that the graph computes" if kind in (Tensor, Symbolic) else f"a {kind.__name__} as an operand")


def variables_of(t: Tracer, owner: Any) -> Any:
    """An object's `__dict__`."""
    if type(owner) is not Place:
        found = dict_of(owner)
        return t.made(found) if t.may_change(owner) else found

    def find() -> Any:
        place = t.script.read(ReadDict, owner, "__dict__", f"vars({owner.name})", dict_of(owner.value))
        place.is_typed = type(place.value) is dict
        return place

    return t.value(t.heap.read(owner, _VARIABLES, find))


def cell_of(t: Tracer, function: Place, index: int) -> Place:
    name, cell = function.value.__code__.co_freevars[index], function.value.__closure__[index]

    def find() -> Place:
        place: Place = t.script.read(ReadClosure, function, index, name, cell)
        place.is_typed = True
        return place

    found: Place = t.heap.read(function, (ReadClosure, index), find)
    return found


def cell_contents(t: Tracer, cell: Any) -> Any:
    cell = t.value(cell)
    real = cell.value if type(cell) is Place else cell
    found = ABSENT if real == CellType() else real.cell_contents
    if type(cell) is not Place:
        return found
    return t.heap.read(cell, ReadCell, lambda: t.script.read(ReadCell, cell, None, cell.name, found))


def taking_self(t: Tracer, method: Any) -> Any:
    """A class's special method, to be called with the instance first. Python passes none to a callable object."""
    method = t.value(method)
    kind = real_type(method)
    if not (method is None or kind is FunctionType or kind in DESCRIPTORS[:2] or hasattr(kind, "_call_compiled")):
        raise Stop(f"a {kind.__name__} as a special method")
    return method


def slots_of(kind: type) -> list[MemberDescriptorType]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [part for base in bases for part in vars(base).values() if type(part) is MemberDescriptorType]


def pinned(t: Tracer, item: Any) -> Any:
    """The real object, for which the block is then kept."""
    item = t.value(item)
    if type(item) is Place:
        t.script.guard(Is(item.register, item.value), item)
        return item.value
    if not is_stateless(item):
        raise Stop("a function that the step makes, and that has to run on each call")
    return item


class Opening:
    """For opruntime's own code, which gets copies of containers and objects. It may change arrays, but nothing else.

    An object of the user's that can be called is taken for a function, unless it is opened `as_tree`.
    """

    def __init__(self, t: Tracer, *, as_tree: bool = False) -> None:
        self._t, self._as_tree = t, as_tree
        self._copies: dict[int, Any] = {}
        self._watched: list[tuple[Callable[[], list[Any]], list[Any]]] = []

    def of(self, item: Any, depth: int = 0) -> Any:
        t = self._t
        if type(item) is Setting:
            return item
        item = t.value(item)
        if type(item) in _LEAVES or is_plain(item) or (type(item) is not Place and id(item) in t.opaque):
            return item
        if is_stateless(item):
            return t.callback(item) if callable(item) and not isinstance(item, type) and not self._as_tree else item
        if depth > trees.MAX_DEPTH:
            raise Stop("containers that are nested too deep")
        if id(item) not in self._copies:
            self._copies[id(item)] = item, self._copy(item, depth + 1)
        return self._copies[id(item)][1]

    def _copy(self, item: Any, depth: int) -> Any:
        t, kind, real = self._t, real_type(item), item.value if type(item) is Place else item
        is_ours = package_of(real) == "opruntime" and kind not in STAND_INS and not hasattr(kind, "_call_compiled")
        if is_ours and kind is FunctionType:
            return self._function(item, depth) if type(item) is Place else item
        if (is_ours and getattr(kind, "is_sealed", False)) or kind is frozenset:
            return pinned(t, item) if type(item) is Place else item
        if kind in (str, Range, slice, Matrix):
            return for_rule(t, item)
        if type(item) is MethodType:  # of an object that opruntime has made
            return MethodType(item.__func__, self.of(item.__self__, depth))
        is_callable = kind in (Closure, Bound) or callable(real)
        is_object = (
            kind not in STAND_INS
            and models.is_object(real)
            and (type(item) is not Place or models.holds_array(real) or (self._as_tree and is_callable))
        )
        is_tree = is_object or issubclass(kind, CONTAINERS) or hasattr(kind, "__dataclass_fields__")
        if kind in STAND_INS or not (is_ours or (is_tree and (self._as_tree or not is_callable))):
            return t.callback(item) if is_callable else item
        if hasattr(kind, "__del__") or not is_generic_access(lookup(kind, "__getattribute__")):
            raise Stop(f"a {kind.__name__} given to opruntime")
        twin = self._blank(item, kind, depth)
        self._copies[id(item)] = item, twin
        t.originals[id(twin)] = twin, item
        opened = self._attribute if is_object else self.of
        if kind.__dictoffset__:
            variables = dict_of(twin)
            variables.update({name: opened(x, depth) for name, x in entries(t, variables_of(t, item)).items()})
            self._watch(lambda: [*variables, *variables.values()])
        for slot in slots_of(kind):
            if (found := t.finished_call(getattr, [item, slot.__name__, NULL])) is not NULL:
                slot.__set__(twin, opened(found, depth))
        return twin

    def _attribute(self, item: Any, depth: int) -> Any:
        """Of a model. Only what leads to an array is looked at."""
        t = self._t
        if type(item) is not Place:
            return self.of(item, depth)
        real = item.value
        if type(real) is MethodType and models.holds_array(real):
            return MethodType(t.callback(t.field(t.value(item), "__func__")), self.of(t.field(item, "__self__"), depth))
        if callable(real) and any(map(models.holds_array, models.captured_by(real))):
            raise Stop("a model with a function that holds on to arrays")
        if models.holds_array(real) and not isinstance(real, np.generic):
            return self.of(item, depth)
        t.type_of(item)
        return None if real is None else Setting(item)

    def _blank(self, item: Any, kind: Any, depth: int) -> Any:
        if not issubclass(kind, CONTAINERS):
            return next(base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE).__new__(kind)
        found = shallow_copy(self._t, item)
        base: Any = type(found)
        if isinstance(found, dict):
            twin = base.__new__(kind)
            for key, part in found.items():
                base.__setitem__(twin, key, self.of(part, depth))
            if hasattr(found, "default_factory"):
                twin.default_factory = found.default_factory
            return twin
        parts = [self.of(part, depth) for part in found]
        if issubclass(kind, tuple | frozenset):
            return base.__new__(kind, parts)
        base.__init__(twin := base.__new__(kind), parts)
        return twin

    def _function(self, function: Place, depth: int) -> FunctionType:
        """One such as `rt.grad` returns. It gets a closure of its own, in which the step's functions are callbacks."""
        t, real = self._t, function.value
        cells = tuple([CellType() for _ in real.__closure__])
        twin = FunctionType(real.__code__, real.__globals__, real.__name__, real.__defaults__, cells)
        twin.__kwdefaults__ = real.__kwdefaults__
        self._copies[id(function)] = function, twin
        for index, cell in enumerate(cells):
            found = cell_contents(t, cell_of(t, function, index))
            cell.cell_contents = None if found is ABSENT else self.of(found, depth)
        self._watch(lambda: [cell.cell_contents for cell in cells])
        return twin

    def _watch(self, read_all: Callable[[], list[Any]]) -> None:
        self._watched.append((read_all, read_all()))

    def check_unchanged(self) -> None:
        for read_all, before in self._watched:
            if list(map(id, read_all())) != list(map(id, before)):
                raise Stop("a change to one of opruntime's objects")

"""The steps that build, on each call, the objects that a block made and that outlive it."""

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from opruntime.jit import operations, polyfills
from opruntime.jit._steps import ABSENT, dict_of
from opruntime.jit.array_results import ArrayResults
from opruntime.jit.containers import CONTAINERS
from opruntime.jit.heap import IMMUTABLE_TYPE
from opruntime.jit.interpreter import Generator
from opruntime.jit.matrices import Matrix
from opruntime.jit.operands import slots_of
from opruntime.jit.packages import ARRAY_LIBRARIES, package_of
from opruntime.jit.places import Place, RunPlainly, Unbuildable
from opruntime.jit.rolling.lists import Rows
from opruntime.jit.stand_ins import WRAPPERS, Bound, Closure, Cursor, Either, ObjectVector, Range, Super, View
from opruntime.jit.tracer import DESCRIPTORS, Tracer, is_immutable, is_stateless
from opruntime.tracing.eager import is_eager
from opruntime.tracing.scalars import Symbolic, wrapped
from opruntime.tracing.tensor import Tensor

_MUTABLE_BASES = (object, list, dict, set, deque, OrderedDict, defaultdict, SimpleNamespace)


class Results:
    """A mutable object is made empty and filled later, so it can hold itself and a long chain needs no recursion."""

    def __init__(self, t: Tracer) -> None:
        self.arrays = ArrayResults(t.trace)
        self._t, self._script = t, t.script
        self._built: dict[int, tuple[int, Any]] = {}  # by id; the object keeps that from being reused
        self._unfilled: deque[Callable[[], None]] = deque()
        self._is_result = False

    def register_for(self, item: Any, *, is_result: bool) -> int:
        """The register that will hold this call's `item`, complete."""
        self._is_result = is_result
        register = self._of(item)
        self._fill()
        return register

    def check_followers(self) -> None:
        """Before a host node. Such an array would be built as a copy, and the rest of the call may write to either."""
        built = {tensor._storage: tensor for tensor, _ in self.arrays.tensors()}
        for follower, at in self._t.followers.items():
            sources = [source._storage for source in follower.sources]
            if follower in built and any(source.origin is not None or source in built for source in sources):
                raise Unbuildable(built[follower], at)

    def _fill(self) -> None:
        while self._unfilled:
            self._unfilled.popleft()()

    def _of(self, item: Any) -> int:
        item = item.target if type(item) in WRAPPERS else item
        item = self._t.trace.places.get(id(item), (None, item))[1]
        if type(item) is Place:
            return item.register
        if id(item) not in self._built:
            register = self._build(item)
            self._built.setdefault(id(item), (register, item))
        return self._built[id(item)][0]

    def _call(self, function: Callable[..., Any], *items: Any) -> int:
        return self._script.call(function, list(map(self._of, items)))

    def _build(self, item: Any) -> int:
        kind, script = type(item), self._script
        if id(item) in self._t.opaque:
            raise Unbuildable(*self._t.opaque[id(item)], is_result=self._is_result)
        if kind is Symbolic:
            return self.arrays.number(item.expr)
        if kind is Tensor and not is_eager(item):
            trace = self._t.trace
            as_tensor = trace.takes_tensors or (not self._is_result and trace.comes_from_tensor(item))
            return self.arrays.register_for(item, as_tensor=as_tensor)
        if kind is Tensor or item is operations.EXHAUSTED or is_stateless(item) or is_immutable(item):
            return script.constant(item).register
        if kind is FunctionType and package_of(item) in ARRAY_LIBRARIES:  # a compiled class's decorated method
            return script.constant(item).register
        if issubclass(kind, tuple | frozenset):
            base: Any = tuple if issubclass(kind, tuple) else frozenset
            parts = self.arrays.tuple_of(list(map(self._of, base.__iter__(item))))
            made = parts if kind is tuple else script.call(base.__new__, [self._of(kind), parts])
            return self._filled_later(item, made)
        if kind is CellType:
            return self._filled_later(item, script.call(CellType, []))
        if kind is Closure:
            names, parts = tuple(item.parts), item.parts.values()
            return self._filled_later(
                item, self._call(partial(operations.make_function, item.code, item.scope), names, *parts)
            )
        if kind is Cursor:
            return self._iterator(item)
        if (recipe := self._recipe(item)) is not None:
            return self._call(*recipe)
        base = next(base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE)
        if base not in _MUTABLE_BASES or kind in (Generator, Place):
            raise RunPlainly(f"a {kind.__name__} that outlives the traced code")
        return self._filled_later(item, self._call(base.__new__, kind))

    def _iterator(self, cursor: Cursor) -> int:
        if cursor.source is not None and not cursor.is_intact():
            raise Unbuildable(cursor, cursor.number)
        if cursor.source is not None and cursor.apparent_type is enumerate:
            return self._call(enumerate, cursor.source, wrapped(cursor.position))
        source = () if cursor.source is None else cursor.source
        kind = self._t.type_of(source)
        base: Any = next((base for base in kind.__mro__ if base in CONTAINERS), kind)
        self._of(source)
        self._fill()  # a dict may not grow once it has an iterator
        register = self._call(base.__iter__ if cursor.step > 0 else reversed, source)
        operands = [register, self._of(wrapped(cursor.position))]
        if base in (list, tuple, range, str, np.ndarray):
            self._script.call(_set_position, operands)
        elif cursor.position:
            self._script.call(_skip, operands)
        return register

    def _recipe(self, item: Any) -> tuple[Any, ...] | None:
        """A function and its arguments, for an object that is complete when it is made."""
        kind = type(item)
        if kind is Bound:
            return _method, item.function, item.owner
        if kind is MethodType:
            return MethodType, item.__func__, item.__self__
        if kind is Matrix:
            return np.ndarray.view, item.A, np.matrix
        if kind is View:
            return item.method, item.mapping
        if kind is ObjectVector:
            return _object_vector, *item.elements
        if kind is Either:
            return _either, item.is_number, item.number, item.tensor
        if kind is Rows:
            return item.recipe()
        if kind is Super:
            return super, item.kind, item.owner
        if kind in (Range, slice):
            return (range, *item.bounds) if kind is Range else (slice, item.start, item.stop, item.step)
        if kind is partial:
            return _partial, item.func, item.args, item.keywords, vars(item)
        if kind is weakref.ref:
            return (_dead_reference,) if item() is None else (weakref.ref, item())
        if kind in (zip, *polyfills.GETTERS):
            make, parts, *strict = item.__reduce__()
            return (partial(zip, strict=True) if strict else make, *parts)
        return None

    def _filled_later(self, item: Any, register: int) -> int:
        if type(item) is not tuple:
            self._built[id(item)] = register, item
            self._unfilled.append(partial(self._add_contents, item))
        return register

    def _add_contents(self, item: Any) -> None:
        kind: Any = type(item)
        if kind is CellType:
            if item != CellType():
                self._call(CellType.cell_contents.__set__, item, item.cell_contents)
            return
        base: Any = next((base for base in kind.__mro__ if base in CONTAINERS), object)
        if base is defaultdict:
            self._call(defaultdict.__init__, item, item.default_factory)
        if dict in base.__mro__:
            for key, part in list(base.items(item)):
                self._call(base.__setitem__, item, key, part)
        elif base is list and Rows in map(type, list.__iter__(item)):
            for entry in item:
                self._call(list.extend if type(entry) is Rows else list.append, item, entry)
        elif base in (list, set, deque) and (base.__len__(item) or base is deque):
            self._call(base.__init__, item, tuple(base.__iter__(item)), *[item.maxlen] if base is deque else ())
        if kind is Closure or kind.__dictoffset__:
            self._add_variables(item, item.attributes if kind is Closure else dict_of(item))
        for slot in slots_of(kind):
            if (part := _slot(slot, item)) is not ABSENT:
                self._call(slot.__set__, item, part)

    def _add_variables(self, item: Any, variables: dict[str, Any]) -> None:
        if id(variables) in self._built:  # the step has kept `vars(item)` too
            if isinstance(item, SimpleNamespace):
                raise RunPlainly("a namespace that outlives the traced code along with its dict")
            self._call(object.__setattr__, item, "__dict__", variables)
        else:
            self._filled_later(variables, self._call(dict_of, item))


def _either(is_number: bool, number: Any, scalar: Any) -> Any:
    return number if is_number else scalar


def _slot(slot: Any, item: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return ABSENT


def _method(function: Any, owner: Any) -> Any:
    if type(function) is str:
        return getattr(owner, function)
    is_own_binder = type(function) in DESCRIPTORS[:2] or hasattr(function, "_call_compiled")
    return function.__get__(owner, type(owner)) if is_own_binder else MethodType(function, owner)


def _partial(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], variables: Any) -> Any:
    made: Any = partial(function)
    made.__setstate__((function, arguments, keywords, variables))  # they may be filled later
    return made


def _object_vector(*elements: Any) -> Any:
    return polyfills.fill_objects(np.empty(len(elements), object), list(elements))


def _dead_reference() -> Any:
    return weakref.ref(set[int]())


def _set_position(iterator: Any, position: int) -> None:
    iterator.__setstate__(position)


def _skip(iterator: Iterator[Any], count: int) -> None:
    next(islice(iterator, count, count), None)

"""Finds everything that a step can read, guards it, and gives the step stand-ins for its arrays and scalars.

Arguments and hidden arguments are one thing here. The walk starts at the function and at the call's arguments,
and follows items, closure cells, defaults, and the globals and attributes that the user's code mentions. Each
value on the way gets a `Place`, which later calls fill by the same route.
"""

import copy
import enum
import gc
import operator
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, partial
from inspect import signature
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, MethodWrapperType, ModuleType
from typing import Any, Protocol
from weakref import ProxyTypes, ReferenceType

import numpy as np

from opruntime.calls.guards.recipe import Place, Recipe
from opruntime.calls.interception.modules import replacement_for
from opruntime.calls.interception.stand_ins import StandIn
from opruntime.calls.state.bindings import ATTRIBUTE, Binding, Claims, dict_of
from opruntime.calls.state.code import Mentions
from opruntime.calls.state.containers import COPIED_WHOLE, Container, as_dict, is_watched, unpack
from opruntime.calls.state.library_objects import is_source, state_reader, watched_source
from opruntime.calls.state.sealed import Seal, SealBroken
from opruntime.calls.state.variables import RECORD_MODULES, Variables
from opruntime.errors import trace_error
from opruntime.jit._guard import ABSENT, Equals, HasCode, HasType, Is
from opruntime.ops.host.draws_streams import is_generator
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.trees import MAX_DEPTH, rebuilt_tuple

_MOST_ITEMS_OPENED = 32  # in one container
_MOST_HIDDEN_ITEMS_OPENED = 512  # in all that are not arguments
_LARGEST_UNSEALED = 1024
_LONGEST_ATTRIBUTE = 200
_SEALED_TYPES = (*COPIED_WHOLE, OrderedDict, defaultdict, Counter)
_COMPARED_BY_VALUE = (str, bytes, int, float, complex, range, frozenset, np.dtype, np.generic)
_MEMOISED = type(cache(abs))
_LIBRARY_VALUES = {"fractions": ("Fraction",), "pathlib": ("PosixPath",), "datetime": ("timedelta", "date")}
DICT_VIEWS = {type(getattr(d, name)()): name for d in ({}, OrderedDict()) for name in ("keys", "values", "items")}  # type: ignore[var-annotated]


class Leaves(Protocol):
    """Guards the arrays and scalars that a walk finds, and says what the step should see in their place."""

    recipe: Recipe

    def array(self, place: Place) -> Any: ...
    def tensor(self, place: Place) -> Any: ...
    def numpy_scalar(self, place: Place) -> Any: ...
    def number(self, place: Place) -> Any: ...
    def generator(self, place: Place) -> Any: ...


class Walk:
    """`unsteady` has the keys of the containers that are to be watched however small they are.

    `unsealed` has, and gains, those of the large containers that the step uses. Without it none is sealed.
    """

    def __init__(self, leaves: Leaves, unsteady: set[int], unsealed: set[int] | None = None) -> None:
        self.recipe = leaves.recipe
        self.is_open = True
        self.variables = Variables(self)
        self.containers: list[Container] = []
        self.snapshots: list[tuple[Place, Any]] = []  # each set or buffer, with a copy from before the step
        self.places: dict[int, Place] = {}  # by the id of what the step was shown
        self.by_likeness: list[Place] = []  # the mutable objects whose guards another object could pass too
        self.singletons: list[Place] = []  # memoised functions, whose results are entered when the step calls them
        self._leaves = leaves
        self._unsteady, self._unsealed = unsteady, unsealed
        self._sealed: list[int] = []
        self._hidden_items = 0  # in the containers opened so far
        self._thread = threading.get_ident()
        self._met: dict[int, tuple[Place, Any]] = {}  # by the id of the real object, with what was shown
        self._owners = {self.recipe.arguments.register, self.recipe.keywords.register}  # their lists are state
        self._tasks: deque[Callable[[], None]] = deque()  # so that a long chain of objects needs no recursion
        self._is_busy = False

    def enter(self, place: Place) -> Any:
        """What the step should see in place of `place.value`, with all that it leads to made ready."""
        if self._is_busy:
            return self._enter(place)
        with Claims.lock:
            self._is_busy = True
            try:
                shown = self._enter(place)
                while self._tasks:
                    self._tasks.popleft()()
                return shown
            finally:
                self._is_busy = False

    def enter_step(self, function: Any) -> Any:
        """`enter` for the function that is traced, whose package counts as the user's wherever it is installed."""
        self.variables.user_code.admit(getattr(function, "__module__", ""))
        return self.enter(self.recipe.constant(function, getattr(function, "__name__", "the function")))

    def later(self, task: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._tasks.append(partial(task, *arguments, **keywords))

    def enter_keys(self, keys: Iterable[Any]) -> None:
        """An object that is a key matters by its identity, and the step can reach it there."""
        for key in keys:
            if type(key) is tuple:
                self.enter_keys(key)
            elif not issubclass(type(key), _COMPARED_BY_VALUE) and id(key) not in self.places:
                self.enter(self.recipe.constant(key, "a key"))
            elif id(key) in self.places:
                place = self.places[id(key)]
                self.recipe.guard.check(Is(place.register, place.value), place)

    def _enter(self, place: Place) -> Any:
        value, guard = place.value, self.recipe.guard
        kind = type(value)
        if kind is int or kind is float:
            return self._leaves.number(place)
        if issubclass(kind, np.number | np.bool_):
            return self._shown_at(place, self._leaves.numpy_scalar(place))
        if kind.__module__ != "builtins" and issubclass(kind, (enum.Enum, *_COMPARED_BY_VALUE)):
            self.later(self._class, kind)
            if kind.__module__ in self.variables.user_code and _has_public_attributes(value):
                self.later(self.variables.of_object, place, is_users=False)
        if value is None or value is ABSENT or issubclass(kind, enum.Enum):
            guard.check(Is(place.register, value), place)
            return value
        if issubclass(kind, _COMPARED_BY_VALUE):
            now = copy.copy(value) if kind is np.void else value  # a record is a view of its array
            guard.check(Equals(place.register, now), place, place.parent)
            if issubclass(kind, frozenset):
                self.later(self.enter_keys, value)
            elif kind is str and len(value) <= _LONGEST_ATTRIBUTE and value.isidentifier():
                self.variables.mention(Mentions(attributes={value}))
            return value
        if place.depth > MAX_DEPTH:
            raise ValueError(f"containers are nested more than {MAX_DEPTH} deep at {place.name}")
        if issubclass(kind, tuple) and id(value) not in self._met:
            return self._tuple(place)
        if kind is slice:
            guard.check(HasType(place.register, slice), place)
            return slice(*[self._enter(self.recipe.attribute(place, part)) for part in ("start", "stop", "step")])
        if id(value) in self._met:
            return self._met_again(place)
        self._met[id(value)] = place, value
        shown = self._object(place)
        self._met[id(value)] = place, shown
        return self._shown_at(place, shown)

    def _shown_at(self, place: Place, shown: Any) -> Any:
        self.places[id(shown)] = place
        self.recipe.register(shown)  # keeps its id from being reused
        return shown

    def _met_again(self, place: Place) -> Any:
        first, shown = self._met[id(place.value)]
        if place.is_argument and isinstance(first.value, dict | list) and first.register in place.route():
            raise ValueError(f"the argument {first.name} contains itself")
        self.recipe.same(place, first)
        if is_watched(shown) and not self._owners.isdisjoint(place.route()):
            shown._container.is_log = False
        return shown

    def _object(self, place: Place) -> Any:
        value, guard = place.value, self.recipe.guard
        kind = type(value)
        if is_array(value):
            return self._leaves.array(place)
        if is_tensor(value):
            return self._leaves.tensor(place)
        if kind in _SEALED_TYPES and len(value) > _LARGEST_UNSEALED and (seal := self._seal(place)) is not None:
            return seal
        if issubclass(kind, dict | list | deque):
            return self._container(place)
        if is_source(kind) and not self._has_users_methods(kind):
            self._instance(place)
            return watched_source(value, place.name, self._is_tracing)
        if is_generator(value) and kind.__module__ not in self.variables.user_code:
            return self._leaves.generator(place)
        if kind in DICT_VIEWS:
            guard.check(HasType(place.register, kind), place)
            return getattr(self._enter(self.recipe.derived(place, viewed_dict)), DICT_VIEWS[kind])()
        if kind in COPIED_WHOLE:
            self.snapshots.append((place, before := copy.copy(value)))
            self.by_likeness.append(place)
            guard.check(Equals(place.register, before), place, place.parent)
            self.later(self.enter_keys, [*value] if kind is set else ())
        elif kind.__module__ not in self.variables.user_code and (replacement := replacement_for(value)) is not None:
            guard.check(Is(place.register, value), place)
            return replacement
        elif kind is FunctionType:
            guard.check(HasCode(place.register, value), place)
            self.by_likeness += [place] * (value.__closure__ is not None)
            self.later(self.variables.of_function, place)
        elif kind is MethodType or (kind in (BuiltinMethodType, MethodWrapperType) and _is_data(value.__self__)):
            return self._method(place)
        elif kind is _MEMOISED and _takes_nothing(value.__wrapped__):
            return self._singleton(place)
        elif issubclass(kind, partial):
            return self._partial(place)
        elif kind is MappingProxyType:
            guard.check(HasType(place.register, kind), place)
            return MappingProxyType(self._enter(self.recipe.derived(place, as_dict)))
        elif kind is ContextVar:
            guard.check(Is(place.register, value), place)
            self.later(self.variables.of_context_variable, place)
        elif kind in (operator.attrgetter, operator.methodcaller):
            guard.check(Is(place.register, value), place)
            self.variables.mention(Mentions(attributes=set(re.findall(r"\w+", repr(value)))))
        elif kind in ProxyTypes:
            guard.check(Is(place.register, value), place)
            self._enter(self.recipe.derived(place, _referent))
        elif issubclass(kind, type | ModuleType | staticmethod | classmethod | property | ReferenceType):
            guard.check(Is(place.register, value), place)
            self.later(self._definition, place)
        else:
            self._instance(place)
        return value

    def _is_tracing(self) -> bool:
        return self.is_open and threading.get_ident() == self._thread

    def _has_users_methods(self, kind: type) -> bool:
        """Whether the user's own code, which is traced, hands out the items of such a source."""
        method = getattr(kind, "__next__", None) or getattr(kind, "get", None)
        return type(method) is FunctionType and method.__module__ in self.variables.user_code

    def _seal(self, place: Place) -> Seal | None:
        if self._unsealed is None or place.key in self._unsealed:
            return None

        def use() -> Any:
            if self._is_tracing():
                self.break_seals([place.key])
            return place.value

        self.recipe.guard.check(HasType(place.register, type(place.value)), place)
        self.by_likeness.append(place)
        self._sealed.append(place.key)
        return Seal(use)

    def break_seals(self, keys: list[int] | None = None) -> None:
        """Start the trace again without these seals, or without any."""
        if self._sealed and self._unsealed is not None:
            self._unsealed.update(keys or self._sealed)
            raise SealBroken

    def open_bypassed_containers(self) -> None:
        """Once the step has run: start the trace again if some list cannot be watched."""
        for container in filter(Container.is_bypassed, self.containers):
            if self._unsealed is None:
                raise trace_error(f"The function changes the list {container.place.name}", "Give it a copy.")
            self._unsealed.add(container.place.key)
            raise SealBroken

    def _tuple(self, place: Place) -> Any:
        value = place.value
        if type(value) is tuple and len(value) > _MOST_ITEMS_OPENED:
            return self._shown_at(place, self._container(place))
        self.recipe.guard.check(HasType(place.register, type(value)), place)
        self.later(self.variables.of_class, type(value))
        shown = list(map(self._enter, unpack(self.recipe, place, value)))
        whole = value if all(map(operator.is_, shown, value)) else rebuilt_tuple(type(value), shown)
        if any(issubclass(type(part), tuple) and any(type(x) is tuple for x in part) for part in value):
            self._met[id(value)] = place, whole  # tuples that share their parts could take exponential time
        return whole

    def _container(self, place: Place) -> Any:
        value, variables = place.value, self.variables
        self.recipe.guard.check(HasType(place.register, type(value)), place)
        variables.claims.check(value)
        may_grow = not isinstance(value, dict) and not variables.mentioned.attributes.isdisjoint(("append", "extend"))
        is_plain = type(value) in (dict, list, deque, tuple)
        is_beyond_budget = not place.is_argument and self._hidden_items > _MOST_HIDDEN_ITEMS_OPENED
        is_large = len(value) > _MOST_ITEMS_OPENED or is_beyond_budget
        can_be_watched = is_plain and place.key not in (self._unsealed or ())
        watched = can_be_watched and (is_large or may_grow or place.key in self._unsteady)
        container = Container(self, place, watched=watched, is_log=self._owners.isdisjoint(place.route()))
        self.containers.append(container)
        self.by_likeness += [place] * (not isinstance(value, tuple))
        if not watched:
            self._hidden_items += 0 if place.is_argument else len(value)
            self.later(container.open)
        if isinstance(value, deque):
            limit = self.recipe.attribute(place, "maxlen")
            self.recipe.guard.check(Equals(limit.register, limit.value), limit)
        if isinstance(value, defaultdict):
            self._enter(self.recipe.attribute(place, "default_factory"))
        if not is_plain:
            variables.claims.take(value)
            self.later(variables.of_class, type(value))
            if dict_of(value) is not value:
                self.later(variables.of_object, place, is_users=True)
        return container.shown

    def _method(self, place: Place) -> Any:
        method = place.value
        self.recipe.guard.check(HasType(place.register, type(method)), place)
        owner_kind = type(method.__self__)
        if type(method) is not MethodType or (is_source(owner_kind) and not self._has_users_methods(owner_kind)):
            name = self._enter(self.recipe.attribute(place, "__name__"))
            return getattr(self._enter(self.recipe.attribute(place, "__self__")), name)
        function = self._enter(self.recipe.attribute(place, "__func__", place.name))
        owner = self._enter(self.recipe.attribute(place, "__self__", "self"))
        return method if function is method.__func__ and owner is method.__self__ else MethodType(function, owner)

    def _partial(self, place: Place) -> Any:
        real = place.value
        self.recipe.guard.check(HasType(place.register, type(real)), place)
        function, arguments = (self._enter(self.recipe.attribute(place, part)) for part in ("func", "args"))
        keywords = list(map(self._enter, unpack(self.recipe, self.recipe.attribute(place, "keywords"), real.keywords)))
        self.later(self.variables.of_class, type(real))
        if all(map(operator.is_, [function, arguments, *keywords], [real.func, real.args, *real.keywords.values()])):
            return real
        shown = partial.__new__(type(real), function, *arguments, **dict(zip(real.keywords, keywords, strict=True)))
        vars(shown).update(vars(real))
        return shown

    def _singleton(self, place: Place) -> Any:
        """What a memoised function without parameters gives, such as `settings()`, is state like a global."""

        def call() -> Any:
            if not self._is_tracing():
                return place.value()
            with state.context.outside():
                result = self.recipe.derived(place, operator.call, f"{place.name}()")
            return self.enter(result._replace(is_argument=False))

        self.recipe.guard.check(Is(place.register, place.value), place)
        self.singletons.append(place)
        return StandIn(place.value, call)

    def _definition(self, place: Place) -> None:
        value = place.value
        if isinstance(value, type):
            self._class(value, constructed=True)
        elif isinstance(value, ModuleType):
            self.variables.of_module(place)
        elif isinstance(value, ReferenceType):
            self._enter(self.recipe.derived(place, operator.call))
        else:
            if isinstance(value, classmethod):
                self.variables.mention(Mentions(attributes={"__class__"}))
            for part in (value.fget, value.fset, value.fdel) if isinstance(value, property) else [value.__func__]:
                if part is not None:
                    self._enter(self.recipe.constant(part, place.name))

    def _class(self, kind: type, *, constructed: bool = False) -> None:
        is_new = id(kind) not in self.variables.scopes
        self.variables.of_class(kind, constructed=constructed)
        if is_new and issubclass(kind, enum.Enum) and kind.__module__ in self.variables.user_code:
            self.enter_keys([member.value for member in kind])

    def _instance(self, place: Place) -> None:
        value, kind, user_code = place.value, type(place.value), self.variables.user_code
        attributes = dict_of(value)
        if type(attributes) is dict and any(map(is_array, attributes.values())):
            user_code.admit(kind.__module__)
        has_state = type(attributes) is dict or hasattr(kind, "__slots__")
        is_users = has_state and (kind.__module__ in user_code or kind.__module__ in RECORD_MODULES)
        is_value = kind.__name__ in _LIBRARY_VALUES.get(str(kind.__module__).partition(".")[0], ())
        step = HasType(place.register, kind) if is_users else (Equals if is_value else Is)(place.register, value)
        self.recipe.guard.check(step, place, place.parent)
        if (reader := state_reader(kind)) is not None:
            inside = self.recipe.derived(place, reader)
            self.recipe.guard.check(Equals(inside.register, inside.value), inside)
        if is_users:
            self.variables.bindings.append(Binding(place, "__class__", ATTRIBUTE, kind, kind))
            self.by_likeness.append(place)
            self._owners.add(place.register)
        self.later(self.variables.of_class, kind)
        self.later(self.variables.of_object, place, is_users=is_users)


def viewed_dict(view: Any) -> Any:
    return gc.get_referents(view)[0]  # `view.mapping` would hide which dict it is


def _referent(proxy: Any) -> Any:
    try:
        return getattr(proxy.__getattribute__, "__self__", None)
    except ReferenceError:
        return None


def _takes_nothing(function: Any) -> bool:
    return type(function) is FunctionType and not signature(function).parameters


def _has_public_attributes(item: Any) -> bool:
    attributes = dict_of(item)
    return type(attributes) is dict and any(not str(name).startswith("_") for name in attributes)


def _is_data(item: Any) -> bool:
    return is_array(item) or issubclass(type(item), dict | list | deque) or is_source(type(item))

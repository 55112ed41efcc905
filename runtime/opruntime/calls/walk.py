"""Finds everything that a step can read, guards it, and gives the step stand-ins for its arrays and scalars.

Arguments and hidden arguments are one thing here. The walk starts at the function and at the call's arguments,
and follows items, closure cells, defaults, and the globals and attributes that the user's code mentions. Each
value on the way gets a `Place`, which later calls fill by the same route.
"""

import enum
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Protocol
from weakref import ReferenceType

import numpy as np

from opruntime._guard import ABSENT, Equals, HasCode, HasType, Is, ReadCell, SameAs
from opruntime.calls.bindings import ATTRIBUTE, CLASS_ATTRIBUTE, ITEM, Access, Binding, Claims
from opruntime.calls.code import UserCode, mentions
from opruntime.calls.containers import Container, unpack
from opruntime.calls.interception import replacement_for
from opruntime.calls.recipe import Place, Recipe
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.trees import MAX_DEPTH, rebuilt_tuple

_MOST_ITEMS_OPENED = 32
_COMPARED_BY_VALUE = (str, bytes, complex, range, np.dtype, np.generic, frozenset, int, float)
_RECORDS = ("types", "argparse", "collections")  # the modules of SimpleNamespace, Namespace, UserDict and ChainMap
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_UNUSED_IN_STEPS = _CONSTRUCTORS | {"__repr__", "__str__", "__del__", "__init_subclass__", "__annotate_func__"}


class Leaves(Protocol):
    """Makes the stand-ins."""

    recipe: Recipe

    def array(self, place: Place) -> Any: ...
    def tensor(self, place: Place) -> Any: ...
    def numpy_scalar(self, place: Place) -> Any: ...
    def number(self, place: Place) -> Any: ...


class Scope:
    """The variables of a module, class or object, each entered once the user's code is found to mention it."""

    def __init__(self, owner: Place, variables: Any, access: Access, locate: Callable[[str], Place]) -> None:
        self.owner = owner
        self.variables = variables  # live
        self.before = dict(variables)
        self.access = access
        self.locate = locate
        self.waiting = set(self.before)
        self.is_object = False


class Walk:
    def __init__(self, leaves: Leaves, unsteady: set[int]) -> None:
        self.recipe = leaves.recipe
        self.is_open = True
        self.user_code = UserCode()
        self.claims = Claims()
        self.bindings: list[Binding] = []
        self.scopes: dict[int, Scope] = {}
        self.containers: list[Container] = []
        self.places: dict[int, Place] = {}  # by the id of what the step was shown
        self.stored: set[str] = set()
        self.is_reflective = False
        self._leaves = leaves
        self._unsteady = unsteady
        self._met: dict[int, tuple[Place, Any]] = {}  # by the id of the real object
        self._attributes: set[str] = set()
        self._by_attribute: list[tuple[Scope, bool]] = []  # with whether reflection could reach all of it
        self._tasks: deque[Callable[[], None]] = deque()  # so that a long chain of objects needs no recursion
        self._nest: list[int] = []  # the containers being opened

    def enter(self, place: Place) -> Any:
        """What the step should see in place of `place.value`, with all that it leads to made ready."""
        if self._nest:
            return self._enter(place)
        with Claims.lock:
            self._nest.append(0)
            try:
                shown = self._enter(place)
                while self._tasks:
                    self._tasks.popleft()()
                return shown
            finally:
                self._nest.clear()

    def _enter(self, place: Place) -> Any:
        value, guard = place.value, self.recipe.guard
        kind = type(value)
        if kind is int or kind is float:
            return self._leaves.number(place)
        if issubclass(kind, np.number | np.bool_):
            return self._shown_at(place, self._leaves.numpy_scalar(place))
        if value is None or value is ABSENT or issubclass(kind, enum.Enum):
            guard.check(Is(place.register, value), place)
            return value
        if issubclass(kind, _COMPARED_BY_VALUE):
            guard.check(Equals(place.register, value), place, (place.parent,))
            if kind is str and value.isidentifier():
                self._mention({value})
            return value
        if issubclass(kind, tuple):
            return self._tuple(place)
        if kind is slice:
            guard.check(HasType(place.register, slice), place)
            return slice(*(self._enter(self.recipe.attribute(place, part)) for part in ("start", "stop", "step")))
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
        if id(place.value) in self._nest and place.is_argument:
            raise ValueError(f"the argument {place.name} contains itself")
        first, shown = self._met[id(place.value)]
        self.recipe.guard.check(SameAs(place.register, first.register), place, expected=f"the same as {first.name}")
        return shown

    def _object(self, place: Place) -> Any:
        value, guard = place.value, self.recipe.guard
        kind = type(value)
        if is_array(value):
            return self._leaves.array(place)
        if is_tensor(value):
            return self._leaves.tensor(place)
        if issubclass(kind, dict | list | deque):
            return self._container(place)
        if kind is set or kind is bytearray:
            guard.check(Equals(place.register, value.copy()), place, (place.parent,))
            return value
        if (replacement := replacement_for(value)) is not None:
            guard.check(Is(place.register, value), place)
            return replacement
        if kind is FunctionType:
            guard.check(HasCode(place.register, value), place)
            self._tasks.append(partial(self._function, place))
        elif kind is MethodType or (kind is BuiltinMethodType and _is_data(value.__self__)):
            return self._method(place)
        elif issubclass(kind, partial):
            return self._partial(place)
        elif issubclass(kind, type | ModuleType | staticmethod | classmethod | property | ReferenceType):
            guard.check(Is(place.register, value), place)
            self._tasks.append(partial(self._definition, place))
        else:
            self._instance(place)
        return value

    def _nested(self, place: Place, open_items: Callable[[], Any]) -> Any:
        if len(self._nest) > MAX_DEPTH // 2:
            raise ValueError(f"containers are nested more than {MAX_DEPTH // 2} deep at {place.name}")
        self._nest.append(id(place.value))
        opened = open_items()
        self._nest.pop()
        return opened

    def _tuple(self, place: Place) -> Any:
        value = place.value
        if type(value) is tuple and len(value) > _MOST_ITEMS_OPENED:
            return self._shown_at(place, self._container(place))
        self.recipe.guard.check(HasType(place.register, type(value)), place)
        self._tasks.append(partial(self._classes, type(value)))
        shown = self._nested(place, lambda: [self._enter(item) for item in unpack(self.recipe, place, value)])
        return value if all(a is b for a, b in zip(shown, value, strict=True)) else rebuilt_tuple(type(value), shown)

    def _container(self, place: Place) -> Any:
        value = place.value
        self.recipe.guard.check(HasType(place.register, type(value)), place)
        self.claims.check(value)
        may_be_log = not isinstance(value, dict) and not self._attributes.isdisjoint(("append", "extend"))
        is_plain = type(value) in (dict, list, deque, tuple)
        watched = is_plain and (len(value) > _MOST_ITEMS_OPENED or may_be_log or place.key in self._unsteady)
        container = Container(self, place, watched=watched)
        self.containers.append(container)
        if not isinstance(value, tuple):
            self._met[id(value)] = place, container.shown
        if not is_plain:
            self.claims.take(value)
            self._tasks.append(partial(self._classes, type(value)))
            if getattr(value, "__dict__", value) is not value:
                self._tasks.append(partial(self._attributes_of, place, is_users=True))
        if not watched or (place.is_argument and len(value) <= _MOST_ITEMS_OPENED and _holds_itself(value)):
            self._nested(place, container.open)
        return container.shown

    def _method(self, place: Place) -> Any:
        method = place.value
        self.recipe.guard.check(HasType(place.register, type(method)), place)
        if type(method) is BuiltinMethodType:
            name = self._enter(self.recipe.attribute(place, "__name__"))
            return getattr(self._enter(self.recipe.attribute(place, "__self__")), name)
        self.user_code.admit(type(method.__self__).__module__ if not place.parent else "")
        function = self._enter(self.recipe.attribute(place, "__func__", place.name))
        owner = self._enter(self.recipe.attribute(place, "__self__", "self"))
        return method if function is method.__func__ and owner is method.__self__ else MethodType(function, owner)

    def _partial(self, place: Place) -> Any:
        self.recipe.guard.check(HasType(place.register, type(place.value)), place)
        function, arguments, keywords = (
            self._enter(self.recipe.attribute(place, part)) for part in ("func", "args", "keywords")
        )
        return type(place.value)(function, *arguments, **keywords)

    def _function(self, place: Place) -> None:
        function = place.value
        module = function.__globals__.get("__name__")
        is_users = module in self.user_code
        names = mentions(function.__code__) if is_users else None
        if names is not None:
            self.stored |= names.stored
            self._mention(names.attributes, reflective=names.is_reflective)
            scope = self._module_scope(function.__globals__, "")
            for name in sorted(names.globals | (names.attributes if "globals" in names.globals else set())):
                self._bind_variable(scope, name)
            for name in sorted(names.imports):
                if name in sys.modules and name in self.user_code:
                    self._enter(self.recipe.constant(sys.modules[name], name))
            for attribute in ("__defaults__", "__kwdefaults__"):
                if getattr(function, attribute) is not None:
                    self._bind(place, attribute, ATTRIBUTE, partial(self.recipe.attribute, place, attribute), False)
            if vars(function) or names.stored:
                self._attributes_of(place, is_users=False)
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)):
            wraps_users = callable(ATTRIBUTE.get(cell, "cell_contents")) or str(module).startswith("opruntime.")
            if name != "__class__" and (is_users or wraps_users):
                self._cell(place, index, name, names is not None and names.stores_cells)

    def _cell(self, function: Place, index: int, name: str, is_stored: bool) -> None:
        cell = function.value.__closure__[index]
        self.claims.check(cell, "cell_contents")
        contents = self.recipe.child(function, index, name, ATTRIBUTE.get(cell, "cell_contents"))
        holder = self.recipe.child(function, name, name, cell)
        self.recipe.guard.steps.append(ReadCell(function.register, index, contents.register))
        if id(cell) in self._met:
            binding = self._met_again(holder)
            binding.is_stored |= is_stored
        else:
            self._met[id(cell)] = holder, self._bind(holder, "cell_contents", ATTRIBUTE, lambda: contents, is_stored)

    def _definition(self, place: Place) -> None:
        value = place.value
        if isinstance(value, type):
            self._classes(value, constructed=True)
        elif isinstance(value, ModuleType):
            if value.__name__ in self.user_code:
                self._follow_attributes(self._module_scope(vars(value), f"{place.name}."), reflective=False)
        elif isinstance(value, ReferenceType):
            self._enter(self.recipe.derived(place, ReferenceType.__call__))
        else:
            for part in (value.fget, value.fset, value.fdel) if isinstance(value, property) else [value.__func__]:
                if part is not None:
                    self._enter(self.recipe.constant(part, place.name))

    def _module_scope(self, variables: dict[str, Any], prefix: str) -> Scope:
        if id(variables) not in self.scopes:
            owner = self.recipe.constant(variables, "globals()")
            self.scopes[id(variables)] = Scope(owner, variables, ITEM, partial(self._variable, owner, variables, prefix))
        return self.scopes[id(variables)]

    def _variable(self, owner: Place, variables: Any, prefix: str, name: str) -> Place:
        return self.recipe.item(owner, name, variables.get(name, ABSENT), prefix + name)

    def _classes(self, kind: type, *, constructed: bool = False) -> None:
        for base in kind.__mro__:
            if base.__module__ not in self.user_code:
                continue
            if id(base) not in self.scopes:
                variables = self.recipe.constant(vars(base), base.__name__)._replace(key=id(base))
                locate = partial(self._variable, variables, vars(base), f"{base.__name__}.")
                owner = self.recipe.constant(base, base.__name__)
                scope = self.scopes[id(base)] = Scope(owner, vars(base), CLASS_ATTRIBUTE, locate)
                scope.waiting -= {name for name, item in scope.before.items() if _is_machinery(name, item)}
                self._follow_attributes(scope, reflective=True)
                for name in sorted(scope.waiting - _UNUSED_IN_STEPS):
                    if name.startswith("__"):  # operators and the like run without being named
                        self._bind_variable(scope, name)
            for name in sorted(_CONSTRUCTORS if constructed else ()):
                self._bind_variable(self.scopes[id(base)], name)

    def _instance(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        variables = ATTRIBUTE.get(value, "__dict__")
        if type(variables) is dict and any(map(is_array, variables.values())):
            self.user_code.admit(kind.__module__)
        has_state = type(variables) is dict or hasattr(kind, "__slots__")
        is_users = has_state and (kind.__module__ in self.user_code or kind.__module__ in _RECORDS)
        step = HasType(place.register, kind) if is_users else Is(place.register, value)
        self.recipe.guard.check(step, place, (place.parent,))
        self._tasks.append(partial(self._classes, kind))
        self._tasks.append(partial(self._attributes_of, place, is_users=is_users))

    def _attributes_of(self, place: Place, *, is_users: bool) -> None:
        """A library's object shows only the attributes that the user's code names, and the functions that it wraps."""
        kind, variables = type(place.value), ATTRIBUTE.get(place.value, "__dict__")
        is_dataclass = hasattr(kind, "__dataclass_fields__")
        is_whole = is_users and (is_dataclass or any(base.__module__ == "collections" for base in kind.__mro__))
        scopes = []
        if type(variables) is dict and id(variables) not in self.scopes:
            owner = self.recipe.attribute(place, "__dict__", f"vars({place.name})")
            owner = owner._replace(is_argument=place.is_argument and is_dataclass)
            locate: Callable[[str], Place] = partial(self._variable, owner, variables, f"{place.name}.")
            if is_users:
                places = unpack(self.recipe, owner, variables, lambda name: f"{place.name}.{name}")
                locate = partial(_relocated, self.recipe, dict(zip(variables, places, strict=True)), variables)
            scopes.append(self.scopes.setdefault(id(variables), Scope(owner, variables, ITEM, locate)))
            scopes[0].is_object = is_users
        slots = [n for base in kind.__mro__ for n, item in vars(base).items() if type(item) is MemberDescriptorType]
        if is_users and "__slots__" in dir(kind):
            found = {name: ATTRIBUTE.get(place.value, name) for name in slots}
            scopes.append(Scope(place, found, ATTRIBUTE, partial(self.recipe.attribute, place)))
        for scope in scopes:
            self._follow_attributes(scope, reflective=is_users)
            for name, item in scope.before.items():
                if is_whole or name == "__wrapped__" or (not is_users and type(item) in (FunctionType, partial)):
                    self._bind_variable(scope, name)

    def _follow_attributes(self, scope: Scope, *, reflective: bool) -> None:
        self._by_attribute.append((scope, reflective))
        self._bind_mentioned(scope, reflective)

    def _mention(self, attributes: set[str], *, reflective: bool = False) -> None:
        if attributes <= self._attributes and reflective <= self.is_reflective:
            return
        self._attributes |= attributes
        self.is_reflective |= reflective
        if self._bind_all_mentioned not in (self._tasks[-1] if self._tasks else None,):
            self._tasks.append(self._bind_all_mentioned)

    def _bind_all_mentioned(self) -> None:
        self._by_attribute = [pair for pair in self._by_attribute if pair[0].waiting]
        for scope, reflective in self._by_attribute[:]:
            self._bind_mentioned(scope, reflective)

    def _bind_mentioned(self, scope: Scope, reflective: bool) -> None:
        names = scope.waiting & self._attributes
        if reflective and self.is_reflective:
            names |= scope.waiting - _UNUSED_IN_STEPS
        for name in sorted(names, key=str):
            self._bind_variable(scope, name)

    def _bind_variable(self, scope: Scope, name: str) -> None:
        if name in scope.waiting:
            scope.waiting.remove(name)
            self._bind(scope.owner, name, scope.access, partial(scope.locate, name), name in self.stored)

    def _bind(self, owner: Place, key: str, access: Access, locate: Callable[[], Place], is_stored: bool) -> Binding:
        self.claims.check(owner.value, key)
        place = locate()
        binding = Binding(owner, key, access, place.value, place.value, is_stored)
        self.bindings.append(binding)
        binding.shown = self._enter(place)
        if is_stored or binding.shown is not binding.real:
            self.claims.take(owner.value, key)
        if binding.shown is not binding.real:
            binding.put(binding.shown)
        return binding


def _relocated(recipe: Recipe, places: dict[str, Place], variables: dict[str, Any], name: str) -> Place:
    """The place of an attribute, with what it holds now: another thread's stand-in may have left it since."""
    place = places[name]._replace(value=variables.get(name, ABSENT))
    recipe.examples[place.register] = place.value
    return place


def _is_data(item: Any) -> bool:
    return is_array(item) or isinstance(item, dict | list | deque)


def _holds_itself(items: Any) -> bool:
    return any(item is items for item in (items.values() if isinstance(items, dict) else items))


def _is_machinery(name: str, item: Any) -> bool:
    """Whether a class has it for Python's sake, as it has `__doc__` and the descriptors of its slots."""
    is_special = name.startswith("__") and name.endswith("__") and type(item) not in (FunctionType, staticmethod)
    return (is_special and name != "__call__") or name == "_abc_impl" or type(item).__name__.endswith("_descriptor")

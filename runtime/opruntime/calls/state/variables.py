"""The globals, closure cells and attributes that the user's code mentions, each bound to its stand-in."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

from opruntime.calls.guards.recipe import Place
from opruntime.calls.state import builtin_overrides
from opruntime.calls.state.bindings import (
    ATTRIBUTE,
    CLASS_ATTRIBUTE,
    CONTEXT,
    ITEM,
    Access,
    Binding,
    Claims,
    dict_of,
    value_in_context,
)
from opruntime.calls.state.code import Mentions, UserCode, mentions
from opruntime.calls.state.containers import Walker, unpack
from opruntime.jit._guard import ABSENT, Is, ReadCell

_COLLECTION_MODULES = ("collections", "weakref", "_weakrefset")  # their classes keep items in attributes
RECORD_MODULES = ("types", "argparse", "_thread", *_COLLECTION_MODULES)  # of namespaces, `local` and UserDict
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_ONLY_IF_NAMED = _CONSTRUCTORS | {"__repr__", "__str__", "__del__", "__init_subclass__", "__annotate_func__"}


class Scope:
    """The variables of one module, class or object. `locate` makes the place of one."""

    def __init__(self, owner: Place, variables: Any, access: Access, locate: Callable[[str], Place]) -> None:
        self.owner = owner
        self.variables = variables
        self.before = dict(variables)
        self.access = access
        self.locate = locate
        self.waiting = set(self.before)  # not bound yet
        self.bound: list[str] = []
        self.is_users = False  # reflection may reach all of it
        self.is_followed = False  # the step may reach it by attribute
        self.has_guarded_names = False


class Variables:
    def __init__(self, walker: Walker) -> None:
        self.user_code = UserCode()
        self.claims = Claims()
        self.mentioned = Mentions()  # by all the code so far
        self.bindings: list[Binding] = []
        self.scopes: dict[int, Scope] = {}
        self.overrides: list[tuple[dict[str, Any], str]] = []
        self._walker = walker
        self._recipe = walker.recipe
        self._by_attribute: list[Scope] = []
        self.cells: dict[int, Binding] = {}
        self._is_behind = False  # some attribute has been mentioned since the scopes were last gone through

    def of_function(self, place: Place) -> None:
        function = place.value
        module = str(function.__globals__.get("__name__"))
        is_users, is_ours = module in self.user_code, module.startswith("opruntime.")
        if is_users:
            self._of_users_function(place, overrides=not is_ours)
        elif module == "functools" and "registry" in vars(function):  # the implementations of a `singledispatch`
            self._walker.enter(self._recipe.derived(place, _implementations))
        for index, cell in enumerate(function.__closure__ or ()):
            name = function.__code__.co_freevars[index]
            if name != "__class__" and (is_users or is_ours or callable(ATTRIBUTE.get(cell, "cell_contents"))):
                self._of_cell(place, index, name, is_users and mentions(function.__code__).stores_cells)

    def _of_users_function(self, place: Place, *, overrides: bool) -> None:
        function = place.value
        names = mentions(function.__code__)
        self.mention(names)
        scope = self._module_scope(function.__globals__, "")
        reached = names.globals
        if not reached.isdisjoint(("globals", "eval", "exec")):
            reached = reached | {name for name in scope.before if not str(name).startswith("__")}
        for name in sorted(reached, key=str):
            self._bind_variable(scope, name)
        for name in sorted(names.globals - scope.before.keys() - names.stored - function.__builtins__.keys()):
            self.guard_absent(scope, name)
        if overrides:
            self.overrides += builtin_overrides.install(function.__globals__, names)
        finds_own_module = "sys" in names.globals and "modules" in names.attributes
        for name in sorted(names.imports | ({str(function.__module__)} if finds_own_module else set())):
            if name in sys.modules and name in self.user_code:
                self._walker.enter(self._recipe.constant(sys.modules[name], name))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                self._bind(place, name, ATTRIBUTE, partial(self._recipe.attribute, place, name))
        if vars(function) or function.__name__ in (*names.globals, *function.__code__.co_freevars):
            self.of_object(place, is_users=False)

    def _of_cell(self, function: Place, index: int, name: str, is_stored: bool) -> None:
        cell = function.value.__closure__[index]
        self.claims.check(cell, "cell_contents")
        contents = self._recipe.child(function, index, name, ATTRIBUTE.get(cell, "cell_contents"))
        owner = self._recipe.child(function, name, f"the variable {name}", cell)
        self._recipe.guard.steps.append(ReadCell(function.register, index, contents.register))
        if id(cell) in self.cells:
            self._recipe.same(owner, self.cells[id(cell)].owner)
        else:
            self.cells[id(cell)] = self._bind(owner, "cell_contents", ATTRIBUTE, lambda: contents)
        if is_stored:
            self.cells[id(cell)].is_stored = True

    def of_module(self, place: Place) -> None:
        if place.value.__name__ in self.user_code:
            self._follow(self._module_scope(vars(place.value), f"{place.name}."))

    def _module_scope(self, variables: dict[str, Any], prefix: str) -> Scope:
        if id(variables) not in self.scopes:
            owner = self._recipe.constant(variables, "globals()")
            scope = Scope(owner, variables, ITEM, partial(self._locate, owner, prefix))
            scope.waiting -= builtin_overrides.names_in(scope.before)
            self.scopes[id(variables)] = scope
        return self.scopes[id(variables)]

    def _locate(self, variables: Place, prefix: str, name: str) -> Place:
        return self._recipe.item(variables, name, variables.value.get(name, ABSENT), prefix + name)

    def of_class(self, kind: type, *, constructed: bool = False) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            if base.__module__ not in self.user_code:
                continue
            if id(base) not in self.scopes:
                variables = self._recipe.constant(vars(base), base.__name__)._replace(key=id(base))
                locate = partial(self._locate, variables, f"{base.__name__}.")
                owner = self._recipe.constant(base, base.__name__)
                scope = self.scopes[id(base)] = Scope(owner, vars(base), CLASS_ATTRIBUTE, locate)
                scope.waiting -= {name for name, item in scope.before.items() if _is_machinery(name, item)}
                scope.is_users = True
                self._follow(scope)
                for name in sorted(scope.waiting - _ONLY_IF_NAMED):
                    if name.startswith("__"):  # operators and the like run without being named
                        self._bind_variable(scope, name)
            for name in sorted(_CONSTRUCTORS if constructed else ()):
                self._bind_variable(self.scopes[id(base)], name)

    @contextmanager
    def real_values(self) -> Iterator[None]:
        """Takes the stand-ins out for a while."""
        swapped = [b for b in self.bindings if b.shown is not b.real and b.current() is b.shown]
        for binding in swapped:
            binding.put(binding.real)
        try:
            yield
        finally:
            for binding in swapped:
                binding.put(binding.shown)

    def guard_absences(self) -> None:
        """A class must go on lacking what it inherits, and any owner what `hasattr` or `getattr` may not have found."""
        for scope in [scope for scope in self.scopes.values() if scope.is_followed and not scope.has_guarded_names]:
            for name in sorted(self.mentioned.probed - self.mentioned.stored - scope.before.keys()):
                self.guard_absent(scope, name)
        classes = [scope for scope in self.scopes.values() if scope.access is CLASS_ATTRIBUTE]
        for scope in classes:
            bases = [self.scopes[id(base)] for base in scope.owner.value.__mro__[1:] if id(base) in self.scopes]
            for name in sorted({name for base in bases for name in base.bound} - scope.before.keys()):
                self.guard_absent(scope, name)

    def guard_absent(self, scope: Scope, name: str) -> None:
        place = scope.locate(name)._replace(value=ABSENT)
        self._recipe.guard.check(Is(place.register, ABSENT), place)

    def of_object(self, place: Place, *, is_users: bool) -> None:
        """A library's object shows only the public attributes that are mentioned, and the functions that it wraps."""
        kind, variables = type(place.value), dict_of(place.value)
        is_dataclass = is_users and hasattr(kind, "__dataclass_fields__")
        # Code that is not looked into reads all the attributes of these.
        is_whole = is_dataclass or (is_users and any(base.__module__ in _COLLECTION_MODULES for base in kind.__mro__))
        scopes = []
        if type(variables) is dict and id(variables) not in self.scopes:
            owner = self._recipe.attribute(place, "__dict__", f"vars({place.name})")
            owner = owner._replace(is_argument=place.is_argument and is_dataclass)
            scope = Scope(owner, variables, ITEM, partial(self._locate, owner, f"{place.name}."))
            if is_users:
                places = unpack(self._recipe, owner, variables, lambda name: f"{place.name}.{name}")
                scope.locate = partial(self._unpacked, dict(zip(variables, places, strict=True)), variables)
                scope.has_guarded_names = True
            scopes.append(self.scopes.setdefault(id(variables), scope))
        if is_users and (slots := slots_of(place.value)):
            scopes.append(Scope(place, slots, ATTRIBUTE, partial(self._slot, place, is_dataclass)))
        for scope in scopes:
            scope.is_users = is_users
            for name, item in scope.before.items():
                if is_whole or name == "__wrapped__" or (not is_users and self._may_run_user_code(item)):
                    self._bind_variable(scope, name)
                elif not is_users and str(name).startswith("_"):
                    scope.waiting.discard(name)
            self._follow(scope)

    def _may_run_user_code(self, item: Any) -> bool:
        if type(item) is MethodType:
            return getattr(item, "__module__", "builtins") in self.user_code
        return type(item) in (FunctionType, partial) or (callable(item) and type(item).__module__ in self.user_code)

    def of_context_variable(self, place: Place) -> None:
        contents = partial(self._recipe.derived, place, value_in_context, f"{place.name}.get()")
        self._bind(place, "value", CONTEXT, contents).is_stored = True

    def _unpacked(self, places: dict[str, Place], variables: dict[str, Any], name: str) -> Place:
        """With what the attribute holds now, since another thread's stand-in may have left it meanwhile."""
        place = places[name]._replace(value=variables.get(name, ABSENT))
        self._recipe.examples[place.register] = place.value
        return place

    def _slot(self, owner: Place, is_field: bool, name: str) -> Place:
        return self._recipe.attribute(owner, name)._replace(is_argument=owner.is_argument and is_field)

    def mention(self, names: Mentions) -> None:
        if self.mentioned.absorb(names) and not self._is_behind:
            self._is_behind = True
            self._walker.later(self._catch_up)

    def _follow(self, scope: Scope) -> None:
        scope.is_followed = True
        self._by_attribute.append(scope)
        self._bind_mentioned(scope)

    def _catch_up(self) -> None:
        self._is_behind = False
        self._by_attribute = [scope for scope in self._by_attribute if scope.waiting]
        for scope in self._by_attribute[:]:
            self._bind_mentioned(scope)

    def _bind_mentioned(self, scope: Scope) -> None:
        names = scope.waiting & self.mentioned.attributes
        if scope.is_users and self.mentioned.is_reflective:
            names |= scope.waiting - _ONLY_IF_NAMED
        if scope.access is CLASS_ATTRIBUTE and self.mentioned.may_construct:
            names |= _CONSTRUCTORS
        for name in sorted(names, key=str):
            self._bind_variable(scope, name)

    def _bind_variable(self, scope: Scope, name: str) -> None:
        if name in scope.waiting:
            scope.waiting.remove(name)
            scope.bound.append(name)
            self._bind(scope.owner, name, scope.access, partial(scope.locate, name))

    def _bind(self, owner: Place, key: str, access: Access, locate: Callable[[], Place]) -> Binding:
        self.claims.check(owner.value, key)
        place = locate()
        binding = Binding(owner, key, access, place.value, place.value)
        self.bindings.append(binding)
        binding.shown = self._walker.enter(place)
        if binding.shown is not binding.real or key in self.mentioned.stored:
            self.claims.take(owner.value, key)
        if binding.shown is not binding.real:
            binding.put(binding.shown)
        return binding


def _implementations(dispatcher: Any) -> tuple[Any, ...]:
    return tuple(dispatcher.registry.values())


def slots_of(item: Any) -> dict[str, Any]:
    """What each of the `__slots__` holds, which may be ABSENT."""
    classes = [base for base in type(item).__mro__ if "__slots__" in vars(base)]
    names = [name for base in classes for name, slot in vars(base).items() if type(slot) is MemberDescriptorType]
    return {name: ATTRIBUTE.get(item, name) for name in names}


def _is_machinery(name: str, item: Any) -> bool:
    """Whether a class has it for Python's sake, as it has `__doc__` and the descriptors of its slots."""
    is_special = name.startswith("__") and name.endswith("__") and not callable(item)
    return is_special or name == "_abc_impl" or type(item).__name__.endswith(("_descriptor", "_tuplegetter"))

"""What a step changed in the variables and containers that it reached, taken out of them to be done on each call."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opruntime._guard import ABSENT, Is
from opruntime.calls.bindings import ITEM, Access, Binding, Claims
from opruntime.calls.containers import Container, is_same, refill
from opruntime.calls.interception import original_of
from opruntime.calls.recipe import Place
from opruntime.calls.walk import Scope, Walk
from opruntime.primitives.dispatch import Context
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import is_tensor


class Change(NamedTuple):
    """Each call ends with `function(what owner holds, *operands)`. `replaces` is the value that goes."""

    function: Callable[..., Any]
    owner: Place
    operands: tuple[Any, ...]
    replaces: Any = None


def close(walk: Walk) -> list[Change]:
    """Put everything back as it was before the trace, and return what the step had changed."""
    with Claims.lock:
        try:
            walk.is_open = False
            for scope in walk.scopes.values():
                walk.bindings += _unforeseen(walk, scope)
            changes = [change for binding in walk.bindings for change in _rebinding(binding)]
            changes += [change for container in walk.containers for change in _edits(container)]
        finally:
            _restore(walk)
    return changes


def _restore(walk: Walk) -> None:
    for binding in reversed(walk.bindings):
        current = binding.current()
        if current is not binding.real and (current is binding.shown or _is_the_steps(binding, current)):
            binding.put(binding.real)
    for scope in walk.scopes.values():
        if scope.is_object and scope.before.keys() == scope.variables.keys() and list(scope.before) != list(scope.variables):
            refill(scope.variables, {name: scope.variables[name] for name in scope.before})  # one was deleted
    for container in walk.containers:
        container.restore()
        if container.given is None and container.appended:
            container.real.extend(map(_logged, container.appended))
    walk.claims.release()


def _logged(item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)(map(_logged, item))
    return Context().decide(item.expr) if type(item) is Symbolic and not item.expr.late else original_of(item)


def _is_traced(item: Any) -> bool:
    return type(item) is Symbolic or is_tensor(item)


def _is_the_steps(binding: Binding, current: Any) -> bool:
    return binding.is_stored or _is_traced(current)


def _unforeseen(walk: Walk, scope: Scope) -> Iterator[Binding]:
    """The variables that the step made."""
    for name, current in list(scope.variables.items()):
        is_new = name not in scope.before
        if is_new and (scope.is_object or name in walk.stored):
            if not scope.is_object:  # an object's guard covers all its names
                place = scope.locate(name)._replace(value=ABSENT)
                walk.recipe.guard.check(Is(place.register, ABSENT), place)
            yield Binding(scope.owner, name, scope.access, ABSENT, ABSENT, is_stored=True)
        elif scope.is_object and name in scope.waiting and current is not scope.before[name] and _is_traced(current):
            yield Binding(scope.owner, name, scope.access, scope.before[name], scope.before[name], is_stored=True)


def _rebinding(binding: Binding) -> Iterator[Change]:
    current = binding.current()
    if current is not binding.shown and _is_the_steps(binding, current):
        yield _put(binding.access, binding.owner, binding.key, current, binding.real)


def _put(access: Access, owner: Place, key: Any, value: Any, replaces: Any) -> Change:
    if value is ABSENT:
        return Change(access.delete, owner, (key,))
    return Change(access.set, owner, (key, value), replaces)


def _edits(container: Container) -> Iterator[Change]:
    given, place = container.given, container.place
    if given is None or container.base is tuple:
        return
    now = container.items_of(container.shown)
    if is_same(given, now):
        return
    if container.base is not dict and len(now) == len(given):
        for index, (old, new) in enumerate(zip(given, now, strict=True)):
            if new is not old:
                yield Change(operator.setitem, place, (index, new), container.before[index])
    elif container.base is dict and list(now) == [*(key for key in given if key in now), *(k for k in now if k not in given)]:
        for key in {**given, **now}:
            if now.get(key, ABSENT) is not given.get(key, ABSENT):
                yield _put(ITEM, place, key, now.get(key, ABSENT), container.before.get(key))
    else:
        yield Change(refill, place, (now,))

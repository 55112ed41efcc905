"""What a step changed in the variables and containers that it reached, taken out of them to be done on each call."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opruntime.calls.guards.recipe import Place
from opruntime.calls.interception.modules import original_of
from opruntime.calls.state import builtin_overrides
from opruntime.calls.state.bindings import ITEM, Access, Binding, Claims
from opruntime.calls.state.code import Mentions
from opruntime.calls.state.containers import Container, refill
from opruntime.calls.state.variables import Scope, Variables
from opruntime.calls.state.walk import Walk
from opruntime.jit._guard import ABSENT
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
    variables = walk.variables
    with Claims.lock:
        try:
            walk.is_open = False
            builtin_overrides.remove(variables.overrides)
            for scope in variables.scopes.values():
                variables.bindings += _unforeseen(variables, scope)
            changes = [
                _put(binding.access, binding.owner, binding.key, binding.current(), binding.real)
                for binding in variables.bindings
                if _was_rebound(binding, variables.mentioned)
            ]
            changes += [Change(refill, at, (copy.copy(at.value),)) for at, old in walk.snapshots if at.value != old]
            return changes + [change for container in walk.containers for change in _edits(container)]
        finally:
            _restore(walk)


def _restore(walk: Walk) -> None:
    variables = walk.variables
    for binding in reversed(variables.bindings):
        current = binding.current()
        if current is not binding.real and (current is binding.shown or _was_rebound(binding, variables.mentioned)):
            binding.put(binding.real)
    for scope in variables.scopes.values():
        now = scope.variables
        if scope.has_guarded_names and scope.before.keys() == now.keys() and list(scope.before) != list(now):
            refill(now, {name: now[name] for name in scope.before})  # one was deleted, and came back last
    for place, before in walk.snapshots:
        if place.value != before:
            refill(place.value, before)
    for container in walk.containers:
        container.restore()
        if container.given is None and container.appended and container.is_log:
            container.real.extend(map(_logged, container.appended))
    variables.claims.release()


def _logged(item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)(map(_logged, item))
    if type(item) is dict:
        return {key: _logged(part) for key, part in item.items()}
    return Context().decide(item.expr) if type(item) is Symbolic and not item.expr.late else original_of(item)


def _is_traced(item: Any) -> bool:
    return type(item) is Symbolic or is_tensor(item)


def _was_rebound(binding: Binding, mentioned: Mentions) -> bool:
    """Whether the step changed it. A change that the step's code could not have made is another thread's."""
    current = binding.current()
    may_store = binding.is_stored or binding.key in mentioned.stored or mentioned.is_reflective
    return current is not binding.shown and (may_store or _is_traced(current))


def _unforeseen(variables: Variables, scope: Scope) -> Iterator[Binding]:
    """The variables that the step made, and those that code which was not looked into gave a traced value."""
    overrides = builtin_overrides.names_in(scope.variables)
    for name, current in list(scope.variables.items()):
        before = scope.before.get(name, ABSENT)
        if current is before or name in overrides:
            continue
        if scope.has_guarded_names and (before is ABSENT or (name in scope.waiting and _is_traced(current))):
            yield Binding(scope.owner, name, scope.access, before, before, is_stored=True)
        elif before is ABSENT and name in variables.mentioned.stored:
            variables.guard_absent(scope, name)
            yield Binding(scope.owner, name, scope.access, ABSENT, ABSENT)


def _put(access: Access, owner: Place, key: Any, value: Any, replaces: Any) -> Change:
    if value is ABSENT:
        return Change(access.delete, owner, (key,))
    return Change(access.set, owner, (key, value), replaces)


def _edits(container: Container) -> Iterator[Change]:
    given, place = container.given, container.place
    if not container.is_changed():
        return
    if given is None:
        yield Change(container.base.extend, place, (tuple(container.appended),))
        return
    now = container.items_of(container.shown)
    if container.base is not dict and len(now) == len(given):
        for index, (old, new) in enumerate(zip(given, now, strict=True)):
            if new is not old:
                yield Change(operator.setitem, place, (index, new), container.before[index])
    elif container.base is dict and list(now) == [key for key in {**given, **now} if key in now]:
        for key in {**given, **now}:
            if now.get(key, ABSENT) is not given.get(key, ABSENT):
                yield _put(ITEM, place, key, now.get(key, ABSENT), container.before.get(key))
    else:
        yield Change(refill, place, (now,))

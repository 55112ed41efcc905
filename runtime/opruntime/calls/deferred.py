"""Checks on the functions that do not run at their place in each call: branches, bodies, kernels and gradient rules."""

from inspect import ismodule
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from opruntime.calls.call_trace import CallTrace
from opruntime.calls.state.code import mentions
from opruntime.calls.state.containers import is_watched
from opruntime.calls.state.reach import Reach
from opruntime.calls.state.variables import Variables
from opruntime.calls.state.walk import Walk
from opruntime.errors import trace_error
from opruntime.jit._guard import ABSENT, is_equal
from opruntime.ops.host.draws_streams import is_generator
from opruntime.tracing.eager import array_of, is_eager
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import is_tensor


def call_without_rebinding(variables: Variables, function: Any, arguments: tuple[Any, ...], outer: Any) -> Any:
    """`function(*arguments)`, which may rebind nothing that it or `outer` leads to.

    Python would do that once, whatever the condition.
    """
    reach = Reach(variables, [("", function), ("an operand", outer)])
    for name in reach.iterators:
        problem = f"A branch or a loop's body uses the iterator {name}, which would not follow the condition"
        raise trace_error(problem, "Take its items beforehand.")
    result = function(*arguments)
    stand_ins = {(id(binding.real), id(binding.shown)) for binding in variables.bindings}  # some are put in late
    for spell, read, before in reach.snapshots:
        after = read()
        for key in before | after:
            old, new = before.get(key, ABSENT), after.get(key, ABSENT)
            is_same = new is old or (type(old) in (int, float) and is_equal(old, new))
            if not is_same and (id(old), id(new)) not in stand_ins:
                problem = f"A branch or a loop's body changes {spell(key)}, which would not follow the condition"
                raise trace_error(problem, "Return the new value, or write into an array: x[...] = value.")
    return result


def refuse_stale_reads(trace: CallTrace, walk: Walk, name: str, kernel: Any) -> None:
    """A Python kernel runs on the real state, in which nothing that the step has done so far can be seen."""
    variables = walk.variables
    changed = {id(source.place.value) for source in trace.sources.values() if source.is_written}
    changed |= {id(container.real) for container in walk.containers if container.is_changed()}
    rebound = {(b.variable, id(b.current())) for b in variables.bindings if b.current() is not b.shown}
    with variables.real_values():
        reach = Reach(variables, [("", kernel)])
    for spell, _, found in reach.snapshots:
        for key, item in found.items():
            item = array_of(item) if is_tensor(item) and is_eager(item) else item
            if is_tensor(item) or type(item) is Symbolic or id(item) in changed or (key, id(item)) in rebound:
                problem = f"The cpu kernel of {name} reads {spell(key)}, which the step computes or has changed"
                raise trace_error(problem, "Pass that to the op as an input.")


def reaches_state(trace: CallTrace, walk: Walk, roots: Any) -> bool:
    """Whether `roots` lead to anything that could differ between calls. It is asked once the stand-ins are gone."""
    variables = walk.variables
    reach = Reach(variables, [("", roots)])
    state = [place.value for place in walk.places.values() if not (callable(place.value) or ismodule(place.value))]
    state += [trace.recipe.examples[register] for register in trace.symbols.registers.values()]
    stored = {b.variable for b in variables.bindings if b.is_stored or b.key in variables.mentioned.stored}
    return (
        not reach.seen.keys().isdisjoint(map(id, state))
        or any(is_watched(item) or _may_draw(item) for item in reach.seen.values())
        or any(not stored.isdisjoint(found) for _, _, found in reach.snapshots)
    )


def _may_draw(item: Any) -> bool:
    if type(item) is FunctionType:
        return "random" in mentions(item.__code__).attributes | mentions(item.__code__).globals
    return type(item) in (MethodType, BuiltinMethodType) and is_generator(item.__self__)

"""`while_loop`. One subgraph holds the body and the next test."""

from collections.abc import Callable
from typing import Any

from opruntime.control_flow.loop_rules import loop
from opruntime.control_flow.regions import in_control_flow
from opruntime.ir.graph import Value
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.primitives.dispatch import is_tracing
from opruntime.primitives.elementwise import logical_not
from opruntime.transforms.carry import Carry, for_body
from opruntime.transforms.leaves import mismatch, truth_value


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any) -> Any:
    """Replace `init` with `body_fn` of it for as long as `cond_fn` of it is true, and return the last.

    `body_fn` must keep the structure, shapes and dtypes.
    """
    if not (callable(cond_fn) and callable(body_fn)):
        raise mismatch("while_loop: cond_fn and body_fn must be functions")
    if not is_tracing():
        while call_under_gradient(cond_fn, [init], {}):
            init = call_under_gradient(body_fn, [for_body(init)], {})
        return init

    def test(current: Any) -> Value:
        with in_control_flow():
            return truth_value("while_loop", call_under_gradient(cond_fn, [current], {}))

    def step(current: Any) -> Any:
        with in_control_flow():
            return call_under_gradient(body_fn, [for_body(current)], {})

    carry = Carry("while_loop", "body_fn", init, step)

    def iteration(starts: list[Value]) -> list[Value]:
        values = carry.next_values(step, starts)
        return [*values, test(carry.tree_of(values))]

    region, starts, (*ends, next_test) = carry.trace(iteration)
    first_test = test(carry.tree_of(starts))
    results = loop("rt.while_loop", region.nodes, first_test, starts, next_test, ends)
    return carry.finish(results, logical_not(first_test))

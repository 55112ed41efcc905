"""`custom_vjp`: a function with a gradient rule of the user's own."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.autodiff.tape import hidden_from
from opruntime.control_flow.marks import attach_rule
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import IDENTITY, full
from opruntime.tracing.eager import placed_like
from opruntime.tracing.tensor import Tensor, as_tensor, holds_numbers, is_tensor, read, wrap
from opruntime.transforms.gradients import argument_positions, as_cotangent, require_function

Function = Callable[..., Any]


def custom_vjp(fun: Function, nondiff_argnums: Sequence[int] = ()) -> Any:
    """`fun`, with a method `defvjp(fwd, bwd)` that gives it its gradient rule.

    `fwd` takes fun's arguments and returns `(output, residuals)`. `bwd` takes the arguments listed in
    `nondiff_argnums`, the residuals and the output's cotangent, and returns a tuple with a cotangent for
    each other argument. None stands for zero.
    """
    require_function(fun)
    name = getattr(fun, "__name__", "the function")
    forward: Function | None = None
    backward: Function | None = None

    def defvjp(fwd: Function, bwd: Function) -> None:
        nonlocal forward, backward
        if not (callable(fwd) and callable(bwd)):
            raise TypeError(f"the fwd and bwd of {name} must be functions")
        forward, backward = fwd, bwd

    @wraps(fun, updated=())
    def with_rule(*arguments: Any, **keywords: Any) -> Any:
        tape = _innermost_tape_of((arguments, keywords)) if state.tapes else None
        if tape is None:
            return fun(*arguments, **keywords)
        if forward is None or backward is None:
            raise TypeError(f"{name} has no gradient rule yet; call {name}.defvjp(fwd, bwd)")
        return _Rule(name, backward, _by_position(fun, arguments, keywords), nondiff_argnums).run(forward, tape)

    with_rule.defvjp = defvjp  # type: ignore[attr-defined]
    return with_rule


def _tracks(tape: Any, item: Any) -> bool:
    return is_tensor(item) and item._is_tracked_by(tape)


def _innermost_tape_of(arguments: Any) -> Any:
    leaves = trees.leaves(arguments)
    return next((tape for tape in reversed(state.tapes) if any(_tracks(tape, leaf) for leaf in leaves)), None)


def _by_position(function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """As in JAX, `fwd` gets the defaults too. Those of a ufunc, such as `out`, are not meant."""
    try:
        signature = None if isinstance(inspect.unwrap(function), np.ufunc) else inspect.signature(function)
    except ValueError:
        signature = None
    if signature is None:
        return _no_keywords(keywords) if keywords else arguments
    bound = signature.bind(*arguments, **keywords)
    given = set(bound.kwargs)
    bound.apply_defaults()
    return bound.args if given.isdisjoint(bound.kwargs) else _no_keywords(bound.kwargs)


def _no_keywords(keywords: dict[str, Any]) -> Any:
    raise TypeError(f"a custom_vjp function takes its arguments by position, and {', '.join(keywords)} has none")


class _Slot:
    """Stands in a tree for one of a node's values."""

    def __init__(self, place: int, tensor: Tensor) -> None:
        self.place, self.is_scalar = place, tensor._is_scalar


class _Rule(Primitive):
    """One call. Its operands are the tracked arguments, then `fwd`'s output, then the arrays that `bwd` is given.

    The tape does not see the arguments go into `fwd`, so it differentiates there only what `fwd` closes over.
    Outer tapes see nothing but `fwd` and `bwd` themselves.
    """

    foldable = False
    differentiates_complex = True

    def __init__(self, name: str, rule: Function, arguments: tuple[Any, ...], static: Sequence[int]) -> None:
        self.name, self._rule, self._arguments = name, rule, arguments
        self._static = sorted(argument_positions("nondiff_argnums", static, len(arguments)))
        self._dynamic = [position for position in range(len(arguments)) if position not in self._static]
        self._statics = [arguments[position] for position in self._static]
        self._paths: list[tuple[Any, ...]] = []  # of the tracked arguments, among bwd's results

    def run(self, forward: Function, tape: Any) -> Any:
        operands: list[Value] = []
        copies: list[Value] = []

        def primal(path: tuple[Any, ...], leaf: Any) -> Any:
            if path[0] in self._static or not _tracks(tape, leaf):
                return leaf
            self._paths.append((self._dynamic.index(path[0]), *path[1:]))
            operands.append(read(leaf))
            with hidden_from(tape):
                copies.append(apply(IDENTITY, (operands[-1],)))
            copy = wrap(copies[-1], scalar=leaf._is_scalar)
            copy._writeable = False  # a write would not reach the caller
            return copy

        def slot(leaf: Any) -> Any:
            if not holds_numbers(leaf):
                return leaf
            operands.append(read(tensor := as_tensor(leaf)))
            return _Slot(len(operands) - 1, tensor)

        def output(leaf: Any) -> Any:
            return wrap(next(outputs), scalar=leaf.is_scalar) if type(leaf) is _Slot else leaf

        pair = forward(*trees.map_with_paths(primal, vars(self).pop("_arguments")))
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"the fwd of {self.name} must return a pair (output, residuals)")
        self._output = trees.map_leaves(lambda x: slot(as_tensor(x) if hasattr(x, "dtype") else x), pair[0])
        self._first_residual = len(operands)
        self._residuals = trees.map_leaves(slot, pair[1])
        self._statics = list(map(slot, self._statics))
        self._count = len(operands)
        outputs = iter(attach_rule(self, tape, operands, copies, self._first_residual - len(copies)))
        return trees.map_leaves(output, self._output)

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return range(self._first_residual, self._count)

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        first = len(self._paths)
        present = next(cotangent for cotangent in cotangents if cotangent is not None)

        def seed(leaf: Any) -> Any:
            if type(leaf) is not _Slot:
                return None
            like = node.operands[leaf.place]
            value = cotangents[leaf.place - first] or full(like.shape, 0, like.dtype)
            return placed_like(wrap(value, scalar=leaf.is_scalar), (present, *node.operands[self._first_residual :]))

        def residual(leaf: Any) -> Any:
            return wrap(node.operands[leaf.place], scalar=leaf.is_scalar) if type(leaf) is _Slot else leaf

        seeds, residuals = trees.map_leaves(seed, self._output), trees.map_leaves(residual, self._residuals)
        found = self._rule(*map(residual, self._statics), residuals, seeds)
        if not isinstance(found, tuple | list) or len(found) != len(self._dynamic):
            needed = f"a tuple of {len(self._dynamic)}, with a cotangent for each argument"
            raise TypeError(f"the bwd of {self.name} must return {needed}")
        given = trees.leaves_by_path(tuple(found))
        passed = [*cotangents, *[None] * (self._count - self._first_residual)]
        return [self._term(given, p, node) if p < first else passed[p - first] for p in positions]

    def _term(self, given: dict[tuple[Any, ...], Any], position: int, node: Node) -> Value | None:
        path = self._paths[position]
        name = f"the result{trees.spell('', path)} of the bwd of {self.name}"
        if any(given.get(path[:length], True) is None for length in range(1, len(path) + 1)):
            return None
        if path not in given:
            raise TypeError(f"{name} is missing; each cotangent needs the structure of its argument")
        return as_cotangent(name, given[path], node.operands[position])

"""`jvp`, and the Jacobians: `vmap` of `jvp` or of `vjp` over a basis."""

from collections.abc import Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

from opruntime import models, trees
from opruntime.autodiff.tangents import TangentTape
from opruntime.control_flow.batching import example_of, for_all
from opruntime.control_flow.regions import Region
from opruntime.control_flow.staging import staged
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, product
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import BASIS, iota, mapped, moved, or_zeros, reshape, size_value, sliced
from opruntime.tracing.eager import placed_like
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, read, wrap
from opruntime.transforms.gradients import (
    Forward,
    Function,
    argument_positions,
    as_cotangent,
    is_differentiated,
    require_function,
)
from opruntime.transforms.mapping import vmap

Numbers = int | Sequence[int]


class _Pushforward(Forward):
    """A run in which each differentiated leaf, in order, has one of `tangents`."""

    tape: TangentTape

    def __init__(self, function: Function, has_aux: bool, tangents: Sequence[Any]) -> None:
        super().__init__(function, has_aux, TangentTape())
        self._tangents = tangents

    def _run(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        for source, tangent in zip(self.sources, self._tangents, strict=True):
            name = f"the tangent of {source.name()}"
            self.tape.seed(source.watched, None if tangent is None else as_cotangent(name, tangent, source.watched))
        return super()._run(arguments, keywords)

    def tangents_of(self, result: Any) -> Any:
        def tangent(path: trees.Path, leaf: Any) -> Any:
            if path not in self.outputs:
                return None
            value, primal = self.outputs[path], as_tensor(leaf)
            found = wrap(or_zeros(self.tape.tangent_of(value), value), scalar=primal._is_scalar)
            return placed_like(found, [read(primal)])

        return trees.map_with_paths(tangent, result)


def _differentiated(tree: Any) -> dict[trees.Path, Any]:
    return {path: leaf for path, leaf in models.leaves_by_path(tree).items() if is_differentiated(path, leaf)}


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), its derivative along tangents)`, and then `aux` with `has_aux`.

    `primals` and `tangents` are tuples of trees with one structure. A tangent of None stands for zero.
    """
    primals, tangents = state.context.opened(primals), state.context.opened(tangents)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp: primals and tangents must be tuples, with an entry for each argument")
    own, given = _differentiated(primals), models.leaves_by_path(tangents)
    for path in [*own, *_differentiated(tangents)]:
        if path not in own or not (path in given or any(given.get(path[:n], 0) is None for n in range(len(path)))):
            raise TypeError(f"jvp: primals and tangents differ in structure at {trees.spell('', path)}")
    forward = _Pushforward(fun, has_aux, [given.get(path) for path in own])
    result = forward.on_arguments(primals, {}, range(len(primals)))
    output, *aux = result if has_aux else (result,)
    return tuple(forward.handed_back((output, forward.tangents_of(output), *aux)))


def _basis(values: Sequence[Value]) -> tuple[list[Value], list[Size]]:
    """The rows of one identity matrix, cut into the shapes of `values`, and the row at which each begins."""
    starts: list[Size] = list(accumulate([product(value.shape) for value in values], initial=0))
    rows = reshape(iota(starts[-1]), (starts[-1], 1))
    parts = []
    for value, start in zip(values, starts, strict=False):
        part = ew.cast(ew.equal(rows, ew.add(iota(product(value.shape)), size_value(start))), value.dtype)
        parts.append(reshape(apply(BASIS, (part,)) if len(values) == 1 else part, (starts[-1], *value.shape)))
    return parts, starts


def _require_real(name: str, what: str, values: Sequence[Value]) -> None:
    for value in values:
        if value.dtype.kind in "biuc":
            raise TypeError(f"{name} needs real floating-point {what}, not {value.dtype}")


def _as_tensors(arguments: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    def converted(leaf: Any) -> Any:
        return state.context.argument(leaf) if is_array(leaf) and leaf.dtype.kind not in "OSUT" else leaf

    given = [state.context.opened(item) if at in positions else item for at, item in enumerate(arguments)]
    return [models.map_leaves(converted, item) if at in positions else item for at, item in enumerate(given)]


def _like_inputs(inputs: Sequence[Any], blocks: Sequence[Value], argnums: Numbers) -> Any:
    remaining = iter(blocks)

    def block(path: trees.Path, leaf: Any) -> Any:
        return wrap(next(remaining), scalar=True) if is_differentiated(path, leaf) else None

    found = tuple([models.map_with_paths(block, tree) for tree in inputs])
    return found if isinstance(argnums, Sequence) else found[0]


def jacfwd(fun: Function, argnums: Numbers = 0, has_aux: bool = False) -> Function:
    """A function that returns the Jacobian of `fun`, by forward mode: one pass for each element of the input.

    It has the structure of the output, and each leaf that of the arguments `argnums`. A block has the shape
    `output.shape + argument.shape`. With `has_aux`, `fun` returns `(output, aux)`, and this `(jacobian, aux)`.
    """
    require_function(fun)

    def columns(arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        positions = argument_positions("argnums", argnums, len(arguments))
        arguments = _as_tensors(arguments, positions)
        inputs = [arguments[position] for position in positions]
        values = [read(as_tensor(leaf)) for tree in inputs for leaf in _differentiated(tree).values()]
        _require_real("jacfwd", "arguments", values)
        basis, starts = _basis(values)
        aux: list[Any] = []

        def push(*tangents: Any) -> Any:
            forward = _Pushforward(fun, has_aux, tangents)
            result = forward.on_arguments(arguments, keywords, positions)
            output, *rest = result if has_aux else (result,)
            aux[:] = [models.map_leaves(lambda leaf: leaf, rest)]
            return forward.tangents_of(output), [
                leaf for leaf in models.leaves_by_path(aux).values() if is_tensor(leaf)
            ]

        def blocks(tangents: Any) -> Any:
            x = read(tangents)
            parts = [sliced(x, 0, start, product(value.shape)) for value, start in zip(values, starts, strict=False)]
            found = [
                reshape(moved(p, 0, x.ndim - 1), x.shape[1:] + v.shape) for p, v in zip(parts, values, strict=True)
            ]
            return _like_inputs(inputs, found, argnums)

        tangents, arrays = vmap(push, out_axes=(0, None))(*map(wrap, basis))
        jacobian = trees.map_leaves(lambda leaf: None if leaf is None else blocks(leaf), tangents)
        rest = models.map_leaves(lambda leaf: arrays.pop(0) if is_tensor(leaf) else leaf, aux[0])
        return (jacobian, *rest) if has_aux else jacobian

    @wraps(fun, updated=())
    def jacobian(*arguments: Any, **keywords: Any) -> Any:
        return staged(lambda: columns(arguments, keywords))

    return jacobian


def jacrev(fun: Function, argnums: Numbers = 0, has_aux: bool = False) -> Function:
    """As `jacfwd`, by reverse mode: one pass for each element of the output."""
    require_function(fun)

    def rows(arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        positions, forward = argument_positions("argnums", argnums, len(arguments)), Forward(fun, has_aux)
        result = forward.on_arguments(_as_tensors(arguments, positions), keywords, positions)
        outputs, watched = list(forward.outputs.values()), [source.watched for source in forward.sources]
        _require_real("jacrev", "results", outputs)
        basis, starts = _basis(outputs)
        examples, region = {example_of(part): part for part in basis}, Region()
        terms = region.derive(lambda: forward.tape.backward(list(zip(outputs, examples, strict=True)), watched))
        found = zip(for_all(region.nodes, terms, examples, starts[-1]), watched, strict=True)
        gradients, first_rows = (
            [mapped(x, own, starts[-1]) for x, own in found],
            dict(zip(forward.outputs, starts, strict=False)),
        )

        def blocks(path: trees.Path, leaf: Any) -> Any:
            if path not in first_rows:
                return None
            shape = forward.outputs[path].shape
            parts = [reshape(sliced(x, 0, first_rows[path], product(shape)), shape + x.shape[1:]) for x in gradients]
            return _like_inputs(forward.inputs, parts, argnums)

        jacobian = trees.map_with_paths(blocks, result[0] if has_aux else result)
        return (jacobian, result[1]) if has_aux else jacobian

    @wraps(fun, updated=())
    def jacobian(*arguments: Any, **keywords: Any) -> Any:
        return staged(lambda: rows(arguments, keywords))

    return jacobian


def hessian(fun: Function, argnums: Numbers = 0, has_aux: bool = False) -> Function:
    """A function that returns the second derivatives of `fun`: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)

"""`grad`, `value_and_grad`, `vjp` and `stop_gradient`."""

import reprlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.autodiff.tape import GradientTape, kept, outline
from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.primitives.dispatch import apply, literal, same_shape, shown, state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.views import STOP_GRADIENT, broadcast_to
from opruntime.tracing.eager import eager, plain
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, read, storage_of, wrap
from opruntime.transforms.objects import Twins
from opruntime.transforms.sources import Argument, Reached, Source

Function = Callable[..., Any]


def require_function(fun: Any) -> Function:
    if not callable(fun):
        raise TypeError(f"fun must be a function, not a {type(fun).__name__}")
    return fun


class Forward:
    """One run of a function under a tape. `inputs` is the tree of what is differentiated."""

    def __init__(self, function: Function, has_aux: bool, tape: GradientTape | None = None) -> None:
        self.function, self.has_aux = require_function(function), has_aux
        self.context = state.context
        self.tape = tape or GradientTape()
        self.sources: list[Source] = []
        self.optional: set[Source] = set()  # inside objects, whose gradient is None where the result does not use them

    def _among_threads(self) -> AbstractContextManager[None]:
        return self.tape.open_to_threads() if self.context is eager else nullcontext()

    def on_arguments(self, arguments: Sequence[Any], keywords: dict[str, Any], positions: Sequence[int]) -> Any:
        peers: list[Argument] = []
        self.tape.arguments = peers

        def primal(position: int, path: tuple[Any, ...], leaf: Any) -> Any:
            if not is_differentiated(path, leaf):
                return leaf
            peers.append(Argument(leaf, partial(_spelled, self.function, position, path), self.tape, peers))
            if models.is_inside_object(path):
                self.optional.add(peers[-1])
            return peers[-1].primal

        arguments = [self.context.opened(item) if at in positions else item for at, item in enumerate(arguments)]
        given = list(arguments)
        for position in positions:
            given[position] = models.map_with_paths(partial(primal, position), arguments[position])
        self.inputs = [arguments[position] for position in positions]
        if not peers:
            _refuse_objects_without_parameters(self.inputs)
        twins = []
        if self.optional:  # the function may change the objects, and the gradient is for what they were
            self.inputs = list(map(_without_settings, self.inputs))
            twins = [Twins(arguments[at], given[at], partial(_spelled, self.function, at)) for at in positions]
        self.sources += peers
        with self._among_threads():
            result = self._run(given, keywords)
        for argument in peers:
            argument.check()
        for twin in twins:
            twin.carry_back(self.handed_back)
        if self.tape.is_reverse and not self.tape.entries:
            others = [item for position, item in enumerate(arguments) if position not in positions]
            self._refuse_bypass(peers, trees.leaves((others, keywords)))
        return result

    def _refuse_bypass(self, peers: Sequence[Argument], others: Sequence[Any]) -> None:
        """A function that ignores its arguments, and reaches the same arrays another way, would get zeros."""
        if any(output.serial in self.tape.tracked for output in self.outputs.values()):
            return
        passed = [storage_of(item) for item in others if is_tensor(item)]
        for argument in peers:
            value = argument.storage.value
            is_meant = value.constant or argument.storage in passed or argument.original._is_tracked()
            if value.serial in self.tape.bypassed and not is_meant:
                problem = f"the function ignores {argument.name()} and reaches that array another way"
                raise ValueError(f"{problem}, so its gradient would be zero; use the argument, or give Tensors as wrt=")

    def on_tensors(self, arguments: Sequence[Any], keywords: dict[str, Any], wrt: Any) -> Any:
        self.inputs = [wrt]
        watching: dict[Any, Value] = {}
        with self._among_threads():
            for path, leaf in models.leaves_by_path(wrt).items():
                if is_differentiated(path, leaf):
                    self.sources.append(Reached(leaf, partial(trees.spell, "wrt", path), self.tape, watching))
                    if models.is_inside_object(path):
                        self.optional.add(self.sources[-1])
            if not self.sources:
                _refuse_objects_without_parameters(wrt)
            if self.optional:
                self.inputs = [_without_settings(wrt)]
            return self._run(arguments, keywords)

    def _run(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The function's result. `outputs` gets the value of each of its differentiable leaves."""
        outer_tapes = state.tapes
        try:
            with self.tape:
                result = call_under_gradient(self.function, arguments, keywords)
                if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                    raise TypeError(f"has_aux=True needs a pair (output, aux), not a {result.__class__.__name__}")
                found = trees.leaves_by_path(result[0] if self.has_aux else result)
                self.outputs = {path: outline(read(as_tensor(x))) for path, x in found.items() if _is_numeric(x)}
        except KeyboardInterrupt:  # it may have cut short the entering or the leaving
            state.tapes = outer_tapes
            raise
        except Exception:
            if self.tape.refusal is None:
                raise
        finally:
            for source in self.sources:
                source.finish()
        if self.tape.refusal is not None:
            raise self.tape.refusal
        return tuple(result) if self.has_aux else result

    def is_in_reach(self) -> bool:
        """Whether the current context can use the values on the tape."""
        if state.context is self.context:
            return True
        from opruntime.control_flow.regions import is_within  # most steps never load it

        return state.context.is_for_one_call if self.context is eager else is_within(self.context)

    def _keeps_tensors(self) -> bool:
        return state.context is not eager or bool(state.tapes)

    def handed_back(self, result: Any) -> Any:
        """The result in the kind of array that was differentiated."""
        if self._keeps_tensors() or any(source.is_tensor for source in self.sources):
            return result
        return trees.map_leaves(plain, result)

    def gradients(self, seeds: Sequence[tuple[Value, Value]], *, once: bool) -> Any:
        watched = [source.watched for source in self.sources]
        cotangents = self.tape.backward(seeds, watched, once=once, zeros=not self.optional)
        if self.optional and all(cotangent is None for cotangent in cotangents):
            problem = f"the result depends on no differentiated array, such as {self.sources[0].name()}"
            raise ValueError(f"{problem}; does the function use the object by another name?")
        found = [self._gradient(source, cotangents.pop()) for source in reversed(self.sources)]

        def gradient(path: tuple[Any, ...], leaf: Any) -> Any:
            return found.pop() if is_differentiated(path, leaf) else None

        return tuple([models.map_with_paths(gradient, tree) for tree in self.inputs])

    def _gradient(self, source: Source, cotangent: Value | None) -> Any:
        if cotangent is None:
            if source in self.optional:
                return None
            cotangent = broadcast_to(literal(0, source.watched.dtype), source.watched.shape)
        tensor = source.gradient(cotangent)
        return tensor if self._keeps_tensors() or source.is_tensor else plain(tensor)


def is_differentiated(path: tuple[Any, ...], leaf: Any) -> bool:
    if models.is_inside_object(path):
        return models.is_parameter(leaf)
    return type(leaf) is np.ndarray or not (leaf is None or models.is_object(leaf))


def _without_settings(tree: Any) -> Any:
    """A copy that the function cannot change: it may put arrays into a dict or a layer that has none yet."""
    return models.map_with_paths(lambda path, leaf: None if models.is_setting(path, leaf) else leaf, tree)


def _refuse_objects_without_parameters(tree: Any) -> None:
    for leaf in filter(models.is_object, trees.leaves(tree)):
        raise TypeError(f"the {type(leaf).__name__} to differentiate holds no writable floating-point array")


def _spelled(function: Function, position: int, path: tuple[Any, ...]) -> str:
    """As in `argument 0 (params['w'])`."""
    code = getattr(function, "__code__", None)
    names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    if position < len(names):
        return f"argument {position} ({trees.spell(names[position], path)})"
    return trees.spell(f"argument {position}", path)


def _is_numeric(item: Any) -> bool:
    return isinstance(item, Overrides | np.generic | float | int | complex) or is_array(item)


def argument_positions(name: str, given: int | Sequence[int], count: int) -> list[int]:
    """The non-negative positions that the option called `name` lists."""
    numbers = list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(number, int | np.integer) for number in numbers):
        raise TypeError(f"{name} must be an int or a sequence of ints, not {given!r}")
    if not all(-count <= number < count for number in numbers):
        problem = f"{name}={given} is out of range for a call with {count} positional arguments"
        raise TypeError(f"{problem}; keyword arguments do not count")
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{name}={given} names an argument twice")
    return positions


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] | None = None, has_aux: bool = False, *, wrt: Any = None
) -> Function:
    """A function that returns `fun`'s scalar result and its gradient.

    The gradient is with respect to the positional arguments `argnums` (by default the first), or else to
    `wrt`, a tree of Tensors that `fun` reaches in any way. With `has_aux`, `fun` returns `(loss, aux)`.
    """
    require_function(fun)
    if wrt is not None and argnums is not None:
        raise ValueError("give argnums or wrt, not both; wrt may list Tensors that are arguments too")
    numbers = 0 if argnums is None else argnums
    if not all(isinstance(n, int | np.integer) for n in (numbers if isinstance(numbers, Sequence) else [numbers])):
        problem = f"argnums must be an int or a sequence of ints, not {reprlib.repr(argnums)}"
        raise TypeError(f"{problem}; the function's arguments go in a second call, as in rt.grad(f)(x)")

    @wraps(fun, updated=())
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        forward = Forward(fun, has_aux)
        if wrt is None:
            result = forward.on_arguments(arguments, keywords, argument_positions("argnums", numbers, len(arguments)))
        else:
            result = forward.on_tensors(arguments, keywords, wrt)
        loss = _loss(forward, result[0] if has_aux else result)
        gradients = forward.gradients([(loss, literal(1, loss.dtype))], once=True)
        several = wrt is None and isinstance(numbers, Sequence)
        return forward.handed_back(result), gradients if several else gradients[0]

    return differentiated


def _loss(forward: Forward, result: Any) -> Value:
    function, value = forward.function, forward.outputs.get(())
    if forward.tape.was_read and issubclass(type(result), float) and not _is_literal(result, function):
        found = "a Python float, which carries no gradient; leave out item()"
    elif result is None:
        found = "None; is its return statement missing?"
    elif value is None:
        found = f"a {result.__class__.__name__}; use has_aux=True to return more, or rt.vjp"
    elif value.shape:
        found = f"shape {shown(value.shape)}; reduce it with sum() or mean(), or use rt.vjp"
    elif value.dtype.kind in "biuc":
        found = f"dtype {value.dtype}"
    else:
        return value
    name = getattr(function, "__name__", "the function")
    raise TypeError(f"grad needs a real floating-point scalar as the loss, but {name} returned {found}")


def _is_literal(number: float, function: Function) -> bool:
    """As in `return x if x.item() > 1 else 1.0`, whose gradient is rightly zero."""
    return number in (0, *getattr(getattr(function, "__code__", None), "co_consts", ()))


def grad(
    fun: Function, argnums: int | Sequence[int] | None = None, has_aux: bool = False, *, wrt: Any = None
) -> Function:
    """As `value_and_grad`, but the function returns the gradient alone, or `(gradient, aux)` with `has_aux`."""
    both = value_and_grad(fun, argnums, has_aux, wrt=wrt)

    @wraps(fun, updated=())
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        result, gradients = both(*arguments, **keywords)
        return (gradients, result[1]) if has_aux else gradients

    return differentiated


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pullback)`, and then `aux` with `has_aux`.

    `pullback(cotangent)` takes a tree like the output, and returns a tuple with a gradient for each primal.
    """
    forward = Forward(fun, has_aux)
    result = forward.on_arguments(primals, {}, range(len(primals)))

    def pullback(cotangent: Any) -> Any:
        if not forward.is_in_reach():
            problem = "The function that rt.vjp returned was called across the edge of a jitted step"
            raise trace_error(problem, "Call rt.vjp and its result in the same step.")
        return forward.gradients(matched("cotangent", cotangent, forward.outputs), once=False)

    result = forward.handed_back(result)
    return (result[0], pullback, result[1]) if has_aux else (result, pullback)


def matched(name: str, cotangents: Any, values: dict[tuple[Any, ...], Value]) -> list[tuple[Value, Value]]:
    """Each differentiable value with its cotangent, from a tree with the same paths. None stands for zero."""
    given = trees.leaves_by_path(cotangents)
    extra = [path for path, leaf in given.items() if path not in values and leaf is not None]
    missing = [path for path in values if not any(path[:n] in given for n in range(len(path) + 1))]
    if extra or missing:
        expected = ", ".join(trees.spell(name, path) for path in values)
        found = ", ".join(trees.spell(name, path) for path in given) or "nothing"
        raise TypeError(f"{name} has the wrong structure: expected arrays at {expected}, but got {found}")
    return [
        (value, as_cotangent(trees.spell(name, path), given[path], value))
        for path, value in values.items()
        if given.get(path) is not None and value.dtype.kind not in "biu"
    ]


def as_cotangent(name: str, item: Any, value: Value) -> Value:
    if not _is_numeric(item):
        raise TypeError(f"{name} must be an array, not a {type(item).__name__}")
    cotangent = read(as_tensor(item))
    if not same_shape(cotangent.shape, value.shape):
        raise ValueError(f"{name} has shape {shown(cotangent.shape)}, and must have shape {shown(value.shape)}")
    if cotangent.dtype.kind == "c" and value.dtype.kind != "c":
        raise TypeError(f"{name} has dtype {cotangent.dtype}, and must be real")
    return kept(cast(cotangent, value.dtype))


def stop_gradient(x: Any) -> Any:
    """`x`, an array or a tree of them, as a constant to every gradient that is being taken."""

    def stopped(leaf: Any) -> Any:
        return wrap(apply(STOP_GRADIENT, (read(leaf),)), scalar=leaf._is_scalar) if is_tensor(leaf) else leaf

    return models.map_leaves(stopped, x)

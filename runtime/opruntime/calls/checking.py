"""OPRUNTIME_CHECK=1: each call also runs the plain function, from the same state, and the two must agree."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.calls.entries import enter_call
from opruntime.calls.guards.recipe import Place, Recipe
from opruntime.calls.state.bindings import Busy
from opruntime.calls.state.changes import close
from opruntime.calls.state.containers import refill
from opruntime.calls.state.walk import Walk
from opruntime.errors import at_line, user_line
from opruntime.ops.host import draws_streams
from opruntime.tracing import random_state
from opruntime.tracing.eager import array_of, is_eager
from opruntime.tracing.tensor import is_array, is_tensor, on_host

_TOLERANCES = {2: 3e-2, 4: 1e-3, 8: 1e-7}  # by the bytes of the narrowest float that the call has in sight


def checked_call(
    function: Callable[..., Any], run: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """`run(arguments, keywords)`, the compiled call. Raises `AssertionError` at its first difference."""
    name = getattr(function, "__name__", "the step")
    before = _State.of(function, arguments, keywords)
    failure = None
    try:
        with np.errstate(all="ignore"):
            wanted = _outcome(function(*arguments, **keywords), _State.of(function, arguments, keywords))
    except Exception as error:
        failure = error
    finally:
        before.restore()
    result = run(arguments, keywords)
    if failure is not None:
        raise AssertionError(f"OPRUNTIME_CHECK: plain {name} raises {failure!r}, but jit does not") from failure
    found = _outcome(result, _State.of(function, arguments, keywords))
    widths = [
        np.finfo(x.dtype).bits // 8 for x in wanted.values() if isinstance(x, np.ndarray) and x.dtype.kind in "fc"
    ]
    tolerance = _TOLERANCES[min([8, *widths])]
    for place in wanted:
        # A log grows only while tracing, so state is compared where both have it.
        if place in found or place.startswith("the result"):
            difference = _difference(found.get(place, "nothing"), wanted[place], tolerance)
            if difference:
                raise AssertionError(at_line(f"OPRUNTIME_CHECK: in {name}, {place} {difference}", user_line()))
    return result


def _outcome(result: Any, state: "_State") -> dict[str, Any]:
    leaves = trees.leaves_by_path(result)
    return {trees.spell("the result", path): _copied(leaf) for path, leaf in leaves.items()} | state.values


def _copied(item: Any) -> Any:
    if is_tensor(item):
        item = array_of(item)
    return np.array(on_host(item)) if is_array(item) or isinstance(item, np.generic | int | float | complex) else item


def _difference(found: Any, wanted: Any, tolerance: float) -> str | None:
    if isinstance(wanted, _GeneratorState):
        return None if draws_streams.same_state(found.state, wanted.state) else "is left in another state under jit"
    if not (isinstance(found, np.ndarray) and isinstance(wanted, np.ndarray)):
        is_same = type(found) is type(wanted) and (not isinstance(wanted, str) or found == wanted)
        return None if is_same else f"is {found!r} under jit, but {wanted!r} without"
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"is {found.dtype}{list(found.shape)} under jit, but {wanted.dtype}{list(wanted.shape)} without"
    if wanted.dtype.kind in "fc":
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        differs = ~np.isclose(found, wanted, tolerance, tolerance * max(scale, 1e-3) / 10, equal_nan=True)
    else:
        differs = np.asarray(wanted.dtype.kind in "biu" and found != wanted)
    if not differs.any():
        return None
    index = tuple(np.argwhere(differs)[0].tolist())
    where = f" at {list(index)}, the first of {differs.sum()} differences," if index else ""
    return f"is {found[index]}{where} under jit, but {wanted[index]} without"


class _GeneratorState:
    def __init__(self, generator: Any) -> None:
        self.generator, self.state = generator, draws_streams.state_of(generator)


class _State:
    """Copies of all that a call can reach, by name. To the walk it is `Leaves` that stand in for nothing."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.recipe = Recipe(arguments, keywords)
        self.values: dict[str, Any] = {}
        self._random_state = random_state.snapshot()
        self._arrays: list[tuple[Any, Any]] = []
        self._walk = walk = Walk(self, set())
        try:
            enter_call(walk, function, arguments, keywords)
            for memo in walk.singletons:  # these lists grow meanwhile
                with suppress(Exception):  # the step may never call it
                    walk.enter(self.recipe.derived(memo, operator.call, f"{memo.name}()"))
            for container in walk.containers:
                container.open()
        finally:
            close(walk)
        scopes = walk.variables.scopes.values()
        self._objects = [(scope.variables, dict(scope.variables)) for scope in scopes if scope.has_guarded_names]
        reached = {place.name: getattr(place.value, "__self__", place.value) for place in walk.places.values()}
        for name, item in [*draws_streams.global_generators().items(), *reached.items()]:
            if draws_streams.is_generator(item) and draws_streams.state_of(item) is not None:
                self.values[f"the generator {name}"] = _GeneratorState(item)

    @classmethod
    def of(cls, *call: Any) -> "_State":
        while True:
            try:
                return cls(*call)
            except Busy as busy:
                busy.finished.wait()

    def number(self, place: Place) -> Any:
        self.values[place.name] = _copied(place.value)
        return place.value

    numpy_scalar = number

    def generator(self, place: Place) -> Any:
        return place.value

    def array(self, place: Place) -> Any:
        array = array_of(place.value) if is_tensor(place.value) else place.value
        if getattr(array.flags, "writeable", True):
            self._arrays.append((array, array.copy()))
        return self.number(place)

    def tensor(self, place: Place) -> Any:
        return self.array(place) if is_eager(place.value) else place.value

    def restore(self) -> None:
        random_state.reset(self._random_state)
        for array, contents in self._arrays:
            array[...] = contents
        for variables, items in self._objects:
            refill(variables, items)
        for binding in self._walk.variables.bindings:
            if binding.current() is not binding.real:
                binding.put(binding.real)
        for container in self._walk.containers:
            if container.base is not tuple:
                refill(container.real, container.before)
        for place, before in self._walk.snapshots:
            refill(place.value, before)
        for saved in self.values.values():
            if isinstance(saved, _GeneratorState):
                draws_streams.restore(saved.generator, saved.state)

"""Random draws. Each is a check that calls the user's own generator, whose state is put back if the block misses."""

import copy
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.jit import polyfills
from opruntime.jit._generators import SavedState
from opruntime.jit.containers import items, real_type
from opruntime.jit.operands import for_check, leave_to_numpy
from opruntime.jit.places import Place, Stop
from opruntime.jit.tracer import Tracer
from opruntime.ops.shape_arguments import one_axis
from opruntime.tracing.tensor import Tensor

_LEFT_TO_THE_HOST = ("shuffle", "seed", "spawn", "get_state", "set_state", "getstate", "setstate")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SEEDED = ("default_rng", "Generator", "RandomState", "SeedSequence", *_BIT_GENERATORS)


def is_generator(kind: type) -> bool:
    return kind is random.Random or (kind.__name__ in ("Generator", "RandomState") and kind.__module__[:6] == "numpy.")


def is_seeding(function: Any) -> bool:
    module = sys.modules.get("numpy.random")
    name = getattr(function, "__name__", None)
    return function is random.Random or (name in _SEEDED and getattr(module, name, None) is function)


def seeded(t: Tracer, make: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A new generator, which each call makes afresh."""

    def seed(item: Any) -> Place:
        item = t.value(item)
        is_source = type(item) is Place and real_type(item).__module__.startswith("numpy.random")
        return item if is_source else for_check(t, item)

    return t.derived(make, [seed(item) for item in (*arguments, *keywords.values())], tuple(keywords))


def draw(t: Tracer, generator: Place, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    kind = real_type(generator)
    first = t.value(arguments[0]) if arguments else None
    if name in ("shuffle", "permutation") and type(first) is Tensor and first.ndim and kind is not random.Random:
        return _reordered(t, generator, name, first, *arguments[1:], **keywords)
    if name == "choice" and kind is random.Random and real_type(first) in (list, tuple):
        return t.call(polyfills.choice, [generator, first])
    if kind is random.Random and _holds_objects(t, first):
        raise Stop(f"random.{name} of objects")  # a check would pick from copies
    has_out = "out" in keywords or (
        name.startswith(("random", "standard_")) and type(t.value([0, *arguments][-1])) is Tensor and len(arguments) > 2
    )
    if name in _LEFT_TO_THE_HOST or has_out:
        raise Stop(f"random.{name}")
    if kind is not random.Random:
        leave_to_numpy(t, getattr(kind, name), [generator, *arguments], keywords)
    places = [for_check(t, item) for item in (*arguments, *keywords.values())]
    t.changing(generator)
    if generator not in t.generators:
        saved = t.derived(SavedState, [generator])
        t.generators[generator] = copy.deepcopy(generator.value, t.copies), saved.register
    t.is_undone = False
    twin = Place(generator.register, t.generators[generator][0], generator.name, generator.key)
    drawn = t.derived(getattr(kind, name), [twin, *places], tuple(keywords))
    drawn.is_unsteady = True
    t.state_reads += 1
    return drawn


def _holds_objects(t: Tracer, population: Any) -> bool:
    if real_type(population) in (list, tuple):
        return not all(issubclass(t.type_of(part), int | float | str | np.generic) for part in items(t, population))
    return type(population) is Tensor and population.ndim > 1


def _reordered(t: Tracer, generator: Place, name: str, x: Tensor, axis: Any = 0) -> Any:
    """Both functions use the stream as a permutation of the indices does."""
    axis = one_axis(t.value(axis), x.ndim)
    order = t.value(draw(t, generator, "permutation", [x.shape[axis]], {}))
    shuffled = t.natively(x.__getitem__, [(*[slice(None)] * axis, order)])
    return shuffled if name == "permutation" else t.natively(x.__setitem__, [..., shuffled])


def rewinder(t: Tracer) -> Callable[[list[Any]], None] | None:
    """What puts the generators back, given the registers of a block that has missed."""
    saves = [saved for _, saved in t.generators.values()][::-1]

    def rewind(registers: list[Any]) -> None:
        for saved in saves:
            if registers[saved] is not None:
                registers[saved].restore()

    return rewind if saves else None

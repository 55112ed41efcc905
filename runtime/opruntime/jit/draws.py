"""Random draws: by a kernel, by a check, or else by the host.

A check calls the user's own generator, whose state is put back if the block misses. Checks come before the graph, so
none can draw after a kernel has. Kernels are faster, but Python can read a check's numbers without ending the block.
So a trace starts with kernels. Where that stands in its way, it starts over with checks wherever they can draw.
"""

import copy
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opruntime.jit import polyfills
from opruntime.jit._generators import SavedState
from opruntime.jit.containers import items, real_type
from opruntime.jit.operands import for_check, leave_to_numpy
from opruntime.jit.places import Place, Stop
from opruntime.jit.tracer import Tracer
from opruntime.ops.shape_arguments import one_axis
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import Tensor

_LEFT_TO_THE_HOST = ("shuffle", "seed", "spawn", "get_state", "set_state", "getstate", "setstate")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_MOST_EARLY_BYTES = 16 << 20  # all that checks draw is in memory at once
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

    if state.context is not t.trace:
        raise Stop("a generator that is made in a branch or a loop's body")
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
    if generator not in t.generators:
        t.generators[generator] = copy.deepcopy(generator.value, t.copies)
    t.state_reads += 1
    trace, twin = t.trace, t.generators[generator]
    if kind is random.Random or t.skips_reports or trace.device.name != "cpu" or trace.has_python_kernel:
        return _draw_in_check(t, generator, name, arguments, keywords)
    if trace.draws_early:
        with suppress(Stop):
            return _draw_in_check(t, generator, name, arguments, keywords)
    from opruntime.jit.graph_draws import draw_in_graph  # most steps never load it

    drawn = draw_in_graph(t, generator, twin, name, arguments, keywords)
    return _draw_in_check(t, generator, name, arguments, keywords) if drawn is None else drawn


def _draw_in_check(t: Tracer, generator: Place, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Place:
    kind, trace = real_type(generator), t.trace
    places = [for_check(t, item) for item in (*arguments, *keywords.values())]
    if t.may_change(generator) and trace.generator_locks and kind is not random.Random:
        trace.prefer_early_draws()
        raise Stop(f"random.{name} after a draw in the graph")  # two generators may share one state
    if trace.early_draw_bytes > _MOST_EARLY_BYTES and t.may_stop:
        raise Stop(f"random.{name} after other large draws")
    t.changing(generator)
    if generator not in t.saved_states:
        t.saved_states[generator] = t.derived(SavedState, [generator]).register
    twin = Place(generator.register, t.generators[generator], generator.name, generator.key)
    drawn = t.derived(getattr(kind, name), [twin, *places], tuple(keywords))
    drawn.is_unsteady = True
    trace.early_draw_bytes += getattr(drawn.value, "nbytes", 0)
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
    saves = list(t.saved_states.values())[::-1]

    def rewind(registers: list[Any]) -> None:
        for saved in saves:
            if registers[saved] is not None:
                registers[saved].restore()

    return rewind if saves else None

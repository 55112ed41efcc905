"""Draws from NumPy's generators as nodes of a block's graph. See Note [Draws] in `primitives/draws.py`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opruntime.backends import get_device
from opruntime.backends.cpu.draws import spare_normal_words, state_words
from opruntime.errors import TraceError, is_from_signal
from opruntime.jit._generators import words_of
from opruntime.jit.containers import real_type
from opruntime.jit.operands import for_rule
from opruntime.jit.places import Place, Stop
from opruntime.jit.tracer import Tracer
from opruntime.ops import draws as rules
from opruntime.tracing.held_numbers import held
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Tensor, read
from opruntime.tracing.trace import Trace

_RULES: dict[type, Callable[..., Any]] = {
    np.random.Generator: rules.Generator,
    np.random.RandomState: rules.RandomState,
}
_BIT_GENERATORS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)

# Arguments that reach each of a method's kernels, and the branches in those.
_EXAMPLES: dict[str, list[tuple[Any, ...]]] = {
    **{name: [(33,)] for name in ("random", "random_sample", "rand", "standard_normal", "randn", "permutation")},
    **{name: [(0.3, 1.7, 33)] for name in ("normal", "uniform", "gumbel", "laplace", "lognormal", "gamma", "beta")},
    **{name: [(np.linspace(0, 40, 33),)] for name in ("exponential", "poisson")},
    **{name: [(-3, 90, 9, np.int8), (1, np.array([1 << 40, 5, 99]))] for name in ("integers", "randint")},
    "binomial": [(50, np.linspace(0, 1, 17))],
    "choice": [(9, 5), (9, 7, False), (10_001, 201, False), (3, 9, True, [0.2, 0.7, 0.1])],
}


def draw_in_graph(
    t: Tracer, generator: Place, twin: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """None if no kernel makes this draw. `twin` is the generator as the checks so far leave it."""
    kind, bits = real_type(generator), t.value(t.field(generator, "_bit_generator"))
    if kind not in _RULES or real_type(bits) not in _BIT_GENERATORS or not _matches_numpy(kind, real_type(bits), name):
        return None
    trace, writes = t.trace, t.trace.writes
    state = partial(_memory, t, bits, twin._bit_generator, state_words(real_type(bits)))
    methods = _RULES[kind](real_type(bits), state, lambda: _memory(t, generator, twin, spare_normal_words()))
    try:
        given = [for_rule(t, item, as_array=name == "choice" and not at) for at, item in enumerate(arguments)]
        named = {key: for_rule(t, item, as_array=key in ("a", "p")) for key, item in keywords.items()}
        tensor, number = t.natively(lambda: getattr(methods, name)(*given, **named), [])
    except (rules.NoKernel, Stop, TraceError, TypeError, ValueError, OverflowError) as error:
        if trace.writes != writes or is_from_signal(error):
            raise
        return None
    if bits not in trace.generator_locks:
        trace.generator_locks[bits] = t.field(bits, "lock").register
    trace.note_draw(tensor)
    return wrapped(held(read(tensor))) if number else tensor


def _memory(t: Tracer, owner: Place, twin: Any, words: range) -> Tensor:
    """An input over these words of the object itself."""

    def find() -> Place:
        register = t.script.call(words_of, [owner.register, *map(t.script.number, (words.start, len(words)))])
        return Place(
            register, words_of(twin, words.start, len(words)), f"the state of {owner.name}", (owner.key, words)
        )

    tensor: Tensor = t.value(t.heap.read(owner, words, find))
    return tensor


@cache
def _matches_numpy(kind: type, bit_generator: type, name: str) -> bool:
    """A later NumPy may draw otherwise, and on some processors its compiler rounds a product and a sum as one."""
    if name not in _EXAMPLES or not hasattr(_RULES[kind], name):
        return False
    generator, calls = kind(bit_generator(0)), _EXAMPLES[name]
    try:
        with Trace(get_device("cpu")) as trace:

            def memory(owner: Any, words: range) -> Tensor:
                return trace.add_input(words_of(owner, words.start, len(words)), "")

            state = memory(generator._bit_generator, state_words(bit_generator))
            methods = _RULES[kind](bit_generator, lambda: state, cache(lambda: memory(generator, spare_normal_words())))
            drawn = [getattr(methods, name)(*arguments)[0] for arguments in calls] + [methods.random(1)[0]]
            ours = trace.evaluate(list(map(read, drawn)))
    except (AttributeError, ValueError) as error:  # it lacks a function, or keeps its state elsewhere
        if is_from_signal(error):
            raise
        return False
    theirs = [getattr(generator, name)(*arguments) for arguments in calls] + [generator.random(1)]
    return all(map(np.array_equal, ours, theirs))

"""The random generators that a trace uses, and their states."""

import copy
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opruntime.errors import outside_line, trace_error
from opruntime.primitives.dispatch import state, using
from opruntime.primitives.host import Draw

_GENERATOR_TYPES = ("Generator", "RandomState")


def is_generator(item: Any) -> bool:
    kind = type(item)
    if issubclass(kind, random.Random):
        return True
    if not any(base.__name__ in _GENERATOR_TYPES for base in kind.__mro__):
        return False
    modules = [sys.modules.get(name) for name in ("numpy.random", "cupy.random")]
    return any(issubclass(kind, getattr(module, name, ())) for module in modules for name in _GENERATOR_TYPES)


def state_of(generator: Any) -> Any:
    """What `restore` needs, or None if the state cannot be read, as CuPy's cannot."""
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    return bits.state if isinstance(bits, np.random.BitGenerator) else None


def restore(generator: Any, saved: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(saved)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(saved)
    else:
        getattr(generator, "bit_generator", generator).state = saved


def global_generators() -> dict[str, Any]:
    """Those behind the functions of two modules."""
    return {"numpy.random": np.random.rand.__self__, "random": random.seed.__self__}  # type: ignore[attr-defined]


class Stream:
    """A generator, or the module `cupy.random`, as one graph uses it."""

    def __init__(self, generator: Any) -> None:
        self.generator = self.first = generator  # `first` stays alive, since its id is a key
        self.is_readable = state_of(generator) is not None
        self.on_gpu = not self.is_readable and not isinstance(generator, random.Random)
        self._copy = copy.deepcopy(generator) if self.is_readable else generator

    def rehearse(self, draw: Callable[[Any], Any]) -> Any:
        """`draw(generator)` without advancing it. If its state is readable, these are the next run's numbers."""
        if not self.on_gpu:
            return draw(self._copy)
        module = sys.modules["cupy.random"]
        if self.generator is not module:
            return draw(
                (module.RandomState if isinstance(self.generator, module.RandomState) else module.default_rng)(0)
            )
        own = module.get_random_state()
        module.set_random_state(module.RandomState(0))
        try:
            return draw(module)
        finally:
            module.set_random_state(own)


class _Draws:
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.rewind: Callable[[], None] | None = None


def _draws_of(trace: Any) -> _Draws:
    """A branch or a loop's body shares the streams of the step around it."""
    while hasattr(trace, "enclosing"):
        trace = trace.enclosing
    found: _Draws = vars(trace).setdefault("_draws", _Draws())
    return found


def stream_for(generator: Any) -> Stream:
    streams = _draws_of(state.context).streams
    if id(generator) not in streams:
        streams[id(generator)] = Stream(generator)
    return streams[id(generator)]


def rewinder(trace: Any) -> Callable[[], None] | None:
    """What puts the generators back after a run of this trace's graph that ended in `AssumptionFailed`."""
    return _draws_of(trace).rewind


@contextmanager
def watching_draws(trace: Any) -> Iterator[None]:
    """Surrounds a trace. It refuses draws that a library made from a global generator, since none was recorded."""
    watched, is_alone = global_generators(), threading.active_count() == 1
    before = {name: state_of(generator) for name, generator in watched.items()}
    yield
    for name, generator in watched.items():
        if same_state(state_of(generator), before[name]):
            continue
        problem = f"library that the step calls draws from {name}, and those numbers would be the same on every call"
        rewrite = f"Call {name} from the step itself, or draw outside the step and pass the numbers in."
        if is_alone and threading.active_count() == 1:
            restore(generator, before[name])
            raise trace_error(f"A {problem}", rewrite)
        filename, line = outside_line() or (__file__, 0)  # nothing tells which thread it was
        message = f"Unless another thread drew meanwhile, a {problem}. {rewrite}"
        warnings.warn_explicit(message, RuntimeWarning, filename, line)
    _remember_states_first(trace)


def same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(same_state(a[key], b.get(key)) for key in a)
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def _remember_states_first(trace: Any) -> None:
    draws, nodes = _draws_of(trace), trace.graph.nodes
    streams = [stream for stream in draws.streams.values() if stream.is_readable]
    if not streams or not any(node.primitive.assumes for node in nodes):
        return
    saved: list[Any] = []

    def remember() -> list[Any]:
        saved[:] = [state_of(stream.generator) for stream in streams]
        return []

    def rewind() -> None:
        for stream, before in zip(streams, saved, strict=False):
            restore(stream.generator, before)

    with using(trace):
        Draw("random.state", remember, rehearsal=list)([])
    nodes.insert(0, nodes.pop())
    draws.rewind = rewind

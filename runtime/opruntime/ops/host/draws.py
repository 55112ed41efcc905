"""Random draws inside a step. Each run calls the user's own generator, in program order."""

import inspect
import random
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opruntime.errors import trace_error
from opruntime.ir.symbolic import Shape, Symbol, expressions_in, hint
from opruntime.ops.host.draws_streams import Stream, global_generators, restore, state_of, stream_for
from opruntime.ops.host.library_arguments import Arguments
from opruntime.ops.shape_arguments import memory_order, one_axis
from opruntime.primitives.dispatch import is_tracing, state
from opruntime.primitives.host import Draw
from opruntime.tracing.scalars import Symbolic, as_shape, wrapped
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, on_host, read, wrap

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_CUPY_BIT_GENERATORS = ("XORWOW", "MRG32k3a", "Philox4x3210")
SEEDED_TYPES = (
    "Generator",
    "RandomState",
    "Random",
    "SystemRandom",
    "SeedSequence",
    *_BIT_GENERATORS,
    *_CUPY_BIT_GENERATORS,
)

_OUTSIDE = "Do that outside the step, and pass the result as an argument."
_STATE_ACCESS = re.compile(r"[gs]et_?(random_)?state|([gs]et_)?bit_generator|spawn|(rand)?bytes")
_SYNONYMS = {"sample": "random_sample", "ranf": "random_sample"}


class TracedGenerator:
    """What a traced step sees in place of a `Generator`, a `RandomState` or a `random.Random`."""

    __slots__ = ("original",)

    def __init__(self, original: Any) -> None:
        self.original = original

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        generator = object.__getattribute__(self, "original")
        attribute = getattr(generator, name)
        if name == "bit_generator" and is_tracing():
            _refuse_state_access(name)
        return partial(_method, generator, name) if callable(attribute) and name[0] != "_" else attribute


def traced_function(function: Any, module: str, name: str) -> Callable[..., Any] | None:
    """What a traced step calls in place of `function`, which is `name` in a module of random functions."""
    if name == "default_rng" or name in SEEDED_TYPES:
        return partial(_seeded, function)
    if module == "cupy.random":
        return partial(_method, sys.modules[module], name)
    name = _SYNONYMS.get(name, name) if module == "numpy.random" else name
    return None if name == "test" else partial(_method, global_generators()[module], name)


def _refuse_state_access(name: str) -> None:
    raise trace_error(f"A random generator's {name} would be used only while tracing", _OUTSIDE)


def _method(generator: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    if not is_tracing():
        return getattr(generator, name)(*arguments, **keywords)
    if _STATE_ACCESS.fullmatch(name):
        _refuse_state_access(name)
    stream = stream_for(generator)
    if isinstance(generator, random.Random):
        if name in ("shuffle", "sample", "choices"):
            raise trace_error(f"random.{name} would choose only once, while tracing", "Use np.random on an array.")
        if name == "choice":
            (items,) = arguments or keywords.values()
            return items[_draw(stream, "randrange", (len(items),), {})]
    elif name in ("shuffle", "permutation"):
        return _reordered(stream, name, *arguments, **keywords)
    out = keywords.pop("out", None)
    if out is None:
        drawn = _draw(stream, name, arguments, keywords)
        if name != "permuted":
            return drawn
        source = as_tensor(arguments[0] if arguments else keywords["x"])
        return wrap(read(drawn), order=memory_order("K", source.ndim, source._layout))
    out = as_tensor(out)
    if name != "permuted":
        if not out._layout.is_row_major():
            raise trace_error(f"random.{name} needs a row-major `out` here", "Assign the result: out[...] = ...")
        keywords["size"] = out.shape
    out[...] = _draw(stream, name, arguments, keywords)
    return out


def _reordered(stream: Stream, name: str, x: Any, axis: int = 0) -> Any:
    """Both functions use the stream as a permutation of the indices does."""
    if name == "permutation" and isinstance(x, int | np.integer):
        return _draw(stream, name, (x,), {}, leading=as_shape([x]))
    if name == "shuffle" and not (is_tensor(x) or is_array(x)):
        raise trace_error(f"A {type(x).__name__} would be shuffled only once, while tracing", "Shuffle an array.")
    x = as_tensor(x)
    axis = one_axis(axis, x.ndim)
    shuffled = x[(*[slice(None)] * axis, _reordered(stream, "permutation", x.shape[axis]))]
    if name == "permutation":
        return shuffled
    x[...] = shuffled
    return None


def _draw(
    stream: Stream, name: str, arguments: Sequence[Any], keywords: dict[str, Any], leading: Shape | None = None
) -> Any:
    trace = state.context
    device, given = trace.device, Arguments(arguments, keywords)
    signature = given.signature
    scalars = {index for index, tensor in enumerate(given.tensors) if tensor._is_scalar}
    must_move = bool(given.operands) and (bool(scalars) or stream.on_gpu != (device.xp is not np))

    def call(generator: Any, items: Sequence[Any]) -> Any:
        if must_move:
            items = [_for_generator(item, stream, index in scalars) for index, item in enumerate(items)]
        return signature.call(getattr(generator, name), items)

    arrays, numbers = given.examples()
    example = stream.rehearse(lambda generator: call(generator, [*arrays, *numbers]))
    types: Any = ()
    late: list[Symbol] = []
    results: Callable[[Any], list[Any]]
    if example is None:
        results = lambda drawn: []  # noqa: E731
    elif type(example) is float:
        types = [((), np.dtype(float))]
        results = lambda drawn: [device.xp.asarray(drawn)]  # noqa: E731
    elif type(example) in (bool, int):  # weak in promotion, unlike a tensor
        late = [Symbol(f"random.{name}", example, dimension=False, late=True)]
        results = lambda drawn: [drawn]  # noqa: E731
    elif getattr(example, "dtype", np.dtype(object)).kind in "biufc":
        leading = _requested_shape(stream, name, arguments, keywords) if leading is None else leading
        shape = _drawn_shape(example.shape, leading, given, name)
        types = [(shape, example.dtype)]
        late_axes = [axis for axis, size in enumerate(shape) if axis >= len(leading) and _is_new(size, given)]
        late = [shape[axis] for axis in late_axes]  # type: ignore[misc]
        convert = on_host if device.xp is np and stream.on_gpu else device.xp.asarray
        results = lambda drawn: [convert(drawn), *[drawn.shape[axis] for axis in late_axes]]  # noqa: E731
    else:
        raise trace_error(f"random.{name} gives a result that is not numeric", "Draw an index, and look it up later.")
    rehearsed = results(example)
    node = Draw(
        f"random.{name}",
        lambda *items: results(call(stream.generator, items)),
        types,
        late,
        rehearsal=lambda *items: rehearsed,
    )
    outputs = node(given.operands, given.sizes)
    if not outputs:
        return wrapped(late[0]) if late else None
    trace.arrays[outputs[0]] = rehearsed[0]
    if type(example) is float:
        return wrapped(trace.float_from(outputs[0], f"random.{name}", example))
    return wrap(outputs[0], scalar=not is_array(example))


def _for_generator(item: Any, stream: Stream, is_scalar: bool) -> Any:
    if not (is_array(item) or is_scalar):
        return item
    if is_scalar:
        return on_host(item)[()]
    return sys.modules["cupy"].asarray(item) if stream.on_gpu else on_host(item)


def _requested_shape(stream: Stream, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Shape:
    """The `size` argument, with which the result's shape begins."""
    if name in ("rand", "randn"):
        return as_shape(arguments)
    function = getattr(stream.generator, name)
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # older NumPy has the signature only as the docstring's first line
        parameters = re.findall(r"[(,]\s*(\w+)", (function.__doc__ or "").partition(")")[0])
    named = {**dict(zip(parameters, arguments, strict=False)), **keywords}
    size = named.get("size")
    if size is None or named.get("axis"):
        return ()
    return as_shape(size if np.iterable(size) else [size])


def _drawn_shape(example: tuple[int, ...], leading: Shape, given: Arguments, name: str) -> Shape:
    """The result's shape. A draw is not repeated lightly, so where a size is in doubt it is read on each run."""
    shapes = {value.shape for value in given.operands if value.shape}
    if not leading and len(shapes) == 1 and tuple(map(hint, *shapes)) == example and name != "choice":
        return shapes.pop()
    rest = example[len(leading) :]
    if expressions_in(tuple(shapes)) or (given.sizes and not leading):
        return (*leading, *[Symbol(f"random.{name} size", size, late=True) for size in rest])
    return (*leading, *rest)


def _is_new(size: Any, given: Arguments) -> bool:
    return isinstance(size, Symbol) and size.is_late and not any(size in value.shape for value in given.operands)


def _seeded(make: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A generator that the step makes starts afresh on each run."""
    if not is_tracing():
        return make(*arguments, **keywords)
    if make.__name__ in _CUPY_BIT_GENERATORS:
        raise trace_error(f"{make.__name__} would be seeded only while tracing", "Use cupy.random.default_rng(seed).")
    seeds = [seed for seed in (*arguments, *keywords.values()) if seed is not None]
    if make.__name__ == "SeedSequence":
        if not seeds:
            raise trace_error("SeedSequence() would read entropy only while tracing", "Use np.random.default_rng().")
        return make(*[int(seed) if type(seed) is Symbolic else seed for seed in arguments], **keywords)
    if seeds and type(seeds[0]) is TracedGenerator:
        return seeds[0]
    if seeds and isinstance(seeds[0], np.random.BitGenerator):  # its own node, or its owner, sets its state
        return TracedGenerator(make(*arguments, **keywords))
    given = Arguments(arguments, keywords)
    signature = given.signature

    def made(items: Sequence[Any]) -> Any:
        return signature.call(make, [on_host(x).tolist() if hasattr(x, "dtype") else x for x in items])

    arrays, numbers = given.examples()
    generator = made([*arrays, *numbers])
    stream = stream_for(generator)

    def start(*items: Any) -> list[Any]:
        if stream.is_readable:
            restore(generator, state_of(made(items)))
        else:
            stream.generator = made(items)
        return []

    Draw(f"random.{make.__name__}", start, rehearsal=lambda *items: [])(given.operands, given.sizes)
    return generator if make.__name__ in _BIT_GENERATORS else TracedGenerator(generator)

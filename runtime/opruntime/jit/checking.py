"""OPRUNTIME_CHECK=1: a call runs as plain Python, and each of its blocks has to predict what that does.

A prediction is the block, run on copies of its inputs and of the containers that it stores to. So nothing is ever put
back, and each effect happens once. Two more predictions, from inputs with noise in their last bits, show how far the
step itself scales up rounding.
"""

import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opruntime import models
from opruntime.backends import copy_with_strides, device_of
from opruntime.errors import at_line, is_from_signal, user_line
from opruntime.jit._dispatcher import Block
from opruntime.jit.plain_blocks import Lost, run_plainly
from opruntime.jit.stepping import checked, put_outputs, shallow_copy, without_stores
from opruntime.tracing.eager import array_of
from opruntime.tracing.tensor import is_array, is_tensor, on_host

Claims = dict[str, tuple[Any, Callable[[], Any]]]  # by name, the prediction and what reads the truth afterwards

_TOLERANCES = {2: 3e-2, 4: 1e-3, 8: 1e-7}  # by the bytes of the narrowest float in the graph
_NOISE = 16  # units in the last place: more than kernels differ from NumPy by, so that it tips the same near ties
_SPREADS_ALLOWED = 4
_NOTHING = "nothing"
_thread = threading.local()
_warned: dict[Any, Any] = {}


def checked_call(jitted: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Raises `AssertionError` at the first difference."""
    if getattr(_thread, "is_checking", False):
        return jitted._function(*arguments, **keywords)
    try:
        return jitted._call_compiled(arguments, keywords, _Checker(jitted))
    except Lost as lost:
        _warn(jitted, "the rest of the call, which plain Python reaches by another route")
        return lost.resume()


class _Checker:
    def __init__(self, jitted: Any) -> None:
        self._jitted, self._point = jitted, jitted._start

    def start(self, block: Block, values: list[Any]) -> bool:
        if checked(block, values) is None:
            return False
        self._values = values[:]
        self._claims, self._spreads = _unchecked(_predictions, values, block)
        return True

    def end(self, block: Block) -> Any:
        point, self._point = self._point, block.successor
        return _unchecked(_outcome, self._jitted, point, self._values, block, self._claims, self._spreads)


def _unchecked(function: Callable[..., Any], *arguments: Any) -> Any:
    """A jitted function that it calls is part of the block."""
    try:
        _thread.is_checking = True
        return function(*arguments)
    finally:
        _thread.is_checking = False


def _warn(jitted: Any, part: str) -> None:
    message = f"OPRUNTIME_CHECK: in {jitted.__name__}, it cannot check {part}"
    warnings.warn_explicit(message, RuntimeWarning, *(user_line() or (__file__, 0)), registry=_warned)


def _outcome(
    jitted: Any, point: Any, values: list[Any], block: Block, claims: Claims, spreads: dict[str, float]
) -> Any:
    """The block's result as plain Python computes it."""
    if not claims:
        _warn(jitted, "a graph with an op of yours, an exchange between ranks or a generator without a seed")
    try:
        outcome = run_plainly(point, values, block, jitted._package)
    except Exception as error:
        if not claims or isinstance(error, Warning | MemoryError) or is_from_signal(error):
            raise
        raise AssertionError(f"OPRUNTIME_CHECK: plain {jitted.__name__} raises {error!r}, but jit does not") from error
    truths, tolerance = _named(block, outcome), _tolerance(block)
    for root, (predicted, read) in claims.items():
        for name, ours, theirs in _differing_leaves(root, predicted, truths[root] if root in truths else read()):
            if difference := _difference(ours, theirs, tolerance, spreads.get(name, 0.0)):
                name = re.sub(r"vars\((.*?)\)\['(\w+)'\]", r"\1.\2", name)
                raise AssertionError(
                    at_line(f"OPRUNTIME_CHECK: in {jitted.__name__}, {name} {difference}", user_line())
                )
    return outcome


def _named(block: Block, outcome: Any) -> dict[str, Any]:
    if block.successor is None:
        return {"the result": outcome}
    _, operands, keywords, values = outcome
    names = [f"{name} (value {index})" for index, name in enumerate(block.successor.frames.names())]
    heading = f"at the {block.summary[-1]}:"
    named = {"operands": tuple(operands), "keywords": keywords, **dict(zip(names, values, strict=False))}
    return {f"{heading} {name}": item for name, item in named.items()}


def _predictions(values: list[Any], block: Block) -> tuple[Claims, dict[str, float]]:
    """The block's claims, and how far noise moves each of their leaves. There are none unless it can be repeated."""
    draws = _differing_leaves("", checked(block, values), checked(block, values))
    if block.has_effects or any(_distance(a, b) for _, a, b in draws):
        return {}, {}
    claims, spreads = _predicted(block, values, 0), dict[str, float]()
    for noise in (_NOISE, -_NOISE) if block.executor else ():
        try:
            noisy = _predicted(block, values, noise)
        except Exception as error:  # noise may make a matrix singular, say
            if is_from_signal(error):
                raise
            continue
        for root, (predicted, _) in claims.items():
            for name, a, b in _differing_leaves(root, predicted, noisy[root][0]):
                spreads[name] = max(spreads.get(name, 0.0), _distance(a, b))
    return claims, spreads


def _predicted(block: Block, values: list[Any], noise: int) -> Claims:
    registers, rng = checked(block, values, keeps_draws=True) or [], np.random.default_rng(0)
    real = [registers[register] for register in block.inputs]
    try:  # a generator's state may be among them
        copies = [_with_noise(copy_with_strides(array), rng, noise) for array in real]
    finally:
        if registers and block.rewind is not None:
            block.rewind(registers)
    names = {note.register: note.name for note in block.notes.values()}
    claims: Claims = {}
    if block.executor:
        put_outputs(block, registers, block.executor.call(copies, registers[block.parameters]))
        block.executor.wait()
        for register, array, copy, is_written in zip(
            block.inputs, real, copies, block.executor.graph.written, strict=True
        ):
            if is_written:
                claims[_unused(names.get(register, "an array"), claims)] = copy, partial(lambda array: array, array)
    without_stores(block).run(registers)
    twins: dict[int, Any] = {}
    for store in block.stores:
        owner, *operands = [registers[register] for register in store.operands]
        if isinstance(owner, dict | list | deque | set):
            if id(owner) not in twins:
                twins[id(owner)] = shallow_copy(owner)
                claims[_unused(store.name, claims)] = twins[id(owner)], partial(shallow_copy, owner)
            store.function(twins[id(owner)], *operands)
        elif isinstance(owner, type):
            claims[f"{store.name}.{operands[0]}"] = operands[1], partial(vars(owner).get, operands[0])
        else:  # a cell or a slot
            descriptor = store.function.__self__
            name = _unused(f"{store.name}.{descriptor.__name__}".removesuffix(".cell_contents"), claims)
            claims[name] = operands[0], partial(descriptor.__get__, owner)
    return claims | {name: (item, list) for name, item in _named(block, registers[block.result]).items()}


def _unused(name: str, claims: Claims) -> str:
    return name if name not in claims else f"{name} ({len(claims)})"


def _with_noise(array: Any, rng: np.random.Generator, noise: int) -> Any:
    """Whole numbers stay, since they may be labels or counts."""
    if noise and array.dtype.kind == "f":
        x = on_host(array)
        with np.errstate(all="ignore"):
            factors = 1 + noise * np.finfo(x.dtype).eps * rng.integers(-1, 2, x.shape, np.int8).astype(x.dtype)
            array[...] = device_of(array).xp.asarray(np.where(x == np.rint(x), x, x * factors))
    return array


def _tolerance(block: Block) -> float:
    nodes = block.executor.graph.execution_order if block.executor else ()
    dtypes = {ref.dtype for node in nodes for ref in (*node.spec.inputs, *node.spec.outputs)}
    widths = [dtype.itemsize // (1 + (dtype.kind == "c")) for dtype in dtypes if dtype.kind not in "biu"]
    return _TOLERANCES[min([8, *widths])]


def _differing_leaves(root: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    """It stops at an object that both have, which is one from outside the block."""
    pending, seen = [(root, ours, theirs)], set()
    while pending:
        name, a, b = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        first, second = _parts(a), _parts(b)
        if first is None or second is None or type(a) is not type(b):
            yield name, a, b
            continue
        seen.add((id(a), id(b)))
        keys = reversed(first | second)
        pending += [(name + key, first.get(key, _NOTHING), second.get(key, _NOTHING)) for key in keys]


def _parts(item: Any) -> dict[str, Any] | None:
    if isinstance(item, dict):  # a warning of NumPy's leaves a registry among the globals
        pairs = [(key, part) for key, part in dict.items(item) if type(key) is not str or key != "__warningregistry__"]
        return {f"[{key!r}]" if type(key) in (str, int) else f"[key {i}]": x for i, (key, x) in enumerate(pairs)}
    if isinstance(item, list | tuple | deque):
        return {f"[{index}]": part for index, part in enumerate(item)}
    if models.is_object(item) or hasattr(type(item), "__dataclass_fields__"):
        return {f".{name}": part for name, part in models.attributes_of(item).items()}
    return None


def _numbers(item: Any) -> np.ndarray[Any, Any] | None:
    item = array_of(item) if is_tensor(item) else item
    if not (is_array(item) or isinstance(item, np.generic | int | float | complex)):
        return None
    array = on_host(item)
    return (
        array.astype(np.float32) if array.dtype.name == "bfloat16" else array if array.dtype.kind in "biufc" else None
    )


def _distance(ours: Any, theirs: Any) -> float:
    a, b = _numbers(ours), _numbers(theirs)
    if a is None or b is None or a.shape != b.shape:
        return np.inf if _difference(ours, theirs, 0, 0) else 0.0
    with np.errstate(all="ignore"):
        return float(np.fmax.reduce(np.abs(np.subtract(a, b, dtype=np.result_type(a, b, "f4"))), None, initial=0))


def _difference(ours: Any, theirs: Any, tolerance: float, spread: float) -> str | None:
    a, b = _numbers(ours), _numbers(theirs)
    if spread == np.inf:
        return None
    if a is None or b is None:
        are_comparable = any(type(x) in (str, type(None), list, tuple, dict) for x in (ours, theirs)) or a is not b
        is_same = not are_comparable or (type(ours) is type(theirs) is str and ours == theirs)
        return None if is_same else f"is {ours!r} under jit, but {theirs!r} without"
    if a.shape != b.shape or (hasattr(theirs, "dtype") and ours.__class__ is not bool and a.dtype != b.dtype):
        return f"is {a.dtype}{list(a.shape)} under jit, but {b.dtype}{list(b.shape)} without"
    slack = _SPREADS_ALLOWED * spread
    if b.dtype.kind in "fc":
        slack += tolerance * max(float(np.abs(b[np.isfinite(b)]).max(initial=0)), 1e-3) / 10
    is_exact = b.dtype.kind in "biu"
    differs = a != b if is_exact and not slack else ~np.isclose(a, b, tolerance * (not is_exact), slack, equal_nan=True)
    if not differs.any():
        return None
    index = tuple(np.argwhere(differs)[0].tolist())
    where = f" at {list(index)}, the first of {differs.sum()} differences," if index else ""
    return f"is {a[index]}{where} under jit, but {b[index]} without"

"""Eager mode's caches, behind one `clear` and one off switch, OPRUNTIME_OP_CACHE=0.

| cache    | from                               | to |
|----------|------------------------------------|----|
| recipes  | a rule, and its operands' layouts  | the primitives that it applies: see `recipes.py` |
| launches | a primitive, and the same          | a view, or a graph with its parameters |
| families | a primitive, and a pattern of them | graphs of that one op |

An op's *family* is its primitive, attributes, device, dtypes and the pattern of its operands' layouts.
A family keeps a graph for each of its first few shapes, and then one resizable graph for all of them.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends import get_device
from opruntime.backends.base import Array, Device
from opruntime.executor import Executor
from opruntime.ir.graph import Input, Primitive, Value
from opruntime.ir.layout import Layout, row_major
from opruntime.ir.symbolic import Size, Symbol, compile_expressions
from opruntime.kernels.arena import Arena
from opruntime.pipeline import build
from opruntime.primitives.dispatch import Recorder, using
from opruntime.primitives.host import Opaque
from opruntime.primitives.views import COMMIT, EMPTY, UPDATE, View
from opruntime.tracing._cache_key import IS_CACHING
from opruntime.tracing._eager import HostView, Launcher, SizedGraph, layout_of
from opruntime.tracing._recipes import RECIPES

MAX_GRAPHS = 1024 if IS_CACHING else 0
STATIC_SHAPES = 3  # of one family, before it moves to a resizable graph


class OpCacheInfo(NamedTuple):
    hits: int
    traces: int
    resizes: int
    size: int


class Op(NamedTuple):
    """With `in_place`, the primitive's result is stored into a first array, and nothing is returned.

    That array is the first operand too if the primitive overwrites its first operand.
    """

    primitive: Primitive
    attributes: tuple[Any, ...]
    device: Device
    in_place: bool


def _pattern(layouts: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The layouts with a letter's number for each size and stride that may change, and those letters' values.

    Equal sizes share a letter, so whatever held of the operands' shapes holds of any that fit the pattern.
    """
    letters: dict[Any, int] = {}
    numbers: list[int] = []

    def letter(key: Any, number: int) -> str:
        if key not in letters:
            letters[key] = len(numbers)
            numbers.append(number)
        return str(letters[key])

    def stride_pattern(stride: int, size: int) -> Any:
        if size == 1:
            return 0
        return stride if abs(stride) < 2 else (letter(len(numbers) + 0.5, abs(stride)), stride > 0)

    pattern = []
    for layout in layouts:
        shape = tuple([size if size < 2 else letter(size, size) for size in layout.shape])
        order = layout.axis_order()
        if layout.is_row_major():
            pattern.append((shape, "order", tuple(range(len(shape)))))
        elif layout.transposed(order).is_row_major():
            pattern.append((shape, "order", order))
        else:
            pattern.append((shape, "strides", tuple(map(stride_pattern, layout.strides, layout.shape))))
    return tuple(pattern), tuple(numbers)


def _filled(pattern: tuple[Any, ...], sizes: Sequence[Size]) -> list[Layout]:
    layouts = []
    for letters, kind, detail in pattern:
        shape = tuple([sizes[int(size)] if type(size) is str else size for size in letters])
        if kind == "order":
            strides = dict(zip(detail, row_major(tuple([shape[axis] for axis in detail])).strides, strict=True))
            layouts.append(Layout(shape, tuple([strides[axis] for axis in range(len(shape))])))
        else:
            steps = [s if type(s) is int else sizes[int(s[0])] * (1 if s[1] else -1) for s in detail]
            layouts.append(Layout(shape, tuple(steps)))
    return layouts


def _executor_for(op: Op, dtypes: Sequence[np.dtype[Any]], layouts: Sequence[Layout], arena: Arena) -> Executor:
    recorder = Recorder()
    recorder.has_symbols = True
    graph, inputs = recorder.graph, [Value(layout.shape, dtype) for layout, dtype in zip(layouts, dtypes, strict=True)]
    operands = inputs[1:] if op.in_place and not op.primitive.overwrites_first else inputs
    with using(recorder):
        outputs = recorder.apply(op.primitive, tuple(operands), op.attributes)
        if op.in_place:
            graph.writes = {inputs[0]: recorder.apply(COMMIT, outputs, (inputs[0],))[0]}
        else:
            graph.outputs = list(outputs)
    for node in graph.nodes:
        node.line = None  # the graph serves every line that runs this op
    graph.inputs = [Input(x, layout.strides, "") for x, layout in zip(inputs, layouts, strict=True)]
    # A GPU capture is tied to addresses, and those of an eager op are new each time.
    return build(graph, op.device, arena=arena, replay=op.device.name == "cpu", simplify=False, defer_faults=True)


def _resizer(executor: Executor, symbols: Sequence[Symbol]) -> Callable[..., SizedGraph | None]:
    """What fits the graph to any values of `symbols` that pass its guards."""
    guards, expected = compile_expressions(symbols, list(executor.graph.guards)), tuple(executor.graph.guards.values())
    parameters = compile_expressions(symbols, executor.graph.parameters)
    return lambda *numbers: SizedGraph(executor, parameters(*numbers)) if guards(*numbers) == expected else None


class OpCache(Launcher):
    """The launches, from exact layouts to a graph and its parameters, are the fast way into the families."""

    def __init__(self) -> None:
        super().__init__()
        self.clear()

    def clear(self) -> None:
        self.forget_launches()
        self._families: OrderedDict[Any, dict[Any, Any]] = OrderedDict()  # graphs by sizes, and by None a `_resizer`
        self._arenas: dict[Device, Arena] = {}
        self.hits = self.traces = self.resizes = self.size = 0

    def prepare(
        self,
        primitive: Primitive,
        attributes: tuple[Any, ...],
        device: Device | None,
        in_place: bool,
        arrays: list[Array],
    ) -> SizedGraph | HostView | None:
        if device is None and isinstance(primitive, View):
            layout = primitive.layout(layout_of(arrays[0]), *attributes)
            return layout and HostView(layout, arrays[0].itemsize)
        if device is None and isinstance(primitive, (Opaque, type(EMPTY), type(UPDATE))):
            return None
        op = Op(primitive, attributes, device or get_device("cpu"), in_place)
        pattern, numbers = _pattern([layout_of(array) for array in arrays])
        dtypes = tuple([array.dtype for array in arrays])
        name = (op, dtypes, pattern)
        family = self._families.get(name, {})
        launch = family[None](*numbers) if None in family else None
        if launch is not None:
            self.resizes += 1
        elif numbers in family:
            self.hits += 1
            launch = family[numbers]
        else:
            launch = self._add(family, op, dtypes, pattern, numbers)
        self._families[name] = family
        self._families.move_to_end(name)
        while self.size > MAX_GRAPHS:
            self._drop(self._families.popitem(last=False)[1])
        return launch

    def _add(self, family: Any, op: Op, dtypes: Any, pattern: Any, numbers: tuple[int, ...]) -> SizedGraph:
        if op.device not in self._arenas:
            self._arenas[op.device] = Arena(op.device)
        resizable = len(family) >= STATIC_SHAPES and None not in family
        symbols = [Symbol(f"n{index}", number) for index, number in enumerate(numbers)] if resizable else []
        executor = _executor_for(op, dtypes, _filled(pattern, symbols or numbers), self._arenas[op.device])
        self.traces += 1
        self.size += 1
        if not resizable:
            return family.setdefault(numbers, SizedGraph(executor, ()))
        self._drop(family)
        family[None] = _resizer(executor, symbols)
        return SizedGraph(executor, executor.graph.examples)

    def _drop(self, family: dict[Any, Any]) -> None:
        """Ops that are still in use come back through `prepare`, which marks their families as recent."""
        self.size -= len(family)
        family.clear()
        self.forget_launches()


cache = OpCache()


def op_cache_info() -> OpCacheInfo:
    """How often eager mode found, built and resized a one-op graph, and how many graphs it holds."""
    with cache:
        return OpCacheInfo(cache.hits, cache.traces, cache.resizes, cache.size)


def op_cache_clear() -> None:
    """Empty eager mode's cache, free its scratch memory and reset its counts."""
    with cache:
        RECIPES.clear()
        cache.clear()

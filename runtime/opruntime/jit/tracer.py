"""The interpreter that traces a block. It runs the step's Python on stand-ins, and changes nothing outside.

What its frames hold is one of these:

- a `Place`, for anything from outside the block. `value` guards it, and gives what the block computes with;
- a `Tensor` or a `Symbolic` number;
- a constant: an immutable value, or a class, module or built-in function for which the block is kept;
- an object that the block made, which is a real one with stand-ins inside, or else one of `stand_ins.py`.

An operation that no handler understands raises `Stop`. So a missing handler costs time, and never a wrong result.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, TypeVar

import numpy as np

from opruntime import models
from opruntime.errors import DeviceError, LimitError, Line, is_from_signal
from opruntime.ir.graph import Node
from opruntime.jit import operations, polyfills
from opruntime.jit._steps import ABSENT, Equals, HasCode, HasType, Is, IsNot, ReadAttribute, SameAs
from opruntime.jit.block_trace import BlockTrace, is_traceable
from opruntime.jit.heap import Heap
from opruntime.jit.interpreter import NO_KEYWORDS, Frame, Generator, Interpreter, Raised
from opruntime.jit.libraries import INDEXERS, is_array_function
from opruntime.jit.packages import ARRAY_LIBRARIES, is_users, package_of
from opruntime.jit.places import Place, RunPlainly, Stop, Unbuildable
from opruntime.jit.stand_ins import STAND_INS, WRAPPERS, Callback, Cursor, Either, Range, Unknown
from opruntime.passes.early_checks import movable_with
from opruntime.primitives.dispatch import decide, holds, is_tracing, state
from opruntime.primitives.elementwise import CHECK_INDEX
from opruntime.primitives.host import Opaque
from opruntime.tracing.following import Follower
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, is_array
from opruntime.tracing.trace import SizeMustBeStatic

Function = Callable[..., Any]
Handler = TypeVar("Handler", bound=Function)

NUMBERS = frozenset({bool, int, float, complex})
DESCRIPTORS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
_BY_VALUE = frozenset({bool, complex, bytes, type(None), type(...), type(NotImplemented)})
_PLAIN = _BY_VALUE | {int, float, str, range, np.finfo, np.iinfo}
_STATELESS = frozenset({*DESCRIPTORS, GetSetDescriptorType, MemberDescriptorType, CodeType})
_MOST_IDLE_OPERATIONS = 200_000  # beyond those that come with array work; a longer loop is faster as plain Python
_OPERATIONS_FOR_EACH_NODE = 100

HANDLERS: dict[int, Function] = {}  # by the id of a function; each takes the tracer, then the function's arguments


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


def is_plain(item: Any) -> bool:
    """Whether it is immutable, or a container that the block made, and holds no stand-in."""
    kind = type(item)
    if kind in _PLAIN or kind is type or issubclass(kind, np.number | np.bool_ | np.dtype):
        return True
    if kind is slice:
        return is_plain((item.start, item.stop, item.step))
    if kind is dict:
        return all(map(is_plain, item.items()))
    return kind in (tuple, list, set, frozenset) and all(map(is_plain, item))


def is_stateless(item: Any) -> bool:
    """Whether a block may be kept for this very object. It still reads what a class or a module holds."""
    kind = type(item)
    if kind in _STATELESS or issubclass(kind, type | ModuleType) or id(item) in INDEXERS or id(item) in HANDLERS:
        return True
    if kind is BuiltinFunctionType:
        return item.__self__ is None or issubclass(type(item.__self__), type | ModuleType | np.ufunc)
    if kind is FunctionType or kind.__name__ in ("cython_function_or_method", "fortran"):
        return package_of(item) in (*ARRAY_LIBRARIES, "opruntime") and not getattr(item, "__closure__", None)
    return is_array_function(item) or kind.__name__ == "_tuplegetter"


def _delays_writes(node: Node) -> bool:
    if node.primitive is CHECK_INDEX:
        return not movable_with(node, operator.attrgetter("node"))
    return isinstance(node.primitive, Opaque)


class Tracer(Interpreter):
    """Operations are numbered, but for those that run inside another: in `rt.grad`, say, or in a generator.

    A block can end only at a numbered one. `stop_at` is where this one will.
    """

    def __init__(self, trace: BlockTrace, package: str, *, splits: bool, is_single: bool, stop_at: int | None) -> None:
        super().__init__()
        self.trace, self.script, self.heap = trace, trace.script, Heap(trace.script)
        trace.tracer = self
        self.package = package  # of the step
        self.is_single = is_single  # the block has to be the whole call
        self.skips_reports = False  # only the graph is wanted, and not what the step prints or logs
        self.stop_at = stop_at
        self.number = 0
        self.depth = 0  # of the operations that are running inside the current one
        self.operation: tuple[Any, Sequence[Any], dict[str, Any]] = None, (), NO_KEYWORDS
        self.is_undone = True  # the current operation has changed nothing yet, so the host can still do it
        self.runs_users_code = False  # the current operation does
        self.opaque: dict[int, tuple[Any, int]] = {}  # what no step can build, with the operation that made it
        self.followers: dict[Follower, int] = {}  # with the operation that made each
        self.originals: dict[int, tuple[Any, Any]] = {}  # by the id of each copy that opruntime's own code has got
        self.busy_frames: set[Frame] = set()  # of generators and callbacks, if they have done array work
        self.callbacks: list[Callback] = []
        self.generators: dict[Place, Any] = {}  # a copy of each, to draw from
        self.copies: dict[int, Any] = {}  # the memo of those copies
        self.saved_states: dict[Place, int] = {}  # the register for each generator that a check draws from
        self.state_reads = 0
        self.nodes_before = 0  # the current operation
        self.item_names: dict[Place, list[str] | None] = {}  # of the call's arguments; None takes the keys
        self.autocasts: list[tuple[int, Any]] = []  # for each open `rt.autocast`, its operation and the dtype outside
        self.trial: Any = None  # the innermost `rolling.trials.Trial`
        self.iterations: list[Any] = []  # each `rolling.loops.Iteration` that is on trial
        self.watched: dict[int, Any] = {}  # by id, what only `call_watching` can use as it is
        self.growths: dict[int, Any] = {}  # a `rolling.lists.Growth` by the id of each list that has one
        self.merged_arrays: dict[Any, int] = {}  # the storages that a branch has merged, with their operations
        self._splits = splits
        self.operations = self.array_calls = 0
        self._firsts: dict[int, Place] = {}  # by the id of the object
        self._regions: dict[int, Any] = {}  # by id, the branch or body in which each object was made
        self._sites: Counter[Any] = Counter()

    def close(self) -> None:
        """Let go of the call's objects at once, though much here refers to itself."""
        for callback in self.callbacks:
            callback.tracer = callback.target = None
        self.script.forget_values()
        self.trace.close()
        vars(self).clear()

    def check_balanced(self) -> None:
        for item, at in self.opaque.values():
            if type(item) is Generator and item.frame and item.frame.pc and item.frame.code.has_try:
                raise Unbuildable(item, at)  # only a real one is finalised
        if self.autocasts:
            raise Stop("an rt.autocast around a call for the host", self.autocasts[0][0])

    @property
    def may_stop(self) -> bool:
        """Whether leaving the current operation to the host costs only a block, and none of the step's replay."""
        return not (self.depth or self.is_single)

    @property
    def is_rolling(self) -> bool:
        """Whether a loop is being rolled, so that a branch on a value has both its arms traced."""
        return self.trace.is_rolling

    @property
    def splits(self) -> bool:
        """Whether to end the block rather than keep it for a run-time number, since those have kept changing."""
        return self._splits and self.may_stop

    def apply(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.operations += 1
        if self.operations > _MOST_IDLE_OPERATIONS + _OPERATIONS_FOR_EACH_NODE * len(self.trace.graph.nodes):
            raise RunPlainly("a long loop with little array work")
        if not self.depth:
            self.number += 1
            self.frames[-1].operations += 1
            self.operation, self.is_undone, self.runs_users_code = (function, operands, keywords), True, False
            self.nodes_before = len(self.trace.graph.nodes)
            if self.number == self.stop_at:
                raise Stop
        result = (self.call_watching if self.watched else self.call)(function, operands, keywords)
        self.is_undone = False
        if type(result) is Frame:
            result.entered = self.number, len(self.trace.graph.nodes)
            if len(self.frames) > sys.getrecursionlimit():
                raise RunPlainly("a recursion past Python's limit")
        return result

    def call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any] = NO_KEYWORDS) -> Any:
        raise NotImplementedError

    def call_watching(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def before_use(self, item: Any) -> None:
        """Of something that is watched, by a handler that knows nothing of that."""

    def watching(self, item: Any) -> Any:
        self.watched[id(item)] = item
        return item

    def has_item(self, cursor: Cursor) -> bool:
        """For one with a size. Unless a loop has rolled over it, the block is kept for that size."""
        if type(cursor.position) is int and type(cursor.size) is not int and not self.is_rolling:
            if self.splits:
                raise Stop
            cursor.size = self.natively(decide, [cursor.size])
        gap = cursor.size - cursor.position  # type: ignore[operator]
        return gap > 0 if type(gap) is int else self.natively(holds, [gap, operator.gt, 0])

    def run(self, frame: Frame) -> Any:
        self.is_undone = False
        self.runs_users_code |= self.is_users(frame)
        may_stop, self.trace.may_stop = self.trace.may_stop, False
        self.depth += 1
        handled, nodes = self.handled, len(self.trace.graph.nodes)
        try:
            result = super().run(frame)
            if self.handled is not handled:
                raise Stop("a `yield` in an `except` block")
            return result
        finally:
            if len(self.trace.graph.nodes) > nodes:
                self.busy_frames.add(frame)
            self.depth -= 1
            self.trace.may_stop = may_stop

    def finished_call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any] = NO_KEYWORDS) -> Any:
        """The result of a call inside the current operation."""
        self.is_undone = False
        self.depth += 1
        try:
            result = self.call(function, arguments, keywords)
        except Raised as raised:
            raise raised.args[0] from None
        finally:
            self.depth -= 1
        return self.run(result) if type(result) is Frame else result

    def callback(self, function: Any) -> Callback:
        function = self.value(function)
        self.callbacks.append(Callback(self, function, function.value if type(function) is Place else function))
        return self.callbacks[-1]

    def is_current(self) -> bool:
        return is_tracing() and getattr(state.context, "script", None) is self.script

    def is_users(self, frame: Frame) -> bool:
        return is_users(frame.code.code.co_filename, frame.scope, self.package)

    def line(self) -> Line:
        frames = (frame for frame in reversed(self.frames) if self.is_users(frame))
        frame = next(frames, None) or next((f for f in reversed(self.frames) if f.scope is not vars(polyfills)), None)
        return frame.code.lines[frame.pc - 1] if frame else ("", 0)

    def caught(self, error: BaseException) -> BaseException:
        if type(error) is Raised and not is_from_signal(error.args[0]):
            return error.args[0]
        if type(error) is Raised:
            raise Stop from error.args[0]
        if isinstance(error, Stop | Exception) and not isinstance(error, DeviceError | LimitError | SizeMustBeStatic):
            stop = error if isinstance(error, Stop) else Stop(str(error))
            stop.line = stop.line or self.line()
            try:
                raise stop from (stop.__cause__ if stop is error else error)
            finally:
                del stop, error  # or the traceback would hold them, and with them the call's objects
        raise error

    def raising(self, error: BaseException) -> Raised:
        return Raised(self.unbuildable(error))

    def unbuildable(self, item: Any) -> Any:
        """Note an object that no step can make again. If it has to be, the host will do the current operation."""
        self.opaque.setdefault(id(item), (item, self.number))
        return self.made(item)

    def made(self, item: Any) -> Any:
        if state.context is not self.trace:
            self._regions[id(item)] = state.context, item
        return item

    def context_of(self, item: Any) -> Any:
        """The branch, body or trial that made it, if any did."""
        return self._regions.get(id(item), [None])[0]

    def may_change(self, item: Any) -> bool:
        """A branch or a loop's body is traced once, whatever its condition, so it may change only what it made."""
        return state.context is self.trace or self.context_of(item) is state.context

    def changing(self, item: Any) -> None:
        if not self.may_change(item):
            if self.trial is None or self.trial.context is not state.context:
                raise Stop("a branch or a loop's body that changes an object from outside it")
            self.trial.note(item)
        self.is_undone = False

    def globals_of(self, frame: Frame) -> Place:
        return self.script.constant(frame.scope, "globals()")

    def value(self, item: Any) -> Any:
        if type(item) is not Place:
            if self.watched and id(item) in self.watched:
                self.before_use(item)
            return self.value(item.target) if type(item) in WRAPPERS else item
        if item.shown is ABSENT:
            item.shown = self._shown(item)
            self.script.shown.append(item)
        if self.watched and id(item.shown) in self.watched:
            self.before_use(item.shown)
        self.state_reads += type(item.shown) in (Tensor, Symbolic, int, float)
        return item.shown

    def _shown(self, place: Place) -> Any:
        item, script = place.value, self.script
        kind = type(item)
        if kind is int or kind is float:
            return self.trace.number(place)
        if kind is str and (place.is_unsteady or self.trace.symbols.varies(place.key, item)):
            self.type_of(place)
            return place
        if kind is str or kind in _BY_VALUE or issubclass(kind, np.dtype):
            return self.fixed(place)
        if kind in (slice, range):
            self.type_of(place)
            parts = tuple([self.value(self.field(place, name)) for name in ("start", "stop", "step")])
            return kind(*parts) if kind is slice or is_plain(parts) else Range(parts)
        if is_stateless(item) or kind in _PLAIN - {str}:
            script.guard(Is(place.register, item), place)
            return item
        if issubclass(kind, np.generic) and np.dtype(kind).type is kind:
            scalar = self.trace.numpy_scalar(place)
            return scalar if scalar is not None else self._first(place)
        first = self._first(place)
        if first is not place:
            return first.shown
        if kind is Tensor:
            return self.trace.tensor(place)
        return self.trace.array(place) if is_array(item) and is_traceable(item) else place

    def _first(self, place: Place) -> Place:
        """The one place that stands for this object in the block."""
        item = place.value
        first = place if type(item) is tuple else self._firsts.setdefault(id(item), place)
        if first is not place:
            self.script.guard(SameAs(place.register, first.register), place, f"the same object as {first.name}")
        elif type(item) is FunctionType:
            self.script.guard(HasCode(place.register, item), place)
            place.is_typed = True
        elif not (type(item) is Tensor or (is_array(item) and is_traceable(item))):
            self.type_of(place)
        return first

    def fixed(self, place: Place) -> Any:
        """The immutable value itself, for which the block is then kept."""
        self.script.guard(
            Equals(place.register, place.value), place, line=self.line() if place.shown is place else None
        )
        place.shown = place.value
        return place.value

    def type_of(self, item: Any) -> type:
        kind = type(item)
        if kind is Place:
            if not item.is_typed and (item.shown is ABSENT or item.shown is item):
                self.script.guard(HasType(item.register, type(item.value)), item)
                item.is_typed = True
            return type(item.value)
        if kind is Tensor:
            _, place = self.trace.places.get(id(item), (None, None))
            is_eager = place is not None and type(place.value) is Tensor and not state.tapes
            return Tensor if is_eager else item._apparent_type()
        if kind in WRAPPERS:
            return self.type_of(item.target)
        return item.__class__ if kind is Symbolic else item.apparent_type if kind in STAND_INS else kind

    def is_same(self, a: Any, b: Any) -> bool:
        if self.watched and a is not b:
            self._check_identities(a, b)
        a, b = self._outside(a), self._outside(b)
        if a is b:
            return True
        a, b = (a, b) if type(a) is Place else (b, a)
        if type(a) is not Place:
            if (
                not {type(a), type(b)}.isdisjoint((Symbolic, Tensor))
                and self.type_of(a) is self.type_of(b) is not np.ndarray
            ):
                raise Stop("`is` on a number")
            return False
        if type(b) is Place:
            return self.value(self.derived(operator.is_, [a, b]))
        if type(b) is Symbolic and self.type_of(a) is b.__class__:
            raise Stop("`is` on a number")
        if b is None or b is operations.EXHAUSTED or is_stateless(b) or is_plain(b):
            self.script.guard((Is if a.value is b else IsNot)(a.register, b), a)
        return a.value is b

    def _check_identities(self, a: Any, b: Any) -> None:
        """What a rolled loop carries or a branch merges is a copy."""
        for own, other in ((a, b), (b, a)):
            if type(own) is Unknown or (
                type(own) is Either and other is not None and other is not operations.EXHAUSTED
            ):
                self.before_use(own)
            real = type(other.value if type(other) is Place else other)
            is_copy = type(own) is Tensor and (self.is_rolling or own._storage in self.merged_arrays)
            if (is_copy and real in (Tensor, np.ndarray)) or (self.is_rolling and type(own) is real in (list, dict)):
                raise Stop("`is` on what a loop or a branch has changed")

    def _outside(self, item: Any) -> Any:
        item = item.target if type(item) in WRAPPERS else item
        return self.trace.places.get(id(item), (None, item))[1]

    def field(self, owner: Any, name: str) -> Any:
        """An attribute that a built-in type keeps in the object itself."""
        if type(owner) is not Place:
            return getattr(owner, name)
        script = self.script
        return self.heap.read(
            owner,
            (ReadAttribute, name),
            lambda: script.read(ReadAttribute, owner, name, f"{owner.name}.{name}", getattr(owner.value, name, ABSENT)),
        )

    def store_field(self, owner: Place, slot: MemberDescriptorType, new: Any) -> None:
        self.heap.store(owner, (ReadAttribute, slot.__name__), slot.__set__, new)

    def derived(self, function: Function, places: Sequence[Place], names: tuple[str, ...] = ()) -> Place:
        """The result of a check that calls `function`, which changes nothing. The last places are keyword arguments."""
        given = [place.value for place in places]
        count = len(given) - len(names)
        value = function(*given[:count], **dict(zip(names, given[count:], strict=True)))
        register = self.script.call(function, [place.register for place in places], names)
        name = f"{getattr(function, '__name__', 'a function')}({', '.join(place.name for place in places)})"
        return Place(register, value, name, self.site())

    def site(self) -> int:
        """A key for what the current line finds, which is the same in every trace."""
        frame = self.frames[-1] if self.frames else None
        site = frame and (id(frame.code), frame.pc)
        self._sites[site] += 1
        return hash((site, self._sites[site], len(self.frames)))

    def natively(
        self,
        function: Function,
        arguments: Sequence[Any],
        keywords: dict[str, Any] = NO_KEYWORDS,
        *,
        is_composite: bool = False,
    ) -> Any:
        """Call something that records array work. Unless that `is_composite`, a part of it may stop the block."""
        trace = self.trace
        self.array_calls += 1
        nodes, writes, had_large_write = len(trace.graph.nodes), trace.writes, trace.has_large_partial_write
        outer = state.line, trace.may_stop
        state.line, trace.may_stop = self.line(), self.may_stop and not is_composite
        try:
            result = trace.operation(function, arguments, keywords, is_composite=is_composite)
            # Writes wait for the graph's last check, which here would take a copy of the array.
            if had_large_write and trace.may_stop and any(map(_delays_writes, trace.graph.nodes[nodes:])):
                raise Stop
        finally:
            state.line, trace.may_stop = outer
            self.is_undone &= writes == trace.writes
        self._check_result(result)
        return result

    def _check_result(self, result: Any) -> None:
        kind = type(result)
        if kind is Tensor:
            if type(result._storage) is Follower:
                self.followers.setdefault(result._storage, self.number)
            if self.may_stop and any(size.late for size in result._storage.unless_written):
                raise Stop  # NumPy decides whether this reshape is a view
        elif kind in (tuple, list):
            for part in self.made(result):
                self._check_result(part)
        elif not (kind in (Symbolic, Place, *WRAPPERS, *STAND_INS) or is_plain(result) or is_stateless(result)):
            is_tree = issubclass(kind, tuple | dict) or hasattr(kind, "__dataclass_fields__")
            if not (is_tree or models.is_object(result)):
                self.unbuildable(result)

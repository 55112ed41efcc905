"""The interpreter that traces a block. It runs the step's Python on stand-ins, and changes nothing outside.

What its frames hold is one of these:

- a `Place`, for anything from outside the block. `value` guards it, and gives what the block computes with;
- a `Tensor` or a `Symbolic` number;
- a constant: an immutable value, or a class, module or built-in function for which the block is kept;
- an object that the block made, which is a real one with stand-ins inside, or else one of `stand_ins.py`.

An operation that no handler understands raises `Stop`. So a missing handler costs time, and never a wrong result.
"""

import operator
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
from opruntime.errors import DeviceError, LimitError, is_from_signal
from opruntime.jit import operations
from opruntime.jit._steps import ABSENT, Equals, HasCode, HasType, Is, IsNot, ReadAttribute, SameAs
from opruntime.jit._tracer import HANDLERS as HANDLERS
from opruntime.jit._tracer import PLAIN, Operations
from opruntime.jit._tracer import is_plain as is_plain
from opruntime.jit.block_trace import BlockTrace, is_traceable
from opruntime.jit.heap import Heap
from opruntime.jit.interpreter import NO_KEYWORDS, Frame, Generator, Interpreter, Raised
from opruntime.jit.libraries import INDEXERS, is_array_function
from opruntime.jit.matrices import Matrix, standing_for
from opruntime.jit.packages import ARRAY_LIBRARIES, package_of
from opruntime.jit.places import Place, Stop, Unbuildable
from opruntime.jit.stand_ins import STAND_INS, WRAPPERS, Callback, Cursor, Range
from opruntime.primitives.dispatch import decide, holds, is_tracing, state
from opruntime.tracing.following import Follower
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, is_array
from opruntime.tracing.trace import SizeMustBeStatic

Function = Callable[..., Any]
Handler = TypeVar("Handler", bound=Function)

NUMBERS = frozenset({bool, int, float, complex})
DESCRIPTORS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
_BY_VALUE = frozenset({bool, complex, bytes, type(None), type(...), type(NotImplemented)})
_STATELESS = frozenset({*DESCRIPTORS, GetSetDescriptorType, MemberDescriptorType, CodeType})


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


def is_immutable(item: Any) -> bool:
    if type(item) in (tuple, frozenset):
        return all(map(is_immutable, item))
    return type(item) not in (list, dict, set) and is_plain(item)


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


class Tracer(Operations, Interpreter):
    """Operations are numbered, but for those that run inside another: in `rt.grad`, say, or in a generator.

    A block can end only at a numbered one. `stop_at` is where this one will.
    """

    def __init__(self, trace: BlockTrace, package: str, *, splits: bool, is_single: bool, stop_at: int | None) -> None:
        Interpreter.__init__(self)
        Operations.__init__(self, trace, package, is_single, stop_at)
        self.heap = Heap(trace.script)
        trace.tracer = self
        self.skips_reports = False  # only the graph is wanted, and not what the step prints or logs
        self.opaque: dict[int, tuple[Any, int]] = {}  # what no step can build, with the operation that made it
        self.followers: dict[Follower, int] = {}  # with the operation that made each
        self.originals: dict[int, tuple[Any, Any]] = {}  # by the id of each copy that opruntime's own code has got
        self.busy_frames: set[Frame] = set()  # of generators and callbacks, if they have done array work
        self.callbacks: list[Callback] = []
        self.generators: dict[Place, Any] = {}  # a copy of each, to draw from
        self.copies: dict[int, Any] = {}  # the memo of those copies
        self.saved_states: dict[Place, int] = {}  # the register for each generator that a check draws from
        self.transforms: list[tuple[str, int | None]] = []  # each running one's module, and the frames below the first
        self.reports: list[Any] = []  # that wait for those to end
        self.item_names: dict[Place, list[str] | None] = {}  # of the call's arguments; None takes the keys
        self.autocasts: list[tuple[int, Any]] = []  # for each open `rt.autocast`, its operation and the dtype outside
        self.trial: Any = None  # the innermost `rolling.trials.Trial`
        self.iterations: list[Any] = []  # each `rolling.iterations.Iteration` that is on trial
        self.exits: dict[Any, Any] = {}  # a `rolling.trials.Exit`, by the frame and the head of its loop
        self.forks: dict[Any, Counter[int]] = {}  # how often each jump is traced in an open branch, by frame and loop
        self.growths: dict[int, Any] = {}  # a `rolling.lists.Growth` by the id of each list that has one
        self.merged_arrays: dict[Any, int] = {}  # the storages that a branch has merged, with their operations
        self._splits = splits
        self._raised: tuple[Any, Any] = None, None  # the step's latest exception, and its line
        self._firsts: dict[int, Place] = {}  # by the id of the object
        self._regions: dict[int, Any] = {}  # by id, the branch or body in which each object was made
        self._sites: Counter[Any] = Counter()

    def close(self) -> None:
        """Let go of the call's objects at once, though much here refers to itself."""
        for callback in self.callbacks:
            callback.tracer = callback.target = None
        self.script.forget_values()
        self.trace.close()
        super().close()
        vars(self).clear()

    def check_balanced(self) -> None:
        for item, at in self.opaque.values():
            if type(item) is Generator and item.frame and item.frame.pc and item.frame.code.has_try:
                raise Unbuildable(item, at)  # only a real one is finalised
        if self.autocasts:
            raise Stop("an rt.autocast around a call for the host", self.autocasts[0][0])

    @property
    def is_rolling(self) -> bool:
        """Whether a loop is being rolled, so that a branch on a value has both its arms traced."""
        return self.trace.is_rolling

    @property
    def splits(self) -> bool:
        """Whether to end the block rather than keep it for a run-time number, since those have kept changing."""
        return self._splits and self.may_stop

    def call_unhandled(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """For `call`, where the function has no entry in `HANDLERS`."""
        raise NotImplementedError

    def call_watching(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def before_use(self, item: Any) -> None:
        """Of something that is watched, by a handler that knows nothing of that."""

    def before_comparing_identities(self, a: Any, b: Any) -> None:
        """Of two different objects, once anything is watched."""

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

    def caught(self, error: BaseException) -> BaseException:
        if type(error) is Raised and not is_from_signal(error.args[0]):
            return error.args[0]
        if type(error) is Raised:
            raise Stop from error.args[0]
        if isinstance(error, Stop | Exception) and not isinstance(error, DeviceError | LimitError | SizeMustBeStatic):
            stop = error if isinstance(error, Stop) else Stop(str(error))
            if error is self._raised[0]:
                stop.args, stop.line = (f"a raise of {type(error).__name__} while tracing: {error}",), self._raised[1]
            stop.line = stop.line or self.line()
            try:
                raise stop from (stop.__cause__ if stop is error else error)
            finally:
                del stop, error  # or the traceback would hold them, and with them the call's objects
        raise error

    def raising(self, error: BaseException) -> Raised:
        self._raised = error, self.line()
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

    def show(self, place: Place) -> Any:
        """What `value` gives for it, the first time."""
        item, script = place.value, self.script
        kind = type(item)
        if kind is int or kind is float:
            return self.trace.number(place)
        if kind is np.ndarray and id(item) not in self._firsts and is_traceable(item):
            self._firsts[id(item)] = place
            return self.trace.array(place)
        if kind is str and (place.is_unsteady or self.trace.symbols.varies(place.key, item)):
            self.type_of(place)
            return place
        if kind is str or kind in _BY_VALUE or issubclass(kind, np.dtype):
            return self.fixed(place)
        if kind in (slice, range):
            self.type_of(place)
            parts = tuple([self.value(self.field(place, name)) for name in ("start", "stop", "step")])
            return kind(*parts) if kind is slice or is_plain(parts) else Range(parts)
        if is_stateless(item) or kind in PLAIN:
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
        if kind is np.matrix and type(array := self.value(self.derived(np.asarray, [place]))) is Tensor:
            matrix = standing_for(array)
            self.trace.places[id(matrix)] = matrix, place
            return matrix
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
        if kind is Matrix:
            return np.matrix
        return item.__class__ if kind is Symbolic else item.apparent_type if kind in STAND_INS else kind

    def is_same(self, a: Any, b: Any) -> bool:
        if b is operations.EXHAUSTED and type(a) in (int, str, tuple):
            return False
        if self.watched and a is not b:
            self.before_comparing_identities(a, b)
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
        called = getattr(function, "__name__", "a function")
        is_conversion = called.startswith("_") and not called.endswith("_")  # of ours, which the user has not called
        name = places[0].name if is_conversion and places else f"{called}({', '.join(x.name for x in places)})"
        return Place(register, value, name, self.site())

    def site(self) -> int:
        """A key for what the current line finds, which is the same in every trace."""
        frame = self.frames[-1] if self.frames else None
        site = frame and (id(frame.code), frame.pc)
        self._sites[site] += 1
        return hash((site, self._sites[site], len(self.frames)))

    def note_unusual(self, result: Any) -> None:
        """Of `natively`, if it is no tensor, list or tuple, and not plain."""
        kind = type(result)
        if not (kind in (Symbolic, Place, *WRAPPERS, *STAND_INS) or is_stateless(result)):
            is_tree = issubclass(kind, tuple | dict) or hasattr(kind, "__dataclass_fields__")
            if not (is_tree or models.is_object(result)):
                self.unbuildable(result)

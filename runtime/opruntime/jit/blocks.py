"""From a point of a call to the block that replays what comes next.

Note [Blocks]. A call is a chain of blocks. Each one checks what it reads, runs a graph, does its stores, and then
either returns or leaves one operation to the host: a `print`, a library's call, the truth of a computed value. By then
all that the step's frames hold is real, so the host's call sees what it would see in plain Python, and the next block
starts from those values as the first did from the arguments. Three things follow.

- A block has no effect until it can no longer miss. So a miss or an error can always try another block, trace a new
  one, or go on as plain Python, and no effect is ever repeated.
- Tracing has no effect either. So it can start over, to end the block at an earlier operation.
- Blocks belong to a place in the code, not to a path. So k branches need about 2k blocks, and a loop with a host's call
  in it needs a few.
"""

import inspect
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from opruntime.backends import clusters
from opruntime.backends.base import Device
from opruntime.errors import AssumptionFailed, DeviceError, LimitError, Line, TraceError, at_line, is_from_signal
from opruntime.executor import Executor
from opruntime.ir.graph import Graph, Value
from opruntime.jit import costs, draws, polyfills
from opruntime.jit._dispatcher import Block, Point
from opruntime.jit._steps import Apart, Gather, Script, Step, ToArray
from opruntime.jit.block_trace import BlockTrace, DrawEarlier, OnAnotherDevice
from opruntime.jit.differentiated import DifferentiatedTrace
from opruntime.jit.heap import IMMUTABLE_TYPE
from opruntime.jit.interpreter import NO_KEYWORDS, Generator
from opruntime.jit.lifetimes import finalisable
from opruntime.jit.operations import call_spread
from opruntime.jit.packages import is_users
from opruntime.jit.places import Obstacle, Place, RunPlainly, Stop, Unbuildable
from opruntime.jit.points import point_after
from opruntime.jit.results import Results
from opruntime.jit.rolling.identities import check_merged_arrays
from opruntime.jit.rolling.tracer import RollingTracer
from opruntime.jit.stand_ins import Bound, Closure
from opruntime.jit.symbols import History
from opruntime.jit.tracer import Tracer
from opruntime.ops.host.library import name_of
from opruntime.passes._walks import operands_of, primitives_of, unlink
from opruntime.passes.simplify import drop_dead_work
from opruntime.primitives.dispatch import state, without_collection
from opruntime.primitives.views import repeats_elements
from opruntime.tracing.random_state import is_state
from opruntime.tracing.trace import SizeMustBeStatic

_DECISIONS_BEFORE_SPLITTING = 3


@dataclass
class Job:
    """With `is_single` the block has to be the whole call, and then `Stop` says why it cannot."""

    point: Point
    values: list[Any]
    history: History
    package: str
    device: str | None
    build: Callable[[Graph, Device], Executor]
    points: dict[Any, Point] = field(default_factory=dict)
    is_single: bool = False
    keeps_unused_arguments: bool = False

    def __post_init__(self) -> None:
        self.finalisable = finalisable(self.values)  # before a trace refers to them


class Store(NamedTuple):
    """A step of a block's finish that changes an object from outside, which is the first operand."""

    step: Step
    function: Callable[..., Any]
    operands: list[int]
    name: str


@dataclass
class _Plan:
    """What an attempt must know from its start, and only an earlier one can find out. Each change is for good."""

    device: Device | None = None
    static: set[Hashable] = field(default_factory=set)
    stop_at: int | None = None
    cause: str = ""
    fallback: tuple[str, Line | None, bool] | None = None


def trace_block(job: Job) -> Block:
    with without_collection():
        return _rolled_or_else_unrolled(job)


def _rolled_or_else_unrolled(job: Job) -> Block:
    """A rolled loop leaves some values to the run that an unrolled one knows, which must not cost the replay."""
    history = job.history
    history.has_rolled = False
    try:
        block = _traced(job)
        if not history.has_rolled or block.fallback is None or block.fallback[2]:
            return block
    except (Obstacle, AssumptionFailed, IndexError) as signal:  # a check may fail where the trace runs its graph
        if not history.has_rolled or signal.args == (None,):
            raise
    history.rolls = False
    try:
        return _traced(job)
    finally:
        history.rolls = True


def _traced(job: Job) -> Block:
    plan = _Plan()
    kind = DifferentiatedTrace if state.tapes else BlockTrace
    splits = job.history.changed_decisions >= _DECISIONS_BEFORE_SPLITTING
    while True:
        trace = kind(job.history, job.device, plan.device, plan.static)
        t = RollingTracer(trace, job.package, splits=splits, is_single=job.is_single, stop_at=plan.stop_at)
        try:
            block, graph = while_tracing(t, _attempt, job, t, plan)
            return _completed(job, t, block, graph)
        except OnAnotherDevice as signal:
            plan.device = signal.args[0]
        except DrawEarlier:
            plan = _Plan(plan.device, plan.static | {DrawEarlier})
        except SizeMustBeStatic as signal:
            if not (keys := trace.symbols.keys_of(signal.args[0].symbols)):
                raise RunPlainly("a reshape that is a view for some run-time sizes alone") from None
            plan = _Plan(plan.device, plan.static | keys)
        except Stop as stop:
            if job.is_single:
                raise
            if stop.at is None or (plan.stop_at is not None and stop.at >= plan.stop_at):
                raise RunPlainly(stop.problem) from None
            if type(stop) is not Unbuildable:
                plan.cause = stop.args[0] or plan.cause
            else:
                end = f", which ends at {plan.cause or _operation_name(t)}" if t.number == plan.stop_at else ""
                is_error = plan.fallback and plan.fallback[2]  # then the block that meets it will report it
                plan.cause = stop.problem + end
                plan.fallback = _fallback_for(t, stop) or (None if is_error else plan.fallback)
            plan.stop_at = stop.at
        finally:
            job.history.idle_operations += max(t.idle_operations, 0)
            if kind is BlockTrace:  # the other kind keeps nodes for a backward pass
                unlink(trace.graph.nodes)
            t.close()


def while_tracing(t: Tracer, function: Callable[..., Any], *arguments: Any) -> Any:
    """It is no context manager, since Ctrl-C can come before one's `__exit__` has begun."""
    outer = state.context, state.tapes, state.line, state.autocast
    try:
        t.trace.__enter__()
        return function(*arguments)
    finally:
        state.context, state.tapes, state.line, state.autocast = outer


def start(t: Tracer, point: Point, values: list[Any]) -> None:
    """Give the tracer the frames of `point`."""
    is_first = point.frames.positions[-1].pc == 0
    places = [
        Place(t.script.register(), value, name, (id(point), index), is_argument=index > 0 or not is_first)
        for index, (value, name) in enumerate(zip(values, point.frames.names(), strict=True))
    ]
    t.trace.takes_tensors, t.trace.starts_call = t.trace.takes_tensors or point.frames.takes_tensors, is_first
    t.frames += point.frames.frames(places)
    t.script.shown.extend(places)  # so that no cycle keeps their values once the trace has ended
    if is_first:
        function, arguments, keywords = places
        function.name = getattr(values[0], "__name__", "the step")
        arguments.is_typed = keywords.is_typed = True
        t.item_names = {arguments: parameter_names(values[0], len(values[1])), keywords: None}
    elif type(values[-1]) in (float, str):
        places[-1].is_unsteady = True


def parameter_names(function: Callable[..., Any], count: int, indexed: str = "{}[{}]") -> list[str]:
    """Names for at least `count` positional arguments. Those that go to a `*rest` are `indexed`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arguments")
    return names + [indexed.format(rest, index) for index in range(count - len(names))]


def _attempt(job: Job, t: RollingTracer, plan: _Plan) -> tuple[Block, Graph]:
    block, trace = Block(), t.trace
    start(t, job.point, job.values)
    t.finalisable = job.finalisable
    if job.keeps_unused_arguments:
        t.skips_reports = True
        t.opened(t.frames[0].slots[1])
    try:
        returned, is_whole = t.resume(), True
    except Stop as stop:
        if is_from_signal(stop.__cause__):
            raise stop.__cause__ from None  # type: ignore[misc]
        if trace.has_drawn_scalar or t.runs_users_code or job.is_single:
            trace.prefer_early_draws()
        if t.number != plan.stop_at:
            plan.fallback, plan.cause = _fallback_for(t, stop), stop.args[0]
        stop.at = t.number if t.number == plan.stop_at else _outermost_idle_call(t)
        if job.is_single or stop.at != t.number or not t.is_undone:
            raise
        is_whole = False
    except (SizeMustBeStatic, DeviceError, LimitError):
        raise
    except Exception as error:
        if t.frames or is_from_signal(error):
            raise
        raise RunPlainly(None) from error  # the step raises it, and plain Python will say so best
    t.check_balanced()
    t.heap.guard_aliases()
    results, t.script.steps = Results(t), []
    block.stores = []
    for function, operands in t.heap.effects:
        t.script.call(function, registers := [results.register_for(operand, is_result=False) for operand in operands])
        owner_name = operands[0].name if type(operands[0]) is Place else operands[0].__name__
        block.stores.append(Store(t.script.steps[-1], function, registers, owner_name))
    if is_whole:
        block.result = results.register_for(returned, is_result=True)
    else:
        _leave_to_host(job, t, results, block)
        block.summary = [at_line(f"host node: {_operation_name(t)}", t.line()) + (plan.cause and f", for {plan.cause}")]
        block.fallback = plan.fallback
    check_merged_arrays(t, [tensor for tensor, _ in results.arrays.tensors()])
    if isinstance(trace, DifferentiatedTrace):
        trace.add_backward(t, results.arrays)
    uses, t.script.steps = t.script.steps, []
    results.arrays.add_steps()
    block.finish, t.script.steps = Script(t.script.steps + uses), t.script.checks
    block.outputs = tuple(results.arrays.outputs)
    graph = trace.finish(list(results.arrays.outputs.values()))
    if trace.has_drawn_scalar and any(n.primitive.defines or n.primitive.assumes for n in drop_dead_work(graph).nodes):
        trace.prefer_early_draws()
    _choose_inputs(trace, graph, keep_arguments=job.keeps_unused_arguments)
    _keep_writes_apart(trace, graph)
    return block, graph


def _outermost_idle_call(t: Tracer) -> int:
    """The operation to leave to the host. Within a library, that is as much as has had no array work."""
    at = t.number
    for frame in reversed(t.frames):
        if t.is_users(frame) or frame.entered is None or frame.entered[1] != t.nodes_before:
            break
        if frame.code.code is polyfills.after_reports.__code__:
            break  # the call that it stands in for has had its array work
        if frame.scope is not vars(polyfills) and any(_is_users_function(t, slot) for slot in frame.slots):
            break  # as in a decorator, whose array work is still to come
        at = frame.entered[0]
    return at


def _is_users_function(t: Tracer, item: Any) -> bool:
    real = item.value if type(item) is Place else item
    if type(real) is CellType:
        return real != CellType() and _is_users_function(t, real.cell_contents)
    real = real.__func__ if type(real) is MethodType else real
    if type(real) is Closure:
        return is_users(real.code.co_filename, real.scope, t.package)
    return type(real) is FunctionType and is_users(real.__code__.co_filename, real.__globals__, t.package)


def _fallback_for(t: Tracer, stop: Stop) -> tuple[str, Line | None, bool] | None:
    """What keeps the user's own Python from being replayed, where that is, and whether it is just an exception."""
    if type(stop) is Unbuildable:
        frame = stop.item.frame if type(stop.item) is Generator else None
        is_lost = frame is not None and t.is_users(frame) and (stop.is_result or frame in t.busy_frames)
        return (stop.problem, frame.code.lines[frame.pc], False) if is_lost and frame else None
    is_error = stop.__cause__ is not None and not isinstance(stop.__cause__, TraceError)
    return (stop.problem, stop.line, is_error) if t.runs_users_code else None


def _leave_to_host(job: Job, t: Tracer, results: Results, block: Block) -> None:
    function, operands, keywords = t.operation
    block.successor, values = point_after(t, job.points)
    results.register_for(t.handled, is_result=False)
    registers = [results.register_for(part, is_result=False) for part in (function, tuple(operands))]
    registers.append(results.register_for(keywords, is_result=False) if keywords else t.script.number(NO_KEYWORDS))
    registers.append(t.script.call(list, [results.register_for(tuple(values), is_result=False)]))
    block.result = results.arrays.tuple_of(registers)
    results.check_followers()
    frame = next((frame for frame in reversed(t.frames) if frame.scope is not vars(polyfills)), t.frames[-1])
    block.caller, block.route = frame.caller(), tuple([frame.operations for frame in t.frames])


def _operation_name(t: Tracer) -> str:
    function, operands, _ = t.operation
    passes_on = function is call_spread or function is operator.call or function is polyfills.on_host
    return _spelled(operands[0] if passes_on else function)


def _spelled(function: Any) -> str:
    if type(function) is Bound:
        return function.function if type(function.function) is str else _spelled(function.function)
    if type(function) is Closure:
        return function.code.co_name
    real = function.value if type(function) is Place else function
    is_named = issubclass(type(real), type) or type(real).__flags__ & IMMUTABLE_TYPE  # asking another may run its code
    return name_of(real if is_named else type(real)).removeprefix("builtins.")


def _choose_inputs(trace: BlockTrace, graph: Graph, *, keep_arguments: bool) -> None:
    """Drop the inputs that nothing uses, and put the arguments first."""
    arguments = {value for value, source in trace.sources.items() if source.place.is_argument}
    used = {given.value for given in graph.inputs}.intersection(operands_of(graph))
    used.update(graph.outputs, graph.writes, graph.writes.values(), arguments if keep_arguments else ())
    graph.inputs = sorted((x for x in graph.inputs if x.value in used), key=lambda x: x.value not in arguments)


def _keep_writes_apart(trace: BlockTrace, graph: Graph) -> None:
    """Kernels take a written input to share no memory with any input, itself included. The host does such a write."""
    used = {given.value for given in graph.inputs}
    sources = [s for value, s in trace.sources.items() if s.extent and (value in used or s.is_read_early)]
    written = [source for source in sources if source.exclusive_at]
    if not written:
        return
    groups = [[sources[index] for index in group] for group in clusters([source.place.value for source in sources])]
    shared = [source for group in groups if len(group) > 1 for source in group]
    shared += [source for source in written if repeats_elements(source.storage.layout)]
    if writes := [source.exclusive_at for source in shared if source.exclusive_at]:
        raise Stop("a write to, or a gradient of, an array that shares memory with another", min(writes))
    if len(sources) > 1:
        read = [source.extent for source in sources if source.extent and not source.exclusive_at]
        step = Apart([source.extent for source in written if source.extent], read)
        trace.script.guard(step, None, "an array that the step writes overlaps another")


def _completed(job: Job, t: RollingTracer, block: Block, graph: Graph) -> Block:
    trace, script = t.trace, t.script
    block.has_effects = any(primitive.effect or primitive.exchanges for primitive in primitives_of(graph))
    block.draws_from_state = any(is_state(source.place.value) for source in trace.sources.values())
    block.locks = tuple(trace.generator_locks.values())
    executor, block.inputs, notes = None, (), t.unrolled_notes[:]
    if graph.nodes or graph.outputs or job.is_single:
        executor = job.build(graph, trace.device)
        sizes = [script.number(size) for size in executor.graph.parameters]
        block.parameters = script.register(())
        if sizes:
            script.steps.append(Gather(sizes, block.parameters))
        scalars = {value: expression for (expression, _), value in trace.scalars.items()}
        block.inputs = tuple([_input_register(trace, given.value, scalars) for given in graph.inputs])
        notes += [at_line(_described(node.op), node.line) for node in executor.graph.execution_order if node.is_host]
    block.summary = [*dict.fromkeys(notes), *(block.summary or ())]
    block.check, block.notes, block.rewind = Script(script.steps), script.notes(), draws.rewinder(t)
    block.gain = costs.gain_of(block, graph, t.operations, t.numpy_time, len(job.values))
    block.autocast, block.is_differentiated = state.autocast, bool(state.tapes)
    block.complete(executor, script.blank)
    return block


def _described(op: str) -> str:
    """A node that Python runs in the middle of a graph."""
    if op in ("read_size", "read_number", "scalar", "assume"):
        return "in Python: a number or a size that depends on values"
    return "in Python: the test of a loop or a branch" if op in ("loop", "repeat", "branch") else f"library call: {op}"


def _input_register(trace: BlockTrace, value: Value, scalars: dict[Value, Any]) -> int:
    source = trace.sources.get(value)
    if source is not None and source.extent is not None:
        return source.place.register
    number = source.place.register if source else trace.script.number(scalars[value])
    trace.script.steps.append(ToArray(number, value.dtype, register := trace.script.register()))
    return register

"""From one call of a step to the entry that replays it."""

import gc
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from opruntime.backends import bounds
from opruntime.backends.base import Array
from opruntime.calls.call_trace import CallTrace, Source
from opruntime.calls.differentiated import DifferentiatedTrace, NotOneEntry
from opruntime.calls.guards import clock
from opruntime.calls.guards.history import History
from opruntime.calls.guards.overlaps import Setting, TraceAgain, clusters, cover
from opruntime.calls.guards.recipe import Note, Recipe, describe
from opruntime.calls.interrupts import HeldInterrupts
from opruntime.calls.results import Results
from opruntime.calls.running import running
from opruntime.calls.state.bindings import Busy
from opruntime.calls.state.changes import Change, close
from opruntime.calls.state.containers import unpack
from opruntime.calls.state.sealed import SealBroken
from opruntime.calls.state.walk import Walk
from opruntime.errors import TraceError, trace_error
from opruntime.executor import Executor
from opruntime.ir.graph import Graph
from opruntime.ir.symbolic import Expr, compile_expressions
from opruntime.jit._dispatcher import Entry
from opruntime.jit._guard import Apart, Call, Equals, Extent, Gather, Is, Program, ReadItem, ToArray
from opruntime.ops.host.draws_streams import rewinder
from opruntime.primitives.dispatch import state
from opruntime.primitives.views import repeats_elements
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.tracing.trace import SizeMustBeStatic

_MOST_ATTEMPTS = 20


class Job(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    history: History
    device: str | None
    build: Callable[[Graph, Any], Executor]  # from the graph and its device
    keeps_unused_arguments: bool = False


def trace_call(job: Job) -> tuple[Entry, list[Any]]:
    """The entry for a call, and the registers with which to run that call. Nothing has been written yet."""
    setting, static = Setting(), set[Hashable]()
    suspects = set[Hashable]()  # the part of `static` that should stay so in later traces
    kind = DifferentiatedTrace if state.tapes else CallTrace
    attempts = 0
    with HeldInterrupts() as interrupts, collector_paused():
        while attempts < _MOST_ATTEMPTS:
            attempts += 1
            trace = kind(Recipe(job.arguments, job.keywords), job.history, job.device, setting, static | suspects)
            trace.clock.is_followed = clock.KEY not in static | suspects | job.history.settled
            try:
                entry, registers = _attempt(job, trace, interrupts)
                job.history.settled |= suspects
                return entry, registers
            except Busy as busy:
                attempts -= 1
                interrupts.allowing(busy.finished.wait)
            except SealBroken:
                attempts -= 1
            except TraceAgain as again:
                setting = again.setting
            except SizeMustBeStatic as signal:
                if not (keys := trace.symbols.keys_of(signal.args[0].symbols)):
                    raise undecided_view() from None
                static |= keys
            except NotOneEntry:
                raise
            except Exception:  # being dynamic must never be what fails
                if not (keys := trace.symbols.keys_of(trace.clock.readings) or trace.symbols.likeliest_culprits()):
                    raise
                suspects |= keys
            finally:
                trace.close()
    raise trace_error("The arrays that the step uses change each time it is traced", "Pass them as arguments.")


def undecided_view() -> TraceError:
    """For a size that has to be static, and cannot be made so."""
    problem = "Whether a reshape is a view depends on a size that is known only at run time"
    return trace_error(problem, "Copy the result of the reshape before writing to either.")


@contextmanager
def collector_paused() -> Iterator[None]:
    """A trace makes many objects and frees few, so each collection would only scan them again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _attempt(job: Job, trace: CallTrace, interrupts: HeldInterrupts) -> tuple[Entry, list[Any]]:
    recipe, walk = trace.recipe, Walk(trace, job.history.unsteady, job.history.unsealed)
    with trace:
        try:
            function, arguments, keywords = enter_call(walk, job.function, job.arguments, job.keywords)
            with running(trace, walk, job.function):
                returned = interrupts.allowing(function, *arguments, **keywords)
        except Exception:  # perhaps from a value that was evaluated without a write that it should have seen
            walk.break_seals()  # or from compiled code that wants the real container
            _retrace_overlaps(trace, [source for source in trace.sources.values() if source.extent])
            raise
        finally:
            changes = close(walk)
        trace.pins.refuse_changes(source.place.value for source in trace.sources.values() if source.is_written)
        trace.pins.refuse_changes(change.replaces for change in changes)
        results, entry = Results(trace, walk), Entry()
        _write_back(changes, results, trace.takes_tensors)
        entry.result = results.register_for(returned, tensors=trace.takes_tensors)
        if isinstance(trace, DifferentiatedTrace):
            trace.add_backward(results, walk)
        entry.finish = Program(results.finish())
        entry.outputs = tuple(results.outputs)
        graph = trace.finish(list(results.outputs.values()))
        _choose_inputs(trace, graph, keep_arguments=job.keeps_unused_arguments)
        _keep_writes_apart(trace, graph)
    walk.variables.guard_absences()
    _keep_objects_distinct(walk)
    executor = interrupts.allowing(job.build, graph, trace.device)
    entry.rewind = rewinder(trace)
    _compute_numbers(trace, graph, results, executor, entry)
    entry.guard, entry.prepare = Program(recipe.guard.steps), Program(recipe.prepare.steps)
    entry.notes = recipe.guard.notes | recipe.prepare.notes
    hidden = [s.place for s in trace.sources.values() if s.is_written and s.extent and not s.place.is_argument]
    entry.hidden_writes = {place.name: bounds(place.value) for place in hidden if place.value.size}
    entry.complete(executor, recipe.blank())
    registers = recipe.examples[:]
    misfit = entry.prepare.run(registers)
    assert misfit < 0, entry.notes.get(entry.prepare.steps[misfit])
    return entry, registers


def enter_call(
    walk: Walk, step: Callable[..., Any], given: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function, the arguments and the keywords with which to call the step in a trace."""
    recipe = walk.recipe
    for attribute, name in (("autocast", "the autocast dtype"), ("is_differentiating", "whether a gradient is taken")):
        mode = recipe.attribute(recipe.constant(state), attribute, name)
        recipe.guard.check(Is(mode.register, mode.value), mode)
    function = walk.enter_step(step)
    names = parameter_names(step, len(given))
    arguments = [walk.enter(place) for place in unpack(recipe, recipe.arguments, given, names.__getitem__)]
    places = unpack(recipe, recipe.keywords, keywords, str)
    return function, arguments, dict(zip(keywords, map(walk.enter, places), strict=True))


def parameter_names(function: Callable[..., Any], count: int, indexed: str = "{}[{}]") -> list[str]:
    """Names for at least `count` positional arguments. Those that go to a `*rest` are `indexed`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arguments")
    return names + [indexed.format(rest, index) for index in range(count - len(names))]


def _write_back(changes: list[Change], results: Results, tensors: bool) -> None:
    for change in changes:
        as_tensors = tensors or is_tensor(change.replaces)
        operands = [results.register_for(operand, tensors=as_tensors) for operand in change.operands]
        results.call(change.function, [change.owner.register, *operands])


def _choose_inputs(trace: CallTrace, graph: Graph, *, keep_arguments: bool) -> None:
    """Drop the inputs that nothing uses, and put the arguments first."""
    places = {value: source.place for value, source in trace.sources.items()}
    arguments = {value: place.route() for value, place in places.items() if place.is_argument}
    used = {operand for node in graph.nodes for operand in node.operands}
    used.update(graph.outputs, graph.writes, graph.writes.values())
    used.update(arguments if keep_arguments else ())
    inputs = [entry for entry in graph.inputs if entry.value in used]
    graph.inputs = sorted(inputs, key=lambda entry: (entry.value not in arguments, arguments.get(entry.value) or []))


def _keep_writes_apart(trace: CallTrace, graph: Graph) -> None:
    """Kernels take a written input to share no memory with any input, itself included."""
    trace.cover_flat_inputs()
    sources = [source for entry in graph.inputs if (source := trace.sources.get(entry.value)) and source.extent]
    _retrace_overlaps(trace, sources)
    written = [source for source in sources if source.is_written]
    for source in written:
        if repeats_elements(source.storage.layout):
            problem = f"The step writes to {source.place.name}, some of whose elements lie at one address"
            raise trace_error(problem, "Pass a copy of it.")
    if written and len(sources) > 1:
        read = [source.extent for source in sources if source.extent and not source.is_written]
        step = Apart([source.extent for source in written if source.extent], read)
        trace.recipe.prepare.expect(step, "an array that the step writes overlaps another")


def _retrace_overlaps(trace: CallTrace, sources: list[Source]) -> None:
    if not any(source.is_written for source in sources):
        return
    groups = [[sources[position] for position in group] for group in clusters([s.place.value for s in sources])]
    regions = [_region(group) for group in groups if len(group) > 1 and any(source.is_written for source in group)]
    if regions:
        raise TraceAgain(trace.setting._replace(regions=(*regions, *trace.setting.regions)))


def _region(sources: list[Source]) -> Array:
    arrays = [source.place.value for source in sources]
    if len({array.dtype for array in arrays}) == 1:
        with suppress(LookupError):
            return cover(*arrays)
    names = " and ".join(source.place.name for source in sources)
    raise trace_error(f"{names} share memory under different types, and the step writes it", "Pass a copy of one.")


def _keep_objects_distinct(walk: Walk) -> None:
    """Two objects that were distinct must not turn out to be one: the step may change one, or compare them."""
    places = walk.by_likeness + [b.owner for b in walk.variables.bindings if b.is_stored and b.key == "cell_contents"]
    if walk.variables.mentioned.compares_identities:
        places += [place for place in walk.places.values() if is_array(place.value) or is_tensor(place.value)]
    counts = Counter(type(place.value) for place in places)
    extents = [Extent(place.register) for place in places if counts[type(place.value)] > 1]
    if extents:
        walk.recipe.guard.steps += extents
        walk.recipe.guard.expect(Apart(extents, []), "one object is now reached where two were")


def _compute_numbers(trace: CallTrace, graph: Graph, results: Results, executor: Executor, entry: Entry) -> None:
    """One Python function gives each call its guards, its sizes and its scalar inputs."""
    recipe, prepare = trace.recipe, trace.recipe.prepare
    guards = {results.number(expression): (expression, value) for expression, value in graph.guards.items()}
    sizes = [results.number(size) for size in executor.graph.parameters]
    scalars = {value: results.number(expression) for (expression, _), value in trace.scalars.items()}
    if results.numbers or trace.attempted:
        symbols: dict[Expr, int] = dict(trace.symbols.registers.items())
        evaluate = compile_expressions(list(symbols), list(results.numbers), also=trace.attempted)
        step = Call(evaluate, symbols.values(), found := recipe.register(), (ArithmeticError, ValueError, TypeError))
        prepare.expect(step, "arithmetic on a size or scalar fails")
        prepare.steps += [ReadItem(found, index, register) for index, register in enumerate(results.numbers.values())]
    for register, (expression, value) in guards.items():
        prepare.steps.append(holds := Equals(register, value))
        prepare.notes[holds] = Note(register, str(expression), describe(value), line=trace.read_at.get(expression))
    entry.parameters = recipe.register() if sizes else recipe.constant(()).register
    if sizes:
        prepare.steps.append(Gather(sizes, entry.parameters))
    inputs = []
    for value, _, _ in graph.inputs:
        source = trace.sources.get(value)
        register = scalars[value] if source is None else source.place.register
        if source is None or source.extent is None:
            prepare.steps.append(ToArray(register, value.dtype, register := recipe.register()))
        inputs.append(register)
    entry.inputs = tuple(inputs)

"""From one call of a step to the entry that replays it."""

import gc
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from opruntime._dispatcher import Entry
from opruntime._guard import Apart, Call, Equals, Extent, Gather, Is, Program, ReadItem, ToArray
from opruntime.calls.bindings import Busy
from opruntime.calls.call_trace import CallTrace
from opruntime.calls.changes import Change, close
from opruntime.calls.containers import unpack
from opruntime.calls.history import History
from opruntime.calls.interception import intercepted
from opruntime.calls.overlaps import Setting, TraceAgain, clusters, cover, repeats_elements
from opruntime.calls.recipe import Place, Recipe
from opruntime.calls.results import Results
from opruntime.calls.walk import Walk
from opruntime.errors import trace_error
from opruntime.executor import Executor
from opruntime.ir.graph import Graph
from opruntime.ir.symbolic import Expr, compile_expressions
from opruntime.ops.draws_streams import rewinder
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import is_tensor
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
    attempts = 0
    with _collector_paused():
        while attempts < _MOST_ATTEMPTS:
            attempts += 1
            trace = CallTrace(Recipe(job.arguments, job.keywords), job.history, job.device, setting, static)
            try:
                entry, registers = _attempt(job, trace)
                job.history.settled |= static - _only_this_call(static)
                return entry, registers
            except Busy as busy:
                attempts -= 1
                busy.finished.wait()
            except TraceAgain as again:
                setting = again.setting
            except Exception as error:
                suspects = _suspects(trace, error)
                if not suspects and isinstance(error, SizeMustBeStatic):
                    problem = "Whether a reshape is a view depends on a size that is known only at run time"
                    raise trace_error(problem, "Copy the result of the reshape before writing to either.") from None
                if not suspects:
                    raise
                static |= suspects
            finally:
                trace.close()
    raise trace_error("The arrays that the step uses change each time it is traced", "Pass them as arguments.")


_FOR_THIS_CALL = "for this call"


def _only_this_call(static: set[Hashable]) -> set[Hashable]:
    return static if _FOR_THIS_CALL in static else set()


def _suspects(trace: CallTrace, error: Exception) -> set[Hashable]:
    """The run-time values to make static for another attempt, since being dynamic must never be what fails."""
    keys = trace.symbols.keys
    if isinstance(error, SizeMustBeStatic):
        found = {key for symbol in error.args[0].symbols for key in keys.get(symbol, ())}
        return found | {_FOR_THIS_CALL} if found else found
    scalars = [symbol for symbol in keys if not symbol.is_dimension]
    return {key for symbol in scalars or keys for key in keys[symbol]}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace makes many objects and frees few, so each collection would only scan them again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _attempt(job: Job, trace: CallTrace) -> tuple[Entry, list[Any]]:
    recipe, walk = trace.recipe, Walk(trace, job.history.unsteady)
    with trace:
        try:
            function, arguments, keywords = _enter_call(job, walk)
            trace.start()
            with trace.allocations, intercepted(trace, job.function):
                returned = function(*arguments, **keywords)
        finally:
            changes = close(walk)
        results, entry = Results(trace, walk), Entry()
        _write_back(changes, results, trace.takes_tensors)
        entry.result = results.register_for(returned, tensors=trace.takes_tensors)
        entry.finish = Program(results.finish())
        entry.outputs = tuple(results.outputs)
        graph = trace.finish(list(results.outputs.values()))
        _choose_inputs(trace, graph, keep_arguments=job.keeps_unused_arguments)
        _keep_writes_apart(trace, graph)
    _keep_owners_apart(walk, changes)
    entry.executor = job.build(graph, trace.device)
    entry.rewind = rewinder(trace)
    _compute_numbers(trace, graph, results, entry)
    entry.guard, entry.prepare = Program(recipe.guard.steps), Program(recipe.prepare.steps)
    entry.notes = recipe.guard.notes | recipe.prepare.notes
    entry.blank = recipe.blank()
    registers = recipe.examples[:]
    misfit = entry.prepare.run(registers)
    assert misfit < 0, entry.notes.get(entry.prepare.steps[misfit])
    return entry, registers


def _enter_call(job: Job, walk: Walk) -> tuple[Any, list[Any], dict[str, Any]]:
    recipe = walk.recipe
    walk.user_code.admit(getattr(job.function, "__module__", ""))
    autocast = recipe.attribute(recipe.constant(state), "autocast", "the autocast dtype")
    recipe.guard.check(Is(autocast.register, autocast.value), autocast)
    root = recipe.constant(job.function, getattr(job.function, "__name__", "the function"))
    function = walk.enter(root)
    names = _parameter_names(job.function, len(job.arguments))
    arguments = [walk.enter(place) for place in unpack(recipe, recipe.arguments, job.arguments, names.__getitem__)]
    places = unpack(recipe, recipe.keywords, job.keywords, str)
    return function, arguments, dict(zip(job.keywords, map(walk.enter, places), strict=True))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arguments")
    return names + [f"{rest}[{index}]" for index in range(count - len(names))]


def _write_back(changes: list[Change], results: Results, tensors: bool) -> None:
    for change in changes:
        as_tensors = tensors or is_tensor(change.replaces)
        operands = [results.register_for(operand, tensors=as_tensors) for operand in change.operands]
        results.call(change.function, [change.owner.register, *operands])


def _choose_inputs(trace: CallTrace, graph: Graph, *, keep_arguments: bool) -> None:
    """Drop the inputs that nothing uses, and put the arguments first."""

    def is_argument(entry: Any) -> bool:
        return entry.value in trace.sources and trace.sources[entry.value].place.is_argument

    used = {operand for node in graph.nodes for operand in node.operands}
    used.update(graph.outputs, graph.writes, graph.writes.values())
    inputs = [entry for entry in graph.inputs if entry.value in used or (keep_arguments and is_argument(entry))]
    graph.inputs = sorted(inputs, key=lambda entry: not is_argument(entry))


def _keep_writes_apart(trace: CallTrace, graph: Graph) -> None:
    """Kernels take a written input to share no memory with any input, itself included."""
    trace.cover_flat_inputs()
    if not graph.writes:
        return
    sources = [source for entry in graph.inputs if (source := trace.sources.get(entry.value)) and source.extent]
    written = [source.storage.origin in graph.writes for source in sources]
    regions = []
    for group in clusters([source.place.value for source in sources]):
        if len(group) > 1 and any(written[position] for position in group):
            regions.append(_region([sources[position].place for position in group]))
    if regions:
        raise TraceAgain(trace.setting._replace(regions=(*regions, *trace.setting.regions)))
    for source, is_written in zip(sources, written, strict=True):
        if is_written and repeats_elements(source.storage.layout):
            problem = f"The step writes to {source.place.name}, some of whose elements lie at one address"
            raise trace_error(problem, "Pass a copy of it.")
    if len(sources) > 1:
        extents = [[s.extent for s, w in zip(sources, written, strict=True) if w is wanted] for wanted in (True, False)]
        trace.recipe.prepare.expect(Apart(*extents), "an array that the step writes overlaps another")  # type: ignore[arg-type]


def _region(places: list[Place]) -> Any:
    arrays = [place.value for place in places]
    try:
        if len({array.dtype for array in arrays}) == 1:
            return cover(*arrays)
    except LookupError:
        pass
    names = " and ".join(place.name for place in places)
    raise trace_error(f"{names} share memory under different types, and the step writes it", "Pass a copy of one.")


def _keep_owners_apart(walk: Walk, changes: list[Change]) -> None:
    """An object that the step changes must not turn out to be another that it reads."""
    changed = {change.owner.register for change in changes}
    by_type: dict[type, dict[int, Place]] = defaultdict(dict)
    for place in [*(binding.owner for binding in walk.bindings), *(container.place for container in walk.containers)]:
        if place.register not in walk.recipe.constants:
            by_type[type(place.value)][place.register] = place
    for places in by_type.values():
        if len(places) > 1 and not changed.isdisjoint(places):
            extents = {register: Extent(register) for register in places}
            parts = [[extents[r] for r in places if (r in changed) is wanted] for wanted in (True, False)]
            walk.recipe.guard.steps += extents.values()
            walk.recipe.guard.expect(Apart(*parts), "an object that the step changes is reached twice")


def _compute_numbers(trace: CallTrace, graph: Graph, results: Results, entry: Entry) -> None:
    """One Python function gives each call its guards, its sizes and its scalar inputs."""
    recipe, prepare = trace.recipe, trace.recipe.prepare
    guards = {results.number(expression): (expression, value) for expression, value in graph.guards.items()}
    sizes = [results.number(size) for size in entry.executor.graph._parameters]
    scalars = {value: results.number(expression) for (expression, _), value in trace.scalars.items()}
    if results.numbers:
        symbols: dict[Expr, int] = dict(trace.symbols.registers.items())
        evaluate = compile_expressions(list(symbols), list(results.numbers))
        step = Call(evaluate, symbols.values(), found := recipe.register(), (ArithmeticError, ValueError, TypeError))
        prepare.expect(step, "arithmetic on a size or scalar fails")
        prepare.steps += [ReadItem(found, index, register) for index, register in enumerate(results.numbers.values())]
    for register, (expression, value) in guards.items():
        prepare.check(Equals(register, value), Place(register, value, str(expression), 0))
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

# cython: auto_pickle=False, boundscheck=False, wraparound=False, initializedcheck=False
"""The one quick path: a whole run from what the plan and the executor have kept for its sizes.

It decides nothing. Wherever nothing is kept, it asks `Stage.lay_out` or `Executor.prepare`.
"""

cimport cython
from libc.stdint cimport int64_t

from opruntime.backends._slots cimport DeviceAddress, SizeTable
from opruntime.backends.cpu._tape cimport LaunchTape

from array import array

from opruntime.backends.base import Fault
from opruntime.errors import AssumptionFailed

cdef enum:
    KEPT_SHAPES = 128

ctypedef fused Binding:  # so that the CPU's is called directly
    CpuBinding
    object


cdef int _keep(dict entries, key, entry) except -1:
    entries[key] = entry
    if len(entries) > KEPT_SHAPES:
        del entries[next(iter(entries))]


cdef class ShapeCache:
    """An entry for each of the values that some size expressions, the `atoms`, have lately had in `known`."""

    cdef readonly tuple atoms
    cdef dict known, entries
    cdef object key
    cdef bint has_floats

    def __init__(self, atoms, dict known):
        self.atoms, self.known, self.entries = tuple(atoms), known, {}
        self.has_floats = any([atom.kind is float for atom in atoms])

    cpdef object get(self):
        """The entry for the current values, or None."""
        key = tuple([self.known[atom] for atom in self.atoms])
        self.key = repr(key) if self.has_floats else key  # which tells 0.0 from -0.0, and matches NaN
        entry = self.entries.pop(self.key, None)
        return None if entry is None else self.entries.setdefault(self.key, entry)  # it is now the most recent

    def put(self, entry):
        """Keep it for the values of the last `get`."""
        _keep(self.entries, self.key, entry)
        return entry

    def clear(self):
        self.entries.clear()


@cython.final
cdef class Placement:
    """Some slots and some entries of the size table, as they are now. `results` are (index, shape) pairs."""

    cdef readonly tuple results
    cdef readonly int64_t bytes
    cdef list slots, positions
    cdef SizeTable sizes
    cdef int64_t[::1] numbers

    def __init__(self, list slots, SizeTable sizes not None, list positions, tuple results, int64_t bytes):
        cdef DeviceAddress slot
        self.slots, self.sizes, self.positions, self.results, self.bytes = slots, sizes, positions, results, bytes
        numbers = [0]
        for slot in slots:
            numbers += (slot.ptr, slot.size, slot.arena_offset)
        self.numbers = array("q", numbers + [sizes.at(position) for position in positions])

    cdef int restore(self) except -1:
        cdef int64_t* number = &self.numbers[0] + 1
        cdef DeviceAddress slot
        for item in self.slots:
            slot = <DeviceAddress>item
            if not slot.rebound_each_call:
                slot.ptr = number[0]
            slot.size, slot.arena_offset = number[1], number[2]
            number += 3
        for position in self.positions:
            self.sizes.values[<Py_ssize_t>position] = number[0]
            number += 1


cdef class Placements(ShapeCache):
    """The recent placements of a stage, which a subclass makes in `lay_out`."""

    cdef readonly Placement current
    cdef Route route  # that of the last run, by any executor

    def select(self, plan):
        """Bring the stage's sizes and slots, and so the runtime info, up to date with `known`."""
        cdef Placement placement = self.get()
        self.route = None
        if placement is None:
            self.current = None
            placement = self.put(self.lay_out(plan))
        self.restore(placement)
        return placement

    @cython.final
    cdef int restore(self, Placement placement) except -1:
        if placement is not self.current:
            placement.restore()
            self.current = placement


@cython.final
cdef class Segment(ShapeCache):
    """A stretch of launches, or a host node, whose step `bind_host` makes. If that returns True,
    the run goes on after segment `target`. An entry is its step, or else how often it has been walked.
    """

    cdef readonly list nodes
    cdef readonly object bind_host
    cdef public Py_ssize_t target
    cdef bint exchanges, is_late

    def __init__(self, list nodes, atoms, dict known, bind_host):
        ShapeCache.__init__(self, atoms, known)
        self.nodes, self.bind_host = nodes, bind_host
        self.exchanges = any([node.spec.exchanges for node in nodes])
        self.is_late = any([atom.late for atom in atoms])


@cython.final
cdef class Route:
    """What one set of parameters leads to, so that a run looks it all up at once."""

    cdef void* replayer
    cdef tuple parameters
    cdef Placement placement
    cdef list steps  # for each segment, unless late sizes decide it


@cython.final
cdef class Replayer:
    """Belongs to one executor. With `waits`, a run returns only once its checks have passed."""

    def __init__(self, plan, binding, list segments, bint waits):
        self.plan, self.binding, self.segments, self.waits = plan, binding, segments, waits
        self.first_stage, self.routes = <Placements?>plan.stages[0], {}
        self.parameters, (<Placements>self.first_stage).route = plan.parameters, None
        self.keeps_routes = all([parameter.kind is not float for parameter in plan.parameters])
        self.cpu = binding if type(binding) is CpuBinding else None

    def arena_moved(self):
        self.routes.clear()
        (<Placements>self.first_stage).route = None
        for segment in self.segments:
            segment.clear()

    cpdef list run(self, executor, list arrays, tuple parameters):
        cdef Route route = (<Placements>self.first_stage).route
        if route is None or route.replayer is not <void*>self or parameters is not route.parameters:
            route = _find_route(self, parameters)
        self.has_exchanged = False
        try:
            if self.cpu is not None:
                return _run[CpuBinding](self, self.cpu, executor, arrays, route)
            return _run[object](self, self.binding, executor, arrays, route)
        except BaseException as error:
            for undo in executor.graph.undoers:
                undo()
            self.binding.abandon()
            if not isinstance(error, (Fault, AssumptionFailed)):
                raise
            raise executor.graph.error_for(error, self.has_exchanged) from None


cdef Route _find_route(Replayer replayer, tuple parameters):
    cdef Placements stage = <Placements>replayer.first_stage
    cdef Route route = <Route>replayer.routes.get(parameters)
    cdef Py_ssize_t index
    cdef list symbols = replayer.parameters
    if route is not None and route is stage.route:
        return route
    if len(parameters) != len(symbols):
        raise TypeError(f"the graph takes {len(symbols)} parameters, not {len(parameters)}")
    for index in range(len(symbols)):
        stage.known[symbols[index]] = parameters[index]
    if route is None:
        route = Route.__new__(Route)
        route.placement, route.steps = stage.select(replayer.plan), [None] * len(replayer.segments)
        route.replayer, route.parameters = <void*>replayer, parameters
        if replayer.keeps_routes:
            _keep(replayer.routes, parameters, route)
    stage.restore(route.placement)
    stage.route = route
    return route


cdef list _run(Replayer replayer, Binding binding, executor, list arrays, Route route):
    cdef Py_ssize_t position = 0
    cdef Segment segment
    binding.enter(arrays)
    for result in route.placement.results:
        binding.place_result((<tuple>result)[0], <tuple>(<tuple>result)[1])
    while position < len(route.steps):
        segment, step = <Segment>replayer.segments[position], route.steps[position]
        replayer.has_exchanged |= segment.exchanges
        if step is None:
            step = segment.get()
            if step is None or type(step) is int:
                step = executor.prepare(segment, step or 0)
            if step is not segment.get():
                if position == len(route.steps) - 1 and replayer.before_last_walk is not None:
                    replayer.before_last_walk()
            elif not segment.is_late:
                route.steps[position] = step
        if type(step) is LaunchTape:
            (<LaunchTape>step).replay()
        elif step():
            position = segment.target
        position += 1
    if Binding is not CpuBinding and replayer.waits:  # on the CPU, a launch that faults has raised already
        binding.wait()
    return binding.leave()

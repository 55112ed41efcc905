# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""The one quick path: a whole run from what the plan and the executor have kept for its sizes.

It decides nothing. Wherever nothing is kept, it asks `Stage.lay_out` or `Executor.run_segment`.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from opruntime.backends._slots cimport DeviceAddress
from opruntime.backends.cpu._tape cimport LaunchTape

from opruntime.backends.base import Fault
from opruntime.errors import AssumptionFailed, TraceError

cdef enum:
    KEPT_SHAPES = 128


cdef class ShapeCache:
    """An entry for each of the values that some size expressions, the `atoms`, have lately had in `known`."""

    def __init__(self, atoms, dict known):
        self.atoms, self.known, self.entries = tuple(atoms), known, {}
        self.has_floats = any([atom.kind is not int and atom.kind is not bool for atom in atoms])

    cpdef object get(self):
        """The entry for the current values, or None."""
        return _find(self)

    cpdef object put(self, entry):
        """Keep it for the values of the last `get`."""
        self.latest = self.entries[self.key] = entry
        if len(self.entries) > KEPT_SHAPES:
            del self.entries[next(iter(self.entries))]
        return entry

    cpdef void clear(self) noexcept:
        self.latest = None
        self.entries.clear()


cdef inline object _find(ShapeCache cache):
    cdef Py_ssize_t index
    if cache.values is not None and not cache.has_floats:
        for index in range(len(cache.atoms)):
            if cache.known[cache.atoms[index]] != cache.values[index]:
                break
        else:
            return cache.latest
    cache.values = tuple([cache.known[atom] for atom in cache.atoms])
    cache.key = repr(cache.values) if cache.has_floats else cache.values  # which tells 0.0 from -0.0, and matches NaN
    cache.latest = cache.entries.pop(cache.key, None)
    if cache.latest is not None:
        cache.entries[cache.key] = cache.latest  # it is now the most recent
    return cache.latest


@cython.final
cdef class Placement:
    """Some slots and some entries of the size table, as they are now. `results` are (index, shape) pairs."""

    def __cinit__(self, list slots, SizeTable sizes not None, list positions, tuple results=(), int64_t bytes=0):
        cdef DeviceAddress slot
        self.slots, self.sizes, self.positions, self.results, self.bytes = slots, sizes, positions, results, bytes
        cdef int64_t* number = <int64_t*>PyMem_Malloc((3 * len(slots) + len(positions)) * sizeof(int64_t))
        if number == NULL:
            raise MemoryError()
        self.numbers = number
        for slot in slots:
            number[0], number[1], number[2] = slot.ptr, slot.size, slot.arena_offset
            number += 3
        for position in positions:
            number[0] = sizes.values[<Py_ssize_t>position]
            number += 1

    def __dealloc__(self):
        PyMem_Free(self.numbers)

    cdef int restore(self, bint with_bound_slots) except -1:
        cdef int64_t* number = self.numbers
        for item in self.slots:
            if with_bound_slots or not (<DeviceAddress>item).rebound_each_call:
                (<DeviceAddress>item).ptr = number[0]
            (<DeviceAddress>item).size, (<DeviceAddress>item).arena_offset = number[1], number[2]
            number += 3
        for position in self.positions:
            self.sizes.values[<Py_ssize_t>position] = number[0]
            number += 1


cdef class Placements(ShapeCache):
    """The recent placements of a stage, which a subclass makes in `lay_out`."""

    cpdef Placement select(self, plan):
        """Bring the stage's sizes and slots, and so the runtime info, up to date with `known`."""
        return self.selected(plan)

    cdef Placement selected(self, plan):
        cdef Placement placement = <Placement>_find(self)
        if placement is None:
            self.current = None
            placement = self.put(self.lay_out(plan))
        elif placement is not self.current:
            placement.restore(False)
        self.current = placement
        return placement


@cython.final
cdef class Segment(ShapeCache):
    """A stretch of launches, or one node that `host` runs. If that jumps, the run goes on after segment `target`.

    An entry is what replays it, or else how often it has been walked.
    """

    def __init__(self, list nodes, atoms, dict known, host):
        ShapeCache.__init__(self, atoms, known)
        self.nodes, self.host = nodes, host
        self.exchanges = any([node.spec.exchanges for node in nodes])


@cython.final
cdef class Replayer:
    """Belongs to one executor. With `waits`, a run returns only once its checks have passed."""

    def __init__(self, plan, binding, list segments, bint waits):
        self.plan, self.binding, self.segments, self.waits = plan, binding, segments, waits
        self.known, self.parameters, self.first_stage = plan.sizes.known, plan.parameters, plan.stages[0]
        if type(binding) is CpuBinding:
            self.cpu = binding
        else:
            self.steady_runs = ShapeCache(plan.parameters, self.known)

    def arena_moved(self):
        for segment in self.segments:
            (<Segment>segment).clear()
        if self.steady_runs is not None:
            self.steady_runs.clear()

    cpdef list run(self, executor, list arrays, tuple parameters):
        cdef Py_ssize_t index
        if len(parameters) != len(self.parameters):
            raise TypeError(f"the graph takes {len(self.parameters)} parameters, not {len(parameters)}")
        for index in range(len(parameters)):
            self.known[self.parameters[index]] = parameters[index]
        cdef Placement placement = self.first_stage.selected(self.plan)
        self.has_exchanged = False
        try:
            if self.cpu is not None:
                return self.run_on_cpu(executor, arrays, placement)
            return self.run_on_gpu(executor, arrays, placement)
        except BaseException as caught:
            self.binding.abandon()
            error = executor.graph.error_for(caught) if isinstance(caught, Fault) else caught
            if self.has_exchanged and isinstance(error, AssumptionFailed):  # the other ranks have moved on
                problem = f"A size or branch changed after an exchange between ranks, which cannot be repeated: {error}"
                error = TraceError(f"{problem}. Split the step in two after the exchange.")
            if error is caught:
                raise
        try:
            raise error
        finally:
            error = None

    cdef list run_on_cpu(self, executor, list arrays, Placement placement):
        self.cpu.enter(arrays)
        for result in placement.results:
            self.cpu.place_result((<tuple>result)[0], <tuple>(<tuple>result)[1])
        self.run_segments(executor)
        return self.cpu.leave()

    cdef list run_on_gpu(self, executor, list arrays, Placement placement):
        binding = self.binding
        steady = _find(self.steady_runs) if len(self.segments) == 1 else None
        if steady is not None and (results := steady[0](arrays)) is not None:
            (<Placement>steady[1]).restore(True)
            return results
        binding.enter(arrays)
        for index, shape in placement.results:
            binding.place_result(index, shape)
        self.run_segments(executor)
        if self.waits:
            binding.wait()
        results = binding.leave()
        if len(self.segments) == 1:
            step = (<Segment>self.segments[0]).latest
            if run := binding.steady_run(step, [shape for _, shape in placement.results]):
                self.steady_runs.put((run, Placement(binding.slots, self.plan.sizes, [])))
        return results

    cdef int run_segments(self, executor) except -1:
        cdef Py_ssize_t position = 0
        cdef Segment segment
        while position < len(self.segments):
            segment = <Segment>self.segments[position]
            if self.cpu is None and self.binding.generation != self.generation:
                self.generation = self.binding.generation
                self.arena_moved()
            self.has_exchanged |= segment.exchanges
            step = _find(segment)
            if type(step) is LaunchTape:
                (<LaunchTape>step).replay()
            elif executor.run_segment(segment) if step is None or type(step) is int else step():
                position = segment.target
            position += 1

# cython: auto_pickle=False
"""Turns an arranged loop into stages of steps, and gives each value a place."""

from heapq import heappop, heappush

cimport cython

from opruntime.backends.cpu.loops._nest cimport EFFECTS, Nest, Operand
from opruntime.backends.cpu.loops._values cimport (
    INNER, OUTER, Place, Value, chain_dtypes, new_place, new_value, span_where
)
from opruntime.ir._instructions cimport ELEMENT, ROW, SCALAR, Instruction

from opruntime.backends.cpu.loops.routines import CHAIN_FLOATS, identity
from opruntime.backends.cpu.loops.tiling import expands_broadcasts, holds_whole_rows

cdef enum:
    LONGEST_UNCOMPENSATED_ROW = 4096
    BOTH = INNER | OUTER


def schedule(Nest nest not None):
    """The stages, each as its level and its steps. A step is a chain, or one other value.

    The first stage runs once, and the others for each tile of rows, or for each chunk of those.
    """
    cdef Passes passes = Passes(nest)
    passes.run()
    cdef list stages = [(level, _group(values)) for level, values in passes.stages]
    _place_stores(passes, stages)
    _place_in_scratch(stages)
    return stages


cdef int _span_of(Operand operand) except -1:
    return span_where(operand.strides[-1] != 0, operand.strides[-2] != 0)


cdef bint _is_vectorisable(Operand operand) except -1:
    outer, inner = operand.strides[-2], operand.strides[-1]
    return inner == 1 or (inner == 0 and outer in (0, 1))


cdef Value _in_memory(dtype, int level, Operand operand, Py_ssize_t itemsize):
    cdef int span = _span_of(operand)
    return new_value("load", dtype, [], span, level, None, None, new_place(itemsize, span, operand))


@cython.final
cdef class Passes:
    """Makes the values of each pass over a row, each as late as it can be."""

    cdef Nest nest
    cdef int tile
    cdef bint expands, has_whole_rows
    cdef list floats, stages, read_first
    cdef list current  # the open stage of each level
    cdef list stores  # each with its value, and the stage in which it must happen
    cdef dict known, constants, loads, expansions
    cdef set copied  # the loads that a store could hit before they are used

    def __cinit__(self, Nest nest):
        cdef Instruction step
        self.nest, self.floats = nest, chain_dtypes(nest.instructions)
        self.tile = span_where(nest.shape[-1] != 1, nest.shape[-2] != 1)
        self.expands, self.has_whole_rows = expands_broadcasts(nest), holds_whole_rows(nest)
        self.known, self.constants, self.loads, self.expansions = {}, {}, {}, {}
        self.current, self.stages, self.stores = [None] * 3, [], []
        stores = [step for step in nest.instructions if step.op == "store"]
        stored, overwritten = {step.arguments[0] for step in stores}, {step.detail.buffer for step in stores}
        self.read_first = nest.early_overwritten_loads()
        self.copied = set(self.read_first)
        for position in stored:
            step = nest.instructions[position]
            if step.op == "load" and step.detail.buffer in overwritten:
                self.copied.add(position)

    cdef int run(self) except -1:
        cdef Nest nest = self.nest
        depths, passes = nest.depths(), nest.pass_count()
        effects, reductions = nest.positions(EFFECTS), nest.positions(["reduce"])
        self.open(SCALAR)
        for depth in range(passes):
            roots = [position for position in reductions if depths[position] == depth + 1]
            if depth == passes - 1:  # not before, in case a store overwrites what a later pass loads
                roots += [position for position in effects if self.level_at(position) == ELEMENT]
            self.open(ROW)
            self.open(ELEMENT)
            self.make(roots + self.read_first)
            if not self.has_whole_rows:
                self.known = {at: value for at, value in self.known.items() if self.level_at(at) < ELEMENT}
        self.open(ROW)
        self.make([position for position in effects if self.level_at(position) < ELEMENT])

    cdef int level_at(self, position) except -1:
        return (<Instruction>self.nest.instructions[position]).frequency

    cdef int open(self, int level) except -1:
        self.current[level] = []
        self.stages.append((level, self.current[level]))

    cdef Value add(self, Value value):
        (<list>self.current[value.level]).append(value)
        return value

    cdef Value copy(self, Value source, int span, int level):
        return self.add(new_value("copy", source.dtype, [source], span, level))

    cdef Value constant(self, dtype, bytes contents):
        place = self.constants.setdefault(contents, new_place(dtype.itemsize, 0, None, contents))
        return new_value("literal", dtype, [], 0, SCALAR, None, None, place)

    cdef int make(self, list roots) except -1:
        cdef Instruction step
        for position in self.nest.needed_for(roots, self.known):
            step = self.nest.instructions[position]
            arguments = [self.known[argument] for argument in step.arguments]
            if step.op == "store":
                self.stores.append((step, arguments[0], len(self.stages) - 1))
            else:
                self.known[position] = self.value(position, step, arguments)

    cdef Value value(self, position, Instruction step, list arguments):
        cdef Value load, argument
        cdef int span = 0, level = step.frequency
        op, dtype, detail = step.op, step.dtype, step.detail
        if op == "literal":
            return self.constant(dtype, detail)
        if op == "iota":
            return self.add(new_value(op, dtype, [_in_memory(dtype, level, detail, 1)], _span_of(detail), level))
        if op == "load":
            load = self.loads.setdefault(position, _in_memory(dtype, level, detail, dtype.itemsize))
            in_place = _is_vectorisable(detail) and position not in self.copied
            return load if in_place else self.copy(load, load.span, level)
        if op == "column_sum":
            return self.fold("add", arguments[0], [_in_memory(dtype, level, detail, dtype.itemsize)])
        if op == "reduce":
            return self.reduce(detail, dtype, arguments[0])
        if op == "gather":
            arguments, detail = [_in_memory(dtype, level, detail, dtype.itemsize), *arguments], None
        for argument in arguments:
            span |= argument.span
        if self.expands and span == BOTH and op != "gather":
            arguments = [self.expanded(argument, level) for argument in arguments]
        return self.add(new_value(op, dtype, arguments, span, level, detail, self.floats[position]))

    cdef Value expanded(self, Value value, int level):
        if value.span != INNER and value.span != OUTER:
            return value
        key = value, id(self.current[level])
        if key not in self.expansions:
            op = "expand" if value.dtype.itemsize in (4, 8) else "copy"
            self.expansions[key] = self.add(new_value(op, value.dtype, [value], BOTH, level))
        return self.expansions[key]

    cdef Value reduce(self, ufunc, dtype, Value x):
        length = self.nest.size(rows=False)
        cdef int span = self.tile & span_where(self.nest.rows[-1], self.nest.rows[-2])
        start = self.constant(dtype, identity(ufunc, dtype))
        totals = self.copy(start, span, ROW)
        is_short = self.has_whole_rows or (isinstance(length, int) and length <= LONGEST_UNCOMPENSATED_ROW)
        if ufunc == "add" and x.dtype in CHAIN_FLOATS and not is_short and not span & INNER:
            self.fold("compensated", x, [self.copy(start, span, ROW), totals])
        else:
            self.fold(ufunc, x, [totals])
        return totals

    cdef Value fold(self, name, Value x, list totals):
        if self.tile & INNER and not x.span & INNER:
            x = self.copy(x, x.span | INNER, ELEMENT)
        return self.add(new_value("fold", x.dtype, [x, *totals], self.tile, ELEMENT, name))


cdef int _kind_of(Value value) except -1:
    """Of the chain that it can join: its item size above its span. 0 for none."""
    return 0 if value.floats is None else <int>value.floats.itemsize << 2 | value.span


cdef list _group(list values):
    """Orders one stage's values into few and long chains, with the other values between them."""
    cdef Value value, user, follower
    cdef dict order = {value: index for index, value in enumerate(values)}
    cdef list waits = [sum([argument in order for argument in value.arguments]) for value in values]
    cdef dict ready = {_kind_of(value): [] for value in values}  # a heap for each kind
    cdef list step, heap, steps = []
    cdef int kind
    for index, value in enumerate(values):
        if waits[index] == 0:
            (<list>ready[_kind_of(value)]).append(index)
    while kinds := [((key != 0, (key & INNER) + (key & OUTER) // OUTER, x[0]), key) for key, x in ready.items() if x]:
        kind, step = min(kinds)[1], []
        heap = ready[kind]
        steps.append(step)
        while heap and (kind or not step):
            follower = values[heappop(heap)]
            while follower is not None:  # a user that comes next finds its argument still in the accumulator
                value, follower = follower, None
                step.append(value)
                for user in value.users:
                    if (index := order.get(user)) is not None:
                        waits[index] -= 1
                        if waits[index] == 0 and kind and follower is None and _kind_of(user) == kind:
                            follower = user
                        elif waits[index] == 0:
                            heappush(ready[_kind_of(user)], index)
    return steps


cdef int _place_stores(Passes passes, list stages) except -1:
    """Has a value computed straight into its destination where that is safe, and else copied when its stage ends."""
    cdef Value value
    cdef Instruction store
    cdef Place place
    cdef list order = [value for _, steps in stages for step in steps for value in step]
    cdef dict times = {value: time for time, value in enumerate(order)}, last_reads = {}, store_counts = {}
    for value in passes.loads.values():
        buffer = value.place.operand.buffer
        last_reads[buffer] = max(last_reads.get(buffer, 0), _last_use(value, times, 0))
    for _, value, _ in passes.stores:
        store_counts[value] = store_counts.get(value, 0) + 1

    for store, value, stage in passes.stores:
        place = new_place(value.dtype.itemsize, _span_of(store.detail), store.detail)
        only_moved = value.op == "copy" and not value.users and store_counts[value] == 1
        fits = value.place is None and value.level == store.frequency and value.span == place.span
        fits = fits and (only_moved or _is_vectorisable(place.operand))
        if fits and last_reads.get(place.operand.buffer, 0) <= times[value]:
            value.place = place
        else:
            copy = new_value("copy", value.dtype, [value], place.span, store.frequency, None, None, place)
            stages[stage][1].append([copy])


cdef Py_ssize_t _last_use(Value value, dict times, Py_ssize_t earliest) except -1:
    for user in value.users:
        earliest = max(earliest, <Py_ssize_t>times[user])
    return earliest


cdef int _place_in_scratch(list stages) except -1:
    """Values of one level share slots. Across levels they cannot, since a stage runs again for each tile or chunk."""
    cdef Value value
    cdef list step, pool, steps = [step for _, own in stages for step in own]
    cdef dict times = {value: time for time, step in enumerate(steps) for value in step}, free = {}, expiring = {}
    for time, step in enumerate(steps):
        for value in step:
            last_use = _last_use(value, times, time)
            if value.place is None and value.op != "fold" and (value.floats is None or last_use > time):
                pool = free.setdefault((value.dtype.itemsize, value.span, value.level), [])
                value.place = pool.pop() if pool else new_place(value.dtype.itemsize, value.span)
                expiring.setdefault(last_use, []).append((pool, value.place))
        for pool, place in expiring.pop(time, ()):
            pool.append(place)

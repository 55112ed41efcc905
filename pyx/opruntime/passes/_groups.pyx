# cython: auto_pickle=False
"""A loop under construction, and how one more statement fits into its iteration space."""

from functools import lru_cache
from math import prod

cimport cython

from opruntime.ir._refs cimport ARENA, is_computed, moves, new_ref
from opruntime.passes._statements cimport are_disjoint
from opruntime.passes._usage cimport Usage, usage_of

from opruntime.ir.symbolic import exact_quotient, hint

cdef enum:
    LONGEST_SHARED_ROW = 16384  # a longer row would leave the cache between its passes
    MOST_STATEMENTS = 4096
    MOST_PARTS = 24  # of a buffer that a loop writes, since each has to be compared with all the others
    MOST_REPEATED = 256  # of a loop with many reductions, each of whose passes may compute all before it again


@cython.final
@cython.no_gc
cdef class Member:
    """A statement with its refs over the group's shape. `per_row` if it ranges over the rows alone."""

    cdef bint is_row_access(self, Py_ssize_t index) except -1:
        return self.per_row or (index == 0 and self.statement.op == "reduce")


@cython.final
@cython.no_gc
cdef class Access:
    cdef Ref ref(self):
        return self.member.refs[self.index]


cdef Access _access(Member member, Py_ssize_t index):
    cdef Access access = Access.__new__(Access)
    access.member, access.index = member, index
    return access


cdef int _append(dict table, Buffer buffer, Access access) except -1:
    found = table.get(buffer)
    if found is None:
        table[buffer] = [access]
    else:
        (<list>found).append(access)


cdef inline _stream(Ref ref):
    return ref.buffer if ref.offset == 0 else (ref.buffer, ref.offset)


cdef Member _member(Statement statement, list refs, bint per_row):
    cdef Member member = Member.__new__(Member)
    member.statement, member.refs, member.per_row = statement, refs, per_row
    return member


cdef Group new_group(Statement root, Py_ssize_t position, Py_ssize_t number, Usages usages, bint keeps_all):
    cdef Group group = Group.__new__(Group)
    cdef Ref ref
    group.root, group.position, group.number = root, position, number
    group.shape, group.row_rank = root.shape, root.row_rank
    if root.shape is None:
        for ref in root.inputs + root.outputs:  # a kernel may update its output
            usage_of(usages, ref.buffer).loads += 1
    else:
        group.members, group.accesses, group.stores, group.streams = [], {}, {}, set()
        group.add(_member(root, [root.write, *root.reads], False), usages, keeps_all)
    return group


@cython.final
cdef class Group:
    """Statements, last first, that run as one loop at `position`. Without a `shape` it is one whole kernel."""

    cdef bint admit(self, Statement statement, Usages usages) except -1:
        """Take in an earlier statement, if it can run in this loop with the same meaning."""
        cdef Member member
        if len(self.members) >= max(MOST_STATEMENTS // max(self.reductions, 1), MOST_REPEATED):
            return False
        if statement.op == "column_sum" and statement.write.buffer in self.accesses:
            return False  # its result is whole only after the last row
        if self.tables and statement.write.buffer in self.tables:
            return False
        if statement.op == "gather" and (<Ref>statement.reads[0]).buffer in self.stores:
            return False
        if statement.shape == self.shape and statement.row_rank is None:
            member = _member(statement, [statement.write, *statement.reads], False)
            if self.agrees(member):
                self.add(member, usages, False)
                return True
        before = self.shape, self.row_rank
        self.changed = []
        member = self.fit(statement)
        if member is not None and self.agrees(member):
            self.add(member, usages, False)
            return True
        self.shape, self.row_rank = before
        for member, refs, per_row in reversed(self.changed):
            member.refs, member.per_row = refs, per_row
        return False

    cdef int note_streams(self, Usages usages, Py_ssize_t family) except -1:
        """Count the arrays of the statement that was added last.

        What its own family makes is likely to join the loop, and never to be in memory.
        """
        cdef Member member = self.members[-1]
        cdef Ref ref, write = member.statement.write
        self.streams.discard(_stream(write))
        for ref in member.statement.reads:
            if not is_computed(ref.buffer) and usage_of(usages, ref.buffer).maker != family and moves(ref.strides, 0):
                self.streams.add(_stream(ref))
        if member.stored and moves(write.strides, 0):
            self.streams.add(_stream(write))

    cdef bint agrees(self, Member member) except -1:
        """Whether every buffer that it shares with the loop is met at the same index, or not at all."""
        cdef Py_ssize_t index, comparisons = 0
        cdef Access other
        cdef Ref ref
        for index, ref in enumerate(member.refs):
            for other in (self.stores if index else self.accesses).get(ref.buffer, ()):
                is_same = _walk_alike(ref, other.ref())
                if is_same and (other.index or member.is_row_access(index) == other.member.is_row_access(0)):
                    continue
                comparisons += 1
                if comparisons > MOST_PARTS or not are_disjoint(ref, other.ref()):
                    return False
        return True

    cdef int add(self, Member member, Usages usages, bint keep) except -1:
        cdef Ref write = member.refs[0]
        cdef Buffer buffer = write.buffer
        cdef Usage* usage = usage_of(usages, buffer)
        cdef Access access
        cdef Py_ssize_t index
        cdef bint is_same, overwritten = False
        self.members.append(member)
        self.reductions += member.statement.op == "reduce"
        if member.statement.op == "gather":
            self.tables = self.tables or set()
            self.tables.add((<Ref>member.refs[1]).buffer)
        for access in self.accesses.pop(buffer, ()):
            is_same = _walk_alike(access.ref(), write)
            if is_same and access.index:  # that read now takes the value from this statement
                usage.loads -= 1
                self.operand_count -= 1
            else:
                overwritten = overwritten or is_same
                _append(self.accesses, buffer, access)
        member.stored = not overwritten and (keep or buffer.home is not ARENA or usage.loads > 0)
        if member.stored:
            _append(self.accesses, buffer, _access(member, 0))
            _append(self.stores, buffer, _access(member, 0))
            self.operand_count += 1
        for index in range(1, len(member.refs)):
            buffer = (<Ref>member.refs[index]).buffer
            if not is_computed(buffer):
                _append(self.accesses, buffer, _access(member, index))
                usage_of(usages, buffer).loads += 1
                self.operand_count += 1

    cdef Member fit(self, Statement statement):
        """The statement over this loop's axes, which are split or extended as it needs."""
        cdef tuple outer = statement.shape if statement.row_rank is None else statement.shape[: statement.row_rank]
        cdef tuple inner = statement.shape[len(outer) :]
        cdef list axes = self.axes_for(statement, outer)
        cdef Ref ref
        if axes is None:
            return None
        rank = len(axes)
        if rank == len(self.shape) and inner:
            if self.row_rank is not None or statement.op == "column_sum":
                return None
            self.extend(inner)
        elif rank < len(self.shape):
            # Scalar work shared by many loops is better done once.
            if (rank == 0 and not inner) if self.row_rank is None else self.row_rank != rank:
                return None
            if hint(prod(self.shape[rank:])) > LONGEST_SHARED_ROW:
                users = self.accesses.get(statement.write.buffer, ())
                if self.row_rank is None or not all([(<Access>user).member.per_row for user in users]):
                    return None
            self.row_rank = rank
        along = list(range(rank, len(self.shape))) if inner else []
        splits = [_refine(mine, tuple([self.shape[a] for a in ours])) for mine, ours in ((outer, axes), (inner, along))]
        if splits[0] is None or splits[1] is None:
            return None
        my_parts, our_parts = splits[0][0] + splits[1][0], splits[0][1] + splits[1][1]
        parts = [(size,) for size in self.shape]
        for axis, sizes in zip(axes + along, our_parts):
            parts[axis] = sizes
        starts = [sum(map(len, parts[:axis])) for axis in range(len(parts))]
        places = [starts[axis] + part for axis in axes + along for part in range(len(parts[axis]))]
        per_row = not inner and rank < len(self.shape)
        self.split(parts)
        refs = []
        for ref in (statement.write, *statement.reads):
            strides = [0] * len(self.shape)
            for place, stride in zip(places, _split_strides(ref.strides, my_parts)):
                strides[place] = stride
            refs.append(new_ref(ref.buffer, self.shape, tuple(strides), ref.offset))
        return _member(statement, refs, per_row)

    cdef list axes_for(self, Statement statement, tuple outer):
        """The leading axes of the loop that `outer` spans, in the order in which the statement walks them."""
        cdef Access access
        cdef tuple strides
        count = prod(outer)
        for access in self.accesses.get(statement.write.buffer, ()):
            strides = access.ref().strides
            axes = [axis for axis, stride in enumerate(strides) if stride != 0]
            if axes == list(range(len(axes))) and prod(self.shape[: len(axes)]) == count:
                return sorted(axes, key=[-abs(hint(stride)) for stride in strides].__getitem__)
        for rank in range(len(self.shape), -1, -1):
            if prod(self.shape[:rank]) == count:
                # A reduction that only shares an input with the loop gains nothing by extending it.
                return None if rank == len(self.shape) and len(outer) < len(statement.shape) else list(range(rank))
        return None

    cdef int extend(self, tuple inner) except -1:
        cdef Member member
        cdef Ref ref
        self.row_rank = len(self.shape)
        self.shape += inner
        zeros = (0,) * len(inner)
        for member in self.members:
            self.changed.append((member, member.refs, member.per_row))
            member.per_row = True
            member.refs = [new_ref(ref.buffer, self.shape, ref.strides + zeros, ref.offset) for ref in member.refs]

    cdef int split(self, list parts) except -1:
        cdef Member member
        cdef Ref r
        shape = sum(parts, ())
        if len(shape) == len(parts):
            return 0
        self.shape = shape
        if self.row_rank is not None:
            self.row_rank = sum(map(len, parts[: self.row_rank]))
        for member in self.members:
            self.changed.append((member, member.refs, member.per_row))
            member.refs = [new_ref(r.buffer, shape, _split_strides(r.strides, parts), r.offset) for r in member.refs]


cdef inline bint _walk_alike(Ref a, Ref b) except -1:
    return (a.strides is b.strides or a.strides == b.strides) and a.offset == b.offset


cdef tuple _split_strides(tuple strides, list parts):
    cdef list result = []
    cdef tuple sizes
    for axis, sizes in enumerate(parts):
        if len(sizes) == 1:
            result.append(strides[axis])
        else:
            result += [strides[axis] * prod(sizes[i + 1 :]) for i in range(len(sizes))]
    return tuple(result)


@lru_cache(maxsize=1024)
def _refine(tuple a, tuple b):
    """How to split the axes of two shapes so that they become one shape, if they can: the sizes for each axis."""
    left = [list(a), list(b)]
    parts = [[() for _ in a], [() for _ in b]]
    while left[0] and left[1]:
        x, y = left[0][-1], left[1][-1]
        size = x if x == y or exact_quotient(y, x) is not None else y
        for sizes, found in zip(left, parts):
            rest = 1 if sizes[-1] == size else exact_quotient(sizes[-1], size)
            if rest is None or rest == 0:
                return None
            found[len(sizes) - 1] = (size, *found[len(sizes) - 1])
            sizes[-1] = rest
            if rest == 1:
                sizes.pop()
    return None if left[0] or left[1] else (parts[0], parts[1])

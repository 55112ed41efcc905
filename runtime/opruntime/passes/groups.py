"""A loop under construction, and how one more statement fits into its iteration space."""

from functools import lru_cache

from opruntime.ir.kernel import Buffer, Home, Ref
from opruntime.ir.symbolic import Shape, Size, exact_quotient, hint, product
from opruntime.passes.statements import COMPUTED, Statement, are_disjoint

_LONGEST_SHARED_ROW = 16384  # a longer row would leave the cache between its passes
_MOST_STATEMENTS = 4096
_MOST_PARTS = 24  # of a buffer that a loop writes, since each has to be compared with all the others
_MOST_REPEATED = 256  # of a loop with many reductions, each of whose passes may compute all before it again


class Member:
    """A statement with its refs over the group's shape. `per_row` if it ranges over the rows alone."""

    __slots__ = ("per_row", "refs", "statement", "stored")

    def __init__(self, statement: Statement, refs: list[Ref], per_row: bool) -> None:
        self.statement = statement
        self.refs = refs  # the write, then the reads
        self.per_row = per_row
        self.stored = True

    def is_row_access(self, index: int) -> bool:
        return self.per_row or (index == 0 and self.statement.op == "reduce")


class Group:
    """Statements, last first, that run as one loop at `position`. Without a `shape` it is one whole kernel."""

    def __init__(self, root: Statement, position: int, number: int, loads: dict[Buffer, int], keeps_all: bool) -> None:
        self.root = root
        self.position = position
        self.number = number  # how many groups run after it
        self.shape = root.shape
        self.row_rank = root.row_rank
        self.members: list[Member] = []
        self.accesses: dict[Buffer, list[tuple[Member, int]]] = {}  # its stores and loads, by index in `refs`
        self.operand_count = 0
        self.streams: set[tuple[Buffer, Size]] = set()  # the arrays that it is sure to walk, with their offsets
        self.reductions = 0
        self.tables: set[Buffer] = set()  # what it gathers from
        self._changed: list[tuple[Member, list[Ref], bool]] = []  # as they were before the last `_fit`
        if root.shape is None:
            for ref in root.inputs + root.outputs:  # a kernel may update its output
                loads[ref.buffer] = loads.get(ref.buffer, 0) + 1
        else:
            self._add(Member(root, [root.write, *root.reads], False), loads, keep=keeps_all)

    def admit(self, statement: Statement, loads: dict[Buffer, int]) -> bool:
        """Take in an earlier statement, if it can run in this loop with the same meaning."""
        if len(self.members) >= max(_MOST_STATEMENTS // max(self.reductions, 1), _MOST_REPEATED):
            return False
        if statement.op == "column_sum" and statement.write.buffer in self.accesses:
            return False  # its result is whole only after the last row
        if statement.write.buffer in self.tables or (
            statement.op == "gather" and self._stores(statement.reads[0].buffer)
        ):
            return False
        if statement.shape == self.shape and statement.row_rank is None:
            member = Member(statement, [statement.write, *statement.reads], False)
            if self._agrees(member):
                self._add(member, loads)
                return True
        before = self.shape, self.row_rank
        self._changed = []
        fitted = self._fit(statement)
        if fitted is not None and self._agrees(fitted):
            self._add(fitted, loads)
            return True
        self.shape, self.row_rank = before
        for member, refs, per_row in reversed(self._changed):
            member.refs, member.per_row = refs, per_row
        return False

    def note_streams(self, reads: list[Ref]) -> None:
        """Count these reads of the statement that was added last, and its write if that is stored."""
        member = self.members[-1]
        write = member.statement.write
        self.streams.discard((write.buffer, write.offset))
        for ref in [*reads, write] if member.stored else reads:
            if any(ref.strides) and ref.buffer.home not in COMPUTED:
                self.streams.add((ref.buffer, ref.offset))

    def _stores(self, buffer: Buffer) -> bool:
        return any(index == 0 for _, index in self.accesses.get(buffer, ()))

    def _agrees(self, member: Member) -> bool:
        """Whether every buffer that it shares with the loop is met at the same index, or not at all."""
        comparisons = 0
        for index, ref in enumerate(member.refs):
            for other, other_index in self.accesses.get(ref.buffer, ()):
                if index and other_index:
                    continue
                theirs = other.refs[other_index]
                is_same = ref.strides == theirs.strides and ref.offset == theirs.offset
                if is_same and (other_index or member.is_row_access(index) == other.is_row_access(0)):
                    continue
                comparisons += 1
                if comparisons > _MOST_PARTS or not are_disjoint(ref, theirs):
                    return False
        return True

    def _add(self, member: Member, loads: dict[Buffer, int], keep: bool = False) -> None:
        self.members.append(member)
        self.reductions += member.statement.op == "reduce"
        if member.statement.op == "gather":
            self.tables.add(member.refs[1].buffer)
        write = member.refs[0]
        buffer = write.buffer
        remaining, overwritten = [], False
        for other, index in self.accesses.get(buffer, ()):
            theirs = other.refs[index]
            is_same = theirs.strides == write.strides and theirs.offset == write.offset
            if is_same and index:  # that read now takes the value from this statement
                loads[buffer] -= 1
                self.operand_count -= 1
            else:
                overwritten = overwritten or is_same
                remaining.append((other, index))
        member.stored = not overwritten and (keep or buffer.home is not Home.ARENA or loads.get(buffer, 0) > 0)
        if member.stored:
            remaining.append((member, 0))
            self.operand_count += 1
        self.accesses[buffer] = remaining
        for index in range(1, len(member.refs)):
            buffer = member.refs[index].buffer
            if buffer.home not in COMPUTED:
                self.accesses.setdefault(buffer, []).append((member, index))
                loads[buffer] = loads.get(buffer, 0) + 1
                self.operand_count += 1

    def _fit(self, statement: Statement) -> Member | None:
        """The statement over this loop's axes, which are split or extended as it needs."""
        assert self.shape is not None and statement.shape is not None
        outer = statement.shape[: statement.row_rank]
        inner = statement.shape[len(outer) :]
        axes = self._axes_for(statement, outer)
        if axes is None:
            return None
        rank = len(axes)
        if rank == len(self.shape) and inner:
            if self.row_rank is not None or statement.op == "column_sum":
                return None
            self._extend(inner)
        elif rank < len(self.shape):
            is_long = hint(product(self.shape[rank:])) > _LONGEST_SHARED_ROW
            # Scalar work shared by many loops is better done once.
            is_scalar = rank == 0 and not inner and self.row_rank is None
            if self.row_rank not in (None, rank) or is_scalar or (is_long and self.row_rank is None):
                return None
            if is_long and self._feeds_elements(statement):
                return None
            self.row_rank = rank
        along = list(range(rank, len(self.shape))) if inner else []
        splits = [_refine(mine, tuple([self.shape[a] for a in ours])) for mine, ours in ((outer, axes), (inner, along))]
        if splits[0] is None or splits[1] is None:
            return None
        my_parts, our_parts = splits[0][0] + splits[1][0], splits[0][1] + splits[1][1]
        parts: list[Shape] = [(size,) for size in self.shape]
        for axis, sizes in zip(axes + along, our_parts, strict=True):
            parts[axis] = sizes
        starts = [sum(map(len, parts[:axis])) for axis in range(len(parts))]
        places = [starts[axis] + part for axis in axes + along for part in range(len(parts[axis]))]
        per_row = not inner and rank < len(self.shape)
        self._split(parts)
        refs = []
        for ref in (statement.write, *statement.reads):
            strides: list[Size] = [0] * len(self.shape)
            for place, stride in zip(places, _split_strides(ref.strides, my_parts), strict=True):
                strides[place] = stride
            refs.append(Ref(ref.buffer, self.shape, tuple(strides), ref.offset))
        return Member(statement, refs, per_row)

    def _feeds_elements(self, statement: Statement) -> bool:
        return any(not member.per_row for member, _ in self.accesses.get(statement.write.buffer, ()))

    def _axes_for(self, statement: Statement, outer: Shape) -> list[int] | None:
        """The leading axes of the loop that `outer` spans, in the order in which the statement walks them."""
        assert self.shape is not None
        count = product(outer)
        for member, index in self.accesses.get(statement.write.buffer, ()):
            strides = member.refs[index].strides
            axes = [axis for axis, stride in enumerate(strides) if stride != 0]
            if axes == list(range(len(axes))) and product(self.shape[: len(axes)]) == count:
                return sorted(axes, key=lambda axis: -abs(hint(strides[axis])))
        for rank in range(len(self.shape), -1, -1):
            if product(self.shape[:rank]) == count:
                # A reduction that only shares an input with the loop gains nothing by extending it.
                return None if rank == len(self.shape) and len(outer) < len(statement.shape or ()) else [*range(rank)]
        return None

    def _extend(self, inner: Shape) -> None:
        assert self.shape is not None
        self.row_rank = len(self.shape)
        self.shape += inner
        for member in self.members:
            self._changed.append((member, member.refs, member.per_row))
            member.per_row = True
            member.refs = [Ref(r.buffer, self.shape, r.strides + (0,) * len(inner), r.offset) for r in member.refs]

    def _split(self, parts: list[Shape]) -> None:
        shape = sum(parts, ())
        if len(shape) == len(parts):
            return
        self.shape = shape
        if self.row_rank is not None:
            self.row_rank = sum(map(len, parts[: self.row_rank]))
        for member in self.members:
            self._changed.append((member, member.refs, member.per_row))
            member.refs = [Ref(r.buffer, shape, _split_strides(r.strides, parts), r.offset) for r in member.refs]


def _split_strides(strides: Shape, parts: list[Shape]) -> Shape:
    result: list[Size] = []
    for stride, sizes in zip(strides, parts, strict=True):
        result += [stride] if len(sizes) == 1 else [stride * product(sizes[i + 1 :]) for i in range(len(sizes))]
    return tuple(result)


@lru_cache(maxsize=1024)
def _refine(a: Shape, b: Shape) -> tuple[list[Shape], list[Shape]] | None:
    """How to split the axes of two shapes so that they become one shape, if they can."""
    left = [list(a), list(b)]
    parts: list[list[Shape]] = [[() for _ in a], [() for _ in b]]
    while left[0] and left[1]:
        x, y = left[0][-1], left[1][-1]
        size = x if x == y or exact_quotient(y, x) is not None else y
        for sizes, found in zip(left, parts, strict=True):
            rest = 1 if sizes[-1] == size else exact_quotient(sizes[-1], size)
            if rest is None or rest == 0:
                return None
            found[len(sizes) - 1] = (size, *found[len(sizes) - 1])
            sizes[-1] = rest
            if rest == 1:
                sizes.pop()
    return None if left[0] or left[1] else (parts[0], parts[1])

"""Passes over statements that spare matrix products their copies and their short inner dimensions."""

from bisect import bisect_left, insort
from functools import cache
from itertools import pairwise

from opruntime.ir.kernel import Buffer, Home, Ref
from opruntime.ir.layout import inverse_permutation
from opruntime.ir.symbolic import hint, is_nonnegative, product, symbols_of
from opruntime.passes._statements import Uses
from opruntime.passes.statements import Statement, are_disjoint, memory_order

_WRITE_ANYWHERE = ("matmul", "attention", "attention_gradient")  # their outputs may be strided
_MOST_COMPARED = 256  # writes to one buffer that a product may pass, if they are interleaved
_FEWEST_STACKED = 4
_LONGEST_STACKED_INNER = 64  # a longer inner dimension runs at full speed as it is
_LARGEST_STACK = 1 << 22  # elements


def improve_products(statements: list[Statement]) -> list[Statement]:
    if not any(statement.op in _WRITE_ANYWHERE for statement in statements):
        return statements
    uses = Uses(statements)
    replaced: dict[int, list[Statement]] = {}
    _write_in_final_place(statements, uses, replaced)
    _Stacker(statements, uses, replaced).run()
    return [found for position, statement in enumerate(statements) for found in replaced.get(position, (statement,))]


def _fills_buffer(ref: Ref) -> bool:
    return ref.offset == 0 and product(ref.shape) == ref.buffer.count and ref.layout.is_dense()


def _has_late_sizes(ref: Ref) -> bool:
    return any(symbol.is_late for symbol in symbols_of((ref.buffer.count, *ref.shape, *ref.strides, ref.offset)))


def _write_in_final_place(statements: list[Statement], uses: Uses, replaced: dict[int, list[Statement]]) -> None:
    """A product that is only copied elsewhere, as when attention heads are joined, is written there at once."""

    def parts_written(buffer: Buffer, positions: list[int]) -> list[Ref]:
        writers = map(statements.__getitem__, positions)
        return [ref for s in writers for ref in (s.outputs if s.shape is None else [s.write]) if ref.buffer is buffer]

    @cache
    def is_written_in_slabs(buffer: Buffer) -> bool:
        slabs = [ref.layout.reach() for ref in parts_written(buffer, uses.writes[buffer])]
        ends = [end for slab in sorted(slabs, key=lambda slab: hint(slab[0])) for end in slab]
        return all(is_nonnegative(b - a) for a, b in pairwise(ends))

    for position, copy in enumerate(statements):
        if copy.op != "copy" or copy.write.buffer.home is Home.INPUT:
            continue
        (source,), target = copy.reads, copy.write
        writers = uses.writes[source.buffer]
        if source.buffer.home is not Home.ARENA or len(writers) != 1 or len(uses.reads[source.buffer]) != 1:
            continue
        producer = statements[writers[0]]
        if producer.op not in _WRITE_ANYWHERE:
            continue
        place = [ref.buffer for ref in producer.outputs].index(source.buffer)
        result = producer.outputs[place]
        if not _fills_buffer(source) or not _fills_buffer(result):
            continue
        if any(ref.buffer is target.buffer and not are_disjoint(ref, target) for ref in producer.outputs):
            continue
        reads, writes = uses.reads[target.buffer], uses.writes[target.buffer]
        if bisect_left(reads, writers[0]) < bisect_left(reads, position):
            continue
        if not is_written_in_slabs(target.buffer):
            first, last = bisect_left(writes, writers[0] + 1), bisect_left(writes, position)
            if last - first > _MOST_COMPARED:
                continue
            if not all(are_disjoint(ref, target) for ref in parts_written(target.buffer, writes[first:last])):
                continue
        if _has_late_sizes(target) and any(s.op == "host" for s in statements[writers[0] : position]):
            continue  # where the target lies may not be known yet
        order = memory_order(result) + [axis for axis, size in enumerate(result.shape) if size == 1]
        layout = target.layout.transposed(memory_order(source)).reshaped(tuple([result.shape[a] for a in order]))
        if layout is not None and 1 in (layout := layout.transposed(inverse_permutation(order))).strides[-2:]:
            producer.outputs[place] = Ref(target.buffer, *layout)
            del writes[bisect_left(writes, position)]
            if bisect_left(writes, writers[0]) == bisect_left(writes, writers[0] + 1):
                insort(writes, writers[0])
            replaced[position] = []


class _Stacker:
    """Turns `c += a[0] @ b[0]; c += a[1] @ b[1]; ...`, a recurrent weight's gradient, into one product.

    The operands are laid end to end along the inner dimension, where possible by their own producers.
    """

    def __init__(self, statements: list[Statement], uses: Uses, replaced: dict[int, list[Statement]]) -> None:
        self.statements, self.uses, self.replaced = statements, uses, replaced
        self.moves: dict[Buffer, Ref] = {}  # a buffer that has become a part of a stack

    def run(self) -> None:
        for buffer, writers in list(self.uses.writes.items()):
            if len(writers) >= _FEWEST_STACKED and len(chain := self._chain(buffer, writers)) >= _FEWEST_STACKED:
                self._stack(chain)
        touched = {p for buffer in self.moves for p in self.uses.reads[buffer] + self.uses.writes[buffer]}
        for position in touched | self.replaced.keys():
            for statement in self.replaced.get(position, [self.statements[position]]):
                statement.inputs, statement.reads, statement.outputs = (
                    [*map(self._moved, refs)] for refs in (statement.inputs, statement.reads, statement.outputs)
                )
                if statement.shape is not None:
                    statement.write = self._moved(statement.write)

    def _moved(self, ref: Ref) -> Ref:
        place = self.moves.get(ref.buffer)
        return ref if place is None else Ref(place.buffer, ref.shape, ref.strides, ref.offset + place.offset)

    def _chain(self, buffer: Buffer, writers: list[int]) -> list[int]:
        """The last writers of `buffer` that are like products, each adding to the one before and seen by no other."""
        products = [position for position in writers if self.statements[position].op == "matmul"]
        if not products:
            return []
        last = self.statements[products[-1]]
        shapes = [ref.shape for ref in last.inputs[:2]]
        inner, largest = hint(shapes[1][0]), max(hint(product(shape)) for shape in shapes)
        if len(shapes[0]) != 2 or inner > _LONGEST_STACKED_INNER or largest * len(products) > _LARGEST_STACK:
            return []
        if any(map(_has_late_sizes, last.inputs[:2])):
            return []
        chain: list[int] = []
        for position in sorted({*writers, *self.uses.reads[buffer]}, reverse=True):
            statement = self.statements[position]
            if position > products[-1]:
                continue
            if statement.op != "matmul" or statement.detail[0] or statement.outputs != last.outputs:
                break
            if statement.detail[1:] != last.detail[1:]:  # another precision
                break
            if [ref.shape for ref in statement.inputs[:2]] != shapes:
                break
            if statement.inputs[2:] not in ([], last.outputs) and self._is_written_after(statement.inputs[2], position):
                break
            chain.append(position)
            if statement.inputs[2:] != last.outputs:
                break
        return chain[::-1]

    def _is_written_after(self, ref: Ref, position: int) -> bool:
        return self.uses.writes[ref.buffer][-1:] >= [position]

    def _stack(self, chain: list[int]) -> None:
        for position in chain:
            self.replaced[position] = []
        first, last = self.statements[chain[0]], self.statements[chain[-1]]
        a = self._joined(chain, [_turned(self.statements[position].inputs[0]) for position in chain])
        b = self._joined(chain, [self.statements[position].inputs[1] for position in chain])
        last.inputs = last.reads = [_turned(a), b, *first.inputs[2:]]
        self.replaced[chain[-1]].append(last)

    def _joined(self, chain: list[int], parts: list[Ref]) -> Ref:
        """The rows of all the parts as one matrix."""
        rows, columns = parts[0].shape
        shape = (rows * len(parts), columns)
        settled = [not self._is_written_after(part, position) for part, position in zip(parts, chain, strict=True)]
        first, *rest = map(self._moved, parts)
        step = rows * first.strides[0]
        if all(settled) and rest == [first._replace(offset=first.offset + i * step) for i in range(1, len(parts))]:
            return first._replace(shape=shape)
        stack = Buffer(Home.ARENA, first.dtype, product(shape))
        for index, (position, part) in enumerate(zip(chain, parts, strict=True)):
            place = Ref(stack, part.shape, (columns, 1), index * rows * columns)
            is_own = part.buffer.home is Home.ARENA and part.buffer not in self.moves and self._may_move(part.buffer)
            if settled[index] and is_own and _fills_buffer(part) and part.layout.is_row_major():
                self.moves[part.buffer] = place
            else:
                copy = Statement("copy", "copy", [part], [place], None, self.statements[position].line)
                self.replaced[chain[-1] if settled[index] else position].append(copy.loop_over([part], place))
        return Ref(stack, shape, (columns, 1))

    def _may_move(self, buffer: Buffer) -> bool:
        """Other kernels may count on a buffer of their own, to clear it whole."""
        return all(
            self.statements[p].shape is not None or self.statements[p].op == "matmul" for p in self.uses.writes[buffer]
        )


def _turned(ref: Ref) -> Ref:
    return Ref(ref.buffer, ref.shape[::-1], ref.strides[::-1], ref.offset)

"""Passes for a device on which a small kernel costs little more than its launch: they trade locality for fewer."""

from opruntime.ir.kernel import Buffer, Home, KernelSpec, Ref
from opruntime.ir.symbolic import hint, product
from opruntime.passes.statements import Statement, are_disjoint, memory_order, row_major_strides

_MOST_LOOPED_TERMS = 1 << 21  # multiplications; in a larger product, tiles save more than a launch costs
_MOST_DELAYED_BYTES = 1 << 22  # a loop that waits keeps its inputs alive
_LAUNCHES_TRIED = 8


def loop_small_products(statements: list[Statement]) -> list[Statement]:
    """Small matrix products become reductions, which fuse. What is added to any product becomes a loop that can."""
    if len(statements) == 1:  # as in eager mode, where there is nothing to fuse with
        return statements
    return [part for whole in statements for part in (_parts(whole) if whole.op == "matmul" else (whole,))]


def _parts(matmul: Statement) -> list[Statement]:
    (a, b, *addends), (c,), (relu, *_) = matmul.inputs, matmul.outputs, matmul.detail
    terms = product(c.shape) * a.shape[-1]
    is_small = type(terms) is int and 0 < terms <= _MOST_LOOPED_TERMS and a.shape[-1] != 1 and a.dtype == c.dtype
    if relu or (not is_small and addends in ([], [c])):
        return [matmul]
    result = Ref(Buffer(Home.ARENA, c.dtype, product(c.shape)), c.shape, row_major_strides(c.shape)) if addends else c
    whole = Statement("matmul", "matmul", [a, b], [result], matmul.detail, matmul.line)
    additions = [
        Statement("add", "add", [result, addend], [c], None, matmul.line).loop_over([result, addend], c)
        for addend in addends
    ]
    return [_as_reduction(whole) if is_small else whole, *additions]


def _as_reduction(matmul: Statement) -> Statement:
    """A `reduce` with two operands sums their products. Its axes are the result's, and then the inner one."""
    (a, b), (c,) = matmul.inputs, matmul.outputs
    shape = (*c.shape, a.shape[-1])
    left = Ref(a.buffer, shape, (*a.strides[:-1], 0, a.strides[-1]), a.offset)
    right = Ref(b.buffer, shape, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]), b.offset)
    rows = memory_order(c)
    statement = Statement("reduce", "matmul", [a, b], [c], "add", matmul.line)
    statement.loop_over([left, right], Ref(c.buffer, shape, (*c.strides, 0), c.offset), [*rows, len(c.shape)])
    statement.row_rank = len(rows)
    return statement


def gather_loops(specs: list[KernelSpec], max_loops: int, max_refs: int) -> list[KernelSpec]:
    """Each loop joins the last launch of loops before the first that depends on it.

    Chains that are independent, such as the updates of different parameters, thus advance side by side.
    Nothing passes a check or a host node.
    """
    placed: list[KernelSpec] = []  # the last first
    next_read: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    fence = -1
    for spec in reversed(specs):
        reads, writes = ([ref.buffer for ref in refs] for refs in (spec.inputs, spec.outputs))
        is_fence = spec.op == "host" or "check_index" in spec.names
        place = len(placed)
        if spec.op == "fused" and not is_fence:
            dependents = [next_write.get(x, -1) for x in reads + writes] + [next_read.get(x, -1) for x in writes]
            first = max([fence, *dependents]) + 1
            if first - 1 > fence and placed[first - 1].op == "fused" and _are_independent(spec, placed[first - 1]):
                first -= 1
            if _bytes(spec.inputs) > _MOST_DELAYED_BYTES:
                first = max(first, len(placed) - 1)
            tried = range(first, min(first + _LAUNCHES_TRIED, len(placed)))
            place = next((at for at in tried if _has_room(placed[at], spec, max_loops, max_refs)), place)
        if place == len(placed):
            placed.append(spec)
        else:
            _join(spec, placed[place])
        for buffers, table in ((reads, next_read), (writes, next_write)):
            table.update({buffer: max(place, table.get(buffer, -1)) for buffer in buffers})
        fence = place if is_fence else fence
    return placed[::-1]


def _are_independent(a: KernelSpec, b: KernelSpec) -> bool:
    """They may share a buffer, as the steps of a recurrence share the stack of their gradients."""
    pairs = ((a.outputs, b.inputs + b.outputs), (b.outputs, a.inputs))
    return all(x.buffer is not y.buffer or are_disjoint(x, y) for ours, theirs in pairs for x in ours for y in theirs)


def _bytes(refs: list[Ref]) -> int:
    """Of the buffers that would otherwise be free."""
    buffers = {ref.buffer for ref in refs if ref.buffer.home is Home.ARENA}
    return sum(hint(buffer.count) * buffer.dtype.itemsize for buffer in buffers)


def _has_room(launch: KernelSpec, spec: KernelSpec, max_loops: int, max_refs: int) -> bool:
    refs = sum(map(len, (launch.inputs, launch.outputs, spec.inputs, spec.outputs)))
    return launch.op == "fused" and len(launch.attributes) < max_loops and refs <= max_refs


def _join(spec: KernelSpec, launch: KernelSpec) -> None:
    launch.attributes = spec.attributes + launch.attributes
    launch.inputs, launch.outputs = spec.inputs + launch.inputs, spec.outputs + launch.outputs
    launch.names = spec.names + launch.names

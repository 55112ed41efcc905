"""Writers of branches, loops, and sizes that depend on values."""

from collections.abc import Sequence
from typing import Any

from opruntime.ir.graph import Graph, Node
from opruntime.onnx.exporting.terms import INT64, Body, Term, ValueInfo
from opruntime.onnx.exporting.translation import Translator, writes
from opruntime.primitives.control import Branch, Guard, Loop
from opruntime.primitives.host import ReadNumber, Scalar, SizeGuard


def _inlined(out: Translator, subgraph: Graph, inputs: Sequence[Term]) -> list[Term]:
    out.terms.update(zip([given.value for given in subgraph.inputs], inputs, strict=True))
    return out.translate(subgraph)


@writes(Branch)
def _branch(out: Translator, node: Node, condition: Term, *operands: Term) -> list[Term]:
    if not node.outputs:
        raise NotImplementedError("a cond has no result")

    def arm(subgraph: Graph) -> Body:
        with out.nested() as body:
            body.outputs = list(map(ValueInfo, out.finish(_inlined(out, subgraph, operands))))
        return body

    first, second = map(arm, node.primitive.subgraphs)
    dtypes = [value.dtype for value in node.outputs]
    return out.add_many("If", [condition], dtypes, then_branch=first, else_branch=second)


@writes(Loop)
def _loop(out: Translator, node: Node, going: Term, *operands: Term) -> list[Term]:
    loop: Any = node.primitive
    if not node.outputs:
        raise NotImplementedError("a while_loop has no result")
    carried, fixed = operands[: loop.width], operands[loop.width :]
    most = None if loop.length is None else out.scalar(loop.length)
    results = out.repeat(going, carried, lambda *now: _inlined(out, loop.subgraphs[0], [*now, *fixed]), most)
    for symbol in loop.defines:
        out.terms[symbol] = out.add("Shape", results[-1:], INT64, start=0, end=1)
    # After no iterations, a runtime cannot tell the shape of the rows.
    stacks = zip(results[loop.width :], node.outputs[loop.width :], strict=True)
    return results[: loop.width] + [rows.op("Reshape", out.shape(value.shape), allowzero=1) for rows, value in stacks]


@writes(ReadNumber)
def _read_number(out: Translator, node: Node, count: Term) -> list[Term]:
    (symbol,) = node.primitive.defines
    if symbol.kind is not int:
        raise NotImplementedError("read_number runs in Python, not as primitives")
    out.terms[symbol] = count.cast(INT64).op("Unsqueeze", [0])
    return []


@writes(Scalar)
def _scalar(out: Translator, node: Node) -> Term:
    return out.scalar(*node.attributes[0]).cast(node.outputs[0].dtype)


@writes(Guard, SizeGuard)
def _guard(out: Translator, node: Node, *condition: Term) -> list[Term]:
    guard: Any = node.primitive
    if condition:
        out.check(node, ~condition[0], guard.message)
    else:
        out.assume(guard.expression, guard.expected)
    return []

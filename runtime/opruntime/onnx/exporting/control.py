"""Writers of the host calls that ONNX can express: branches, loops, and sizes that depend on values."""

from collections.abc import Sequence

from opruntime.control_flow.subgraph import Subgraph
from opruntime.ir.graph import Graph, Node
from opruntime.onnx.exporting.terms import INT64, Body, Term, ValueInfo
from opruntime.onnx.exporting.translation import Translator, writes
from opruntime.primitives.host import HostCall


def _call(node: Node) -> HostCall:
    assert isinstance(node.primitive, HostCall)
    return node.primitive


def _inlined(out: Translator, subgraph: Subgraph, inputs: Sequence[Term]) -> list[Term]:
    out.terms.update(zip(subgraph.inputs, inputs, strict=True))
    return out.translate(Graph(nodes=subgraph.nodes, outputs=subgraph.outputs))


@writes("cond")
def _cond(out: Translator, node: Node, *operands: Term) -> list[Term]:
    _, subgraphs, places = _call(node).meaning
    if not node.outputs:
        raise NotImplementedError("a cond has no result")

    def branch(side: int) -> Body:
        with out.nested() as body:
            results = _inlined(out, subgraphs[side], [operands[place] for place in places[side]])
            body.outputs = list(map(ValueInfo, out.finish(results)))
        return body

    dtypes = [value.dtype for value in node.outputs]
    return out.add_many("If", operands[:1], dtypes, then_branch=branch(0), else_branch=branch(1))


@writes("while_loop")
def _while_loop(out: Translator, node: Node, going: Term, *operands: Term) -> list[Term]:
    count = len(node.outputs)
    if not count:
        raise NotImplementedError("a while_loop has no result")

    def iteration(*carried: Term) -> list[Term]:
        *results, goes_on = _inlined(out, _call(node).meaning[1], [*carried, *operands[count:]])
        return [goes_on, *results]

    return out.repeat(going, operands[:count], iteration)


@writes("onnx_loop")
def _onnx_loop(out: Translator, node: Node, going: Term, most: Term, *operands: Term) -> list[Term]:
    """A loop of a loaded model. The first of its `width` carried values counts the iterations."""
    _, body, width = _call(node).meaning
    fixed = operands[width : len(body.inputs)]
    iterations, *results = out.repeat(going, operands[:width], lambda *now: _inlined(out, body, [*now, *fixed]), most)
    out.terms.update(dict.fromkeys(_call(node).defines, iterations.op("Unsqueeze", [0])))
    # After no iterations, a runtime cannot tell the shape of the rows.
    stacks = zip(results[width - 1 :], node.outputs[width - 1 :], strict=True)
    return results[: width - 1] + [rows.op("Reshape", out.shape(value.shape), allowzero=1) for rows, value in stacks]


@writes("read_size")
def _read_size(out: Translator, node: Node, count: Term) -> list[Term]:
    out.terms[_call(node).defines[0]] = count.cast(INT64).op("Unsqueeze", [0])
    return []


@writes("scalar")
def _scalar(out: Translator, node: Node) -> Term:
    return out.scalar(*node.attributes[0]).cast(node.outputs[0].dtype)


@writes("assume")
def _assume(out: Translator, node: Node) -> list[Term]:
    (expression,), (_, expected) = node.attributes[0], _call(node).meaning
    out.assume(expression, expected)
    return []

"""Guards, branches and loops: the primitives through which values decide what runs.

A subgraph's inputs stand for operands of its node, by position. Sizes are shared with the graph around it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from opruntime.errors import trace_error
from opruntime.ir.graph import ArrayType, Graph, Node, Value, with_primitive
from opruntime.ir.symbolic import Size, Symbol, expressions_in, symbols_of
from opruntime.primitives.host import Opaque


class Guard(Opaque):
    """Its 0-d boolean operand must be true. Otherwise the run ends in `AssumptionFailed(message, label)`."""

    name = "guard"
    assumes = True

    def __init__(self, message: str, label: Any = None) -> None:
        self.message, self.label = message, label

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> NoReturn:
        problem = "Python reads a value that differs among the examples of rt.vmap"
        raise trace_error(problem, "Use np.where, rt.cond or rt.while_loop.")


def guard(condition: Value, message: str, label: Any = None) -> None:
    Guard(message, label)([condition])


@dataclass(eq=False, repr=False)
class Control(Opaque):
    name: str
    subgraphs: tuple[Graph, ...] = ()
    types: Sequence[ArrayType] = ()
    differentiates_complex = True

    def __post_init__(self) -> None:
        inner = [node.primitive for graph in self.subgraphs for node in graph.nodes]
        self.effect = any(primitive.effect for primitive in inner)
        self.assumes = any(primitive.assumes for primitive in inner)
        self.checks = any(primitive.checks for primitive in inner)

    def __call__(self, operands: Sequence[Value], sizes: Sequence[Size] = ()) -> tuple[Value, ...]:
        symbols = symbols_of(sizes).union(*map(_outer_symbols, self.subgraphs))
        return super().__call__(operands, sorted(symbols, key=lambda symbol: symbol.serial))


class Branch(Control):
    """Operands: a 0-d boolean, then the inputs that both subgraphs take. If it is true, the first runs."""


@dataclass(eq=False, repr=False)
class Loop(Control):
    """`while going: going, *carried, *rows = body(*carried, *fixed)`, for the operands `(going, *carried, *fixed)`.

    It gives the last `width` carried values, and then each row of all iterations, stacked. `length` is the number of
    iterations, if that is known beforehand: a scan, whose conditions are true. Otherwise a loop with rows `defines` it.
    """

    width: int = 0
    length: Size | None = None
    defines: Sequence[Symbol] = ()
    iterations: Size | None = field(default=None, kw_only=True)  # what `length` was, once the body counts for itself


def defined_symbols(nodes: Sequence[Node]) -> set[Symbol]:
    return {symbol for node in nodes for symbol in node.primitive.defines}


def is_sized_by(values: Sequence[Value], symbols: set[Symbol]) -> bool:
    return bool(symbols) and not symbols.isdisjoint(symbols_of([size for value in values for size in value.shape]))


def _outer_symbols(graph: Graph) -> frozenset[Symbol]:
    values = [*graph.outputs, *(value for node in graph.nodes for value in node.operands + node.outputs)]
    sizes = (*(node.attributes for node in graph.nodes), *(value.shape for value in values))
    return symbols_of(expressions_in(sizes)) - defined_symbols(graph.nodes)


def with_subgraphs(node: Node, transform: Callable[[Graph], Graph]) -> Node:
    """`node`, with each of its subgraphs transformed."""
    primitive = node.primitive
    if not isinstance(primitive, Control):
        return node
    subgraphs = tuple(map(transform, primitive.subgraphs))
    return with_primitive(node, replace(primitive, subgraphs=subgraphs), node.attributes)

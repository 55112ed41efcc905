"""Immutable values, the primitives that make them, and graphs of those."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir._values import Node as Node
from opruntime.ir._values import Value as Value
from opruntime.ir.symbolic import Expr, Shape, Size, Symbol

ArrayType = tuple[Shape, np.dtype[Any]]


def concrete(array: Any, *, borrowed: bool = False) -> Value:
    value = Value(array.shape, array.dtype, constant=True)
    value.array = array
    value.borrowed = borrowed
    return value


class Primitive:
    """An op with a shape and dtype rule and, if it has them, gradient, tangent and batching rules.

    Attributes are hashable, and any size in them lies in plain nested tuples. A primitive that is not
    a view, an update, elementwise or a reduction reaches the back ends as a `KernelSpec` of its name.
    """

    name: str
    mergeable = True  # equal nodes may share one result
    takes_memory = True  # its outputs do, unlike a view
    foldable = True  # a node of constants may run ahead of time
    format = "ND"  # of its outputs: row-major, or "NHWC" for images whose axis 1 lies innermost
    strided_operands: tuple[int, ...] = ()
    image_operands: tuple[int, ...] = ()  # its kernel takes these in NHWC, and any that are in neither list row-major
    laid_out_like: tuple[int, ...] = ()  # its first outputs have their leading axes in the order of these operands'
    overwrites_first = False  # its kernel turns the first operand into the output, in place
    effect = False  # it must run exactly once for each call, and in order
    exchanges = False  # it waits for other processes, so while tracing its operand stands in for its result
    # It may raise AssumptionFailed. The caller's arrays are written only after the last such node, so that the call
    # can be traced and run again.
    assumes = False
    # After its outputs' cotangents, its `backward` gets what each of the `positions` has so far, and adds to that.
    accumulates = False
    checks = False  # it may fail an index check
    differentiates_complex = False  # its rules hold there too. A gradient is the derivative's transpose, unconjugated
    defines: Sequence[Symbol] = ()  # the late sizes that it finds
    subgraphs: tuple["Graph", ...] = ()

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        """The shape and dtype of each output. By default there is one, like the first operand."""
        return [(operands[0].shape, operands[0].dtype)]

    @property
    def must_run(self) -> bool:
        """Even if nothing uses a node's outputs."""
        return self.effect or self.exchanges or self.checks

    def saves(self, position: int, *attributes: Any) -> Sequence[int] | None:
        """The operands (the outputs follow them) whose contents the gradient for `position` reads. None is all."""
        return None

    def gradient(self, cotangent: Value, position: int, node: Node) -> Any:
        """The cotangent of operand `position`: a value, a `Patch`, or None for zero."""
        raise NotImplementedError(f"{self.name} has no gradient rule")

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        """`gradient` for each position. A primitive with several outputs overrides this instead."""
        assert cotangents[0] is not None
        return [self.gradient(cotangents[0], position, node) for position in positions]

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        """The outputs' tangents, from the operands'. None in either is zero.

        Without a rule the result is None, and the gradient rule is transposed.
        """
        return None

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value] | None:
        """The outputs for `size` examples at once. Without a rule the result is None, and the node runs in a loop.

        A value that differs among the examples is *mapped*: it has a leading axis that the node's own value lacks.
        At least one operand is.
        """
        return None

    def __repr__(self) -> str:
        return self.name


class Composite(Primitive):
    """A `formula` of other primitives stands in for it on a device that has no kernel for it, and in an export."""

    def formula(self, node: Node) -> Sequence[Value]:
        raise NotImplementedError


def with_primitive(node: Node, primitive: Primitive, attributes: tuple[Any, ...]) -> Node:
    """A node that makes the same values from the same operands."""
    return Node(primitive, node.operands, attributes, node.line, node.outputs)


def refuse_complex(node: Node) -> None:
    if any(value.dtype.kind == "c" for value in node.operands + node.outputs):
        raise NotImplementedError(f"{node.primitive.name} has no gradient rule for complex numbers")


class Input(NamedTuple):
    value: Value
    strides: Shape  # in elements
    name: str


@dataclass(eq=False, repr=False)
class Graph:
    """`nodes` are in program order. `writes` maps an input to the value that its memory holds afterwards.

    `guards` maps expressions to the values for which the graph is right.
    """

    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    writes: dict[Value, Value] = field(default_factory=dict)
    guards: dict[Expr, Any] = field(default_factory=dict)

"""Walks a graph of primitives and has each node's writer add its ONNX ops.

ONNX has no assertion. A check is a `Gather` whose index is out of range when the check fails, which the standard
makes an error. It is named after the problem, and every output depends on it, so that no runtime prunes it.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from opruntime.backends import device_of
from opruntime.errors import at_line
from opruntime.ir.graph import Graph, Node, Primitive, Value
from opruntime.ir.symbolic import Expr, Shape, Size, Symbol
from opruntime.onnx.exporting.sizes import computed
from opruntime.onnx.exporting.terms import BOOL, INT64, Body, Builder, Term, ValueInfo
from opruntime.onnx.exporting.tracing import Traced
from opruntime.passes.formulas import spell_out
from opruntime.pipeline import simplified
from opruntime.primitives.host import HostPrimitive

# Given the translator, the node and its operands' terms. It raises NotImplementedError with the reason if it cannot.
Writer = Callable[..., Term | Sequence[Term]]
_Writer = TypeVar("_Writer", bound=Writer)

_WRITERS: dict[Hashable, Writer] = {}


def writes(*keys: Hashable) -> Callable[[_Writer], _Writer]:
    """Register the writer of these primitives, or classes of them."""

    def register(writer: _Writer) -> _Writer:
        _WRITERS.update(dict.fromkeys(keys, writer))
        return writer

    return register


def _writer_of(primitive: Primitive) -> Writer:
    for key in (primitive, *type(primitive).__mro__):
        if key in _WRITERS:
            return _WRITERS[key]
    if isinstance(primitive, HostPrimitive):
        raise NotImplementedError(f"{primitive.name} runs in Python or in a library, not as primitives")
    raise NotImplementedError(f"{primitive.name} has no ONNX op")


class Translator(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.refusals: list[str] = []
        self.terms: dict[Any, Term] = {}  # of values, sizes and shapes, as the current body sees them
        self.checks: dict[Any, Term] = {}  # of the current body, by what each checks
        self.producers: dict[Value, Node] = {}
        self._initializers: dict[Value, Term] = {}
        self._scalars: dict[Value, Expr] = {}

    def whole(self, traced: Traced) -> Body:
        for value, name in traced.inputs.items():
            self._add_input(value, name)
        for value, (name, array) in traced.weights.items():
            self._initializers[value] = Term(self, value.dtype, name, array)
        self._scalars = traced.scalars
        for guard, expected in traced.graph.guards.items():
            self.assume(guard, expected)
        outputs = self.finish(self.translate(traced.graph))
        for term, value, name in zip(outputs, traced.graph.outputs, traced.output_names, strict=True):
            term.name = name
            self._require_dtype(value, f"the result {name}")
            self.body.outputs.append(ValueInfo(term, _dimensions(value.shape)))
        return self.body

    def _add_input(self, value: Value, name: str) -> None:
        self._require_dtype(value, f"the argument {name}")
        term = self.terms[value] = Term(self, value.dtype, name)
        self.body.inputs.append(ValueInfo(term, _dimensions(value.shape)))
        for axis, size in enumerate(value.shape):
            if isinstance(size, Symbol):
                found = self.add("Shape", [term], INT64, start=axis, end=axis + 1)
                if self.terms.setdefault(size, found) is not found:  # runtimes do not compare axes of one name
                    self.check((value, axis), ~found.equals(self.terms[size]), f"{name}_dim{axis} must equal {size}")

    def _require_dtype(self, value: Value, what: str) -> None:
        if value.dtype.kind not in "biuf":
            self.refusals.append(f"{what} has the dtype {value.dtype.name}")

    def translate(self, graph: Graph) -> list[Term]:
        """Add the nodes of a graph whose inputs have terms, and return its outputs' terms."""
        graph = spell_out(simplified(graph), lambda node: False)
        for node in graph.nodes:
            try:
                terms = self._write(node)
            except NotImplementedError as error:
                self.refusals.append(at_line(str(error), node.line))
                terms = [Term(self, value.dtype) for value in node.outputs]
                self.terms.update(dict.fromkeys(node.primitive.defines, Term(self, INT64)))
            self.terms.update(zip(node.outputs, terms, strict=True))
            self.producers.update(dict.fromkeys(node.outputs, node))
        return list(map(self.term, graph.outputs))

    def _write(self, node: Node) -> Sequence[Term]:
        writer = _writer_of(node.primitive)
        for value in node.operands + node.outputs:
            if value.dtype.kind not in "biuf":
                raise NotImplementedError(f"it computes in {value.dtype.name}")
        terms = writer(self, node, *map(self.term, node.operands))
        return [terms] if isinstance(terms, Term) else terms

    def term(self, value: Value) -> Term:
        if value in self.terms:
            return self.terms[value]
        if value in self._scalars:
            return self.scalar(self._scalars[value]).cast(value.dtype)
        if value not in self._initializers:
            array = value.array
            on_host = isinstance(array, np.ndarray | np.generic)
            self._initializers[value] = self.constant(array if on_host else device_of(array).download(array))
        return self._initializers[value]

    def made_by(self, value: Value, primitive: Primitive) -> Node | None:
        """The node that gives `value`, if it applies `primitive`."""
        node = self.producers.get(value)
        return node if node is not None and node.primitive is primitive else None

    def size(self, size: Any) -> Term:
        """A number or an expression, as a vector of one element."""
        if not isinstance(size, Expr):
            return self.constant([size if abs(size) < 2**63 else float(size)])
        if size not in self.terms:
            self.terms[size] = computed(size, self.size)
        return self.terms[size]

    def scalar(self, size: Size) -> Term:
        return self.size(size).op("Squeeze", [0]) if isinstance(size, Expr) else self.integers(size)

    def shape(self, sizes: Sequence[Size]) -> Term:
        sizes = tuple(sizes)
        if sizes not in self.terms:
            pieces: list[Term] = []
            for is_symbolic, run in groupby(sizes, lambda size: isinstance(size, Expr)):
                alike = list(run)
                pieces += map(self.size, alike) if is_symbolic else [self.integers(alike)]
            self.terms[sizes] = joined(pieces, 0) if pieces else self.integers([])
        return self.terms[sizes]

    def count_to(self, size: Size) -> Term:
        return self.integers(0).op("Range", self.scalar(size), 1)

    def check(self, subject: Any, fails: Term, problem: str) -> None:
        """Stop the model's run if `fails`, a vector of one bool, is true."""
        self.checks[subject] = self.add("Gather", [self.integers([0]), fails.cast(INT64)], INT64, name=problem)

    def assume(self, expression: Expr, expected: Any) -> None:
        found = self.size(expression)
        fails = (~found if expected else found) if found.dtype == BOOL else ~found.equals(expected)
        self.check(expression, fails, f"the model was exported for inputs where {expression} is {expected}")

    def finish(self, results: Sequence[Term]) -> list[Term]:
        """Terms fit to be the current body's outputs: its own, distinct, and dependent on its checks."""
        if self.checks:
            zero = reduce(operator.add, self.checks.values())
            return [x.op("Reshape", self.add("Shape", [x], INT64) + zero, allowzero=1) for x in results]
        own = {term for operation in self.body.operations for term in operation.outputs}
        outputs = []
        for term in results:
            outputs.append(term if term in own else term.op("Identity"))
            own.discard(term)
        return outputs

    @contextmanager
    def nested(self) -> Iterator[Body]:
        """In the block, operations go to a new body, which sees the terms of the present one."""
        outer = self.body, self.terms, self.checks, self.producers
        self.body, self.terms, self.checks, self.producers = Body(), dict(self.terms), {}, {}
        try:
            yield self.body
        finally:
            self.body, self.terms, self.checks, self.producers = outer

    def repeat(
        self, going: Term, carried: Sequence[Term], iteration: Callable[..., Sequence[Term]], most: Term | None = None
    ) -> list[Term]:
        """A Loop. `iteration` takes the carried terms, and returns whether to go on, their next values and any rows."""
        with self.nested() as body:
            starts = [Term(self, term.dtype) for term in carried]
            body.inputs = [ValueInfo(Term(self, INT64), []), ValueInfo(Term(self, BOOL), []), *map(ValueInfo, starts)]
            body.outputs = list(map(ValueInfo, self.finish(iteration(*starts))))
        return self.add_many("Loop", [most, going, *carried], [info.term.dtype for info in body.outputs[1:]], body=body)


def joined(parts: Sequence[Term], axis: int) -> Term:
    return parts[0].op("Concat", *parts[1:], axis=axis) if len(parts) > 1 else parts[0]


def _dimensions(shape: Shape) -> list[int | str | None]:
    """A size that is computed from others, or from values, is left unknown."""
    names: dict[Size, str] = {size: size.name for size in shape if isinstance(size, Symbol) and not size.late}
    return [size if isinstance(size, int) else names.get(size) for size in shape]

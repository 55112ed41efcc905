"""An ONNX graph while it is built. Python's operators on its terms add nodes, so that a writer reads as a formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

DType = np.dtype[Any]
BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))

_LARGEST_SHARED_CONSTANT = 256  # bytes
_PREDICATES = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN")
# ONNX Runtime's kernels for these ops take floats, int32 and int64, but not every other integer type.
_FEW_INTEGER_TYPES = ("Neg", "Where", "CumSum", "ReduceMax", "ReduceMin", "Pad", "TopK")
_NO_SHORT_INTEGERS = ("Max", "Min")


@dataclass(eq=False)
class Operation:
    kind: str
    inputs: Sequence["Term | None"]
    outputs: Sequence["Term"]
    attributes: dict[str, Any]
    name: str = ""


class ValueInfo(NamedTuple):
    """An input or output of a graph. A dimension is a number, a name, or None if it is unknown."""

    term: "Term"
    dimensions: Sequence[int | str | None] | None = None


@dataclass(eq=False)
class Body:
    """A graph: the model's own, a branch, or a loop's body."""

    inputs: list[ValueInfo] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    outputs: list[ValueInfo] = field(default_factory=list)


def _operator(kind: str, *, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        return self.like(other).apply(kind, self) if reflected else self.apply(kind, other)

    return method


class Term:
    """A tensor of the graph: an initializer if it has an `array`. One with no `name` is given one in the file."""

    __slots__ = ("array", "builder", "dtype", "name")

    def __init__(self, builder: "Builder", dtype: DType, name: str = "", array: Any = None) -> None:
        self.builder, self.dtype, self.name, self.array = builder, dtype, name, array

    def like(self, item: Any) -> "Term":
        """A number as a constant of this term's dtype."""
        return item if isinstance(item, Term) else self.builder.constant(np.array(item, self.dtype))

    def cast(self, dtype: DType) -> "Term":
        if dtype == self.dtype:
            return self
        return self.builder.add("Cast", [self], dtype, to=np_dtype_to_tensor_dtype(dtype))

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Term":
        """An op that moves this term's elements. Its other inputs are terms, None, or int64 numbers and lists."""
        inputs = [x if x is None or isinstance(x, Term) else self.builder.integers(x) for x in others]
        return self.builder.add(kind, [self, *inputs], self.dtype, **attributes)

    def apply(self, kind: str, *others: Any, **attributes: Any) -> "Term":
        """An elementwise op on operands of this term's dtype."""
        dtype = carrier(kind, self.dtype)
        inputs = [self.like(x).cast(dtype) for x in (self, *others)]
        if kind in _PREDICATES:
            return self.builder.add(kind, inputs, BOOL)
        return self.builder.add(kind, inputs, dtype, **attributes).cast(self.dtype)

    def choose(self, a: Any, b: Any) -> "Term":
        """`np.where(self, a, b)`. One of the two may be a number."""
        model = a if isinstance(a, Term) else b
        dtype = carrier("Where", model.dtype)
        choices = [model.like(x).cast(dtype) for x in (a, b)]
        return self.builder.add("Where", [self, *choices], dtype).cast(model.dtype)

    def equals(self, other: Any) -> "Term":
        return self.apply("Equal", other)

    def __neg__(self) -> "Term":
        return self.apply("Neg")

    def __abs__(self) -> "Term":
        return self.apply("Abs") if self.dtype.kind in "if" else self

    def __invert__(self) -> "Term":
        return self.apply("Not")

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__, __xor__ = map(_operator, ("And", "Or", "Xor"))


def carrier(kind: str, dtype: DType) -> DType:
    """The dtype in which an op is computed. A uint64 goes through int64, which keeps its bits but not its order."""
    if kind == "ScatterElements" and dtype == np.float16:
        return FLOAT32
    if dtype.kind == "f" or kind in ("And", "Or", "Xor", "Not", "Equal"):
        return dtype
    if dtype.kind == "b" or (kind in _NO_SHORT_INTEGERS and dtype.itemsize == 2):
        return INT32
    if kind in _FEW_INTEGER_TYPES:
        return INT32 if np.can_cast(dtype, INT32) else INT64
    return dtype


class Builder:
    """Adds operations to `body`."""

    def __init__(self) -> None:
        self.body = Body()
        self._constants: dict[tuple[Any, ...], Term] = {}

    def add(self, kind: str, inputs: Sequence[Term | None], dtype: DType, **attributes: Any) -> Term:
        return self.add_many(kind, inputs, [dtype], **attributes)[0]

    def add_many(
        self, kind: str, inputs: Sequence[Term | None], dtypes: Sequence[DType], name: str = "", **attributes: Any
    ) -> list[Term]:
        outputs = [Term(self, dtype) for dtype in dtypes]
        self.body.operations.append(Operation(kind, inputs, outputs, attributes, name))
        return outputs

    def constant(self, array: Any) -> Term:
        array = np.asarray(array)
        term = Term(self, array.dtype, array=array)
        if array.nbytes > _LARGEST_SHARED_CONSTANT:
            return term
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), term)

    def integers(self, numbers: Any) -> Term:
        return self.constant(np.array(numbers, INT64))

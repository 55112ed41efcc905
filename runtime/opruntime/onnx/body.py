"""An ONNX graph or function whose nodes have found their adapters, and running it on tensors."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import Value, concrete
from opruntime.ir.symbolic import expressions_in
from opruntime.onnx.limits import check_size
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


class Statistic(NamedTuple):
    """A running mean or variance in a scope. Only such a tensor reaches an adapter as itself, to be written."""

    tensor: Tensor


def constant_value(array: np.ndarray[Any, Any]) -> Value:
    return concrete(array if array.ndim else array[()])


def _stored(item: Any) -> Any:
    """A scope holds immutable values, a list of those for a sequence, and None for what is absent."""
    if item is None or type(item) in (Value, Statistic):
        return item
    return list(map(_stored, item)) if type(item) is list else read(as_tensor(item))


def _given(item: Any) -> Any:
    if type(item) is Statistic:
        return item.tensor
    return list(map(_given, item)) if type(item) is list else None if item is None else wrap(item)


@dataclass
class Step:
    label: str
    function: "Callable[..., Any] | Body"
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    in_inference: "Step | None" = None  # if the op acts differently there

    def for_inference(self) -> "Step":
        def converted(item: Any) -> Any:
            return item.for_inference() if type(item) is Body else item

        attributes = {name: converted(item) for name, item in self.attributes.items()}
        return self.in_inference or replace(self, function=converted(self.function), attributes=attributes)

    def run(self, scope: MutableMapping[str, Any]) -> None:
        inputs = [scope[name] if name else None for name in self.inputs]
        if isinstance(self.function, Body):
            results = self.function.run(inputs, {})
        else:
            attributes = {name: self._attribute(item, scope) for name, item in self.attributes.items()}
            returned = self.function(*map(_given, inputs), **attributes)
            # A list is a sequence, unless the node has several outputs.
            are_several = isinstance(returned, tuple) or (type(returned) is list and len(self.outputs) > 1)
            results = list(map(_stored, returned if are_several else [returned]))
        if len(results) < len(self.outputs):
            raise NotImplementedError(f"{self.label} has {len(self.outputs)} outputs; its adapter gives {len(results)}")
        for name, result in zip(self.outputs, results, strict=False):
            if type(result) is Value and not expressions_in(result.shape):
                check_size(f"the tensor {name!r}", result.shape, result.dtype.itemsize)
            scope[name] = result

    @staticmethod
    def _attribute(item: Any, scope: Mapping[str, Any]) -> Any:
        if type(item) is Body:
            return partial(item.call, scope)
        return wrap(constant_value(item)) if type(item) is np.ndarray else item


@dataclass
class Body:
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, np.ndarray[Any, Any]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    def for_inference(self) -> "Body":
        return replace(self, steps=[step.for_inference() for step in self.steps])

    def run(self, inputs: Sequence[Any], outer: Mapping[str, Any]) -> list[Any]:
        """Inputs that are left off the end are absent."""
        return self.run_with(dict(zip(self.inputs, inputs, strict=False)), outer)

    def run_with(self, given: Mapping[str, Any], outer: Mapping[str, Any]) -> list[Any]:
        """`given` may replace constants too."""
        constants = {name: constant_value(array) for name, array in self.constants.items()}
        scope = ChainMap({**dict.fromkeys(self.inputs), **constants, **given}, outer)  # type: ignore[arg-type]
        for step in self.steps:
            try:
                step.run(scope)
            except Exception as error:
                error.add_note(f"in {step.label}")
                raise
        return [scope[name] if name else None for name in self.outputs]

    def call(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        """`run`, from tensors to tensors."""
        if len(inputs) > len(self.inputs):
            raise ValueError(f"a graph with the inputs {self.inputs} is given {len(inputs)}")
        return list(map(_given, self.run(list(map(_stored, inputs)), outer)))

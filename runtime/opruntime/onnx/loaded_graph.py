"""A loaded model's graph: its inputs, which of its tensors are weights, and one run of it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from opruntime.errors import at_line, user_line
from opruntime.jit.differentiated import DifferentiatedTrace
from opruntime.onnx.adapters.normalization import batch_norm_in_training
from opruntime.onnx.adapters.shaping import identity
from opruntime.onnx.body import Statistic
from opruntime.onnx.files import TensorReader, dtype_for, read_model
from opruntime.onnx.limits import check_size
from opruntime.onnx.lowering import Lowering, opsets_of
from opruntime.onnx.schemas import NEWEST_OPSET, Role
from opruntime.primitives.dispatch import shown, state
from opruntime.tracing.eager import asarray, tensor_over
from opruntime.tracing.tensor import Tensor, as_tensor, is_array, is_tensor, read, storage_of, wrap

FOR_TRAINING = "The parameters of this model are constants; load it with training=True"

Trainable = str | Iterable[str] | Callable[[str], bool] | None


class Declared(NamedTuple):
    """An input. Its `shape` has a name or None for each size that is free, and is None if the rank is too."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None

    def converted(self, item: Any) -> Any:
        """A list or a Python number has no dtype, and takes ours if that loses nothing but precision."""
        if is_array(item) or is_tensor(item) or isinstance(item, np.generic):
            if item.dtype != self.dtype:
                raise TypeError(f"the input {self.name!r} must have dtype {self.dtype}, not {item.dtype}")
            return item
        if not isinstance(item, list | tuple | int | float):
            if not (hasattr(item, "__dlpack__") or hasattr(item, "__array__")):
                raise TypeError(f"the input {self.name!r} must be an array, not a {type(item).__name__}")
            return self.converted(asarray(item))
        array = np.asarray(item)
        fits = array.dtype.kind in ("biuf" if self.dtype.kind in "fV" else "biu")
        return np.array(item, self.dtype) if fits else self.converted(array)

    def check_shape(self, x: Tensor) -> None:
        if self.shape is None:
            return
        wanted = f"({', '.join('?' if size is None else str(size) for size in self.shape)})"
        found = shown(x._layout.shape)
        if x.ndim != len(self.shape):
            raise ValueError(
                f"the input {self.name!r} must have rank {len(self.shape)}, as in {wanted}, not shape {found}"
            )
        if any(type(size) is int and size != actual for size, actual in zip(self.shape, x.shape, strict=True)):
            raise ValueError(f"the input {self.name!r} must have shape {wanted}, not {found}")


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        raise NotImplementedError(f"an input or output of {(kind or 'no_type').replace('_', ' ')}")
    tensor = value.type.tensor_type
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    ]
    dtype = dtype_for(tensor.elem_type)
    check_size(f"the tensor {value.name!r}", [size if type(size) is int else 1 for size in shape], dtype.itemsize)
    return Declared(value.name, dtype, tuple(shape) if tensor.HasField("shape") else None)


def _chosen(weights: dict[str, Any], roles: Mapping[str, set[Role]], trainable: Trainable) -> dict[str, Any]:
    """What is most often a constant, as a scalar is, trains only if it is named in full."""
    fixed = ({Role.USUALLY_FIXED}, {Role.USUALLY_FIXED, Role.SETTING})
    arrays = [name for name, array in weights.items() if array.ndim and roles[name] not in fixed]
    if trainable is None or callable(trainable):
        names = set(filter(trainable, arrays) if trainable else arrays)
    else:
        names = set()
        for wanted in [trainable] if isinstance(trainable, str) else trainable:
            found = [wanted] if wanted in weights else [name for name in arrays if fnmatchcase(name, wanted)]
            if not found:
                nearest = ", ".join(map(repr, get_close_matches(wanted, weights, 5, 0))) or "none"
                problem = f"trainable names {wanted!r}, which is no floating-point weight of the model"
                raise ValueError(f"{problem}; its exporter may have renamed, merged or folded it. Nearest: {nearest}")
            names.update(found)
    if trainable is not None and not names:
        raise ValueError("trainable chooses none of the model's weights")
    return {name: array for name, array in weights.items() if name in names}


def _refuse_change(*arguments: Any, **keywords: Any) -> Any:
    raise TypeError(FOR_TRAINING)


class _Frozen(dict[str, Tensor]):
    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = _refuse_change

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class LoadedGraph:
    is_sealed = True  # a trace does not look into it

    def __init__(self, source: str | os.PathLike[str] | onnx.ModelProto, training: bool, trainable: Trainable) -> None:
        path = None if isinstance(source, onnx.ModelProto) else Path(source)
        model = source if isinstance(source, onnx.ModelProto) else read_model(Path(source))
        if (opset := opsets_of(model).get("", 0)) > NEWEST_OPSET:
            problem = f"The model's opset {opset} is not supported by onnx {onnx.__version__}"
            raise NotImplementedError(f"{problem}, whose newest is {NEWEST_OPSET}; upgrade that package")
        graph, lowering = model.graph, Lowering(TensorReader(path), training, model.functions)
        self._inputs: dict[str, Any] = {
            value.name: lowering.attempt(f"the input {value.name!r}", _declared, value) for value in graph.input
        }
        for value in graph.output:
            if value.type.WhichOneof("value") not in (None, "tensor_type") or value.type.tensor_type.elem_type:
                lowering.attempt(f"the output {value.name!r}", _declared, value)
        self._body, roles = lowering.main_graph(model)
        lowering.refuse_unsupported()
        if training and lowering.quantizing:
            raise ValueError(
                f"A quantized model cannot be trained, and this one has {next(iter(lowering.quantizing.values()))}. "
                "Its integer weights have no gradient, and none passes through its rounding. "
                "Fine-tune the float model, and quantize that afterwards."
            )
        self._rounds_activations = not lowering.quantizing.keys().isdisjoint(
            ["QuantizeLinear", "DynamicQuantizeLinear"]
        )
        self._generators = lowering.generators
        if not graph.output:
            raise ValueError("the model is not valid: it has no outputs")
        self._required = [name for name in self._inputs if name not in self._body.constants]
        self._live_types: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._parameters, self._statistics = self._weights(graph, roles, trainable)
        self._frozen = _Frozen({name: tensor_over(array) for name, array in self._parameters.items()})

    def _weights(
        self, graph: onnx.GraphProto, roles: Mapping[str, set[Role]], trainable: Trainable
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and the running statistics."""
        constants = self._body.constants
        names = [tensor.name for tensor in graph.initializer]
        # PyTorch stores equal tensors once and copies them with Identity, but each layer needs its own statistics.
        for step in self._body.steps[::-1]:
            if step.function is identity:
                (source,), (copy,) = step.inputs, step.outputs
                roles[source].discard(Role.COPY)
                if roles[copy] == {Role.STATISTIC} and source in constants:
                    constants[copy] = constants[source]
                    names.append(copy)
                    self._body.steps.remove(step)
                else:
                    roles[source] |= roles[copy]
        names += self._separate_statistics(set(names), roles)
        floats = {name: constants[name] for name in names if constants[name].dtype.kind in "fV"}
        statistics = {name: array for name, array in floats.items() if roles[name] == {Role.STATISTIC} and array.ndim}
        weights = {name: x for name, x in floats.items() if name not in statistics and roles[name] != {Role.SETTING}}
        return _chosen(weights, roles, trainable), statistics

    def _separate_statistics(self, initializers: set[str], roles: Mapping[str, set[Role]]) -> list[str]:
        """Copy each statistic that an optimizer merged with a weight or with another layer's. Gives the new names."""
        owners: dict[str, Any] = {}
        copies = []
        for step in self._body.steps:
            if step.function is not batch_norm_in_training or step.in_inference is None:
                continue
            inputs = list(step.inputs)
            for position, kind in ((3, "running_mean"), (4, "running_var")):
                name, owner = inputs[position], (kind, *step.inputs[1:])  # a layer that runs twice is one owner
                if name in initializers and (
                    roles[name] != {Role.STATISTIC} or owners.setdefault(name, owner) != owner
                ):
                    inputs[position] = copy = f"{step.outputs[0]}:{kind}"
                    self._body.constants[copy] = self._body.constants[name]
                    roles[copy].add(Role.STATISTIC)
                    copies.append(copy)
            step.inputs = step.in_inference.inputs = inputs
        return copies

    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Of the inputs that have no default, and of the outputs."""
        return tuple(self._required), tuple(self._body.outputs)

    def generators(self) -> list[np.random.RandomState]:
        return self._generators

    def frozen_parameters(self) -> dict[str, Tensor]:
        return self._frozen

    def live_weights(self, device: str | None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The parameters and statistics as Tensors. From now on each run must be given them."""
        groups = (self._parameters, self._statistics)
        parameters, statistics = ({name: asarray(array.copy(), device) for name, array in g.items()} for g in groups)
        self._live_types = {name: (array.shape, array.dtype) for group in groups for name, array in group.items()}
        for name in self._live_types:
            del self._body.constants[name]
        self._parameters, self._statistics, self._frozen = {}, {}, _Frozen()
        return parameters, statistics

    def bound(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A call's inputs by name, in the model's order."""
        if len(arguments) > len(self._required):
            raise TypeError(f"the model takes the inputs {self._required}, but is given {len(arguments)}")
        given = dict(zip(self._required, arguments, strict=False))
        for name in keywords:
            if name in given or name not in self._inputs:
                problem = f"the input {name!r} is given twice" if name in given else f"there is no input {name!r}"
                raise TypeError(f"{problem}; the model takes {self._required}")
        given.update(keywords)
        if missing := [repr(name) for name in self._required if name not in given]:
            raise TypeError(f"missing input {' and '.join(missing)}; the model takes {self._required}")
        return {name: declared.converted(given[name]) for name, declared in self._inputs.items() if name in given}

    def refuse_lost_gradients(self, parameters: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """The gradient of the constants, or of a loss's own copy of the live `parameters`, would come out as zero."""
        if not state.tapes or isinstance(state.context, DifferentiatedTrace):  # that watches every Tensor, unasked
            return
        if self._rounds_activations and any(is_tensor(item) and item._is_tracked() for item in inputs.values()):
            problem = at_line("No gradient passes through the rounding in a quantized model", user_line())
            raise ValueError(f"{problem}. Load the float model, or put rt.stop_gradient around its inputs.")
        copied = {argument.storage for tape in state.tapes for argument in getattr(tape, "arguments", ())}
        if any(tensor._is_tracked() or storage_of(tensor) in copied for tensor in self._frozen.values()):
            raise ValueError(f"{FOR_TRAINING} to take their gradient")
        if copied and any(is_tensor(item) and storage_of(item) in copied for item in parameters.values()):
            problem = "The model uses its own parameters, not the copies that a differentiated function is given"
            raise ValueError(at_line(problem, user_line()) + ". Write rt.grad(loss, wrt=model.parameters).")

    def run(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any], statistics: Mapping[str, Any], training: bool
    ) -> list[Any]:
        given: dict[str, Any] = {}
        for name, (shape, dtype) in self._live_types.items():
            if name not in parameters and name not in statistics:
                raise ValueError(f"the model's parameter {name!r} has been removed")
            x = as_tensor(parameters[name] if name in parameters else statistics[name])
            if x.shape != shape or x.dtype != dtype:
                found = f"{x.dtype} of shape {shown(x._layout.shape)}"
                raise ValueError(f"the model's parameter {name!r} must be {dtype} of shape {shape}, not {found}")
            given[name] = Statistic(x) if training and name not in parameters else read(x)
        for name, item in inputs.items():
            self._inputs[name].check_shape(x := as_tensor(item))
            given[name] = read(x)
        outputs = (self._body if training else self._body.for_inference()).run_with(given, {})
        return [wrap(read(output.tensor) if type(output) is Statistic else output) for output in outputs]

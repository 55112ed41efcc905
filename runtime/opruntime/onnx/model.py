"""`load`, and the models that it returns."""

import os
from typing import Any

import onnx

from opruntime.backends import get_device
from opruntime.jit.function import CacheInfo, jit
from opruntime.kernels.graph import KernelGraph
from opruntime.onnx.loaded_graph import FOR_TRAINING, LoadedGraph, Trainable
from opruntime.profiling import Profile
from opruntime.tracing.tensor import Tensor


class Model:
    """An ONNX model. Called with its inputs, by position or by name, it returns the list of its outputs."""

    _job_state = ("_parameters", "_buffers", "_generators")  # a `Trainer` saves these

    def __init__(self, graph: LoadedGraph, device: str | None, training: bool) -> None:
        self._graph, self._training = graph, training
        self._parameters, self._buffers = graph.live_weights(device) if training else ({}, {})
        self._generators = graph.generators()
        self._compiled = jit(Model._forward, device=device)

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._graph.names()[0]

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._graph.names()[1]

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The weights by name. Unless the model was loaded for training, they are read-only."""
        return self._parameters if self._training else self._graph.frozen_parameters()

    @parameters.setter
    def parameters(self, parameters: dict[str, Tensor]) -> None:
        if not self._training:
            raise TypeError(FOR_TRAINING)
        self._parameters = parameters

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The running means and variances, which each call updates if the model was loaded for training."""
        return self._buffers

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> list[Any]:
        return self._compiled(self, self._bound(inputs, named_inputs), self._training)

    def infer(self, /, *inputs: Any, **named_inputs: Any) -> list[Any]:
        """The outputs with the present weights, but with Dropout and BatchNormalization as they are in inference."""
        return self._compiled(self, self._bound(inputs, named_inputs), False)

    def graph(self, /, *inputs: Any, **named_inputs: Any) -> KernelGraph:
        """The graph for this call, ready to run but not run."""
        return self._compiled.graph(self, self._bound(inputs, named_inputs), self._training)

    def profile(self, /, *inputs: Any, **named_inputs: Any) -> Profile:
        """The time that each kernel takes in this call."""
        return self._compiled.profile(self, self._bound(inputs, named_inputs), self._training)

    def cache_info(self) -> CacheInfo:
        return self._compiled.cache_info()

    def explain(self) -> str:
        """Why each trace happened."""
        return self._compiled.explain()

    def __repr__(self) -> str:
        return f"<ONNX model from {list(self.input_names)} to {list(self.output_names)}>"

    def _bound(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> dict[str, Any]:
        bound = self._graph.bound(inputs, named_inputs)
        self._graph.refuse_lost_gradients(self._parameters, bound)
        return bound

    def _forward(self, inputs: dict[str, Any], training: bool) -> list[Any]:
        return self._graph.run(inputs, self._parameters, self._buffers, training)


def load(
    path: str | os.PathLike[str] | onnx.ModelProto,
    *,
    device: str | None = None,
    training: bool = False,
    trainable: Trainable = None,
) -> Model:
    """The model in a file, or in an `onnx.ModelProto`.

    `device` is "cpu", "cuda" or "cuda:N"; by default the model runs where its inputs are. With `training=True` the
    weights are live, Dropout drops, and BatchNormalization uses the batch's statistics. `trainable` limits the live
    weights to those that it names, with `*` for any text, or to those for whose name it returns true.
    """
    if device is not None:
        get_device(device)
    if trainable is not None and not training:
        raise ValueError("trainable needs training=True")
    return Model(LoadedGraph(path, training, trainable), device, training)

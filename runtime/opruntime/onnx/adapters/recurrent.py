"""RNN, GRU and LSTM. The inputs of all time steps are projected in one product, ahead of the loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from opruntime.onnx.adapters import elementwise
from opruntime.onnx.adapters.common import Array, row_at
from opruntime.onnx.registry import register
from opruntime.onnx.repetition import Iteration, repeat
from opruntime.ops.arrangement import creation

Activation = Callable[[Array], Array]

_STEPS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
# Each with the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (elementwise.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (elementwise.sigmoid, {}),
    "softplus": (elementwise.softplus, {}),
    "softsign": (lambda x: x / (1 + np.abs(x)), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), {"alpha": 1.0}),
    "leakyrelu": (elementwise.leaky_relu, {"alpha": 0.01}),
    "elu": (elementwise.elu, {"alpha": 1.0}),
    "hardsigmoid": (elementwise.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
}
_Names = Annotated[Sequence[str], lambda names: all(name.lower() in _ACTIVATIONS for name in names)]
_Way = Literal["forward", "reverse", "bidirectional"]


class _Direction(NamedTuple):
    """What a cell needs, besides the projected input and its state."""

    position: int
    recurrence: Array  # transposed, so that the state multiplies it from the left
    bias: Array  # of the recurrence
    activations: list[Activation]
    clipped: Activation


def _activations(names: Sequence[str], **numbers: Sequence[float]) -> list[Activation]:
    """Each takes the next of the alphas and betas, if it has a use for them."""
    remaining = {name: iter(values) for name, values in numbers.items()}
    found: list[Activation] = []
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        found.append(partial(function, **{key: next(remaining[key], value) for key, value in defaults.items()}))
    return found


def _layer(
    cell: Callable[..., Sequence[Array]], defaults: list[str], inputs: Sequence[Array], initial: Sequence[Array],
    direction: str, activations: Sequence[str], *, layout: int = 0, hidden_size: int = 0, clip: float | None = None,
    activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
) -> tuple[Array, ...]:  # fmt: skip
    """The outputs at all time steps, then each of the last states."""
    x, weight, recurrence, bias, lengths = inputs
    steps = _STEPS[direction]
    functions = _activations(activations or defaults * len(steps), alpha=activation_alpha, beta=activation_beta)
    x = x.swapaxes(0, 1) if layout else x
    zeros = creation.zeros((len(steps), x.shape[1], recurrence.shape[2]), x.dtype)
    initial = [zeros if state is None else state.swapaxes(0, 1) if layout else state for state in initial]
    bias = creation.zeros((len(steps), 2 * weight.shape[1]), x.dtype) if bias is None else bias
    results = []
    for position, step in enumerate(steps):
        input_bias, recurrence_bias = np.split(bias[position], 2)
        own = functions[position * len(defaults) :][: len(defaults)]
        clipped = (lambda gates: gates) if clip is None else (lambda gates: np.clip(gates, -clip, clip))
        stepper = partial(cell, _Direction(position, recurrence[position].T, recurrence_bias, own, clipped))
        projected = x @ weight[position].T + input_bias
        results.append(_through_time(stepper, projected, [state[position] for state in initial], lengths, step))
    outputs, *last = (np.stack(parts) for parts in zip(*results, strict=True))
    if layout:
        return outputs.transpose(2, 1, 0, 3), *[state.swapaxes(0, 1) for state in last]
    return outputs.swapaxes(0, 1), *last


def _through_time(cell: Any, projected: Array, initial: list[Array], lengths: Array, step: int) -> list[Array]:
    count = projected.shape[0]

    def iteration(index: Any, *states: Array) -> Iteration:
        time = index if step == 1 else count - 1 - index
        updated = cell(row_at(projected, time), *states)
        if lengths is None:
            return Iteration(updated, updated[:1])
        is_within = (time < lengths)[:, None]
        kept = [np.where(is_within, new, old) for new, old in zip(updated, states, strict=True)]
        return Iteration(kept, [np.where(is_within, updated[0], 0)])

    last, (outputs,) = repeat(iteration, initial, count)
    return [outputs[::step], *last]


@register("RNN")
def rnn(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None, *,
    direction: _Way, activations: _Names = (), **options: Any,
) -> Any:  # fmt: skip
    def cell(own: _Direction, projected: Array, hidden: Array) -> list[Array]:
        return [own.activations[0](own.clipped(hidden @ own.recurrence + projected + own.bias))]

    return _layer(cell, ["Tanh"], (x, w, r, b, lengths), [h], direction, activations, **options)


@register("GRU")
def gru(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None, *,
    direction: _Way, activations: _Names = (), linear_before_reset: int, **options: Any,
) -> Any:  # fmt: skip
    def cell(own: _Direction, projected: Array, hidden: Array) -> list[Array]:
        (gate, squash), split = own.activations, 2 * hidden.shape[1]
        gates = hidden @ own.recurrence[:, :split] + projected[:, :split] + own.bias[:split]
        update, reset = np.split(gate(own.clipped(gates)), 2, axis=1)
        if linear_before_reset:
            remembered = reset * (hidden @ own.recurrence[:, split:] + own.bias[split:])
        else:
            remembered = (reset * hidden) @ own.recurrence[:, split:] + own.bias[split:]
        return [(1 - update) * squash(own.clipped(projected[:, split:] + remembered)) + update * hidden]

    return _layer(cell, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], direction, activations, **options)


@register("LSTM")
def lstm(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None, c: Array = None,
    peepholes: Array = None, *, direction: _Way, activations: _Names = (), input_forget: int, **options: Any,
) -> Any:  # fmt: skip
    def cell(own: _Direction, projected: Array, hidden: Array, memory: Array) -> list[Array]:
        sigmoid, squash_candidate, squash_memory = own.activations
        parts = np.split(hidden @ own.recurrence + projected + own.bias, 4, axis=1)  # input, output, forget, candidate

        def gate(which: int, seen: Array) -> Array:
            if peepholes is None:
                return sigmoid(own.clipped(parts[which]))
            return sigmoid(own.clipped(parts[which] + seen * np.split(peepholes[own.position], 3)[which]))

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory
        memory = memory + admit * squash_candidate(own.clipped(parts[3]))
        return [gate(1, memory) * squash_memory(memory), memory]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], direction, activations, **options)

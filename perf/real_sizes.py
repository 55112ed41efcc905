"""Work of real sizes: a ResNet-20, long causal attention, a GPT-2, a long formula, and a sweep of matrix products.

Each contender runs in a process of its own, since an idle BLAS thread spins and would slow down the next.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from contenders import in_place_step, training_state
from harness import in_child
from language_model import token_calls, training_calls
from workloads import BETA1, BETA2, CLASSES, EPSILON, RATE, Array, Params, Workload

Calls = Iterator[tuple[str, Callable[[], Any]]]  # each row's name, and what it times


def _resnet(nn: Any, statistics: Params, training: bool, p: Params, x: Array) -> Array:
    def layer(name: str, x: Array, stride: int) -> Array:
        x = nn.conv2d(x, p[name], stride=stride, padding=p[name].shape[-1] // 2)
        mean, variance = statistics[f"{name}.mean"], statistics[f"{name}.variance"]
        return nn.batch_norm(x, mean, variance, p[f"{name}.gain"], p[f"{name}.bias"], training)

    x = nn.relu(layer("stem", x, 1))
    for block in range(9):
        stride = 2 if f"{block}.shortcut" in p else 1
        y = layer(f"{block}.second", nn.relu(layer(f"{block}.first", x, stride)), 1)
        x = nn.relu(y + (layer(f"{block}.shortcut", x, 2) if stride == 2 else x))
    return nn.linear(x.mean((2, 3)), p["head"])


def _resnet_arrays() -> tuple[Params, Params, Array, Array]:
    rng, shapes, inputs = np.random.default_rng(0), {"stem": (16, 3, 3, 3)}, 16
    for block in range(9):
        outputs = 16 << block // 3
        shapes |= {f"{block}.first": (outputs, inputs, 3, 3), f"{block}.second": (outputs, outputs, 3, 3)}
        if outputs != inputs:
            shapes[f"{block}.shortcut"] = (outputs, inputs, 1, 1)
        inputs = outputs
    params, running = {"head": rng.standard_normal((CLASSES, inputs), np.float32) / 8}, {}
    for name, shape in shapes.items():
        params[name] = rng.standard_normal(shape, np.float32) / float(np.sqrt(np.prod(shape[1:])))
        for table, one, zero in ((params, "gain", "bias"), (running, "variance", "mean")):
            table |= {f"{name}.{one}": np.ones(shape[0], np.float32), f"{name}.{zero}": np.zeros(shape[0], np.float32)}
    return params, running, rng.standard_normal((64, 3, 32, 32), np.float32), rng.integers(CLASSES, size=64)


def resnet_calls(training: bool, contender: str) -> Calls:
    params, running, x, y = _resnet_arrays()
    if contender == "opruntime":
        import opruntime as rt

        def loss(p: Params, running: Params, x: Array, y: Array) -> Array:
            return rt.nn.cross_entropy(_resnet(rt.nn, running, True, p, x), y)

        train, state = (
            rt.jit(in_place_step(np, rt.value_and_grad(loss))),
            training_state(np, Workload(loss, params, [])),
        )
        infer = rt.jit(lambda running, p, x: _resnet(rt.nn, running, False, p, x))
        yield "", partial(train, *state, running, x, y) if training else partial(infer, running, params, x)
        return

    import torch

    def tensor(array: Array) -> Any:
        return torch.tensor(array).to(memory_format=torch.channels_last) if array.ndim == 4 else torch.tensor(array)

    p = {name: tensor(array).requires_grad_(training) for name, array in params.items()}
    nn, labels = torch.nn.functional, tensor(y)
    logits = partial(_resnet, nn, {name: tensor(array) for name, array in running.items()}, training, p, tensor(x))
    adam = torch.optim.Adam(p.values(), RATE, (BETA1, BETA2), EPSILON, fused=True)

    def step() -> Any:
        adam.zero_grad()
        (value := nn.cross_entropy(logits(), labels)).backward()
        adam.step()
        return value.detach()

    yield "", step if training else torch.inference_mode()(logits)


def _plain_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5 + mask
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True) @ v


def attention_step(is_plain: bool) -> tuple[Any, list[Array]]:
    """A jitted function that gives the gradients of causal attention, and its arguments."""
    import opruntime as rt

    def layer(q: Array, k: Array, v: Array) -> Array:
        return rt.nn.scaled_dot_product_attention(q, k, v, is_causal=True)

    def step(cotangent: Array, q: Array, k: Array, v: Array, *mask: Array) -> Any:
        return rt.vjp(lambda *qkv: (_plain_attention if mask else layer)(*qkv, *mask), q, k, v)[1](cotangent)

    arrays = _attention_arrays()
    mask = [np.triu(np.full(arrays[0].shape[-2:-1] * 2, -1e9, np.float32), 1)] if is_plain else []
    return rt.jit(step), arrays + mask


def _attention_arrays() -> list[Array]:
    return list(np.random.default_rng(0).standard_normal((4, 1, 12, 2048, 64), np.float32))


def attention_calls(contender: str) -> Calls:
    if contender == "opruntime":
        for name, is_plain in (("rt.nn", False), ("plain NumPy", True)):
            step, arguments = attention_step(is_plain)
            yield name, lambda: step(*arguments)[0]  # noqa: B023 - it is timed before the next is made
        return

    import torch

    cotangent, *qkv = (torch.tensor(array, requires_grad=True) for array in _attention_arrays())
    attend = partial(torch.nn.functional.scaled_dot_product_attention, *qkv, is_causal=True)
    yield "", lambda: torch.autograd.grad(attend(), qkv, cotangent.detach())[0]


def _long_formula(x: Array, y: Array) -> Array:
    terms = [x, y]
    for k in range(2, 120):
        terms.append(0.4 * terms[k // 2] * terms[k - 1] + 0.1 * terms[k // 3])
    return terms[-1] + terms[-2]


def formula_calls(contender: str) -> Calls:
    arrays = np.random.default_rng(0).random((2, 250_000))
    if contender == "opruntime":
        import opruntime as rt

        yield "", partial(rt.jit(_long_formula), *arrays)
        return

    import jax

    jax.config.update("jax_enable_x64", True)
    formula, (x, y) = jax.jit(_long_formula), map(jax.device_put, arrays)
    yield "", lambda: formula(x, y).block_until_ready()


# Rows, depth and columns: squares, layers, a few rows, a few columns, long sums, short sums, and odd sizes.
PRODUCTS = [
    *[(size, size, size) for size in (64, 200, 512, 1500)],
    *[(256, 784, 1024), (2048, 768, 768), (64, 768, 3072), (1001, 333, 777)],
    *[(1, 4096, 4096), (1, 768, 768), (4, 768, 3072), (8, 20000, 2000), (24, 2048, 2048)],
    *[(4096, 4096, 1), (2000, 20000, 8), (10000, 100, 3), (4096, 512, 10), (40000, 3, 5), (40000, 3, 1)],
    *[(64, 50000, 64), (5, 200000, 5), (2000, 8, 2000), (50000, 32, 32)],
]
STACKS = [(96, 128, 64, 128), (1000, 8, 8, 8)]
GRAM_MATRICES = [(5000, 1000), (100000, 50), (300, 300), (64, 2000)]  # the shapes of x in x.T @ x


def product_calls(dtype: str, contender: str) -> Calls:
    """In a name such as "TN", T is an operand that lies transposed."""
    convert: Callable[..., Any] = np.asarray
    if contender == "opruntime":
        import opruntime as rt
    elif contender == "PyTorch":
        from torch import from_numpy as convert

    def prepared(function: Callable[..., Any], *arrays: Array) -> Callable[[], Any]:
        return partial(rt.jit(function) if contender == "opruntime" else function, *map(convert, arrays))

    numbers = np.random.default_rng(0).random(2 * 20000 * 2000, dtype)

    def operand(shape: tuple[int, ...], form: str, side: int) -> Array:
        flat = numbers[side * len(numbers) // 2 :][: np.prod(shape)]
        return flat.reshape(shape) if form == "N" else flat.reshape(*shape[:-2], shape[-1], shape[-2]).mT

    for sizes in PRODUCTS + STACKS:
        *stack, rows, depth, columns = sizes
        for forms in ("NN", "NT", "TN", "TT"):
            if (rows == 1 and forms[0] == "T") or (columns == 1 and forms[1] == "T"):
                continue
            a, b = operand((*stack, rows, depth), forms[0], 0), operand((*stack, depth, columns), forms[1], 1)
            yield f"{'x'.join(map(str, sizes))} {forms}", prepared(lambda a, b: a @ b, a, b)
    for rows, columns in GRAM_MATRICES:
        yield f"x.T @ x of {rows}x{columns}", prepared(lambda x: x.T @ x, operand((rows, columns), "N", 0))
        yield f"x @ x.T of {columns}x{rows}", prepared(lambda x: x @ x.T, operand((columns, rows), "N", 0))


class Case(NamedTuple):
    calls: Callable[[str], Calls]
    peers: Sequence[str]
    seconds: float  # for which each row is timed, after its first calls


CASES = {
    "resnet_training": Case(partial(resnet_calls, True), ("PyTorch",), 0.7),
    "resnet_inference": Case(partial(resnet_calls, False), ("PyTorch",), 0.4),
    "attention": Case(attention_calls, ("PyTorch",), 1),
    "distilgpt2_token": Case(token_calls, ("PyTorch",), 0.7),
    "distilgpt2_training": Case(training_calls, ("PyTorch",), 1.5),
    "long_formula": Case(formula_calls, ("jax.jit",), 0.4),
    "products_float32": Case(partial(product_calls, "float32"), ("NumPy", "PyTorch"), 0.012),
    "products_float64": Case(partial(product_calls, "float64"), ("NumPy", "PyTorch"), 0.012),
}


class Timing(NamedTuple):
    seconds: float  # of the fastest call
    checksum: float  # of the first call's result


def _timed(call: Callable[[], Any], seconds: float) -> Timing:
    checksum, times = float(np.abs(np.asarray(call())).sum()), []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Timing(min(times), checksum)


def run(case: str, contender: str, environment: Mapping[str, str] | None = None) -> dict[str, Timing]:
    return {row: Timing(*found) for row, found in in_child(__file__, case, contender, environment=environment).items()}


def typical_seconds(case: str, environment: Mapping[str, str] | None = None) -> float:
    """The geometric mean of opruntime's rows."""
    return statistics.geometric_mean(timing.seconds for timing in run(case, "opruntime", environment).values())


def race(case: str, rounds: int) -> dict[str, dict[str, float]]:
    """For each of our rows, each contender's best time. They take turns, and must agree on the result."""
    best: dict[str, dict[str, float]] = {}
    for _ in range(rounds):
        found = {contender: run(case, contender) for contender in ("opruntime", *CASES[case].peers)}
        for row, ours in found["opruntime"].items():
            for contender, rows in found.items():
                seconds, checksum = rows.get(row) or rows[""]
                if not abs(checksum / ours.checksum - 1) < 1e-3:
                    raise ArithmeticError(f"{case} {row}: {contender} gives {checksum}, and we give {ours.checksum}")
                best.setdefault(row, {})[contender] = min(seconds, best.get(row, {}).get(contender, seconds))
    return best


def lead(seconds: Mapping[str, float]) -> float:
    return min(value for name, value in seconds.items() if name != "opruntime") / seconds["opruntime"]


if __name__ == "__main__":
    calls, _, duration = CASES[sys.argv[1]]
    print(json.dumps({row: _timed(call, duration) for row, call in calls(sys.argv[2])}))

"""Random smooth losses, built from the blocks of real models so that their gradients meet every pass."""

from random import Random

import numpy as np

# `a` and `b` are earlier values of shape (batch, length, width), `w` a square weight and `g` a vector.
BLOCKS = [
    "{a} @ {w}",
    "{a} @ {w} + {g}",
    "{a} @ {w}.T + {b}",
    "{a} @ {w} + {b} @ w1 + {g}",
    "np.maximum({a} @ {w} + {g}, 0)",
    "({a}.reshape(-1, width) @ {w} + {g}).reshape({a}.shape)",
    "np.tanh({a})",
    "1 / (1 + np.exp(-np.tanh({a})))",
    "np.tanh({a}) * np.tanh({b})",
    "0.5 * {a} - {b} * {g}",
    "{a} - {a}.mean(axis={axis}, keepdims=True)",
    "{a} / np.sqrt({a}.var(axis={axis}, keepdims=True) + 1) * {g}",
    "softmax({a}, {axis})",
    "softmax({a} @ {b}.swapaxes(1, 2) / width, -1) @ {a}",
    "heads(softmax(split({a}) @ split({b}).swapaxes(2, 3) / width, -1) @ split({a}))",
    "np.concatenate([{a}[..., width // 2 :], np.tanh({b}[..., : width // 2])], axis=-1)",
    "{a}[:, ::-1] + {b}[:1]",
    "{a} + {w}[tokens]",
    "{a}.cumsum(axis=1) / 4",
    "np.einsum('btw,wv->btv', {a}, {w})",
    "recur({a}, {w}, {g})",
    "with_first_step({a}, {b})",
]

HELPERS = """
def softmax(x, axis):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)

def split(x):
    return x.reshape(*x.shape[:2], 2, -1).swapaxes(1, 2)

def heads(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)

def recur(x, w, g):
    states = [np.zeros_like(x[:, 0])]
    for t in range(x.shape[1]):
        states.append(np.tanh(x[:, t] + states[-1] @ w + g))
    return np.stack(states[1:], axis=1)

def with_first_step(x, y):
    x = x.copy()
    x[:, 0] += np.tanh(y[:, -1])
    return x
"""


class Network:
    """`loss(params, x, tokens)` in float64. Each block has a seed of its own."""

    def __init__(self, seed, block_seeds):
        self.seed, rng = seed, Random(seed)
        self.length, self.width = rng.choice([1, 2, 5]), rng.choice([2, 6, 16, 38])
        self.batches = [rng.choice([1, 2, 3, 7, 24]) for _ in range(3)]
        names, lines = ["x"], ["(w0, w1, g0, g1), width = params, x.shape[-1]"]
        for block_seed in block_seeds:
            rng = Random(f"{seed} {block_seed}")
            operands = {"a": names[-1], "b": rng.choice(names), "axis": rng.choice([-1, -1, 0, 1, (0, 1)])}
            block = rng.choice(BLOCKS).format(**operands, w=rng.choice(["w0", "w1"]), g=rng.choice(["g0", "g1"]))
            names.append(f"h{len(names)}")
            lines.append(f"{names[-1]} = {block}")
        self.source = "\n    ".join(["def loss(params, x, tokens):", *lines, f"return np.sin({names[-1]} + x).mean()"])
        scope = {"np": np}
        exec(compile(self.source + HELPERS, "<random network>", "exec"), scope)
        self.loss = scope["loss"]

    def parameters(self, draw):
        rng = np.random.default_rng([self.seed, draw])
        return [rng.standard_normal((self.width,) * rank) / self.width ** (rank / 4) for rank in (2, 2, 1, 1)]

    def batch(self, size):
        rng, shape = np.random.default_rng([self.seed, size]), (size, self.length)
        return rng.standard_normal((*shape, self.width)), rng.integers(self.width, size=shape)

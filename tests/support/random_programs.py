"""Random NumPy programs with views, writes and shared memory, whose arithmetic is exact in any order."""

from random import Random

import numpy as np

DTYPES = ["float32", "float64", "int64", "int32"]


def _slice(rng):
    bound = [None, None, None, 0, 1, 2, -1, -2]
    return f"slice({rng.choice(bound)}, {rng.choice(bound[:3] + bound[4:])}, {rng.choice([1, 1, 1, 2, -1])})"


def _key(rng, x, fancy):
    kinds = ["slice"] * 4 + ["int", "new"] + ["array", "array", "scalar"] * fancy
    spelled = {
        "slice": lambda: _slice(rng),
        "int": lambda: rng.choice(["0", "-1", "1", "t % 2"]),
        "new": lambda: "None",
        "array": lambda: "index",
        "scalar": lambda: "index[0]",
    }
    parts = [spelled[rng.choice(kinds)]() for _ in range(rng.randint(0, x.ndim))]
    return f"({', '.join([*parts, '...'])},)"


def _axes(rng, x):
    return tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)


def _expression(rng, a, b, x):
    axis = rng.randrange(max(x.ndim, 1))
    keep = rng.random() < 0.6
    return rng.choice([
        lambda: f"{a} {rng.choice('+-')} {b}",
        lambda: f"{a} + {b}",
        lambda: f"np.clip({a} * {b}, -9, 9)",
        lambda: f"np.maximum({a}, {rng.choice([b, '0'])})",
        lambda: f"np.where({a} > {rng.choice([b, '0', 't'])}, {a}, -{b})",
        lambda: f"{a} + {rng.choice(['t', '1', f'{a}.size % 5'])}",
        lambda: f"{a}.astype('{rng.choice(DTYPES)}')",
        lambda: f"{a}.copy()",
        lambda: f"np.zeros_like({a})",
        lambda: f"np.clip({a}.sum(axis={_axes(rng, x)}, keepdims={keep}), -9, 9)",
        lambda: f"{a} - {a}.max(axis={_axes(rng, x)}, keepdims=True)",
        lambda: f"{a}.min(axis={axis}, keepdims={keep})",
        lambda: f"np.clip({a} - {a}.sum(axis=-1, keepdims=True), -9, 9)",
        lambda: f"{a}.argmax(axis={axis})",
        lambda: f"np.clip({a}.cumsum(axis={axis}), -9, 9)",
        lambda: f"np.sort({a}, axis={axis})",
        lambda: f"np.clip({a} @ {b}{rng.choice(['', '.T'])}{rng.choice(['', f' + {a}', f' + {b}'])}, -9, 9)",
        lambda: f"np.concatenate([{a}, {b}], axis={axis})",
        lambda: f"{a}[{a} > 0]",
        lambda: f"{a}[{_key(rng, x, True)}]",
        lambda: f"{a}[{_key(rng, x, False)}]",
        lambda: f"{a}[{_key(rng, x, False)}]",
        lambda: f"{a}.transpose({rng.sample(range(x.ndim), x.ndim)})",
        lambda: f"{a}.T",
        lambda: f"{a}.reshape({rng.choice(['-1', '2, -1', '-1, 2', '-1, 3', f'{b}.shape', f'{a}.shape[::-1]'])})",
        lambda: f"np.broadcast_to({a}, {b}.shape)",
        lambda: f"np.stack([{a}, {b}], axis={axis})",
        lambda: f"np.roll({a}, {rng.choice(['1', '-2', 't'])}, axis={axis})",
        lambda: f"np.pad({a}, 1)",
        lambda: f"np.repeat({a}, 2, axis={axis})",
        lambda: f"np.clip(({a} * {b}).sum(axis={axis}), -9, 9)",
        lambda: f"np.clip(np.maximum({a}.swapaxes(-1, -2) @ {b} + 1, 0), -9, 9)",
        lambda: f"np.clip(sum({a}[i][:, None] @ {b}[i][None] for i in (0, 1, -1, 0, 1)), -9, 9)",
        lambda: f"{a} {rng.choice(['%', '//'])} 3",
        lambda: f"np.take_along_axis({a}, np.argsort({b}, axis={axis}, kind='stable'), axis={axis})",
    ])()  # fmt: skip


def _write(rng, a, b, x):
    return rng.choice([
        lambda: f"{a} {rng.choice('+-')}= {rng.choice([b, b, '1'])}",
        lambda: f"{a}[...] = {b}",
        lambda: f"{a}[{_key(rng, x, True)}] = {rng.choice([b, '7', 't'])}",
        lambda: f"{a}[{_key(rng, x, True)}] += {rng.choice([b, '1'])}",
        lambda: f"{a}[{_key(rng, x, False)}] = {a}[{_key(rng, x, False)}].copy()",
        lambda: f"{a}[1:] = {a}[:-1].copy() if {a}.ndim > 3 else {a}[:-1]",
        lambda: f"{a}[{a} < 0] = 2",
        lambda: f"np.add.at({a}, index, 1)" if x.flags.writeable else "pass",  # NumPy itself ignores the flag here
        lambda: f"np.subtract({b}, {a}, out={a})",
    ])()  # fmt: skip


class Program:
    """`function(*arguments(call))`, whose `source` was valid NumPy for call 0.

    Each line has a seed of its own, so that Hypothesis shrinks a failing program by dropping lines.
    """

    def __init__(self, seed, line_seeds):
        self.seed, rng = seed, Random(seed)
        self.dtype = rng.choice(DTYPES)
        self.inputs = [
            ([rng.choice("mmnnk1") for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3]))], rng.choice("CCCFRG"))
            for _ in range(3)
        ]
        self.alias = rng.choice([None] * 5 + ["v0", "v0.T", "v0[..., None][1:]", "v0[..., None][::-1]"])
        first = {"m": rng.choice([2, 3, 4, 6]), "n": rng.choice([2, 4, 6, 19]), "k": rng.choice([2, 3]), "1": 1}
        if rng.random() < 0.15:  # enough for several tiles and threads
            first |= {"m": rng.choice([6, 37, 64]), "n": rng.choice([37, 70, 130])}
        self.sizes = [first, first, *({**first, rng.choice("mnk"): rng.choice([0, 1, 2, 4, 6, 10])} for _ in range(3))]
        self.source = self._write_source(line_seeds, rng)
        scope = {"np": np}
        exec(compile(self.source, "<random program>", "exec"), scope)
        self.function = scope["step"]

    def arguments(self, call):
        rng = np.random.default_rng([self.seed, call])
        arrays = []
        for names, order in self.inputs:
            shape = [self.sizes[call][name] for name in names]
            array = np.array(rng.integers(-4, 5, [n * (1 + (order == "G")) for n in shape]), self.dtype)
            steps = tuple(slice(None, None, {"R": -1, "G": 2}.get(order)) for _ in shape)
            arrays.append(np.array(array, order="F") if order == "F" else array[(*steps, ...)])
        if self.alias:
            arrays[2] = eval(self.alias, {"v0": arrays[0]})
        return [*arrays, rng.integers(-2, 2, 2), call // 2]

    def _write_source(self, line_seeds, returns):
        names = ["v0", "v1", "v2"]
        scope = dict(zip([*names, "index", "t"], self.arguments(0), strict=True), np=np)
        lines = []
        for line_seed in line_seeds:
            rng = Random(f"{self.seed} {line_seed}")
            a, b = (rng.choice(names[-3:] if rng.random() < 0.5 else names) for _ in range(2))
            name = f"v{len(names)}"
            is_write = rng.random() < 0.3
            line = _write(rng, a, b, scope[a]) if is_write else f"{name} = {_expression(rng, a, b, scope[a])}"
            if scope[a].size * scope[b].size > 10**8:
                continue
            try:
                exec(line, scope)
            except (ValueError, IndexError, TypeError, DeprecationWarning):
                continue
            if is_write or (scope[name].size <= 20000 and scope[name].ndim <= 5):
                lines.append(line)
                names += [name] * (not is_write)
        returned = [names[-1], *(name for name in names[:-1] if returns.random() < 0.2)]
        return "\n    ".join(["def step(v0, v1, v2, index, t):", *lines, f"return [{', '.join(returned)}]"])

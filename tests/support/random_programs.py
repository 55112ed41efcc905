"""Random NumPy programs with views, writes and shared memory, that must give NumPy's very results."""

from random import Random

import numpy as np

import opruntime as rt

DTYPES = ["float32", "float32", "float64", "float64", "int64", "int32"]
ERRORS = (ValueError, IndexError, OverflowError, DeprecationWarning)  # that other sizes or values may cause
_FLOATS = ["float16", "float32", "float32", "float64"]
_NUMBERS = ["0", "-0.0", "1", "-1", "3", "0.1", "0.25", "-7e-3", "1e30", "16777217", "t", "(t / 3 + 0.1)", "v0.size"]
_NUMBERS += ["np.float32(0.3)", "np.float64(0.7)", "np.float16(1.1)", "np.int64(5)", "np.full(1, 1.3)"]
_LARGEST_VALUE = 64  # a larger one is clipped, so that sums of products stay whole in float32
_TRIES = 6  # to find operands that fit a line


def _slice(rng):
    stops = [None, None, None, None, 1, 2, -1, -2, "t + 1", "t - 2", "v0.size // 2"]
    return f"slice({rng.choice([*stops, None, 0, 't'])}, {rng.choice(stops)}, {rng.choice([1, 1, 1, 1, 2, -1, -2])})"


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


class _Blanks(dict):
    """What fills a template's braces: three variables, and choices that suit the first."""

    def __init__(self, rng, a, b, c, x):
        super().__init__(a=a, b=b, c=c)
        self.choices = {
            "axis": lambda: rng.randrange(max(x.ndim, 1)),
            "axes": lambda: tuple(axis for axis in range(x.ndim) if rng.random() < 0.5),
            "keep": lambda: rng.random() < 0.6,
            "order": lambda: rng.sample(range(x.ndim), x.ndim),
            "view": lambda: _key(rng, x, False),
            "other_view": lambda: _key(rng, x, False),
            "key": lambda: _key(rng, x, True),
            "sign": lambda: rng.choice("+-"),
            "operand": lambda: rng.choice([b, b, "0", "1", "t", f"{a}.size % 5"]),
            "dtype": lambda: rng.choice([*DTYPES, "int8", "bool"]),
            "shape": lambda: rng.choice(["-1", "2, -1", "-1, 2", "-1, 3", f"{b}.shape", f"{a}.shape[::-1]"]),
            "shift": lambda: rng.choice(["1", "-2", "t"]),
            "turned": lambda: rng.choice(["", ".T", ".mT"]),
            "number": lambda: rng.choice(_NUMBERS),
            "operator": lambda: rng.choice("+-*/"),
            "floats": lambda: rng.choice(_FLOATS),
            "memory": lambda: rng.choice("CFK"),
        }

    def __missing__(self, name):
        return self.setdefault(name, self.choices[name]())


_ARITHMETIC = """
{a} {sign} {b}
{a} + {operand}
{a} * {b}
{a} * {b} + {c}
{a} % 3
{a} // 3
np.maximum({a}, {operand})
np.where({a} > {operand}, {a}, -{b})
{a} > {b}
{a}.astype('{dtype}')
{a}.copy('{memory}')
np.zeros_like({a})
np.arange({a}.size).reshape({a}.shape)
"""
_REDUCTIONS = """
{a}.sum(axis={axes}, keepdims={keep})
{a} - {a}.max(axis={axes}, keepdims=True)
{a} - {a}.sum(axis=-1, keepdims=True)
({a} * {b}).sum(axis={axis})
{a}.min(axis={axis}, keepdims={keep})
{a}.argmax(axis={axis})
{a}.any(axis={axes})
{a}.cumsum(axis={axis})
np.sort({a}, axis={axis})
"""
_PRODUCTS = """
{a} @ {b}{turned}
{a}{turned} @ {b}
{a} @ {b}{turned} + {c}
{c} + {a}.mT @ {b} + {b}.mT @ {a}
np.maximum({a}.mT @ {b} + 1, 0)
np.einsum('...i,...j->...ji', {a}, {b})
sum({a}[i][:, None] @ {b}[i][None] for i in (0, 1, -1, 0, 1))
"""
_VIEWS = """
{a}[{view}]
{a}[{other_view}]
{a}.transpose({order})
{a}.T
{a}.reshape({shape})
{a}.ravel()
np.flip({a}, {axes})
np.array_split({a}, 2, axis={axis})[1]
np.broadcast_to({a}, {b}.shape)
np.diagonal({a})
np.lib.stride_tricks.sliding_window_view({a}, 2, axis={axis})
"""
_COPIES = """
{a}[{key}]
np.concatenate([{a}, {b}], axis={axis})
np.concatenate([{a}.ravel(), {b}.ravel(), {c}.ravel()])
np.stack([{a}, {b}], axis={axis})
np.roll({a}, {shift}, axis={axis})
np.pad({a}, 1)
np.repeat({a}, 2, axis={axis})
np.tile({a}, 2)
np.triu({a})
np.take_along_axis({a}, np.argsort({b}, axis={axis}, kind='stable'), axis={axis})
"""
_WITH_THE_HOST = """
{a}[{a} > 0]
{a}[{a}.sum(axis=tuple(range(1, {a}.ndim))) > 0]
np.unique({a})
{a}.ravel()[: len({b}[{b} > 0])]
np.fft.fftshift({a})
np.linalg.eigh(np.diag({a}[0].ravel()[:70]))[1]
rt.cond({b}.sum() > 0, lambda: {a} + 1, lambda: {a} * 2)
rt.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + {a}), (0, {a} + 0))[1]
"""
# Their reference is the same layer run op by op, so these test the passes and the image format, not the kernels.
_IMAGES = """
mixed({a})
mixed({a}) + {b}
np.maximum(mixed({a}) * 2 + {operand}, 0)
np.concatenate([mixed({a}), mixed({b})], axis=1)
rt.nn.conv2d(image({a}), image({b})[..., :2, :2], padding=1)
rt.nn.max_pool2d(image({a}), 2)
"""
_WRITES = """
{a} {sign}= {operand}
{a} {sign}= {b}
{a} += {b}{turned} @ {c}
{a}[...] = {b}
{a}[{view}] = {b}
{a}[{key}] = {operand}
{a}[{key}] += {operand}
{a}[{view}] = {a}[{other_view}].copy()
{a}[1:] = {a}[:-1].copy() if {a}.ndim > 3 else {a}[:-1]
{a}[{a} < 0] = 2
{a}.sort(axis={axis})
np.add.at({a}, index, 1)
np.subtract({b}, {a}, out={a})
np.add({b}, 1, out={a}, where={c} > 0)
{a}[{view}] = {b} @ {c}{turned}
rt.cond({b}.sum() > 0, lambda: {a}.fill(3), lambda: None)
"""
# NumPy squares an array by a multiplication, but a scalar by the C library's `pow`, which may round otherwise.
_ROUNDED = """
{a} {operator} {b}
{a} {operator} {number}
{number} {operator} {a}
{a} * {b} {sign} {c}
{c} {sign} {a} * {number}
{a} * {a} - {b} * {b}
{a} {operator} {number} {operator} 0.7
({a} {sign} {b}) {sign} {c}
-{a} {operator} {b}
{a} {operator} -({b} * {c})
{a} / {b}.ravel()[0]
{a}[...] ** 2 {sign} {b}
np.reciprocal({a} + 0.5)
np.sqrt(abs({a})) {operator} {b}
{b} / np.sqrt({a} * {a} + {number})
np.where({a} > {b}, {a} * {c}, {b}) + {c}
{a}.astype('{floats}')
(np.arange({a}.size).reshape({a}.shape) * 0.1 + 0.3) {operator} {a}
"""
_ROUNDED_WRITES = """
{a} {operator}= {b}
{a} {operator}= {number}
{a} -= {number} * {b}
{a}[{view}] {operator}= {number}
{a}[{key}] {operator}= {number}
np.multiply({b}, {c}, out={a})
np.divide({a}, {b}, out={a}, where={c} > 0)
"""
_FAMILIES = [*[_ARITHMETIC, _VIEWS] * 2, _REDUCTIONS, _PRODUCTS, _COPIES, _WITH_THE_HOST, _IMAGES, *[_WRITES] * 3]
_PARAMETERS = ["v0", "v1", "v2", "index", "t"]


def _image(x):
    return x[(None,) * (4 - x.ndim)]


def _mixed(x):
    """A convolution with constant weights that keeps the shape."""
    channels = _image(x).shape[1]
    return rt.nn.conv2d(_image(x), (np.arange(channels**2) % 3 - 1).astype(x.dtype).reshape(channels, channels, 1, 1))


_GLOBALS = {"np": np, "rt": rt, "image": _image, "mixed": _mixed}


class RandomProgram:
    """`function(*arguments(call))`, whose `source` was valid NumPy for call 0.

    Each line has a seed of its own, so that Hypothesis shrinks a failing program by dropping lines. No line
    has a word of `without`. The values are small whole numbers, so that arithmetic is exact in any order.
    """

    families, writes, dtypes = _FAMILIES, _WRITES, DTYPES
    aliases = (*[None] * 5, "v0", "v0.T", "v0[..., None][1:]", "v0[..., None][::-1]")  # what the third argument is

    def __init__(self, seed, line_seeds, without=()):
        self.seed, self.without, rng = seed, without, Random(seed)
        self.dtype = rng.choice(self.dtypes)
        self.inputs = [
            ([rng.choice("mmnnk1") for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 3]))], rng.choice("CCCFRG"))
            for _ in range(3)
        ]
        self.alias = rng.choice(self.aliases)
        first = {"m": rng.choice([2, 3, 4, 6]), "n": rng.choice([2, 4, 6, 19]), "k": rng.choice([2, 3]), "1": 1}
        if rng.random() < 0.15:  # enough for several tiles and threads
            first |= {"m": rng.choice([6, 37, 64]), "n": rng.choice([37, 70, 130])}
        self.sizes = [first, first, *({**first, rng.choice("mnk"): rng.choice([0, 1, 2, 4, 6, 10])} for _ in range(3))]
        self.sizes.append(first)
        self.lines, names, scope = [], _PARAMETERS[:3], self._scope(0)
        for line_seed in line_seeds:
            self._add_line(Random(f"{seed} {line_seed}"), names, scope)
        returned = [names[-1], *(name for name in names[:-1] if rng.random() < 0.2)]
        lines = [f"def step({', '.join(_PARAMETERS)}):", *self._body(rng, returned)]
        self.source = "\n    ".join(lines)
        scope = dict(_GLOBALS)
        exec(compile(self.source, "<random program>", "exec"), scope)
        self.function = scope["step"]

    def arguments(self, call):
        rng = np.random.default_rng([self.seed, call])
        arrays = []
        is_last = call == len(self.sizes) - 1  # it has the first call's sizes, laid out and shared in another way
        for position, (names, _) in enumerate(self.inputs):
            order = self.inputs[position - is_last][1]
            shape = [self.sizes[call][name] for name in names]
            array = np.array(self._values(rng, [n * (1 + (order == "G")) for n in shape]), self.dtype)
            steps = tuple(slice(None, None, {"R": -1, "G": 2}.get(order)) for _ in shape)
            arrays.append(np.array(array, order="F") if order == "F" else array[(*steps, ...)])
        if self.alias:
            arrays[2] = eval(self.alias, {"v0": arrays[0].copy("K") if is_last else arrays[0]})
        return [*arrays, rng.integers(-2, 2, 2), call // 2]

    def _body(self, rng, returned):
        return [*self.lines, f"return [{', '.join(returned)}]"]

    def _values(self, rng, shape):
        return rng.integers(-4, 5, shape)

    def _is_large(self, x):
        return np.abs(x, dtype=float).max(initial=0) > _LARGEST_VALUE

    def _scope(self, call):
        return dict(zip(_PARAMETERS, self.arguments(call), strict=True), **_GLOBALS)

    def _add_line(self, rng, names, scope):
        family = rng.choice(self.families)
        template, name = rng.choice(family.strip().splitlines()), f"v{len(names)}"
        for _ in range(_TRIES):
            a, b, c = (rng.choice(names[-3:] if rng.random() < 0.5 else names) for _ in range(3))
            x, text = scope[a], template.format_map(_Blanks(rng, a, b, c, scope[a]))
            if any(word in text for word in self.without):
                continue
            if x.size * scope[b].size > 10**7 or (family is self.writes and not x.flags.writeable):
                continue
            try:
                exec(text if family is self.writes else f"{name} = {text}", scope)
            except (*ERRORS, TypeError, AttributeError):
                continue
            if family is self.writes:
                self.lines.append(text)
                if self._is_large(x):
                    self.lines.append(f"np.clip({a}, -9, 9, out={a})")
                    exec(self.lines[-1], scope)
                return
            if scope[name].size <= 20000 and scope[name].ndim <= 5:
                self.lines.append(
                    f"{name} = np.clip({text}, -9, 9)" if self._is_large(scope[name]) else f"{name} = {text}"
                )
                exec(self.lines[-1], scope)
                names.append(name)
                return


class LoopingProgram(RandomProgram):
    """Its lines are the body of a loop that is long enough to roll. Each turn leaves the arguments small again."""

    families = tuple(family for family in _FAMILIES if family not in (_WITH_THE_HOST, _IMAGES))

    def _body(self, rng, returned):
        changes = ["v0 += turn % 3", "v1 -= 1", "index = (index + turn) % 3 - 1", "t = turn % 2", "v2[...] = -v2"]
        resets = [f"np.clip({name}, -4, 4, out={name})" for name in _PARAMETERS[:3]]
        turn = [*self.lines, f"total = total + ({returned[0]} % 3).sum()", *rng.sample(changes, 2), *resets]
        loop = [f"for turn in range({rng.choice(['30', '41', '30 + t'])}):", *(f"    {line}" for line in turn)]
        return ["total = np.float64(0)", *loop, f"return [total, {', '.join(returned)}]"]


class RoundedProgram(RandomProgram):
    """Only `+`, `-`, `*`, `/` and `sqrt`, on values with full fractions, so that any other rounding shows."""

    families, writes, dtypes = [*[_ROUNDED] * 6, _VIEWS, _COPIES, *[_ROUNDED_WRITES] * 2], _ROUNDED_WRITES, _FLOATS

    def __init__(self, seed, line_seeds):
        with np.errstate(all="ignore"):
            super().__init__(seed, line_seeds)

    def _values(self, rng, shape):
        tiny = np.finfo(self.dtype).smallest_normal / 8
        return rng.standard_normal(shape) * rng.choice([0, tiny, 1e3, 1], shape, p=[0.03, 0.03, 0.04, 0.9])

    def _is_large(self, x):
        return False

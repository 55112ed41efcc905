"""Random nests of loops and branches over elements, rows and slices. Every op in them has NumPy's bits."""

import random

import numpy as np

import opruntime as rt
from support.arrays import assert_same_bits, to_device, to_host
from support.rolled import Plain, Rolled, rolled

SHAPES = {"a": (6, 7), "b": (40,), "c": (9,), "d": (5, 3), "e": (3,), "m": (8,), "w": (6, 40)}
DTYPES = {"a": "float64", "b": "float32", "c": "int64", "d": "int32", "e": "float64", "m": "bool", "w": "float32"}
NUMBERS = ("float64", "float32", "int64", "int32")


class _Writer:
    def __init__(self, seed, may_fail):
        self.random, self.may_fail = random.Random(seed), may_fail
        self.lines, self.count = [], 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def index(self, names, size):
        pick = self.random.random()
        if pick < 0.15:
            return str(self.random.randrange(-size, size))
        if pick < 0.17 and self.may_fail:
            return self.number(names, "int64", 0)
        return f"{self.number(names, 'int64', pick < 0.4)} % {2 * size} - {size}"

    def element(self, names, array):
        return f"{array}[{self.random.choice([', ', '][']).join(self.index(names, size) for size in SHAPES[array])}]"

    def test(self, names, depth=1):
        pick, dtype = self.random.random(), self.random.choice(NUMBERS)
        if pick < 0.15:
            return self.element(names, "m")
        if pick < 0.3 and depth:
            return f"({self.test(names, 0)} {self.random.choice('&|^')} ~{self.test(names, 0)})"
        relation = self.random.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"({self.number(names, dtype, depth)} {relation} {self.number(names, dtype, 0)})"

    def number(self, names, dtype, depth=2):
        choose, pick = self.random.choice, self.random.random()
        known = [name for name, kind in names.items() if kind == dtype]
        if not depth:
            return choose(known[-3:] if pick < 0.5 else known)
        x, y = (self.number(names, dtype, self.random.randrange(depth)) for _ in range(2))
        if pick < 0.25:
            return self.element(names, choose([array for array in DTYPES if DTYPES[array] == dtype]))
        if pick < 0.35:
            source = choose(NUMBERS if "float" in dtype else NUMBERS[2:])
            return f"{self.number(names, source, depth - 1)}.astype(np.{dtype})"
        if pick < 0.45:
            return f"np.where({self.test(names, depth - 1)}, {x}, {y})[()]"
        forms = ["({x} + {y})", "({x} - {y})", "({x} * {y})", "(-{x})", "abs({x})", "({x} + 3)", "(2 - {x})"]
        if "float" in dtype:
            forms += ["({x} / {y})", "np.sqrt(abs({x}))", "np.floor({x})", "({x} * 0.3)", "np.fmod({x}, {y})"]
        else:
            forms += ["({x} // {y})", "({x} % {y})", "({x} >> 2)", "({x} ^ {y})", "np.maximum({x}, {y})", "({x} // 4)"]
        return choose(forms).format(x=x, y=y)

    def block(self, names, indent, depth):
        for _ in range(self.random.randint(1, 5)):
            kinds = [self.assignment] * 2 + [self.store, self.store, self.row, self.window]
            self.random.choice(kinds + [self.loop, self.branch] * (depth < 3))(names, indent, depth)

    def assignment(self, names, indent, depth):
        for _ in range(self.random.choice([1, 1, 8])):  # more than there are registers
            name, dtype = self.name(), self.random.choice(NUMBERS)
            self.lines.append(f"{indent}{name} = {self.number(names, dtype)}")
            names[name] = dtype

    def store(self, names, indent, depth):
        array = self.random.choice(list(SHAPES))
        value = self.test(names) if array == "m" else self.number(names, DTYPES[array])
        self.lines.append(f"{indent}{self.element(names, array)} {self.random.choice(['=', '+='])} {value}")

    def row(self, names, indent, depth):
        i, j, k, x = self.index(names, 5), self.index(names, 5), self.index(names, 3), self.number(names, "float64", 0)
        forms = [
            f"a[{i}] = a[{j}] * {x}",
            f"a[:, {i}] -= a[::-1, {j}]",
            f"d[{i}], d[{j}] = d[{j}].copy(), d[{i}].copy()",
            f"e[...] = e[::-1] + a[{i}, 1:4]",
            f"e[1] = e[2] - {x}",
            f"a[{i}][::-1][{k}:][:1] += a.T[{j}][{k}]",
            f"a[{i}][d[{j}] % 7] = {x}",
            f"c[:3] += d[{i}] + d.sum(0)",
            f"c[{i}] = (d[:, {k}] * d[{j}].max()).sum()",
            f"np.add.at(c, d[{i}] % 9, 1)",
            f"b[...] = b * b[{i}] + 1",
            f"w[{i}] = w[{j}] * b + w[{i} + 1][::-1]",
            f"w.reshape(40, 6)[2:, {i}] -= w.reshape(40, 6)[:-2, {j}]",
            f"w[{i}], w[{j}] = w[{j}].copy(), w[{i}].copy()",
            f"old = w[{i}].copy(); w[{j}] -= old * 2; b[...] = w[{i}] - old",
        ]
        self.lines.append(indent + self.random.choice(forms))

    def window(self, names, indent, depth):
        start, stop = self.name(), self.name()
        self.lines.append(f"{indent}{start}, {stop} = {self.index(names, 11)}, {self.index(names, 11)}")
        forms = [
            f"c[0] = c[{start}:{stop}].sum()",
            f"b[{start}:{stop}] *= {self.number(names, 'float32', 0)}",
            f"a[{self.index(names, 6)}, :{stop}] += a[1, :{stop}]",
            f"d[{start}:] = {self.number(names, 'int32', 0)}",
        ]
        self.lines.append(indent + self.random.choice(forms))

    def function(self, names, parameters, dtypes, indent, depth):
        name, inner = self.name(), names | parameters
        self.lines.append(f"{indent}def {name}({', '.join(parameters)}):")
        self.block(inner, indent + "    ", depth + 1)
        results = "".join(f"{self.number(inner, dtype, self.random.randrange(2))}, " for dtype in dtypes)
        self.lines.append(f"{indent}    return ({results})")
        return name

    def results(self, names, dtypes, indent, call):
        found = {self.name(): dtype for dtype in dtypes}
        self.lines.append(f"{indent}({''.join(f'{name}, ' for name in found)}) = {call}")
        names.update(found)

    def loop(self, names, indent, depth):
        dtypes = self.random.choices(NUMBERS, k=self.random.randrange(4))
        body = self.function(names, {self.name(): dtype for dtype in ["int64", *dtypes]}, dtypes, indent, depth)
        firsts = "".join(f", {self.number(names, dtype, 0)}" for dtype in dtypes)
        bounds = self.random.choice(["count(1, 5", f"repeat(-1, {self.number(names, 'int64', 0)} % 5 - 1"])
        self.results(names, dtypes, indent, f"run.{bounds}, {body}{firsts})")

    def branch(self, names, indent, depth):
        dtypes = self.random.choices(NUMBERS, k=self.random.randrange(3))
        yes, no = (self.function(names, {}, dtypes, indent, depth) for _ in range(2))
        self.results(names, dtypes, indent, f"run.branch({self.test(names)}, {yes}, {no})")

    def program(self):
        names = dict(zip(("x", "y", "i", "j"), NUMBERS, strict=True))
        self.lines += ["def program(run, a, b, c, d, e, m, w):", "    x, y, i, j = a[0, 0], b[1], c[2], d[0, 1]"]
        self.loop(names, "    ", 0)
        self.lines.append(f"    return {', '.join(names)}")
        return "\n".join(self.lines)


class _SmoothWriter(_Writer):
    """Only `a`, `e` and a copy of `a` hold numbers, and all that is done to them has a derivative."""

    def test(self, names, depth=1):
        return self.element(names, "m")

    def number(self, names, dtype, depth=2):
        if not depth or dtype != "float64":
            return super().number(names, dtype, 0)
        x, y, i, j = self.number(names, dtype, depth - 1), self.number(names, dtype, 0), *self.indices(names)
        forms = [f"a[{i}, {j}]", f"given[{i}][{j}]", f"e[{i} % 3]", f"a[{i}, :{j}] @ given[0, :{j}]", "a[2, 3]"]
        return f"np.sin({self.random.choice(forms)} * {x} + {y})"

    def indices(self, names):
        return f"({self.index(names, 6)})", f"({self.index(names, 6)})"

    def store(self, names, indent, depth):
        target = self.element(names, self.random.choice("ae"))
        self.lines.append(f"{indent}{target} {self.random.choice(['=', '+='])} {self.number(names, 'float64')}")

    def row(self, names, indent, depth):
        (i, j), x = self.indices(names), self.number(names, "float64", 1)
        forms = [
            f"a[{i}] = np.sin(a[{j}] * {x})",
            f"a[1:, {i}] -= np.sin(given[:0:-1, {j}])",
            f"a[{i}, 2:5] = np.sin(e * a[1, 1:4])",
            f"e[...] = np.sin(e[::-1] * a.T[{i}][:3])",
            f"a[d[{i} % 5] % 6, {j}] = e",
            f"a[{i}:] += np.sin(given[{i}:] * {x})",
        ]
        self.lines.append(indent + self.random.choice(forms))

    window = row

    def program(self):
        names = dict(zip(("x", "y", "i", "j"), NUMBERS, strict=True))
        self.lines += ["def program(run, given, first, b, c, d, m):", "    a, e = given * 1, first * 1"]
        self.lines.append("    x, y, i, j = a[0, 0], b[1], c[2], d[0, 1]")
        self.loop(names, "    ", 0)
        totals = [name for name, dtype in names.items() if dtype == "float64"]
        self.lines.append(f"    return np.sin(a * given).sum() + (e * e).sum() + {' + '.join(totals)}")
        return "\n".join(self.lines)


def _arguments(rng):
    arrays = [(rng.normal(size=shape) * 4).astype(DTYPES[name]) for name, shape in SHAPES.items()]
    return [rng.random(array.shape) < 0.5 if array.dtype == bool else array for array in arrays]


def _outcome(function, arrays):
    try:
        return [*to_host(function(*arrays)), *to_host(arrays)]
    except IndexError:
        return to_host(arrays)


def check(seed, device="cpu"):
    """On a GPU an index error comes too late for the state to be plain Python's, so there are none.

    It gets NumPy's arrays too, since CuPy's elements are views.
    """
    source, scope = _Writer(seed, may_fail=device == "cpu").program(), {"np": np}
    exec(compile(source, "<loops>", "exec"), scope)
    step, lenient = rolled(scope["program"], device), rolled(scope["program"], device, strict=False)
    for call in range(3):
        arrays = _arguments(np.random.default_rng([seed, call]))
        with np.errstate(all="ignore"):
            want = _outcome(lambda *given: scope["program"](Plain, *given), to_device(arrays, "cpu"))
            try:
                got = _outcome(step if len(want) > len(arrays) else lenient, arrays)
            except rt.TraceError as error:  # a body that never runs is traced too, and may have a bad constant index
                assert "out of bounds" in str(error)
                got = _outcome(lenient, arrays)
        assert len(got) == len(want), f"seed {seed}\n{source}"
        for ours, theirs in zip(got, want, strict=True):
            assert_same_bits(ours, theirs, f"seed {seed}\n{source}")


def check_gradient(seed, device="cpu"):
    """Against the plain loops, whose every op is on the tape."""
    source, scope = _SmoothWriter(seed, may_fail=False).program(), {"np": np}
    exec(compile(source, "<loops>", "exec"), scope)
    a, b, c, d, e, m, _ = _arguments(np.random.default_rng(seed))
    program, arrays = scope["program"], (a / 8, e / 8, b, c, d, m)
    plain = rt.grad(lambda *given: program(Plain, *given), (0, 1))
    want = plain(*arrays)
    got = rt.jit(rt.grad(lambda *given: program(Rolled, *given), (0, 1)), strict=True, device=device)(*arrays)
    for index, (ours, theirs) in enumerate(zip(to_host(got), want, strict=True)):
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-7, atol=1e-9):
            # Nested sines can be chaotic. Then the plain gradient itself moves with the last bit of its arguments.
            nudged = plain(np.nextafter(arrays[0], 9), np.nextafter(arrays[1], 9), *arrays[2:])[index]
            spread = 1e-9 + 100 * np.abs(nudged - theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=spread, err_msg=f"seed {seed}\n{source}")

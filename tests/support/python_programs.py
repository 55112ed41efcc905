"""Random steps in ordinary Python, on the objects of `python_world.py`.

A program is grown from the templates below, in which `$kind` stands for an expression or a place of that kind.
Arrays are tiny and hold small whole numbers, so that sums are exact in any order and both runs take the same branches.
"""

import random
import re
import symtable
import textwrap
from itertools import takewhile
from operator import methodcaller

from support.twin_runs import Endless

CALLS = 8
_DEEPEST_EXPRESSION, _DEEPEST_STATEMENT = 2, 2


def choices(text):
    """Templates are separated by ` | ` or by a line's end."""
    return [part.strip() for line in text.strip().splitlines() for part in line.split(" | ")]


# By kind: the forms that end the recursion, and then the others.
_EXPRESSIONS = {
    "int": (
        """0 | 1 | 2 | 3 | -1 | n | n | i | i | ticks | model.count | node.count | node.level | Base.made | node.rate
        config["a"] | table["a"] | numbers[0] | xs[-1] | space.k | slotted.k | lazy.size | settings.depth | peek()
        len(m) | m.shape[0] | m.size | len(history) | recent[-1] | mode.value | len(seen)
        numbers[-1] | numbers[n % 3] | len(xs) | len(numbers) | len(config) | xs[0]""",
        """($int + $int) | ($int - $int) | ($int * $int % 11) | ($int // 2) | ($int % 3) | (6 // $int) | abs($int)
        min($int, $int) | max($int, $int) | ($int if $bool else $int) | ($int or $int) | ($int and $int) | ($int & 3)
        int($float) | int($scalar) | round($float) | math.floor($float) | int($vector.argmax()) | int($bool)
        ids[$index].item() | len($list) | len($dict) | len($text) | len($node) | sum($list) | sum($iterable)
        max($iterable, default=0) | min($list, key=lambda k: -k, default=1) | $list[$index] | $list[$int]
        $list.count($int) | $list.index($int) | $list.pop() | $dict[$key] | $dict.get($key, $int)
        $dict.setdefault($key, $int) | $dict.pop($key, 0) | $node.count | $node.bump($int) | $node.bump(by=$int)
        $node[0] | $node.tally() | getattr($node, "extra", $int) | vars($node)["count"] | tick() | advance($int)
        remember($int) | checked($int) | hook($int) | next(stream) % 5 | next(countdown, 7) | next(iter($iterable), 0)
        next(it, 5) | int(rng.integers(4)) | dice.randrange(4) | dice.choice($list) | int(legacy.randint(3))
        (lambda k, j=$int: k - j)($int) | functools.partial(operator.sub, $int)($int) | scaled(hook)($int)
        functools.reduce(operator.add, $iterable, 0) | Pair($int, $int).second | Point($int, y=$int).y
        divmod($int, 3)[1] | Counter($list)[1] | len(groups[$key]) | make_counter($int)[0]($int) | call($int)
        len({$int, $int}) | len(set($list) - seen) | len($matrix) | len($vector[$vector > 0]) | Slotted($int).k
        moments.get($hashable, $int) | moments[$hashable] | moments.setdefault($hashable, $int) | len(moments)
        moments.pop($hashable, 0) | len({$hashable, $hashable}) | {$hashable: 1}.get($hashable, 0) | depth_of($node)
        len({id(x), id(y), id(weights)}) | len({id(part) for part in ($node, $node)}) | watcher().count | (i := $int)
        int(counts[$index]) | ($int ** 2 % 7) | ($int << 1) | (~$int) | (-$int // 2) | ($bool + $bool) | $list[-2]
        $matrix.shape[0] | len(range($int, $int)) | range(1, 9)[$int] | $list[len($list) - 1] | recent.popleft()
        math.prod($list[:2]) % 5 | $dict.popitem()[1] | (lambda *a, **k: len(a) + len(k))(*$list, **$dict)
        int(np.count_nonzero($vector)) | $int.bit_length() | next(guarded($iterable, history), 0)""",
    ),
    "hashable": ("model | other | node | o | mode | n | label", "$node | $int | $key | ($int, $key) | $array.argmax()"),
    "index": ("0 | 1 | 2 | -1 | n % 3 | i % 2 | ticks % 3", "$int % 3 | $int % 2 | $vector.argmin() | ids[$index]"),
    "float": (
        "0.5 | 2.0 | -1.0 | t | t | f | f | factor",
        """($float + $float) | ($float - $int) | ($float * $float % 5) | ($float / 2) | ($float // $float) | -$float
        float($scalar) | float($scalar) | $scalar.item() | float($int) | float($wrapper) | abs($float)
        min($float, $float) | max($float, 0.0) | math.sqrt($float) // 1 | math.copysign(1.0, $float)
        $vector.tolist()[1] | sum(float(e) for e in $vector) | sum(2 // float(e) for e in $vector)
        ($float if $bool else $float) | dice.random() // 0.25 | round($float, 0) | ($int / 4) | ($float ** 2 % 3)
        (1 / (2 if $float else 0)) | ($float % $int) | math.fsum($vector) | float(halves[0]) | float(cell)""",
    ),
    "scalar": (
        "x[0] | x.sum() | v[1] | s | weights[2] | m.max() | total | counts[0] | halves[1] | cell[()]",
        """$vector.sum() | $vector.max() | $vector[$index] | $vector[$int] | ($vector % 5 @ bias) | $matrix.sum()
        ($scalar + $float) | ($scalar * $int) | np.float64($int) | max($scalar, $scalar) | abs($scalar)
        max(e for e in $vector) | sum($vector) | np.sum($list, dtype=float) | grid[$int, $index]
        (cell + $int) | ($scalar // 2) | np.float32($scalar) | np.int64($int) | ($int - $scalar) | round($scalar, 1)
        np.maximum($int, $float) | (counts * $int).sum() | (halves * $float)[0] | np.dot($vector % 3, $vector % 3)""",
    ),
    "bool": (
        "flag | n > 1 | i == 1 | t < 1 | x[0] > 0 | mode is Mode.TRAIN | x is y | node is model | label == 'a'",
        """($int < $int) | ($int == $int) | ($float >= $float) | ($scalar > $int) | ($scalar != $scalar)
        (0 <= $int < 3) | (not $bool) | ($bool and $bool) | ($bool or $bool) | ($vector > 0).all() | np.any($vector)
        ($int in $list) | ($int not in seen) | ($key in $dict) | ($list == $list) | ($dict == $dict) | bool($list)
        ($list is $list) | ($dict is $dict) | ($node is $node) | ($node == $node) | ($vector is $vector)
        ($node in [model, other]) | ($node in {model: 1}) | ($text < $text) | hasattr($node, "extra")
        any(k > 1 for k in $iterable) | all(e > 0 for e in $vector) | isinstance($any, (int, np.ndarray))
        (type($any) is float) | ($any is None) | bool($wrapper) | ($wrapper < $wrapper) | ($wrapper != $wrapper)
        ($wrapper == $int) | (Point($int) == Point($int)) | (($int, $int) < ($int, 1)) | math.isfinite($float)
        np.array_equal($vector, $vector) | np.shares_memory($vector, $vector) | $text.startswith("a")
        ($hashable in moments) | ($node in marks) | ($float in $vector) | ($int in range($int)) | bool($dict)
        ($int in $dict.values()) | (watcher() is $node) | np.allclose($vector, $vector) | np.isscalar($any)
        ($vector.shape == $matrix.shape[1:]) | ($vector.dtype == np.float64) | $matrix.flags.c_contiguous""",
    ),
    "key": ("'a' | 'a' | 'b' | 'c' | label", "'abc'[$index] | f'k{$index}' | ('a' if $bool else 'b')"),
    "text": (
        "'a' | label | mode.name",
        """f'{$float:.2f}' | f'{$scalar}' | f'{$int:3d}{label!r}' | str($any) | repr($list) | ('%.1f' % $scalar)
        '{} {}'.format($int, $vector) | ($text + $key) | $text.upper() | '-'.join(map(str, $iterable))
        type($any).__name__ | ('%s %d' % ($text, $int))""",
    ),
    "array": (  # a vector that outlives its expression
        """x | x | y | v | v | weights | bias | row | model.w | node.w | params["w"] | params["u"] | layers[0]
        space.v | m[0] | grid[1] | grid[:3, 0] | x[::-1]""",
        "$node.w | grid[$index] | layers[$int % 2] | $matrix[-1] | $array[::-1] | ($array if $bool else $array)",
    ),
    "vector": (
        "$array",
        """$array | ($vector + $vector) | ($vector - $float) | ($vector * $vector % 7) | ($int * $vector) | (-$vector)
        ($vector + $scalar) | np.maximum($vector, $int) | np.where($vector > 0, $vector, $float) | $vector.copy()
        $vector[ids] | $vector[[0, $int, 1]] | $vector.reshape(3, 1).ravel() | np.asarray($vector) | np.sort($vector)
        $vector.astype(float, copy=False) | $matrix.sum(0) | np.zeros(3) | np.full(3, $float) | np.cumsum($vector)
        np.array([$int, $float, $scalar]) | np.array(($list + [0, 1, 2])[:3], float) | np.add($vector, 1, out=$array)
        $node($vector) | $node($vector, gain=$int) | $node.forward($vector) | $wrapper.data | next(batches)
        rng.integers(0, 4, 3).astype(float) | rng.permutation($vector) | (legacy.rand(3) // 0.25)
        sum(layer for layer in layers) | sum(params.values()) | copy.copy($vector) | np.roll($vector, $int)
        Pair($vector, $vector)[$int % 2] | dice.choice([$vector, $vector]) | dice.sample([$vector, $vector], 1)[0]
        (counts * $int) | (halves + $float) | ($vector * cell) | np.clip($vector, -1, $int) | $matrix[$int]
        $matrix[:, ::-1][0] | np.fromiter(($float for _ in "abc"), float) | $matrix[[$int, 0]].max(axis=0)
        np.flip($vector) | np.concatenate([$vector[$int:], $vector])[:3] | $matrix.ravel()[:3] | $matrix.T[:, 0]
        np.array(list($vector)) | copy.deepcopy(params)["w"] | np.array($vector, copy=None) | np.arange(3) * $float""",
    ),
    "matrix": (
        "m | m | grid",
        """($matrix + $vector) | $matrix[::-1] | $matrix[:$int % 2 + 1] | $matrix.T.copy().T
        np.stack([$vector, $vector]) | np.concatenate([$matrix, $matrix])
        $matrix.reshape(-1).reshape(-1, 3) | np.ones(($int % 3 + 1, 3))""",
    ),
    "list": (
        "xs | xs | ys | ys | numbers | node.items | model.items",
        """[$int, $int] | [$int] | list($iterable) | sorted($iterable) | [k + $int for k in $iterable] | $list[1:]
        [k for k in $iterable if $bool] | ($list + $list)[:5] | $list[::-1] | $list[:$int] | $list.copy() | $node.items
        [*$iterable, $int] | [$int] * 2 | groups[$key] | max($list, $list) | ($list or $list) | ids.tolist()
        sorted($list, key=lambda k: k % 3, reverse=True) | copy.deepcopy([$list, $list])[1]
        dice.sample([$list, $list], 1)[0] | nested["a"][$int % 2] | nested[$key][-1] | $list[-2:] | $list[$int:]
        [function() for function in [lambda: k for k in $iterable]] | [j for k in $iterable for j in (k, $int)]""",
    ),
    "iterable": (
        "range(2) | range(n) | tuple(xs) | ys[:3] | tuple(recent) | config.values()",
        """$list[:4] | range($int % 4) | range($int % 3, 3) | reversed($list[:4]) | $dict.values() | sorted(seen)[:3]
        (k * 2 for k in $iterable) | (k + $int for k in $iterable) | map(hook, $iterable) | map(advance, $iterable)
        filter(None, $iterable) | walk($iterable, history) | Countdown($int % 3) | itertools.chain($iterable, [1])
        itertools.islice(stream, 2) | (j * k for j, k in zip($iterable, $iterable)) | (int(e) for e in $vector)
        (j + k for j, k in enumerate($iterable)) | (k for _, k in $dict.items()) | it
        guarded($iterable, history) | itertools.islice($node, 3) | moments.values() | reversed(range($int % 3))
        itertools.accumulate($iterable) | filter(lambda k: $bool, $iterable) | itertools.islice(recent, 3)""",
    ),
    "dict": (
        "config | table | table | d | d | ordered",
        """{'a': $int, $key: $int} | dict($dict) | dict(a=$int, b=$int) | {**$dict, $key: $int} | $dict.copy()
        {k: e + 1 for k, e in $dict.items()} | dict(zip('ab', $iterable)) | defaultdict(int, $dict)""",
    ),
    "node": ("node | node | model | other | o | o", "Node($int) | Node($int, $list) | $node.child | copy.copy($node)"),
    "wrapper": (
        "Vec(x) | Vec(weights)",
        "Vec($vector) | ($wrapper + $wrapper) | ($wrapper + $float) | ($vector - $wrapper) | (-$wrapper)",
    ),
    "any": (
        "$int | $float | $vector | $scalar | $list | None",
        """$int | $float | $vector | $vector | $matrix | $scalar | $list | $dict | $node | $bool | $text | ($any, $any)
        [$any, $any] | {'k': $any} | Pair($any, $any) | Point($int) | SimpleNamespace(k=$any)""",
    ),
    "result": (
        "$any",
        """$any | $any | ($any, $any, $any) | (i, f, v, ys, d, o) | $wrapper | (lambda: (i, v)) | $node.bump | call
        iter($list) | functools.partial(hook, $any) | zip($list, $vector) | (k for k in $list)""",
    ),
    "int_place": (
        """i | i | ticks | model.count | node.count | node.level | Base.rate | Node.rate | node.rate | config["a"]
        table["a"] | numbers[0] | xs[-1] | ys[0] | space.k | slotted.k | lazy.size | settings.depth | recent[0]""",
        "$node.count | $node.extra | $dict[$key] | $list[$index] | $list[$int] | vars($node)['count']"
        " | moments[$hashable] | $list[-1] | $list[n % 2] | $dict[label] | globals()['ticks']",
    ),
    "array_place": (
        """v | v | weights | model.w | node.w | params["w"] | params["u"] | layers[0] | space.v""",
        "$node.w | layers[$int % 2] | params[$key]",
    ),
    "error": ("ValueError | LookupError | ArithmeticError | Exception | Exception | (IndexError, KeyError)",) * 2,
}
_EXPRESSIONS = {kind: tuple(map(choices, forms)) for kind, forms in _EXPRESSIONS.items()}

_SIMPLE_STATEMENTS = choices(
    """$int_place = $int | $int_place = $int | $int_place += $int | $int_place += 1 | i = $int | f = $float
    $int_place, $int_place = $int, $int | $int_place = $int_place = $int | i, *ys = $int, *$iterable | i, n = $list
    factor = $float | s = $scalar | s += $float | flag = bool($bool) | label = $key | ys = $list | d = $dict | o = $node
    $array_place = $vector | $array_place = $vector | v = $vector | $array_place += $vector | $array_place -= $float
    $array_place %= 5 | $array[$index] = $float | $array[$int] += 1 | $array[:] = $vector | $array[1:] = $vector[:2]
    $array[$vector > 1] = $int | $array[ids] += $vector | np.add.at($array, [0, 0, $int], 1) | $array.fill($int)
    np.copyto($array, $vector) | $array.sort() | m += $vector | m[$index] = $vector | m = $matrix | x, y = y, x
    rng.shuffle($array) | dice.shuffle($list) | history.append($any) | history.append($any) | $list.append($int)
    $list.extend($list[:2]) | ys += $iterable | ys.extend(k for k in $iterable if k not in ys) | $list.reverse()
    $list.sort() | $list.insert($int, $int) | $list.remove($int) | del $list[3:] | $list[1:2] = [$int, $int]
    $dict.update($dict) | $dict.update(b=$int) | del $dict[$key] | d |= $dict | ordered.move_to_end($key)
    recent.append($int) | recent.rotate($int) | seen.add($int) | seen.discard($int) | groups[$key].append($int)
    $node.child = $node | $node.items = $list | model = $node | del $node.extra | setattr($node, $key, $any)
    space.kept = $result | slotted.spare = $any | hook = lambda k, j=$int: k + j | call = lambda k: k + i
    call = $node.bump | it = iter($iterable) | mode = Mode.TEST if $bool else Mode.TRAIN | $any | $int
    print($any) | print($text, $any, sep='/') | report.warning('%s', $any) | sys.stdout.write($text)
    total = $scalar | total += $float | cell[()] = $float | cell[...] += 1 | counts[$index] = $int | halves[:] *= 2
    counts[:] += $int | marks.add($node) | marks.discard($node) | nested[$key] = [$list] | nested["a"].append($list)
    del moments[$hashable] | $dict.clear() | $list.clear() | $dict.pop($key, None) | $list.append($list[-1]) | n += 1
    layers.append($vector); del layers[0] | layers[:] = [layer + 1 for layer in layers] | numbers = $list | t = $float
    config = $dict | xs = $list | table = $dict | node = $node | $matrix[:, $index] = $scalar | $matrix[...] *= -1
    $matrix.reshape(-1)[0] = $float | $matrix.T.ravel()[1] += 1 | v = v + 1 | x = $array
    vars($node).update(count=$int)
    assert $bool, $text | w = Vec($array); w += $vector; space.kept = w"""
)
# A store through one name and a read through another, which are for one object on the later calls.
_ALIASED_STATEMENTS = choices(
    """table["a"] = $int; history.append(config["a"]) | table[$key] = 1; history.append(len(config))
    config.pop("b", 0); history.append("b" in table) | xs[0] += 1; history.append(numbers[0])
    numbers.append($int); history.append(xs[-1]) | xs[-1] = $int; history.append(sum(numbers))
    node.count += 1; history.append(model.count) | model.bump(); node.bump() | moments[node] = 1; moments[model] = 2
    x += 1; history.append(y + 0) | y[$index] = $float; history.append(x.sum()) | x -= y; y *= 2"""
)
_LATE_ALIASES = "if call > 3: xs, table, node, y = numbers, config, model, (x, x[::-1])[call % 2]"
_COMPOUND_STATEMENTS = [
    *["if $bool:\n$body", "if $bool:\n$body\nelse:\n$body"] * 2,
    "if $bool:\n    return $result",
    "if $bool:\n    raise ValueError($any)",
    "for i in $iterable:\n$body",
    "for i in $iterable:\n    if $bool:\n        continue\n$body",
    "for i in $iterable:\n$body\n    if $bool:\n        break\nelse:\n$body",
    "for i, v in enumerate($matrix[:2]):\n$body",
    "for label, i in $dict.items():\n$body",
    "for v in layers:\n$body",
    "for v in params.values():\n$body",
    "for i in it:\n$body",
    "for s in $vector:\n$body",
    "for o in (model, node):\n$body",
    "for i, (v, s) in enumerate(zip(layers, $vector)):\n$body",
    "for i in reversed($list[:3]):\n$body",
    "def inner(n, x):\n    $globals\n    nonlocal $locals\n$body\ninner($int, $array)",
    "for i in itertools.islice($list, 4):\n$body",
    "fuel = iter(range(3))\nwhile $bool and next(fuel, None) is not None:\n$body",
    "try:\n$body\nexcept $error:\n$body",
    "try:\n$body\nexcept $error as error:\n    history.append(error.args)\nelse:\n$body",
    "try:\n$body\nexcept $error as error:\n$body\n    raise KeyError($int) from error",
    "try:\n$body\nexcept $error:\n$body\n    raise",
    "try:\n$body\nfinally:\n$body",
    "try:\n    checked($int)\n$body\nexcept ValueError as error:\n    print(error)",
    "with Scope(history, $bool) as i:\n$body",
    "with silenced(history):\n$body",
    "with contextlib.suppress($error):\n$body",
    "with np.errstate(all='ignore'):\n$body",
    "with np.errstate(divide='raise'):\n    1 / ($vector + 0.5 * $int)\n$body",
    "def call(k, *rest, by=$int):\n    nonlocal i\n    i = k + by\n    $plain\n    return $int",
]
_PLAIN_STATEMENTS = choices("history.append(k) | print(k) | $array[0] = k | model.count = $int | pass")

_OUTSIDE_CHANGES = choices(
    """ticks = call | factor = call / 2 | flag = not flag | label = 'abc'[call % 3] | mode = Mode(call % 2 + 1)
    weights += 1 | weights = weights + 1 | weights = bias | model.w = weights | node.w = row | space.v = grid[call % 2]
    params["u"] = params["w"] | params["c"] = bias | layers.reverse() | layers[0] = bias[::-1] | ids[0] = call % 4
    model = Node(call) | model, other = other, model | model.count = call | model.extra = call | model.child = other
    vars(model).pop("extra", 0) | model.rate = 3 | Base.rate = call | Node.rate = 1 | model.items = numbers
    Node.bump = lambda self, by=1: by | model.forward = abs | Base.bump.__defaults__ = (call,) | hook = operator.neg
    hook = lambda k: k + call | config["a"] = call | config["c"] = call | config.pop("b", 0) | config = dict(b=1, a=2)
    numbers.append(call) | numbers[:1] = [call] | numbers = [call, 1, 1] | history.clear() | recent.append(call)
    seen.add(call) | ordered["b"] = call | groups.clear() | settings.depth = call | slotted.k = call | space.k = True
    lazy.size = call | advance() | advance, peek = make_counter(call) | rng = np.random.default_rng(1) | rng.random()
    dice.seed(3)
    moments[other] = call | moments.clear() | marks.add(other) | nested["a"][0] = numbers
    total = np.float32(call) | counts[0] = call | countdown.left = 2
    bias = bias.astype(np.float32) | space.v = np.broadcast_to(1.0, 3)"""
)
_ARGUMENTS = {
    "x": "np.array([1.0, 2, -1]) | np.array([1.0, -2, 3]) * (call % 3 - 1) | np.arange(3.0) + call | weights | row",
    "y": "np.ones(3) | np.arange(6.0)[::2] - call | bias | (x if call % 3 == 2 else np.ones(3)) | x[::-1]",
    "m": "np.ones((2, 3)) * call | np.arange(3.0 * (call % 3 + 2)).reshape(-1, 3) | grid[call % 2 :] | np.eye(3).T",
    "n": "2 | 1 | call % 2 | call % 4 | call",
    "t": "0.5 | 2.0 | call / 2 | call % 2 - 1.0",
    "xs": "[1, 2, 0] | [call, 1, 2] | list(range(call % 3 + 2)) | numbers | (numbers if call > 3 else [3, 1, 2])",
    "table": "{'a': 1, 'b': 2} | {'a': call} | config | (config if call > 3 else {'a': 1, 'b': 2})",
    "node": "Node(1) | Node(call) | model | other | (Node(1), model)[call > 3] | (model, Node(1))[call > 3]",
}
_GLOBALS = "global ticks, factor, flag, label, mode, weights, bias, model, other, hook, config, numbers, rng"
_GLOBALS += ", advance, peek, total"
_LOCALS = {"i": "1", "f": "0.5", "s": "x[1]", "v": "y", "ys": "[2, 0, 1]", "d": "{'a': 0}", "o": "other"}
_LOCALS |= {"it": "iter((1, 2, 3))", "call": "abs"}


def _compiles(source):
    try:
        symtable.symtable(source, "<program>", "exec")
    except SyntaxError:
        return False
    return True


class Writer:
    expressions = _EXPRESSIONS

    def __init__(self, seed):
        self._rng, self._used = random.Random(seed), []

    def program(self):
        """The source of `step` and of `arguments`, as `twin_runs.compare` takes it."""
        while not _compiles(source := self._draft()):  # `:=` may not stand everywhere
            pass
        return source

    def _chosen(self, templates):
        """Often one that has a name in common with the program so far, so that reads and stores meet."""
        template = self._rng.choice(templates)
        if self._used and self._rng.random() < 0.5:
            name = self._rng.choice(self._used)
            template = self._rng.choice([other for other in templates if name in other] or [template])
        self._used += re.findall(r"(?<![\w.$])[a-z]{2,}(?=[.\[]|$)", template)
        return template

    def _draft(self):
        rng = self._rng
        statements, has_aliases = [self._statement(0) for _ in range(rng.randint(1, 4))], rng.random() < 0.25
        if has_aliases:
            statements[rng.randrange(len(statements))] = self._filled(rng.choice(_ALIASED_STATEMENTS))
        return self._functions("\n".join([*statements, self._filled("return $result")]), has_aliases)

    def _functions(self, body, has_aliases, more_changes=()):
        rng = self._rng
        used = set(re.findall(r"\w+", body))
        step = [_GLOBALS, *(f"{name} = {value}" for name, value in _LOCALS.items() if name in used), body]
        # A change matters only to a step that reads what it changes.
        changes = [*_OUTSIDE_CHANGES, *more_changes]
        changes = [change for change in changes if re.match(r"(vars\()?(\w+)", change)[2] in used]
        changes = rng.sample(changes, min(len(changes), 2)) + rng.sample(_OUTSIDE_CHANGES, 1)
        between = [f"if call {rng.choice(['== 3', '== 5', '> 3', '% 2'])}: {change}" for change in changes]
        between = [line.replace("node.", "other.") for line in between]
        given = [f"{name} = {rng.choice(choices(forms))}" for name, forms in _ARGUMENTS.items()]
        given += [_LATE_ALIASES] * has_aliases
        names = ", ".join(_ARGUMENTS)
        return _function(f"step({names})", step) + _function(
            "arguments(call)", [_GLOBALS, *between, *given, f"return {names}"]
        )

    def _statement(self, depth):
        is_compound = depth < _DEEPEST_STATEMENT and self._rng.random() < 0.35 / (depth + 1)
        template = self._filled(self._chosen(_COMPOUND_STATEMENTS if is_compound else _SIMPLE_STATEMENTS))
        return re.sub(r"\$body", lambda _: self._body(depth + 1), template)

    def _body(self, depth):
        return textwrap.indent("\n".join(self._statement(depth) for _ in range(self._rng.randint(1, 2))), "    ")

    def _filled(self, template, depth=0):
        template = template.replace("$plain", self._rng.choice(_PLAIN_STATEMENTS)).replace("$globals", _GLOBALS)
        template = template.replace("$locals", ", ".join([*_LOCALS, "y", "m", "t", "xs", "table", "node"]))
        return re.sub(r"\$(?!body)(\w+)", lambda found: self._expression(found[1], depth, template), template)

    def _expression(self, kind, depth, within):
        leaves, others = self.expressions[kind]
        is_leaf = depth >= _DEEPEST_EXPRESSION or self._rng.random() < 0.3 + 0.3 * depth
        if re.search(r"f'.*\{\$", within):  # before Python 3.12, these cannot hold quotes of their own kind
            is_leaf, leaves = True, [leaf for leaf in leaves if "'" not in leaf]
        text = self._filled(self._chosen(leaves if is_leaf else others), depth + (kind not in ("any", "result")))
        return f"({text})" if kind in ("int", "float", "bool", "list") and not re.fullmatch(r"[\w.]+", text) else text


def _function(heading, lines):
    return f"def {heading}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def shortened(source, still_fails):
    """Without each statement, or just its heading, that the failure does not need."""
    lines, index = source.splitlines(), 0
    while index < len(lines):
        indent = len(lines[index]) - len(lines[index].lstrip())
        inner = list(takewhile(methodcaller("startswith", " " * (indent + 1)), lines[index + 1 :]))
        before, after = lines[:index], lines[index + 1 + len(inner) :]
        for candidate in (before + after, before + [line[4:] for line in inner] + after):
            try:
                if still_fails("\n".join(candidate)):
                    lines = candidate
                    break
            except (SyntaxError, NameError, KeyError, TypeError, Endless):  # what is left is no program
                continue
        else:
            index += 1
    return "\n".join(lines)

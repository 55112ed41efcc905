"""Random steps whose loops have many turns that are alike, as a recurrent network's have.

Every loop sets the counter `j`, the row `e` or the number `r`. What a turn carries is taken modulo a small number, so
that it stays exact. A few statements come from `python_programs.py`, to break the likeness in every way that it knows.
"""

import re
import textwrap

from support.python_programs import Writer, choices

_FEWEST_TURNS, _MOST_TURNS = 12, 40
_MOST_NESTED_TURNS = 14

_GLOBALS = {
    "T": "{turns}",
    "rows": "np.arange(3.0 * T).reshape(T, 3) % 5 - 1",
    "columns": "np.arange(3.0 * T).reshape(3, T) % 4",
    "series": "np.arange(T) % 3 * 0.5",
    "tokens": "np.arange(T) * 7 % 4",
    "codes": "[k * 5 % 3 for k in range(T)]",
    "rates": "[k % 4 / 2 for k in range(T)]",
    "inputs": "[np.arange(3.0) + k % 3 for k in range(T)]",
    "cells": "[Node(k % 3) for k in range(T)]",
    "named": "{{f'k{{k}}': np.full(3, k % 4.0) for k in range(T)}}",
    "kept": "np.zeros((T, 3))",
    "mixer": "np.array([[1.0, 0, 2], [0, -1, 1], [1, 1, 0]])",
}
_CHANGES = choices(
    """rows[:] += 1 | rows[call] = -2 | tokens[T - 3] = call | tokens[:] = tokens[::-1] | codes[T - 2] = call
    codes[5] = 1.0 | rates[7] = call | series[:] = series[::-1] | inputs[6] = inputs[5] | inputs[8] = weights
    inputs[9] = np.ones(3, np.float32) | inputs[7] = np.ones(1) | inputs.reverse() | cells[8] = cells[3]
    cells[6].rate = 3 | cells[9].w = bias | named['k7'] = bias | mixer[0] += 1 | globals().update(T=T - 1)
    kept.fill(call) | globals().update(kept=rows) | globals().update(rows=rows[:-1], series=series[:-1])
    globals().update(rows=rows[: call % 3]) | globals().update(T=call % 3) | globals().update(series=series + 1)"""
)
_LOCALS = {
    "h": "x | x + 0 | np.zeros(3) | np.zeros(3, np.float32) | weights | model.w",
    "g": "np.zeros(3) | np.ones(3) | y * 2 | y",
    "loss": "0 | 0.0 | t | x[0] | np.float32(1)",
    "turns": "0",
    "left": "0",
    "source": "iter(rows) | enumerate(rows) | iter(range(2 * T))",
    "pair": "(y, 0) | [y + 0, 0]",
    "count": "0 | n",
    "j": "0",
    "k": "0",
    "e": "y",
    "r": "1.0",
    "outputs": "[] | [] | [x]",
    "states": "{-1: x + 0} | {-1: y}",
    "buffer": "np.zeros((T, 3)) | np.ones((T + 1, 3)) | np.zeros((3, T)).T | rows.copy()",
    "gradient": "np.zeros((3, 3)) | np.zeros_like(grid[:3])",
}
_HEADINGS = choices(
    """j in range(T) | j in range(T) | j in range(T) | j in reversed(range(T)) | j in range(T - 1, -1, -1)
    j in range(1, T) | j in range(0, T, 2) | j in range(len(rows)) | j in range(T - n) | j in np.arange(T)
    _ in range(T) | e in rows | e in rows[::-1] | e in columns.T | e in inputs | e in reversed(inputs) | e in kept
    e in named.values() | r in series | r in rates | r in codes | r in tokens | j, e in enumerate(rows)
    j, e in enumerate(inputs) | j, r in enumerate(series[1:], 1) | j, o in enumerate(cells) | o in cells
    e, r in zip(rows, series) | e, r in zip(inputs, codes) | j, (e, r) in enumerate(zip(rows, tokens))
    j, e in zip(range(T), rows[2:]) | j, e in reversed(list(enumerate(rows)))
    e in rows.astype(np.float32) | r in series.astype(np.float32) | r in tokens.astype(np.int8) | _ in source
    _, e in zip(source, rows[3:]) | e, r in zip(rows, series[n:], strict=True) | j in range(tokens[n + 1] * 3)"""
)
# The test of a `while` also counts, so that no shortened program is endless.
_WHILE_LIMITS = choices("T | len(rows) | T and not ($test) | T and loss < 30 | series.sum()")
_LATER_HEADINGS = choices(
    """e in outputs[:] | e in outputs[::-1] | j, e in enumerate(buffer[:T]) | e in states.values() | e in outputs[2:-1]
    e, g in zip(outputs[:-1], outputs[1:]) | e in reversed(outputs[-9:]) | _ in source"""
)
_INNER_HEADINGS = choices(
    """k in range(3) | k in range(12) | k in range(j % 3) | k, r in enumerate(e) | e in rows[:12] | k in range(j)
    k in range(j, 3, -2) | k in range(tokens[j]) | e in rows[j // 2 : j] | k in reversed(range(j - 4, 5))"""
)
_EXPRESSIONS = {
    "count": (
        "j | j | j | k | count | n | 1 | 2 | ticks | model.count",
        "($count + $count) | ($count * 2) | ($count // 2) | ($count % 3) | (T - 1 - j) | codes[$turn] | len(outputs)"
        " | min($count, 7) | max($count - 5, $count) | abs($count - 6) | (($count - 9) // -4) | int($row[0]) | pair[1]",
    ),
    "turn": ("j", "j | j | j | j - 1 | T - 1 - j | -j | j // 2 | (j + 1) % T | j * 2 % T | k | 0 | count % T"),
    "number": (
        "r | r | t | 2.0 | $count | h[0] | e.sum() | series[j]",
        """$row.sum() | $row.max() | $row[$count % 3] | ($row @ bias) | series[$turn] | rates[$turn] | tokens[$turn]
        rows[$turn, 1] | ($number + $number) | ($number * $count) | float($row[0]) | abs($number) | (j / 4)""",
    ),
    "row": (
        "h | h | h | g | e | e | x | weights | rows[j] | o.w",
        """($row + $row) | ($row - $number) | ($row * $row) | ($row @ mixer) | (mixer.T @ $row) | np.maximum($row, 0)
        rows[$turn] | columns[:, $turn] | inputs[$turn] | buffer[$turn] | kept[$turn] | grid[tokens[$turn]]
        grid[codes[$turn]] | rows[j : j + 2].sum(0) | rows[: j + 1].sum(0) | $row[::-1] | $row.copy() | o($row)
        np.where($row > 1, $row, $number) | np.concatenate([$row, $row])[2:5] | ($row if $test else $row)
        states.get(j - 1, x) | (outputs[-1] if outputs else x) | cells[$turn].w | np.eye(3)[$count % 3]
        rows[j - 2 : $count].sum(0) | rows[$count::-3].sum(0) | pair[0] | $row.astype(np.float32)
        rng.integers(0, 4, 3) * $row | (legacy.rand(3) // 0.25) | np.zeros(3)""",
    ),
    "test": (
        "j % 2 | j > 0 | j == T - 1 | j == 9 | j < T // 2 | flag | h[0] > 2 | r > 1",
        "$number > $count | $count % 5 == 4 | j == 8 + n | ($row > 3).any() | dice.random() < 0.2 | loss > 20",
    ),
}
_STATEMENTS = choices(
    """h = ($row + $row) % 7 | h = (h @ mixer + $row) % 7 | h = (h * $number + e) % 5 | g = ($row - g) % 5
    h = $row % 7 | h[$count % 3] = $number % 5
    h, g = g, (h + $row) % 7 | h, g = g, h | g = h | g = e | g += $row % 3 | h += 1; h %= 5
    loss += $number % 9 | loss = loss + $row.sum() % 9 | loss = max(loss, $number % 9) | count += 1 | count += j
    count = (count * 3 + $count) % 11 | outputs.append(h) | outputs.append($row % 7) | outputs += [g + 0]
    history.append($number) | history.append((j, h)) | states[j] = h | states[j] = (states.get(j - 1, x) + $row) % 7
    buffer[j] = $row % 7 | buffer[$turn] += $row % 3 | buffer[j, $count % 3] = $number % 9 | kept[$turn] = $row % 7
    buffer[j] = (buffer[j - 1] + $row) % 7 | rows[$turn] = $row % 5 | e += 1; e %= 5 | grid[tokens[j]] += $row % 2
    gradient += np.outer($row % 3, $row % 3) | weights -= $row % 2 | weights = ($row + weights) % 7
    model.w = (model.w + $row) % 7 | model.count += 1 | model.bump() | o.last = h | o.w = (o.w + $row) % 5 | tick()
    space.v = h | params['w'] = $row % 5 | inputs[$turn] = h % 5 | recent.append($count) | total += $number % 3
    h = (h + rng.integers(0, 3, 3)) % 7 | outputs.append(Vec(h).data) | np.add.at(g, [0, 0, j % 3], 1)
    pair = type(pair)([$row % 7, $count % 9]) | pair = (h, j) | count = (count * 1103515245 + $count) % 2**31
    total += count * count * count % 7 | outputs.append(g) | h = g = $row % 7 | loss = min($number % 9, loss)"""
)
_COMPOUND_STATEMENTS = [
    *["if $test:\n$body", "if $test:\n$body\nelse:\n$body"] * 2,
    *["if $test:\n    break", "if $test:\n    continue", "if $test:\n    return h, j"],
    "if $test:\n    raise ValueError(j)",
    "if $test:\n$body\n    break",
    "if $test:\n$body\n    if $test:\n        continue",
    "if $test or $test:\n$body\nelif $test:\n$body",
    "left = $count % 4\nwhile (left := left - 1) >= 0:\n$body",
    "try:\n    if $test:\n        break\nfinally:\n$body",
    "assert not ($test), j",
    "h = h + grid[j // 3]",  # each of these three fails midway
    "count += 12 // (j - 8 - n)",
    "g = g + grid[tokens[j] + j // 10]",
    "try:\n    checked(j)\n$body\nexcept ValueError:\n$body",
    "if j % 10 == 9:\n    print(j, $number)",
]
_COMPREHENSIONS = [
    "outputs = [$row % 7 for $heading]",
    "loss = sum($number % 9 for $heading)",
    "buffer = np.stack([$row % 7 for $heading])",
]
_RESULTS = choices(
    """np.stack(outputs) | np.array(outputs) | sum(outputs) | states[T - 1] | buffer.sum(0) | np.hstack(outputs[1:])
    next(source, None) | h is g | outputs[-1] is h | np.shares_memory(h, g)"""
)


class LoopWriter(Writer):
    expressions = Writer.expressions | {kind: tuple(map(choices, forms)) for kind, forms in _EXPRESSIONS.items()}

    def _draft(self):
        rng, is_nested = self._rng, self._rng.random() < 0.25
        loops = [self._loop(_HEADINGS, is_nested)]
        if rng.random() < 0.3:
            loops.append(self._loop(_HEADINGS + _LATER_HEADINGS * 3, False))
        body = "\n".join(loops)
        if rng.random() < 0.1:
            body = f"try:\n{_indented(body)}\nexcept Exception as error:\n    history.append(error.args)"
        results = [result for result in _RESULTS if _names(result) & _names(body) & _LOCALS.keys()]
        results = rng.sample(results, min(len(results), rng.randrange(2)))
        results += [name for name in _LOCALS if name in _names(body) - {"source"} and rng.random() < 0.75]
        body += f"\nreturn [{', '.join(results)}]"
        starts = [f"{name} = {rng.choice(choices(forms))}" for name, forms in _LOCALS.items() if name in _names(body)]
        body = "\n".join([*starts, body])
        turns = rng.randint(_FEWEST_TURNS, _MOST_NESTED_TURNS if is_nested or rng.random() < 0.6 else _MOST_TURNS)
        functions = self._functions(body, rng.random() < 0.1, _CHANGES)
        used = _names(functions) | {"T"}
        return (
            "".join(f"{name} = {x.format(turns=turns)}\n" for name, x in _GLOBALS.items() if name in used) + functions
        )

    def _loop(self, headings, is_nested):
        rng, heading = self._rng, self._rng.choice(headings)
        if rng.random() < 0.08:
            return self._filled(rng.choice(_COMPREHENSIONS).replace("$heading", heading))
        statements = [self._in_loop() for _ in range(rng.randint(1, 4))]
        if is_nested:
            body = self._in_loop() + self._filled("\nif $test:\n    break") * (rng.random() < 0.3)
            inner = f"for {rng.choice(_INNER_HEADINGS)}:\n{_indented(body)}"
            statements.insert(rng.randint(0, len(statements)), inner)
        ending = f"\nelse:\n{_indented(self._plain())}" * (rng.random() < 0.05)
        if rng.random() < 0.2:
            heading = f"(turns := turns + 1) < {self._filled(rng.choice(_WHILE_LIMITS))}"
            return f"turns = -1\nwhile {heading}:\n" + _indented("\n".join(["j = turns", *statements])) + ending
        return f"for {heading}:\n" + _indented("\n".join(statements)) + ending

    def _in_loop(self):
        draw = self._rng.random()
        if draw < 0.03:
            return self._statement(1)
        if draw < 0.25:
            template = self._filled(self._rng.choice(_COMPOUND_STATEMENTS))
            return re.sub(r"\$body", lambda _: _indented(self._plain()), template)
        return self._plain()

    def _plain(self):
        return self._filled(self._chosen(_STATEMENTS))


def _names(text):
    return set(re.findall(r"\w+", text))


def _indented(text):
    return textwrap.indent(text, "    ")

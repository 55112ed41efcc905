"""Writes docs/functions.md from the rules and the op table. Run it in tests/: `python -m ops.functions_page`."""

import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

import opruntime as rt
from opruntime.ops.elementwise.special import SCIPY_SPECIAL
from opruntime.ops.host.library_gradients import gradient_for
from opruntime.ops.registry import RULES, load_every_rule
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import primitive_for
from opruntime.tracing.protocols import handlers
from opruntime.tracing.tensor import is_tensor, read
from ops.table import all_rows
from support.arrays import map_leaves
from support.differences import Problem

PAGE = Path(__file__).parents[2] / "docs" / "functions.md"
NAMESPACES = {"": np, "linalg.": np.linalg, "fft.": np.fft, "lib.stride_tricks.": np.lib.stride_tricks}
TOPICS = {
    "Elementwise": ("pointwise", "casts"),
    "Reductions": ("reductions", "missing"),
    "Statistics": ("moments", "quantiles", "correlation", "counting"),
    "Differences and polynomials": ("calculus",),
    "Products and norms": ("products", "einsum", "linalg"),
    "Creating and converting": ("creation", "conversion"),
    "Selecting and assigning": ("taking", "masks", "diagonals"),
    "Sorting and sets": ("sorting", "sets"),
    "Calling your function": ("applying",),
}
TEXT = """\
# NumPy functions

<!-- Generated. To rewrite it, run `python -m ops.functions_page` in tests/. -->

Each name also stands for the array method and the CuPy function of that name. Bool, all integers, float16, float32,
float64 and complex numbers work. Sums and products of float16 accumulate in float32, and each op on bfloat16 computes
in float32 and rounds once.

## Native functions

These become kernels or views, and fuse with their neighbours. Nearly all of those with no gradient give integers or
bools, are piecewise constant, or ignore their argument's values.

{native}

From `scipy.special`, with gradients: {special}.

Ufuncs take `out=`, `where=`, `dtype=`, `casting=` and `order=`. These of their methods are native:

| Method | Ufuncs |
|---|---|
| `outer` | all |
| `reduce` | `add`, `multiply`, `maximum`, `minimum`, `fmax`, `fmin`, `logaddexp`, and the logical ones |
| `accumulate`, `reduceat` | `add`, `multiply`, `maximum`, `minimum`, `logical_and`, `logical_or` |
| `at` | those and `subtract`. `multiply.at` and `multiply.reduceat` have no gradient |

## Library calls

Any other function is [called as it is](libraries.md#library-calls). So is a native function with a rare option, such
as `linalg.norm(a, "nuc")`, `quantile(weights=)` or `cov(aweights=)`, which then has no gradient. Outside a transform,
so are `apply_along_axis` and `piecewise`, and on the CPU `partition` and `argpartition`, and large `isin`,
`histogram` and `reduceat` calls, or an `insert` at computed places.

{library}

## Limits on Tensors and under a gradient

Elsewhere, a jitted step leaves these cases to NumPy.

- A Tensor has no `base`, `flags.owndata`, `data`, `ctypes` or `resize`. `np.shares_memory` does not work between two
  of a step's arguments, and `np.nditer`, `np.ndenumerate` and `np.broadcast` take only constants.
- `allclose`, `array_equal` and `array_equiv` give arrays, not Python bools. `out=...` leaves a 0-d result a scalar.
- A view from `as_strided` or `sliding_window_view` whose elements overlap can be written only through integer arrays
  or `np.add.at`. Arrays that `broadcast_arrays` or `meshgrid(copy=False)` stretch are read-only.
- Results have NumPy's memory order, except that the index arrays of `nonzero` and `unravel_index` are contiguous.
  Writing to a reshape that is a view for only some run-time sizes, such as `x[:, :n].ravel()`, raises `TraceError`.
- `z.real`, `z.imag` and `x.view(dtype)` are read-only views, though assigning to `z.real` or `z.imag` works. A step
  returns them as copies, as it does `x[i]` with a computed `i` on a GPU.
"""


def _names():
    """Each function's shortest qualified name: its own, and not an alias."""
    found = {}
    for prefix, namespace in NAMESPACES.items():
        for name, item in vars(namespace).items():
            if callable(item) and getattr(item, "__name__", None) == name and not name.startswith("_"):
                found.setdefault(item, prefix + name)
    return found


def _topic(function):
    if function not in RULES:
        return "Elementwise"
    rule = RULES[function]
    module = getattr(rule, "func", rule).__module__.rpartition(".")[2]
    return next((topic for topic, modules in TOPICS.items() if module in modules), "Shaping and joining")


class _Traced(Exception):  # noqa: N818 - a signal
    """Ends a trace before anything is built."""


def _leaves(tree):
    leaves = []
    map_leaves(leaves.append, tree)
    return leaves


def _depends_on(tape, result):
    return any(is_tensor(leaf) and read(leaf).serial in tape.tracked for leaf in _leaves(result))


def _passing_gradients(row):
    """Those of the row's functions whose result, or written first argument, the tape follows."""
    found = set()

    def note(function, arguments, result):
        if state.tapes and _depends_on(state.tapes[-1], arguments[:1] if result is None else result):
            found.add(function)
        return result

    def watched_rule(function, rule):
        return lambda *arguments, **keywords: note(function, arguments, rule(*arguments, **keywords))

    def watched_function(function, arguments, keywords, handle=handlers.function):
        return note(function, arguments, handle(function, arguments, keywords))

    def watched_ufunc(ufunc, method, inputs, keywords, handle=handlers.ufunc):
        return note(ufunc, inputs, handle(ufunc, method, inputs, keywords))

    rules = mock.patch.dict(RULES, {function: watched_rule(function, rule) for function, rule in RULES.items()})
    jitted = rt.jit(rt.grad((problem := Problem(row.function, *row.sample("float64"))).loss))
    watched = mock.patch.multiple(handlers, function=watched_function, ufunc=watched_ufunc)
    with (
        rules,
        watched,
        mock.patch.object(sys.modules["opruntime.jit.blocks"], "_completed", side_effect=_Traced),
        suppress(_Traced),
    ):
        jitted.graph(problem.point)
    return found


@cache
def entries():
    """For each function's name: its topic, or None for a library node, and whether it has a gradient."""
    load_every_rule()
    differentiable = set(filter(gradient_for, _names())).union(
        *[_passing_gradients(row) for row in all_rows() if row.grad and not row.raises]
    )
    rules = {RULES[function] for function in differentiable if function in RULES}
    differentiable |= {alias for alias, rule in RULES.items() if rule in rules}
    differentiable -= {ufunc for ufunc in differentiable if _is_stepped(ufunc)}
    found = {}
    for function, name in _names().items():
        if function in RULES or (isinstance(function, np.ufunc) and function is not np.isnat):
            found[name] = _topic(function), function in differentiable
        elif name.startswith(("linalg.", "fft.")) and type(function) is type(np.sum):
            found[name] = None, function in differentiable
    return found


def _is_stepped(function):
    """Whether it is a ufunc whose rules all say that the gradient is zero."""
    rules = primitive_for(function).rules if isinstance(function, np.ufunc) and function not in RULES else ()
    return bool(rules) and not any(rules)


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def render(found):
    groups = defaultdict(list)
    for name, entry in found.items():
        groups[entry].append(name)

    def table(heading, topics):
        rows = [
            f"| {label} | {_listed(groups[topic, True])} | {_listed(groups[topic, False])} |" for label, topic in topics
        ]
        return "\n".join([f"| {heading} | Gradient | No gradient |", "|---|---|---|", *rows])

    native = table("Topic", [(topic, topic) for topic in (*TOPICS, "Shaping and joining")])
    library = table("Among them", [("Factorisations and transforms", None)])
    return TEXT.format(native=native, library=library, special=_listed(SCIPY_SPECIAL))


if __name__ == "__main__":
    PAGE.write_text(render(entries()))

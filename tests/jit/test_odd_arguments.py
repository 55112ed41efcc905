"""Arrays and objects that no kernel takes, and arguments of odd structure, give what they give in plain Python."""

import statistics
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opruntime as rt
from support.outcomes import check_case, outcome

X = np.arange(3.0)


def increment(x):
    x += 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.array([None]),
        lambda: np.array([1, 2.5], object),
        lambda: np.array(["a"]),
        lambda: np.ma.array([1.0, 2.0], mask=[0, 1]),
        lambda: X.astype(X.dtype.newbyteorder()),
        lambda: np.zeros(25, np.uint8)[1:].view(np.float64),
        lambda: np.zeros(3, [("flag", "u1"), ("value", "f8")])["value"],
        lambda: np.zeros(3, [("z", "c16"), ("weight", "f8")])["z"],
        lambda: as_strided(np.zeros(4), (3, 2), (8, 8)),
    ],
)
def test_a_write_to_an_argument_that_no_kernel_takes(make):
    def history(step):
        step(np.zeros((array := make()).shape))
        return [(outcome(step, array), array.tolist()) for _ in range(3)]

    assert history(rt.jit(increment, strict=True)) == history(increment)


def test_hidden_state_that_no_kernel_takes():
    masked, names = np.ma.array([1.0, 2.0], mask=[0, 1]), np.array(["ab", "c"])
    f = rt.jit(lambda x, use: x * (masked.mean() if use else len(names[0])))
    assert f(X, False)[1] == 2
    assert [f(X, True)[1] for masked[0] in (1.0, 3.0)] == [1, 3]


def test_a_write_to_an_array_that_has_become_read_only():
    f, x = rt.jit(increment), np.zeros(2)
    f(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(x)
    assert x.tolist() == [1, 1]


def test_written_memory_under_two_dtypes():
    def step(a, b):
        a += b

    f, mine, theirs = rt.jit(step), np.ones(2), np.ones(2)
    for _ in range(3):
        f(mine, mine.view(np.int64)), step(theirs, theirs.view(np.int64))
    assert (mine == theirs).all()


def test_arguments_that_contain_themselves_or_nest_deeply():
    loop, deep, tuples = [X], X, X
    loop.append({"again": loop})
    for _ in range(5000):
        deep, tuples = [deep], (tuples,)
    f = rt.jit(lambda tree: tree[-1], strict=True)
    assert all(f(argument) is argument[-1] for argument in (loop, deep, tuples))


def test_a_long_chain_of_objects_is_no_error():
    def total(node):
        result = 0
        while node:
            result, node = result + node.size, node.next
        return X * result

    chain = None
    for _ in range(1500):
        chain = SimpleNamespace(size=1, next=chain)
    assert rt.jit(total)(chain)[1] == 1500


@pytest.mark.parametrize(("array", "key"), [(np.array([1.0, X], object), 0), (np.zeros(3, [("x", "f8")]), "x")])
def test_hidden_objects_and_records_are_not_frozen(array, key):
    f = rt.jit(lambda: np.max(array[key] * X))
    assert [f() for array[key] in (1.0, 2.0, 3.0)] == [2, 4, 6]


def test_a_library_that_compares_the_elements():
    f = rt.jit(lambda x: statistics.median(x))
    assert [f(x) for x in (X, X[::-1] + 1, np.array([5.0, 9, 7]))] == [1, 2, 7]


def test_a_returned_iterator():
    f = rt.jit(lambda x: zip("abc", x + 1, strict=True))
    assert [dict(pairs)["c"] for pairs in [f(X + i) for i in range(3)]] == [3, 4, 5]


def test_a_callback_that_draws():
    def case(jit):
        rng = np.random.default_rng(0)
        f = jit(lambda x: np.vectorize(lambda mean: rng.normal(mean))(x))
        return [f(X) for _ in range(3)], rng.random()

    check_case(case, rt.jit)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_branch_on_hidden_state_that_the_step_changes(in_place):
    def step():
        if state.w.sum() < 20:
            state.w = np.multiply(state.w, 2, out=state.w if in_place else None)
        return state.w.sum()

    f, state = rt.jit(step, strict=True), SimpleNamespace(w=X.copy())
    assert [f() for _ in range(5)] == [6, 12, 24, 24, 24]


def test_tuples_that_share_their_parts_are_gone_through_once():
    tree = (X,)
    for _ in range(60):
        tree = tree, tree
    assert rt.jit(lambda tree: len(tree))(tree) == 2

"""What cannot be traced is a clear error that leaves everything as it was."""

import itertools
import statistics
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opruntime as rt

X = np.arange(3.0)


def increment(x):
    x += 1


@pytest.mark.parametrize(
    ("array", "problem"),
    [
        (np.array([None]), "dtype object"),
        (np.array(["a"]), "dtype <U1"),
        (np.ma.array([1.0]), "MaskedArray"),
        (X.astype(X.dtype.newbyteorder()), "byte-swapped"),
        (np.zeros(25, np.uint8)[1:].view(np.float64), "not aligned"),
        (np.zeros(3, [("flag", "u1"), ("value", "f8")])["value"], "not aligned"),
        (np.zeros(3, [("z", "c16"), ("weight", "f8")])["z"], "not aligned"),
        (as_strided(np.zeros(4), (3, 2), (8, 8)), "at one address"),
    ],
)
def test_arguments_that_cannot_be_traced(array, problem):
    f = rt.jit(increment)
    f(np.zeros(array.shape))
    with pytest.raises(rt.TraceError, match=problem) as caught:
        f(array)
    assert __file__ in str(caught.value)


def test_hidden_state_that_cannot_be_traced_is_an_error_only_if_used():
    masked, names = np.ma.array([1.0, 2.0], mask=[0, 1]), np.array(["ab", "c"])
    f = rt.jit(lambda x, use: x * (masked.mean() if use else len(names[0])))
    assert f(X, False)[1] == 2
    with pytest.raises(rt.TraceError, match="MaskedArray"):
        f(X, True)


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

    x = np.ones(2)
    with pytest.raises(rt.TraceError, match="a and b share memory"):
        rt.jit(step)(x, x.view(np.int64))


def test_arguments_that_contain_themselves_or_nest_too_deeply():
    loop, deep, tuples = [X], X, X
    loop.append({"again": loop})
    for _ in range(5000):
        deep, tuples = [deep], (tuples,)
    for argument, problem in [(loop, "contains itself"), (deep, "nested more than"), (tuples, "nested more than")]:
        with pytest.raises(ValueError, match=problem):
            rt.jit(lambda tree: 1)(argument)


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


@pytest.mark.parametrize("error", [rt.TraceError, KeyError, KeyboardInterrupt])
def test_a_failed_trace_leaves_everything_as_it_was(error):
    w, count = X.copy(), 0
    owner = SimpleNamespace(w=w, gone=1, table={"w": w}, rows=[w])

    def step(fails):
        nonlocal count
        count += 1
        owner.w += len(w)
        owner.new = owner.table["w"] = owner.rows[0] = w * 2
        del owner.gone
        if fails and (error is not rt.TraceError or w[0] < 0):
            raise error

    f, before, names = rt.jit(step), dict(vars(owner)), set(globals())
    with pytest.raises(error):
        f(True)
    assert list(vars(owner)) == list(before) and all(vars(owner)[name] is before[name] for name in before)
    assert owner.table["w"] is owner.rows[0] is w and type(w) is np.ndarray
    assert (w.tolist(), count, set(globals())) == ([0, 1, 2], 0, names)
    f(False)
    assert (w.tolist(), count) == ([3, 4, 5], 1)


def test_a_traced_value_used_after_its_trace():
    kept = []
    rt.jit(lambda x: kept.append(x * 2))(X)
    for use in (lambda value: value + 1, np.asarray, rt.jit(np.negative), lambda value: float(value[0])):
        with pytest.raises(rt.TraceError, match="outside the trace"):
            use(kept[0])


@pytest.mark.parametrize("in_place", [True, False])
def test_a_branch_on_hidden_state_that_the_step_changes(in_place):
    def step():
        if state.w.sum() > 0:
            state.w = np.multiply(state.w, 2, out=state.w if in_place else None)

    state = SimpleNamespace(w=X.copy())
    with pytest.raises(rt.TraceError, match=rf"state.w.*line {step.__code__.co_firstlineno + 1}"):
        rt.jit(step)()
    assert state.w.tolist() == [0, 1, 2]


def test_a_refusal_that_the_step_catches_is_still_raised():
    def step(x):
        try:
            return float(x[1])
        except Exception:
            return 0.0

    with pytest.raises(rt.TraceError, match="float"):
        rt.jit(step)(X)


def test_a_library_error_that_the_step_catches_is_not_recorded():
    def step(matrix):
        try:
            return np.linalg.eigvals(matrix)
        except np.linalg.LinAlgError:
            return matrix[0]

    f = rt.jit(step)
    with pytest.raises(rt.TraceError, match=r"catches a LinAlgError.*test_refusals\.py"):
        f(np.full((2, 2), np.nan))
    assert f(np.eye(2)).tolist() == [1, 1]


@pytest.mark.parametrize("array", [np.array([X, 1.0], object), np.zeros(2, [("x", "f8")])])
def test_hidden_objects_and_records_are_not_frozen(array):
    with pytest.raises(rt.TraceError, match="uses array"):
        rt.jit(lambda: array[0])()


def test_the_line_is_the_users_even_inside_a_library():
    with pytest.raises(rt.TraceError, match=r"test_refusals\.py"):
        rt.jit(lambda x: statistics.median(x))(X)


def test_a_returned_iterator():
    with pytest.raises(rt.TraceError, match="returns or stores a zip"):
        rt.jit(lambda x: zip("ab", "cd", strict=True))(X)


def test_a_callback_that_draws():
    rng = np.random.default_rng(0)
    with pytest.raises(rt.TraceError, match="draws random numbers"):
        rt.jit(lambda x: np.vectorize(lambda mean: rng.normal(mean))(x))(X)


def test_an_item_of_a_hidden_iterator_warns_if_it_is_used():
    counter = itertools.count()

    def counted(x):
        next(counter)
        return x + next(iter([1]))

    with warnings.catch_warnings(action="error"):
        rt.jit(counted)(X)
        with pytest.raises(RuntimeWarning, match=r"next\(counter\)"):
            rt.jit(lambda x: x + next(counter))(X)


def test_a_step_that_never_ends(monkeypatch):
    def step(x):
        while True:
            x = x + 1

    monkeypatch.setattr("opruntime.primitives.dispatch.Recorder.most_nodes", 1000)
    with pytest.raises(rt.TraceError, match="more than 1,000 ops"):
        rt.jit(step)(X)


def test_tuples_that_share_their_parts_are_gone_through_once():
    tree = (X,)
    for _ in range(60):
        tree = tree, tree
    assert rt.jit(lambda tree: len(tree))(tree) == 2

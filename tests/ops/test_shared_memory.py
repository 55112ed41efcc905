"""Views that a trace has to make copies of still show later writes to what they view."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opruntime as rt
from support.arrays import to_device, to_host

VIEWS = {
    "real": (complex, lambda z: z.real),
    "imag": (complex, lambda z: z[::-1].imag[1:]),
    "unsigned": (np.int32, lambda x: x.view(np.uint32)),
    "bits": (np.float32, lambda x: x.view(np.int32)),
    "bytes": (np.float64, lambda x: x.view(np.uint8)),
}


@pytest.mark.parametrize("way", ["jit", "eager"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_another_dtype(name, way, device):
    dtype, view_of = VIEWS[name]
    if dtype is complex and device != "cpu":
        pytest.skip("the GPU has no complex numbers")

    def step(x):
        x = x * 1
        view = view_of(x)
        before = view.copy()
        x[:2] *= 3 + 1j if dtype is complex else 3
        return before, view.copy()

    x = np.arange(1, 5).astype(dtype)
    given = to_device(x, device)
    results = rt.jit(step)(given) if way == "jit" else map(np.asarray, step(rt.asarray(given)))
    for got, want in zip(to_host(list(results)), step(x), strict=True):
        assert_array_equal(got, want, strict=True)


def test_a_reshape_that_is_a_view_for_some_sizes(device):
    def step(x, n):
        flat = x[:, :n].ravel()
        x += 10
        return flat * 1

    jitted = rt.jit(step)
    for n in (2, 3, 1, 2):
        x = np.arange(6.0).reshape(2, 3)
        assert_array_equal(to_host(jitted(*to_device([x.copy(), np.array(n)], device))), step(x, np.array(n)))
    assert jitted.cache_info().traces <= 3  # NumPy makes the view, and then its length is static, changing, or 1


def write_to_the_chosen(p, a, b):
    chosen = rt.cond(p, lambda: a, lambda: b[::-1])
    chosen[0] += 10
    return chosen * 1


def write_to_a_candidate(p, a, b):
    chosen = rt.cond(p, lambda: a, lambda: b + 1)
    a *= 2
    return chosen


def update_unless_skipped(p, a, b):
    updated = rt.cond(p, lambda: a - b, lambda: a)
    a[...] = updated
    updated += 1
    return updated * a


def write_in_a_later_branch(p, a, b):
    chosen = rt.cond(p, lambda: a, lambda: b * 1)
    rt.cond(b[0] > 9, lambda: chosen.fill(7), lambda: None)
    rt.cond(b[0] < 9, lambda: chosen[1:].fill(8), lambda: None)
    return chosen * 1


def write_after_no_iteration(p, a, b):
    _, x = rt.while_loop(lambda s: s[0] < p * 2, lambda s: (s[0] + 1, s[1] + b), (0, a))
    x += 100
    return x * 1


@pytest.mark.parametrize(
    "step",
    [
        write_to_the_chosen,
        write_to_a_candidate,
        update_unless_skipped,
        write_in_a_later_branch,
        write_after_no_iteration,
    ],
)
def test_the_result_of_a_branch_or_a_loop_may_be_an_outer_array(step, device):
    jitted = rt.jit(step)
    for p in (True, False, True):
        theirs = [np.array(p), np.arange(3.0), np.arange(4.0, 7)]
        ours = to_device([array.copy() for array in theirs], device)
        for got, want in zip(to_host([jitted(*ours), *ours]), [step(*theirs), *theirs], strict=True):
            assert_array_equal(got, want)
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize("wrapped", [lambda f: rt.jit(rt.grad(f)), lambda f: rt.grad(rt.jit(f))])
def test_a_gradient_goes_through_such_a_write(wrapped):
    def loss(x, p):
        a, b = x * 1, x * 2
        rt.cond(p, lambda: a, lambda: b)[...] *= 10
        return (a + b).sum()

    assert [wrapped(loss)(np.ones(1), np.array(p))[0] for p in (True, False)] == [12, 21]


@pytest.mark.parametrize(
    "result_of",
    [
        lambda p, a, b: rt.while_loop(lambda s: s[0][0] < 1, lambda s: s[::-1], (a, b))[0],
        lambda p, a, b: rt.cond(p, lambda: rt.cond(p, lambda: b, lambda: a + 1), lambda: a * 2),
    ],
    ids=["swapped", "nested"],
)
def test_a_write_to_an_alias_that_is_not_followed_is_never_lost(result_of):
    def step(p, a, b):
        result_of(p, a, b)[...] = -1

    rt.jit(step)(np.array(True), np.zeros(2), b := np.ones(2))
    assert b.tolist() == [-1, -1]


@pytest.mark.parametrize("alias_of", [lambda z: z.real, lambda z: rt.cond(z[0] == 1, lambda: z, lambda: z + 1)])
def test_an_alias_outlasts_a_host_node(alias_of):
    def step(z):
        alias = alias_of(z)
        print(end="")
        z += 1
        return alias.sum()

    f = rt.jit(step)
    assert [f(np.ones(2, complex)) for _ in range(3)] == [4] * 3


@pytest.mark.parametrize("use", [lambda flat: flat.__setitem__(..., flat), lambda flat: flat.flags.writeable])
def test_a_ravel_is_read_only_for_the_sizes_that_make_it_a_view(use):
    def step(x):
        try:
            return use(np.lib.stride_tricks.sliding_window_view(x, 2, axis=2).ravel())
        except ValueError:
            return "refused"

    f, arrays = rt.jit(step), [np.ones((4, 1, size)) for size in (6, 4, 5, 2)]
    assert list(map(f, arrays)) == list(map(step, arrays)) and step(arrays[0]) != step(arrays[-1])


@pytest.mark.parametrize("part_of", [lambda x, i: x[i[0]], lambda x, i: rt.cond(i[0] > 0, lambda: x, lambda: x + 1)])
def test_a_reshape_of_a_picked_array_is_a_view_for_the_sizes_that_numpy_makes_it_one(part_of):
    def step(x, i):
        pairs = part_of(x, i).reshape(-1, 2)
        x += 1
        return pairs + 0

    f = rt.jit(step, dynamic=True)
    for width in (4, 6, 2):
        ours, theirs = (np.arange(6.0 * width).reshape(2, 3, width)[::-1, ::-1, ::-1] for _ in range(2))
        assert_array_equal(f(ours, np.array([1])), step(theirs, np.array([1])))


def test_two_reshapes_of_a_temporary_share_memory_for_the_sizes_that_make_both_views():
    def step(x, k):
        part = (x + 1)[:, :k]
        return part.ravel(), part.reshape(1, -1)

    f = rt.jit(step, dynamic=True)
    assert [np.shares_memory(*f(np.ones((2, 4)), k)) for k in (2, 3, 4)] == [False, False, True]


def test_a_row_of_a_reshape_is_the_callers_for_the_sizes_that_make_that_a_view():
    f, x = rt.jit(lambda x, k, i: x[:, :k].reshape(-1)[i[0], ...], dynamic=True), np.ones((2, 4))
    assert [np.shares_memory(f(x, k, np.array([1])), x) for k in (2, 3, 4)] == [False, False, True]

"""Attention in blocks gives what the formula gives when it stores its scores."""

import numpy as np
import pytest

import opruntime as rt
from opruntime import nn
from opruntime.backends import get_device
from support.arrays import to_device, to_host
from support.layers import check, normal

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")
BOTH = ["attention", "attention_gradient"]


@pytest.fixture(autouse=True)
def small_ones_too(request, monkeypatch):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"
    monkeypatch.setattr(get_device(device), "shortest_blocked_attention", 16)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def arrays_for(batch, queries, keys, depth=8, features=8, dtype=np.float32):
    """q, k, v and a cotangent."""
    sizes = (queries, depth), (keys, depth), (keys, features), (queries, features)
    return normal(*[(*batch, *size) for size in sizes], dtype=dtype)


def differentiated(attend):
    def step(q, k, v, cotangent, *fixed):
        out, pullback = rt.vjp(lambda *qkv: attend(*qkv, *fixed), q, k, v)
        return out, *pullback(cotangent)

    return step


def added(q, k, v, mask):
    return softmax(q @ k.mT * 0.25 + mask) @ v


def added_by_hand(q, k, v, cotangent, mask):
    weights = softmax(q @ k.mT * 0.25 + mask)
    pull = cotangent @ v.mT
    slopes = weights * (pull - (pull * weights).sum(-1, keepdims=True))
    return weights @ v, slopes @ k * 0.25, slopes.mT @ q * 0.25, weights.mT @ cotangent


def selected(q, k, v, visible, fill):
    return softmax(np.where(visible, q @ k.mT / 4, fill)) @ v


def selected_by_hand(q, k, v, cotangent, visible, fill):
    weights = softmax(np.where(visible, q @ k.mT / 4, fill))
    pull = cotangent @ v.mT
    slopes = np.where(visible, weights * pull - weights * (pull * weights).sum(-1)[..., None], 0) / 4
    return weights @ v, slopes @ k, (q.mT @ slopes).mT, (cotangent.mT @ weights).mT


def kernels_of(jitted, *arguments):
    return [node.op for node in jitted.graph(*arguments).execution_order if node.op in (*BOTH, "matmul")]


def agree(step, reference, arguments, device="cpu", kernels=BOTH):
    jitted, given = rt.jit(step), to_device(arguments, device)
    assert kernels_of(jitted, *given) == kernels
    for found, expected in zip(to_host(jitted(*given)), reference(*arguments), strict=True):
        rounding = 200 * np.finfo(np.result_type(min(arguments[0].dtype, expected.dtype))).eps
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=rounding * largest, strict=True)


def distances(queries, keys):
    return np.arange(queries)[:, None] - np.arange(keys)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "sizes",
    [
        ((), 16, 16, 2, 3),
        ((1,), 301, 257, 20, 33),  # threads share out one head
        ((3,), 129, 63, 64, 64),
        ((2, 3), 17, 200, 7, 130),
        ((2, 1, 2), 65, 65, 16, 16),
    ],
    ids=str,
)
def test_every_edge_of_the_tiles(sizes, dtype):
    mask = np.where(distances(*sizes[1:3]) >= 0, 0, -np.inf).astype(dtype)
    agree(differentiated(added), added_by_hand, [*arrays_for(*sizes, dtype), mask])


@pytest.mark.parametrize(("dtype", "depth", "features"), [(np.float32, 20, 70), (np.float64, 66, 5)])
def test_several_tiles_on_each_device(device, dtype, depth, features):
    mask = np.where(distances(70, 131) >= -9, 0, -1e9).astype(dtype)
    agree(differentiated(added), added_by_hand, [*arrays_for((2,), 70, 131, depth, features, dtype), mask], device)


SIDE = 140
GAPS = distances(SIDE, SIDE)
VISIBLE = {
    "causal": GAPS >= 0,
    "a window": (GAPS >= 0) & (GAPS < 9),
    "padding on the left": np.arange(SIDE) >= np.array([70, 0])[:, None, None],
    "blind queries": (np.arange(SIDE) % 70 != 3)[:, None] & (GAPS >= 0),
    "whole queries": (np.arange(SIDE) < 60)[:, None],
    "column-major": np.asfortranarray(np.random.default_rng(0).random((SIDE, SIDE)) < 0.5),
}


@pytest.mark.parametrize("fill", [-np.inf, -1e9, -30.0], ids=str)
@pytest.mark.parametrize("name", VISIBLE)
def test_masks(name, fill, device):
    if device != "cpu" and (fill == -30 or name not in ("a window", "blind queries", "padding on the left")):
        pytest.skip("a GPU reads every layout of a mask alike, and the simulated one is slow")
    arrays, visible, fill = arrays_for((2,), SIDE, SIDE), VISIBLE[name], np.array(fill, np.float32)
    agree(differentiated(added), added_by_hand, [*arrays, np.where(visible, 0, fill)], device)
    agree(differentiated(selected), selected_by_hand, [*arrays, visible, fill], device)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["q", "k", "v", "cotangent", "mask"])
def test_what_is_not_finite_spreads_as_in_numpy_even_through_masked_tiles(where, number, device):
    if device != "cpu" and number != np.inf and where != "v":
        pytest.skip("a GPU's survey counts them all as infinite, and the simulated one is slow")
    arrays = [*arrays_for((), SIDE, SIDE), np.where(GAPS >= 0, 0, -np.inf).astype(np.float32)]
    place = {"q": (5, 1), "k": (130, 1), "v": (130, 1), "cotangent": (5, 1), "mask": (5, 130)}
    arrays[list(place).index(where)][place[where]] = number
    out, *gradients = to_host(rt.jit(differentiated(added))(*to_device(arrays, device)))
    expected, *expected_gradients = added_by_hand(*arrays)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    for found, wanted in zip(gradients, expected_gradients, strict=True):  # inf - inf depends on the order of a sum
        np.testing.assert_allclose(*[np.where(np.isfinite(x), x, np.nan) for x in (found, wanted)], atol=1e-4)


def test_a_finite_mask_does_not_hide_a_score_that_outweighs_it(device):
    q, k, v, _ = arrays_for((), SIDE, SIDE, dtype=np.float64)
    k[135] = 3000 * q[2]
    mask = np.where(GAPS >= 0, 0, -2000.0)
    np.testing.assert_allclose(added(q, k, v, mask)[2], v[135])
    agree(lambda *arrays: [added(*arrays)], lambda *arrays: [added(*arrays)], [q, k, v, mask], device, BOTH[:1])


def test_huge_values_do_not_overflow_before_they_are_divided(device):
    q, k, v, _ = arrays_for((), 20, SIDE)
    out = rt.jit(added)(*to_device([0 * q, k, np.full_like(v, 2e38), np.zeros(SIDE, np.float32)], device))
    np.testing.assert_allclose(to_host(out), 2e38, rtol=1e-5)


def test_backward_passes_written_by_hand():
    arrays, visible = arrays_for((2,), SIDE, SIDE), VISIBLE["a window"]
    agree(added_by_hand, added_by_hand, [*arrays, np.where(visible, 0, np.float32(-1e9))])
    agree(selected_by_hand, selected_by_hand, [*arrays, visible, np.array(-3, np.float32)])


def by_reciprocal(q, k, v):
    scores = q @ k.mT
    powers = np.exp(scores - np.max(scores, axis=-1)[..., np.newaxis])
    return (powers * (1 / powers.sum(-1, keepdims=True))) @ v


def in_place(q, k, v):
    scores = q @ k.mT
    scores /= 3
    scores += np.triu(np.full(scores.shape[-2:], -np.inf, scores.dtype), 1)
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(-1, keepdims=True)
    return scores @ v


FORMS = {
    "no steps": lambda q, k, v: softmax(q @ k.mT) @ v,
    "a float64 scale": lambda q, k, v: (softmax(q @ k.mT / np.sqrt(8) + (1 - np.tri(40)) * -1e10) @ v).astype(q.dtype),
    "a negative scale last": lambda q, k, v: softmax(-0.5 * (q @ k.mT + 1e4 * np.tri(40, k=-9, dtype=q.dtype))) @ v,
    "hidden where true": lambda q, k, v: nn.softmax(np.where(np.tri(40) == 0, -1e9, q @ k.mT)) @ v,
    "einsum": lambda q, k, v: np.einsum("bhqk,bhkd->bhqd", softmax(np.einsum("bhqd,bhkd->bhqk", q, k)), v),
    "one array for all": lambda q, k, v: softmax(q @ q.mT) @ q + k + v,
    "shared keys": lambda q, k, v: softmax(q @ k[:, :1].mT) @ v[:, :1],
    "strided": lambda q, k, v: softmax(q[..., ::2] @ k[..., ::-1, 1::2].mT) @ np.asfortranarray(v),
    "a reciprocal": by_reciprocal,
    "in place": in_place,
}


@pytest.mark.parametrize("name", FORMS)
def test_the_ways_to_write_it(name):
    step = differentiated(FORMS[name])
    agree(step, step, arrays_for((2, 3), 40, 40))


def test_recomputed_attention_is_in_blocks_too():
    step = differentiated(rt.recompute(FORMS["no steps"]))
    agree(step, step, arrays_for((2,), 40, 40), kernels=["attention", *BOTH])


def wrong_by_a_sign(q, k, v, cotangent):
    weights, pull = softmax(q @ k.mT), cotangent @ v.mT
    return weights @ v, weights * (pull + (pull * weights).sum(-1, keepdims=True)) @ k


def of_other_keys(q, k, v, cotangent):
    weights, pull = softmax(q @ k.mT), cotangent @ v.mT
    return weights @ v, weights * (pull - (pull * weights).sum(-1, keepdims=True)) @ v


def summed_along_the_wrong_axis(q, k, v, cotangent):
    powers = np.exp(q @ k.mT - (q @ k.mT).max(-1, keepdims=True))
    return [powers / powers.sum(-1) @ v]


def with_second_derivatives(q, k, v, cotangent):
    first = rt.grad(lambda q: (FORMS["no steps"](q, k, v) * cotangent).sum())
    return [rt.grad(lambda q: (first(q) ** 2).sum())(q)]


LOOKALIKES = [
    wrong_by_a_sign,
    of_other_keys,
    summed_along_the_wrong_axis,
    with_second_derivatives,
    lambda q, k, v, g: (softmax(q @ k.mT) @ v, softmax(q @ k.mT)),
    lambda q, k, v, g: (softmax(q @ k.mT) @ v, softmax(q @ k.mT) @ g),
    lambda q, k, v, g: [rt.grad(lambda bias: (added(q, k, v, bias) * g).sum())(0 * q @ k.mT)],
]


@pytest.mark.parametrize("step", LOOKALIKES)
def test_what_only_resembles_it_is_left_alone(step):
    arrays = arrays_for((), 40, 40, dtype=np.float64)
    jitted = rt.jit(step)
    assert set(kernels_of(jitted, *arrays)) == {"matmul"}
    for found, expected in zip(jitted(*arrays), step(*arrays), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "fixed"),
    [({"is_causal": True}, []), ({}, [VISIBLE["blind queries"][:70, :90]]), ({"enable_gqa": True, "scale": 0.3}, [])],
)
def test_the_layer_matches_torch(options, fixed, device):
    def layer(nn, *arrays):
        return nn.scaled_dot_product_attention(*arrays, **options)

    heads = 1 if "enable_gqa" in options else 2
    arrays = normal((2, 2, 70, 8), (2, heads, 90, 8), (2, heads, 90, 5))
    check(layer, arrays, fixed, device=device)
    given = to_device([*arrays, np.ones((2, 2, 70, 5)), *fixed], device)
    assert kernels_of(rt.jit(differentiated(lambda *arrays: layer(nn, *arrays))), *given) == BOTH


def causal(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_memory_grows_with_the_length_and_not_its_square():
    graph = rt.jit(differentiated(causal)).graph(*arrays_for((1,), 4096, 4096))
    assert graph.arena_size <= 4096 * 8 * 4
    assert max(ref.buffer.count for node in graph.execution_order for ref in node.spec.inputs) == 4096 * 8


def test_it_is_exported_as_plain_ops_and_found_again_when_loaded(tmp_path):
    pytest.importorskip("onnx.backend")
    arrays = arrays_for((2,), 40, 40)[:3]
    rt.onnx.export(causal, arrays, tmp_path / "attention.onnx")
    model = rt.onnx.load(tmp_path / "attention.onnx")
    agree(lambda *qkv: model(*qkv), lambda *qkv: [causal(*qkv)], arrays, kernels=BOTH[:1])


def test_masks_that_differ_between_heads_and_steps():
    arrays, rng = arrays_for((3, 2), 40, 40), np.random.default_rng(0)
    bias, visible = rng.standard_normal((3, 1, 40, 40), np.float32), rng.random((2, 40, 40)) < 0.7
    step = differentiated(lambda q, k, v, bias, seen: softmax(np.where(seen, q @ k.mT * 0.5 / 3 + bias, -9) * 2) @ v)
    agree(step, step, [*arrays, bias, visible])


def test_one_trace_serves_other_lengths(device):
    step = differentiated(causal)
    jitted = rt.jit(step)
    for queries, keys in [(20, 30), (33, 17), (70, 65), (2, 3)]:
        arrays = arrays_for((2,), queries, keys)
        for found, expected in zip(to_host(jitted(*to_device(arrays, device))), step(*arrays), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)
    assert jitted.cache_info().traces == 2

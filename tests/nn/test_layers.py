import inspect
from functools import partial

import numpy as np
import pytest
import scipy.special

import opruntime as rt
from opruntime import nn
from support.arrays import to_device, to_host
from support.layers import assert_close, check, check_step, normal, with_gradients

LABELS = np.array([0, 4, 2, 2, 1, 3])
TOKENS = np.array([[0, 3, 3], [5, 1, 3]])
VISIBLE = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 0, 0, 0]], bool)
WEIGHTS = np.array([1, 0.5, 2, 3, 0.25])
QKV = [(2, 3, 4, 6), (2, 3, 5, 6), (2, 3, 5, 7)]


def attention(**options):
    return lambda nn, *arrays: nn.scaled_dot_product_attention(*arrays, **options)


def loss(**options):
    return lambda nn, *arrays: nn.cross_entropy(*arrays, **options)


# A function, the shapes of what is differentiated, and further arrays. The first table runs on every device.
EACH_LAYER = {
    "linear": (lambda nn, *arrays: nn.linear(*arrays), [(2, 3, 4), (5, 4), (5,)]),
    "gelu and relu": (lambda nn, x: nn.gelu(x) + nn.gelu(x, approximate="tanh") * nn.relu(x), [(4, 5)]),
    "softmax": (lambda nn, x: nn.softmax(300 * x, 1) + nn.log_softmax(x, dim=-1), [(3, 4, 5)]),
    "layer_norm": (lambda nn, x, *affine: nn.layer_norm(x + 100, (4, 5), *affine), [(3, 4, 5), (4, 5), (4, 5)]),
    "embedding": (lambda nn, table, i: nn.embedding(i, table, padding_idx=-1), [(6, 4)], TOKENS),
    "cross_entropy": (loss(ignore_index=2, label_smoothing=0.1), [(6, 5)], LABELS, WEIGHTS),
    "attention": (attention(), QKV, VISIBLE),
    "silu": (lambda nn, x: nn.silu(x) + nn.silu(500 * x) + nn.silu(x * 0, inplace=True), [(4, 5)]),
    "rms_norm": (lambda nn, x, gain: nn.rms_norm(x, (4, 5), gain), [(3, 4, 5), (4, 5)]),
    "group_norm": (lambda nn, x, *affine: nn.group_norm(x + 10, 2, *affine), [(3, 6, 4, 5), (6,), (6,)]),
    "mse_loss": (lambda nn, x, y: nn.mse_loss(x, y), [(4, 5), (4, 5)]),
    "binary cross entropy": (
        lambda nn, x, y, w: nn.binary_cross_entropy_with_logits(20 * x, y, w, pos_weight=w + 1),
        [(4, 5), (4, 5)],
        WEIGHTS,
    ),
    "conv1d": (lambda nn, *arrays: nn.conv1d(*arrays, 2, 3, 2, groups=2), [(2, 4, 9), (6, 2, 3), (6,)]),
    "conv_transpose2d": (
        lambda nn, *arrays: nn.conv_transpose2d(*arrays, (2, 3), (1, 0), (1, 2), 2, (1, 2)),
        [(2, 4, 3, 4), (4, 3, 3, 2), (6,)],
    ),
    "interpolate": (lambda nn, x: nn.interpolate(nn.interpolate(x, None, 2), (5, 3), mode="bilinear"), [(2, 3, 4, 5)]),
}
OPTIONS = {
    "rms_norm of small numbers": (lambda nn, x: nn.rms_norm(x * 1e-7, [5]) + nn.rms_norm(x, [5], eps=0.5), [(3, 5)]),
    "group_norm of features": (lambda nn, x: nn.group_norm(x, 1, eps=0.1), [(3, 6)]),
    "mse_loss, unreduced": (lambda nn, x, y: nn.mse_loss(x, y, reduction="none"), [(4, 5), (4, 5)]),
    "mse_loss, weighted": (lambda nn, x, y, w: nn.mse_loss(x, y, weight=w), [(5,), (5,)], WEIGHTS),
    "binary cross entropy at 0": (
        lambda nn, x, y: nn.binary_cross_entropy_with_logits(x - x.sum(0), y, reduction="sum"),
        [(1, 5), (1, 5)],
    ),
    "conv1d, same and unbatched": (lambda nn, *arrays: nn.conv1d(*arrays, padding="same"), [(4, 9), (6, 4, 3)]),
    "conv_transpose2d, plain and unbatched": (
        lambda nn, *arrays: nn.conv_transpose2d(*arrays),
        [(4, 3, 4), (4, 3, 3, 2)],
    ),
    "conv_transpose2d past its dilation": (
        lambda nn, *arrays: nn.conv_transpose2d(*arrays, padding=3, output_padding=2, dilation=3),
        [(1, 2, 5, 4), (2, 3, 3, 2)],
    ),
    "linear of a vector": (lambda nn, *arrays: nn.linear(*arrays), [(4,), (5, 4)]),
    "relu at 0": (lambda nn, x: nn.relu(x - x.sum(0)), [(1, 5)]),
    "softmax of a scalar": (lambda nn, x: nn.softmax(x, -1), [()]),
    "layer_norm without weights": (lambda nn, x: nn.layer_norm(x, [5], eps=0.1), [(3, 5)]),
    "batch_norm of features": (lambda nn, x: nn.batch_norm(x, None, None, training=True), [(6, 5)]),
    "batch_norm at inference": (
        lambda nn, x, gain, shift, mean, var: nn.batch_norm(x, mean, var, gain, shift),
        [(2, 5, 3), (5,), (5,)],
        -WEIGHTS,
        WEIGHTS,
    ),
    "dropout of all": (lambda nn, x: nn.dropout(x, 1.0) + nn.dropout(x, training=False), [(3, 4)]),
    "embedding by frequency": (lambda nn, table, i: nn.embedding(i, table, scale_grad_by_freq=True), [(6, 4)], TOKENS),
    "embedding with max_norm": (lambda nn, table, i: nn.embedding(i, table * 1, max_norm=1.5), [(6, 4)], TOKENS),
    "cross_entropy, plain": (loss(), [(6, 5)], LABELS),
    "cross_entropy, summed": (loss(reduction="sum"), [(6, 5)], np.where(LABELS == 2, -100, LABELS)),
    "cross_entropy of one sample": (loss(), [(5,)], np.array(3)),
    "cross_entropy of images": (
        loss(reduction="none", ignore_index=4),
        [(2, 5, 3, 1)],
        LABELS.reshape(2, 3, 1),
        WEIGHTS,
    ),
    "cross_entropy of probabilities": (loss(), [(6, 5), (6, 5)]),
    "cross_entropy of smoothed probabilities": (loss(label_smoothing=0.2), [(2, 5, 3), (2, 5, 3)], WEIGHTS),
    "cross_entropy with masked classes": (
        lambda nn, x, y, mask: nn.cross_entropy(x + mask, y),
        [(6, 6)],
        LABELS,
        np.array([0, 0, 0, 0, 0, -np.inf]),
    ),
    "causal attention": (attention(is_causal=True, scale=0.3), QKV),
    "attention with a learnt bias": (attention(), [*QKV, (3, 1, 5)]),
    "attention with a float mask": (attention(), QKV, np.where(VISIBLE, 0.5, -np.inf)),
    "attention with shared heads": (attention(enable_gqa=True), [(2, 6, 4, 6), (2, 2, 5, 6), (2, 2, 5, 7)]),
    "attention without a batch": (attention(), [(4, 6), (5, 6), (5, 7)]),
}


@pytest.mark.parametrize("case", EACH_LAYER)
def test_each_layer_matches_torch(case, device):
    function, shapes, *fixed = EACH_LAYER[case]
    check(function, normal(*shapes), fixed, device=device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", OPTIONS)
def test_the_options_match_torch(case, dtype):
    function, shapes, *fixed = OPTIONS[case]
    check(function, normal(*shapes, dtype=dtype), [x.astype(dtype) if x.dtype.kind == "f" else x for x in fixed])


IN_PYTHON = "batch_norm binary_cross_entropy_with_logits cross_entropy dropout embedding group_norm interpolate"


@pytest.mark.parametrize("name", [*IN_PYTHON.split(), "layer_norm", "mse_loss", "relu", "rms_norm", "silu"])
def test_signatures_are_torchs(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (nn, pytest.importorskip("torch").nn.functional)
    )
    assert ours == theirs


def test_one_graph_serves_every_batch_and_length():
    def model(nn, table, weight, tokens):
        x = nn.layer_norm(nn.embedding(tokens, table), (4,))
        logits = nn.linear(nn.scaled_dot_product_attention(x, x, x, is_causal=True), weight).swapaxes(1, 2)
        return nn.cross_entropy(nn.batch_norm(logits, None, None, training=True), tokens)

    step, rng = rt.jit(with_gradients(model)), np.random.default_rng(0)
    for shape in [(2, 3), (5, 7), (3, 9), (8, 5)]:
        check_step(step, model, normal((6, 4), (6, 4)), [rng.integers(6, size=shape)])
    assert step.cache_info().traces == 2


def test_a_layer_returns_the_kind_of_array_that_it_is_given(xp):
    x, weight = (xp.asarray(array) for array in normal((2, 3, 4, 4), (2, 3, 2, 2)))
    for layer in (nn.relu, nn.dropout, lambda x: nn.conv2d(x, weight), lambda x: nn.linear(x, x[0, 0])):
        result = layer(x)
        assert type(result) is xp.ndarray and result.flags.c_contiguous
        assert type(layer(rt.asarray(x))) is rt.Tensor
    assert type(nn.cross_entropy(np.zeros((6, 5), np.float32), LABELS)) is np.float32


def test_half_precision_is_computed_in_float32():
    x, weight = normal((2, 3, 40, 40), (2, 3, 2, 2), dtype=np.float16)
    for layer in (
        nn.gelu,
        nn.softmax,
        lambda x: nn.layer_norm(x, 40),
        lambda x: nn.avg_pool2d(nn.conv2d(x, weight), 1),
    ):
        np.testing.assert_array_equal(layer(x), layer(x.astype(np.float32)).astype(np.float16), strict=True)


@pytest.mark.parametrize("wrap", [rt.jit, lambda step: step], ids=["jit", "eager"])
def test_running_statistics_move_in_place_once_a_call(wrap, device):
    torch = pytest.importorskip("torch")
    expected = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    running = to_device([np.zeros(3), np.ones(3)], device)
    step = wrap(rt.grad(lambda x, momentum: nn.batch_norm(x, *running, training=True, momentum=momentum).sum()))
    for seed, momentum in enumerate([0.1, 0.3, 0.5]):
        (x,) = normal((4, 3, 2, 5), seed=seed)
        step(to_device(x, device), momentum)
        torch.nn.functional.batch_norm(torch.tensor(x), *expected, training=True, momentum=momentum)
    for actual, wanted in zip(to_host(running), expected, strict=True):
        assert_close(actual, wanted.numpy())


def test_dropout_draws_afresh_and_its_gradient_has_the_same_mask(device):
    step = rt.jit(with_gradients(lambda nn, x: nn.dropout(x, 0.25)))
    ones = to_device(np.ones(4000, np.float32), device)
    rt.random.seed(0)
    (first, gradient), (second, _) = (to_host(step(ones, [ones], [])) for _ in range(2))
    assert set(first) == {0, np.float32(4 / 3)} and 900 < (first == 0).sum() < 1100
    assert (first == gradient).all() and (first != second).any()
    rt.random.seed(0)
    assert (to_host(nn.dropout(ones, 0.25)) == first).all()


def test_attention_drops_whole_weights():
    rt.random.seed(0)
    weights = nn.scaled_dot_product_attention(np.zeros((500, 2)), np.zeros((4, 2)), np.eye(4), dropout_p=0.5)
    assert set(weights.flat) == {0, 0.5} and 0.45 < (weights == 0).mean() < 0.55


def test_writes_in_place():
    x, table = np.array([-1.0, 2.0]), np.array([[3.0, 4.0], [6.0, 8.0]])
    assert nn.relu(x, inplace=True) is x and x.tolist() == [0, 2]
    nn.embedding(np.array([1]), table, max_norm=1.0)
    np.testing.assert_allclose(table, [[3, 4], [0.6, 0.8]], rtol=1e-6)


@pytest.mark.parametrize(("bad", "message"), [(5, "5 is out of range for size 5"), (-1, "is negative")])
def test_an_index_out_of_range_is_refused(bad, message):
    table, indices = np.zeros((5, 5)), np.array([0, 1, bad, 2, 3])
    for wrap in (rt.jit, lambda layer: layer):
        with pytest.raises(IndexError, match=f"embedding: the index {message}"):
            wrap(nn.embedding)(indices, table)
        with pytest.raises(IndexError, match=f"cross_entropy: the target {message}"):
            wrap(nn.cross_entropy)(table, indices)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.linear(x, x.T), ValueError, r"shape \(6, 5\) does not fit a weight of shape \(5, 6\)"),
        (lambda x: nn.linear(x, x, x[0]), ValueError, r"bias must have shape \(6,\), not \(5,\)"),
        (lambda x: nn.layer_norm(x, (6,)), ValueError, r"does not end in normalized_shape \(6,\)"),
        (lambda x: nn.layer_norm(x, (5,), x), ValueError, r"weight must have shape \(5,\)"),
        (lambda x: nn.batch_norm(x, None, None), ValueError, "needs running_mean and running_var"),
        (lambda x: nn.batch_norm(x, x[:, 0], x[0]), ValueError, r"running_mean must have shape \(5,\)"),
        (lambda x: nn.batch_norm(x[:1], None, None, training=True), ValueError, "more than one value"),
        (lambda x: nn.batch_norm(x, LABELS[:5], x[0], training=True), TypeError, "floating-point arrays"),
        (lambda x: nn.dropout(x, 1.5), ValueError, "between 0 and 1, not 1.5"),
        (lambda x: nn.group_norm(x, 2), ValueError, r"num_groups=2 must divide axis 1 of the input \(6, 5\)"),
        (lambda x: nn.mse_loss(x[:, :1], x[:, 0]), ValueError, r"target \(6,\) does not broadcast to .* \(6, 1\)"),
        (lambda x: nn.binary_cross_entropy_with_logits(x, x[0]), ValueError, r"target must have shape \(6, 5\)"),
        (lambda x: nn.conv1d(x[0], x[None]), ValueError, r"shaped \(N, C, L\) or \(C, L\)"),
        (lambda x: nn.conv_transpose2d(x[None], x[None, None], output_padding=1), ValueError, "output_padding"),
        (lambda x: nn.gelu(x, "fast"), ValueError, "'none' or 'tanh'"),
        (lambda x: nn.softmax(x, 2), np.exceptions.AxisError, "axis 2"),
        (lambda x: nn.softmax(x * 1j, 0), TypeError, "real numbers"),
        (lambda x: nn.embedding(x, x), TypeError, "must hold integers"),
        (lambda x: nn.embedding(LABELS, x, 6), ValueError, "padding_idx=6"),
        (lambda x: nn.cross_entropy(x, LABELS[:4]), ValueError, r"indices of shape \(6,\).*not int64 of shape \(4,\)"),
        (lambda x: nn.cross_entropy(x, x[:, 0]), ValueError, r"not float64 of shape \(6,\)"),
        (lambda x: nn.cross_entropy(x, x, ignore_index=1), ValueError, "ignore_index needs class indices"),
        (lambda x: nn.cross_entropy(x, x, reduction="max"), ValueError, "reduction must be"),
        (lambda x: nn.scaled_dot_product_attention(x, x.T, x), ValueError, r"not \(6, 5\), \(5, 6\) and \(6, 5\)"),
        (lambda x: nn.scaled_dot_product_attention(x, x, x, x), ValueError, r"does not broadcast to \(6, 6\)"),
        (lambda x: nn.scaled_dot_product_attention(x, x, x, LABELS), TypeError, "boolean or floating-point"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((6, 5)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("rank", range(1, 5))
def test_softmax_is_by_default_over_the_last_axis(name, rank):
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5)[:rank])
    np.testing.assert_allclose(getattr(rt.nn, name)(x), getattr(scipy.special, name)(x, -1))


def test_labels_and_numbers_do_not_widen_a_loss():
    x = np.float32([0, 1])
    for loss in (nn.mse_loss, partial(nn.binary_cross_entropy_with_logits, pos_weight=2.0)):
        np.testing.assert_array_equal(loss(x, np.array([1, 0])), loss(x, x[::-1]), strict=True)

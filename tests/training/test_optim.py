"""`rt.optim` against PyTorch, with and without `jit`."""

import copy
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import opruntime as rt
from opruntime import trees
from support.arrays import to_device, to_host

Layer = namedtuple("Layer", "w b")

SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.05}),
]
plain_and_jitted = pytest.mark.parametrize("transform", [lambda f: f, rt.jit], ids=["plain", "jit"])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def random_tree(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    w, b, gain = (rng.standard_normal(shape).astype(dtype) for shape in [(5, 3), 3, ()])
    return {"layers": [Layer(w, b)], "gain": gain}


def assert_trees_close(found, wanted, tolerance=1e-5):
    for a, b in zip(trees.leaves(to_host(found)), trees.leaves(wanted), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def torch_parameters(torch, tree):
    return [torch.tensor(leaf, requires_grad=True) for leaf in trees.leaves(tree)]


def give_gradients(torch, parameters, tree):
    for parameter, gradient in zip(parameters, trees.leaves(tree), strict=True):
        parameter.grad = torch.tensor(gradient)


def update(optimizer, params, grads):
    optimizer.update(params, grads)


@plain_and_jitted
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_optimisers_match_pytorch(torch, device, transform, name, settings):
    dtype, tolerance = (np.float64, 1e-12) if device == "cpu" else (np.float32, 1e-5)
    params, theirs = to_device(random_tree(0, dtype), device), torch_parameters(torch, random_tree(0, dtype))
    ours, reference = getattr(rt.optim, name)(params, **settings), getattr(torch.optim, name)(theirs, **settings)
    step = transform(update)
    for seed in range(1, 7):
        step(ours, params, to_device(random_tree(seed, dtype), device))
        give_gradients(torch, theirs, random_tree(seed, dtype))
        reference.step()
    assert_trees_close(params, [p.detach().numpy() for p in theirs], tolerance)
    assert int(ours.step_count) == 6
    assert type(ours.lr) is type(ours.step_count) is type(params["gain"])


@plain_and_jitted
@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_pytorch(torch, device, transform, max_norm):
    theirs = torch_parameters(torch, random_tree(0))
    give_gradients(torch, theirs, random_tree(1))
    norm = torch.nn.utils.clip_grad_norm_(theirs, max_norm)
    clip = transform(lambda grads: (rt.optim.clip_by_global_norm(grads, max_norm), rt.optim.global_norm(grads)))
    assert_trees_close(clip(to_device(random_tree(1), device)), [*(p.grad.numpy() for p in theirs), norm.numpy()])


def test_schedules_match_pytorch(torch):
    schedulers = torch.optim.lr_scheduler
    cases = [
        (rt.optim.linear_schedule(0.5, 6, final=0.1), lambda o: schedulers.LinearLR(o, 1.0, 0.2, 6)),
        (rt.optim.cosine_schedule(0.5, 9, final=0.1), lambda o: schedulers.CosineAnnealingLR(o, 9, 0.1)),
        (rt.optim.step_schedule(0.5, 3, gamma=0.4), lambda o: schedulers.StepLR(o, 3, 0.4)),
        (rt.optim.exponential_schedule(0.5, 0.9), lambda o: schedulers.ExponentialLR(o, 0.9)),
        (rt.optim.warmup_schedule(0.5, 4), lambda o: schedulers.LinearLR(o, 0.25, 1.0, 3)),
        (
            rt.optim.warmup_schedule(rt.optim.cosine_schedule(0.5, 6), 4),
            lambda o: schedulers.SequentialLR(
                o, [schedulers.LinearLR(o, 0.25, 1.0, 3), schedulers.CosineAnnealingLR(o, 6)], [4]
            ),
        ),
    ]
    for schedule, scheduler_for in cases:
        reference = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
        scheduler, w, step = scheduler_for(reference), np.zeros(1), rt.jit(update)
        optimizer, travelled = rt.optim.SGD(w, schedule), 0
        for count in range(10):
            step(optimizer, w, np.ones(1))
            (rate,) = scheduler.get_last_lr()
            travelled += rate
            assert [optimizer.lr, schedule(count), -w[0]] == pytest.approx([rate, rate, travelled])
            reference.step(), scheduler.step()
        assert step.cache_info().traces == 1


@plain_and_jitted
def test_loss_scaling_matches_pytorch(torch, device, transform):
    settings = {"init_scale": 8.0, "growth_interval": 2}
    params, theirs = to_device(random_tree(0), device), torch_parameters(torch, random_tree(0))
    optimizer, scaler = rt.optim.Adam(params, 0.1), rt.optim.LossScaler(params, **settings)
    reference, their_scaler = torch.optim.Adam(theirs, 0.1), torch.amp.GradScaler("cpu", **settings)

    def loss(leaves, weight):
        return sum((leaf * leaf).sum() for leaf in leaves) * weight

    @transform
    def step(weight):
        value, grads = scaler.value_and_grad(lambda p: loss(trees.leaves(p), weight))(params)
        return value, scaler.update(optimizer, params, grads)

    for weight in [1, 2, np.inf, 1, np.nan, 3, 1, 2]:
        with np.errstate(invalid="ignore"):
            value, was_taken = step(to_device(np.array(weight, np.float32), device))
        reference.zero_grad()
        their_value = loss(theirs, weight)
        their_scaler.scale(their_value).backward()
        their_scaler.step(reference), their_scaler.update()
        np.testing.assert_allclose(to_host(value), their_value.item(), 1e-5)
        assert (bool(was_taken), float(scaler.scale)) == (np.isfinite(weight), their_scaler.get_scale())
    assert_trees_close(params, [p.detach().numpy() for p in theirs])
    assert int(optimizer.step_count) == 6
    if transform is rt.jit:
        assert not any(node.is_host for node in step.graph(np.float32(1)).execution_order)


def test_loss_scaling_saves_gradients_that_float16_would_lose():
    def loss(w):
        return (w * np.float16(1e-4)).astype(np.float32).sum() * 1e-5

    w = np.ones(4, np.float16)
    assert not rt.grad(loss)(w).any()
    np.testing.assert_allclose(rt.optim.LossScaler(w).value_and_grad(loss)(w)[1], 1e-9, 1e-2)


def test_half_precision_parameters_have_single_precision_averages():
    w = np.ones(3, np.float16)
    optimizer = rt.optim.Adam(w, 0.25)
    rt.jit(update)(optimizer, w, np.array([0, 1e-4, -1e4], np.float16))
    assert optimizer.mean_square.dtype == np.float32
    assert w.tolist() == [1, 0.75, 1.25]


@plain_and_jitted
@pytest.mark.parametrize(("name", "settings"), SETTINGS[1:])
def test_a_parameter_counts_only_its_own_updates(torch, device, transform, name, settings):
    params, theirs = to_device(random_tree(0), device), torch_parameters(torch, random_tree(0))
    ours, reference = getattr(rt.optim, name)(params, **settings), getattr(torch.optim, name)(theirs, **settings)
    step = transform(lambda grads, flag: ours.update(params, grads, where=flag))
    for seed in range(1, 20):
        grads, is_taken = to_device(random_tree(seed), device), seed % 7 != 0
        give_gradients(torch, theirs, random_tree(seed))
        if seed < 12 or seed == 15:
            grads["layers"] = theirs[0].grad = theirs[1].grad = None
        step(grads, to_device(np.array(is_taken), device))
        if is_taken:
            reference.step()
    assert_trees_close(params, [p.detach().numpy() for p in theirs])


@plain_and_jitted
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_half_precision_weights_follow_single_precision_ones(device, transform, dtype, name):
    params = to_device({"half": np.ones(2, dtype), "single": np.ones(2, np.float32)}, device)
    grads, step = copy.deepcopy(params), transform(update)
    optimizer = getattr(rt.optim, name)(params, 1e-4)
    for _ in range(100):
        step(optimizer, params, grads)
    found = to_host(params)
    np.testing.assert_allclose(found["single"], 0.99, 1e-3)
    np.testing.assert_array_equal(found["half"], found["single"].astype(dtype), strict=True)
    assert optimizer.master["single"] is None


@plain_and_jitted
def test_a_weight_that_the_user_overwrites_outranks_its_master_copy(transform):
    w, step = np.ones(2, np.float16), transform(update)
    optimizer = rt.optim.SGD(w, 1e-4)
    step(optimizer, w, np.ones(2))
    w[0] = 0
    step(optimizer, w, np.ones(2))
    np.testing.assert_allclose(optimizer.master, [-1e-4, 1 - 2e-4], 1e-6)


def test_all_parameters_share_a_launch(device):
    params = to_device({index: np.ones((index + 2, 40), np.float32) for index in range(8)}, device)
    optimizer = rt.optim.AdamW(params, rt.optim.cosine_schedule(0.1, 10))
    graph = rt.jit(update).graph(optimizer, params, copy.deepcopy(params))
    assert len(graph.execution_order) <= 3  # the rate, the bias corrections, then the arrays
    assert graph.arena_size < 1024


def test_a_new_rate_needs_no_new_trace():
    w, step = np.zeros(1), rt.jit(update)
    optimizer = rt.optim.SGD(w, 1.0)
    step(optimizer, w, np.ones(1))
    optimizer.lr[...] = 0.5
    step(optimizer, w, np.ones(1))
    assert (w[0], step.cache_info().traces) == (-1.5, 1)
    optimizer.lr = 0.25
    step(optimizer, w, np.ones(1))
    assert w[0] == -1.75


@plain_and_jitted
def test_frozen_parts_other_leaves_and_tensors(transform):
    params = {"a": rt.asarray(np.ones(2)), "frozen": [rt.asarray(np.ones(2))], "ids": np.arange(2), "bias": None}
    optimizer = rt.optim.AdamW(params, 0.5, weight_decay=1)
    transform(update)(optimizer, params, {"a": np.ones(2), "frozen": None})
    np.testing.assert_allclose(params["a"], 0, atol=1e-7)
    assert params["frozen"][0].tolist() == [1, 1]


@plain_and_jitted
def test_gradients_that_do_not_fit_are_all_listed_and_change_nothing(transform):
    params = {name: np.ones(3) for name in "abc"}
    optimizer = rt.optim.Adam(params)
    with pytest.raises(ValueError, match=r"(?s)\['d'\] belongs to no.*\['b'\] has shape \(1,\).*\['c'\] is missing"):
        transform(update)(optimizer, params, {"a": np.ones(3), "b": np.ones(1), "d": np.ones(3)})
    with pytest.raises(ValueError, match="made for other parameters"):
        transform(update)(optimizer, [np.ones(3)], [np.ones(3)])
    assert (params["a"] == 1).all()
    assert optimizer.step_count == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: rt.optim.SGD(w, -1), ValueError, "lr must be"),
        (lambda w: rt.optim.SGD(w, nesterov=True), ValueError, "with nesterov"),
        (lambda w: rt.optim.Adam(w, betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: rt.optim.Adam(1e-3), ValueError, "no floating-point"),
        (lambda w: rt.optim.Adam([w, w]), ValueError, r"params\[0\] and params\[1\] are one array"),
        (lambda w: rt.optim.Adam([w, np.float32(1)]), TypeError, "in place"),
        (lambda w: rt.optim.cosine_schedule(0.1, 0), ValueError, "steps"),
        (lambda w: rt.optim.clip_by_global_norm(w, -1), ValueError, "max_norm"),
        (lambda w: rt.optim.LossScaler(w, backoff_factor=2), ValueError, "backoff_factor"),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(2))


@pytest.mark.filterwarnings("error")
def test_an_overflow_raises_no_warning_without_jit():
    params = {"w": np.ones(2, np.float32)}
    grads = rt.optim.clip_by_global_norm({"w": np.float32([np.inf, 1e30])}, 1.0)
    assert not rt.optim.LossScaler(params).update(rt.optim.Adam(params), params, grads)


@pytest.mark.parametrize("count", [2**24, 2**31 - 1, 2**32, 2**53])
def test_counts_stay_exact_in_a_long_run(count):
    params = {"w": np.zeros(2, np.float32)}
    optimizer = rt.optim.Adam(params, rt.optim.cosine_schedule(0.2, 2 * count))
    optimizer.step_count[...] = count
    rt.jit(optimizer.update)(params, {"w": np.ones(2, np.float32)})
    assert (int(optimizer.step_count), float(optimizer.lr)) == (count + 1, pytest.approx(0.1, 1e-12))
    np.testing.assert_allclose(params["w"], -0.1 * 0.1 / 0.001**0.5, 1e-5)

"""`interpolate` against PyTorch."""

import itertools

import numpy as np
import pytest

import opruntime as rt
from opruntime import nn
from support.arrays import to_host
from support.layers import check, check_step, normal, with_gradients

MODES = [
    *[(rank, {"mode": mode}) for rank in (1, 2, 3) for mode in ("nearest", "nearest-exact", "area")],
    *[
        (rank, {"mode": mode, "align_corners": aligned})
        for rank, mode in [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")]
        for aligned in (False, True)
    ],
    *[(2, {"mode": mode, "antialias": True}) for mode in ("bilinear", "bicubic", "lanczos")],
    (2, {"mode": "bilinear", "antialias": True, "align_corners": True}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rank", "options"), MODES, ids=str)
def test_each_mode_matches_torch(rank, options, dtype):
    for how in [
        {"size": (11, 3, 1)[:rank]},
        {"size": 2},
        {"scale_factor": 2},
        {"scale_factor": (1.7, 0.6, 1)[:rank]},
        {"scale_factor": 1.7, "recompute_scale_factor": True},
    ]:
        check(
            lambda nn, x, how=how: nn.interpolate(x, **how, **options), normal((2, 2, 7, 6, 4)[: rank + 2], dtype=dtype)
        )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_places_on_a_border_go_to_torchs_side(mode):
    """Of images. PyTorch's kernels for other ranks settle a few of these ties otherwise."""
    torch = pytest.importorskip("torch")
    ours = rt.jit(lambda x, y: nn.interpolate(x, y.shape, mode=mode), dynamic=True)
    for old, new in itertools.product(range(2, 50), repeat=2):
        x = np.arange(old, dtype=np.float32).reshape(1, 1, old, 1)
        wanted = torch.nn.functional.interpolate(torch.tensor(x), (new, 1), mode=mode)
        assert ours(x, np.empty((new, 1))).tolist() == wanted.tolist(), (old, new)


def test_one_graph_serves_every_size():
    def model(nn, x):
        return nn.interpolate(nn.interpolate(x, scale_factor=2, mode="bilinear"), x.shape[2:], mode="bicubic")

    step = rt.jit(with_gradients(model))
    for shape in [(2, 2, 3, 4), (3, 2, 5, 7), (4, 2, 9, 6), (5, 2, 4, 8)]:
        check_step(step, model, normal(shape))
    assert step.cache_info().traces == 2


def test_without_jit_and_of_integers(xp):
    x = xp.asarray(np.uint8([[[1, 3]]]))
    np.testing.assert_array_equal(to_host(nn.interpolate(x, 4)), np.uint8([[[1, 1, 3, 3]]]), strict=True)
    assert nn.interpolate(x, 4, mode="linear").tolist() == [[[1, 1.5, 2.5, 3]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either size"),
        ({"size": 2, "scale_factor": 2}, "either size"),
        ({"size": 2.0}, "integers"),
        ({"size": (2,)}, "needs 2 sizes"),
        ({"scale_factor": 0.1}, r"cannot resize \(3, 4\) to \(0, 0\)"),
        ({"size": 2, "mode": "cubic"}, "one of nearest"),
        ({"size": 2, "mode": "linear"}, "1 more axes"),
        ({"size": 2, "align_corners": False}, "no meaning"),
        ({"size": 2, "antialias": True}, "antialias is for"),
        ({"size": 2, "mode": "lanczos"}, "needs antialias"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.interpolate(np.zeros((1, 1, 3, 4)), **options)

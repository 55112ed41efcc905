import numpy as np
import pytest

import opruntime as rt
from opruntime.nn import sliding
from support.layers import check, normal

WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (3, 2), "stride": (1, 3), "padding": (1, 0)},
    {"kernel_size": 3, "stride": 2, "ceil_mode": True},
    {"kernel_size": 2, "stride": (2, 3), "padding": 1, "ceil_mode": True},  # a last window would start in the padding
    {"kernel_size": (8, 3), "stride": 3, "ceil_mode": True},  # the only window hangs over the edge
]


@pytest.mark.parametrize("options", [*WINDOWS, {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": (2, 3)}])
def test_max_pool2d_matches_torch(options, device):
    (x,) = normal((2, 11, 7, 8), dtype=np.float32)
    check(lambda nn, x: nn.max_pool2d(x, **options), [x.round()], device=device)  # rounding makes ties


@pytest.mark.parametrize("more", [{}, {"count_include_pad": False}, {"divisor_override": 5}])
@pytest.mark.parametrize("options", WINDOWS)
def test_avg_pool2d_matches_torch(options, more):
    check(lambda nn, x: nn.avg_pool2d(x, **options, **more), normal((2, 11, 7, 8)))


def test_pooling_of_one_image(device):
    check(lambda nn, x: nn.avg_pool2d(nn.max_pool2d(x, 2), 3, 2, 1, True, False), normal((3, 12, 9)), device=device)


def test_pooling_of_volumes(device):
    options = {"strides": (1, 2, 2), "pads": [(1, 1)] * 3, "dilations": (1, 1, 1)}
    check(
        lambda nn, x: sliding.average_pool(sliding.max_pool(x, (2, 3, 2), **options), (3, 3, 2), **options),
        normal((2, 3, 4, 7, 6)),
        device=device,
        reference=lambda nn, x: nn.avg_pool3d(
            nn.max_pool3d(x, (2, 3, 2), (1, 2, 2), 1), (3, 3, 2), (1, 2, 2), 1, False, False
        ),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_maxima_and_their_indices(dtype, xp):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).integers(0, 9, (2, 9, 6, 7)).astype(dtype)
    if dtype is np.float32:
        x[x == 0], x[0, 0] = np.nan, -np.inf
    if dtype is np.int64:
        x -= 2**60
    expected = torch.nn.functional.max_pool2d(torch.tensor(x), 3, 2, 1, return_indices=True)
    for actual, wanted in zip(rt.nn.max_pool2d(xp.asarray(x), 3, 2, 1, return_indices=True), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(rt.asarray(actual, "cpu")), wanted.numpy(), strict=True)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 6}, r"spans \(6, 6\)"),
        ({"kernel_size": 0, "stride": 1}, "kernel size must be 2 positive integers"),
        ({"kernel_size": 3, "padding": 2}, "at most half the kernel size"),
    ],
)
def test_bad_windows_are_named(name, options, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        getattr(rt.nn, name)(np.zeros((1, 1, 5, 5)), **options)

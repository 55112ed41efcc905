"""`f.profile`: its table, its trace file, and that it changes nothing."""

import json

import numpy as np
import pytest

import opruntime as rt


@rt.jit
def step(w, x):
    hidden = x @ w
    w *= 0.5
    return np.tanh(hidden).sum()


def test_each_kernel_has_its_work_and_its_line(xp, tmp_path):
    w, x = xp.ones((20, 30), np.float32), xp.ones((10, 20), np.float32)
    profile = step.profile(w, x)
    assert (w == 1).all()

    product = next(kernel for kernel in profile.kernels if kernel.op == "matmul")
    assert (product.flops, product.bytes) == (2 * 10 * 20 * 30, 4 * (200 + 600 + 300))
    assert product.source == f"{__file__}:13"
    assert product.gflops == pytest.approx(product.flops / product.seconds / 1e9)
    assert "test_profile.py:13" in str(profile)

    profile.save_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_bytes())["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [(kernel.op, "X") for kernel in profile.kernels]
    assert events[1]["ts"] == events[0]["dur"]


def test_a_convolution_and_its_gradients_do_equal_work():
    gradient = rt.jit(rt.grad(lambda x, w: np.sin(rt.nn.conv2d(x, w)).sum(), argnums=(0, 1)))
    kernels = gradient.profile(np.ones((2, 3, 6, 6)), np.ones((5, 3, 3, 3))).kernels
    assert [kernel.flops for kernel in kernels if kernel.op.startswith("conv")] == [2 * (2 * 5 * 4 * 4) * 27] * 3

"""An op with its own kernels and gradient, inside a jitted step.

python examples/custom_op.py [cpu|cuda]
"""

import sys

import numpy as np

import opruntime as rt

HUBER = """
extern "C" __global__ void huber(const float* error, float* loss, long long count) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i >= count) return;
    float size = fabsf(error[i]);
    loss[i] = size < 1 ? size * size / 2 : size - 0.5f;
}
"""


def huber_shape(error):
    if error.dtype != np.float32:
        raise TypeError(f"the kernel takes float32, not {error.dtype}")
    return error.shape, error.dtype


def huber_on_cpu(error):
    size = np.abs(error)
    return np.where(size < 1, size * size / 2, size - 0.5)


def huber_gradient(cotangent, loss, error):
    return cotangent * np.clip(error, -1, 1)


huber = rt.define_op("huber", huber_shape, cpu=huber_on_cpu, cuda=HUBER, gradient=huber_gradient)


def step(w, x, y):
    loss, gradient = rt.value_and_grad(lambda w: huber(x @ w - y).mean())(w)
    w -= 0.5 * gradient
    return loss


def train(device):
    x = np.random.default_rng(0).standard_normal((64, 3), np.float32)
    w, y = np.zeros(3, np.float32), x @ np.float32([1, -2, 3])
    jitted = rt.jit(step, device=device)
    return [float(jitted(w, x, y)) for _ in range(20)]


if __name__ == "__main__":
    losses = train(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.6f}")

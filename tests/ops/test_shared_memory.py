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
    assert jitted.cache_info().traces == 1

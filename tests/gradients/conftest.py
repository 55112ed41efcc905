import pytest

import opruntime as rt


@pytest.fixture(params=["eager", "jitted"])
def mode(request):
    """A decorator that leaves a function as it is, and then `rt.jit`."""
    return rt.jit if request.param == "jitted" else lambda function: function


@pytest.fixture(params=["eager", "strict"])
def strictly(request):
    """As `mode`, but a jitted function must be one graph."""
    return (lambda function: rt.jit(function, strict=True)) if request.param == "strict" else lambda function: function

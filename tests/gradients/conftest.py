import pytest

import opruntime as rt


@pytest.fixture(params=["eager", "jitted"])
def mode(request):
    """A decorator that leaves a function as it is, and then `rt.jit`."""
    return rt.jit if request.param == "jitted" else lambda function: function

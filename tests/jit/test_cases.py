"""Every case sees under `jit` what it sees without."""

import pytest

import opruntime as rt
from jit import escape_cases, everyday_python, memory_cases, state_cases
from support.outcomes import cases_in, check_case

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as plain Python")


@pytest.mark.parametrize("case", cases_in(state_cases) + cases_in(escape_cases) + cases_in(memory_cases))
@pytest.mark.parametrize("dynamic", [None, True, False])
def test_case(case, dynamic):
    check_case(case, rt.jit(dynamic=dynamic))


@pytest.mark.parametrize("case", cases_in(memory_cases))
def test_case_on_the_gpu(case, cuda):
    check_case(case, rt.jit(device="cuda"))


@pytest.mark.parametrize("case", cases_in(everyday_python))
def test_everyday_python_replays(case, device):
    (step,) = check_case(case, rt.jit(device=device, strict=True))
    assert step.cache_info().hits >= everyday_python.CALLS - 8

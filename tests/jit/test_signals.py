"""An exception from a signal handler reaches the caller, and leaves what the plain function could have left."""

import gc
import inspect
import itertools
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt

X = np.ones(3)
WEAK = ("weakref", "_weakrefset")  # the modules of the weak containers' callbacks


@pytest.fixture(autouse=True)
def no_collections():
    """One may come at any allocation, and Python itself drops what is raised in the callbacks that it runs."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=[KeyboardInterrupt, TimeoutError])
def error(request):
    """What SIGVTALRM now raises. SIGALRM may belong to the test runner."""

    def handler(number, frame):
        raise request.param

    before = signal.signal(signal.SIGVTALRM, handler)
    yield request.param
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def one_block(state, x):
    state.t += 1
    state.w += x
    state.noise = state.rng.normal(size=3)
    state.done += 1


def several_blocks(state, x):
    state.t += 1
    if x.sum() > 0:
        state.w += x
    state.noise = state.rng.normal(size=3)
    state.text = f"{state.w[0]}"
    state.done += 1


def fresh_state():
    return SimpleNamespace(t=0, w=np.zeros(3), rng=np.random.default_rng(0), done=0)


def progress(state):
    """How often each of the step's four effects has happened."""
    rng, draws = np.random.default_rng(0), 0
    while rng.bit_generator.state != state.rng.bit_generator.state:
        draws += len(rng.normal(size=3)) // 3
    return [state.t, state.w[0], draws, state.done]


def assert_is_a_prefix(state):
    counts = progress(state)
    assert counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1


def signal_at_call(index, also=None):
    """Signal as the process enters its Python function of that number. The list says whether it has."""
    calls, sent = itertools.count(), []

    def profile(frame, event, argument):
        # Python itself drops what is raised in a finaliser.
        may_finalise = frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_globals.get("__name__") in WEAK
        if event in ("call", also) and not may_finalise and next(calls) == index:
            sys.setprofile(None)
            sent.append(frame.f_code.co_qualname)
            signal.raise_signal(signal.SIGVTALRM)

    sys.setprofile(profile)
    return sent


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("earlier_calls", "replay"), [(0, True), (1, True), (4, True), (4, False)])
@pytest.mark.parametrize("step", [one_block, several_blocks])
def test_at_any_moment_of_a_trace_or_a_run(step, earlier_calls, replay, error):
    rt.jit(step)(fresh_state(), X)  # loads what a first trace loads
    for index in itertools.accumulate(itertools.count(), lambda index, _: index + 1 + index // 8):
        f, state, raised = rt.jit(step, replay=replay), fresh_state(), []
        for _ in range(earlier_calls):
            f(state, X)
        sent = signal_at_call(index)
        try:
            f(state, X)
        except error:
            raised = sent
        finally:
            sys.setprofile(None)
        if not sent:
            break
        assert raised, f"lost in {sent}"
        assert_is_a_prefix(state)
        state = fresh_state()
        for _ in range(6):
            f(state, X)
        assert progress(state) == [6] * 4 and f.cache_info().hits >= 3
    assert index > 0 or earlier_calls > 1  # a replay may enter no Python function


def test_at_every_call_of_a_walk_in_python(error):
    def step(state, x):
        one_block(state, x)
        state.last[...] = np.sort(state.w)

    f = rt.jit(step, replay=False)
    for index in itertools.count(-3):
        state = fresh_state()
        state.last, sent = np.zeros(3), [None] if index < 0 else signal_at_call(index, "c_return")
        try:
            f(state, X)
        except error:
            assert sent
        else:
            assert index < 0 or not sent
        finally:
            sys.setprofile(None)
        assert_is_a_prefix(state)
        assert state.last[0] <= state.done
        if not sent:
            break
    assert index > 3 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("step", [one_block, several_blocks])
def test_from_a_timer_in_a_run_of_replays(step, error):
    f, state = rt.jit(step), fresh_state()
    for _ in range(4):
        f(state, X)
    for _ in range(40):
        state = fresh_state()
        with pytest.raises(error):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            for _ in range(1_000_000):
                f(state, X)
        assert_is_a_prefix(state)


def test_ctrl_c_ends_an_eager_gradient_wholly():
    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_qualname == "GradientTape.__exit__":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        rt.grad(np.sum)(X)
    assert type(rt.grad(np.sum)(X)) is np.ndarray

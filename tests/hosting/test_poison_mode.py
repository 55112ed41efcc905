"""The poisoned arena catches the faults that it is there for."""

from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends._arguments import PackedArguments
from opruntime.ir.kernel import Ref
from support import poison


@pytest.fixture
def graph(monkeypatch):
    poison.install(monkeypatch)
    return rt.jit(lambda x: np.exp(x) @ x).graph(np.zeros((4, 4)))


def test_a_sound_graph_passes(graph):
    assert not rt.Executor(graph).run(np.zeros((4, 4)))[0].any()


def test_a_read_of_unwritten_memory_shows(graph):
    graph.execution_order[0].runtime_info = SimpleNamespace(work_size=0)
    assert np.isnan(rt.Executor(graph).run(np.zeros((4, 4)))[0]).all()


def test_a_write_past_the_end_fails(graph):
    node = graph.execution_order[0]
    ((function, words),) = node.kernel.launches
    target = node.spec.outputs[0].buffer
    shifted = [w._replace(offset=1) if isinstance(w, Ref) and w.buffer is target else w for w in words]
    node.runtime_info = SimpleNamespace(work_size=1, launches=[(function, PackedArguments(shifted, graph.plan.sizes))])
    with pytest.raises(AssertionError, match="overran"):
        rt.Executor(graph).run(np.zeros((4, 4)))

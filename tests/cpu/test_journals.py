"""A run that fails puts back what it overwrote, however that lies in memory."""

import numpy as np
import pytest

import opruntime as rt

PARTS = [np.s_[2:5, 1::2, ::-3], np.s_[[5, 9], :, 1:4], np.s_[[5, 9], [1, 2]], np.s_[1:, ::2, 1:3]]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("part", PARTS, ids=["slices", "one index", "two indices", "saved whole"])
def test_a_failed_run_restores_a_strided_part(part, order):
    def step(x, i):
        x[part] = -1
        return x.sum(1).cumsum(0)[i + (x.min() > 0)]

    before = np.arange(1.0, 180_001).reshape(3000, 6, 10)
    x = before.transpose(order).copy().transpose(np.argsort(order))
    graph = rt.jit(step, strict=True).graph(x, np.array([1]))
    assert "save" in [node.op for node in graph.execution_order]
    with pytest.raises(IndexError):
        rt.Executor(graph).run(x, np.array([3000]))
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_failed_run_restores_what_a_loop_over_nothing_wrote(dynamic):
    def step(count, x, row):
        total = np.float64(0)
        for turn in range(41):
            y = -x[None]
            y[row % 2] = x
            total = total + y.sum()
            row = turn % 2
            count += 1
        return total

    with pytest.raises(IndexError):
        rt.jit(step, dynamic=dynamic)(count := np.array(0), np.ones((3, 0)), 2)
    assert count == 2

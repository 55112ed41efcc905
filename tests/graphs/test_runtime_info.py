"""What is launched is what `runtime_info` reports, by every route."""

import numpy as np
import pytest

import opruntime as rt
from opruntime.ir.kernel import Ref
from support.arrays import to_device, to_host
from support.host import floats
from support.plans import slots_of


def layers(x, w):
    hidden = np.tanh(x @ w)
    return (hidden @ w.T)[::-1].cumsum(0), hidden.sum(0)


class RecordingStream:
    def __init__(self, stream):
        self.stream, self.launches = stream, []

    def launch(self, function, arguments):
        self.launches.append((function, arguments.resolve()))
        self.stream.launch(function, arguments)


def test_the_stream_gets_exactly_the_addresses_that_runtime_info_reports(device, monkeypatch):
    graph = rt.jit(layers, dynamic=True).graph(*to_device([floats(4, 5), floats(5, 6)], device))
    walk, streams, kept = rt.Executor.walk, [], []

    def recorded_walk(self, nodes, stream):
        streams.append(RecordingStream(stream))
        walk(self, nodes, streams[-1])

    monkeypatch.setattr(rt.Executor, "walk", recorded_walk)
    executor = rt.Executor(graph, replay=False)
    for rows in (4, 4, 900, 7, 4):  # a rebind, a larger arena, a resize within it, and an earlier shape
        arrays = to_device([floats(rows, 5), floats(5, 6)], device)
        kept.append((arrays, executor.run(*arrays)))
        launches = iter(streams.pop().launches)
        for node in graph.execution_order:
            info, met = node.runtime_info, set()
            for (function, _), (_, template) in zip(info.launches, node.kernel.launches, strict=True):
                launched, words = next(launches)
                assert launched == function
                for word, kind in zip(words, template, strict=True):
                    if isinstance(kind, Ref):
                        met.add(slot := kind.buffer.slot)
                        assert word == slot.ptr + graph.plan.sizes.value(kind.offset) * slot.dtype.itemsize
            assert met == set(slots_of(node))
        assert next(launches, None) is None
        ends = [
            node.runtime_info.output_device_address(at).ptr
            for node, at in [*[(n, 0) for n in graph.inputs], *graph.outputs]
        ]
        assert ends == [graph.device.address(array) for array in (*arrays, *kept[-1][1])]


def contents(graph, node):
    """What lies where the node's info says that its first output does."""
    info, slot = node.runtime_info, node.runtime_info.output_device_address(0)
    shape, size = info.output_shape(0), slot.dtype.itemsize
    assert slot.size == info.output_tensor_size(0)
    return to_host(graph.device.view(slot.owner, slot.ptr, slot.dtype, shape, (shape[1] * size, size)))


@pytest.mark.needs_replays
def test_runtime_info_follows_replays_of_earlier_shapes(device):
    def step(x, w):
        return np.sort(x, axis=0).cumsum(1).cumsum(1) @ w

    w = floats(5, 6)
    graph = rt.jit(step, dynamic=True).graph(*to_device([floats(40, 5), w], device))
    executor, (node, *_) = rt.Executor(graph), [n for n in graph.execution_order[::-1] if n.op in ("cumsum", "scan")]
    for rows in (40, 7, 3) * 4:
        x = floats(rows, 5)
        arrays = to_device([x, w], device)
        executor.run(*arrays)
        assert graph.inputs[0].runtime_info.output_device_address(0).size == x.nbytes
        np.testing.assert_allclose(contents(graph, node), np.sort(x, axis=0).cumsum(1).cumsum(1), atol=1e-12)
    assert graph.resize_count == 2


@pytest.mark.needs_replays
def test_scalars_and_late_sizes_that_were_seen_before_need_no_new_plan_or_walk(monkeypatch):
    def step(x, rate):
        return np.heaviside(x[x > 0], rate) * np.interp(rate, [0, 1], x[:2], period=2 * rate)

    jitted, inputs = rt.jit(step, dynamic=True), [np.array([1.0, 2, sign]) for sign in (1, -1)]
    for x in inputs * 2:
        jitted(x, 0.5)
    monkeypatch.setattr(rt.Executor, "prepare", None)
    monkeypatch.setattr("opruntime.kernels.plan.Stage.lay_out", None)
    for number, x in enumerate(inputs * 3):
        np.testing.assert_allclose(jitted(x, 0.1 + number), step(x, 0.1 + number))

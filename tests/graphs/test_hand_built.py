import gc
import shutil
import subprocess

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_host


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(graph, *arrays):
    return to_host(rt.Executor(graph).run(*arrays))


def dense_layer(device, rows=4):
    graph = rt.KernelGraph(device)
    x, w = graph.add_input((rows, 3), name="x"), graph.add_input((3, 2), name="w")
    product = graph.add_node("matmul", [x, w])
    flat = graph.add_node("ravel", [graph.add_node("expand_dims", [product], axis=0)])
    out = graph.add_node(np.tanh, [flat])
    graph.set_outputs(out)
    return graph, product, flat, out


def test_it_runs_and_no_ops_share_their_inputs_memory(device):
    graph, product, flat, out = dense_layer(device)
    assert product.runtime_info is None
    rt.cache_graph_op_runtime_info(graph)
    assert graph.execution_order == [product, out]
    assert flat.runtime_info is None
    assert out.runtime_info.input_device_address(0) is product.runtime_info.output_device_address(0)
    assert out.runtime_info.input_layout(0) == ((8,), (4,), 0)
    x, w = floats(4, 3), floats(3, 2)
    np.testing.assert_allclose(run(graph, x, w)[0], np.tanh(x @ w).ravel(), rtol=1e-5)


def test_runtime_info_describes_each_output():
    graph, product, *_ = dense_layer("cpu")
    rt.cache_graph_op_runtime_info(graph)
    info = product.runtime_info
    assert (info.input_count, info.output_count) == (2, 1)
    assert (info.output_format(0), info.output_type(0), info.output_shape(0)) == ("ND", np.float32, (4, 2))
    assert info.output_tensor_size(0) == info.output_device_address(0).size == 32
    for getter, count in [(info.output_shape, 1), (info.input_layout, 2), (info.workspace_device_address, 0)]:
        for index in (-1, 17):
            with pytest.raises(IndexError, match=f"{index} .* {count}"):
                getter(index)
    with pytest.raises(AttributeError):
        info.output_device_address(0).ptr = 0


def test_a_node_may_have_several_outputs(device):
    graph = rt.KernelGraph(device)
    both = graph.add_node("divmod", [graph.add_input((5,), np.int64), 3])
    graph.set_outputs([both.output(1), graph.add_node("add", [both.output(0), both.output(1)])])
    remainder, total = run(graph, np.arange(5))
    assert both.runtime_info.output_count == 2
    assert (remainder.tolist(), total.tolist()) == ([0, 1, 2, 0, 1], [0, 1, 2, 1, 2])


def test_an_order_only_edge_reorders_and_a_cycle_is_named():
    graph = rt.KernelGraph()
    x = graph.add_input((3,))
    first, second = graph.add_node("exp", [x], name="first"), graph.add_node("sin", [x], name="second")
    graph.set_outputs(first, second)
    graph.add_dependency(second, first)
    assert graph.execution_order == [second, first]
    graph.add_dependency(first, second)
    with pytest.raises(ValueError, match=r"cycle.*(first.*second|second.*first)"):
        rt.Executor(graph)


def test_an_input_takes_its_inferred_dtype_unless_it_has_a_device_dtype():
    graph = rt.KernelGraph()
    a, b = graph.add_input((2,), np.float64), graph.add_input((2,), np.float64, device_dtype=np.float32)
    graph.set_outputs(graph.add_node("negative", [a]), graph.add_node("negative", [b]))
    assert [result.dtype for result in run(graph, np.ones(2), np.ones(2))] == [np.float64, np.float32]
    assert [node.runtime_info.output_tensor_size(0) for node in graph.inputs] == [16, 8]


def test_unknown_sizes_are_resized_in_place(device):
    graph, product, _, out = dense_layer(device, rows=None)
    executor, w = rt.Executor(graph), floats(3, 2)
    info, slot = product.runtime_info, product.runtime_info.output_device_address(0)
    for rows in (5, 1, 0, 900, 5, 5):
        x = floats(rows, 3)
        np.testing.assert_allclose(to_host(executor.run(x, w))[0], np.tanh(x @ w).ravel(), rtol=1e-4, atol=1e-6)
        assert product.runtime_info is info
        assert (info.output_shape(0), slot.size, out.runtime_info.output_shape(0)) == ((rows, 2), rows * 8, (rows * 2,))


def test_an_unknown_rank_and_sizes_that_part_ways(device):
    graph = rt.KernelGraph(device)
    graph.set_outputs(graph.add_node("add", [graph.add_input(None), graph.add_input((None,))]))
    executor = rt.Executor(graph)
    for left, right in [((3,), 3), ((2, 4), 4), ((2, 4), 1), ((), 2), ((5, 1), 3)]:
        a, b = floats(*left)[...], floats(right)
        np.testing.assert_array_equal(to_host(executor.run(a, b))[0], a + b)
    with pytest.raises(ValueError, match=r"add.*\(2,\) and \(3,\)"):
        executor.run(floats(2), floats(3))
    assert to_host(executor.run(floats(2), floats(2)))[0].shape == (2,)


def test_inputs_may_have_any_strides():
    graph, *_ = dense_layer("cpu")
    x, w = floats(3, 8).T[::-2], np.broadcast_to(floats(2), (3, 2))
    np.testing.assert_allclose(run(graph, x, w)[0], np.tanh(x @ w).ravel(), rtol=1e-5)


def test_bad_arguments_are_named():
    executor = rt.Executor(dense_layer("cpu")[0])
    with pytest.raises(TypeError, match=r"2 inputs.* 1 arrays"):
        executor.run(floats(4, 3))
    with pytest.raises(TypeError, match="w must have dtype float32, not float64"):
        executor.run(floats(4, 3), np.ones((3, 2)))
    with pytest.raises(TypeError, match="x must be a NumPy or CuPy array, not list"):
        executor.run([1.0], floats(3, 2))
    with pytest.raises(ValueError, match=r"x .*\(4, 3\).*\(5, 3\)"):
        executor.run(floats(5, 3), floats(3, 2))
    assert executor.run(floats(4, 3), floats(3, 2))[0].shape == (8,)


def test_bad_graphs_are_named():
    graph = rt.KernelGraph()
    x = graph.add_input((2, 3))
    with pytest.raises(ValueError, match="frobnicate"):
        graph.add_node("frobnicate", [x])
    with pytest.raises(ValueError, match="not a node of this graph"):
        graph.add_node("exp", [rt.KernelGraph().add_input((2,))])
    with pytest.raises(ValueError, match="set_outputs"):
        rt.Executor(graph)
    graph.set_outputs(graph.add_node("matmul", [x, x]))
    with pytest.raises(ValueError, match=r"matmul.*\(2, 3\).*\(2, 3\)"):
        rt.cache_graph_op_runtime_info(graph)


def test_a_traced_graph_writes_to_its_inputs_unless_they_are_read_only_or_overlap():
    def bump(w, g):
        w += g

    executor, w = rt.Executor(rt.jit(bump).graph(np.zeros(3), np.ones(3))), np.zeros(6)
    assert executor.run(w[::2], np.ones(3)) == []
    with pytest.raises(ValueError, match="share memory"):
        executor.run(w[:3], w[1:4])
    w.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        executor.run(w[:3], np.ones(3))
    assert w.tolist() == [1, 0] * 3


def test_a_kept_address_keeps_its_memory():
    graph, product, *rest = dense_layer("cpu")
    rt.cache_graph_op_runtime_info(graph)
    slot = product.runtime_info.output_device_address(0)
    del graph, product, rest
    gc.collect()
    assert slot.owner.ctypes.data <= slot.ptr <= slot.owner.ctypes.data + slot.owner.nbytes - slot.size


def test_the_drawing_shows_the_plan_and_keeps_names_as_text():
    graph, product, _, out = dense_layer("cpu")
    graph.add_dependency(product, out)
    graph.add_node("exp", [out], name='"]; evil -> x [label="\\')
    dot = graph.to_dot()
    assert "matmul" in dot and "(4, 2) float32 ND, arena offset 0" in dot
    assert "no-op" in dot and "style=dotted" in dot
    assert '\\"]; evil -> x [label=\\"\\\\: exp' in dot
    if shutil.which("dot"):
        plain = subprocess.run(["dot", "-Tplain"], input=dot, capture_output=True, text=True, check=True).stdout
        assert "node evil" not in plain


@pytest.mark.parametrize("rows", [3, None])
def test_nodes_whose_shapes_depend_on_an_inputs_values(device, xp, rows):
    graph = rt.KernelGraph(device)
    x, axes = graph.add_input((rows, 3), np.float64), graph.add_input((None,), np.int64)
    count = graph.add_input((), np.int64)
    nodes = [("sum", [x, axes]), ("zeros", [count]), ("arange", [count]), (np.linalg.inv, [x])]
    graph.set_outputs([graph.add_node(*node) for node in nodes])
    executor, square = rt.Executor(graph), np.eye(3) + np.arange(3)
    for n, chosen in enumerate([(0,), (1,), (), (0, 1), (0,)]):
        found = executor.run(xp.asarray(square), xp.asarray(chosen, np.int64), xp.asarray(n))
        wanted = [square.sum(chosen), np.zeros(n), np.arange(n), np.linalg.inv(square)]
        for ours, theirs in zip(to_host(found), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)


def test_unknown_sizes_are_drawn_by_name():
    graph = rt.KernelGraph()
    graph.set_outputs(graph.add_node("exp", graph.add_node("negative", graph.add_input(("rows", 3)))))
    assert graph.to_dot().count("(rows, 3) float32 ND") == 3


def test_a_node_with_several_outputs_means_all_of_them_and_is_no_input(device):
    graph = rt.KernelGraph(device)
    halves = graph.add_node("split", [graph.add_input((4,)), 2], name="halves")
    graph.set_outputs(halves, halves.output(1))
    assert [part.tolist() for part in run(graph, np.arange(4, dtype=np.float32))] == [[0, 1], [2, 3], [2, 3]]
    assert graph.outputs == [(halves, 0), (halves, 1), (halves, 1)]
    graph.set_outputs(graph.add_node("exp", [halves]))
    with pytest.raises(ValueError, match=r"halves has 2 outputs; choose one with \.output\(i\)"):
        rt.cache_graph_op_runtime_info(graph)


@pytest.mark.parametrize("declared", [(2, 3), (None, 3), None])
def test_a_shape_node_is_one_array_that_can_feed_a_reshape(device, declared):
    graph = rt.KernelGraph(device)
    x, flat = graph.add_input(declared), graph.add_input((None,))
    shape = graph.add_node("shape", [x])
    graph.set_outputs(shape, graph.add_node("reshape", [flat, shape]))
    executor = rt.Executor(graph)
    for sizes in [(2, 3), (5, 3), (2, 3), (4, 1, 2), (), (0, 7)][: {(2, 3): 1, (None, 3): 3, None: 6}[declared]]:
        x = floats(*sizes)[...]
        found, reshaped = to_host(executor.run(x, x.ravel()))
        np.testing.assert_array_equal(found, np.array(sizes, np.int64), strict=True)
        np.testing.assert_array_equal(reshaped, x, strict=True)


def test_a_traced_graph_is_a_kernel_graph_that_cannot_be_changed():
    graph = rt.jit(np.exp).graph(floats(2))
    assert isinstance(graph, rt.KernelGraph) and not isinstance(graph.inputs[0], rt.KernelGraph)
    with pytest.raises(TypeError, match="cannot be changed"):
        graph.add_input((2,))

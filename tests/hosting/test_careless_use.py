"""Arrays that change under a function, and threads in unusual states."""

import subprocess
import sys

import numpy as np
import pytest

import opruntime as rt

CHANGES = {
    "grown": lambda a: a.resize((400, 600), refcheck=False),
    "shrunk": lambda a: a.resize((3, 2), refcheck=False),
    "emptied": lambda a: a.resize(0, refcheck=False),
    "reshaped": lambda a: setattr(a, "shape", (2, 3, 4)),
    "retyped": lambda a: setattr(a, "dtype", np.int32),
    "restrided": lambda a: setattr(a, "strides", (8, 32)),
}


def bump(a):
    a += 1
    return a.sum(axis=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("change", CHANGES)
def test_an_argument_changed_in_place_between_calls(change, dynamic):
    function, a = rt.jit(bump, dynamic=dynamic), np.zeros((4, 6))
    for _ in range(2):
        function(a)
    CHANGES[change](a)
    copy = a.copy()
    np.testing.assert_array_equal(function(a), bump(copy), strict=True)
    np.testing.assert_array_equal(a, copy, strict=True)


def test_an_argument_cannot_be_resized_in_mid_run():
    arrays = [np.ones(1000)]

    def kernel(x):
        with pytest.raises(ValueError, match="cannot resize"):
            arrays[0].resize(3)
        return x

    op = rt.define_op("resizing", lambda x: (x.shape, x.dtype), cpu=kernel)
    function = rt.jit(lambda a: op(a * 2) + a)
    assert [function(arrays[0]).sum() for _ in range(3)] == [3000] * 3


def test_a_file_mapped_for_reading_is_never_written(tmp_path):
    np.save(tmp_path / "ones.npy", np.ones((4, 6)))
    function = rt.jit(bump)
    function(np.load(tmp_path / "ones.npy", mmap_mode="r+"))
    with pytest.raises(ValueError, match="read-only"):
        function(np.load(tmp_path / "ones.npy", mmap_mode="r"))
    assert (np.load(tmp_path / "ones.npy") == 2).all()


DAEMONS = """
import threading
import numpy as np, opruntime as rt

x, w = np.ones((4, 16, 30, 30), np.float32), np.ones((64, 16, 3, 3), np.float32)
step = rt.jit(rt.grad(lambda w, x: np.sort(rt.nn.conv2d(x, w) @ x[0, 0, 2:]).sum()))
works, have_run = [lambda: step(w, x), lambda: rt.asarray(x) @ x] * 2, threading.Barrier(5, timeout=60)

def loop(work):
    work()
    have_run.wait()
    while True:
        work()

for work in works:
    work()
threading.stack_size(128 * 1024)  # the default with musl
for work in works:
    threading.Thread(target=loop, args=(work,), daemon=True).start()
have_run.wait()
"""


def test_exit_while_daemon_threads_with_small_stacks_are_in_kernels():
    subprocess.run([sys.executable, "-c", DAEMONS], check=True, timeout=120)


def test_changing_the_list_of_nodes_leaves_the_graph_alone():
    x, places = np.arange(3.0), np.array([2, 0])
    graph = rt.jit(lambda x, places: x[places]).graph(x, places)
    graph.execution_order.reverse()
    assert rt.Executor(graph).run(x, places)[0].tolist() == [2, 0]


def test_an_eager_write_reaches_an_unaligned_array():
    field = np.zeros(3, [("flag", "u1"), ("value", "f8")])["value"]
    field += rt.asarray(np.ones(3))
    np.add.at(field, rt.asarray([0]), 1)
    assert field.tolist() == [2, 1, 1]

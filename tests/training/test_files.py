"""`rt.save` and `rt.load`: what comes back, what other programs see, and what a failure leaves."""

import dataclasses
import errno
import itertools
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from collections import OrderedDict, namedtuple
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import opruntime as rt
from opruntime import trees

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Layer:
    w: np.ndarray
    name: str


def varied_tree():
    """tests/training/version1.safetensors holds this, so it may never change."""
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    return {
        "layers": [Layer(table, "naïve"), Pair(table.T, table[::-2, 1::2])],
        "a.b": np.array([1, 2], np.uint8),
        "a": {"b": np.array([True, False]), "c/d": np.zeros((0, 3), np.int16), "": ()},
        "keys": {1: np.array(1.5), "1": np.float16(2), (2, "x"): None, None: [], 0.5: {}},
        "numbers": (3, -0.25, True, 1 + 2j, 2**100, float("inf"), np.int8(-7), np.complex128(3j)),
        "__metadata__": np.array([1.5, -2], ml_dtypes.bfloat16),
        "complex": np.array([[1 + 2j, 3]]),
        "same": table,
    }


def assert_same(found, wanted):
    pairs = trees.children(wanted)
    assert type(found).__name__ == type(wanted).__name__
    if pairs is None:
        np.testing.assert_array_equal(found, wanted, strict=True)
        return
    for (key, child), (wanted_key, wanted_child) in zip(trees.children(found), pairs, strict=True):
        assert key == wanted_key
        assert_same(child, wanted_child)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


@pytest.mark.parametrize(
    "tree", [varied_tree(), np.array([1j], np.complex64), 7, None, {}], ids=lambda tree: type(tree).__name__
)
def test_a_tree_comes_back(path, tree):
    rt.save(path, tree)
    loaded = rt.load(str(path))
    assert_same(loaded, tree)
    assert all(leaf.flags.writeable for leaf in trees.leaves(loaded) if isinstance(leaf, np.ndarray))


def test_version_1_stays_readable():
    assert_same(rt.load(Path(__file__).with_name("version1.safetensors")), varied_tree())


def test_what_a_later_release_may_add_is_ignored(path):
    outline = '{"kind":"array","name":"w","note":1}'
    metadata = {"opruntime.format_version": "1", "opruntime.tree": outline, "opruntime.note": "1"}
    safetensors.numpy.save_file({"w": np.ones(1)}, path, metadata)
    assert rt.load(path).tolist() == [1]


def test_loaded_arrays_do_not_depend_on_the_file(path):
    rt.save(path, np.ones(5000))
    loaded = rt.load(path)
    path.write_bytes(b"")
    assert loaded.sum() == 5000


def test_other_byte_orders_tensors_and_devices(path, xp, device):
    tree = OrderedDict(swapped=np.arange(3, dtype=">i4"), turned=xp.arange(6).reshape(2, 3).T)
    tree["tensor"] = rt.asarray(np.arange(4.0), device)[::2]
    rt.save(path, tree)
    wanted = {"swapped": np.arange(3, dtype="i4"), "turned": np.arange(6).reshape(2, 3).T, "tensor": np.array([0.0, 2])}
    assert_same(rt.load(path), wanted)
    loaded = rt.load(path, like=tree)
    assert list(map(type, [loaded, *loaded.values()])) == [OrderedDict, np.ndarray, xp.ndarray, rt.Tensor]
    assert loaded["tensor"].device == tree["tensor"].device


def test_like_gives_the_callers_classes_or_lists_the_differences(path):
    params = {"w": np.ones(2)}
    optimizer = rt.optim.Adam(params, 0.5)
    optimizer.update(params, params)
    rt.save(path, [Layer(np.ones(2), "x"), optimizer])
    layer, again = rt.load(path, like=[Layer(np.zeros(2), "x"), rt.optim.Adam(params)])
    again.update(params, params)
    assert (type(layer), layer.w.tolist(), again.step_count, again.lr) == (Layer, [1, 1], 2, 0.5)
    with pytest.raises(
        ValueError, match=r"(?s)float64 of shape \(2,\) in the file, but int64.*'x' in the file.*only in"
    ):
        rt.load(path, like=[Layer(np.zeros(2, int), "y")])


def test_files_go_to_and_from_pytorch(path):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("safetensors.torch")
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    weights = {**model.state_dict(), "half": torch.tensor([1.5, -3], dtype=torch.bfloat16)}
    theirs.save_file(weights, path, {"format": "pt"})
    loaded = rt.load(path)
    assert loaded["half"].dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(loaded["0.weight"], weights["0.weight"].numpy(), strict=True)

    layers = {"half": loaded.pop("half")}
    for name, array in loaded.items():
        layers.setdefault(int(name[0]), {})[name[2:]] = array
    assert_same(rt.load(path, like=layers), layers)
    rt.save(path, layers)
    torch.testing.assert_close(theirs.load_file(path), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (print, r"tree\['x'\] is a builtin_function"),
        (np.array([object()]), "dtype object"),
        (np.array(["text"]), "dtype <U4"),
        (np.ma.array([1]), "masked"),
        ({frozenset(): 1}, "has the key"),
        ({np.inf: 1}, "has the key inf"),
    ],
)
def test_what_cannot_be_saved_is_named(path, leaf, message):
    with pytest.raises(TypeError, match=message):
        rt.save(path, {"x": leaf})
    assert not os.listdir(path.parent)


def test_a_jitted_step_saves_on_every_call(path):
    step = rt.jit(lambda x: rt.save(str(path), x * 2))
    for n in range(3):
        step(np.full(2, n))
        assert rt.load(path).tolist() == [2 * n] * 2


def test_misuse(path):
    with pytest.raises(TypeError, match=r"rt.save\(path, tree\)"):
        rt.save({"w": 1}, path)
    for folder in (path.parent, f"{path}/"):
        with pytest.raises(IsADirectoryError):
            rt.save(folder, 1)
    with pytest.raises(FileNotFoundError, match="nowhere/tree"):
        rt.save(path.parent / "nowhere" / "tree", 1)
    with pytest.raises(FileNotFoundError):
        rt.load(path)


def test_every_truncation_is_refused(path):
    rt.save(path, {"w": np.ones(3)})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated" if length > 8 else "is empty|not a safetensors"):
            rt.load(path)


def test_every_altered_byte_is_refused(path):
    rt.save(path, {"w": np.ones((1, 2), np.float32), "n": 3, "name": "x"})
    whole = path.read_bytes()
    for place, bit in itertools.product(range(len(whole)), (1, 2, 16, 128)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=path.name):
            rt.load(path)


def test_foreign_files_are_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(ValueError, match="zip archive"):
        rt.load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        rt.load(path)


@pytest.mark.parametrize("writer", ["pickle", "torch", "old torch"])
def test_a_pickle_is_refused_with_the_line_that_converts_it(tmp_path, writer):
    torch, path = pytest.importorskip("torch"), tmp_path / "it's.bin"
    if writer == "pickle":
        path.write_bytes(pickle.dumps({"w": np.ones(3)}))
    else:
        torch.save({"w": torch.ones(3)}, path, _use_new_zipfile_serialization=writer == "torch")
    with pytest.raises(ValueError, match="not a safetensors file, but a pickle") as refusal:
        rt.load(path)
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        eval(str(refusal.value).splitlines()[-1], {"rt": rt, "torch": torch, "pickle": pickle})
    assert rt.load(path.with_suffix(".safetensors"))["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_files(tmp_path, write):
    path, arrays = tmp_path / "weights.npz", {"layer.w": np.ones((2, 3)).T, "ids": np.arange(2)}
    write(path, **arrays)
    assert_same(rt.load(path), arrays)
    like = {"layer": {"w": np.ones((3, 2), np.float32)}, "ids": np.arange(2)}
    assert_same(rt.load(path, like=like, dtype=np.float32), like)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        rt.load(path)
    write(path, w=np.array([{}]))
    with pytest.raises(ValueError, match=r"w in .* a pickle"):
        rt.load(path)


def test_shards_as_hugging_face_writes_them(tmp_path):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    weights = {f"layers.{number}.w": torch.randn(10, 10).bfloat16() for number in range(5)}
    hub.save_torch_state_dict(weights, tmp_path, max_shard_size=400)
    index, wanted = tmp_path / "model.safetensors.index.json", {k: x.float().numpy() for k, x in weights.items()}
    assert_same(rt.load(index, dtype="float32"), wanted)
    index.write_text(index.read_text(), "utf-8-sig", newline="\r\n")
    assert rt.load(tmp_path)["layers.4.w"].dtype == ml_dtypes.bfloat16
    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.safetensors, which is missing"):
        rt.load(index)
    first = next(tmp_path.glob("*00001-of*")).name
    for contents, message in [({"w": "../w"}, "not in its folder"), ({"w": first}, "but it is not"), (3, "weight_map")]:
        index.write_text(json.dumps({"weight_map": contents}))
        with pytest.raises(ValueError, match=message):
            rt.load(index)


def test_dtype_converts_only_floating_point_arrays(path):
    others = {"ids": np.arange(2), "rate": 0.1, "scalar": np.float64(0.1), "complex": np.array([0.1j])}
    rt.save(path, {"w": np.array([0.1])} | others)
    assert_same(rt.load(path, dtype=np.float16), {"w": np.float16([0.1])} | others)
    with pytest.raises(TypeError, match="floating-point"):
        rt.load(path, dtype=int)


def test_pytorch_tensors_are_saved(path):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    model = torch.nn.Sequential(torch.nn.Linear(3, 2).bfloat16(), torch.nn.BatchNorm1d(2))
    weights = {**model.state_dict(keep_vars=True), "turned": torch.randn(2, 3, dtype=torch.complex64).T.conj()}
    rt.save(path, weights)
    torch.testing.assert_close(theirs.load_file(path), weights, rtol=0, atol=0)
    assert rt.load(path, like=weights)["0.weight"].dtype == ml_dtypes.bfloat16
    with pytest.raises(TypeError, match="cannot be saved"):
        rt.save(path, torch.ones(2).to_sparse())


def test_generators_go_on_where_they_were(path):
    kinds = [np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64]
    tree = [*(np.random.Generator(kind()) for kind in kinds), np.random.RandomState(), random.Random()]

    def draws(tree):
        *generators, legacy, python = tree
        spawned = [child for generator in generators for child in generator.spawn(1)]
        return [x.random(dtype=np.float32) for x in generators + spawned], legacy.randn(), python.gauss()

    draws(tree)
    rt.save(path, tree)
    assert draws(rt.load(path)) == draws(rt.load(path, like=tree)) == draws(tree)
    with pytest.raises(ValueError, match=r"Generator\(PCG64\) in the file, but Random here"):
        rt.load(path, like=tree[::-1])


@pytest.mark.parametrize("shape", [(4_000_000,), (2000, 2000), (2, 2, 1_000_000)])
def test_saving_and_loading_need_little_memory(path, shape):
    array = np.arange(4e6).reshape(shape[::-1]).T
    trainer = rt.Trainer(np.sum, {"w": array})

    def peak_of(call):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1] / array.nbytes
        finally:
            tracemalloc.stop()

    for call in (rt.save, lambda *_: trainer.save(path), lambda *_: trainer.restore(path)):
        assert peak_of(partial(call, path, array)) < 0.1
    assert 1 < peak_of(lambda: rt.load(path)) < 1.1
    for found in (array, safetensors.numpy.load_file(path)["state.w"]):
        np.testing.assert_array_equal(found.T.ravel(), np.arange(4e6))


def write_header(path, shape, data_bytes):
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, int(np.prod(shape))]}
    header = json.dumps({"w": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + data_bytes)


@pytest.mark.parametrize(("shape", "message"), [([2**40], "truncated"), ([1] * 99, "w in .* has a shape")])
def test_a_header_that_declares_too_much_is_refused(path, shape, message):
    write_header(path, shape, 1)
    with pytest.raises(ValueError, match=message):
        rt.load(path)


def test_too_little_memory_is_an_error_and_not_a_crash(path):
    resource, psutil = pytest.importorskip("resource"), pytest.importorskip("psutil")
    write_header(path, [2**31], 2**31)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, limits[1]))
    try:
        with pytest.raises(MemoryError, match=r"tree\.safetensors needs 2\.0 GiB"):
            rt.load(path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        path.unlink()


def test_odd_file_names(tmp_path):
    for name in ("a b é", "\udcff", "x" * 255):
        rt.save(tmp_path / name, 1)
        assert rt.load(tmp_path / name) == 1


@pytest.mark.parametrize(
    ("names", "changes", "message"),
    [
        ("w", {"opruntime.format_version": "3"}, "format version 3, and this release reads up to 2; upgrade"),
        ("w", {"opruntime.format_version": "2"}, "checksum"),
        ("w", {"opruntime.format_version": "one"}, "damaged"),
        ("w", {"opruntime.tree": "[1"}, "outline cannot be read"),
        (
            "w",
            {"opruntime.tree": '{"kind":"dataclass","class":"A","items":[["1/0",{"kind":"array","name":"w"}]]}'},
            "1/0",
        ),
        ("v", {}, "'w' is missing"),
        ("vw", {}, "no place for v"),
    ],
)
def test_newer_and_edited_files_are_refused(path, names, changes, message):
    rt.save(path, {"w": np.ones(3)})
    with safetensors.safe_open(path, "np") as file:
        metadata = {"opruntime.format_version": "1", "opruntime.tree": file.metadata()["opruntime.tree"]}
    safetensors.numpy.save_file({name: np.ones(3) for name in names}, path, metadata | changes)
    with pytest.raises(ValueError, match=message):
        rt.load(path)


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(path, monkeypatch, has_unnamed_files):
    resource = pytest.importorskip("resource")
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    rt.save(path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name) as failure:
            rt.save(path, np.ones(1 << 18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failure.value.errno, rt.load(path), os.listdir(path.parent)) == (errno.EFBIG, 1, [path.name])


def test_a_kill_leaves_the_old_file(path):
    rt.save(path, 1)
    script = "import os, sys, opruntime as rt; os.fsync = lambda _: os.kill(os.getpid(), 9); rt.save(sys.argv[1], 2)"
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -signal.SIGKILL
    assert rt.load(path) == 1


def test_links_and_permissions_stay(path):
    link = path.with_name("latest")
    rt.save(path, 1)
    path.chmod(0o640)
    link.symlink_to(path)
    rt.save(link, 2)
    assert (link.is_symlink(), rt.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)

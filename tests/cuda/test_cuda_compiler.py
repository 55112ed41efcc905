"""Compiling in modules, and the disk cache."""

import pytest

from opruntime.backends.cuda.kernel import define_kernel
from opruntime.errors import DeviceError

KERNELS = [define_kernel("mark", "common.cuh", 1, f"*pointer<i64>(words.at[0]) = {n};") for n in range(3)]


@pytest.fixture
def marks(cuda, tmp_path, monkeypatch):
    """Loads kernels as a new process would, and returns what each writes."""
    from opruntime.backends.cuda import driver
    from opruntime.backends.cuda.compiler import Library

    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("opruntime.backends.cuda.compiler._core_count", lambda: 1)

    def run(kernels):
        with driver.on_device(0):
            library, out = Library(driver.compute_capability(0)), cuda.full(len(kernels), -1)
            library.load(kernels)
            for index, kernel in enumerate(kernels):
                parameter = kernel.pack((0, 0, 0), [out.data.ptr + 8 * index])
                driver.launch(library.function(kernel), 1, 1, parameter, driver.current_stream(0))
            return out.tolist()

    return run


def test_new_kernels_compile_together_and_are_found_one_by_one(marks, driver_calls):
    assert marks(KERNELS[:2]) == [0, 1]
    assert marks(KERNELS[1:2]) == [1]
    assert driver_calls["compile_module"] == 1
    assert marks(KERNELS) == [0, 1, 2]
    assert driver_calls["compile_module"] == 2


def test_each_core_compiles_a_share(marks, driver_calls, monkeypatch):
    monkeypatch.setattr("opruntime.backends.cuda.compiler._core_count", lambda: 2)
    assert marks(KERNELS) == [0, 1, 2]
    assert driver_calls["compile_module"] == 2


@pytest.mark.parametrize("entries", ["module_*", "mark_*"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_compiled_again_and_mended(marks, driver_calls, tmp_path, entries, damage):
    marks(KERNELS)
    for path in tmp_path.rglob(entries):
        path.write_bytes(damage(path.read_bytes()))
    assert marks(KERNELS) == marks(KERNELS) == [0, 1, 2]
    assert driver_calls["compile_module"] == 2


def test_a_cache_that_cannot_be_written_only_costs_compiles(marks, driver_calls, tmp_path):
    (tmp_path / "cache").write_text("a file, since permissions would not stop root")
    assert marks(KERNELS) == marks(KERNELS) == [0, 1, 2]
    assert driver_calls["compile_module"] == 2


def test_a_write_that_fails_leaves_no_partial_file(marks, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("opruntime.backends.cuda.disk_cache.os.replace", full)
    assert marks(KERNELS[:1]) == [0]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_compile_error_carries_the_log(marks):
    with pytest.raises(DeviceError, match="no_such_function"):
        marks([define_kernel("broken", "common.cuh", 1, "no_such_function();")])

"""Turns kernels into loaded functions, compiling those that the disk cache lacks."""

import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from opruntime.backends.cuda import driver
from opruntime.backends.cuda.disk_cache import DiskCache, default_folder
from opruntime.backends.cuda.kernel import Kernel
from opruntime.errors import DeviceError

# NumPy's bits for `+`, `-`, `*`, `/` and `sqrt`. `x == x.max()` too relies on two passes computing the same value.
_IEEE_ARITHMETIC = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


class Compiler:
    """Kernels are compiled in modules of several. The cache maps each kernel to its module, and that to its image."""

    def __init__(self, capability: int) -> None:
        version, known = driver.compiler_version()
        self._options = (_architecture(capability, known), "--std=c++17", *_IEEE_ARITHMETIC)
        headers = sorted(Path(__file__).with_name("include").glob("*.cuh"))
        self._headers = {path.name: path.read_text(encoding="utf-8") for path in headers}
        self._cache = DiskCache(default_folder() / _digest((version, self._options, self._headers)))

    def images(self, kernels: Iterable[Kernel]) -> list[tuple[bytes, list[Kernel]]]:
        """Modules that hold the kernels, each with those of them that it holds."""
        by_module: dict[bytes | None, list[Kernel]] = {}
        for kernel in kernels:
            by_module.setdefault(self._cache.read(kernel.name), []).append(kernel)
        found, missing = [], []
        for module, held in by_module.items():
            if module and (image := self._cache.read(module.decode())):
                found.append((image, held))
            else:
                missing += held
        groups = _shares(missing, _core_count())
        if len(groups) <= 1:
            return found + [(self._compile(group), group) for group in groups]
        with ThreadPoolExecutor(len(groups)) as pool:
            return found + list(zip(pool.map(self._compile, groups), groups, strict=True))

    def _compile(self, kernels: Sequence[Kernel]) -> bytes:
        source = "".join(kernel.source for kernel in kernels)
        image = driver.compile_module(source, self._headers, self._options)
        module = f"module_{_digest(source)}"
        self._cache.write(module, image)
        for kernel in kernels:
            self._cache.write(kernel.name, module.encode())
        return image


class Library:
    """The kernels loaded on one device. They stay loaded, since a captured graph does not keep them so."""

    def __init__(self, capability: int) -> None:
        self._compiler = Compiler(capability)
        self._functions: dict[str, Any] = {}
        self._modules: dict[bytes, Any] = {}
        self._lock = threading.Lock()

    def load(self, kernels: Iterable[Kernel]) -> None:
        with self._lock:
            new = {kernel.name: kernel for kernel in kernels if kernel.name not in self._functions}
            for image, held in self._compiler.images(new.values()):
                key = hashlib.sha256(image).digest()
                if key not in self._modules:
                    self._modules[key] = driver.load_module(image)
                for kernel in held:
                    self._functions[kernel.name] = driver.find_function(self._modules[key], kernel.name)

    def function(self, kernel: Kernel) -> Any:
        if kernel.name not in self._functions:
            self.load([kernel])
        return self._functions[kernel.name]


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shares(kernels: list[Kernel], cores: int) -> list[list[Kernel]]:
    """A group for each core, of about equal work. More groups would only repeat the fixed cost of a compile."""
    groups: list[list[Kernel]] = [[] for _ in range(min(cores, len(kernels)))]
    lengths = [0] * len(groups)
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.source)):
        least = lengths.index(min(lengths))
        groups[least].append(kernel)
        lengths[least] += len(kernel.source)
    return groups


def _architecture(capability: int, known: Sequence[int]) -> str:
    """For a GPU that is newer than NVRTC, the driver finishes the compile from PTX."""
    if capability in known:
        return f"-arch=sm_{capability}"
    if capability < min(known):
        raise DeviceError(
            f"this GPU has compute capability {capability / 10}, and the installed NVRTC needs {min(known) / 10} "
            'or more. The NVRTC of "opruntime[cuda12]" knows older GPUs.'
        )
    return f"-arch=compute_{max(older for older in known if older < capability)}"


def _digest(item: object) -> str:
    return hashlib.sha256(repr(item).encode()).hexdigest()[:24]

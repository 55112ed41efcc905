"""Compiles CUDA C++ for the host with g++, and loads the result."""

import ctypes
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from support.native import built_once, digest, gxx

HERE = Path(__file__).parent

# A misaligned access is fatal on a GPU, so it is here too.
_FLAGS = "-std=c++17 -O0 -w -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables"
_FLAGS += " -fno-threadsafe-statics -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_FLAGS += " -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"  # which reports each access to accesses.cpp
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(")


@cache
def fingerprint():
    """Changes whenever compiled kernels go stale."""
    sources = [path for suffix in ("h", "cuh", "cpp") for path in sorted(HERE.glob(f"*.{suffix}"))]
    return digest(gxx(["--version"]), Path(__file__).read_text(), [path.read_text() for path in sources])


@cache
def scheduler():
    def build(folder):
        flags = ["-O2", "-fPIC", "-shared", "-fno-ipa-ra", "-fcf-protection=none", "-Wl,--no-as-needed"]
        gxx([*flags, *HERE.glob("*.cpp"), "-lm", "-lgcc_s", "-o", folder / "scheduler.so"])

    # Kernels find the thread indices, the maths library and the float16 helpers through this. The GIL guards its state.
    library = ctypes.PyDLL(built_once(f"scheduler-{fingerprint()}", build) / "scheduler.so", ctypes.RTLD_GLOBAL)
    library.simulated_launch.restype = ctypes.c_char_p
    library.simulated_allocate.argtypes = library.simulated_free.argtypes = [ctypes.c_size_t] * 2
    return library


@cache
def _include_folder(headers):
    def build(folder):
        for name, text in headers:
            (folder / name).write_text(text)
        for name in ("ptx.cuh", "builtins.h", "scheduler.h"):
            shutil.copy(HERE / name, folder)

    return built_once(f"include-{digest(fingerprint(), headers)}", build)


def compile_source(source, headers):
    """The bytes of a shared library with the kernels of `source`."""
    include = _include_folder(tuple(headers.items()))
    namespaces = "".join(f"using namespace {name};\n" for name in re.findall(r"^namespace (\w+) \{", source, re.M))
    exports = "".join(f"SIMULATED_KERNEL({name})\n" for name in _KERNEL.findall(source))
    with tempfile.NamedTemporaryFile(suffix=".so") as output:
        gxx(
            [*_FLAGS.split(), "-pipe", "-shared", "-nostdlib", "-s", "-I", include, "-xc++", "-", "-o", output.name],
            f'#include "builtins.h"\n{source}\n{namespaces}{exports}',
        )
        return Path(output.name).read_bytes()


def load_image(image):
    scheduler()
    # The loader knows libraries by name, so the name must follow from the contents.
    with tempfile.NamedTemporaryFile(suffix=f"{digest(image)}.so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)

"""Builds the stand-ins, and loads them under the real libraries' names, so that the real ones are never sought."""

import ctypes
import importlib.util
import re
import subprocess
from pathlib import Path

from support.native import built_once, digest, gxx

HERE = Path(__file__).parent
_DRIVER = "libcuda.so.1"
_DRIVER_SOURCES = ("driver", "runtime", "memory", "parser", "grid", "instructions")
_LIBRARIES = {"cublas": "libcublas.so.13", "curand": "libcurand.so.10"}
_UNUSED = "libcublasLt.so.13"  # CuPy loads it along with cuBLAS
_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-shared", "-frounding-math", "-fno-semantic-interposition", "-I", HERE)


def load():
    """Returns the driver, which has the runtime's functions too."""
    wanted = {name: _functions_wanted_by_cupy(name) for name in _LIBRARIES}
    sources = [path.read_text() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp"), Path(__file__)])]
    folder = built_once(f"stand-in-{digest(sources, wanted)}", lambda folder: _build(folder, wanted))
    driver, *_ = [ctypes.CDLL(folder / name) for name in (_DRIVER, _UNUSED, *_LIBRARIES.values())]
    return driver


def _functions_wanted_by_cupy(library):
    (backends,) = importlib.util.find_spec("cupy_backends").submodule_search_locations
    (wrapper,) = Path(backends, "cuda", "libs").glob(f"{library}.*.so")
    return re.findall(rf"\b{library}\w+", subprocess.check_output(["nm", "-D", "--undefined-only", wrapper], text=True))


def _build(folder, wanted):
    together = "".join(f'#include "{name}.cpp"\n' for name in _DRIVER_SOURCES)  # the headers are then read only once
    gxx([*_FLAGS, f"-Wl,-soname,{_DRIVER}", "-o", folder / _DRIVER, "-xc++", "-"], together)
    gxx([*_FLAGS, f"-Wl,-soname,{_UNUSED}", "-o", folder / _UNUSED, "-xc++", "-"], "")
    for library, file_name in _LIBRARIES.items():
        source = HERE / f"{library}.cpp"
        missing = set(wanted[library]) - set(re.findall(r"\w+", source.read_text()))
        aliases = [f"-Wl,--defsym,{name}=not_supported" for name in sorted(missing)]
        naming = f"-Wl,-soname,{file_name},--default-symver"
        gxx([*_FLAGS, naming, *aliases, "-o", folder / file_name, source, folder / _DRIVER])

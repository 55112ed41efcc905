"""A simulated GPU. It stands in for CuPy and cuBLAS below the back end's driver, so all of the back end runs as it is.

It shows the order of streams, races, stray accesses and what a capture refuses. Its `cupy` functions are NumPy's, so
what CuPy itself does is for `support.stand_in` to show.
"""

import os
import shutil
import sys
import sysconfig

from support.native import CACHE


def can_run():
    return sysconfig.get_platform() == "linux-x86_64" and shutil.which("g++") is not None


def install():
    """From now on, `import cupy` in this process gives the stand-in."""
    from support.simulated import blas, namespace

    if is_installed():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("the real CuPy was imported before the simulated GPU was installed")
    sys.modules.update(namespace.build_modules())
    os.environ.setdefault("OPRUNTIME_CACHE_DIR", str(CACHE / "simulated-kernels"))

    from opruntime.backends.cuda import compiler, driver

    driver.open_blas_library = blas.open_library
    driver.blas_workspace_size = lambda capability: 256
    compiler._core_count = lambda: 1  # each run of g++ has a high fixed cost, and tests run side by side already


def is_installed():
    return getattr(sys.modules.get("cupy"), "__version__", "").endswith("simulated")

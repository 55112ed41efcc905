"""A simulated GPU. It stands in for CuPy and cuBLAS below the back end's driver, so all of the back end runs as it is.

It shows nothing about speed or the GPU's rounding. With SIMULATED_CHECK_ACCESSES set, it also finds races.
"""

import os
import sys


def install():
    """From now on, `import cupy` in this process gives the stand-in."""
    from support.simulated import blas, namespace, toolchain

    if is_installed():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("the real CuPy was imported before the simulated GPU was installed")
    sys.modules.update(namespace.build_modules())
    os.environ.setdefault("OPRUNTIME_CACHE_DIR", str(toolchain.CACHE / "kernels"))

    from opruntime.backends.cuda import compiler, driver

    driver.open_blas_library = blas.open_library
    driver.blas_workspace_size = lambda capability: 256
    compiler._core_count = lambda: 1  # each run of g++ has a high fixed cost, and tests run side by side already


def is_installed():
    return getattr(sys.modules.get("cupy"), "__version__", "").endswith("simulated")

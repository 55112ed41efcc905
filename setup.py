"""Builds the Cython modules in pyx/opruntime/ and the CPU kernels in pyx/kernels/. The rest is in pyproject.toml.

The kernels become one shared library per instruction set. The linker thus cannot hand a function
compiled for AVX-512 to a caller on a processor without it.
"""

import os
import platform
import shlex
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("pyx")
KERNELS = SOURCES / "kernels"

KERNEL_FLAGS = [
    *("-std=c++17", "-O2", "-g0", "-pthread", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-Wall", "-Wno-psabi"),
]
if sys.platform == "darwin":
    # A universal Python would compile every file for both processors, and for a macOS older than C++17's library.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    KERNEL_FLAGS.append("-mmacosx-version-min=11.0")
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw"]
INSTRUCTION_SETS = {
    "baseline": ["-DOPRUNTIME_VECTOR_BYTES=16"],
    "avx2": [*AVX2, "-DOPRUNTIME_VECTOR_BYTES=32"],
    "avx512": [*AVX512, "-DOPRUNTIME_VECTOR_BYTES=64"],
    "avx512_emulated": [*AVX2, "-DOPRUNTIME_VECTOR_BYTES=64"],
}


def chosen_instruction_sets() -> list[str]:
    target = os.environ.get("ARCHFLAGS") or sysconfig.get_platform()
    usual = "baseline avx2 avx512" if "x86_64" in target and "arm64" not in target else "baseline"
    return os.environ.get("OPRUNTIME_BUILD_ISAS", usual).split()


def user_flags() -> list[str]:
    """These come last, so that a sanitizer build can override the optimisation level."""
    return shlex.split(os.environ.get("CFLAGS", ""))


def kernel_library(name: str) -> Extension:
    return Extension(
        f"opruntime.backends.cpu._kernels_{name}",
        sorted(str(source) for source in KERNELS.glob("*.cpp")),
        language="c++",
        extra_compile_args=[*KERNEL_FLAGS, *INSTRUCTION_SETS[name], *user_flags()],
        extra_link_args=["-pthread", *user_flags()],
    )


def cython_module(source: Path) -> Extension:
    return Extension(
        ".".join(source.relative_to(SOURCES).with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), str(SOURCES)],
        define_macros=[(name, "NPY_2_0_API_VERSION") for name in ("NPY_NO_DEPRECATED_API", "NPY_TARGET_VERSION")],
        extra_compile_args=[os.environ.get("OPRUNTIME_BUILD_CYTHON_LEVEL", "-O2"), "-g0", *user_flags()],
    )


def is_newer(target: Path, sources: list[Path]) -> bool:
    return target.exists() and all(path.exists() and path.stat().st_mtime <= target.stat().st_mtime for path in sources)


class ParallelBuild(build_ext):
    """Compiles files side by side, and only those whose source, headers, flags or compiler have changed."""

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            jobs = [[pool.submit(self.compile, ext, source) for source in ext.sources] for ext in self.extensions]
            for extension, objects in zip(self.extensions, jobs, strict=True):
                self.link(extension, [job.result() for job in objects])

    def compile(self, extension: Extension, source: str) -> Path:
        is_kernel = Path(source).parent == KERNELS
        # The kernels use nothing of Python, so builds for several versions share their objects.
        root = Path(self.build_temp).with_name(f"kernels.{self.plat_name}") if is_kernel else self.build_temp
        folder = os.path.join(root, extension.name)
        target = Path(self.compiler.object_filenames([source], output_dir=folder)[0])
        rule, stamp = target.with_suffix(".d"), target.with_suffix(".flags")
        compilers = [os.environ[name] for name in ("CC", "CXX", "ARCHFLAGS") if name in os.environ]
        flags = repr((*compilers, extension.extra_compile_args, extension.define_macros, extension.include_dirs))
        if not self.force and rule.exists() and stamp.exists() and stamp.read_text() == flags:
            prerequisites = rule.read_text().partition(":")[2].replace("\\\n", " ")
            if is_newer(target, [Path(name) for name in shlex.split(prerequisites)]):
                return target
        target.parent.mkdir(parents=True, exist_ok=True)
        self.compiler.compile(
            [source],
            output_dir=folder,
            macros=extension.define_macros,
            include_dirs=extension.include_dirs,
            extra_postargs=[*extension.extra_compile_args, "-MMD"],
        )
        stamp.write_text(flags)
        return target

    def link(self, extension: Extension, objects: list[Path]) -> None:
        self.compiler.link_shared_object(  # which does nothing if the library is newer than the objects
            [str(path) for path in objects],
            self.get_ext_fullpath(extension.name),
            extra_postargs=extension.extra_link_args,
            target_lang=extension.language,
        )


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(
        cmdclass={"build_ext": ParallelBuild},
        ext_modules=[
            *map(kernel_library, chosen_instruction_sets()),
            *cythonize(
                [cython_module(source) for source in sorted(SOURCES.rglob("*.pyx"))],
                build_dir=f"build/cython-{numpy.__version__}",  # the C depends on NumPy's declarations
                include_path=[str(SOURCES)],
                compiler_directives={"language_level": 3},
                nthreads=os.cpu_count(),
            ),
        ],
    )

"""Builds the Cython modules in pyx/. The rest of the package's description is in pyproject.toml."""

from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCES = Path("pyx")


def extension(source: Path) -> Extension:
    return Extension(
        f"opruntime.{source.stem}",
        [str(source)],
        include_dirs=[numpy.get_include(), str(SOURCES)],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=["-O2", "-g0"],
    )


setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(SOURCES.glob("*.pyx"))],
        build_dir="build/cython",
        include_path=[str(SOURCES)],
        compiler_directives={"language_level": 3},
    )
)

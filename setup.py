"""Builds the CPU kernels, where there is a compiler. The metadata is in pyproject.toml."""

import platform
from copy import copy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("wenxin_appzoo/kernels/cpu")
# With gnu++, GCC fuses multiply and add as Clang does anyway, and in every tile alike.
FLAGS = ["-std=gnu++17", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden"]
# GCC 14 would not fuse them in the smallest tile, so a row's bits would depend on its batch.
FLAGS += ["--param=avoid-fma-max-bits=0"]
BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512bw", "-mfma"]}
    BUILDS["vnni"] = [*BUILDS["avx512"], "-mavx512vnni"]
    BUILDS["bf16"] = [*BUILDS["vnni"], "-mavx512bf16"]
    BUILDS["amx"] = [*BUILDS["bf16"], "-mamx-tile", "-mamx-bf16"]
elif platform.machine() == "aarch64":
    BUILDS["bf16"] = ["-march=armv8.2-a+bf16"]


class BuildApart(build_ext):
    """The builds share a source, so at the same time they would write one object file."""

    def build_extension(self, extension: Extension) -> None:
        own = copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    ext_modules=[
        Extension(
            f"wenxin_appzoo.kernels.cpu.{name}",
            [(SOURCES / "module.cpp").as_posix()],
            depends=[header.as_posix() for header in sorted(SOURCES.glob("*.h"))],
            define_macros=[("MODULE", name), ("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=[*FLAGS, *flags, "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # Without them, Paddle's own operations run.
        )
        for name, flags in BUILDS.items()
    ],
    cmdclass={"build_ext": BuildApart},
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"parallel": True}},
)

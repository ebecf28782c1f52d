"""Builds the native kernels and lists the packages. Everything else about the package is in pyproject.toml."""

import os
import platform
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

SOURCES = Path("qgrad/kernels/native/csrc")
# Contraction into FMA would change results between instruction sets and back ends.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wall"]
X86_VARIANTS = {
    "avx2": ["-mavx2", "-mf16c", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}


class BuildKernels(build_ext):
    """Compiles kernels.cpp once per instruction set; module.cpp picks one at run time."""

    def build_extension(self, ext: Extension) -> None:
        """Build the variants, then link them into the module."""
        if self.compiler.compiler_type == "msvc":
            raise CompileError("the native kernels need GCC or Clang")
        shared = self._openmp_flags() + shlex.split(os.environ.get("QGRAD_BUILD_FLAGS", ""))
        variants: dict[str, list[str]] = {"baseline": []}
        if platform.machine().lower() in ("x86_64", "amd64"):
            variants |= X86_VARIANTS
            ext.define_macros.append(("QGRAD_X86_VARIANTS", "1"))

        def compile_variant(name: str) -> str:
            flags = [*FLAGS, *shared, *variants[name], f"-DQGRAD_ISA={name}"]
            folder = os.path.join(self.build_temp, name)
            return self.compiler.compile([str(SOURCES / "kernels.cpp")], folder, extra_postargs=flags)[0]

        with ThreadPoolExecutor() as pool:
            ext.extra_objects = list(pool.map(compile_variant, variants))
        ext.extra_compile_args = FLAGS + shared
        ext.extra_link_args = shared
        super().build_extension(ext)

    def _openmp_flags(self) -> list[str]:
        probe = Path(self.build_temp, "openmp_probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
        try:
            self.compiler.compile([str(probe)], self.build_temp, extra_postargs=["-fopenmp"])
        except CCompilerError:
            return []
        return ["-fopenmp"]


setup(
    packages=[*find_packages(include=["qgrad", "qgrad.*"], exclude=["qgrad.conf"]), "qgrad.conf"],
    ext_modules=[
        Extension(
            "qgrad.kernels._native",
            sources=[str(SOURCES / "module.cpp")],
            depends=sorted(str(path) for path in SOURCES.iterdir()),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            language="c++",
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

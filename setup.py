"""Puts the CPU kernels into a wheel, for machines that have no compiler. All else is in pyproject.toml."""

import platform
import runpy
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

NATIVE = Path("engine/native")
RECIPE = runpy.run_path(str(NATIVE / "recipe.py"))
CAN_BUILD = platform.system() == "Linux" and shutil.which("cc") is not None


class WithKernels(build_py):
    def run(self) -> None:
        super().run()
        targets = RECIPE["TARGETS"].get(platform.machine(), {}) if CAN_BUILD and not self.editable_mode else {}
        for capability, flags in targets.items():
            built = Path(self.build_lib, "prefixflow", NATIVE, RECIPE["shipped_name"](capability))
            command = ["cc", *RECIPE["FLAGS"], *flags, *RECIPE["linking"](built)]
            if subprocess.run(command, check=False).returncode:
                self.warn(f"the wheel has no kernels for {capability}")


class Platform(Distribution):
    def has_ext_modules(self) -> bool:
        return CAN_BUILD


class ForAnyPython(bdist_wheel):
    """The kernels are loaded with ctypes."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(cmdclass={"build_py": WithKernels, "bdist_wheel": ForAnyPython}, distclass=Platform)

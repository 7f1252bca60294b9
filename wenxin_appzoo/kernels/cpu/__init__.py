"""The compiled kernels: one source, built for each instruction set at installation."""

import importlib
import os
from types import ModuleType

from wenxin_appzoo.common.errors import UserError

_BUILDS = ("portable", "avx2", "avx512", "vnni")  # Each needs more of a processor.


def usable_builds() -> dict[str, ModuleType]:
    """Those that were built, and that this processor can run."""
    found: dict[str, ModuleType] = {}
    for level, name in enumerate(_BUILDS):
        if level and level > found["portable"].widest:
            break
        try:
            found[name] = importlib.import_module(f"{__name__}.{name}")
        except ImportError:
            break
    return found


def chosen_build() -> ModuleType | None:
    """The widest, unless WENXIN_KERNELS names another, or `paddle` for none."""
    choices = {"paddle": None, **usable_builds()}
    name = os.environ.get("WENXIN_KERNELS") or list(choices)[-1]
    if name not in choices:
        raise UserError(f"WENXIN_KERNELS is '{name}'. Here it can be: {', '.join(choices)}.")
    return choices[name]

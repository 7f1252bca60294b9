"""The compiled kernels: one source, built for each instruction set at installation."""

import importlib
import os
from contextlib import suppress
from types import ModuleType

from wenxin_appzoo.common.errors import UserError


def usable_builds() -> dict[str, ModuleType]:
    """Those that were built, and that this processor can run. Each needs more than the last."""
    found: dict[str, ModuleType] = {}
    with suppress(ImportError):
        for name in importlib.import_module(f"{__name__}.portable").runnable.split():
            found[name] = importlib.import_module(f"{__name__}.{name}")
    return found


def chosen_build() -> ModuleType | None:
    """The widest, unless WENXIN_KERNELS names another, or `paddle` for none."""
    choices = {"paddle": None, **usable_builds()}
    name = os.environ.get("WENXIN_KERNELS") or list(choices)[-1]
    if name not in choices:
        raise UserError(f"WENXIN_KERNELS is '{name}'. Here it can be: {', '.join(choices)}.")
    return choices[name]

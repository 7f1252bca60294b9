"""What to tell a run that does not fit its device."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from wenxin_appzoo.api.planning import read_run
from wenxin_appzoo.checkpoints.run_layout import CHECKPOINTS, saved_steps
from wenxin_appzoo.common.device_memory import OutOfDeviceMemory, explained
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.runtime import load_paddle
from wenxin_appzoo.config import Config
from wenxin_appzoo.reports.memory import search
from wenxin_appzoo.reports.memory.estimate import Estimator
from wenxin_appzoo.reports.memory.text import describe, overrides

_UNPLANNED = "Lower batch_size, and raise trainer.gradient_accumulation_steps to match."


def with_advice_on_memory(run: Callable[[], dict[str, Any]], config: Config) -> dict[str, Any]:
    """No context manager, whose frame would hold the traceback, and so the run's tensors."""
    if not config.trainer.is_do_train:
        with explained(
            "in this run", "Use the CPU (trainer.PADDLE_PLACE_TYPE=cpu), or a larger device."
        ):
            return run()
    try:
        with explained("in training", partial(_what_fits, config)):
            return run()
    except OutOfDeviceMemory as error:
        gc.collect()  # A model refers to itself, and a program may try again at once.
        saved = saved_steps(Path(config.trainer.output_path), CHECKPOINTS)
        where = "No checkpoint had been saved."
        if saved:
            where = f"The last checkpoint, {saved[max(saved)]}, is whole; --resume goes on from it."
        raise OutOfDeviceMemory(f"{error}\n\n{where}") from None


def _what_fits(config: Config) -> str:
    paddle, devices = load_paddle(), launched_processes()
    if not paddle.get_device().startswith("gpu"):  # Only a GPU tells its size in every Paddle.
        return f"{_UNPLANNED} `wenxin plan CONFIG --memory GB` finds settings that fit."
    try:
        work, own = read_run(config, devices, "gpu")
    except UserError:  # A baseline has no plan.
        return _UNPLANNED
    memory, estimator = paddle.device.cuda.get_device_properties().total_memory, Estimator(work)
    advice = f"`wenxin plan` says:\n\n{describe(work, own, devices, memory)}"
    if search.fits(estimator, own, memory):
        advice += "\nSo another program may be using the GPU: see nvidia-smi."
        if own.parallel.ep_size > 1:
            advice += " Or this rank's experts got more than their share of the tokens."
        least = search.least(estimator, search.setups(estimator, own, devices))
        if estimator.peak(least) < estimator.peak(own):
            advice += f" This needs the least memory:\n  {' '.join(overrides(own, least))}"
    return advice.rstrip()

"""The model as a run began, for samples that did not exist then. No second network is built."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.adapters.adapter import adapters_disabled
from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.param_state import on_host
from wenxin_appzoo.checkpoints.weights import trainable_state, write_tensors
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.training.job import Job

_FILE = "reference_policy.safetensors"


class ReferencePolicy:
    """New adapters are switched off. Other weights that train are kept on the host, and saved."""

    def __init__(self, job: Job, checkpoint: Path | None) -> None:
        self._model, lora = job.model, job.model.options.lora
        self._trained: dict[str, Tensor] = trainable_state(job.model)
        self._start: Mapping[str, np.ndarray] = {}
        if checkpoint and (checkpoint / _FILE).is_file():
            self._start = dict(open_tensors(checkpoint / _FILE))
        elif not lora or lora.modules_to_save or job.options.load_parameters:
            if checkpoint:
                raise UserError(
                    f"{checkpoint} has no reference model, as its run had no KL penalty. To start "
                    "a new run from its weights, name it in trainer.load_parameters."
                )
            self._start = self._values()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if not self._start:
            with adapters_disabled(self._model):
                yield
            return
        current = self._values()
        try:
            self._set(self._start)
            yield
        finally:
            self._set(current)

    def save(self, checkpoint: Path) -> None:
        if self._start:
            write_tensors(checkpoint / _FILE, dict(self._start))

    def _values(self) -> dict[str, np.ndarray]:
        return {name: np.array(on_host(tensor)) for name, tensor in self._trained.items()}

    def _set(self, values: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._trained.items():
            tensor.set_value(paddle.to_tensor(values[name]).astype(tensor.dtype))

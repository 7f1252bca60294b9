"""Quantization-aware training (QAT): the static scales of activations follow their ranges."""

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.networks.layers.basic import Linear
from wenxin_appzoo.quantization.ranges import Ranges
from wenxin_appzoo.training.callbacks.callback import Callback
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.options import TrainerOptions


class Qat(Callback):
    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        return job.model.ranges is not None

    def on_step_begin(self, step: int) -> None:
        self._step = step

    def on_batch_begin(self, batch: Examples, weight: float) -> None:
        # Under EP, the experts of a rank with no rows of its own get those of the others.
        self.model.ranges.begin(self._step, counts=weight > 0 or self.ranks.layout.ep_size > 1)

    def on_step_end(self, step: int) -> None:
        self.model.ranges.settle(self._step, self._over_ranks)

    def _over_ranks(self, own: Ranges) -> Ranges:
        layers = self.model.network.named_sublayers("network")
        paths = [path for path, layer in layers if isinstance(layer, Linear)]
        largest = self.ranks.stacked([own.get(path, -1) for path in paths]).max(axis=0).tolist()
        return {path: value for path, value in zip(paths, largest, strict=True) if value >= 0}

"""Models that predict the next token."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import INFERENCES
from wenxin_appzoo.data.examples import Examples, positions
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.evaluation.intervals import Estimates
from wenxin_appzoo.kernels.batched_cache import BatchedLayout
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.kernels.distillation import TopK
from wenxin_appzoo.kernels.kv_cache import DecodeBatch
from wenxin_appzoo.models.language_teacher import IDS, PROBS, teacher_in
from wenxin_appzoo.models.metrics import perplexity_estimates, perplexity_of
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.options import PretrainOptions, SftOptions
from wenxin_appzoo.networks.layers.vision_inputs import VisionInputs


class LanguageModel(Model):
    """A batch has `targets`: for each position the token to predict from it, or -1."""

    inference_type = "GenerationInference"
    export_format = "huggingface"
    report_sections: ClassVar[tuple[str, ...]] = ("replies",)

    @property
    def generates(self) -> bool:
        """A subclass with an Inference and a `forward` or `predict` of its own does not."""
        kind = type(self)
        is_own = kind.predict is not LanguageModel.predict or kind.forward is not Model.forward
        return not is_own or bool(INFERENCES.options_of(self.inference_type).generates)

    def run(self, batch: Examples) -> Tensor:
        """In a pipeline, ranks call `inputs` and `outputs` themselves: override those, not this."""
        return self.outputs(self.network(*self.inputs(batch)), batch)

    def inputs(self, batch: Examples) -> tuple[Any, ...]:
        return self.inputs_with(batch, self.parts(batch))

    def inputs_with(self, batch: Examples, parts: np.ndarray) -> tuple[Any, ...]:
        """For rows that are laid out as `parts` says, whichever Model they were read for."""
        ids, learned = batch["input_ids"], batch["targets"] >= 0
        vision, forks = self._vision(batch, everywhere=True), None
        if "branches" in batch.names and batch["branches"].size:
            parts, forks = _with_branches(batch, parts)
        elif not vision and parts.shape[1] == 1 and (shared := common_prefix_length(batch)):
            # Such as a system prompt. It is computed once, as a trunk whose branches are the rows.
            kept = positions(batch.lengths) >= shared
            kept[:shared] = True
            ids, learned = ids[kept], learned[kept]
            parts = np.r_[shared, batch.lengths - shared][None]
        layout = SharedPrefix(parts, forks)
        if vision and forks is not None:
            # A branch has no images, and only those before its fork move its positions.
            vision = replace(vision, offsets=vision.offsets[layout.anchors()])
        return _arguments(ids, layout, np.flatnonzero(learned), vision)

    def outputs(self, hidden: Tensor, batch: Examples) -> Tensor:
        """The log-probability of each target, in order."""
        targets = batch["targets"][batch["targets"] >= 0]
        return self.network.log_probs(hidden, paddle.to_tensor(targets, "int64"))

    def predict(self, batch: Examples) -> Tensor:
        return self.next_logits(batch) if self.generates else self(self.network.arrange(batch))

    def calibrate(self, batch: Examples) -> None:
        self.network(*self.every_token(batch))

    def next_logits(self, batch: Examples) -> Tensor:
        """The logits of the token after each row."""
        layout, last = SharedPrefix(batch.lengths[:, None]), np.cumsum(batch.lengths) - 1
        hidden = self.states(batch["input_ids"], layout, last, self._vision(batch))
        return self.network.logits(hidden)

    def every_token(self, batch: Examples) -> tuple[Any, ...]:
        """As `inputs`, for the states of all tokens of any Reader's rows."""
        ids, layout = batch["input_ids"], SharedPrefix(batch.lengths[:, None])
        return _arguments(ids, layout, np.arange(len(ids)), self._vision(batch))

    def states(
        self,
        ids: np.ndarray,
        layout: SharedPrefix | DecodeBatch | BatchedLayout,
        wanted: np.ndarray,
        vision: VisionInputs | None = None,
    ) -> Tensor:
        return self.network(*_arguments(ids, layout, wanted, vision))

    def parts(self, batch: Examples) -> np.ndarray:
        """The lengths of each row's trunk and branches."""
        return batch.lengths[:, None]

    def huggingface_config(self) -> dict[str, Any]:
        return self.config.to_json()

    def _vision(self, batch: Examples, everywhere: bool = False) -> VisionInputs | None:
        if not (settings := self.assets.images):
            return None
        rows, images = batch.rows("input_ids"), images_of(batch)
        return self.network.vision_inputs(rows, images, settings, everywhere)


class Sft(LanguageModel):
    """For rows that a teacher has scored, `outputs` has a second column: each token's loss."""

    Options: ClassVar[type] = SftOptions

    def outputs(self, hidden: Tensor, batch: Examples) -> Tensor:
        teacher = teacher_in(self.options)
        if not teacher or not (IDS in batch.names or self.training):
            return super().outputs(hidden, batch)
        if IDS not in batch.names:
            raise UserError(
                "model.teacher: the training rows lack the teacher's probabilities. In "
                f"{self.options.type}'s Options, prepare_data must apply that of its base."
            )
        targets = paddle.to_tensor(batch["targets"][batch["targets"] >= 0], "int64")
        ids, probs = (batch[name].reshape(len(targets), -1) for name in (IDS, PROBS))
        taught = TopK(paddle.to_tensor(ids, "int64"), paddle.to_tensor(probs))
        losses, log_probs = self.network.distillation_loss(
            hidden, targets, taught, teacher.temperature, teacher.weight
        )
        return paddle.stack([log_probs, losses], axis=1)

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        if IDS not in batch.names:
            return {"cross_entropy": -outputs.sum()}
        # The terms are apart only for the log. The second carries the gradient of their sum.
        hard = outputs[:, 0].detach() * (self.options.teacher.weight - 1)
        return {"cross_entropy": hard.sum(), "teacher_loss": (outputs[:, 1] - hard).sum()}

    def count(self, term: str, batch: Examples) -> float:
        return int((batch["targets"] >= 0).sum())

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        ends = np.cumsum([(targets >= 0).sum() for targets in batch.each("targets")])
        log_probs = outputs[:, 0] if IDS in batch.names else outputs
        rows = np.split(log_probs.detach().numpy(), ends[:-1])
        return {"sum_and_count": np.array([[row.sum(dtype=float), len(row)] for row in rows])}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        total, count = observed["sum_and_count"].sum(axis=0)
        return {"perplexity": perplexity_of(-total / count)}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        sums, counts = observed["sum_and_count"].T
        return perplexity_estimates(-sums, counts)


class Pretrain(Sft):
    """Every token is learned. A row may be several `parts` that do not see each other.

    Its options have no `teacher`, whose cache would be some hundred times a corpus's size.
    """

    Options = PretrainOptions

    def parts(self, batch: Examples) -> np.ndarray:
        return batch["parts"][:, None]


def common_prefix_length(batch: Examples) -> int:
    """How many tokens all rows begin with, before any is learned from."""
    starts = np.cumsum(batch.lengths) - batch.lengths
    places = starts[:, None] + np.arange(batch.lengths.min())
    ids = batch["input_ids"][places]
    alike = ((ids == ids[0]) & (batch["targets"][places] < 0)).all(axis=0)
    return int(np.argmin(np.append(alike, False))) if len(batch) > 1 else 0


def _with_branches(batch: Examples, usual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `parts` and `forks` of a `SharedPrefix`. A row that lists no branches has the `usual`."""
    rows = [
        own.reshape(-1, 2) if own.size else np.c_[np.full(len(branches), trunk), branches]
        for own, (trunk, *branches) in zip(batch.each("branches"), usual, strict=True)
    ]
    table = np.zeros((len(rows), max(map(len, rows)), 2), np.int64)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    forks, lengths = table[..., 0], table[..., 1]
    return np.c_[batch.lengths - lengths.sum(axis=1), lengths], forks


def _arguments(
    ids: np.ndarray,
    layout: SharedPrefix | DecodeBatch | BatchedLayout,
    wanted: np.ndarray,
    vision: VisionInputs | None,
) -> tuple[Any, ...]:
    tensor = partial(paddle.to_tensor, dtype="int64")
    return tensor(ids), tensor(layout.positions), layout, tensor(wanted), vision

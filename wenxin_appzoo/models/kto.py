"""KTO (Ethayarajh et al., 2024): learning from single replies that are marked good or bad."""

import math
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.intervals import Estimates, mean
from wenxin_appzoo.models.feedback_options import KtoOptions
from wenxin_appzoo.models.language import LanguageModel


class Kto(LanguageModel):
    """A row's prompt is also continued by another row's reply, which measures how far the model
    has drifted from its reference: the KL estimate.
    """

    Options = KtoOptions
    report_sections = ("scored_replies",)

    @property
    def needs_reference(self) -> bool:
        return True

    def inputs(self, batch: Examples) -> tuple[Any, ...]:
        return super().inputs(_with_other_replies(batch))

    def outputs(self, hidden: Tensor, batch: Examples) -> Tensor:
        """`[rows, 2]`: the log-probability of its own reply, and of the other."""
        rows = zip(batch.each("targets"), batch.each("other_reply"), strict=True)
        lengths = [n for targets, other in rows for n in (int((targets >= 0).sum()), len(other))]
        replies = paddle.split(super().outputs(hidden, _with_other_replies(batch)), lengths)
        return paddle.stack([reply.sum() for reply in replies]).reshape([-1, 2])

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        options, (own, kl) = self.options, self._ratios(outputs, batch)
        good = batch["desirable"] > 0
        weights = np.where(good, options.desirable_weight, options.undesirable_weight)
        signs, weights = (
            paddle.to_tensor(it, "float32") for it in (np.where(good, 1, -1), weights)
        )
        return {"kto_loss": (weights * F.sigmoid(-signs * options.beta * (own - kl))).sum()}

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        own, kl = self._ratios(outputs.detach(), batch)
        rewards, kls = self.options.beta * own.numpy(), np.full(len(batch), kl.item())
        return {"reward": rewards, "kl": kls, "desirable": batch["desirable"] > 0}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        scores = {
            name: float(it.mean()) if len(it) else math.nan for name, it in _sides(observed).items()
        }
        margin = scores["reward_chosen"] - scores["reward_rejected"]
        return scores | {"reward_margin": margin, "kl": float(observed["kl"].mean())}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        return {name: mean(rewards) for name, rewards in _sides(observed).items()}

    def _ratios(self, outputs: Tensor, batch: Examples) -> tuple[Tensor, Tensor]:
        """Each reply's log-ratio to the reference, and the micro-batch's KL estimate."""
        own, other = paddle.unbind(outputs - paddle.to_tensor(batch["reference"].reshape(-1, 2)), 1)
        return own, other.detach().mean().clip(min=0)


def _sides(observed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    rewards, good = observed["reward"], observed["desirable"]
    return {"reward_chosen": rewards[good], "reward_rejected": rewards[~good]}


def _with_other_replies(batch: Examples) -> Examples:
    """Each as a branch from the last token of the prompt, which is thus computed once."""
    rows = []
    for values in zip(*map(batch.each, batch.names), strict=True):
        row = dict(zip(batch.names, values, strict=True))
        ids, other, fork = row["input_ids"], row["other_reply"], np.argmax(row["targets"] >= 0)
        row["input_ids"] = np.r_[ids, ids[fork], other[:-1]]
        row["targets"], row["branches"] = np.r_[row["targets"], other], np.r_[fork, len(other)]
        rows.append(row)
    return Examples.of(rows)

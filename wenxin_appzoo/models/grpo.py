"""GRPO (Shao et al., 2024): each prompt's completions are weighed against each other's rewards."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.models.grpo_options import GrpoOptions
from wenxin_appzoo.models.language import LanguageModel

_MOST_LOG_RATIO = 40  # Its exponential, and that squared, are finite in fp32.


class Grpo(LanguageModel):
    """A row is a prompt, once, with its completions as branches. `groups.py` makes the rows."""

    Options = GrpoOptions
    best_metric = "reward"
    greater_is_better = {"reward": True}  # noqa: RUF012
    report_sections = ("scored_replies",)
    evaluates_at_start = True

    def outputs(self, hidden: Tensor, batch: Examples) -> Tensor:
        """Under the temperature of the sampling."""
        return super().outputs(hidden / self.options.temperature, batch)

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        lengths = _lengths(batch)
        losses = -paddle.minimum(*self._surrogates(outputs, batch))
        if "reference" in batch.names:
            losses += self.options.beta * _kl(outputs, batch)
        if self.options.loss_type == "grpo":
            losses /= paddle.to_tensor(lengths.repeat(lengths), "float32")
        return {"policy_loss": losses.sum()}

    def count(self, term: str, batch: Examples) -> float:
        return int(batch["divisor"].sum())

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        outputs, sums = outputs.detach(), {"tokens": outputs.shape[0]}
        if self.options.beta:
            sums["kl"] = _kl(outputs, batch).sum().item() if "reference" in batch.names else 0
        if self.options.num_iterations > 1:
            free, clipped = self._surrogates(outputs, batch)
            sums["clip_ratio"] = (clipped < free).sum().item()
        return {name: np.array([total], float) for name, total in sums.items()}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        names = (name for name in ("kl", "clip_ratio") if name in observed)
        return {name: float(observed[name].sum() / observed["tokens"].sum()) for name in names}

    def _surrogates(self, outputs: Tensor, batch: Examples) -> tuple[Tensor, Tensor]:
        """Each token's advantage times its importance ratio: as it is, and clipped."""
        options, lengths, log_ratios = self.options, _lengths(batch), _log_ratios(outputs, batch)
        if options.importance_sampling_level == "sequence":
            completions = log_ratios.split(lengths.tolist())
            log_ratios = paddle.concat([it.mean().expand(it.shape) for it in completions])
        ratios = log_ratios.exp()
        advantages = paddle.to_tensor(batch["advantages"].repeat(lengths), "float32")
        high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        # With one iteration, a ratio is 1. At an `epsilon` of 0, a clip would hide its gradient.
        clipped = ratios.clip(1 - options.epsilon, 1 + high) if "old" in batch.names else ratios
        return ratios * advantages, clipped * advantages


def _lengths(batch: Examples) -> np.ndarray:
    """Of each completion."""
    return batch["branches"][1::2]


def _log_ratios(outputs: Tensor, batch: Examples) -> Tensor:
    """To the policy that sampled."""
    old = paddle.to_tensor(batch["old"]) if "old" in batch.names else outputs.detach()
    return (outputs - old).clip(max=_MOST_LOG_RATIO)


def _kl(outputs: Tensor, batch: Examples) -> Tensor:
    """Schulman's k3 estimate. The importance ratio makes its gradient unbiased."""
    gaps = (paddle.to_tensor(batch["reference"]) - outputs).clip(max=_MOST_LOG_RATIO)
    return (gaps.exp() - gaps - 1) * _log_ratios(outputs, batch).exp()

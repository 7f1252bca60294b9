"""A reward model: one number for a conversation, learned from preference pairs."""

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.intervals import Estimates, mean, proportion
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.models.feedback_options import RewardOptions
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.layers.basic import Linear
from wenxin_appzoo.networks.layers.tokens import Tokens
from wenxin_appzoo.networks.specs import LinearSpec

_STD = 0.02


class Reward(Model):
    """A row to train on is two sequences, the chosen one first. Each gets a row of outputs."""

    Options = RewardOptions
    inference_type = Options.inference_type
    export_format, best_metric = "huggingface", "acc"
    report_sections = ()

    def __init__(self, options: RewardOptions, config: DecoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        self.score = Linear(LinearSpec(config.output_size, 1, _STD, bias=False))

    def forward(self, tokens: Tokens) -> Tensor:
        return self._scored(self.network.pool(tokens))

    def run(self, batch: Examples) -> Tensor:
        """What a pair's sequences begin with is computed once."""
        if "margin" not in batch.names or type(self).forward is not Reward.forward:
            return super().run(batch)
        ids, parts = [], []
        for row, (length, _) in zip(
            batch.each("input_ids"), batch.each("sequence_lengths"), strict=True
        ):
            chosen, rejected = row[:length], row[length:]
            most = min(len(chosen), len(rejected)) - 1
            shared = int(np.append(chosen[:most] != rejected[:most], True).argmax())
            ids += [chosen, rejected[shared:]]
            parts.append([shared, len(chosen) - shared, len(rejected) - shared])
        layout, ends = SharedPrefix(np.array(parts)), np.cumsum(parts).reshape(-1, 3)[:, 1:]
        arrays = np.concatenate(ids), layout.positions, ends.ravel() - 1
        tokens, positions, last = (paddle.to_tensor(array, "int64") for array in arrays)
        return self._scored(self.network(tokens, positions, layout, last))

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        chosen, rejected = paddle.unbind(outputs.reshape([-1, 2]), 1)
        losses = -F.log_sigmoid(chosen - rejected - paddle.to_tensor(batch["margin"]))
        centering = self.options.center_rewards_coefficient * (chosen + rejected).square()
        return {"preference_loss": (losses + centering).sum()}

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        return {"rewards": outputs.detach().numpy().reshape(-1, 2), "margin": batch["margin"]}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: float(values.mean()) for name, values in _by_pair(observed).items()}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        pairs, total = _by_pair(observed), observed["rewards"].sum(axis=1)
        losses = np.logaddexp(0, observed["margin"] - pairs["reward_margin"])
        losses += self.options.center_rewards_coefficient * total**2
        means = {name: mean(values) for name, values in pairs.items()}
        return means | {"acc": proportion(pairs["acc"]), "loss": mean(losses, positive=True)}

    def huggingface_config(self) -> dict[str, Any]:
        if type(self).forward is not Reward.forward:
            return super().huggingface_config()
        return self.labelled_config("ForSequenceClassification", ["score"])

    def _scored(self, states: Tensor) -> Tensor:
        return self.score(states).astype("float32")


def _by_pair(observed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    chosen, rejected = observed["rewards"].T
    return {
        "acc": chosen > rejected,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
    }

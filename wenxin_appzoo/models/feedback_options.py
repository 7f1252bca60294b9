"""Options of the Models that learn from judgments of replies: reward models and KTO."""

from collections.abc import Mapping
from dataclasses import dataclass

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.models.encoder_options import HeadOptions
from wenxin_appzoo.models.model_options import Inputs, ModelOptions
from wenxin_appzoo.models.options import DpoOptimization, LanguageOptions
from wenxin_appzoo.networks.base import Network

_MOST_IMBALANCE = 2


@dataclass(frozen=True, kw_only=True)
class RewardOptions(HeadOptions):
    network_kind, lm_head = "decoder", False
    reader_type, inference_type = "RewardReader", "RegressionInference"
    metrics = ("acc", "reward_chosen", "reward_rejected", "reward_margin")

    center_rewards_coefficient: float = option(
        0.0, "The weight of a penalty that keeps a pair's mean reward near 0.", minimum=0
    )

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        stated = saved.stated
        has_one_output = len(stated.get("id2label") or ()) == 1 or stated.get("num_labels") == 1
        is_ours = saved.has_head("SequenceClassification") and "sentence_transformers" not in stated
        return cls.manifest_for(saved) if has_one_output and is_ours else None

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        if config.get("dataset_reader.train_reader.config.mask_history"):
            key = "dataset_reader.train_reader.config.mask_history"
            config.note_unused({key: "a reward is given to a whole conversation"})
        return super().validate(config, saved, trained)

    def head_sizes(self, network: Network) -> list[int]:
        return [network.output_size]


@dataclass(frozen=True, kw_only=True)
class KtoOptions(LanguageOptions):
    reader_type = "KtoReader"

    optimization: DpoOptimization = option(
        DpoOptimization, "The optimizer and its learning rate schedule."
    )
    beta: float = option(
        0.1, "The strength of the KL penalty toward the reference model.", exclusiveMinimum=0
    )
    desirable_weight: float = option(1.0, "The weight of a good reply's loss.", minimum=0)
    undesirable_weight: float = option(1.0, "The weight of a bad reply's loss.", minimum=0)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        if "train" not in data:
            return
        good = int(data["train"]["desirable"].sum())
        bad = len(data["train"]) - good
        weights = good * self.desirable_weight, bad * self.undesirable_weight
        if max(weights) > _MOST_IMBALANCE * min(weights):
            remedy = f"Set model.undesirable_weight to about {weights[0] / (bad or 1):.2g}."
            log.warning(
                f"There are {good} good replies and {bad} bad ones, so one kind will outweigh the "
                f"other. {remedy if good and bad else 'Add some of the other kind.'}"
            )

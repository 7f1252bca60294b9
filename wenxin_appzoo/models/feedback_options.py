"""Options of the Models that learn from judgments of replies: reward models and KTO."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.tokenizers.settings import read_settings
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
        if not (has_one_output and is_ours and (known := cls.manifest_for(saved))):
            return None
        if stated.get("problem_type") == "regression" or not read_settings(saved.assets_folder).get(
            "chat_template"
        ):
            raise UserError(
                f"{saved.folder} is a decoder with one output, but no reward model: it is for "
                "regression, or has no chat template. That is not supported."
            )
        log.info(f"{saved.folder} is taken for a reward model, which scores conversations.")
        return known

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        if config.trainer.parallel.pp_size > 1:
            message = "a pipeline has no place for a reward model's head. Use tp_size or sharding."
            raise config.error("trainer.parallel.pp_size", message)
        if "freeze_vision_tower" in saved.network.option_keys:
            raise config.error("model.type", "a reward model takes no images. Use a text model.")
        unread = "mask_history", "train_on_prompt", "train_on_empty_think"
        _note_unread(config, unread, "a reward is given to a whole conversation")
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

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        _note_unread(config, ["train_on_prompt"], "only a row's last reply is judged")
        return super().validate(config, saved, trained)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        for phase in data.keys() - {"train"}:
            if len(set(data[phase]["desirable"])) == 1:
                log.warning(f"The {phase} replies are all of one kind, so reward_margin is NaN.")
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


def _note_unread(config: RunConfig, names: Iterable[str], reason: str) -> None:
    keys = (f"dataset_reader.train_reader.config.{name}" for name in names)
    config.note_unused({key: reason for key in keys if config.get(key)})

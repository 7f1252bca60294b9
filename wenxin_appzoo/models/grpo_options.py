"""Options of GRPO."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.scorer import ScorerOptions
from wenxin_appzoo.models.model_options import Inputs, ModelOptions
from wenxin_appzoo.models.options import DpoOptimization, LanguageOptions

_READER = "dataset_reader.train_reader.config"


@dataclass(frozen=True, kw_only=True)
class GrpoOptions(LanguageOptions):
    reader_type, learns_replies, on_policy = "GrpoReader", False, True
    # A reward may name code, and none runs from a saved model.
    local_keys = (*LanguageOptions.local_keys, "rewards")

    optimization: DpoOptimization = option(
        DpoOptimization, "The optimizer and its learning rate schedule."
    )
    rewards: list[ScorerOptions] = option(list, "Scorers, whose weighted sum is the reward.")
    num_generations: int = option(8, "The completions sampled for each prompt.", minimum=2)
    max_completion_length: int = option(512, "The most tokens in a completion.", minimum=1)
    temperature: float = option(1.0, "The sampling temperature.", exclusiveMinimum=0)
    top_p: float = option(1.0, "Nucleus sampling: the probability kept.", minimum=0, maximum=1)
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0: all.", minimum=0)
    loss_type: Literal["grpo", "dr_grpo", "dapo"] = option(
        "dapo",
        "What the tokens' losses are divided by: their completion's length (`grpo`), "
        "`max_completion_length` (`dr_grpo`), or the update's mean length (`dapo`).",
    )
    scale_rewards: Literal["group", "batch", "none"] = option(
        "group", "The rewards whose standard deviation divides an advantage."
    )
    beta: float = option(
        0.0, "The weight of the KL penalty toward the starting model. 0: none.", minimum=0
    )
    num_iterations: int = option(1, "The updates made from each set of samples.", minimum=1)
    epsilon: float = option(0.2, "How far the importance ratio is from 1 at its clip.", minimum=0)
    epsilon_high: float | None = option(None, "The same, above 1. Unset: `epsilon`.", minimum=0)
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", "`sequence` is GSPO: one importance ratio for a whole completion."
    )
    mask_truncated_completions: bool = option(
        False, "Leave the completions that have no end token out of the loss."
    )

    @property
    def updates_per_batch(self) -> int:
        return self.num_iterations

    @property
    def sampled_tokens(self) -> int:
        return self.num_generations * self.max_completion_length

    @property
    def reward_scorers(self) -> list[ScorerOptions]:
        return self.rewards

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        trainer = config.trainer
        if not self.rewards and (trainer.is_do_train or not (trainer.exports or trainer.scorers)):
            example = '[{"type": "Regex", "pattern": "..."}]'
            raise config.error("model.rewards", f"GRPO needs a reward. List some, as in {example}.")
        for key in filter(config.get, (f"{_READER}.packing", f"{_READER}.in_tokens")):
            message = "completions have no length in advance. Remove it: batch_size counts prompts."
            raise config.error(key, message)
        if self.beta and self.quantization and not self.lora:
            message = "quantization-aware training has no reference model. Use LoRA, or beta 0."
            raise config.error("model.beta", message)
        unread = "mask_history", "train_on_prompt", "train_on_empty_think"
        keys = filter(config.get, (f"{_READER}.{name}" for name in unread))
        config.note_unused(dict.fromkeys(keys, "all that is sampled is learned from, and no more"))
        return super().validate(config, saved, trained)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        longest = max((int(rows.lengths.max()) for rows in data.values()), default=0)
        if self.max_completion_length > (room := inputs.assets.max_positions - longest):
            message = f"the longest prompt leaves only {room} of the model's positions. Lower it."
            raise config.error("model.max_completion_length", message)

    def resume_signature(self) -> dict[str, Any]:
        return super().resume_signature() | {"rewards": list(map(asdict, self.rewards))}

    def unused_keys(self) -> dict[str, str]:
        clips = ("epsilon", "epsilon_high", "importance_sampling_level")
        changed = (key for key in clips if getattr(self, key) != getattr(GrpoOptions, key))
        reason = "with num_iterations 1, the importance ratio is always 1"
        unused = dict.fromkeys(changed, reason) if self.num_iterations == 1 else {}
        return super().unused_keys() | unused

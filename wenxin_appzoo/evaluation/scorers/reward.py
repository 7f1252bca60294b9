"""The options of `RewardModel`. The class is in `api/`, which can open a model."""

from dataclasses import dataclass

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.evaluation.scorer import ScorerOptions


@dataclass(frozen=True, kw_only=True)
class RewardModelOptions(ScorerOptions):
    path: str = option(REQUIRED, "A trained `Reward` model: its run, checkpoint or export.")
    batch_size: int = option(8, "The replies that it scores at once.", minimum=1)

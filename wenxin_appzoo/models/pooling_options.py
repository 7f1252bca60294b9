"""How a Model makes one vector of a text, and where it takes that from if the config is silent."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, TypeVar

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.checkpoints.sentence_transformers import POOLING_FLAGS
from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import did_you_mean
from wenxin_appzoo.models.model_options import ModelOptions

P = TypeVar("P", bound=ModelOptions)


@dataclass(frozen=True, kw_only=True)
class Dense:
    size: int = option(REQUIRED, "The size of its output.", minimum=1)
    bias: bool = option(True, "Whether it has a bias.")
    activation: Literal["identity", "tanh", "relu", "gelu", "sigmoid"] = option(
        "identity", "What follows it."
    )


@dataclass(frozen=True, kw_only=True)
class PoolingOptions(ModelOptions):
    pooling: str | None = option(
        None,
        "How the tokens' states become one vector: `mean`, `cls`, `lasttoken`, `max`, "
        "`weightedmean`, `mean_sqrt_len_tokens`, or several, as in `cls+mean`. Unset: as the "
        "pretrained embedding model does. For any other, `Embedding` takes the mean, or a "
        "decoder's last token, and the other types BERT's pooler.",
    )
    dense: list[Dense] | None = option(
        None, "Linear layers after `pooling`. Unset: those of the pretrained embedding model."
    )

    @property
    def modes(self) -> list[str]:
        return self.pooling.split("+") if self.pooling else []

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        for mode in (mode for mode in self.modes if mode not in POOLING_FLAGS):
            message = f"'{mode}' is not one of: {', '.join(POOLING_FLAGS)}."
            raise config.error("model.pooling", message + did_you_mean(mode, POOLING_FLAGS))
        if self.dense and not self.pooling:
            raise config.error("model.dense", "follows model.pooling. Set that too.")
        return super().validate(config, saved, trained)

    def pooled_size(self, width: int) -> int:
        """From states of that width."""
        return self.dense[-1].size if self.dense else width * max(len(self.modes), 1)

    def dense_sizes(self, width: int) -> list[int]:
        sizes = [width * len(self.modes), *(layer.size for layer in self.dense or ())]
        return [size for a, b in pairwise(sizes) for size in (a * b, b)]


def inheriting(options: P, saved: SavedModel, *keys: str) -> P:
    """With the pretrained model's values for those of `keys` that are unset."""
    known = saved.manifest or saved.recognized
    theirs: dict[str, Any] = {key: known.model.get(key) for key in keys} if known else {}
    unset = {k: v for k, v in theirs.items() if getattr(options, k) is None and v is not None}
    typed = checked(ModelOptions, unset | {"type": options.type}, str(saved.folder))
    return replace(options, **{key: getattr(typed, key) for key in unset})

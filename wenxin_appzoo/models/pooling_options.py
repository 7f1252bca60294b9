"""How a Model makes one vector of a text, and where it takes that from if the config is silent."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, TypeVar

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.checkpoints.sentence_transformers import POOLING_FLAGS, read_embedder
from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.models.model_options import ModelOptions
from wenxin_appzoo.models_hub.layout import MODULES
from wenxin_appzoo.models_hub.snapshots import lacking_modules

Json = dict[str, Any]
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
        "decoder's last token, and the other types BERT's pooler, which `pooler` also names.",
    )
    dense: list[Dense] | None = option(
        None,
        "Linear layers after `pooling`. Unset: the pretrained model's, if it pools alike.",
    )

    @property
    def modes(self) -> list[str]:
        return self.pooling.split("+") if self.pooling else []

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        for mode in set(self.modes if pools(self) else ()) - POOLING_FLAGS.keys():
            message = f"'{mode}' is not one of: {', '.join(POOLING_FLAGS)}."
            raise config.error("model.pooling", message + did_you_mean(mode, POOLING_FLAGS))
        if self.dense and not self.pooling and MODELS.is_built_in(self.type):
            raise config.error("model.dense", "follows model.pooling. Set that too.")
        return super().validate(config, saved, trained)

    def pooled_size(self, width: int) -> int:
        """From states of that width."""
        return self.dense[-1].size if self.dense else width * max(len(self.modes), 1)

    def dense_sizes(self, width: int) -> list[int]:
        sizes = [width * len(self.modes), *(layer.size for layer in self.dense or ())]
        return [size for a, b in pairwise(sizes) for size in (a * b, b)]


def pools(options: object) -> bool:
    """Whether it states a `pooling`, which in a user's subclass may be a key of their own."""
    ours = PoolingOptions.__dataclass_fields__["pooling"]
    is_ours = getattr(options, "__dataclass_fields__", {}).get("pooling") is ours
    return is_ours and bool(getattr(options, "pooling", None))


def embedder_settings(saved: SavedModel) -> tuple[Json, Json] | None:
    """The keys of `model` and of a reader's config, if it is a folder of sentence-transformers."""
    if saved.has_head("Classification"):
        return None
    if (folder := saved.modules_folder) in lacking_modules:
        raise UserError(
            f"{folder} lacks the model's pooling, and its hub is out of reach. Run once with a "
            "connection."
        )
    return read_embedder(folder) if (folder / MODULES).is_file() else None


def inheriting(options: P, saved: SavedModel, theirs: Json, *keys: str) -> P:
    """With the pretrained model's values for those of `keys` that are unset."""
    unset = {key: theirs.get(key) for key in keys if getattr(options, key) is None}
    typed = checked(ModelOptions, unset | {"type": options.type}, str(saved.folder))
    return replace(options, **{key: getattr(typed, key) for key in unset})


def with_pretrained_pooling(options: Any, saved: SavedModel, *more: str) -> Any:
    """With its Dense layers too, unless another pooling is stated. `more` are further keys."""
    theirs = saved.manifest.model if saved.manifest else (embedder_settings(saved) or [{}])[0]
    is_alike = options.pooling in (None, theirs.get("pooling"))
    if theirs.get("dense") and not is_alike and options.dense is None:
        log.warning(
            f"model.pooling is not that of {saved.folder}, so its Dense layers are left out."
        )
    return inheriting(options, saved, theirs, "pooling", *["dense"] * is_alike, *more)

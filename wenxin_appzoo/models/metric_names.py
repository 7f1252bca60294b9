"""The dev metrics of each built-in Model, known before Paddle loads."""

from collections.abc import Sequence
from functools import singledispatch

from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.retrieval.rows import is_scored
from wenxin_appzoo.evaluation import retrieval
from wenxin_appzoo.models import encoder_options
from wenxin_appzoo.models import options as built_in
from wenxin_appzoo.models.feedback_options import KtoOptions
from wenxin_appzoo.models.probabilities import CALIBRATION_SCORES
from wenxin_appzoo.models.retrieval.options import RetrievalOptions
from wenxin_appzoo.networks.base import Network

_SCORES = ["precision", "recall", "f1"]


def require_metric(name: str, names: Sequence[str]) -> None:
    if name not in names:
        shorter = [known for known in names if name.startswith(known)]  # `accuracy` for `acc`.
        raise UserError(
            f"trainer.best_metric '{name}' is not one of: {', '.join(names)}."
            + (did_you_mean(name, names) or "".join(f" Did you mean '{n}'?" for n in shorter[:1]))
        )


def metric_names(options: object, network: Network, labels: Labels, dev: Examples) -> list[str]:
    names = ["loss", *_own(options, labels, dev)]
    if isinstance(options, built_in.ClassifierOptions) and options.temperature_scaling:
        names += CALIBRATION_SCORES[:1] if options.several_labels else CALIBRATION_SCORES
    if isinstance(options, built_in.LanguageOptions) and "experts" in network.option_keys:
        names += [*options.experts.factors(), "expert_load_max", "expert_load_min"]
    return names


@singledispatch
def _own(options: object, labels: Labels, dev: Examples) -> list[str]:
    raise NotImplementedError


@_own.register
def _(options: built_in.ClassifierOptions, labels: Labels, dev: Examples) -> list[str]:
    return ["acc", *_SCORES, *["micro_f1"] * options.several_labels]


@_own.register(built_in.MatchingOptions)
@_own.register(built_in.TowerMatchingOptions)
def _(options: object, labels: Labels, dev: Examples) -> list[str]:
    return [*["auc"] * (len(labels) == 2), "acc", *_SCORES]


@_own.register(built_in.RankingOptions)
@_own.register(built_in.BagOfWordsRankingOptions)
def _(options: object, labels: Labels, dev: Examples) -> list[str]:
    of_triples = ["ordered"] * ("label" not in dev.names)
    return ["auc", "acc", "best_threshold", "acc_at_best_threshold", *of_triples]


@_own.register
def _(options: RetrievalOptions, labels: Labels, dev: Examples) -> list[str]:
    return ["spearman", "pearson"] if is_scored(dev) else list(retrieval.SCORES)


@_own.register
def _(options: built_in.TaggingOptions, labels: Labels, dev: Examples) -> list[str]:
    return _SCORES


@_own.register
def _(options: built_in.ExtractionOptions, labels: Labels, dev: Examples) -> list[str]:
    return ["marks_loss", "links_loss", *_SCORES]


@_own.register
def _(options: encoder_options.HeadOptions, labels: Labels, dev: Examples) -> list[str]:
    return list(options.metrics)


@_own.register
def _(options: built_in.LanguageOptions, labels: Labels, dev: Examples) -> list[str]:
    return ["perplexity"]


@_own.register
def _(options: built_in.DpoOptions, labels: Labels, dev: Examples) -> list[str]:
    terms = ["preference_loss", "sft_loss"] if options.sft_weight else []
    return [*terms, "reward_chosen", "reward_rejected", "reward_margin", "acc"]


@_own.register
def _(options: KtoOptions, labels: Labels, dev: Examples) -> list[str]:
    return ["reward_chosen", "reward_rejected", "reward_margin", "kl"]

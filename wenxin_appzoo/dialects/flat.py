"""What the flat configs of ERNIEKit and LLaMA-Factory share, most of it from `transformers`."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from wenxin_appzoo.common.config.block import UNSET, Block, Findings
from wenxin_appzoo.common.config.sources import apply_override, read_value
from wenxin_appzoo.common.config.yaml_syntax import parse_yaml
from wenxin_appzoo.dialects.keys import Keys

OUR_SECTIONS = ("imports", "dataset_reader", "model", "trainer", "inference")
BEST_KEYS = ("metric_for_best_model", "greater_is_better")
# Their key, ours, and their default.
ADAMW = (
    ("learning_rate", "learning_rate", 5e-5),
    ("weight_decay", "weight_decay", 0.0),
    ("adam_beta1", "beta1", None),
    ("adam_beta2", "beta2", None),
    ("adam_epsilon", "epsilon", None),
)
_STRATEGIES = {"no": None, "steps": "steps", "epoch": "epoch"}
_USUAL_INTERVAL = 500


def apply_overrides(config: Block, overrides: Sequence[str]) -> None:
    """Their keys take YAML, as OmegaConf reads it, and ours take what they always do."""
    for override in overrides:
        is_ours = override.partition("=")[0].partition(".")[0] in OUR_SECTIONS
        apply_override(config, override, read_value if is_ours else parse_yaml)


def take_keys(config: Block, findings: Findings, kept: Collection[str] = ()) -> Keys:
    """Takes their keys out of `config`. An empty value or `None` is unset, but for `kept` keys."""
    flat = Block(config.origin)
    for key in [key for key in config if key not in OUR_SECTIONS]:
        if config[key] in UNSET and key not in kept:
            del config[key]
        config.move(key, flat)
    return Keys(flat, findings)


def translate_timeout(keys: Keys, trainer: Block) -> None:
    seconds = keys.take("ddp_timeout", Any)
    if type(seconds) in (int, float) and 0 <= seconds < math.inf:
        keys.give("ddp_timeout", trainer.open("parallel"), "timeout", seconds)
    elif seconds is not None:
        keys.no_effect("ddp_timeout", "it is not a number of seconds")


def account_for_the_rest(
    keys: Keys, no_effect: Mapping[str, str], ruled: Iterable[str], unread: str
) -> None:
    """`unread` is the reason to give for a key whose rule belongs to another verb."""
    for reason, names in no_effect.items():
        keys.ignore(names.split(), reason)
    keys.ignore(ruled, unread)
    keys.refuse_the_rest()


def items(keys: Keys, key: str) -> list[str]:
    """A list, or a text with commas."""
    value = keys.take(key, str | float | list[Any], [])
    parts = value if isinstance(value, list) else str(value).split(",")
    return [text for part in parts if (text := str(part).strip())]


def weights(keys: Keys, key: str, texts: list[str]) -> list[float]:
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        numbers = [math.nan]
    if numbers and not (all(0 <= number < math.inf for number in numbers) and any(numbers)):
        found = ",".join(texts)
        keys.refuse(key, f"expected weights such as 0.8 and 0.2, not all 0; found {found:.60}.")
        return []
    return numbers


def strategy_of(keys: Keys, key: str, default: str) -> str | None:
    if keys.block.get(key) is False:  # So YAML reads a bare `no`.
        keys.block[key] = "no"
    return keys.choose(key, _STRATEGIES, default)


def translate_folder(keys: Keys, trainer: Block) -> None:
    keys.move("output_dir", trainer, "output_path")
    keys.move("resume_from_checkpoint", trainer, "load_checkpoint")
    afresh = keys.take("overwrite_output_dir", bool) or "load_checkpoint" in trainer
    trainer.setdefault("resume", not afresh)
    trainer.setdefault("save_inference_model", False)  # That is the verb `export`.


def translate_logging(keys: Keys, trainer: Block, epoch: int | None = None) -> None:
    """Here and below, `epoch` is the steps in one, if that is known."""
    strategy = strategy_of(keys, "logging_strategy", "steps")
    if strategy == "epoch" and epoch:
        keys.ignore("logging_steps", "logging_strategy is epoch")
        keys.give("logging_strategy", trainer, "train_log_step", epoch)
    elif strategy != "steps":
        keys.no_effect("logging_strategy", "the log has a line every logging_steps")
    keys.move("logging_steps", trainer, "train_log_step", _USUAL_INTERVAL)


def translate_saving(keys: Keys, trainer: Block, epoch: int | None = None) -> None:
    strategy = strategy_of(keys, "save_strategy", "steps")
    if strategy == "steps":
        keys.move("save_steps", trainer, "save_model_step", _USUAL_INTERVAL)
    elif strategy and epoch:
        keys.give("save_strategy", trainer, "save_model_step", epoch)
    elif strategy:
        keys.give("save_strategy", trainer, "save_each_epoch", True)
    keys.ignore("save_steps", "save_strategy is not steps")
    if (limit := keys.take("save_total_limit", int, 0)) > 0:
        keys.give("save_total_limit", trainer, "save_total_limit", limit)


def translate_best(keys: Keys, trainer: Block) -> None:
    wants_best = {"best_metric", "early_stopping_patience"} & trainer.keys()
    trainer.setdefault("keep_best", keys.take("load_best_model_at_end", bool, bool(wants_best)))
    if not trainer["keep_best"]:
        keys.ignore(BEST_KEYS, "load_best_model_at_end is off")
    keys.move("greater_is_better", trainer, "greater_is_better")
    if metric := keys.take("metric_for_best_model", str):
        keys.give("metric_for_best_model", trainer, "best_metric", metric.removeprefix("eval_"))

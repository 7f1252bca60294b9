"""LLaMA-Factory's keys for the length of a run, its intervals, its precision and DeepSpeed."""

from wenxin_appzoo.common.config.block import Block
from wenxin_appzoo.dialects import flat, loggers
from wenxin_appzoo.dialects.deepspeed import check_global_batch, translate_deepspeed
from wenxin_appzoo.dialects.keys import Keys, inline_file

_ONLY_AT_THE_END = 10**9  # Steps between evaluations.
_SCORING_KEYS = ("eval_steps", "early_stopping_steps", "load_best_model_at_end", *flat.BEST_KEYS)


def translate_trainer(keys: Keys, config: Block, only_evaluates: bool) -> list[str]:
    """Returns those of `train` and `eval` that the config asks for."""
    trainer = config.open("trainer")
    spelling = "evaluation_strategy" if "evaluation_strategy" in keys.block else "eval_strategy"
    strategy = flat.strategy_of(keys, spelling, "no")
    trains = keys.take("do_train", bool, False)
    scores = keys.take("do_eval", bool) or strategy or only_evaluates or trainer.get("is_eval_dev")
    if not (trains or scores):
        keys.refuse_whole(
            "do_train",
            "set this or do_eval to true. For do_predict, use `wenxin infer`. A config for export "
            "or chat has no JSON form; give it to that command as it is.",
        )
        return []
    if not trains:
        keys.give("do_train", trainer, "is_do_train", False)
    keys.move("seed", trainer, "random_seed", 42)
    if keys.take("use_cpu", bool):
        keys.give("use_cpu", trainer, "PADDLE_PLACE_TYPE", "cpu")
    keys.move("gradient_accumulation_steps", trainer, "gradient_accumulation_steps")
    switch = "disable_gradient_checkpointing"
    keys.give(switch, trainer, "is_recompute", not keys.take(switch, bool))
    _precision(keys, trainer)
    _length(keys, config, trains)
    if keys.block.get("resume_from_checkpoint") in (True, False):
        keys.give(key := "resume_from_checkpoint", trainer, "resume", keys.take(key, bool))
    flat.translate_folder(keys, trainer)
    flat.translate_timeout(keys, trainer)
    _whole_intervals(keys)
    flat.translate_logging(keys, trainer)
    flat.translate_saving(keys, trainer)
    loggers.translate_llamafactory(keys, trainer)
    if scores:
        _evaluation(keys, trainer, strategy)
    keys.ignore(_SCORING_KEYS, "eval_strategy is no, and do_eval is off")
    return [phase for phase, runs in (("train", trains), ("eval", scores)) if runs]


def translate_engine(keys: Keys, config: Block, launched: int | None) -> None:
    """The DeepSpeed file comes last, since its `auto` stands for the values of the other keys."""
    if "deepspeed" in keys.block:
        inline_file(keys.block, "deepspeed")
        _drop_auto(keys.block.peek("deepspeed"))
        deepspeed = keys.section("deepspeed")
        translate_deepspeed(deepspeed, config)
        train = config.peek("dataset_reader").peek("train_reader").peek("config")
        deepspeed.move("train_micro_batch_size_per_gpu", train, "batch_size")
        check_global_batch(deepspeed, config, launched)
    config.open("trainer").setdefault("precision", "fp32")


def _drop_auto(block: Block) -> None:
    for key, value in list(block.items()):
        if value == "auto":
            del block[key]
        elif isinstance(value, Block):
            _drop_auto(value)


def _precision(keys: Keys, trainer: Block) -> None:
    chosen = [key for key in ("bf16", "pure_bf16", "fp16") if keys.take(key, bool)]
    if "fp16" in chosen[1:]:
        keys.refuse("fp16", f"set this or {chosen[0]}, not both.")
    elif chosen:
        keys.give(chosen[0], trainer, "precision", chosen[0].removeprefix("pure_"))
    if "pure_bf16" in chosen:
        keys.no_effect("pure_bf16", "it acts as bf16, since trained weights always stay in fp32")


def _length(keys: Keys, config: Block, trains: bool) -> None:
    trainer = config.open("trainer")
    if (steps := keys.take("max_steps", int, -1, maximum=2**63)) > 0:
        keys.give("max_steps", trainer, "max_steps", steps)
    if "max_steps" in trainer or not trains:
        keys.ignore("num_train_epochs", "max_steps is set" if trains else "nothing is trained")
    elif (epochs := keys.take("num_train_epochs", float, 3, exclusiveMinimum=0)) % 1:
        keys.refuse("num_train_epochs", "must be whole. For part of an epoch, set max_steps.")
    else:
        train = config.open("dataset_reader").open("train_reader").open("config")
        keys.give("num_train_epochs", train, "epoch", int(epochs))


def _whole_intervals(keys: Keys) -> None:
    for key in ("logging_steps", "save_steps", "eval_steps"):
        if isinstance(steps := keys.block.get(key), float) and 0 < steps < 1:
            keys.take(key, float)
            keys.refuse(key, "a share of the run is not supported; give a number of steps.")


def _evaluation(keys: Keys, trainer: Block, strategy: str | None) -> None:
    if strategy == "steps":
        keys.move("eval_steps", trainer, "eval_step", trainer["train_log_step"])
    elif strategy is None:
        trainer.setdefault("eval_step", _ONLY_AT_THE_END)
    keys.ignore("eval_steps", "eval_strategy is not steps")
    keys.move("early_stopping_steps", trainer, "early_stopping_patience")
    flat.translate_best(keys, trainer)

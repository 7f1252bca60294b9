"""ERNIEKit's keys for the length of a run, its intervals and its folder."""

from wenxin_appzoo.common.config.block import Block
from wenxin_appzoo.common.log import log
from wenxin_appzoo.dialects import flat, loggers
from wenxin_appzoo.dialects.erniekit.catalog import FP8_KEYS, QUANTIZED_TYPES
from wenxin_appzoo.dialects.erniekit.parallel import translate_parallel
from wenxin_appzoo.dialects.keys import Keys


def translate_trainer(keys: Keys, config: Block, only_evaluates: bool) -> list[str]:
    """Returns those of `train` and `eval` that run."""
    trainer = config.open("trainer")
    evaluation = flat.strategy_of(keys, "evaluation_strategy", "no")
    phases = _phases(keys, trainer, bool(evaluation), only_evaluates)
    keys.move("seed", trainer, "random_seed", 42)
    keys.move("device", trainer, "PADDLE_PLACE_TYPE")
    keys.move("recompute", trainer, "is_recompute")
    keys.move("gradient_accumulation_steps", trainer, "gradient_accumulation_steps")
    _precision(keys, trainer, config.open("model"))
    flat.translate_folder(keys, trainer)
    flat.translate_timeout(keys, trainer)
    translate_parallel(keys, trainer.open("parallel"))

    epoch = _length(keys, config, "train" in phases)
    flat.translate_logging(keys, trainer, epoch)
    flat.translate_saving(keys, trainer, epoch)
    loggers.translate_erniekit(keys, trainer)
    if "eval" in phases:
        _evaluation(keys, trainer, evaluation, epoch)
    scoring = "eval_steps eval_iters max_evaluate_steps load_best_model_at_end"
    keys.ignore([*scoring.split(), *flat.BEST_KEYS], "do_eval is off")
    return phases


def _phases(keys: Keys, trainer: Block, scheduled: bool, only_evaluates: bool) -> list[str]:
    trains = keys.take("do_train", bool, False) and not only_evaluates
    scores = keys.take("do_eval", bool, scheduled) or only_evaluates
    if not (trains or scores):
        keys.refuse(
            "do_train",
            "set this or do_eval to true. A config for export, server or chat has no JSON form; "
            "give it to that command as it is.",
        )
    if not trains:
        keys.give("do_train", trainer, "is_do_train", False)
    return [phase for phase, runs in (("train", trains), ("eval", scores)) if runs]


def _precision(keys: Keys, trainer: Block, model: Block) -> None:
    stated = keys.block.get("compute_type")
    kind = keys.choose(
        "compute_type", {name: name for name in ("bf16", "fp16", *QUANTIZED_TYPES)}, "bf16"
    )
    precision, optimization = "fp16" if kind == "fp16" else "bf16", model.open("optimization")
    if kind in QUANTIZED_TYPES:
        _quantization(keys, kind, model.open("quantization"))
    keys.ignore(FP8_KEYS.split(), "only compute_type fp8 reads it")
    if stated or "precision" not in trainer:
        keys.give("compute_type", trainer, "precision", precision)
    if trainer["precision"] == "fp16":
        keys.move("scale_loss", optimization, "init_loss_scaling")
    keys.ignore("scale_loss", "only fp16 scales the loss")
    if keys.take("use_lowprecision_moment", bool):
        keys.give("use_lowprecision_moment", optimization, "moments_dtype", "bf16")
        if kind == "fp8" and "master_dtype" not in optimization:
            keys.give("use_lowprecision_moment", optimization, "master_dtype", "bf16")
            log.info(
                "So that the FP8 recipe fits, use_lowprecision_moment also holds master weights "
                "and gradients in bf16. model.optimization.master_dtype=fp32 keeps them in fp32."
            )


def _quantization(keys: Keys, kind: str, quantization: Block) -> None:
    keys.give("compute_type", quantization, "type", kind)
    if kind != "fp8":
        return
    if not keys.take("apply_hadamard", bool, True):
        keys.ignore("hadamard_block_size", "apply_hadamard is off")
        keys.give("apply_hadamard", quantization, "hadamard_block_size", 1)
    keys.move("hadamard_block_size", quantization, "hadamard_block_size")
    keys.move("apply_online_actscale_step", quantization, "live_scale_steps")
    keys.move("actscale_moving_rate", quantization, "scale_moving_rate")
    keys.ignore(FP8_KEYS.split(), "the forward pass is in E4M3, and gradients are not quantized")


def _length(keys: Keys, config: Block, trains: bool) -> int | None:
    """With `max_steps`, returns what ERNIEKit takes for an epoch: those steps over the epochs."""
    trainer = config.open("trainer")
    epochs = keys.take("num_train_epochs", float, 1, exclusiveMinimum=0)
    if (steps := keys.take("max_steps", int, -1, maximum=2**63)) > 0:
        keys.give("max_steps", trainer, "max_steps", steps)
    if isinstance(steps := trainer.get("max_steps"), int):
        trainer.setdefault("fill_updates", True)  # ERNIEKit's data is an endless stream.
        return max(1, int(min(steps / epochs, steps)))
    if epochs % 1:
        keys.refuse("num_train_epochs", "must be whole. For part of an epoch, set max_steps.")
    elif trains:
        reader = config.open("dataset_reader").open("train_reader")
        keys.give("num_train_epochs", reader.open("config"), "epoch", int(epochs))
    return None


def _evaluation(keys: Keys, trainer: Block, strategy: str | None, epoch: int | None) -> None:
    if strategy != "epoch":
        keys.move("eval_steps", trainer, "eval_step", trainer["train_log_step"])
    elif epoch:
        keys.give("evaluation_strategy", trainer, "eval_step", epoch)
    keys.ignore("eval_steps", "evaluation_strategy is epoch")

    if keys.block.get("dataset_type") != "pretrain":
        keys.ignore("eval_iters", "only dataset_type pretrain reads it")
    limits = {key: keys.take(key, int, -1) for key in ("eval_iters", "max_evaluate_steps")}
    for key in sorted((key for key in limits if limits[key] > 0), key=limits.__getitem__):
        keys.give(key, trainer, "max_eval_batches", limits[key])

    flat.translate_best(keys, trainer)

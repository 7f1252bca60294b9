"""The commonly used parts of a DeepSpeed config, with its defaults."""

import math
from collections.abc import Collection
from typing import Any, Literal

from wenxin_appzoo.common.config.block import Block
from wenxin_appzoo.dialects.keys import Keys

_TUNING = "it tunes DeepSpeed's own engine"
_ENGINE_KEYS = (
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "logging_level"),
    *("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("prescale_gradients", "gradient_predivide_factor", "communication_data_type", "aio"),
    *("sparse_gradients", "activation_checkpointing", "data_types"),
)
_ZERO_KEYS = (
    *("allgather_partitions", "allgather_bucket_size", "overlap_comm", "reduce_scatter"),
    *("reduce_bucket_size", "contiguous_gradients", "round_robin_gradients", "sub_group_size"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size"),
    *("stage3_param_persistence_threshold", "stage3_gather_16bit_weights_on_model_save"),
    *("stage3_gather_fp16_weights_on_model_save", "memory_efficient_linear"),
)
_OFFLOAD_KEYS = ("pin_memory", "buffer_count", "fast_init", "nvme_path", "ratio")
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def translate_deepspeed(deepspeed: Keys, config: Block) -> None:
    trainer, optimization = config.open("trainer"), config.open("model").open("optimization")
    deepspeed.move("gradient_accumulation_steps", trainer, "gradient_accumulation_steps")
    deepspeed.move("steps_per_print", trainer, "train_log_step")
    deepspeed.move("gradient_clipping", optimization, "max_grad_norm", 0.0)
    _zero(deepspeed.section("zero_optimization"), trainer.open("parallel"))
    _precision(deepspeed, trainer, optimization)
    _learning_rate(deepspeed, trainer, optimization)
    _monitors(deepspeed, trainer)
    deepspeed.ignore(_ENGINE_KEYS, _TUNING)


def check_global_batch(deepspeed: Keys, config: Block, launched: int | None) -> None:
    """The two factors are always filled in, so DeepSpeed only checks their product."""
    trainer = config.peek("trainer")
    train = config.peek("dataset_reader").peek("train_reader").peek("config")
    if not train or train.get("in_tokens"):
        deepspeed.ignore("train_batch_size", "no train_reader makes batches by rows")
    total, parallel = deepspeed.take("train_batch_size", int, minimum=1), trainer.peek("parallel")
    rows, steps = train.get("batch_size"), trainer.get("gradient_accumulation_steps", 1)
    dp, *sizes = (parallel.get(key, 1) for key in ("dp_size", "tp_size", "cp_size", "pp_size"))
    if not all(isinstance(n, int) and n > 0 for n in (total, rows, steps, dp, *sizes)):
        return  # Unset, or reported by validation.
    if "dp_size" not in parallel:
        dp = max(1, launched // math.prod(sizes) if launched else total // (rows * steps))
    if total != rows * steps * dp:
        deepspeed.refuse(
            "train_batch_size",
            f"is {total}, but an update has {rows} row(s) x {steps} micro-batch(es) x {dp} "
            "data-parallel rank(s). Make them agree, or remove this key.",
        )


def _zero(zero: Keys, parallel: Block) -> None:
    zero.move("stage", parallel, "sharding_stage")
    offload = zero.section("offload_optimizer")
    if device := offload.take("device", Literal["cpu", "none"]):
        offload.give("device", parallel, "offload_optimizer", device == "cpu")
    zero.move("cpu_offload", parallel, "offload_optimizer")
    offload.ignore(_OFFLOAD_KEYS, _TUNING)
    zero.ignore("offload_param", "weights stay on the device; ZeRO stage 3 shards them")
    zero.ignore(_ZERO_KEYS, _TUNING)


def _precision(deepspeed: Keys, trainer: Block, optimization: Block) -> None:
    sections = {name: deepspeed.section(name) for name in ("fp16", "bf16")}
    enabled = {name: keys.take("enabled", bool) for name, keys in sections.items()}
    if all(enabled.values()):
        sections["bf16"].refuse("enabled", "fp16 is enabled too; choose one.")
    for name, keys in sections.items():
        if enabled[name]:
            keys.give("enabled", trainer, "precision", name)
        elif enabled[name] is False and trainer.get("precision") == name:
            keys.no_effect("enabled", f"{trainer.where('precision').key} is set")
    if False in enabled.values():  # And the other is not enabled.
        trainer.setdefault("precision", "fp32")
    fp16 = sections["fp16"]
    if trainer.get("precision") == "fp16":
        _loss_scale(fp16, optimization)
    else:
        fp16.ignore(fp16.block, "the precision is not fp16")


def _loss_scale(fp16: Keys, optimization: Block) -> None:
    if fixed := fp16.take("loss_scale", float, minimum=0):
        fp16.give("loss_scale", optimization, "init_loss_scaling", fixed)
        optimization.setdefault("incr_ratio", 1.0)
        fp16.ignore(("initial_scale_power", "loss_scale_window"), "loss_scale is not 0")
    if (power := fp16.take("initial_scale_power", int, minimum=0, maximum=127)) is not None:
        fp16.give("initial_scale_power", optimization, "init_loss_scaling", 2.0**power)
    optimization.setdefault("init_loss_scaling", 2.0**16)
    fp16.move("loss_scale_window", optimization, "incr_every_n_steps", 1000)
    fp16.move("hysteresis", optimization, "decr_every_n_nan_or_inf", 2)
    fp16.ignore("min_loss_scale", "the scale has no floor; repeated overflows stop the run")
    fp16.ignore("consecutive_hysteresis", "only consecutive overflows are counted")
    fp16.ignore("auto_cast", "inputs are always cast as needed")


def _learning_rate(deepspeed: Keys, trainer: Block, optimization: Block) -> None:
    """The scheduler goes first, as its peak replaces the optimizer's `lr`."""
    if "lr_scheduler" in optimization:
        deepspeed.ignore("scheduler", f"{optimization.where('lr_scheduler').key} is set")
    scheduler, optimizer = deepspeed.section("scheduler"), deepspeed.section("optimizer")
    shape = _type_of(scheduler, _SCHEDULES)
    params = scheduler.section("params")
    if shape:
        scheduler.give("type", optimization, "lr_scheduler", _SCHEDULES[shape])
        _warmup(params, shape, optimization)
    if name := _type_of(optimizer, ("Adam", "AdamW")):
        _adam(optimizer.section("params"), name, optimization)
    if shape in ("WarmupDecayLR", "WarmupCosineLR"):
        _require(params, "total_num_steps", "max_steps" in trainer)
        params.move("total_num_steps", trainer, "max_steps")
    if shape == "WarmupCosineLR":
        _cosine_floor(params, optimization)
    optimization.setdefault("lr_scheduler", "constant")
    optimization.setdefault("warmup_proportion", 0.0)


def _type_of(keys: Keys, names: Collection[str]) -> str | None:
    if not keys.block:
        return None
    stated = keys.take("type", Any)
    name = next((name for name in names if name.lower() == str(stated).lower()), None)
    if name is None:
        fault = "is missing" if stated is None else f"{stated} is not supported"
        keys.refuse_whole("type", f"{fault}; use one of: {', '.join(names)}.")
    return name


def _require(params: Keys, key: str, has_ours: bool) -> None:
    if key not in params.block and not has_ours:
        params.refuse(key, "is missing; this scheduler needs it.")


def _warmup(params: Keys, shape: str, optimization: Block) -> None:
    # DeepSpeed's default is "log", so even silence asks for a curve that we do not have.
    if params.take("warmup_type", str) != "linear":
        params.refuse("warmup_type", 'the log warmup is not supported; set this to "linear".')
    start = "warmup_min_ratio" if shape == "WarmupCosineLR" else "warmup_min_lr"
    params.only(start, 0, "warmup starts at 0.")
    params.only("last_batch_iteration", -1, "resume from a checkpoint instead.")
    if shape != "WarmupCosineLR":
        _require(params, "warmup_max_lr", "learning_rate" in optimization)
        params.move("warmup_max_lr", optimization, "learning_rate")
    if "warmup_proportion" in optimization:
        params.ignore("warmup_num_steps", f"{optimization.where('warmup_proportion').key} is set")
    else:
        params.move("warmup_num_steps", optimization, "warmup_steps", 1000)


def _cosine_floor(params: Keys, optimization: Block) -> None:
    if "min_lr" in optimization:
        params.ignore("cos_min_ratio", f"{optimization.where('min_lr').key} is set")
        return
    ratio = params.take("cos_min_ratio", float, 1e-4, minimum=0, maximum=1)
    peak = optimization.get("learning_rate")
    if peak is None:
        params.refuse("cos_min_ratio", "is a fraction of the optimizer's lr, which is not stated.")
    elif isinstance(peak, int | float):
        params.give("cos_min_ratio", optimization, "min_lr", ratio * peak)


def _adam(params: Keys, name: str, optimization: Block) -> None:
    decoupled = params.take("adam_w_mode", bool, True) or name == "AdamW"
    # Only PyTorch's AdamW decays by default; DeepSpeed's own kernels do not.
    decay = 0.01 if params.take("torch_adam", bool) and decoupled else 0.0
    params.move("lr", optimization, "learning_rate", 1e-3)
    params.move("eps", optimization, "epsilon", 1e-8)
    params.move("weight_decay", optimization, "weight_decay", decay)
    if betas := params.take("betas", list[float], minItems=2, maxItems=2):
        params.give("betas", optimization, "beta1", betas[0])
        params.give("betas", optimization, "beta2", betas[1])
    if optimization["weight_decay"] and not decoupled:
        params.refuse("adam_w_mode", "false is not supported with weight decay; it is decoupled.")
    params.only("amsgrad", False, "the optimizer is plain AdamW.")
    params.only("bias_correction", True, "the optimizer is plain AdamW.")


def _monitors(deepspeed: Keys, trainer: Block) -> None:
    """CoLLiE gathers under `monitor_config` what DeepSpeed has at its top level."""
    monitor = deepspeed.section("monitor_config")
    if monitor.take("enabled", bool) is False:
        monitor.give("enabled", trainer, "event_files", [])
        monitor.ignore(monitor.block, "the monitors are not enabled")
    monitor.ignore("tag", "a run is known by trainer.output_path")
    for keys in (monitor, deepspeed):
        board = keys.section("tensorboard")
        if (enabled := board.take("enabled", bool)) is not None:
            board.give("enabled", trainer, "event_files", ["tensorboard"] if enabled else [])
        board.ignore(("output_path", "job_name"), "curves go to events/ in trainer.output_path")
        keys.ignore("csv_monitor", "the same figures go to metrics.jsonl")
        keys.ignore("wandb", "trainer.report_to chooses the trackers")

"""LLaMA-Factory's keys for the weights, LoRA, the preference loss and the optimizer."""

from typing import Literal

from wenxin_appzoo.common.config.block import Block, adopt
from wenxin_appzoo.dialects.flat import ADAMW, items
from wenxin_appzoo.dialects.keys import IMPLIED, Keys
from wenxin_appzoo.dialects.llamafactory.catalog import (
    DPO_KEYS,
    FIXED_FOR_TRAINING,
    KTO_KEYS,
    LORA_KEYS,
    QUANTIZATION_KEYS,
)

_LORA = {
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_rslora": "rslora",
    "use_dora": "dora",
    "loraplus_lr_ratio": "lora_plus_scale",
}
_LOSSES = ("sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo")
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "polynomial": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")


def model_name(keys: Keys) -> tuple[str, list[str]]:
    """The model as we name it, with all of its adapters; and those."""
    keys.require("model_name_or_path")
    base = keys.take("model_name_or_path", str, "")
    if (revision := keys.take("model_revision", str, "main")) != "main":
        base += f"@{revision}"
    if not (adapters := items(keys, "adapter_name_or_path")):
        keys.ignore("adapter_folder", "adapter_name_or_path names no adapter")
    if folder := keys.take("adapter_folder", str):
        adapters = [f"{adapter}/{folder}" for adapter in adapters]
    return "+".join([base, *adapters]), adapters


def quantization_of(keys: Keys) -> str | None:
    """bitsandbytes' 8 bits are those of wint8: a scale for each output."""
    if not (bits := keys.take("quantization_bit", Literal[4, 8])):
        keys.ignore(QUANTIZATION_KEYS.split(), "quantization_bit is not set")
        return None
    keys.choose("quantization_method", dict.fromkeys(("bnb", "bitsandbytes")), "bnb")
    if bits == 8:
        keys.ignore("quantization_type", "quantization_bit is 8")
    keys.only("quantization_type", "nf4", "set it to nf4.")
    return "nf4" if bits == 4 else "wint8"


def translate_model(keys: Keys, stage: str, trains: bool, config: Block) -> None:
    model = config.open("model")
    keys.give("stage", model, "type", stage)
    adapts = keys.choose("finetuning_type", {"lora": True, "full": False}, "lora")
    continues = _weights(keys, config, adapts=adapts, trains=trains)
    if continues:
        model.open("lora")
        keys.ignore(LORA_KEYS.split(), "the adapter in adapter_name_or_path has its own")
    elif adapts and trains:
        _lora(keys, model.open("lora"))
    keys.ignore(LORA_KEYS.split(), "finetuning_type is full" if trains else "nothing is trained")
    if kind := quantization_of(keys):
        keys.give("quantization_bit", model.open("quantization"), "type", kind)
    if tokens := items(keys, "add_tokens") + items(keys, "add_special_tokens"):
        keys.give("add_tokens", model, "add_tokens", tokens)
    if stage == "Reward":
        keys.ignore(("freeze_vision_tower", "moe_aux_loss_coef"), "stage rm does not read it")
    else:
        _vision_and_experts(keys, model)
    if stage == "Dpo":
        _preferences(keys, model)
    elif stage == "Kto":
        _kto(keys, model)
    keys.ignore(DPO_KEYS.split(), "only stage dpo reads it")
    keys.ignore(KTO_KEYS, "only stage kto reads it")
    _optimizer(keys, model.open("optimization"))
    for key, (value, message) in FIXED_FOR_TRAINING.items():
        keys.only(key, value, message)


def _vision_and_experts(keys: Keys, model: Block) -> None:
    keys.move("freeze_vision_tower", model, "freeze_vision_tower")
    if "moe_aux_loss_coef" in keys.block:
        keys.move("moe_aux_loss_coef", model.open("experts"), "balance_loss")
    elif "experts" not in model:
        model.put("experts", adopt({"balance_loss": 0.0}, IMPLIED), IMPLIED)


def _weights(keys: Keys, config: Block, *, adapts: bool, trains: bool) -> bool:
    """Returns whether an adapter is trained further."""
    model, trainer = config.open("model"), config.open("trainer")
    if {"pretrained", "config_path"} & model.keys() and "model_name_or_path" not in keys.block:
        keys.only("adapter_name_or_path", None, "name its base in model_name_or_path.")
        return False
    name, adapters = model_name(keys)
    if keys.take("train_from_scratch", bool):
        if adapts or adapters:
            keys.refuse("train_from_scratch", "needs finetuning_type full, and no adapter.")
        keys.give("model_name_or_path", model, "config_path", f"{name}/config.json")
        return False
    continues = bool(trains and adapts and adapters and not keys.take("create_new_adapter", bool))
    if continues or not trains:
        key = "adapter_name_or_path" if adapters else "model_name_or_path"
        keys.give(key, trainer, "load_parameters", name)
    else:
        keys.give("model_name_or_path", model, "pretrained", name)
    if continues and "load_checkpoint" in trainer:
        keys.no_effect("adapter_name_or_path", "the checkpoint to resume holds the adapter")
        del trainer["load_parameters"]
    return continues


def _lora(keys: Keys, lora: Block) -> None:
    for theirs, ours in _LORA.items():
        keys.move(theirs, lora, ours)
    if (targets := items(keys, "lora_target")) not in ([], ["all"]):
        keys.give("lora_target", lora, "targets", targets)
    if whole := items(keys, "additional_target"):
        keys.give("additional_target", lora, "modules_to_save", whole)
    keys.ignore("create_new_adapter", "adapter_name_or_path names no adapter")


def _preferences(keys: Keys, model: Block) -> None:
    loss = keys.choose("pref_loss", {name: name for name in _LOSSES}, "sigmoid")
    keys.give("pref_loss", model, "loss_type", loss)
    # Its ORPO is the SFT loss plus beta times the odds-ratio loss.
    keys.move("pref_beta", model, "pref_loss_ratio" if loss == "orpo" else "beta", 0.1)
    keys.move("dpo_label_smoothing", model, "label_smoothing")
    keys.move("simpo_gamma", model, "simpo_gamma")
    if loss == "orpo":
        keys.only("pref_ftx", 0, "orpo has the SFT loss already. Lower pref_beta instead.")
    keys.move("pref_ftx", model, "sft_loss_ratio")


def _kto(keys: Keys, model: Block) -> None:
    keys.move("pref_beta", model, "beta", 0.1)
    for theirs, ours in KTO_KEYS.items():
        keys.move(theirs, model, ours)
    keys.only(
        "pref_ftx", 0, "KTO has no SFT loss. Train on the good replies first, with stage sft."
    )


def _optimizer(keys: Keys, optimization: Block) -> None:
    for theirs, ours, default in (*ADAMW, ("max_grad_norm", "max_grad_norm", 1.0)):
        keys.move(theirs, optimization, ours, default)
    keys.choose("optim", dict.fromkeys(_ADAMW_NAMES), "adamw_torch")
    kind = keys.choose("lr_scheduler_type", {name: name for name in _SCHEDULES}, "linear")
    keys.give("lr_scheduler_type", optimization, "lr_scheduler", _SCHEDULES[kind])
    if kind == "constant":
        keys.ignore(("warmup_steps", "warmup_ratio"), "the constant schedule does not read it")
    if steps := keys.take("warmup_steps", float, minimum=0):  # Below 1, it is a ratio.
        keys.ignore("warmup_ratio", "warmup_steps is set")
        ours, value = ("warmup_proportion", steps) if steps < 1 else ("warmup_steps", int(steps))
        keys.give("warmup_steps", optimization, ours, value)
    keys.move("warmup_ratio", optimization, "warmup_proportion", 0.0)
    _floor(keys.section("lr_scheduler_kwargs"), kind, optimization)


def _floor(kwargs: Keys, kind: str, optimization: Block) -> None:
    if kind == "polynomial":
        kwargs.move("lr_end", optimization, "min_lr", 1e-7)
        kwargs.only("power", 1, "set it to 1, or use the cosine schedule.")
    if kind == "cosine_with_min_lr":
        kwargs.move("min_lr", optimization, "min_lr")
        rate, peak = kwargs.take("min_lr_rate", float), optimization["learning_rate"]
        if rate is not None and isinstance(peak, int | float):
            kwargs.give("min_lr_rate", optimization, "min_lr", rate * peak)
    kwargs.only("num_cycles", 0.5, "the cosine schedule has no restarts. Remove the key.")

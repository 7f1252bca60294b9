"""`model.optimization`: options of the optimizer and its schedule, which `training/` reads."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import option


@dataclass(frozen=True, kw_only=True)
class Optimization:
    learning_rate: float = option(3e-5, "AdamW's peak learning rate.", minimum=0)
    lr_scheduler: Literal["linear", "cosine", "constant", "linear_from_start"] = option(
        "linear",
        "The learning rate schedule after warmup. `linear` and `cosine` decay to `min_lr`. "
        "`linear_from_start`, as in Wenxin, counts the linear decay from step 0.",
    )
    min_lr: float = option(0.0, "The learning rate at the end of the decay.", minimum=0)
    decay_steps: int | None = option(
        None, "The step at which the learning rate reaches `min_lr`. Unset: the last.", minimum=1
    )
    warmup_steps: int = option(0, "Steps of linear warmup; 0 uses the proportion.", minimum=0)
    warmup_proportion: float = option(
        0.1, "The warmup ratio: warmup as a share of all steps.", minimum=0, maximum=1
    )
    weight_decay: float = option(
        0.01, "Decoupled weight decay; biases and norms are exempt.", minimum=0
    )
    beta1: float = option(
        0.9, "The decay rate of AdamW's first moment.", minimum=0, exclusiveMaximum=1
    )
    beta2: float = option(
        0.999, "The decay rate of AdamW's second moment.", minimum=0, exclusiveMaximum=1
    )
    epsilon: float = option(1e-8, "AdamW's epsilon.", exclusiveMinimum=0)
    moments_dtype: Literal["fp32", "bf16"] = option(
        "fp32", "The type of AdamW's moments. `bf16` halves their memory, with stochastic rounding."
    )
    master_dtype: Literal["fp32", "bf16"] = option(
        "fp32",
        "The type of the network's trained matrices and their gradients. `bf16`, on a GPU in that "
        "precision, keeps no fp32 master weights, and rounds each update stochastically.",
    )
    max_grad_norm: float = option(1.0, "Gradient clipping, by global norm; 0 is off.", minimum=0)
    layer_decay_ratio: float = option(
        1.0,
        "Layer-wise learning rate decay: block i (from 0) of N gets ratio^(N+1-i) of the learning "
        "rate, the embeddings ratio^(N+2), and the head all of it.",
        exclusiveMinimum=0,
        maximum=1,
    )
    layer_decay_floor: float = option(
        1.0,
        "ERNIEKit's `layerwise_lr_decay_bound`: the embeddings get this share of the learning "
        "rate, and block i of N is i/(N+2) of the way from there to all of it.",
        exclusiveMinimum=0,
        maximum=1,
    )
    graded_dropout: float | None = option(
        None,
        "Layer-wise dropout, as in ERNIEKit: block i of N has i/N of this attention dropout, in "
        "place of the network's own.",
        minimum=0,
        exclusiveMaximum=1,
    )
    dropout_warmup_steps: int = option(
        0, "Steps over which `graded_dropout` rises from 0.", minimum=0
    )
    init_loss_scaling: float = option(32768.0, "fp16: the initial loss scale.", exclusiveMinimum=0)
    incr_every_n_steps: int = option(
        1000, "fp16: steps without overflow before the loss scale grows.", minimum=1
    )
    decr_every_n_nan_or_inf: int = option(
        1, "fp16: overflows in a row before the loss scale shrinks.", minimum=1
    )
    incr_ratio: float = option(2.0, "fp16: the loss scale's growth factor.", minimum=1)
    decr_ratio: float = option(
        0.5, "fp16: the loss scale's backoff factor.", exclusiveMinimum=0, exclusiveMaximum=1
    )

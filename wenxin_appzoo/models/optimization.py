"""`model.optimization`: options of the optimiser and its schedule, which `training/` reads."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import option


@dataclass(frozen=True, kw_only=True)
class Optimization:
    learning_rate: float = option(3e-5, "AdamW's peak rate.", minimum=0)
    lr_scheduler: Literal["linear", "cosine", "constant", "linear_from_start"] = option(
        "linear",
        "The rate after warm-up. `linear` and `cosine` fall from the peak to `min_lr`. "
        "`linear_from_start`, as in Wenxin, joins a line that has been falling since step 0.",
    )
    min_lr: float = option(0.0, "The rate at which the decay ends.", minimum=0)
    decay_steps: int | None = option(
        None, "The update at which the rate reaches `min_lr`. Unset: the last.", minimum=1
    )
    warmup_steps: int = option(0, "Updates of linear warm-up; 0 uses the proportion.", minimum=0)
    warmup_proportion: float = option(
        0.1, "Warm-up as a share of all updates.", minimum=0, maximum=1
    )
    weight_decay: float = option(0.01, "Decoupled decay; biases and norms are exempt.", minimum=0)
    beta1: float = option(0.9, "AdamW's first moment.", minimum=0, exclusiveMaximum=1)
    beta2: float = option(0.999, "AdamW's second moment.", minimum=0, exclusiveMaximum=1)
    epsilon: float = option(1e-8, "AdamW's epsilon.", exclusiveMinimum=0)
    max_grad_norm: float = option(1.0, "Clip the global gradient norm; 0 is off.", minimum=0)
    layer_decay_ratio: float = option(
        1.0,
        "With N blocks, block i (from 0) learns at ratio^(N+1-i) of the rate, the embeddings at "
        "ratio^(N+2), and the head at the full rate.",
        exclusiveMinimum=0,
        maximum=1,
    )
    layer_decay_floor: float = option(
        1.0,
        "ERNIEKit's linear layer decay: the embeddings learn at this share of the rate, and block "
        "i of N is i/(N+2) of the way from there to the full rate.",
        exclusiveMinimum=0,
        maximum=1,
    )
    graded_dropout: float | None = option(
        None,
        "As in ERNIEKit: the attention of block i of N drops out at i/N of this rate, in place of "
        "the network's own.",
        minimum=0,
        exclusiveMaximum=1,
    )
    dropout_warmup_steps: int = option(
        0, "Updates over which `graded_dropout` rises from 0.", minimum=0
    )
    init_loss_scaling: float = option(32768.0, "fp16: the first loss scale.", exclusiveMinimum=0)
    incr_every_n_steps: int = option(1000, "fp16: finite steps before the scale grows.", minimum=1)
    decr_every_n_nan_or_inf: int = option(1, "fp16: overflows in a row before it falls.", minimum=1)
    incr_ratio: float = option(2.0, "fp16: the factor by which it grows.", minimum=1)
    decr_ratio: float = option(
        0.5, "fp16: the factor by which it falls.", exclusiveMinimum=0, exclusiveMaximum=1
    )

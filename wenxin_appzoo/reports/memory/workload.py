"""What a plan takes as given, and what it may change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from wenxin_appzoo.adapters.options import AdapterOptions, Targets
from wenxin_appzoo.kernels.quantized_weight import Kind
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.quantization.options import Quantization

GB = 1 << 30
FP32 = 4
GPUS_IN_A_NODE = 8

Kernels = Literal["compiled", "fused", "reference"]


@dataclass(frozen=True, kw_only=True)
class Workload:
    network: Network
    lora: AdapterOptions | None
    quantization: Quantization | None
    head_sizes: tuple[int, ...]
    max_seq_len: int
    max_pixels: int  # Of one image.
    sequences: int  # In a row: DPO's answers, or towers' texts. Each may fill `max_seq_len`.
    in_tokens: bool
    packing: bool
    device: str
    precision: str
    frozen_bytes: int  # Of each frozen weight that may be held in 16 bits.
    kernels: Kernels
    moments_dtype: str = "fp32"
    master_dtype: str = "fp32"
    has_callbacks: bool = False  # They may change the weights, which ZeRO then holds in fp32.
    sampled_tokens: int = 0  # Of a row's completions.
    generates: bool = False  # During the run, which rules some layouts out.
    on_policy: bool = False
    distills: bool = False  # Which needs the whole head.
    stored_kinds: Mapping[str, Kind] = field(default_factory=dict)  # Of a quantized base's layers.

    @cached_property
    def adapted(self) -> dict[str, Targets]:
        return self.lora.layers(self.network) if self.lora else {}

    @property
    def row(self) -> int:
        """Tokens in the longest row."""
        return self.sequences * self.max_seq_len + self.sampled_tokens

    @property
    def value_bytes(self) -> int:
        """Of what goes into and comes out of a matrix product."""
        return FP32 if self.precision == "fp32" else 2

    @property
    def trains_half(self) -> bool:
        """Whether a trained matrix may be held in 16 bits, as `choose_trained_types` will find."""
        return self.device != "cpu" and self.frozen_bytes < FP32

    def tokens(self, batch_size: int) -> int:
        """The most in a micro-batch. A row too long for a budget of tokens goes alone."""
        if self.in_tokens:
            return max(batch_size, self.row)
        if self.packing:
            return max(batch_size * self.max_seq_len, self.row)
        return batch_size * self.row


@dataclass(frozen=True)
class Setup:
    """A way to run a workload. `parallel` is `settled`, and its `dp_size` is set."""

    parallel: Parallel
    batch_size: int
    accumulation: int
    recompute: bool
    stated: Parallel | None = None  # As a config has it, before it is settled.

    @property
    def dp_size(self) -> int:
        return self.parallel.dp_size or 1

    @property
    def copies(self) -> int:
        """The ranks that hold the same weights."""
        return self.dp_size * self.parallel.cp_size

    @property
    def sharding_stage(self) -> int:
        return self.parallel.sharding_stage if self.copies > 1 else 0

    @property
    def devices(self) -> int:
        return self.dp_size * self.parallel.replica_size

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation * self.dp_size

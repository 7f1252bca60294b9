"""How ranks share a run."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import option


@dataclass(frozen=True, kw_only=True)
class Parallel:
    dp_size: int | None = option(
        None,
        "Data parallelism: replicas of the model. Unset: the ranks that `fleetrun` starts, "
        "divided by `tp_size` x `pp_size`.",
        minimum=1,
    )
    tp_size: int = option(
        1, "Tensor parallelism: ranks that split each of a decoder's matrices.", minimum=1
    )
    pp_size: int = option(
        1, "Pipeline parallelism: stages that split a decoder's layers.", minimum=1
    )
    sharding_stage: Literal[0, 1, 2, 3] = option(
        0,
        "The ZeRO stage: 1 shards the optimizer state, 2 also gradients, 3 also weights (as FSDP "
        "does).",
    )
    pp_partition_method: str = option(
        "parameters",
        "Stages get equal `parameters` to train, a `uniform` number of layers, or with "
        "`type:REGEX` equally many of `Embedding`, `TransformerBlock`, `Norm`, `Head` that match.",
        pattern="^(?i:parameters|uniform|type:.+)$",
    )
    sequence_parallel: bool = option(False, "Not supported: true is refused.")
    ep_size: int = option(1, "Expert parallelism is not supported: above 1 is refused.", minimum=1)
    offload_optimizer: bool = option(False, "Offload the optimizer state to CPU memory.")

    @property
    def splitting_key(self) -> str | None:
        """The first by which no rank holds the whole model."""
        splits = {"tp_size": self.tp_size > 1, "pp_size": self.pp_size > 1}
        splits["sharding_stage"] = self.sharding_stage == 3
        return next(filter(splits.get, splits), None)

"""How ranks share a run."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.networks.params import ParamSpec


@dataclass(frozen=True, kw_only=True)
class Parallel:
    dp_size: int | None = option(
        None,
        "Data parallelism: replicas of the model. Unset: the ranks that `fleetrun` starts, "
        "divided by `tp_size` x `cp_size` x `pp_size`.",
        minimum=1,
    )
    tp_size: int = option(
        1,
        "Tensor parallelism: ranks that split each of a decoder's matrices.",
        minimum=1,
        alias="tensor_model_parallel_size",
    )
    pp_size: int = option(
        1,
        "Pipeline parallelism: stages that split a decoder's layers.",
        minimum=1,
        alias="pipeline_model_parallel_size",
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
    sequence_parallel: bool = option(
        False, "Sequence parallelism: TP ranks also split the tokens, between their matrices."
    )
    cp_size: int = option(
        1,
        "Context parallelism: ranks that split the tokens of a decoder's micro-batch.",
        minimum=1,
        alias="context_parallel_size",
    )
    ep_size: int = option(
        1,
        "Expert parallelism: ranks of a stage that split the experts. It needs no further ranks. "
        "With `tp_size`, it turns `sequence_parallel` on.",
        minimum=1,
        alias="expert_model_parallel_size",
    )
    strict: bool = option(
        True,
        "Refuse a `cp_size` or `ep_size` that the model or the ranks cannot take. If false, as "
        "for ERNIEKit's YAML, it is reported and has no effect.",
    )
    offload_optimizer: bool = option(False, "Offload the optimizer state to CPU memory.")
    timeout: float = option(
        7200.0,
        "The seconds that ranks wait for one that has stalled, before they name it and exit. "
        "0: no limit.",
        minimum=0,
    )

    @property
    def replica_size(self) -> int:
        """The ranks that run one micro-batch."""
        return self.tp_size * self.cp_size * self.pp_size

    @property
    def splitting_key(self) -> str | None:
        """The first by which no rank can run the model alone."""
        sizes = "tp_size", "pp_size", "cp_size", "ep_size"
        splits = {key: getattr(self, key) > 1 for key in sizes}
        splits["sharding_stage"] = self.sharding_stage == 3
        return next(filter(splits.get, splits), None)

    def parts_of(self, spec: ParamSpec) -> int:
        """Into how many a parameter is cut along its `split` axis."""
        return 1 if spec.split is None else self.ep_size if spec.by_expert else self.tp_size

"""ERNIEKit's keys for how ranks share a run."""

from typing import Any

from wenxin_appzoo.common.config.block import Block
from wenxin_appzoo.dialects.keys import Keys

_SHARDING_STAGES = {"stage1": 1, "stage2": 2, "stage3": 3}
_SPLITS = {
    "sep_parallel_degree": "cp_size",
    "context_parallel_degree": "cp_size",
    "expert_parallel_degree": "ep_size",
}


def translate_parallel(keys: Keys, parallel: Block) -> None:
    degrees = {"tensor_parallel_degree": "tp_size", "pipeline_parallel_degree": "pp_size"}
    for key, ours in degrees.items():
        if (size := keys.take(key, int, 1)) > 1:
            keys.give(key, parallel, ours, size)
    if parallel.get("pp_size", 1) == 1:
        keys.ignore("pp_seg_method", "there is no pipeline")
    else:
        _pipeline_cuts(keys, parallel)
    _tokens_and_experts(keys, parallel)
    _sharding(keys, parallel)


def _tokens_and_experts(keys: Keys, parallel: Block) -> None:
    """A YAML ran with these keys ignored, so none of them may make it fail."""
    if (tp_size := parallel.get("tp_size", 1)) == 1:
        keys.ignore(("sequence_parallel", "moe_group"), "there is no tensor parallelism")
        for key, ours in _SPLITS.items():
            keys.ignore(key, f"without tensor parallelism, write trainer.parallel.{ours}")
        return
    if keys.take("sequence_parallel", Any) in (True, "true", "True"):
        keys.give("sequence_parallel", parallel, "sequence_parallel", True)
    sizes = {key: (ours, keys.take(key, Any)) for key, ours in _SPLITS.items()}
    if str(keys.block.get("moe_group")).lower() in ("mp", "tp", "model"):
        keys.take("moe_group", Any)
        sizes["moe_group"] = "ep_size", tp_size
    keys.ignore("moe_group", "only mp implies an ep_size; write expert_parallel_degree")
    is_stated = parallel.keys() & set(_SPLITS.values())
    for key, (ours, size) in sizes.items():
        if type(size) is int and size > 1:
            keys.give(key, parallel, ours, size)
            if not is_stated:
                keys.give(key, parallel, "strict", False)
        elif size not in (None, -1, 0, 1):
            keys.no_effect(key, "it is not a whole number")


def _sharding(keys: Keys, parallel: Block) -> None:
    words = keys.take("sharding", str, "").split()
    if unknown := [word for word in words if word not in (*_SHARDING_STAGES, "offload")]:
        keys.refuse("sharding", f"'{unknown[0]}' is not one of: stage1, stage2, stage3, offload.")
    stage = max((_SHARDING_STAGES.get(word, 0) for word in words), default=0)
    if keys.take("sharding_parallel_degree", int) == 1 and stage:
        keys.no_effect("sharding", "sharding_parallel_degree is 1")
    elif stage:
        keys.give("sharding", parallel, "sharding_stage", stage)
    offloads = {
        key: keys.take(key, bool) for key in ("offload_optim", "tensorwise_offload_optimizer")
    }
    for key, is_on in (offloads | {"sharding": "offload" in words}).items():
        if is_on:
            keys.give(key, parallel, "offload_optimizer", True)


def _pipeline_cuts(keys: Keys, parallel: Block) -> None:
    method = keys.take("pp_seg_method", str | list[int], "layer:")
    if method != "uniform" and not str(method).startswith("layer:"):
        keys.no_effect("pp_seg_method", "each stage gets the same number of blocks")
    ours = "uniform" if method == "uniform" else "type:TransformerBlock"
    keys.give("pp_seg_method", parallel, "pp_partition_method", ours)

"""ERNIE 4.5 MoE: routed experts that a correction bias helps to pick, and shared experts."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.checks import require_sizes
from wenxin_appzoo.networks.families import ernie4_5
from wenxin_appzoo.networks.gguf import GgufLayout, refuse
from wenxin_appzoo.networks.naming import Names, Naming
from wenxin_appzoo.networks.params import ParamSpec
from wenxin_appzoo.networks.specs import DecoderBlockSpec, ExpertsSpec, MlpSpec, MoeSpec, TableSpec

_SIZES = {"moe_num_experts": 64, "moe_k": 6, "moe_layer_interval": 1}
_COUNTS = {"moe_num_shared_experts": 2, "moe_layer_start_index": 1, "moe_layer_end_index": -1}
SUPPORTED = ernie4_5.SUPPORTED | {
    "moe_gate_act": "softmax",
    "moe_use_aux_free": True,
    "moe_norm_gate_logits": True,
    "moe_group_experts": False,
}


@register("ernie4_5_moe")
class Ernie45Moe(ernie4_5.Ernie45):
    architecture, paddle_architecture = "Ernie4_5_Moe", "Ernie4_5_MoeForCausalLM"
    gguf_architecture = "ernie4_5-moe"
    defaults = ernie4_5.DEFAULTS | _SIZES | _COUNTS | {"moe_intermediate_size": 1536}
    supported = SUPPORTED | {"use_bias": False}  # It would add one to the head.
    pools: ClassVar[tuple[str, ...]] = ("text",)
    block_names: ClassVar[Names] = {
        **ernie4_5.Ernie45.block_names,
        "mixture.correction": "mlp.moe_statics.e_score_correction_bias",
        "mixture.shared.gate_up": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
        "mixture.shared.down": "mlp.shared_experts.down_proj",
    }

    def block(self, index: int) -> DecoderBlockSpec:
        block, mixture = super().block(index), self.mixture
        return block.with_mixture(mixture) if index in self.sparse_blocks else block

    @cached_property
    def mixture(self) -> MoeSpec:
        values, path, width, std = self.values, self.path, self.hidden_size, self.initializer_range
        widths, pools = values["moe_intermediate_size"], len(self.pools)
        widths = widths if isinstance(widths, list) else [widths]
        if len(widths) != pools or not all(type(inner) is int and inner > 0 for inner in widths):
            raise UserError(
                f"{path}: 'moe_intermediate_size' must be {pools} whole number(s) above 0."
            )
        require_sizes(values, _SIZES, f"{path}:")
        for key, usual in _COUNTS.items():
            if type(values[key]) is not int or values[key] < min(usual, 0):
                raise UserError(f"{path}: '{key}' must be a whole number from {min(usual, 0)}.")
        if (active := values["moe_k"]) > (count := values["moe_num_experts"]):
            raise UserError(f"{path}: moe_k must not be above moe_num_experts.")
        if type(norm_min := values.get("moe_norm_min", 1e-12)) not in (int, float):
            raise UserError(f"{path}: 'moe_norm_min' must be a number.")
        routed = (ExpertsSpec.of(width, inner, std, count, active, norm_min) for inner in widths)
        shared = widths[0] * values["moe_num_shared_experts"]
        return MoeSpec(
            correction=TableSpec(ParamSpec((pools, count), stays_fp32=True, trainable=False)),
            **dict(zip(self.pools, routed, strict=True)),
            shared=MlpSpec.of(width, shared, std, self.biases[2]) if shared else None,
        )

    @cached_property
    def sparse_blocks(self) -> set[int]:
        values, blocks = self.values, range(self.num_hidden_layers)
        if "mlp_layer_types" not in values:
            first, last = values["moe_layer_start_index"], values["moe_layer_end_index"]
            within = blocks[first : None if last == -1 else last + 1]
            return {i for i in within if (i + 1) % values["moe_layer_interval"] == 0}
        kinds = self.per_layer("mlp_layer_types", ("dense", "sparse"))
        return {i for i in blocks if kinds[i] == "sparse"}

    def shrunk_keys(self, kept: list[int], inner: int) -> dict[str, Any]:
        widths = [min(getattr(self.mixture, pool).down.inputs, inner) for pool in self.pools]
        kinds = ["sparse" if index in self.sparse_blocks else "dense" for index in kept]
        return {"moe_intermediate_size": widths, "mlp_layer_types": kinds}

    def naming(self, block_names: Names) -> Naming:
        return replace(super().naming(block_names), exact={"network.blocks.{}.mixture.correction"})

    def check_gguf(self) -> None:
        blocks = self.sparse_blocks
        if not blocks or len(blocks) != self.num_hidden_layers - min(blocks):
            refuse("an ERNIE 4.5 MoE with a dense block after a sparse one, or with no sparse one")
        if self.values.get("moe_norm_min", 0) > 1e-4:  # About llama.cpp's own floor.
            refuse("an ERNIE 4.5 MoE with such a moe_norm_min")

    def gguf(self) -> GgufLayout:
        layout, shared = super().gguf(), self.mixture.shared
        keys = {
            "leading_dense_block_count": min(self.sparse_blocks),
            "interleave_moe_layer_step": 1,
            "expert_shared_count": self.values["moe_num_shared_experts"],
            "expert_shared_feed_forward_length": shared.down.inputs if shared else 0,
        }
        return layout.with_keys(keys)

    def for_paddle(self) -> dict[str, Any]:
        """Baidu's keys describe sparse blocks only at even steps."""
        blocks, depth, values = self.sparse_blocks, self.num_hidden_layers, self.values
        first, last = min(blocks, default=depth), max(blocks, default=depth)
        step = math.gcd(*(block + 1 for block in blocks)) or 1
        if blocks and blocks != set(range(first, last + 1, step)):
            raise UserError(
                "Paddle's layout cannot describe these mlp_layer_types. Use huggingface."
            )
        by_pool = {"moe_layer_start_index": first, "moe_layer_end_index": last}
        by_pool["moe_num_experts"], pools = values["moe_num_experts"], len(self.pools)
        return super().for_paddle() | {
            **{key: value if pools == 1 else [value] * pools for key, value in by_pool.items()},
            **{
                key: values[key]
                for key in ("moe_intermediate_size", "moe_k", "moe_num_shared_experts")
            },
            "moe_layer_interval": step,
            "moe_use_aux_free": True,
        }

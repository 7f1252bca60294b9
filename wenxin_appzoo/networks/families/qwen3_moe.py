"""Qwen3-MoE: Qwen3's attention, and routed experts with no shared one and no correction bias."""

from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.checks import require_sizes
from wenxin_appzoo.networks.families.qwen3 import Qwen3
from wenxin_appzoo.networks.gguf import refuse
from wenxin_appzoo.networks.specs import DecoderBlockSpec, ExpertsSpec, MoeSpec

_SIZES = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}


@register("qwen3_moe")
class Qwen3Moe(Qwen3):
    architecture, gguf_architecture = "Qwen3Moe", "qwen3moe"
    defaults: ClassVar[dict[str, Any]] = {**_SIZES, "mlp_only_layers": [], "norm_topk_prob": False}

    def block(self, index: int) -> DecoderBlockSpec:
        block, values = super().block(index), dict(self.values)
        # `transformers` 5 writes the number under this name.
        count = values["num_experts"] = values.get("num_local_experts", values["num_experts"])
        require_sizes(values, _SIZES, f"{self.path}:")
        if (active := values["num_experts_per_tok"]) > count:
            raise UserError(f"{self.path}: num_experts_per_tok must not be above num_experts.")
        if not isinstance(dense := values["mlp_only_layers"], list):
            raise UserError(f"{self.path}: 'mlp_only_layers' must be a list of layers' numbers.")
        if index in dense or (index + 1) % values["decoder_sparse_step"]:
            return block
        sizes = self.hidden_size, values["moe_intermediate_size"], self.initializer_range
        experts = ExpertsSpec.of(*sizes, count, active, 0.0 if values["norm_topk_prob"] else None)
        return block.with_mixture(MoeSpec(text=experts))

    def shrunk_keys(self, kept: list[int], inner: int) -> dict[str, Any]:
        return {
            "moe_intermediate_size": min(self.values["moe_intermediate_size"], inner),
            "mlp_only_layers": [new for new, old in enumerate(kept) if not self.block(old).mixture],
            "decoder_sparse_step": 1,
        }

    def check_gguf(self) -> None:
        super().check_gguf()
        if len(self.experts) < self.num_hidden_layers:
            refuse("a Qwen3-MoE with dense blocks (mlp_only_layers, decoder_sparse_step)")
        if not self.values["norm_topk_prob"]:
            refuse("a Qwen3-MoE without norm_topk_prob")

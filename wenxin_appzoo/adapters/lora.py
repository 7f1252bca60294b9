"""LoRA (Hu et al., 2021). Each target of a fused layer has its own factors, as in PEFT."""

from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.adapters.adapter import Adapter, Matmul
from wenxin_appzoo.adapters.options import LoraOptions
from wenxin_appzoo.kernels.activations import dropout
from wenxin_appzoo.kernels.dense import adapted_linear, can_fold_lora
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.precision import lowered, working_copy
from wenxin_appzoo.networks.layers.basic import float_matmul


class Lora(Adapter):
    Options: ClassVar[type] = LoraOptions
    peft_names: ClassVar[dict[str, str]] = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}

    def forward(self, base: Matmul, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        dropped = dropout(x, self.options.dropout * self.layer.training)
        return self.adapted(base, x, dropped, addend, groups)

    def adapted(
        self, base: Matmul, x: Tensor, dropped: Tensor, addend: Tensor | None, groups: Groups
    ) -> Tensor:
        (down, up), weight = self.factors(), self.layer.weight
        is_plain = self.layer.matmul is float_matmul and weight.ndim == 2
        if dropped is x and is_plain and can_fold_lora(x, weight):
            return adapted_linear(x, weight, down, up, addend)
        narrow = float_matmul(dropped, down, None, groups)
        return float_matmul(narrow, up, base(x, addend, groups), groups)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Those of all the targets as one pair of matrices, scale included."""
        downs, ups = list(self.params["lora_a"]), list(self.params["lora_b"])
        rank, scale = self.options.rank, self.options.scale
        ranks = [slice(index * rank, (index + 1) * rank) for index in range(len(downs))]

        def to_downs(gradient: Tensor) -> tuple[Tensor, ...]:
            gradient = gradient.astype("float32")
            return tuple(gradient[..., own].contiguous() for own in ranks)

        def to_ups(gradient: Tensor) -> tuple[Tensor, ...]:
            gradient = gradient.astype("float32") * scale
            places = zip(ranks, self.columns(), strict=True)
            return tuple(gradient[..., own, columns].contiguous() for own, columns in places)

        def joined_ups() -> Tensor:
            return lowered(paddle.concat(self.widened(ups), axis=-2) * scale)

        down = working_copy(downs, lambda: lowered(paddle.concat(downs, axis=-1)), to_downs)
        return down, working_copy(ups, joined_ups, to_ups)

    def low_rank(self) -> tuple[Tensor, Tensor] | None:
        is_plain = (type(self).forward, type(self).adapted) == (Lora.forward, Lora.adapted)
        return self.factors() if is_plain else None

    def merged(self, weight: np.ndarray, **params: np.ndarray) -> np.ndarray:
        return weight + params["lora_a"] @ (params["lora_b"] * np.float32(self.options.scale))

    def peft_config(self) -> dict[str, Any]:
        options = self.options
        sizes = {
            "r": options.rank,
            "lora_alpha": options.stated_alpha,
            "use_rslora": options.rslora,
        }
        return {"peft_type": "LORA", **sizes, "lora_dropout": options.dropout, "bias": "none"}

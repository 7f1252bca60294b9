"""The large ERNIE 3.0: a wide shared stack and a narrow task stack, joined by a bridge."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.families import bert
from wenxin_appzoo.networks.naming import Naming
from wenxin_appzoo.networks.specs import EncoderBlockSpec, LinearSpec, NormSpec

_ALIKE = ("hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob")  # Unless stated.
_PER_STACK = ("hidden_size", "num_attention_heads", "intermediate_size", *_ALIKE)


@register("ernie3")
@dataclass(frozen=True, kw_only=True)
class Ernie3(bert.Bert):
    """The inherited sizes are the shared stack's, and `branch_` the task's. Both are pre-norm.

    `num_hidden_layers` counts both. The keys are those of a public port of the 10B model.
    """

    model_type, huggingface_class, intermediate_output = "ernie3", None, "shared_norm"
    option_keys = ("train_shared_stack", "num_layers", "num_shared_layers")

    num_sharing_layers: int
    branch_hidden_size: int
    branch_num_attention_heads: int
    branch_intermediate_size: int
    branch_hidden_act: str
    branch_hidden_dropout_prob: float
    branch_attention_probs_dropout_prob: float

    @classmethod
    def claims(cls, stated: dict[str, Any]) -> bool:
        return bool(stated.get("num_sharing_layers") or stated.get("branch_hidden_size"))

    @classmethod
    def values_of(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        if stated.get("mem_len"):
            raise UserError(f"{path}: recurrence memory is not supported; set mem_len to 0.")
        return {
            "type_vocab_size": 0,
            "branch_intermediate_size": 4 * stated.get("branch_hidden_size", 0),
            **{f"branch_{key}": stated.get(key, getattr(cls, key)) for key in _ALIKE},
            **super().values_of(stated, path),
        }

    def check(self, path: Path, prefix: str = "") -> None:
        super().check(path)
        EncoderNetwork.check(self._task_stack, path, "branch_")
        if not 0 < self.num_sharing_layers < self.num_hidden_layers:
            raise UserError(
                f"{path}: num_sharing_layers must be at least 1 and below num_hidden_layers, which "
                "counts the blocks of both stacks."
            )

    @property
    def _task_stack(self) -> EncoderNetwork:
        return replace(self, **{key: getattr(self, f"branch_{key}") for key in _PER_STACK})

    @property
    def output_size(self) -> int:
        return self.branch_hidden_size

    def block(self, index: int) -> EncoderBlockSpec:
        stack = self if index < self.num_sharing_layers else self._task_stack
        return replace(EncoderNetwork.block(stack, index), pre_norm=True)

    def parts(self) -> dict[str, Any]:
        parts, wide, narrow = super().parts(), self.hidden_size, self.output_size
        bridge = LinearSpec(wide, narrow, self.initializer_range, bias=False)
        return parts | {
            "embeddings": replace(parts["embeddings"], norm=None),
            "shared_norm": NormSpec(wide, self.layer_norm_eps),
            "bridge": replace(bridge, adaptable=False, quantizable=False),
            "task_norm": NormSpec(narrow, self.layer_norm_eps),
        }

    def after_block(self, index: int) -> tuple[str, ...]:
        ends = {self.num_sharing_layers: ("shared_norm", "bridge")}
        return (ends | {self.num_hidden_layers: ("task_norm",)}).get(index + 1, ())

    def shrunk(self, blocks: int, inner: int, vocab_size: int) -> dict[str, Any]:
        task = EncoderNetwork.shrunk(self._task_stack, blocks, inner, vocab_size)
        own = {f"branch_{key}": task[key] for key in _PER_STACK} | {"num_sharing_layers": 1}
        return super().shrunk(blocks, inner, vocab_size) | own

    def frozen_by(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        if options.get("train_shared_stack", True) or options.get("lora"):
            return ()
        blocks = (f"blocks.{index}" for index in range(self.num_sharing_layers))
        return tuple(f"network.{it}" for it in ("embeddings", *blocks, "shared_norm", "bridge"))

    def validate(self, options: Mapping[str, Any], config: RunConfig) -> None:
        for key, count, blocks in (
            ("num_layers", self.num_hidden_layers, "blocks in its two stacks together"),
            ("num_shared_layers", self.num_sharing_layers, "blocks in its shared stack"),
        ):
            if options.get(key) not in (None, count):
                message = f"is {options[key]}, but the network has {count} {blocks}."
                raise config.error(f"model.{key}", f"{message} Correct or remove the key.")
        freezes = not options.get("train_shared_stack", True)
        if freezes and options["lora"] and config.trainer.is_do_train:
            message = "is false, but model.lora adapts both stacks. Drop one of them."
            raise config.error("model.train_shared_stack", message)

    @property
    def namings(self) -> tuple[Naming, ...]:
        """Only Wenxin stores this network. Hugging Face's names are for LoRA's targets alone."""
        body = {
            **bert.WENXIN.body,
            "network.blocks.{}.attention_norm": "encoder_layer_{}_pre_att_layer_norm",
            "network.blocks.{}.output_norm": "encoder_layer_{}_pre_ffn_layer_norm",
            "network.shared_norm": "server_post_encoder_layer_norm",
            "network.bridge": "sharing_to_task_fc",
            "network.task_norm": "nlu_post_encoder_layer_norm",
        }
        later = self.num_sharing_layers, "nlu_"
        return bert.HUGGING_FACE, replace(bert.WENXIN, body=body, heads={}, later_blocks=later)

    def why_not_exportable(self, format: str) -> str | None:
        if format in ("huggingface", "ernie-paddle"):
            return f"The layout {format} cannot hold two stacks. Export as paddle or onnx."
        return None

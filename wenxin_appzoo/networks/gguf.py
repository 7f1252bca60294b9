"""A decoder as llama.cpp has it: the keys of a GGUF file, and its tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.networks.naming import Naming, per_block
from wenxin_appzoo.networks.params import ParamSpec
from wenxin_appzoo.networks.rope import Rope

Change = Callable[[np.ndarray], np.ndarray]
_BLOCK = {
    "attention_norm": "attn_norm",
    "qkv": "attn_q attn_k attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_out": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate_up": "ffn_gate ffn_up",
    "down": "ffn_down",
    "mlp_out_norm": "post_ffw_norm",
    "mixture.correction": "exp_probs_b.bias",
    "mixture.text.router": "ffn_gate_inp",
    "mixture.text.gate_up": "ffn_gate_exps ffn_up_exps",
    "mixture.text.down": "ffn_down_exps",
    "mixture.shared.gate_up": "ffn_gate_shexp ffn_up_shexp",
    "mixture.shared.down": "ffn_down_shexp",
}
_NAMING = Naming(
    {"network.embeddings.word": "token_embd", "network.norm": "output_norm"}
    | per_block(_BLOCK, "blk.{}."),
    heads={"network.head": "output"},
    transposes_linears=True,
    exact={"network.blocks.{}.mixture.correction"},
)


@dataclass(frozen=True)
class GgufTensor:
    """It is `cut` from the values of one of our parameters, and then put through `changes`."""

    name: str
    shape: tuple[int, ...]
    parameter: str
    cut: Change
    stays_fp32: bool
    changes: tuple[Change, ...] = ()

    def values(self, whole: np.ndarray) -> np.ndarray:
        values = self.cut(whole)
        for change in self.changes:
            values = change(values)
        return values


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    keys: dict[str, Any]  # Without the architecture's prefix.
    tensors: tuple[GgufTensor, ...]
    constants: dict[str, np.ndarray]  # Tensors that come from no parameter.
    notes: tuple[str, ...] = ()  # How llama.cpp will depart from the network.

    @property
    def context_length(self) -> int:
        return self.keys["context_length"]

    def with_keys(self, keys: dict[str, Any], *notes: str) -> "GgufLayout":
        return replace(self, keys=self.keys | keys, notes=self.notes + notes)

    def changed(self, change: Change, *endings: str) -> "GgufLayout":
        """For each tensor whose layer has a name with one of these endings."""
        tensors = (
            replace(it, changes=(*it.changes, change))
            if it.name.rpartition(".")[0].endswith(endings)
            else it
            for it in self.tensors
        )
        return replace(self, tensors=tuple(tensors))


def refuse(what: str) -> NoReturn:
    raise UserError(f"llama.cpp cannot run {what}, so it has no GGUF. Export as huggingface.")


def tensors_of(name: str, spec: ParamSpec) -> Iterator[GgufTensor]:
    """llama.cpp has fused matrices apart, and each with its outputs first."""
    if (stored := _NAMING.find(name, "")) is None:
        refuse(f"this model's parameter {name}")
    start, blank = 0, np.broadcast_to(np.float32(0), spec.shape)
    for theirs, width in zip(stored.names, spec.widths or spec.shape[-1:], strict=True):
        cut = partial(_cut, slice(start, start + width), stored.transposed, theirs.endswith("bias"))
        shape, start = cut(blank).shape, start + width
        yield GgufTensor(theirs, shape, name, cut, spec.stays_fp32 or len(shape) == 1)


def interleave_heads(head_dim: int, values: np.ndarray) -> np.ndarray:
    """Rows in the order of a RoPE that turns neighbors, from that of one that turns halves."""
    halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def rope_keys(rope: dict[str, Any], head_dim: int) -> dict[str, Any]:
    kind, keys = rope["rope_type"], {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("default", "dynamic"):
        return keys
    if kind not in ("linear", "yarn"):
        refuse(f"this family with the rope_scaling '{kind}'")
    scaling = {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "linear":
        return keys | scaling
    stated = "rope_type", "rope_theta", "factor", "original_max_position_embeddings"
    if Rope.of(rope, head_dim) != Rope.of({key: rope[key] for key in stated}, head_dim):
        refuse(f"YaRN with its own {', '.join(sorted(rope.keys() - {*stated, 'type'}))}")
    return keys | scaling | {"rope.scaling.original_context_length": rope[stated[-1]]}


def _cut(columns: slice, transposed: bool, flat: bool, values: np.ndarray) -> np.ndarray:
    part = values[..., columns]
    return part.reshape(-1) if flat else part.swapaxes(-1, -2) if transposed else part

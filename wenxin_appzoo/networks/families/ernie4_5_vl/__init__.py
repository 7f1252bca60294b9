"""ERNIE 4.5 VL: the MoE decoder with a second pool of experts, a vision encoder and a resampler."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.images import ImageSettings
from wenxin_appzoo.data.images.processor_files import read_processor
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.networks.base import Step
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.families import ernie4_5_moe
from wenxin_appzoo.networks.families.ernie4_5_vl import config
from wenxin_appzoo.networks.naming import Naming, per_block
from wenxin_appzoo.networks.params import LayerSpec
from wenxin_appzoo.networks.specs import LinearSpec, NormSpec

_TOWER_NAMES = {
    "patches": "patch_embed.proj",
    "blocks.{}.attention_norm": "blocks.{}.norm1",
    "blocks.{}.qkv": "blocks.{}.attn.qkv",
    "blocks.{}.attention_out": "blocks.{}.attn.proj",
    "blocks.{}.mlp_norm": "blocks.{}.norm2",
    "blocks.{}.up": "blocks.{}.mlp.fc1",
    "blocks.{}.down": "blocks.{}.mlp.fc2",
    "norm": "ln",
}
_RESAMPLER = "network.resampler."


class _Spec(LayerSpec):
    """Of one of the classes in `layers.py`."""

    def __init__(self, name: str, **parts: Any) -> None:
        vars(self).update(parts, layer=f"{__name__}.layers:{name}")


@register(config.MODEL_TYPE, config.BAIDU_MODEL_TYPE)
class Ernie45Vl(ernie4_5_moe.Ernie45Moe):
    layer = f"{__name__}.layers:VisionDecoder"
    architecture, paddle_architecture = "Ernie4_5_VLMoe", "Ernie4_5_VLMoeForConditionalGeneration"
    supported, pools, static_scales = ernie4_5_moe.SUPPORTED, ("text", "vision"), False
    option_keys = ("experts", "freeze_vision_tower")

    @classmethod
    def read(cls, stated: dict[str, Any], path: Path) -> DecoderNetwork:
        if stated["model_type"] == config.BAIDU_MODEL_TYPE and "text_config" not in stated:
            stated = config.nested(stated, path)
        return replace(super().read(stated | {"model_type": config.MODEL_TYPE}, path), lm_head=True)

    @classmethod
    def text_config(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        return config.text_values(stated, path)

    @cached_property
    def vision(self) -> config.VisionConfig:
        return config.read_vision(self.stated, self.rope, self.head_dim, self.vocab_size, self.path)

    def parts(self) -> dict[str, Any]:
        vision = self.vision
        width, inner, merged = vision.hidden_size, vision.intermediate_size, vision.merged_size
        norm = NormSpec(width, vision.norm_eps)

        def linear(inputs: int, outputs: int) -> LinearSpec:
            return LinearSpec(inputs, outputs, self.initializer_range, quantizable=False)

        def mixer(inputs: int) -> _Spec:
            layers = {"first": linear(inputs, merged), "second": linear(merged, merged)}
            return _Spec("Mixer", **layers, norm=replace(norm, width=merged))

        block = _Spec(
            "TowerBlock",
            heads=vision.num_heads,
            patch_size=vision.patch_size,
            attention_norm=norm,
            qkv=linear(width, 3 * width),
            attention_out=linear(width, width),
            mlp_norm=norm,
            up=linear(width, inner),
            down=linear(inner, width),
        )
        patches = replace(linear(3 * vision.patch_size**2, width), bias=False, adaptable=False)
        tower = {"vision": vision, "patches": patches, "blocks": [block] * vision.depth}
        mixers = {"spatial": mixer(merged), "temporal": mixer(2 * merged)}
        out = {"out": linear(merged, self.hidden_size), "norm": self.norm(self.hidden_size)}
        return super().parts() | {
            "tower": _Spec("Tower", **tower, norm=norm),
            "resampler": _Spec("Resampler", **mixers, **out),
        }

    @property
    def steps(self) -> list[Step]:
        (embedding, *rest), vision = super().steps, self.vision
        step = embedding._replace(joined=True)
        tower = step._replace(width=vision.hidden_size, tokens=vision.spatial_merge_size**2)
        blocks = ((f"network.tower.blocks.{index}",) for index in range(vision.depth))
        return [
            embedding,
            *(tower._replace(kind="vision_block", layers=layers) for layers in blocks),
            tower._replace(kind="norm", layers=("network.tower.patches", "network.tower.norm")),
            step._replace(kind="resampler", layers=("network.resampler",)),
            *rest,
        ]

    def shrunk(self, blocks: int, inner: int, vocab_size: int) -> dict[str, Any]:
        tower = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 64}
        marks = "image_token_id", "image_start_token_id", "image_end_token_id"
        return super().shrunk(blocks, inner, vocab_size) | {
            "vision_config": self.stated["vision_config"] | tower,
            **{key: vocab_size - back for back, key in enumerate(marks, start=1)},
        }

    def frozen_by(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("network.tower",) if options.get("freeze_vision_tower", True) else ()

    @property
    def namings(self) -> tuple[Naming, ...]:
        theirs, fused = super().namings
        return (
            _with_vision(theirs, "vision_model.", "model.resampler_model."),
            _with_vision(fused, "vision_model.", "ernie.resampler_model."),
            _with_vision(theirs, "model.vision_model.", "model.resampler_model."),
            _with_vision(fused, "vision_model.", "resampler_model."),
        )

    @property
    def module_namings(self) -> tuple[Naming, ...]:
        text = replace(super().namings[0], prefixes=("model.language_model.",))
        naming = _with_vision(text, "model.vision_tower.", "model.resampler_model.")
        mixers = per_block(_mixers("fc1", "fc2", "ln"), "model.resampler_model.", _RESAMPLER)
        return *self.namings, replace(naming, body={**naming.body, **mixers})

    def complete_assets(self, assets: Assets, folder: Path, reader: ReaderConfig | None) -> Assets:
        usual = ImageSettings(
            patch_size=self.vision.patch_size,
            merge_size=self.vision.spatial_merge_size,
            token_id=self.vision.image_token_id,
            start_id=self.vision.image_start_token_id,
            end_id=self.vision.image_end_token_id,
        )
        images = read_processor(folder, usual).limited_by(reader)
        return super().complete_assets(replace(assets, images=images), folder, reader)

    def why_not_exportable(self, format: str) -> str | None:
        if format in ("paddle", "onnx"):
            return "A static graph takes no images. Export as huggingface or ernie-paddle."
        return super().why_not_exportable(format)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"architectures": [self.paddle_architecture]}

    def for_paddle(self) -> dict[str, Any]:
        nested, flat = super().for_paddle(), config.flattened(self.to_json(), self.vision)
        kept = ("moe_", "rms_norm_eps", "rope_theta", "tie_word_embeddings", "architectures")
        return flat | {key: value for key, value in nested.items() if key.startswith(kept)}

    def active_parameters(self, unused: tuple[str, ...] = ()) -> int:
        return super().active_parameters(("tower", "resampler", "vision"))

    def plan_notes(self) -> list[str]:
        tower = "frozen vision encoder" if self.frozen else "vision encoder"
        note = f"Images:   they fill every row for the {tower}, and none for the experts"
        return [*super().plan_notes(), note]


def _with_vision(naming: Naming, tower: str, resampler: str) -> Naming:
    """Each part has a prefix of its own. Routers are `[in, out]` in every layout."""
    routers = {"text.router": "weight", "vision.router": "weight_1"}
    routers = per_block(routers, "layers.{}.mlp.gate.", "network.blocks.{}.mixture.")
    # The experts for images are numbered on from those for text.
    twins = {ours.replace(".text.", ".vision."): ours for ours in naming.experts}
    text = {**naming.body, **routers, **{ours: naming.body[twin] for ours, twin in twins.items()}}
    body = per_block(text, naming.prefixes[0], "")
    body |= per_block(_TOWER_NAMES, tower, "network.tower.")
    resampled = _mixers("0", "2", "3") | {"out": "mlp", "norm": "after_norm"}
    body |= per_block(resampled, resampler, _RESAMPLER)
    count = max(map(len, naming.experts.values()))
    experts = {**naming.experts, **dict.fromkeys(twins, range(count, 2 * count))}
    exact = {*naming.exact, *routers}
    return replace(naming, body=body, prefixes=("",), experts=experts, exact=exact)


def _mixers(*names: str) -> dict[str, str]:
    return {
        f"{mixer}.{ours}": f"{mixer}_linear.{theirs}"
        for mixer in ("spatial", "temporal")
        for ours, theirs in zip(("first", "second", "norm"), names, strict=True)
    }

"""The export formats, and which models have them. This is known before any training."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.extras import install_command, is_installed
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.gguf.chat_template import portable_templates
from wenxin_appzoo.inference.gguf.file_types import QUANTIZER, SMALL_TYPES, WRITTEN_TYPES
from wenxin_appzoo.inference.gguf.vocabulary import Vocabulary
from wenxin_appzoo.inference.options import missing_for_onnx
from wenxin_appzoo.networks.base import Network

ALIASES = {"f32": "fp32", "f16": "fp16"}  # llama.cpp's names.
EXPORT_TYPES = ("auto", *WRITTEN_TYPES, *ALIASES, *SMALL_TYPES)


@dataclass(frozen=True)
class Candidate:
    """A model that may be exported. `base` is what its adapters are for."""

    network: Network
    base: SavedModel | None
    model: Mapping[str, Any]
    generates: bool

    @property
    def options(self) -> Any:
        return MODELS.options_of(self.model["type"])


@dataclass(frozen=True)
class Format:
    """As it stands, a static graph. Each `why_not` gives None if nothing is in the way."""

    name: str
    exporter: ClassVar[str] = "wenxin_appzoo.inference.export:export_loadable"
    holds_tensors: ClassVar[bool] = False  # Plain ones, of any float type.
    merges: ClassVar[bool] = True  # Adapters and quantized weights become floats.
    streams: ClassVar[bool] = False  # It is written and checked without the whole model.

    def why_not(self, it: Candidate) -> str | None:
        return it.network.why_not_exportable(self.name)

    def why_not_in(self, dtype: str) -> str | None:
        if dtype not in ("auto", "fp32", "bf16", "fp16"):
            return f"Only GGUF has the type {dtype}. Add --format gguf, or use `wenxin quantize`."
        if not self.holds_tensors and dtype not in ("auto", "fp32"):
            return (
                f"The format {self.name} is a static graph in fp32, since a CPU runs none in "
                f"{dtype}. Drop --dtype, or add --format huggingface."
            )
        return None

    def why_not_with(self, assets: Assets) -> str | None:
        return None


class _Onnx(Format):
    def why_not(self, it: Candidate) -> str | None:
        if it.generates:
            return "A language model has no ONNX export. Export as paddle or huggingface."
        # An export is checked by running it.
        missing = (name for name in ("paddle2onnx", "onnxruntime") if not find_spec(name))
        return super().why_not(it) or next(map(missing_for_onnx, missing), None)


class _HuggingFace(Format):
    holds_tensors = streams = True

    def why_not(self, it: Candidate) -> str | None:
        if why := super().why_not(it):
            return why
        if not (it.network.huggingface_class and it.options.in_transformers):
            kind = it.model["type"]
            return f"`transformers` has no class for this {kind}. Export as paddle or onnx."
        return None


class _SentenceTransformers(_HuggingFace):
    """Its folder is Hugging Face's, with the files that its Model adds."""

    def why_not(self, it: Candidate) -> str | None:
        if not it.options.in_sentence_transformers:
            kind = it.model["type"]
            return f"A {kind} is no Embedding or Reranker. Export as huggingface or paddle."
        return super().why_not(it)


class _ErniePaddle(Format):
    holds_tensors = streams = True

    def why_not(self, it: Candidate) -> str | None:
        if (why := super().why_not(it)) or it.generates:
            return why
        return "The layout ernie-paddle has no place for this head. Export as paddle or onnx."


class _Peft(Format):
    holds_tensors, merges, streams = True, False, True

    def why_not(self, it: Candidate) -> str | None:
        if why := super().why_not(it):
            return why
        if (base := it.base) is None:
            return "This model has no adapter: it is trained without model.lora."
        if not it.model.get("lora"):
            return "This adapter is in PEFT's format already, and can only be merged."
        if not it.generates:
            return "An adapter alone would lose the model's head. Export the merged model."
        if base.base or base.described.format not in ("pretrained", "huggingface"):
            return (
                f"The base of this adapter is {base.folder}, which `peft` cannot load. Export the "
                "merged model; or export that base as huggingface, and train the adapter on the "
                "export."
            )
        return None


class _Quantized(Format):
    merges, streams = False, True

    def why_not(self, it: Candidate) -> str | None:
        if it.base or not it.model.get("quantization"):
            return "Only a run under fp8 or int8 exports as quantized. Use `wenxin quantize`."
        return super().why_not(it)

    def why_not_in(self, dtype: str) -> str | None:
        if dtype == "auto":
            return None
        return "A quantized export has types of its own. Drop --dtype, or add --format huggingface."


class _Gguf(Format):
    exporter = "wenxin_appzoo.inference.gguf.export:export_gguf"
    streams = True

    def why_not(self, it: Candidate) -> str | None:
        if not it.generates:
            return "Only a language model has a GGUF export. Export as paddle or onnx."
        try:
            it.network.gguf()
        except UserError as error:
            return str(error)
        if not is_installed("gguf"):
            return f"GGUF needs the package gguf. Install it with: {install_command('gguf')}."
        return None

    def why_not_in(self, dtype: str) -> str | None:
        if dtype in SMALL_TYPES and not shutil.which(QUANTIZER):
            return (
                f"The type {dtype} is made by {QUANTIZER}, which is not on the PATH. Install "
                "llama.cpp, or use --dtype q8_0."
            )
        return None

    def why_not_with(self, assets: Assets) -> str | None:
        try:
            portable_templates(assets, Vocabulary.of(assets))
        except UserError as error:
            return str(error)
        return None


FORMATS: dict[str, Format] = {
    "paddle": Format("paddle"),
    "huggingface": _HuggingFace("huggingface"),
    "sentence-transformers": _SentenceTransformers("huggingface"),
    "ernie-paddle": _ErniePaddle("ernie-paddle"),
    "onnx": _Onnx("onnx"),
    "peft": _Peft("peft"),
    "quantized": _Quantized("quantized"),
    "gguf": _Gguf("gguf"),
}

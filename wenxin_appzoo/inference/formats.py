"""Which models have which export formats. This is known before any training."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.inference.options import missing_for_onnx
from wenxin_appzoo.networks.base import Network

# They hold plain tensors, of any float type. The others are graphs in fp32, or quantized.
TENSOR_FORMATS = ("huggingface", "ernie-paddle", "peft")


def written_as(format: str) -> str:
    """A folder of sentence-transformers is Hugging Face's, with the files that its Model adds."""
    return "huggingface" if format == "sentence-transformers" else format


def why_not_in(dtype: str, format: str) -> str | None:
    """Why a format cannot be written in the type that `--dtype` names, if it cannot."""
    if format == "quantized" and dtype != "auto":
        return "A quantized export has types of its own. Drop --dtype, or add --format huggingface."
    if written_as(format) not in TENSOR_FORMATS and dtype not in ("auto", "fp32"):
        return (
            f"The format {format} is a static graph in fp32, since a CPU runs none in {dtype}. "
            "Drop --dtype, or add --format huggingface."
        )
    return None


def why_not_exportable(
    format: str,
    network: Network,
    base: SavedModel | None,
    model: Mapping[str, Any],
    generates: bool,
) -> str | None:
    """Why a model cannot be exported so, if it cannot. `base` is what its adapters are for."""
    options = MODELS.options_of(model["type"])
    if format == "sentence-transformers" and not options.in_sentence_transformers:
        return f"A {model['type']} is no Embedding or Reranker. Export as huggingface or paddle."
    format = written_as(format)
    if format == "quantized" and (base or not model.get("quantization")):
        return "Only a run under fp8 or int8 exports as quantized. Use `wenxin quantize`."
    if format == "onnx" and generates:
        return "A language model has no ONNX export. Export as paddle or huggingface."
    if why := network.why_not_exportable(format):
        return why
    for package in ("paddle2onnx", "onnxruntime") if format == "onnx" else ():
        if not find_spec(package):  # An export is checked by running it.
            return missing_for_onnx(package)
    if format == "ernie-paddle" and not generates:
        return "The layout ernie-paddle has no place for this head. Export as paddle or onnx."
    if format == "huggingface" and not (network.huggingface_class and options.in_transformers):
        return f"`transformers` has no class for this {model['type']}. Export as paddle or onnx."
    if format != "peft":
        return None
    if base is None:
        return "This model has no adapter: it is trained without model.lora."
    if not model.get("lora"):
        return "This adapter is in PEFT's format already, and can only be merged."
    if not generates:
        return "An adapter alone would lose the model's head. Export the merged model."
    if base.base or base.described.format not in ("pretrained", "huggingface"):
        return (
            f"The base of this adapter is {base.folder}, which `peft` cannot load. Export the "
            "merged model; or export that base as huggingface, and train the adapter on the export."
        )
    return None

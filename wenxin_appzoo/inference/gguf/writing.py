"""Writing a GGUF file, a tensor at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from wenxin_appzoo.checkpoints.formats.floats import FLOATS, cast
from wenxin_appzoo.checkpoints.formats.rows import chunks_of
from wenxin_appzoo.checkpoints.formats.stored import bytes_of
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference.gguf.file_types import WRITTEN_TYPES
from wenxin_appzoo.inference.gguf.sampling import Sampling
from wenxin_appzoo.inference.gguf.vocabulary import Vocabulary
from wenxin_appzoo.networks.gguf import GgufLayout, GgufTensor

Type = gguf.GGMLQuantizationType
_FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}


class TooLarge(UserError):
    """A weight is beyond fp16."""


def metadata(
    vocabulary: Vocabulary, templates: dict[str, str], sampling: Sampling, context: int
) -> dict[str, Any]:
    """All keys but the network's."""
    tokenizer = {"tokens": vocabulary.tokens, "token_type": list(map(int, vocabulary.types))}
    defaults = {
        "temp": sampling.temperature,
        "top_k": np.int32(sampling.top_k),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "penalty_repeat": sampling.repetition_penalty,
        "penalty_last_n": np.int32(context),
    }
    return {
        **{f"general.sampling.{key}": value for key, value in defaults.items()},
        **{f"tokenizer.ggml.{key}": it for key, it in (tokenizer | vocabulary.keys).items()},
        **{
            f"tokenizer.chat_template.{name}".removesuffix(".default"): template
            for name, template in templates.items()
        },
    }


def write_gguf(
    path: Path,
    layout: GgufLayout,
    keys: dict[str, Any],
    dtype: str,
    read: Callable[[str], np.ndarray],
) -> None:
    """`read` gives one of our parameters in fp32."""
    name, writer = WRITTEN_TYPES[dtype].name, gguf.GGUFWriter(path, layout.architecture)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    own = {f"{layout.architecture}.{key}": value for key, value in layout.keys.items()}
    for key, value in (own | keys).items():
        kind = gguf.GGUFValueType
        if isinstance(value, np.int32):
            writer.add_int32(key, int(value))
        else:  # llama.cpp takes a size only as unsigned.
            writer.add_key_value(
                key, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    types = {
        tensor.name: _type_of(tensor, gguf.GGMLQuantizationType[name]) for tensor in layout.tensors
    }
    for constant, values in layout.constants.items():
        writer.add_tensor_info(constant, values.shape, FLOATS["float32"], 4 * values.size)
    for tensor in layout.tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, types[tensor.name]))
        writer.add_tensor_info(
            tensor.name, tensor.shape, FLOATS["float32"], size, types[tensor.name]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in layout.constants.values():
            writer.write_tensor_data(values.astype(np.float32))
        for parameter, tensors in groupby(layout.tensors, lambda tensor: tensor.parameter):
            whole = read(parameter)
            for tensor in tensors:
                encoded: Any = _Encoded(tensor, whole, types[tensor.name])
                writer.write_tensor_data(encoded)
            del whole, encoded
    finally:
        writer.close()


def _type_of(tensor: GgufTensor, wanted: Type) -> Type:
    if tensor.stays_fp32:
        return Type.F32
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


@dataclass(frozen=True)
class _Encoded:
    """All that the library asks of an array, so that it is encoded as it is written."""

    tensor: GgufTensor
    whole: np.ndarray
    kind: Type

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.tensor.shape, self.kind))

    def tofile(self, file: IO[bytes]) -> None:
        for _, rows in chunks_of(np.atleast_2d(self.tensor.values(self.whole))):
            file.write(bytes_of(self._encode(np.ascontiguousarray(rows, np.float32))))

    def _encode(self, rows: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                if self.kind in _FLOATS:
                    return cast(rows, FLOATS[_FLOATS[self.kind]])
                return gguf.quantize(rows, self.kind)
        except FloatingPointError:
            raise TooLarge(
                f"{self.tensor.parameter} has values that are too large for fp16. Use --dtype bf16."
            ) from None

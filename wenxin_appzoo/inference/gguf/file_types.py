"""The types that a GGUF file's weights may have."""

from typing import NamedTuple


class FileType(NamedTuple):
    name: str  # In llama.cpp.
    tolerance: float  # Of the check: the error of the logits, over their standard deviation.


WRITTEN_TYPES = {
    "fp32": FileType("F32", 0.02),
    "fp16": FileType("F16", 0.02),
    "bf16": FileType("BF16", 0.08),
    "q8_0": FileType("Q8_0", 0.15),
}
QUANTIZER = "llama-quantize"
# What that makes without an importance matrix.
SMALL_TYPES = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0"),
    *("iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


def file_type(dtype: str) -> FileType:
    """A small type is made from a file that has passed, and fails only if little is left."""
    return WRITTEN_TYPES.get(dtype) or FileType(dtype.upper(), 1.0)

"""The bytes that GPTQ's export of a network will have. This needs no Paddle."""

import math
from collections.abc import Sequence

from wenxin_appzoo.kernels.quantized_weight import Kind, row_sizes
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.vocabulary import TOKEN_AXES

MIXED_KINDS: tuple[Kind, ...] = ("int4", "int5", "int6", "int8")


def matrix_bytes(shape: Sequence[int], kind: Kind, inputs_axis: int = -2) -> int:
    """Its codes, and its scales in bf16."""
    codes, scales = row_sizes(kind, shape[inputs_axis])
    return math.prod(shape) // shape[inputs_axis] * (codes + 2 * scales)


def least_bytes(network: Network) -> int:
    """With every matrix of its blocks in 4 bits."""
    total = 0
    for name, spec in network.params.items():
        if name in network.bf16_params:
            total += matrix_bytes(spec.shape, "int8", 1 - TOKEN_AXES[name])
        else:
            total += matrix_bytes(spec.shape, "int4") if spec.quantizable else 4 * spec.size
    return total


def bits_per_weight(network: Network, size: int) -> float:
    return 8 * size / sum(spec.size for spec in network.params.values())


def spare_bytes(network: Network, bits: float) -> int:
    return int(bits / bits_per_weight(network, 1)) - least_bytes(network)

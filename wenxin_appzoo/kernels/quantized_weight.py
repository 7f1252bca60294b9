"""Weight quantization to between 8 and 4 bits, and the packing of its bytes. NumPy only."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

Kind = Literal["int8", "e4m3", "int4", "nf4", "int5", "int6"]
KINDS = get_args(Kind)  # In the order of cpu/coded.h.
GROUP = 64  # Inputs that share a scale, below 8 bits. Paddle's kernels for a GPU take this size.
APART = GROUP // 2  # The two weights of a byte, in files and for the compiled kernels.
BITS = {"int8": 8, "e4m3": 8, "int4": 4, "nf4": 4, "int5": 5, "int6": 6}
LARGEST = {"int8": 127.0, "e4m3": 448.0, "int4": 7.0, "nf4": 1.0, "int5": 15.0, "int6": 31.0}
# Quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
NORMAL_FLOATS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)


@dataclass(frozen=True)
class QuantizedWeight:
    """`levels` is `[..., outputs, inputs]` of int8. `scales` has one for each output, or below 8
    bits for each of its groups. A first axis is one of experts.
    """

    kind: Kind
    levels: np.ndarray
    scales: np.ndarray

    @classmethod
    def nearest(cls, kind: Kind, rows: np.ndarray) -> "QuantizedWeight":
        """Plain rounding: the largest weight of each group is kept exactly."""
        if rows.ndim == 3:  # An expert at a time, for the sake of memory.
            return cls.stacked([cls.nearest(kind, matrix) for matrix in rows])
        rows = rows.astype(np.float32, copy=False)
        scales = np.abs(in_groups(rows, kind)).max(axis=-1) / np.float32(LARGEST[kind])
        scaled = rows / np.maximum(spread(scales, rows.shape[-1]), np.float32(1e-30))
        if kind == "nf4":
            levels = np.searchsorted((NORMAL_FLOATS[1:] + NORMAL_FLOATS[:-1]) / 2, scaled) - 8
        else:
            levels = np.rint(scaled).clip(-LARGEST[kind], LARGEST[kind])
        return cls(kind, levels.astype(np.int8), scales)

    @classmethod
    def exactly(cls, rows: np.ndarray) -> "QuantizedWeight | None":
        """The matrix in int8 under `binary_scales`, if that loses nothing."""
        levels, scales = np.empty(rows.shape, np.int8), np.empty((len(rows), 1), np.float32)
        for part in row_chunks(rows):
            values = rows[part].astype(np.float32)
            scales[part] = binary_scales(values)
            with np.errstate(invalid="ignore"):
                levels[part] = scaled = values / scales[part]
            if (levels[part] != scaled).any():
                return None
        return cls("int8", levels, scales)

    @classmethod
    def stacked(cls, parts: list["QuantizedWeight"]) -> "QuantizedWeight":
        levels, scales = np.stack([p.levels for p in parts]), np.stack([p.scales for p in parts])
        return cls(parts[0].kind, levels, scales)

    @classmethod
    def unpacked(
        cls, kind: Kind, packed: np.ndarray, scales: np.ndarray, inputs: int, apart: int = APART
    ) -> "QuantizedWeight":
        if has_nibbles(kind):
            groups = packed.reshape(*scales.shape, -1)
            pairs = groups[..., : GROUP // 2].reshape(*scales.shape, -1, apart)
            levels = np.concatenate([(pairs << 4) >> 4, pairs >> 4], axis=-1)
            levels = levels.reshape(*scales.shape, GROUP)
            for start in range(GROUP // 2, groups.shape[-1], GROUP // 8):
                plane = groups[..., start : start + GROUP // 8].view(np.uint8)
                levels = 2 * levels + np.unpackbits(plane, -1, bitorder="little").view(np.int8)
            packed = levels.reshape(*packed.shape[:-1], -1)
        return cls(kind, packed[..., :inputs], scales)

    def packed(self, apart: int = APART) -> np.ndarray:
        """Rows of whole groups. Below 8 bits, a group starts with its levels' upper four bits,
        of weight i below weight `i + apart` in a byte. Each lower bit then has 8 bytes.
        """
        groups, rows = in_groups(self.levels, "int4"), self.levels.shape[:-1]
        if has_nibbles(self.kind):
            lower = range(BITS[self.kind] - 4)
            halves = (groups >> len(lower)).reshape(*rows, -1, 2, apart)
            pairs = (halves[..., 0, :] & 15) | (halves[..., 1, :] << 4)
            planes = (np.packbits(groups & 1 << bit, -1, "little") for bit in reversed(lower))
            parts = [pairs.reshape(*rows, -1, GROUP // 2), *(it.view(np.int8) for it in planes)]
            groups = np.concatenate(parts, axis=-1)
        return np.ascontiguousarray(groups.reshape(*rows, -1))

    def values(self) -> np.ndarray:
        values = table(self.kind)[self.levels.view(np.uint8)]
        values *= spread(self.scales, self.levels.shape[-1])
        return values

    def outputs(self, chosen: np.ndarray | slice) -> "QuantizedWeight":
        return replace(self, levels=self.levels[..., chosen, :], scales=self.scales[..., chosen, :])

    def inputs(self, start: int, stop: int) -> "QuantizedWeight":
        """Below 8 bits, these must be whole groups."""
        groups = slice(start // GROUP, stop // GROUP) if has_nibbles(self.kind) else slice(None)
        return replace(self, levels=self.levels[..., start:stop], scales=self.scales[..., groups])


def has_nibbles(kind: str) -> bool:
    return BITS[kind] < 8


def binary_scales(rows: np.ndarray) -> np.ndarray:
    """For int8. With a power of two as its scale, each weight is exact in bf16 too."""
    largest = np.maximum(rows.max(axis=-1, keepdims=True), -rows.min(axis=-1, keepdims=True))
    fraction, exponent = np.frexp(np.maximum(largest, 1e-30) / np.float32(LARGEST["int8"]))
    return np.ldexp(np.float32(1), exponent - (fraction == 0.5))


def row_chunks(rows: np.ndarray, size: int = 2**18) -> list[slice]:
    """Of about `size` values each."""
    count = max(1, size // rows.shape[1])
    return [slice(start, start + count) for start in range(0, len(rows), count)]


def row_sizes(kind: str, inputs: int) -> tuple[int, int]:
    """The bytes of an output's packed codes, and the number of its scales."""
    groups = -(-inputs // GROUP)
    return groups * GROUP * BITS[kind] // 8, groups if has_nibbles(kind) else 1


def table(kind: Kind) -> np.ndarray:
    """The value of each level, by its byte."""
    levels = np.arange(256).astype(np.int8).astype(np.int32)
    if kind == "nf4":
        return NORMAL_FLOATS[(levels + 8) % 16]
    if kind == "e4m3":
        exponent, fraction = np.divmod(levels & 0x7F, 8)
        magnitudes = (fraction + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10)
        return np.where(levels < 0, -magnitudes, magnitudes).astype(np.float32)
    return levels.astype(np.float32)


def in_groups(rows: np.ndarray, kind: Kind) -> np.ndarray:
    """With a further axis for the inputs that share a scale, padded with zeros."""
    if not has_nibbles(kind):
        return rows[..., None, :]
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % GROUP)]
    return np.pad(rows, padding).reshape(*rows.shape[:-1], -1, GROUP)


def spread(scales: np.ndarray, inputs: int) -> np.ndarray:
    return scales if scales.shape[-1] == 1 else np.repeat(scales, GROUP, axis=-1)[..., :inputs]


def hadamard_matrix(size: int) -> np.ndarray:
    """Sylvester's, of +1 and -1. It is symmetric, and its square is `size` times the identity."""
    shared_bits = np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return np.where(shared_bits % 2, -1, 1).astype(np.float32)

"""Floating-point arrays, bfloat16 among them."""

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # NumPy has none; this has its size and equals no other.

FLOATS: dict[str, np.dtype] = {
    "bfloat16": BFLOAT16,
    "float16": np.dtype("<f2"),
    "float32": np.dtype("<f4"),
}


def is_floating(array: np.ndarray) -> bool:
    return array.dtype == BFLOAT16 or array.dtype.kind == "f"


def name_of(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def as_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype != BFLOAT16:
        return array.astype(np.float32, copy=False)
    bits = array.view("<u2").astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounded to the nearest, ties to even. FloatingPointError if float16 is too narrow."""
    if array.dtype == dtype:
        return array
    values = as_float32(array)
    if dtype != BFLOAT16:
        with np.errstate(over="raise"):
            return values.astype(dtype, copy=False)
    bits = values.view(np.uint32) >> 16
    bits &= 1
    bits += 0x7FFF
    bits += values.view(np.uint32)
    bits >>= 16
    bits[np.isnan(values)] = 0x7FC0  # Rounding could carry a NaN over to infinity or zero.
    return bits.astype("<u2").view(BFLOAT16)

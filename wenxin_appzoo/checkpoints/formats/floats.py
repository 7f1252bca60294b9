"""Floating-point arrays, bfloat16 among them."""

import ml_dtypes
import numpy as np

from wenxin_appzoo.checkpoints.formats.rows import Rows, chunks_of

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

FLOATS: dict[str, np.dtype] = {
    "bfloat16": BFLOAT16,
    "float16": np.dtype("<f2"),
    "float32": np.dtype("<f4"),
}


def is_floating(array: Rows) -> bool:
    return array.dtype == BFLOAT16 or array.dtype.kind == "f"


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounded to the nearest, ties to even. FloatingPointError if float16 is too narrow."""
    if array.dtype == dtype:
        return array
    if dtype == np.float32:
        return array.astype(dtype)
    if np.isfortran(array):
        return cast(array.T, dtype).T
    result = np.empty(array.shape, dtype)
    with np.errstate(over="raise"):  # Through fp32: ml_dtypes 0.5 reports no overflow.
        for rows, values in chunks_of(array):
            np.atleast_1d(result)[rows] = values.astype(np.float32, copy=False).astype(dtype)
    return result

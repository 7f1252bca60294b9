"""A batch's pictures, as two of its columns. A picture is `[height, width, 3]` bytes, resized."""

from collections.abc import Sequence

import numpy as np

from wenxin_appzoo.data.examples import Examples


def image_columns(images: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """For one row."""
    return {
        "image_sizes": np.array([side for image in images for side in image.shape[:2]], np.int32),
        "pixels": np.concatenate([np.empty(0, np.uint8), *(image.ravel() for image in images)]),
    }


def images_of(batch: Examples) -> list[list[np.ndarray]]:
    """Those of each row, in order."""
    if "pixels" not in batch.names:
        return [[] for _ in range(len(batch))]
    rows = []
    for sides, pixels in zip(batch.each("image_sizes"), batch.each("pixels"), strict=True):
        sizes = sides.reshape(-1, 2).tolist()
        pieces = np.split(pixels, np.cumsum([3 * h * w for h, w in sizes], dtype=np.int64))
        rows.append([piece.reshape(*size, 3) for piece, size in zip(pieces, sizes, strict=False)])
    return rows

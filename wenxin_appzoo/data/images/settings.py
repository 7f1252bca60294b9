"""How a model wants its pictures."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    patch_size: int
    merge_size: int  # Patches along each side of a token.
    token_id: int
    start_id: int
    end_id: int
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 6177
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def side(self) -> int:
        """Of a token, in pixels."""
        return self.patch_size * self.merge_size

    def patches(self, image: np.ndarray) -> np.ndarray:
        """`[patches, 3 x size x size]`, normalised. The patches of one token come together."""
        values = (image / np.float32(255) - np.float32(self.mean)) / np.float32(self.std)
        within = self.merge_size, self.patch_size
        grid = values.reshape(-1, *within, image.shape[1] // self.side, *within, 3)
        return grid.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * self.patch_size**2)

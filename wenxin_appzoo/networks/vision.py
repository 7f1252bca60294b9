"""ERNIE 4.5 VL's eyes: a Transformer over a picture's patches, and a resampler into tokens."""

from collections.abc import Sequence

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from wenxin_appzoo.data.images import ImageSettings
from wenxin_appzoo.kernels.activations import gelu
from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.rotary import rotate
from wenxin_appzoo.networks.blocks import Linear, Norm
from wenxin_appzoo.networks.decoder_config import DecoderConfig
from wenxin_appzoo.networks.rope import frequencies
from wenxin_appzoo.networks.vision_config import VisionConfig


class Tower(nn.Layer):
    def __init__(self, config: VisionConfig, std: float) -> None:
        super().__init__()
        self.config, head = config, config.hidden_size // config.num_heads
        rope = {"rope_type": "default", "rope_theta": config.rope_theta}
        self.frequencies, _ = frequencies(rope, head // 2)
        self.patches = Linear(3 * config.patch_size**2, config.hidden_size, std, bias=False)
        self.blocks = nn.LayerList([TowerBlock(config, std) for _ in range(config.depth)])
        self.norm = Norm(config.hidden_size, config.norm_eps)

    def forward(self, images: Sequence[np.ndarray], settings: ImageSettings) -> Tensor:
        """A state for each patch. A patch sees only its own picture."""
        places = [self._places(image) for image in images]
        angles = np.concatenate(places).astype(np.float32)[:, :, None] * self.frequencies
        angles = paddle.to_tensor(angles.reshape(len(angles), 1, -1))
        context = angles.cos(), angles.sin(), Packed(np.array(list(map(len, places))))
        hidden = self.patches(paddle.to_tensor(np.concatenate(list(map(settings.patches, images)))))
        for block in self.blocks:
            hidden = block(hidden, *context)
        return self.norm(hidden)

    def _places(self, image: np.ndarray) -> np.ndarray:
        """Each patch's row and column. Those of one token come together."""
        merge = self.config.spatial_merge_size
        rows, columns = (side // self.config.patch_size for side in image.shape[:2])
        grid = np.indices((rows, columns)).reshape(2, -1, merge, columns // merge, merge)
        return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


class TowerBlock(nn.Layer):
    def __init__(self, config: VisionConfig, std: float) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_heads
        self.heads = Heads(heads, heads, width // heads)
        self.attention_norm = Norm(width, config.norm_eps)
        self.qkv = Linear(width, 3 * width, std)
        self.attention_out = Linear(width, width, std)
        self.mlp_norm = Norm(width, config.norm_eps)
        self.up = Linear(width, config.intermediate_size, std)
        self.down = Linear(config.intermediate_size, width, std)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: Packed) -> Tensor:
        qkv = rotate(self.qkv(self.attention_norm(hidden)), cos, sin, self.heads, False)
        hidden = self.attention_out(layout.attend(qkv, self.heads, 0.0, False), hidden)
        inner = self.up(self.mlp_norm(hidden))
        return self.down(inner * F.sigmoid(1.702 * inner), hidden)  # "Quick" GELU


class Resampler(nn.Layer):
    def __init__(self, config: DecoderConfig, vision: VisionConfig) -> None:
        super().__init__()
        self.width, std = vision.merged_size, config.initializer_range
        self.spatial = _Mixer(self.width, self.width, vision.norm_eps, std)
        self.temporal = _Mixer(2 * self.width, self.width, vision.norm_eps, std)
        self.out = Linear(self.width, config.hidden_size, std)
        self.norm = Norm(config.hidden_size, config.rms_norm_eps, rms=True)

    def forward(self, patches: Tensor) -> Tensor:
        frame = self.spatial(patches.reshape([-1, self.width]))
        # It joins two frames of a video. A picture is both.
        return self.norm(self.out(self.temporal(paddle.concat([frame, frame], axis=1))))


class _Mixer(nn.Layer):
    def __init__(self, inputs: int, width: int, epsilon: float, std: float) -> None:
        super().__init__()
        self.first, self.second = Linear(inputs, width, std), Linear(width, width, std)
        self.norm = Norm(width, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.second(gelu(self.first(x))))

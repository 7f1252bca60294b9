"""Rotary position embeddings (RoPE), on the queries and keys of a fused projection."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import paddle
from paddle import Tensor
from paddle.incubate.nn.functional import fused_rotary_position_embedding

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.fast_paths import Case, FastPath
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.native import Backward, differentiable, runs_natively


@dataclass(frozen=True, eq=False)
class Angles:
    """`cos` and `sin` are `[tokens, 1, size / 2]`. All the layers of a batch share them.

    Channel i rotates with i + size / 2, or if `interleaved`, 2i with 2i + 1.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    _by_channel: dict[paddle.dtype, list[Tensor]] = field(default_factory=dict)

    def by_channel(self, dtype: paddle.dtype) -> list[Tensor]:
        """The cosines and the sines as `[tokens, size]`, which the fused kernel wants."""
        if dtype not in self._by_channel:
            self._by_channel[dtype] = [
                paddle.stack([half, half], 3 if self.interleaved else 2).flatten(1).astype(dtype)
                for half in (self.cos, self.sin)
            ]
        return self._by_channel[dtype]


def cos_and_sin(radians: Tensor) -> tuple[Tensor, Tensor]:
    """On a CPU, Paddle's round the last few values of a tensor otherwise than the rest."""
    if not runs_natively(radians):
        return radians.cos(), radians.sin()
    values = radians.numpy()
    return paddle.to_tensor(np.cos(values)), paddle.to_tensor(np.sin(values))


def rotate(qkv: Tensor, angles: Angles, heads: Heads) -> Tensor:
    if runs_natively(qkv):
        return _rotate(qkv, angles.cos, angles.sin, heads, angles.interleaved)
    count, size = heads.queries + heads.kv_heads, heads.size
    turning, values = paddle.split(qkv, [count * size, heads.kv_heads * size], axis=-1)
    turn = turn_fused if ROPE.runs_on(qkv) else turn_reference
    turned = turn(turning.reshape([-1, count, size]), angles)
    return paddle.concat([turned.reshape([-1, count * size]), values], axis=-1)


def turn_reference(x: Tensor, angles: Angles) -> Tensor:
    (_, heads, size), cos, sin = x.shape, angles.cos, angles.sin
    if native.is_eager_on_cpu(x):  # Paddle broadcasts along a middle axis an element at a time.
        cos, sin = cos.tile([1, heads, 1]), sin.tile([1, heads, 1])
    pairs, axis = ([size // 2, 2], 3) if angles.interleaved else ([2, size // 2], 2)
    a, b = paddle.unbind(x.astype("float32").reshape([-1, heads, *pairs]), axis)
    turned = paddle.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return turned.reshape([-1, heads, size]).astype(x.dtype)


def turn_fused(x: Tensor, angles: Angles) -> Tensor:
    """Paddle calls interleaving neox."""
    cos, sin = angles.by_channel(x.dtype)
    turned, *_ = fused_rotary_position_embedding(
        x.unsqueeze(0), sin=sin, cos=cos, use_neox_rotary_style=angles.interleaved
    )
    return turned.squeeze(0)


def _rope_cases(dtype: str) -> Iterator[Case]:
    radians = paddle.arange(37 * 32, dtype="float32").reshape([37, 1, 32])
    for interleaved in (False, True):
        angles = Angles(radians.cos(), radians.sin(), interleaved)
        fused, plain = (partial(turn, angles=angles) for turn in (turn_fused, turn_reference))
        yield Case(fused, plain, [(37, 3, 64)])


ROPE = FastPath("Fused RoPE", _rope_cases)


@differentiable
def _rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads, interleaved: bool
) -> tuple[Tensor, Backward]:
    (rows, width), count = qkv.shape, heads.queries + heads.kv_heads
    native.require_shape(qkv, rows, heads.width)
    for table in (cos, sin):
        native.require_shape(table, rows, 1, heads.size // 2)

    def turn(x: Tensor, direction: int) -> Tensor:
        y = native.empty(rows, width)
        native.library.rotate(
            x, cos, sin, y, rows, width, count, heads.size, interleaved, direction
        )
        return y

    return turn(qkv, 1), lambda dy: (turn(dy, -1),)

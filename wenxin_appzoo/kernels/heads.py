"""The fused projection that attention reads: a token's queries, then its keys, then its values."""

from typing import NamedTuple

import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.native import Backward, differentiable


class Heads(NamedTuple):
    """Grouped-query attention (GQA): several query heads share each key and value head.

    With a sliding `window`, a causal query at position i sees the keys with i - window < j <= i.
    `scale` multiplies the scores, in place of `size ** -0.5`.
    """

    queries: int
    kv_heads: int
    size: int
    window: int | None = None
    scale: float | None = None

    @property
    def score_scale(self) -> float:
        return self.scale or self.size**-0.5

    @property
    def arguments(self) -> tuple[float, ...]:
        """A `Heads` of cpu/attention.h."""
        return self.queries, self.kv_heads, self.size, self.window or 0, self.scale or 0.0

    @property
    def width(self) -> int:
        return (self.queries + 2 * self.kv_heads) * self.size

    def first_key(self, position: int) -> int:
        """The earliest position that a causal query at `position` sees."""
        return max(0, position + 1 - self.window) if self.window else 0

    def split(self, qkv: Tensor) -> list[Tensor]:
        """Query, key and value, each `[tokens, heads, size]`."""
        counts = self.queries, self.kv_heads, self.kv_heads
        parts = paddle.split(qkv, [count * self.size for count in counts], axis=-1)
        return [x.reshape([-1, count, self.size]) for x, count in zip(parts, counts, strict=True)]

    def join(self, mixed: Tensor) -> Tensor:
        return mixed.reshape([-1, self.queries * self.size])


@differentiable
def attend_natively(
    qkv: Tensor,
    heads: Heads,
    bounds: list[int],
    forks: list[int],
    parts_in_row: int,
    causal: bool,
    first_only: bool,
    dropout: float,
) -> tuple[Tensor, Backward]:
    """A row's first part is its prefix. Each part sees its first `forks` tokens, and itself."""
    native.require_shape(qkv, bounds[-1], heads.width)
    table, rows = paddle.to_tensor(bounds + forks, "int64"), len(forks) // parts_in_row
    seed = native.draw_seed() if dropout else 0

    def run(dy: Tensor | None, out: Tensor) -> Tensor:
        native.library.attend(
            *(qkv, dy, out, table, rows, parts_in_row, *heads.arguments),
            *(causal, first_only, dropout, seed, native.IN_BF16.get()),
        )
        return out

    mixed = native.empty(rows if first_only else bounds[-1], heads.queries * heads.size)
    return run(None, mixed), lambda dy: (run(dy, native.empty(*qkv.shape)),)

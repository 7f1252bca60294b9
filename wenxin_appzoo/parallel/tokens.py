"""Sequence and context parallelism: each rank has a run of a micro-batch's tokens.

They are split after the embedding, and joined after the last norm. In between only attention
mixes tokens. Under CP it trades them for heads, as in DeepSpeed-Ulysses (Jacobs et al., 2023),
which suits any mask and gives each rank the same work. SP's collectives are in `tensor.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels.causal import CausalLayout
from wenxin_appzoo.kernels.dispatch import Picks
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.networks.layers.balance import Place, RouterStats, Routing
from wenxin_appzoo.networks.layers.decoder import Context
from wenxin_appzoo.networks.layers.moe import POOLS
from wenxin_appzoo.parallel import adjoints
from wenxin_appzoo.parallel.collectives import Group, padded
from wenxin_appzoo.parallel.groups import Groups

Step = Callable[[Tensor, Any], Tensor]


def split_tokens(network: Any, groups: Groups) -> None:
    """Its callers still give it all tokens, and get all the states that they want."""
    context, (embed, *blocks, norm) = network.context, network.steps()

    def first(ids: Tensor, own: SplitContext) -> Tensor:
        return own.split.own(embed(ids, own), groups.tokens)

    def last(hidden: Tensor, own: SplitContext) -> Tensor:
        return Split(groups, own.wanted.shape[0]).whole(norm(hidden, own), groups.tokens)

    network.context = lambda *batch: SplitContext.of(context(*batch), groups)
    network.steps = lambda: [first, *blocks, last]
    if groups.context.size > 1:
        network.wrappers.append(partial(_log_probs, groups))


@dataclass(frozen=True)
class Split:
    """`count` tokens. Copies of the last, which get no gradient, give each rank as many.

    CP ranks average their gradients as replicas do, so those of their own tokens are scaled up.
    """

    groups: Groups
    count: int

    @property
    def places(self) -> np.ndarray:
        """The token at each place, padding included."""
        ranks = self.groups.tokens.size
        return np.minimum(np.arange(-(-self.count // ranks) * ranks), self.count - 1)

    def padded(self, x: Tensor) -> Tensor:
        missing = len(self.places) - self.count
        return paddle.concat([x, *[x[-1:].detach()] * missing]) if missing else x

    def unpadded(self, x: Tensor) -> Tensor:
        return x[: self.count] if x.shape[0] > self.count else x

    def own(self, x: Tensor, group: Group) -> Tensor:
        return adjoints.split(self.padded(x), group, self.groups.context.size)

    def whole(self, x: Tensor, group: Group) -> Tensor:
        return self.unpadded(adjoints.join(x, group, self.groups.context.size))


@dataclass(frozen=True, kw_only=True)
class SplitContext(Context):
    """`wanted` and `vision` are still of the whole micro-batch."""

    whole: Context
    split: Split

    @classmethod
    def of(cls, whole: Context, groups: Groups) -> "SplitContext":
        split = Split(groups, whole.places.shape[0])
        return cls(
            groups.context.own_part(split.padded(whole.places)),
            _SplitLayout(whole.layout, split),
            whole.wanted,
            vision=whole.vision,
            whole=whole,
            split=split,
            **_for_routers(whole, split),
        )

    def narrowed(
        self, wanted: Tensor, hidden: Tensor, mixed: Tensor
    ) -> tuple[Context, Tensor, Tensor]:
        """They are dealt out again, since one rank may have had them all."""
        before, groups = self.split, self.split.groups
        hidden, mixed = before.whole(hidden, groups.tokens), before.whole(mixed, groups.context)
        whole, hidden, mixed = self.whole.narrowed(wanted, hidden, mixed)
        after = Split(groups, wanted.shape[0])
        context = replace(self, whole=whole, split=after, **_for_routers(whole, after))
        return context, after.own(hidden, groups.tokens), after.own(mixed, groups.context)


@dataclass(frozen=True)
class _SplitLayout:
    inner: CausalLayout
    split: Split

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, layer: int) -> Tensor:
        split, group, tokens = self.split, self.split.groups.context, qkv.shape[0]
        if group.size > 1:
            dealt = _dealt_heads(heads.queries, heads.kv_heads, group.size, paddle.get_device())
            qkv = paddle.index_select(qkv.reshape([tokens, -1, heads.size]), dealt, axis=1)
            qkv = adjoints.all_to_all(_swapped(qkv, tokens, group.size).flatten(0, 1), group)
            kv_heads = max(1, heads.kv_heads // group.size)
            heads = heads._replace(queries=heads.queries // group.size, kv_heads=kv_heads)
        mixed = split.padded(self.inner.attend(split.unpadded(qkv), heads, dropout, layer))
        if group.size == 1:
            return mixed
        return _swapped(adjoints.all_to_all(mixed, group), group.size, tokens).flatten(1)


def _swapped(x: Tensor, first: int, second: int) -> Tensor:
    return x.reshape([first, second, -1]).transpose([1, 0, 2]).contiguous()


@cache
def _dealt_heads(queries: int, kv_heads: int, ranks: int, device: str) -> Tensor:
    """For each rank its queries, keys and values. With few KV heads, ranks share one."""
    keys = np.arange(kv_heads).repeat(max(1, ranks // kv_heads)).reshape(ranks, -1)
    parts = np.arange(queries).reshape(ranks, -1), queries + keys, queries + kv_heads + keys
    return paddle.to_tensor(np.hstack(parts).ravel())


def _log_probs(
    groups: Groups, inner: Any, hidden: Tensor, head: Tensor, targets: Tensor, tied: bool
) -> Tensor:
    split, group = Split(groups, hidden.shape[0]), groups.context
    own = inner(split.own(hidden, group), head, group.own_part(split.padded(targets)), tied)
    return split.whole(own, group)


def _for_routers(whole: Context, split: Split) -> dict[str, Any]:
    """Without EP, a MoE layer gathers the tokens that SP has split."""
    groups, pools, stats = split.groups, whole.pools, whole.router_stats
    group = groups.tokens if groups.experts.size > 1 else groups.context
    pools = None if pools is None else pools[split.places].reshape(group.size, -1)
    if stats:
        stats = _SplitStats(**vars(stats), split=split, group=group, pools=pools)
    return {"pools": None if pools is None else pools[group.rank], "router_stats": stats}


@dataclass(kw_only=True)
class _SplitStats(RouterStats):
    """A balancing loss is not a sum over tokens, so each rank finds that of the micro-batch."""

    split: Split
    group: Group
    pools: np.ndarray | None  # A row for each rank.

    def note(self, place: Place, routing: Routing, carrier: Tensor) -> Tensor:
        group, cp_size = self.group, self.split.groups.context.size
        is_real = (np.arange(len(self.split.places)) < self.split.count).reshape(group.size, -1)
        pools = np.zeros_like(is_real) if self.pools is None else self.pools
        inside = pools == POOLS.index(place[1])
        # Padding ends a rank's tokens, and so also those that it has of a pool.
        real = np.arange(inside.sum(axis=1).max()) < (inside & is_real).sum(axis=1, keepdims=True)
        if not real.any():
            return carrier
        own = paddle.concat([routing.logits, routing.picks.chosen.astype("float32")], axis=1)
        both = adjoints.join(padded(own, real.shape[1]), group, cp_size)
        both = paddle.gather(both, paddle.to_tensor(np.flatnonzero(real)))
        experts = routing.logits.shape[1]
        logits, picks = (
            both[:, :experts],
            Picks(both.detach()[:, experts:].astype("int64"), experts),
        )
        # TP ranks add up the router's gradients, and each has all of those that come from here.
        router = adjoints.mapped(routing.router, paddle.clone, lambda dy: dy * cp_size / group.size)
        return super().note(place, Routing(router, logits, F.softmax(logits), picks), carrier)

"""Tensor parallelism: each parameter is cut as its spec says, and its layer gets collectives.

With sequence parallelism (Korthikanti et al., 2022), each all-reduce becomes a reduce-scatter of
the tokens, and an all-gather before the next matrix.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet import meta_parallel

from wenxin_appzoo.checkpoints.param_state import state_of, stored_source_of
from wenxin_appzoo.checkpoints.pieces import Part
from wenxin_appzoo.kernels import dense, log_probs
from wenxin_appzoo.networks.params import INPUTS, ParamSpec
from wenxin_appzoo.networks.specs import EmbeddingSpec, ExpertsSpec, LinearSpec, MoeSpec
from wenxin_appzoo.parallel import adjoints
from wenxin_appzoo.parallel.adjoints import Map
from wenxin_appzoo.parallel.collectives import Group
from wenxin_appzoo.parallel.groups import Groups
from wenxin_appzoo.parallel.layout import on_own_tokens
from wenxin_appzoo.parallel.ranks import Ranks
from wenxin_appzoo.parallel.recompute import recompute

Inner = Callable[..., Tensor]


def cut_parameters(model: Any, params: Mapping[str, ParamSpec], groups: Groups) -> None:
    layers = dict(model.named_sublayers())
    for name, spec in params.items():
        if spec.split is not None and (spec.by_expert or groups.tensor.size > 1):
            path, _, key = name.rpartition(".")
            owner = layers[path]
            setattr(owner, key, _own_part(owner, getattr(owner, key), spec, groups))


def add_collectives(model: Any, params: Mapping[str, ParamSpec], ranks: Ranks) -> None:
    layers, specs, group = dict(model.named_sublayers()), model.config.specs, ranks.groups.tensor
    split = {name for name, spec in params.items() if not (spec.split is None or spec.by_expert)}
    on_own = on_own_tokens(model.config, ranks.layout, specs)
    for path, spec in specs.items():
        enter, leave = (partial(it, group=group) for it in _COLLECTIVES[path in on_own])
        if isinstance(spec, MoeSpec) and path in on_own and ranks.layout.ep_size == 1:
            layers[path].wrappers.append(partial(_on_all_tokens, group))
        elif isinstance(spec, ExpertsSpec) and f"{path}.down.weight" in split:
            layers[path].wrappers.append(partial(_experts, enter, leave))
        elif isinstance(spec, EmbeddingSpec) and f"{path}.weight" in split:
            layers[path].wrappers.append(partial(_vocabulary, group))
        elif isinstance(spec, LinearSpec) and f"{path}.weight" in split and not spec.experts:
            wrapper = partial(_rows, leave) if spec.split == INPUTS else partial(_columns, enter)
            layers[path].wrappers.append(wrapper)
    if model.config.output_weight in split:
        model.network.wrappers.append(partial(_log_probs, group))
        model.network.logits = partial(_logits, group, model.network.logits)


def _own_part(owner: nn.Layer, whole: Tensor, spec: ParamSpec, groups: Groups) -> Tensor:
    assert spec.split is not None
    group, widths = groups.experts if spec.by_expert else groups.tensor, spec.split_widths
    ranges = [
        (start + width // group.size * group.rank, start + width // group.size * (group.rank + 1))
        for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]
    with paddle.LazyGuard():
        own = owner.create_parameter(list(spec.shape_on(group.size)), dtype=spec.dtype)
    own.stop_gradient, own.optimize_attr = whole.stop_gradient, whole.optimize_attr
    own.is_distributed = True  # Or Fleet's pipeline would broadcast the first rank's part.
    part = Part(list(spec.shape), spec.split % len(spec.shape), ranges)
    state = replace(state_of(whole), source=stored_source_of(whole), part=part)
    state.by_expert, state.group = spec.by_expert, None if spec.by_expert else group.fleet
    vars(state_of(own)).update(vars(state))
    return own


def _enter(x: Tensor, group: Group) -> Tensor:
    """Every rank uses `x`, so their gradients are summed."""
    return adjoints.mapped(x, paddle.clone, lambda dy: group.all_reduce(dy.clone()))


def _leave(x: Tensor, group: Group) -> Tensor:
    return adjoints.mapped(x, lambda x: group.all_reduce(x.clone()), lambda dy: dy)


# Before and after a pair of split matrices: without SP, and with it.
_COLLECTIVES = (_enter, _leave), (adjoints.all_gather, adjoints.reduce_scatter)


def _columns(enter: Map, inner: Inner, x: Tensor, addend: Tensor | None, groups: None) -> Tensor:
    return inner(enter(x), addend, groups)


def _rows(leave: Map, inner: Inner, x: Tensor, addend: Tensor | None, groups: None) -> Tensor:
    total = leave(inner(x, None, groups))
    return total if addend is None else addend + total


def _experts(enter: Map, leave: Map, inner: Inner, x: Tensor, weights: Tensor) -> Tensor:
    """Each rank has a part of every expert, so all have the same work however tokens are routed."""
    return leave(inner(enter(x), enter(weights)))


def _on_all_tokens(
    group: Group, inner: Inner, x: Tensor, residual: Tensor | None, *rest: Any
) -> Tensor:
    mixed = adjoints.split(inner(adjoints.join(x, group), None, *rest), group)
    return mixed if residual is None else residual + mixed


def _vocabulary(group: Group, inner: Inner, ids: Tensor, table: Tensor) -> Tensor:
    """Each id is in one rank's part. The others give zeros."""
    own = ids - group.rank * table.shape[0]
    rows = inner(nearest := own.clip(0, table.shape[0] - 1), table)
    mask = (nearest == own).astype(rows.dtype).unsqueeze(-1)
    return adjoints.mapped(rows, lambda x: group.all_reduce(x * mask), lambda dy: dy * mask)


def _logits(group: Group, inner: Inner, hidden: Tensor) -> Tensor:
    """Of the whole vocabulary, for prediction."""
    return adjoints.join(inner(hidden).T.contiguous(), group).T.contiguous()


def _log_probs(
    group: Group, inner: Inner, hidden: Tensor, head: Tensor, targets: Tensor, tied: bool
) -> Tensor:
    cross_entropy = meta_parallel.ParallelCrossEntropy(group.fleet)

    def chunk(states: Tensor, wanted: Tensor) -> Tensor:
        logits = dense.matmul(states, head, transpose_b=tied).astype("float32")
        return -cross_entropy(logits, wanted).reshape([-1])

    hidden, run = (
        _enter(hidden, group),
        partial(recompute, chunk) if paddle.is_grad_enabled() else chunk,
    )
    # Autograd holds about four tensors of the size of a chunk's logits.
    step = max(1, log_probs.rows_at_once(head, tied) // 4)
    sizes = [min(step, hidden.shape[0] - start) for start in range(0, hidden.shape[0], step)]
    # The gradient of each slice would be as large as the whole.
    return paddle.concat(list(map(run, paddle.split(hidden, sizes), paddle.split(targets, sizes))))

"""Tensor parallelism: each parameter is cut as its spec says, and its layer gets collectives."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops

from wenxin_appzoo.checkpoints.param_state import state_of, stored_source_of
from wenxin_appzoo.checkpoints.pieces import Part
from wenxin_appzoo.kernels import dense, log_probs
from wenxin_appzoo.networks.params import INPUTS, ParamSpec
from wenxin_appzoo.networks.specs import EmbeddingSpec, ExpertsSpec, LinearSpec
from wenxin_appzoo.parallel.recompute import recompute

Inner = Callable[..., Tensor]


def split_tensors(model: Any, params: Mapping[str, ParamSpec]) -> None:
    layers = dict(model.named_sublayers())
    split = {name: spec for name, spec in params.items() if spec.split is not None}
    for name, spec in split.items():
        path, _, key = name.rpartition(".")
        setattr(layers[path], key, _own_part(layers[path], getattr(layers[path], key), spec))
    for path, spec in model.config.specs.items():
        if isinstance(spec, ExpertsSpec) and f"{path}.down.weight" in split:
            layers[path].wrappers.append(_experts)
        elif isinstance(spec, EmbeddingSpec) and f"{path}.weight" in split:
            layers[path].wrappers.append(_vocabulary)
        elif isinstance(spec, LinearSpec) and f"{path}.weight" in split and not spec.experts:
            layers[path].wrappers.append(_rows if spec.split == INPUTS else _columns)
    if model.config.output_weight in split:
        model.network.wrappers.append(_log_probs)


def agree_on_gradients(named: Mapping[str, Tensor], params: Mapping[str, ParamSpec]) -> None:
    """Of the tensors that are not split. A GPU's sums may differ, and its copies would drift."""
    for name, parameter in named.items():
        if name in params and params[name].partial_grad:
            paddle.distributed.all_reduce(parameter.grad, group=_group())
        elif state_of(parameter).part is None:
            paddle.distributed.broadcast(parameter.grad, _group().ranks[0], _group())


def _own_part(owner: nn.Layer, whole: Tensor, spec: ParamSpec) -> Tensor:
    assert spec.split is not None
    rank, size, widths = _group().rank, _group().nranks, spec.split_widths
    ranges = [
        (start + width // size * rank, start + width // size * (rank + 1))
        for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]
    with paddle.LazyGuard():
        own = owner.create_parameter(list(spec.shape_on(size)), dtype=spec.dtype)
    own.stop_gradient, own.optimize_attr = whole.stop_gradient, whole.optimize_attr
    own.is_distributed = True  # Or Fleet's pipeline would broadcast the first rank's part.
    part = Part(list(spec.shape), spec.split % len(spec.shape), ranges)
    state = replace(state_of(whole), source=stored_source_of(whole), part=part, group=_group())
    vars(state_of(own)).update(vars(state))
    return own


def _enter(x: Tensor) -> Tensor:
    """Every rank uses `x`, so their gradients are summed."""
    return mp_ops._c_identity(x, group=_group())


def _leave(x: Tensor) -> Tensor:
    return mp_ops._mp_allreduce(x, group=_group())


def _columns(inner: Inner, x: Tensor, addend: Tensor | None, groups: None) -> Tensor:
    return inner(_enter(x), addend, groups)


def _rows(inner: Inner, x: Tensor, addend: Tensor | None, groups: None) -> Tensor:
    total = _leave(inner(x, None, groups))
    return total if addend is None else addend + total


def _experts(inner: Inner, x: Tensor, weights: Tensor) -> Tensor:
    """Each rank has a part of every expert, so all have the same work however tokens are routed."""
    return _leave(inner(_enter(x), _enter(weights)))


def _vocabulary(inner: Inner, ids: Tensor, table: Tensor) -> Tensor:
    """Each id is in one rank's part. The others give zeros."""
    own = ids - _group().rank * table.shape[0]
    rows = inner(nearest := own.clip(0, table.shape[0] - 1), table)
    return _leave(rows * (nearest == own).astype(rows.dtype).unsqueeze(-1))


def _log_probs(inner: Inner, hidden: Tensor, head: Tensor, targets: Tensor, tied: bool) -> Tensor:
    cross_entropy = meta_parallel.ParallelCrossEntropy()

    def chunk(states: Tensor, wanted: Tensor) -> Tensor:
        logits = dense.matmul(states, head, transpose_b=tied).astype("float32")
        return -cross_entropy(logits, wanted).reshape([-1])

    hidden, run = _enter(hidden), partial(recompute, chunk) if paddle.is_grad_enabled() else chunk
    # Autograd holds about four tensors of the size of a chunk's logits.
    step = max(1, log_probs.rows_at_once(head, tied) // 4)
    chunks = (slice(start, start + step) for start in range(0, hidden.shape[0], step))
    return paddle.concat([run(hidden[rows], targets[rows]) for rows in chunks])


def _group() -> Any:
    return fleet.get_hybrid_communicate_group().get_model_parallel_group()

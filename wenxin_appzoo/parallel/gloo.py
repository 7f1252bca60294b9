"""What lets Fleet's layers and schedules run on CPU ranks, over Gloo.

It reaches into Paddle's private parts, and changes how ranks talk, not what they compute.
"""

from functools import partialmethod
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.base import core
from paddle.distributed.fleet.layers.mpu import mp_ops

from wenxin_appzoo.common.log import log
from wenxin_appzoo.parallel.adjoints import join
from wenxin_appzoo.parallel.collectives import GlooGroup
from wenxin_appzoo.parallel.gloo_groups import repair_groups

_TRIED_VERSIONS = ("3.2.", "3.3.")


def adapt_to_cpu_ranks() -> None:
    """Call this before `fleet.init`."""
    if not paddle.__version__.startswith(_TRIED_VERSIONS):
        log.warning(f"CPU ranks were not tried on Paddle {paddle.__version__}, and may fail.")
        return
    repair_groups()
    _stand_in_for_a_gpu(core.ProcessGroupGloo)


def _stand_in_for_a_gpu(gloo: Any) -> None:
    for name in ("send", "recv"):  # A CPU has no streams.
        setattr(gloo, f"{name}_on_calc_stream", partialmethod(getattr(gloo, name), sync_op=True))
    dist.ParallelEnv._device_id = 0
    mp_ops._c_softmax_with_cross_entropy = _split_cross_entropy  # It has no CPU kernel.


def _split_cross_entropy(logits: Tensor, labels: Tensor, group: Any, ignore_index: int) -> Tensor:
    """Each rank has a range of the vocabulary. They exchange two numbers a token."""
    width = logits.shape[1]
    places = labels.reshape([-1, 1]) - group.rank * width
    inside = ((places >= 0) & (places < width)).astype(logits.dtype)
    picked = paddle.take_along_axis(logits, places.clip(0, width - 1), axis=1) * inside
    totals = paddle.logsumexp(logits, axis=1, keepdim=True)
    joined = join(paddle.stack([picked, totals])[None], GlooGroup(group))
    return paddle.logsumexp(joined[:, 1], axis=0) - joined[:, 0].sum(axis=0)

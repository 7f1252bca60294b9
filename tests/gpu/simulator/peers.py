"""One rank of a large job, whose peers are imagined. For memory and shapes, never for values.

Fleet and the product run unchanged, and allocate what they would. The peers are taken to be this
rank's twins: a gather gives copies of its own part, so under EP all route as it does. All else
that arrives is zeros. No socket is opened.
"""

import os
from dataclasses import dataclass, field

import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication, utils

_NUMBERS = 1 << 12  # A gather of more is of weights or activations, whose values do not matter.


@dataclass
class Peers:
    """A pipeline's neighbors send `states` of this shape and type, and gradients of the same."""

    states: list[int] = field(default_factory=list)
    dtype: paddle.dtype = paddle.bfloat16


def imagine_peers(rank, size):
    """For the rest of this process, which must not have started Fleet."""
    peers, nowhere = Peers(), "127.0.0.1:0"
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(size),
        PADDLE_CURRENT_ENDPOINT=nowhere,
        PADDLE_TRAINER_ENDPOINTS=nowhere,  # Without the peers' addresses, no watchdog starts.
        PADDLE_DISTRI_BACKEND="xccl",
        PADDLE_XCCL_BACKEND="gpu",
        FLAGS_selected_gpus="0",
    )

    def recv_meta(meta, *_, **__):
        meta.recv_shape_message, meta.recv_stop_gradient = peers.states, False
        meta.recv_dtype_message = utils.paddle_2_number(peers.dtype)

    core.create_or_get_global_tcp_store = lambda: None
    core.ProcessGroupCustom.create = staticmethod(lambda _, __, ___, size, gid: _Group(size))
    dist.parallel._print_modified_flags = lambda _: None
    dist.all_gather_object = lambda values, value: values.extend([value] * size)
    p2p_communication.SendRecvMeta.recv_meta = recv_meta
    mp_ops._c_softmax_with_cross_entropy = lambda logits, *_, **__: _CrossEntropy.apply(logits)
    return peers


class _Group:
    """Paddle's ProcessGroup, and each of its tasks."""

    def __init__(self, size):
        self._size = size

    def name(self):
        return "XCCL"

    def _nothing(self, *_, **__):
        return self

    def _zeros(self, result, *_, **__):
        result.detach().zero_()
        return self

    def all_gather_into_tensor(self, result, own, *_, **__):
        if own._numel() > _NUMBERS:
            return self._zeros(result)
        copies = paddle.concat([own.detach()] * self._size)
        result.detach().copy_(copies.reshape(result.shape), True)
        return self

    wait = barrier = _start_coalescing = _end_coalescing = _nothing
    all_reduce = broadcast = reduce = send = send_on_calc_stream = _nothing
    all_to_all_single = reduce_scatter_tensor = recv_on_calc_stream = _zeros


class _CrossEntropy(PyLayer):
    """Fleet's kernel would look for its peers in C++. It keeps a softmax, for the gradient."""

    @staticmethod
    def forward(context, logits):
        context.softmax = paddle.zeros_like(logits)
        return paddle.zeros([logits.shape[0], 1], logits.dtype)

    @staticmethod
    def backward(context, _):
        gradient, context.softmax = context.softmax, None
        return gradient

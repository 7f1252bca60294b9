"""A rank's weights, gradients and optimizer state, as `parallel/shards.py` holds them."""

from typing import NamedTuple

from wenxin_appzoo.reports.memory.parameters import Weight
from wenxin_appzoo.reports.memory.workload import FP32, Setup, Workload

# As in `parallel` and `kernels`, in values. A test holds them equal.
BUCKET = 1 << 25
CHUNK = 1 << 24


class State(NamedTuple):
    """Of one tensor, in bytes."""

    weights: int  # With its codes and its master.
    copy: int
    gradient: int
    moments: int
    offloaded: int
    gathered: int  # While it is in use, under ZeRO-3.
    unsummed: int  # Its whole gradient, if that is summed over replicas.
    in_update: int


def state_of(work: Workload, setup: Setup, weight: Weight) -> State:
    parallel, stage, replicas = setup.parallel, setup.sharding_stage, setup.copies
    if weight.by_expert:
        replicas = replicas * parallel.tp_size // parallel.ep_size
    own = -(-weight.size // replicas) if stage else weight.size
    # What the optimizer steps, and what the layer multiplies by.
    if stage and weight.rounded:
        master, held, copy = FP32 * own, 2 * weight.size, 0
    elif weight.codes:
        master, held, copy = weight.bytes * weight.trainable, weight.codes, 0
    else:
        master, held, copy = 0, weight.bytes, weight.copy
    gathered = held * (stage == 3 and replicas > 1 and not weight.whole)
    if gathered:
        master, held = master or weight.each * own, 0
    if not weight.trainable:
        return State(held + master, copy, 0, 0, 0, gathered, 0, 0)

    moments = 2 * own * (FP32 if work.moments_dtype == "fp32" else 2)
    offloads = parallel.offload_optimizer and work.device != "cpu"
    master_leaves = offloads and not gathered
    offloaded = moments * offloads + master * master_leaves
    # What is offloaded visits a tensor at a time. What is in bf16 is stepped in chunks of fp32.
    is_narrow = weight.each < FP32 or work.moments_dtype != "fp32"
    return State(
        weights=held + master * (not master_leaves),
        copy=copy,
        gradient=weight.each * (own if stage >= 2 else weight.size),
        moments=moments * (not offloads),
        offloaded=offloaded,
        gathered=gathered,
        unsummed=weight.bytes * (replicas > 1),
        in_update=offloaded + 7 * FP32 * min(CHUNK, own) * is_narrow,
    )

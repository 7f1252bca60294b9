"""Whether the ranks of a prediction split the model by tensor parallelism, or each has it whole."""

from dataclasses import replace

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import build
from wenxin_appzoo.common.log import log
from wenxin_appzoo.inference.options import InferenceOptions
from wenxin_appzoo.inference.runtimes import runs_graph
from wenxin_appzoo.inference.tensorrt import why_no_tensorrt
from wenxin_appzoo.parallel.groups import make_groups
from wenxin_appzoo.parallel.layout import why_unsupported
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.parallel.ranks import Ranks, join_ranks
from wenxin_appzoo.quantization.options import Quantization


def join_to_predict(
    tp_size: int, options: InferenceOptions, saved: SavedModel, device: str
) -> Ranks:
    """TP needs only a group of ranks, so Fleet keeps any degrees that this job has trained with."""
    ranks, layout = join_ranks(device, None), Parallel(tp_size=tp_size)
    if tp_size == 1:
        if ranks.size > 1:
            log.info(f"Each of {ranks.size} ranks holds the whole model, as tp_size is 1.")
        return ranks
    if why := _why_whole(layout, ranks.size, options, saved, device):
        log.info(f"Each process holds the whole model, despite trainer.parallel.tp_size: {why}")
        return ranks
    log.info(
        f"Tensor parallelism: {tp_size} ranks split the weights and the KV cache, in "
        f"{ranks.size // tp_size} replica(s). No other key of trainer.parallel applies."
    )
    groups = make_groups(layout)
    places = {"dp_rank": groups.data.rank, "tp_rank": groups.tensor.rank}
    return replace(ranks, layout=layout, groups=groups, **places)


def _why_whole(
    layout: Parallel, ranks: int, options: InferenceOptions, saved: SavedModel, device: str
) -> str | None:
    if found := why_unsupported(layout, saved.network, None):
        return found[1]
    if ranks % (size := layout.tp_size):
        return f"{ranks} process(es) were started. Launch a multiple of {size} with `fleetrun`."
    if method := options.quantization:
        return _why_codes_stay(Quantization(type=method), saved, size)
    converts = options.turn_on_trt and not why_no_tensorrt(device)
    if runs_graph(saved, "graph" if converts else options.runtime):
        return "a static graph cannot be split. Set inference.runtime to eager, without TensorRT."
    model = saved.described.model
    if model.get("quantization") and not model.get("lora"):  # An adapter is merged in float.
        return _why_codes_stay(build(Quantization, model["quantization"]), saved, size)
    return None


def _why_codes_stay(quantization: Quantization, saved: SavedModel, tp_size: int) -> str | None:
    if quantization.type == "int8" and not saved.described.ranges:
        return "int8 scales each token by its largest input, which no rank would have."
    return quantization.why_unsupported(saved.network, tp_size, 0, adapts=False, trains=False)

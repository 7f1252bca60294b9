"""Which static graphs run with oneDNN on a CPU, and how. Paddle's own settings for it are unsafe.

Probes cannot show a crash, nor a fault at other shapes than theirs. So oneDNN is only for graphs
whose every operation tests/inference/test_onednn.py has tried on many shapes.
"""

from typing import Any

import numpy as np
import paddle.inference

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.errors import UserError, one_line
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference.probes import TOLERANCES, Runtime, replay_probes

# Not `nonzero`, whose empty result crashes oneDNN's matmul, nor `mean`, which prints to stdout.
TRIED_OPERATIONS = frozenset(
    [
        "abs",
        "add",
        "arange",
        "argmax",
        "cast",
        "clip",
        "concat",
        "cumsum",
        "data",
        "divide",
        "embedding",
        "equal",
        "fetch",
        "full",
        "full_int_array",
        "full_like",
        "gelu",
        "layer_norm",
        "matmul",
        "max",
        "multiply",
        "relu",
        "reshape",
        "rsqrt",
        "scale",
        "shape64",
        "sigmoid",
        "slice",
        "softmax",
        "split",
        "split_with_num",
        "sqrt",
        "squeeze",
        "stack",
        "subtract",
        "sum",
        "take_along_axis",
        "tanh",
        "transpose",
        "unsqueeze",
    ]
)
# Of one run. More is no faster, and without in-place operations takes much more memory.
_TOKENS, _TOKENS_PER_THREAD = 768, 256
ADVICE = (
    "In Paddle Inference on a CPU, delete inplace_pass from the config, or disable oneDNN. "
    "Together, as they are by default, they compute some graphs wrongly."
)


def configure(config: Any) -> None:
    config.enable_onednn()
    # The fusing passes gain nothing, and those that make `fc` copy the weights for each shape.
    config.enable_custom_passes(["onednn_placement_pass"], True)
    # It lets a plain operation overwrite a result of oneDNN's that others have yet to read.
    config.delete_pass("inplace_pass")


def obstacle(saved: SavedModel, graph: Any) -> str | None:
    """`graph` is the content of its JSON file."""
    if not paddle.inference.Config().onednn_enabled():
        return "this build of Paddle has none for this processor"
    if saved.generates:
        return "it is slower at generating"
    if untried := sorted(operations_of(graph) - TRIED_OPERATIONS):
        return f"it is not known to be safe with {', '.join(untried)}"
    return None


def operations_of(graph: Any) -> set[str]:
    """Paddle writes a dialect's number before each name. 0 is structure, and `p` a weight."""
    names = (it["#"] for it in graph["program"]["regions"][0]["blocks"][0]["ops"])
    return {name.removeprefix("1.") for name in names if name != "p" and name[:2] != "0."}


def fault(saved: SavedModel, runtime: Runtime) -> str | None:
    """The probes run together, and then each alone, where no row is padded."""
    for run in (runtime, _in_parts(runtime, tokens=1)):
        try:
            replay_probes(saved.folder, run, TOLERANCES["fp32"], "")
        except UserError:
            return "with it, the graph does not reproduce its recorded outputs"
        except Exception as error:  # Paddle's errors share no narrower base.
            return f"with it, the graph fails ({one_line(error)})"
    return None


def in_small_batches(runtime: Runtime, threads: int) -> Runtime:
    return _in_parts(runtime, max(_TOKENS, _TOKENS_PER_THREAD * threads))


def _in_parts(runtime: Runtime, tokens: int) -> Runtime:
    """Each has about so many tokens, and is padded only to its own longest row."""

    def run(batch: Examples) -> np.ndarray:
        padded = len(batch.sequence_lengths) * int(batch.sequence_lengths.max())
        parts = np.array_split(np.arange(len(batch)), min(len(batch), -(-padded // tokens)))
        return np.concatenate([runtime(batch.take(rows)) for rows in parts])

    return run

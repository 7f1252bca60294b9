"""Lower learning rates for the layers that lie further from the head."""

import re

from wenxin_appzoo.models.model import Model

_BEFORE_THE_BLOCKS = ("network.embeddings.", "network.tower.", "network.resampler.")


def share_of_rate(name: str, model: Model) -> float:
    """For the parameter `name`, under Wenxin's geometric decay and ERNIEKit's linear one."""
    options, layers = model.options.optimization, model.config.num_hidden_layers + 2
    from_top = _layers_from_top(name, model)
    # ERNIEKit counts the first block as level with the embeddings.
    height = max(0, layers - 1 - from_top) / layers if from_top else 1
    linear = 1 - (1 - options.layer_decay_floor) * (1 - height)
    return options.layer_decay_ratio**from_top * linear


def _layers_from_top(name: str, model: Model) -> int:
    blocks = model.config.num_hidden_layers
    if block := re.match(r"network\.blocks\.(\d+)\.", name):
        return blocks + 1 - int(block[1])
    if name.startswith(("network.shared_norm.", "network.bridge.")):  # As the block before them.
        return blocks + 2 - model.config.num_sharing_layers
    if name.startswith("network.task_norm."):
        return 1
    return blocks + 2 if name.startswith(_BEFORE_THE_BLOCKS) else 0

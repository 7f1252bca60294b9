"""The keys that speak of experts or of pictures, held against the network that was opened."""

from typing import Any

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.log import log
from wenxin_appzoo.config import Config
from wenxin_appzoo.models.options import Experts, LanguageOptions
from wenxin_appzoo.networks.decoder_config import DecoderConfig


def check_experts(config: Config, model: Any, saved: SavedModel) -> None:
    network = saved.network
    if not (isinstance(model, LanguageOptions) and isinstance(network, DecoderConfig)):
        return
    if network.experts and model.experts.correction_rate and model.lora:
        message = "would change weights that model.lora keeps frozen. Set it to 0, or drop LoRA."
        raise config.error("model.experts.correction_rate", message)
    if not network.experts and model.experts != Experts():
        log.info(str(config.error("model.experts", "no effect: this network has no experts.")))
    if not network.vision and not model.freeze_vision_tower:
        message = "no effect: this network has no vision tower."
        log.info(str(config.error("model.freeze_vision_tower", message)))

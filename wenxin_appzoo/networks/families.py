"""From a `config.json` to the kind of network that it describes."""

from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.networks import decoder_config, encoder_config, words_config
from wenxin_appzoo.networks.vision_config import BAIDU_MODEL_TYPE

NetworkConfig = (
    encoder_config.EncoderConfig | decoder_config.DecoderConfig | words_config.WordsConfig
)


def read_network_config(path: Path) -> NetworkConfig:
    family = read_json(path).get("model_type") or "bert"  # Wenxin's files name none.
    if family in encoder_config.FAMILIES:
        return encoder_config.read_encoder_config(path)
    if family in (*decoder_config.FAMILIES, BAIDU_MODEL_TYPE):
        return decoder_config.read_decoder_config(path)
    if family == words_config.FAMILY:
        return words_config.read_words_config(path)
    known = ", ".join([*encoder_config.FAMILIES, *decoder_config.FAMILIES])
    raise UserError(f"{path}: the architecture '{family}' is not supported. These are: {known}.")

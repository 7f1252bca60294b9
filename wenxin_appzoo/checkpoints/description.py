"""What a model's folder holds beside its weights: read into `Assets`, and written from them."""

from dataclasses import replace
from pathlib import Path

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.images import ImageSettings
from wenxin_appzoo.data.images.processor_files import read_processor, write_processor
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.data.tokenizers import Tokenizer
from wenxin_appzoo.networks.decoder_config import DecoderConfig
from wenxin_appzoo.networks.encoder_config import EncoderConfig
from wenxin_appzoo.networks.families import NetworkConfig
from wenxin_appzoo.networks.vision_config import VisionConfig

_TOKENIZER_COMPANIONS = ("tokenizer.model", "added_tokens.json")  # All that ERNIE's own reads.


def read_assets(
    folder: Path,
    network: NetworkConfig,
    tokenizer: Tokenizer,
    labels: Labels,
    config: ReaderConfig | None,
) -> Assets:
    """A reader's `config` may replace the chat template and the limits on pictures."""
    assets = Assets(tokenizer, network.max_position_embeddings, labels)
    if isinstance(network, EncoderConfig):
        usable = network.max_position_embeddings - network.position_offset
        return replace(assets, max_positions=usable, takes_pairs=network.type_vocab_size != 1)
    if not isinstance(network, DecoderConfig):
        return assets
    images = _image_settings(folder, network.vision).limited_by(config) if network.vision else None
    template = ChatTemplate(tokenizer, getattr(config, "chat_template", None), images)
    is_own_tokenizer = not (config and config.vocab_path)
    companions = (folder / name for name in _TOKENIZER_COMPANIONS if is_own_tokenizer)
    return replace(
        assets,
        template=template,
        images=images,
        end_ids=template.end_ids | network.end_ids,
        end_target=tokenizer.eos_id if network.family.ends_replies_with_eos else None,
        companions={path.name: path.read_bytes() for path in companions if path.is_file()},
    )


def write_description(
    folder: Path, manifest: Manifest, network: NetworkConfig, assets: Assets
) -> None:
    """Everything but the weights, so that the folder stands alone."""
    manifest.write(folder)
    write_json(folder / "config.json", network.to_json())
    assets.tokenizer.save(folder)
    if assets.images:
        write_processor(folder, assets.images)
    for name, content in assets.companions.items():
        (folder / name).write_bytes(content)


def _image_settings(folder: Path, vision: VisionConfig) -> ImageSettings:
    usual = ImageSettings(
        patch_size=vision.patch_size,
        merge_size=vision.spatial_merge_size,
        token_id=vision.image_token_id,
        start_id=vision.image_start_token_id,
        end_id=vision.image_end_token_id,
    )
    return read_processor(folder, usual)

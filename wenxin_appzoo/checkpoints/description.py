"""What a model's folder holds beside its weights."""

from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.images.processor_files import write_processor
from wenxin_appzoo.networks.base import Network


def write_description(folder: Path, manifest: Manifest, network: Network, assets: Assets) -> None:
    """Everything but the weights, so that the folder stands alone."""
    manifest.write(folder)
    write_json(folder / "config.json", network.to_json())
    assets.tokenizer.save(folder)
    if assets.sampling:
        write_json(folder / "generation_config.json", assets.sampling)
    if assets.images:
        write_processor(folder, assets.images)
    for name, content in assets.companions.items():
        (folder / name).write_bytes(content)


def with_dtype(config: dict[str, Any], dtype: str, *, for_paddle: bool) -> dict[str, Any]:
    """A `config.json` that states its weights' type. Every `transformers` reads `torch_dtype`."""
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    return config | dict.fromkeys([*keys, "dtype"] if for_paddle else keys, dtype)

"""Model folders with whole tensors: Hugging Face's, Paddle's and our own."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np
from tqdm import tqdm

from wenxin_appzoo.checkpoints.convert.mcore.layout import is_mcore
from wenxin_appzoo.checkpoints.convert.model import StreamedModel, are_copies
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors, Loader
from wenxin_appzoo.checkpoints.saved import SavedModel, find_model
from wenxin_appzoo.checkpoints.weights import find_tensors, in_layout, write_shards
from wenxin_appzoo.common.checksums import write_checksums
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.tokenizers import has_tokenizer
from wenxin_appzoo.networks.decoder import EMBEDDING, DecoderNetwork


def read_folder(name: str) -> StreamedModel:
    saved = find_model(name)
    if is_mcore(saved.folder) and saved.config_path is None:
        raise UserError(f"{name} is a Megatron checkpoint. Give --load_platform=mcore.")
    if saved.base or (saved.folder / "adapter_config.json").exists():
        raise UserError(
            f"{saved.folder} holds only a LoRA adapter. Merge it with `wenxin export {name} --to "
            "DIR`, and convert that."
        )
    config = language_config(saved)
    stored = saved.tensors().as_stored()
    namings = () if saved.has_our_names else config.namings
    shapes = {name: spec.shape for name, spec in config.params.items()}
    tensors = find_tensors(shapes, stored, namings, saved.weights or saved.folder, any_order=True)
    if config.tie_word_embeddings and "lm_head.weight" in stored:
        _require_tied(stored, tensors[EMBEDDING], saved.folder)
    if unused := _unused(stored, config):
        names = f"{', '.join(unused):.300}"
        log.warning(f"{saved.folder}: its config has no use for {names}. They are left out.")
    # A reply also ends as the template that we trained with ends it.
    generation = saved.assets().generation_config() if saved.has_our_names else None
    folder = saved.folder if has_tokenizer(saved.folder) else None
    return StreamedModel(config, tensors, folder, generation)


def language_config(saved: SavedModel) -> DecoderNetwork:
    if saved.config_path is None:
        raise UserError(f"{saved.folder} has no config.json. Name the model's own folder.")
    if not (saved.generates and saved.network.output_weight):
        raise UserError(f"{saved.folder} is no language model. Use `wenxin export` for it.")
    return cast(DecoderNetwork, saved.network)


def write_folder(model: StreamedModel, folder: Path, shard_bytes: int, *, for_paddle: bool) -> None:
    hugging_face, paddle, *_ = model.config.namings
    naming = paddle if for_paddle else hugging_face
    loaders = tqdm(model.tensors.items(), unit="tensor", disable=None)
    tensors = in_layout(loaders, naming, naming.prefixes[0])
    model.describe_in(folder, for_paddle=for_paddle)
    write_shards(folder, tensors, shard_bytes, "np" if for_paddle else "pt")
    write_checksums(folder)


def _unused(stored: Mapping[str, np.ndarray], config: DecoderNetwork) -> list[str]:
    ours = config.params
    found = (
        it.find(name, prefix) for it in config.namings for prefix in it.prefixes for name in ours
    )
    known = {"lm_head.weight", *ours, *(name for parts in found if parts for name in parts.names)}
    return [name for name in stored if name not in known and not name.endswith("inv_freq")]


def _require_tied(stored: LazyTensors, embedding: Loader, folder: Path) -> None:
    table, head = embedding(), stored.unread("lm_head.weight")
    if not are_copies(table, head) and not are_copies(table, head[:].T):
        raise UserError(
            f"{folder} has an lm_head.weight of its own, but its config ties the head to the "
            "embedding. Set tie_word_embeddings to false there."
        )

"""Which files make a model, in Wenxin's layout and in Hugging Face's."""

from collections.abc import Collection
from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json

PARAMS = "params"
VOCAB = "vocab.txt"
ERNIE_CONFIG = "ernie_config.json"
ERNIE_M_VOCAB, ERNIE_M_CONFIG = "erniem.vocab.txt", "ernie_m_1.0_base_config.json"

CONFIG = "config.json"
SHARD_INDEX = "model.safetensors.index.json"
WEIGHTS = ("model.safetensors", SHARD_INDEX, "model_state.pdparams", "pytorch_model.bin")
SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
)
VOCABULARIES = (
    "tokenizer.json",
    VOCAB,
    ERNIE_M_VOCAB,
    "vocab.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
)


def best_weights(files: Collection[str]) -> str | None:
    """The one weight file, or index of shards, to take from among `files`."""
    return next((name for name in WEIGHTS if name in files), None)


def files_in(folder: Path) -> set[str]:
    # exists() leaves out a link whose target was pruned from a cache.
    return {path.name for path in folder.iterdir() if path.exists()}


def shards(index: Path) -> list[str]:
    names = sorted(set(read_json(index).get("weight_map", {}).values()))
    if not names or any(Path(n).name != n or not n.endswith(".safetensors") for n in names):
        raise UserError(f"{index}: 'weight_map' must name .safetensors files in the same folder.")
    return names

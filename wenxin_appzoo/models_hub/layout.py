"""Which files make a model, in Wenxin's layout and in Hugging Face's."""

import fnmatch
import re
from collections.abc import Collection
from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json

PARAMS = "params"
VOCAB = "vocab.txt"
ERNIE_CONFIG = "ernie_config.json"
ERNIE_M_VOCAB, ERNIE_M_CONFIG = "erniem.vocab.txt", "ernie_m_1.0_base_config.json"

CONFIG = "config.json"
_INDEX = ".index.json"
WEIGHTS = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "model_state.pdparams",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)
# Of sentence-transformers, which also has a folder for each of its modules, such as `1_Pooling`.
MODULES, MODULE_SETTINGS = "modules.json", "sentence_bert_config.json"
OLDER_MODULE_SETTINGS = "sentence_*_config.json"  # With the name of another family.
PROMPT_SETTINGS = "config_sentence_transformers.json"
FAST_TOKENIZER = "tokenizer.json"
VOCABULARIES = (
    FAST_TOKENIZER,
    VOCAB,
    ERNIE_M_VOCAB,
    "vocab.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
)
TOKENIZER_DATA = (*VOCABULARIES, "merges.txt")
KNOWN = (CONFIG, ADAPTER_CONFIG, *TOKENIZER_DATA, *SETTINGS, *WEIGHTS, *ADAPTER_WEIGHTS)


def is_adapter(files: Collection[str]) -> bool:
    """A PEFT adapter, unless a whole model is beside it."""
    return ADAPTER_CONFIG in files and not any(name in files for name in WEIGHTS)


def weights_among(files: Collection[str]) -> list[str]:
    """Each format's weight file or index of shards, the best first."""
    return [name for name in (ADAPTER_WEIGHTS if is_adapter(files) else WEIGHTS) if name in files]


def module_files(files: Collection[str], weights: bool) -> list[str]:
    """Those of sentence-transformers. Its list comes last, and so is there only with the rest."""
    folders = {name.partition("/")[0] for name in files if re.match(r"\d+_\w+/", name)}
    names = [*fnmatch.filter(files, OLDER_MODULE_SETTINGS), PROMPT_SETTINGS]
    for folder in sorted(folders):
        formats = [name for name in WEIGHTS if weights and f"{folder}/{name}" in files]
        names += [f"{folder}/{name}" for name in (CONFIG, *formats[:1])]
    return [name for name in (*names, MODULES) if name in files]


def files_in(folder: Path) -> set[str]:
    # exists() leaves out a link whose target was pruned from a cache.
    return {path.name for path in folder.iterdir() if path.exists()}


def shards(weights: Path) -> list[str]:
    """The files that an index names. A weight file names none."""
    if not weights.name.endswith(_INDEX):
        return []
    suffix = Path(weights.name.removesuffix(_INDEX)).suffix
    places = read_json(weights).get("weight_map")
    names = sorted({str(name) for name in places.values()}) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name or not name.endswith(suffix) for name in names):
        raise UserError(f"{weights}: 'weight_map' must name {suffix} files in the same folder.")
    return names

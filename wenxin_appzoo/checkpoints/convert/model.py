"""What passes from a reader to a writer, whatever their platforms."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.description import with_dtype
from wenxin_appzoo.checkpoints.formats.rows import Rows
from wenxin_appzoo.checkpoints.formats.stored import Loader
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.data.tokenizers import has_tokenizer, read_tokenizer
from wenxin_appzoo.networks.decoder import DecoderNetwork

_COMPANIONS = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/*.jinja", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
_ROWS_COMPARED = 256


@dataclass(frozen=True)
class StreamedModel:
    """`tensors` have our names and shapes, and the dtype that they were stored in."""

    config: DecoderNetwork
    tensors: Mapping[str, Loader]
    tokenizer_folder: Path | None
    generation_config: dict[str, Any] | None = None  # If the folder's own will not do.

    def describe_in(self, folder: Path, *, for_paddle: bool = False) -> None:
        """Write all of a model's folder but the weights."""
        write_json(folder / "config.json", self._config_json(for_paddle))
        if self.tokenizer_folder:
            _copy_tokenizer(self.tokenizer_folder, folder, self.config.paddle_tokenizer_class)
            if for_paddle:
                self.config.name_paddle_tokenizer(folder)
        if self.generation_config:
            write_json(folder / "generation_config.json", self.generation_config)

    def _config_json(self, for_paddle: bool) -> dict[str, Any]:
        config = self.config.for_paddle() if for_paddle else self.config.to_json()
        dtype = self.tensors["network.blocks.0.attention_out.weight"]().dtype.name
        config = with_dtype(config, dtype, for_paddle=for_paddle)
        # Paddle's libraries lack `rope_parameters`.
        return with_rope(config, self.config.rope) if for_paddle else config


def with_rope(config: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """Under the older keys, which every library reads."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {key: value for key, value in config.items() if key != "rope_parameters"} | {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def are_copies(first: Rows, second: Rows) -> bool:
    """Judged by their first rows. Copies on several ranks may drift apart by rounding."""
    if first.shape != second.shape:
        return False
    ours, theirs = (array[:_ROWS_COMPARED].astype(np.float32) for array in (first, second))
    return np.allclose(ours, theirs, rtol=1e-2, atol=1e-4, equal_nan=True)


def _copy_tokenizer(source: Path, folder: Path, paddle_class: str | None) -> None:
    for path in (path for pattern in _COMPANIONS for path in source.glob(pattern)):
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.is_file() else {}
    # Those name Python files, which do not travel.
    needs_code = "auto_map" in settings or settings.get("tokenizer_class", "") == paddle_class
    if needs_code or not has_tokenizer(folder):
        read_tokenizer(source).save(folder)

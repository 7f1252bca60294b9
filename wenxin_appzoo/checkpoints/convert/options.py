"""What to convert, and into what. The names are those of AIAK's flags."""

from dataclasses import dataclass
from pathlib import Path

PLATFORMS = ("huggingface", "mcore", "paddle")


@dataclass(frozen=True, kw_only=True)
class Conversion:
    load_platform: str
    save_platform: str
    load_ckpt_path: str
    save_ckpt_path: Path
    common_config_path: Path | None
    base_model: str | None
    torch_dtype: str | None
    vocab_size: int | None
    max_shard_size: float

    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    num_virtual_stages_per_pipeline_rank: int | None
    num_layers_per_virtual_pipeline_stage: int | None
    custom_pipeline_layers: tuple[int, ...] | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    pad_vocab_size_to: int | None
    transformer_impl: str | None
    no_te: bool

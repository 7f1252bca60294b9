"""`wenxin.json`: what a checkpoint or export knows beyond its network and tokenizer."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json

MANIFEST_FILE = "wenxin.json"
FORMAT_VERSION = 2
# The `dev_fit` of weights that have changed since an evaluation.
NOT_YET_FITTED = {"pending": True}
# Formats that this package writes but does not load, and what runs them.
OTHER_ENGINES = {"gguf": "llama.cpp or Ollama"}
_FORMAT_1_TYPES = """
    Classification MultiLabel BagOfWords TextCnn Matching TowerMatching Ranking BagOfWordsRanking
    Tagging Extraction Sft Dpo Pretrain ClassificationReader MultiLabelReader PairReader TowerReader
    RankingReader TaggingReader ExtractionReader SftReader DpoReader PretrainReader TextField
    LabelField MultiLabelField TagField NumberField ImageField UnusedField ClassificationInference
    MultiLabelInference SimilarityInference TaggingInference ExtractionInference GenerationInference
"""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str = "checkpoint"
    step: int = 0
    final: bool = False
    best: bool = False
    model: dict[str, Any]
    reader: dict[str, Any]
    inference: dict[str, Any]
    generates: bool | None = None  # Format 1 does not say.
    user_types: list[str] = field(default_factory=list)  # Format 1 does not list them.
    labels: list[str] = field(default_factory=list)
    base: dict[str, Any] | None = None  # For an adapter: its base's `places` and `fingerprint`.
    graph_weights: list[str] = field(default_factory=list)  # Our names, in the file's order.
    coded_layers: dict[str, dict[str, Any]] = field(default_factory=dict)  # See `quantized.py`.
    ranges: dict[str, float] = field(default_factory=dict)  # Of inputs that are rounded, by layer.
    dev_fit: dict[str, Any] = field(default_factory=dict)  # Thresholds and a temperature.

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


def describe_dev_fit(dev_fit: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else key for key, value in dev_fit.items()
    )


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return None
    values = read_json(path)
    version = values.pop("format_version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path}: format_version is {version}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade wenxin_appzoo."
        )
    try:
        manifest = Manifest(**values)
        return replace(manifest, user_types=_own_types(manifest)) if version == 1 else manifest
    except (TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or export the model again.") from None


def _own_types(manifest: Manifest) -> list[str]:
    """Of format 1: a type that was not built in then is a user's, though it may be built in now."""
    reader = manifest.reader
    blocks = manifest.model, reader, *reader.get("fields", ()), manifest.inference
    names = [*(block.get("type") for block in blocks), reader.get("config", {}).get("image_field")]
    return [name for name in dict.fromkeys(names) if name and name not in _FORMAT_1_TYPES.split()]

"""The size of a table of word vectors, which is all the network that a model of words has."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.networks.naming import Naming

FAMILY = "words"


@dataclass(frozen=True, kw_only=True)
class WordsConfig:
    kind: ClassVar[str] = "words"
    namings: ClassVar[tuple[Naming, ...]] = ()
    num_hidden_layers: ClassVar[int] = 0
    max_position_embeddings: ClassVar[int] = 1 << 16  # It has no positions to run out of.

    vocab_size: int
    hidden_size: int

    def with_dropout(self, rate: float | None) -> "WordsConfig":
        return self

    def to_json(self) -> dict[str, Any]:
        return {"model_type": FAMILY, **asdict(self)}


def read_words_config(path: Path) -> WordsConfig:
    stated = read_json(path)
    sizes: dict[str, Any] = {key: stated.get(key) for key in ("vocab_size", "hidden_size")}
    if not all(type(size) is int and size > 0 for size in sizes.values()):
        raise UserError(f"{path}: vocab_size and hidden_size must be whole numbers above 0.")
    return WordsConfig(**sizes)

"""Options of the Readers for retrieval."""

from dataclasses import dataclass

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.data.options import ReaderConfig, ReaderOptions

_ABOUT_CONFIG = "Where the data is, and how it is batched."


@dataclass(frozen=True, kw_only=True)
class RetrievalConfig(ReaderConfig):
    max_seq_len: int | None = option(
        None,
        "Most tokens in each text, or for a reranker in each pair. Unset: as the pretrained model "
        "says, else 512.",
        minimum=5,
    )
    header: bool | None = option(
        None, "Whether a table's first row names its columns. Unset: yes if the names are known."
    )
    columns: dict[str, str | int] = option(
        dict,
        "For `query`, `positive`, `negative` or `score`, its column's name or its number from 1. "
        "To predict, the keys are `text_a` and `text_b`; `text_a` is also a corpus's column.",
    )
    max_negatives: int = option(
        7, "Train on only the first negatives of each row, this many.", minimum=0
    )
    lower_texts: bool = option(False, "Lower-case texts before the tokenizer, keeping accents.")
    spm_model_file: str | None = option(
        None, "ERNIE-M: the SentencePiece model whose pieces `vocab_path` lists."
    )


@dataclass(frozen=True, kw_only=True)
class RerankerReaderOptions(ReaderOptions):
    config: RetrievalConfig = option(REQUIRED, _ABOUT_CONFIG)


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig(RetrievalConfig):
    prompts: dict[str, str] = option(
        dict,
        'Texts to put in front, by name, as in `{"query": "query: ", "document": "passage: "}`. '
        "They are added to the pretrained model's, and saved with the model.",
    )
    prompt_name: str | None = option(
        None, "The prompt of texts to predict, of scored pairs, and where a role has none."
    )
    corpus_path: str | None = option(
        None, "Further documents, among which the dev and test queries must find their positives."
    )


@dataclass(frozen=True, kw_only=True)
class EmbeddingReaderOptions(ReaderOptions):
    config: EmbeddingConfig = option(REQUIRED, _ABOUT_CONFIG)

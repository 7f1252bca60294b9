"""Options of the built-in Readers and Fields."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import REQUIRED, TypedOptions, option
from wenxin_appzoo.common.registry import FIELDS, READERS

_ABOUT_CONFIG = "Where the data is, and how it is batched."
_ABOUT_SOURCES = (
    'A data file or a folder of them; or a list of those, or of `{"path": ..., "weight": ...}` '
    "to mix them by weight."
)


@dataclass(frozen=True, kw_only=True)
class FieldOptions(TypedOptions):
    registry = FIELDS
    name: str = option(REQUIRED, "The column's name, and the key of its values in a batch.")
    alias: str | None = option(None, "Another name that a header may give the column.")


@dataclass(frozen=True, kw_only=True)
class TextFieldOptions(FieldOptions):
    max_seq_len: int | None = option(
        None, "Most tokens for this text alone, the special tokens included.", minimum=5
    )
    truncation_type: Literal[0, 1, 2] = option(
        0,
        "What a text cut to L tokens keeps. 0: the first L. 1: the first L-1 and the last. "
        "2: the first L-2 and the last.",
    )
    need_convert: bool = option(True, "False if the column holds token ids, separated by spaces.")


@dataclass(frozen=True, kw_only=True)
class MultiLabelFieldOptions(FieldOptions):
    """Its own class, since an empty last cell means something else for this field."""


@dataclass(frozen=True, kw_only=True)
class NumberFieldOptions(FieldOptions):
    data_type: Literal["int", "float"] = option("float", "Whether the number must be whole.")


LabelFieldOptions = TagFieldOptions = ImageFieldOptions = UnusedFieldOptions = FieldOptions


@dataclass(frozen=True, kw_only=True)
class Fold:
    count: int = option(REQUIRED, "The number of folds, for K-fold cross-validation.", minimum=2)
    held_out: int = option(
        REQUIRED,
        "The fold, from 1, left out of training. A `dev_reader` without a `data_path` gets it.",
        minimum=1,
    )
    seed: int = option(0, "The seed of the shuffle that assigns rows to folds.", minimum=0)
    stratified: bool = option(
        False, "Spread each label over the folds, and keep rows with the same tokens in one."
    )


@dataclass(frozen=True, kw_only=True)
class ReaderConfig:
    data_path: str = option(REQUIRED, "A data file, or a folder of them, read in order of name.")
    batch_size: int = option(
        8, "Rows per micro-batch on each data-parallel rank; tokens under `in_tokens`.", minimum=1
    )
    in_tokens: bool = option(False, "Fill each batch while rows x longest row <= `batch_size`.")
    epoch: int = option(1, "Epochs: passes over the training data.", minimum=1)
    shuffle: bool = option(True, "Shuffle the training rows, across files, for each epoch.")
    max_seq_len: int | None = option(
        None,
        "Most tokens in a row, for all its texts and the special tokens together. Unset: the "
        "fields' own limit, else 512, and never more than the model has positions.",
        minimum=5,
    )
    overflow: Literal["truncate", "drop", "error"] = option(
        "truncate",
        "For a row with more than `max_seq_len` tokens: cut it, skip and report it, or make it a "
        "bad row. Prediction drops no row.",
    )
    validation_split: float | None = option(
        None,
        "The share of `train_reader`'s rows to hold out as dev data; from 1 up, their number. It "
        "is stratified by label, and duplicates stay on one side.",
        exclusiveMinimum=0,
    )
    fold: Fold | None = option(None, "Hold some of the rows out, as a sweep's trial does.")
    skip_bad_rows: bool = option(False, "Skip and report rows that cannot be used; else stop.")
    encoding: str | None = option(
        None, "The files' encoding. Unset: detected, among Unicode, Chinese, Japanese and Korean."
    )
    delimiter: str | None = option(
        None,
        "What separates a table's columns. Unset: a tab, comma or semicolon, as found.",
        minLength=1,
        maxLength=1,
    )
    sheet: str | None = option(None, "The sheet of an .xlsx file. Unset: the only one with data.")
    skip_lines: int = option(0, "Lines to skip at the top of each file.", minimum=0)
    vocab_path: str | None = option(
        None, "A tokenizer file or folder in place of the model's. A trained model must match it."
    )
    do_lower_case: bool | None = option(
        None, "Lower-case texts and strip accents. Unset: as the tokenizer's files say."
    )

    @property
    def holds_out(self) -> bool:
        """Whether training and dev rows come from the same files."""
        return bool(self.fold or self.validation_split)

    def paths(self) -> list[str]:
        return [self.data_path]


@dataclass(frozen=True, kw_only=True)
class ReaderOptions(TypedOptions):
    registry = READERS
    config: ReaderConfig = option(REQUIRED, _ABOUT_CONFIG)


@dataclass(frozen=True, kw_only=True)
class LabeledConfig(ReaderConfig):
    label_map: str | list[str] | dict[str, int] | None = option(
        None,
        "The classes: names in order of id, an object of name to id, or a file with either or "
        "with a name a line. Unset: the labels in the training data, sorted.",
    )
    spm_model_file: str | None = option(
        None, "ERNIE-M: the SentencePiece model whose pieces `vocab_path` lists."
    )


@dataclass(frozen=True, kw_only=True)
class ColumnsConfig(LabeledConfig):
    header: bool | None = option(
        None, "Whether a table's first row names its columns. Unset: yes if the names are known."
    )
    columns: dict[str, str | int] = option(
        dict,
        "For a field, its column's name in the file or its number from 1, as in "
        '`{"text_a": "body", "label": 1}`.',
    )


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig(ColumnsConfig):
    split_char: str | None = option(
        None,
        "For a bag-of-words or CNN model: what separates the words of pre-segmented text. Unset: "
        "words end at spaces and punctuation, and each Chinese character is one.",
        minLength=1,
    )
    unk_token: str | None = option(
        None, "With `split_char`: the word in `vocab_path` for unknown ones. Unset: `[UNK]`."
    )


@dataclass(frozen=True, kw_only=True)
class ColumnsReaderOptions(ReaderOptions):
    config: ColumnsConfig = option(REQUIRED, _ABOUT_CONFIG)
    fields: list[FieldOptions] = option(
        list,
        "The columns, in the order of a file without a header. Unset: `text_a`, `text_b` if the "
        "file has one, and `label`.",
    )


@dataclass(frozen=True, kw_only=True)
class ClassificationReaderOptions(ColumnsReaderOptions):
    config: ClassificationConfig = option(REQUIRED, _ABOUT_CONFIG)


MultiLabelReaderOptions = PairReaderOptions = ClassificationReaderOptions
TowerReaderOptions = RankingReaderOptions = ClassificationReaderOptions


@dataclass(frozen=True, kw_only=True)
class SpansConfig(LabeledConfig):
    offset_unit: Literal["character", "utf-16"] | None = option(
        None,
        "What the offsets of spans count; in UTF-16 most emoji count twice. Unset: whichever "
        "fits the row, which is a bad row if both do and they differ.",
    )
    inclusive_end: bool | None = option(
        None,
        "Whether a span's end is the offset of its last character. Unset: no, unless the span's "
        "own text shows that it is.",
    )


@dataclass(frozen=True, kw_only=True)
class TaggingConfig(SpansConfig, ColumnsConfig):
    columns: dict[str, str | int | None] = option(  # type: ignore[assignment]
        dict,
        "For a field, its column's name in the file or its number from 1, as in "
        '`{"text_a": "body", "label": 1}`. For a key inside spans, null to leave it out.',
    )
    unit: Literal["character", "word"] | None = option(
        None, "What gets a tag, and so how raw text is split. Unset: as in the training data."
    )


@dataclass(frozen=True, kw_only=True)
class TaggingReaderOptions(ColumnsReaderOptions):
    config: TaggingConfig = option(REQUIRED, _ABOUT_CONFIG)


@dataclass(frozen=True, kw_only=True)
class ExtractionConfig(SpansConfig):
    columns: dict[str, str | None] = option(
        dict,
        'Other keys or headers for `text` and `spo_list`, as in `{"text": "body"}`. For a key '
        "inside spans or triples, null to leave it out.",
    )


@dataclass(frozen=True, kw_only=True)
class ExtractionReaderOptions(ReaderOptions):
    config: ExtractionConfig = option(REQUIRED, _ABOUT_CONFIG)


@dataclass(frozen=True, kw_only=True)
class Source:
    path: str = option(REQUIRED, "A data file, or a folder of them.")
    weight: float | None = option(
        None, "Its share of an epoch's rows. Unset for all: each row is used once.", minimum=0
    )
    max_rows: int | None = option(None, "Read only its first rows, this many.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(ReaderConfig):
    data_path: str | list[str | Source] = option(  # type: ignore[assignment]
        REQUIRED, _ABOUT_SOURCES, minItems=1
    )
    rows_per_epoch: int | None = option(
        None, "Rows that an epoch draws. Unset: as many as the data has.", minimum=1
    )

    @property
    def row_limit(self) -> int:
        return self.max_seq_len or 2048

    def sources(self) -> list[Source]:
        entries = self.data_path if isinstance(self.data_path, list) else [self.data_path]
        return [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]

    def paths(self) -> list[str]:
        return [source.path for source in self.sources()]

    def weights(self) -> list[float]:
        """Empty unless the data is mixed by weight."""
        return [source.weight for source in self.sources() if source.weight is not None]


@dataclass(frozen=True, kw_only=True)
class Tags:
    """As in LLaMA-Factory's `dataset_info.json`. The usual spellings are still read."""

    role_tag: str | None = option(None, "The key of a message's role, beside `role` and `from`.")
    content_tag: str | None = option(None, "The key of its text, beside `content` and `value`.")
    user_tag: str | None = option(None, "The role of the user's turns.")
    assistant_tag: str | None = option(None, "The role of replies.")
    system_tag: str | None = option(None, "The role of system turns.")
    function_tag: str | None = option(None, "The role of turns that hold a tool call.")
    observation_tag: str | None = option(None, "The role of a tool's results.")


@dataclass(frozen=True, kw_only=True)
class ConversationSource(Source):
    columns: dict[str, str | int | None] | None = option(
        None, "For this dataset, in place of `config.columns`."
    )
    tags: Tags | None = option(None, "For this dataset, in place of `config.tags`.")


@dataclass(frozen=True, kw_only=True)
class ConversationConfig(MixtureConfig):
    data_path: str | list[str | ConversationSource] = option(  # type: ignore[assignment]
        REQUIRED, _ABOUT_SOURCES, minItems=1
    )
    columns: dict[str, str | int | None] = option(
        dict,
        "For a part of a conversation, its key in the file or its column's number from 1, as in "
        '`{"instruction": "问题", "output": "答案"}`; or null to leave it out. LLaMA-Factory\'s '
        "names work too.",
    )
    header: bool | None = option(
        None,
        "Whether a table's first row names its columns. Unset: yes, unless `columns` has only "
        "numbers and no name in that row is known.",
    )
    tags: Tags | None = option(None, "How the files spell a message's keys and roles.")
    max_seq_len: int | None = option(
        None,
        "Most tokens in a conversation, or in a prompt with its longer answer. Unset: 2048 for "
        "training, and never more than the model has positions.",
        minimum=5,
    )
    chat_template: str | None = option(
        None, "A Jinja file, or a template's text. Unset: the model's own, else a plain default."
    )
    enable_thinking: bool | None = option(
        None,
        "Passed to the chat template, and saved with the model. False asks a model such as Qwen3 "
        "to answer without reasoning. Unset: as the template says.",
    )
    default_system: str | None = option(
        None, "The system prompt of a conversation that has none. It is saved with the model."
    )
    mask_history: bool = option(False, "Train only on the last reply of a dialogue.")
    train_on_prompt: bool = option(False, "SFT: the loss also covers all that precedes a reply.")
    train_on_empty_think: bool = option(
        False,
        "The loss covers the empty `<think>` block of a reply without reasoning, which teaches a "
        "thinking model to skip its reasoning.",
    )
    packing: bool = option(
        False,
        "Sequence packing: fill each micro-batch with whole rows, up to `batch_size` x "
        "`max_seq_len` tokens.",
    )
    newline_before_input: bool = option(
        True, "Alpaca: false joins `instruction` and `input` with nothing, as ERNIEKit does."
    )
    source_columns: list[str] | None = option(
        None,
        "The columns that make the prompt, in order, in a table whose reply is `tgt`. Unset: "
        "those of the training table.",
        minItems=1,
    )
    min_pixels: int | None = option(
        None, "An image with fewer pixels is scaled up. Unset: as the model says.", minimum=1
    )
    max_pixels: int | None = option(
        None,
        "An image with more pixels is scaled down; 784 make a token. Unset: as the model says.",
        minimum=1,
    )
    image_field: str = option("ImageField", "The type of the Field that opens each image.")


@dataclass(frozen=True, kw_only=True)
class SftReaderOptions(ReaderOptions):
    config: ConversationConfig = option(REQUIRED, _ABOUT_CONFIG)


@dataclass(frozen=True, kw_only=True)
class PreferenceConfig(ConversationConfig):
    mask_out_eos_token: bool = option(
        False, "As in ERNIEKit: leave the token that ends a reply out of an answer's score."
    )


@dataclass(frozen=True, kw_only=True)
class DpoReaderOptions(ReaderOptions):
    config: PreferenceConfig = option(REQUIRED, _ABOUT_CONFIG)


@dataclass(frozen=True, kw_only=True)
class PretrainSource(Source):
    text_key: str | None = option(None, "For this dataset, in place of `config.text_key`.")


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(MixtureConfig):
    data_path: str | list[str | PretrainSource] = option(  # type: ignore[assignment]
        REQUIRED, _ABOUT_SOURCES, minItems=1
    )
    max_seq_len: int | None = option(
        None,
        "Tokens in a row. Unset: 2048, and never more than the model has positions.",
        minimum=5,
    )
    text_key: str = option("text", "The key or column that holds a document's text.")
    document: Literal["line", "file"] = option("line", "What makes a document in a `.txt` file.")
    split: list[float] | None = option(
        None,
        "The shares of each dataset's documents for training, dev and test, as in `[99, 1]`. "
        "A `dev_reader` or `test_reader` without a `data_path` then reads its share.",
        minItems=2,
        maxItems=3,
        items={"type": "number", "minimum": 0},
    )
    isolate_documents: bool = option(
        False, "A token attends only to its own document, and positions start again with each."
    )

    def text_key_of(self, source: Source) -> str:
        return getattr(source, "text_key", None) or self.text_key


@dataclass(frozen=True, kw_only=True)
class PretrainReaderOptions(ReaderOptions):
    config: PretrainConfig = option(REQUIRED, _ABOUT_CONFIG)


BATCHING_KEYS = ("batch_size", "in_tokens", "epoch", "shuffle", "packing", "rows_per_epoch")
# What describes one set of files and its use, and so does not travel with a trained model.
LOCAL_KEYS = {
    *("data_path", "encoding", "header", "columns", "tags", "skip_bad_rows", "overflow"),
    *("delimiter", "sheet", "skip_lines", "fold", "validation_split", "split", "document"),
    *("offset_unit", "inclusive_end", "corpus_path", "max_negatives"),
    *BATCHING_KEYS,
    *("vocab_path", "do_lower_case", "split_char", "unk_token", "spm_model_file"),
    *("label_map", "chat_template", "enable_thinking", "default_system"),
    *("mask_history", "train_on_prompt", "train_on_empty_think"),
}

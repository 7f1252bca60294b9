"""Options of the Reader of questions."""

from dataclasses import dataclass

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.data.options import ColumnsConfig, ColumnsReaderOptions, FieldOptions


@dataclass(frozen=True, kw_only=True)
class QuestionConfig(ColumnsConfig):
    doc_stride: int | None = option(
        None,
        "Tokens that a long passage's window shares with the next. Unset: a quarter of "
        "`max_seq_len`.",
        minimum=0,
    )
    max_windows: int = option(32, "A passage that needs more windows is cut.", minimum=1)
    max_question_len: int = option(64, "A question with more tokens is cut.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class QuestionReaderOptions(ColumnsReaderOptions):
    config: QuestionConfig = option(REQUIRED, "Where the data is, and how it is batched.")
    fields: list[FieldOptions] = option(
        list,
        "The columns, in the order of a file without a header. Unset: `question`, `context` and "
        "`answers`.",
    )

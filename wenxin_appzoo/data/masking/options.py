"""Options of the Reader of text to mask."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.data.options import ColumnsConfig, ColumnsReaderOptions, FieldOptions


@dataclass(frozen=True, kw_only=True)
class MaskingConfig(ColumnsConfig):
    document: Literal["line", "file"] = option("line", "What makes a document in a `.txt` file.")
    mlm_probability: float = option(
        0.15, "The share of tokens to predict.", exclusiveMinimum=0, exclusiveMaximum=1
    )
    whole_word_mask: bool = option(True, "Mask all of a word's tokens together.")


@dataclass(frozen=True, kw_only=True)
class MaskingReaderOptions(ColumnsReaderOptions):
    config: MaskingConfig = option(REQUIRED, "Where the data is, and how it is batched.")
    fields: list[FieldOptions] = option(
        list, "The columns, in the order of a file without a header. Unset: `text_a`."
    )

"""Prompts of any format, with the replies that their rows give, to hold a model's own against."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.formats import is_pair, read_pair
from wenxin_appzoo.data.conversations.keys import flag_of, plain
from wenxin_appzoo.data.conversations.layout import Row, sft_row
from wenxin_appzoo.data.conversations.prompts import apart_from_columns
from wenxin_appzoo.data.conversations.readers import GrpoReader
from wenxin_appzoo.data.conversations.turns import Conversation, Turn
from wenxin_appzoo.data.images.batches import ref_columns
from wenxin_appzoo.data.images.sources import locate, read_source
from wenxin_appzoo.data.reader import NothingToLearn, Record


class AnsweredReader(GrpoReader):
    def __init__(self, options: Any) -> None:
        super().__init__(options, "dev_reader")

    def prompt_row(self, record: Record, assets: Assets) -> Row:
        """In KTO's rows, a `label` says whether the reply is wanted. In others, anything."""
        cells = {plain(key): value for key, value in record.values.items()}
        label = flag_of(cells.get("label")) if "completion" in cells else cells.get("label")
        if label is False and self._whole(record).turns[-1].role == "assistant":
            raise NothingToLearn("its reply is labeled as undesirable, so it is no reference")
        return super().prompt_row(record, assets)

    def input_texts(self, record: Record) -> list[str]:
        """One question may be asked of many images."""
        whole, folder = self._whole(record), Path(record.path).parent
        images = (xxh3_64_hexdigest(read_source(locate(it, folder))) for it in whole.images)
        return [*(turn.text for turn in whole.turns if turn.role == "user"), *images]

    def answered_rows(self, record: Record, assets: Assets) -> list[Row]:
        """A row whose targets are the reference; for a pair, one for each reply.

        None if there is no reply, or if one does not fit whole, or the template cannot write it.
        """
        if is_pair(record.values):
            prompt, *replies = self._pair(record)
            whole = [Conversation([*prompt.turns, *it], prompt.tools) for it in replies]
        else:
            whole = [self._whole(record)]
        config, rows = replace(self.config, mask_history=True), []
        limit, opened = (
            min(config.row_limit, assets.max_positions),
            partial(self._image, record, assets),
        )
        for each in whole:
            if not each.turns[-1].learned or each.turns[-1].blank:
                return []
            try:
                row, is_cut = sft_row(
                    self._template(assets), each.with_images(opened), limit, config
                )
            except ValueError:
                return []
            if is_cut:
                return []
            images = row.pop("images")
            rows.append(row | ref_columns(images) if assets.images else row)
        return rows

    def _whole(self, record: Record) -> Conversation:
        return self._conversation(replace(record, values=apart_from_columns(record.values)[0]))

    def _pair(self, record: Record) -> tuple[Conversation, list[Turn], list[Turn]]:
        return read_pair(record.values, self._files[record.source].reading())

"""Readers of dialogues and of preference pairs. Either reads prompts for generation."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.checks import check_options
from wenxin_appzoo.data.conversations.files import SourceFiles
from wenxin_appzoo.data.conversations.formats import (
    is_pair,
    read_conversation,
    read_example,
    read_pair,
)
from wenxin_appzoo.data.conversations.keys import Json, Reading, plain
from wenxin_appzoo.data.conversations.layout import NO_TARGET, Fitted, Row, dpo_row, sft_row
from wenxin_appzoo.data.conversations.names import DIALOGUE_KEYS, with_usual_names
from wenxin_appzoo.data.conversations.prompts import apart_from_columns, record_columns
from wenxin_appzoo.data.conversations.segments import TARGET
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.conversations.turns import Conversation, Turn
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.frames import Frame
from wenxin_appzoo.data.images import ImageRef
from wenxin_appzoo.data.images.batches import ref_columns
from wenxin_appzoo.data.images.field import ImageCell, image_field
from wenxin_appzoo.data.images.sources import stamp
from wenxin_appzoo.data.mixing import check_mixture, check_weights
from wenxin_appzoo.data.options import (
    ConversationConfig,
    DpoReaderOptions,
    SftReaderOptions,
    Source,
)
from wenxin_appzoo.data.reader import NothingToLearn, Reader, Record, is_built_in

Open = Callable[[Any], ImageRef]


class ConversationReader(Reader):
    replies: tuple[str, ...] = ("output",)  # The parts of a row that follow its prompt.

    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self.config: ConversationConfig = options.config
        check_weights(self.config, name)
        self._image_field = image_field(self.config)
        self._columns = [name.strip().casefold() for name in self.config.source_columns or ()]
        if TARGET in self._columns:
            raise UserError(f"{name}: 'tgt' is the reply. Remove it from config.source_columns.")
        replies, where = () if self.predicting else self.replies, f"dataset_reader.{name}.config"
        self._files = [
            SourceFiles(source, self.config, self._columns, replies, where, self.predicting)
            for source in self.config.sources() or [Source(path="")]
        ]

    def row(
        self, values: Json, reading: Reading, template: ChatTemplate, limit: int, opened: Open
    ) -> Fitted:
        """One row to train on."""
        raise NotImplementedError

    def records(self) -> Iterator[Record]:
        for source, files in enumerate(self._files):
            for path, row in files.rows():
                cells = _last_question(row.cells, files.reading()) if self.predicting else ()
                original = row.original() if self.predicting else None
                yield Record(row.cells, path, row.line, cells, row.fault, source, original=original)

    def record_of(self, item: Any) -> Record:
        if isinstance(item, Record):
            return item
        if isinstance(item, Mapping):
            return Record(self._files[0].item(dict(item)))
        if isinstance(item, str):  # As a message, so that nothing in it is taken for structure.
            return Record({"messages": [{"role": "user", "content": item}]})
        if isinstance(item, list | tuple):
            return Record({"messages": item})
        return Record({}, fault="give a text, a list of messages, or a row as a dict")

    def items_in(self, frame: Frame) -> Sequence[Any]:
        return [Record(row.cells, fault=row.fault) for row in self._files[0].rows_in(frame)]

    def is_one_row(self, lists: Mapping[str, Any]) -> bool:
        """A list of messages, or of a dialogue's turns, belongs to one row."""
        firsts = with_usual_names({plain(key): next(iter(it), None) for key, it in lists.items()})
        return any(
            isinstance(first, Mapping) or (key in DIALOGUE_KEYS and isinstance(first, str))
            for key, first in firsts.items()
        )

    def reference(self, record: Record) -> str | None:
        """The reply that closes a row, to compare a generated one with."""
        last = self._conversation(record).turns[-1]
        if last.role != "assistant" or last.blank:
            return None
        calls = [call["function"] for call in last.message.get("tool_calls", [])]
        return last.text or "\n".join(json.dumps(call, ensure_ascii=False) for call in calls)

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        """Tokenize here, where a fault can still be given its line."""
        template, opened = self._template(assets), partial(self._image, record, assets)
        values, reading = record.values, self._files[record.source].reading()
        if self.predicting:
            row = self.to_predict(values, reading, template, assets.max_positions, opened)
            self.report.note_unused(reading.unused)
            return _with_ref_columns(row, assets)
        limit = min(self.config.row_limit, assets.max_positions)
        row, truncated = self.row(values, reading, template, limit, opened)
        self.report.note_unused(reading.unused)
        row = _with_ref_columns(row, assets)
        row = self.apply_overflow(row, truncated, limit)
        if assets.end_target is not None and "targets" in row:
            ends = template.end_ids
            row["targets"] = [assets.end_target if t in ends else t for t in row["targets"]]
        return self._with_origin(row, record)

    def prompt_row(self, record: Record, assets: Assets) -> Row:
        """Its prompt, with all that a Scorer sees of it. Only the model's positions limit it."""
        values, answer = apart_from_columns(record.values)
        asked, reading = replace(record, values=values), self._files[record.source].reading()
        if is_pair(values):
            answer = read_pair(values, reading)[1][-1].text
        prompt = _prompt_of(self._conversation(asked))
        shown = prompt.with_images(partial(self._image, record, assets))
        row = {"input_ids": self._template(assets).encode_prompt(shown), "images": shown.images}
        return _with_ref_columns(row, assets) | record_columns(
            record.where,
            prompt=[turn.message for turn in prompt.turns],
            tools=prompt.tools,
            reference=self.reference(asked) or answer or None,
            columns={str(key): value for key, value in record.values.items()},
        )

    def prompts(self, assets: Assets) -> Examples:
        """After `load`, the `prompt_row` of each example."""
        if is_built_in(self.prompt_row) and not all(map(is_built_in, (self.parse, self.row))):
            log.warning(
                f"{self.name}: the prompts to score are as in the file, without any change that "
                f"{type(self).__name__} makes. To make it there too, override prompt_row."
            )
        rows = []
        for record in self.used_records():
            try:
                rows.append(self.prompt_row(record, assets))
            except ValueError as error:
                raise UserError(f"{record.where}: this row cannot be scored: {error}.") from None
        return Examples.of(rows)

    def load(self, assets: Assets) -> Examples:
        if not self.predicting:
            self.check_length(assets)
        if not assets.images and (self.config.min_pixels or self.config.max_pixels):
            log.warning(f"{self.name}: min_pixels and max_pixels have no effect on a text model.")
        check_options(self.config, assets.template, self.name)
        examples = super().load(assets)
        if self.name == "train_reader":
            check_mixture(examples, self.config)
        return examples

    def dependencies(self, assets: Assets) -> str | None:
        if self.predicting or not assets.images:
            return None
        digest = sha256()
        for record in self.records():
            with suppress(ValueError):  # `parse` reports it.
                sources = [] if record.fault else self._conversation(record).images
                digest.update(ascii([stamp(each, _folder(record)) for each in sources]).encode())
        return digest.hexdigest()

    def parts(self) -> list[object]:
        return [self, self._image_field]

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        del settings["config"]["max_seq_len"]  # A model trained on short rows takes long prompts.
        # Without `tgt`, a header such as `question, answer` cannot say which format it has.
        settings["config"]["source_columns"] = self._columns or self._found_columns
        return settings

    @cached_property
    def _found_columns(self) -> list[str] | None:
        """The source columns of the data's tables, if those that have any agree."""
        found = {columns for files in self._files for columns in files.found_sources() if columns}
        return list(found.pop()) if len(found) == 1 else None

    def _with_origin(self, row: Row, record: Record) -> Row:
        """Unlike `source`, `dataset` is no part of the fingerprint, which saved runs hold."""
        names = ["source"] * bool(self.config.weights()) + ["dataset"] * (len(self._files) > 1)
        return row | dict.fromkeys(names, record.source)

    def _template(self, assets: Assets) -> ChatTemplate:
        if assets.template is None:
            raise UserError(f"{type(self).__name__} needs a language model, such as Sft or Dpo.")
        return assets.template

    def _image(self, record: Record, assets: Assets, source: Any) -> ImageRef:
        own = replace(assets, images=assets.images and assets.images.limited_by(self.config))
        return self._image_field.parse(ImageCell(source, _folder(record)), own)

    def _conversation(self, record: Record) -> Conversation:
        return read_conversation(record.values, self._files[record.source].reading())

    def to_predict(
        self, values: Json, reading: Reading, template: ChatTemplate, positions: int, opened: Open
    ) -> Row:
        """A prompt, for a model that has so many positions."""
        prompt = _prompt_of(read_conversation(values, reading)).with_images(opened)
        ids = template.encode_prompt(prompt)
        limit = min(self.config.max_seq_len or positions, positions)
        if len(ids) >= limit:
            raise ValueError(
                f"the prompt takes {len(ids)} tokens, which leaves no room for a reply within "
                f"{limit}; shorten it"
                + ", or lower max_pixels" * bool(prompt.images)
                + ", or raise max_seq_len" * (limit < positions)
            )
        tools = np.frombuffer(json.dumps(prompt.tools, default=str).encode(), np.uint8)
        return {"input_ids": ids, "images": prompt.images, "tools": tools}


class SftReader(ConversationReader):
    Options = SftReaderOptions

    def row(
        self, values: Json, reading: Reading, template: ChatTemplate, limit: int, opened: Open
    ) -> Fitted:
        conversation = read_example(values, reading)
        if not any(turn.role == "assistant" for turn in conversation.turns):
            raise ValueError("there is no reply; give one as 'output', 'tgt' or an assistant turn")
        expect_text(conversation.turns)
        return sft_row(template, conversation.with_images(opened), limit, self.config)


class DpoReader(ConversationReader):
    Options = DpoReaderOptions
    replies = ("chosen", "rejected")

    def row(
        self, values: Json, reading: Reading, template: ChatTemplate, limit: int, opened: Open
    ) -> Fitted:
        prompt, chosen, rejected = read_pair(values, reading)
        expect_text([*prompt.turns, *chosen, *rejected])
        prompt = prompt.with_images(opened)
        row, truncated = dpo_row(template, prompt, (chosen, rejected), limit, self.config)
        if self.options.config.mask_out_eos_token:
            row["targets"] = [NO_TARGET if t in template.end_ids else t for t in row["targets"]]
        return row, truncated


class GrpoReader(ConversationReader):
    """Prompts. Their other columns, and any reply, are for the rewards."""

    Options = SftReaderOptions
    replies = ()

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        if self.predicting:
            return super().parse(record, assets)
        row = self.prompt_row(record, assets)
        limit = min(self.config.row_limit, assets.max_positions - 1)
        if (length := len(row["input_ids"])) > limit:
            fault = ValueError if self.config.overflow == "error" else NothingToLearn
            remedy = "shorten it" + ", or raise max_seq_len" * (limit < assets.max_positions - 1)
            raise fault(f"the prompt takes {length} tokens, and {limit} are allowed; {remedy}")
        return self._with_origin(row, record)


def _prompt_of(conversation: Conversation) -> Conversation:
    while conversation.turns[-1].role == "assistant":
        conversation = conversation.until(-1)
    expect_text(conversation.turns)
    return conversation


def _folder(record: Record) -> Path | None:
    return Path(record.path).parent if record.path else None


def _with_ref_columns(row: Row, assets: Assets) -> Row:
    images = row.pop("images")
    for image in images:
        image.require_valid()  # Now, and not hours into a run.
    return row | ref_columns(images) if assets.images else row


def _last_question(values: Json, reading: Reading) -> list[str]:
    asked = [""]
    with suppress(ValueError):  # `parse` reports it.
        turns = read_conversation(values, reading).turns
        asked += [turn.text for turn in turns if turn.role == "user"]
    return asked[-1:]


def expect_text(turns: Sequence[Turn]) -> None:
    for turn in turns:
        if turn.blank and turn.role != "tool":
            raise ValueError(f"a turn of the {turn.role} is empty; fill it in, or remove it")

"""Readers of dialogues and of preference pairs. Either reads prompts for generation."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.formats import (
    KNOWN_KEYS,
    is_pair,
    read_conversation,
    read_pair,
    unknown_keys,
    with_input_joined,
)
from wenxin_appzoo.data.conversations.layout import NO_TARGET, Row, dpo_row, sft_row
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.conversations.turns import Json, Turn
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.mixing import check_mixture, check_weights
from wenxin_appzoo.data.options import ConversationConfig, DpoReaderOptions, SftReaderOptions
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.data.tables import data_files, read_objects


@dataclass(frozen=True)
class _Record(Record):
    source: int = 0  # Which entry of `data_path` it came from.


class ConversationReader(Reader):
    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self.config: ConversationConfig = options.config
        check_weights(self.config, name)

    def row(self, values: Json, template: ChatTemplate, limit: int) -> tuple[Row, bool]:
        """One row to train on, and whether it was truncated."""
        raise NotImplementedError

    def records(self) -> Iterator[Record]:
        text_key = "prompt" if self.predicting else None
        for source, data_path in enumerate(self.config.paths()):
            for path in data_files(data_path):
                for row in read_objects(path, self.config, text_key, KNOWN_KEYS):
                    cells = _last_question(row.cells) if self.predicting else ()
                    yield _Record(row.cells, path, row.line, cells, row.fault, source)

    def record_of(self, item: Any) -> Record:
        if isinstance(item, Mapping):
            return Record(dict(item))
        if isinstance(item, str | list | tuple):
            return Record({"prompt" if isinstance(item, str) else "messages": item})
        return Record({}, fault="give a text, a list of messages, or a row as a dict")

    def reference(self, record: Record) -> str | None:
        """The reply that closes a row, to compare a generated one with."""
        last = read_conversation(record.values).turns[-1]
        if last.role != "assistant" or last.blank:
            return None
        calls = [call["function"] for call in last.message.get("tool_calls", [])]
        return last.text or "\n".join(json.dumps(call, ensure_ascii=False) for call in calls)

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        """Tokenise here, where a fault can still be given its line."""
        if assets.template is None:
            raise UserError(f"{type(self).__name__} needs a language model, such as Sft or Dpo.")
        self.report.note_unused(unknown_keys(record.values))
        joins_input = not self.config.newline_before_input
        values = with_input_joined(record.values) if joins_input else record.values
        if self.predicting:
            return {"input_ids": self._prompt_ids(values, assets.template, assets.max_positions)}
        limit = min(self.config.row_limit, assets.max_positions)
        row, truncated = self.row(values, assets.template, limit)
        self.report.truncated += truncated
        if assets.end_target is not None:
            ends = assets.template.end_ids
            row["targets"] = [assets.end_target if t in ends else t for t in row["targets"]]
        return {**row, "source": getattr(record, "source", 0)} if self.config.weights() else row

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        return list(rows)

    def load(self, assets: Assets) -> Examples:
        if not self.predicting:
            self.check_length(assets)
        examples = super().load(assets)
        if self.name == "train_reader":
            check_mixture(examples, self.config)
        return examples

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        del settings["config"]["max_seq_len"]  # A model trained on short rows takes long prompts.
        return settings

    def _prompt_ids(self, values: Json, template: ChatTemplate, max_positions: int) -> list[int]:
        prompt = read_conversation(values)
        while prompt.turns[-1].role == "assistant":
            prompt = prompt.until(-1)
        _expect_text(prompt.turns)
        ids = template.encode_prompt(prompt)
        limit = min(self.config.max_seq_len or max_positions, max_positions)
        if len(ids) >= limit:
            raise ValueError(
                f"the prompt takes {len(ids)} tokens, which leaves no room for a reply within "
                f"{limit}; shorten it" + ", or raise max_seq_len" * (limit < max_positions)
            )
        return ids


class SftReader(ConversationReader):
    Options = SftReaderOptions

    def row(self, values: Json, template: ChatTemplate, limit: int) -> tuple[Row, bool]:
        if is_pair(values):
            raise ValueError("this is a preference pair; read it with DpoReader")
        conversation = read_conversation(values)
        if not any(turn.role == "assistant" for turn in conversation.turns):
            raise ValueError("there is no reply; give one as 'output', 'tgt' or an assistant turn")
        _expect_text(conversation.turns)
        return sft_row(template, conversation, limit)


class DpoReader(ConversationReader):
    Options = DpoReaderOptions

    def row(self, values: Json, template: ChatTemplate, limit: int) -> tuple[Row, bool]:
        prompt, chosen, rejected = read_pair(values)
        _expect_text([*prompt.turns, *chosen, *rejected])
        row, truncated = dpo_row(template, prompt, (chosen, rejected), limit)
        if self.options.config.mask_out_eos_token:
            row["targets"] = [NO_TARGET if t in template.end_ids else t for t in row["targets"]]
        return row, truncated


def _last_question(values: Json) -> list[str]:
    asked = [""]
    with suppress(ValueError):  # `parse` reports it.
        asked += [turn.text for turn in read_conversation(values).turns if turn.role == "user"]
    return asked[-1:]


def _expect_text(turns: Sequence[Turn]) -> None:
    for turn in turns:
        if turn.blank and turn.role != "tool":
            raise ValueError(f"a turn of the {turn.role} is empty; fill it in, or remove it")

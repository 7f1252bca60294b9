"""Readers of judgments of replies: pairs for a reward model, and single replies for KTO."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.formats import is_pair, read_example, read_pair
from wenxin_appzoo.data.conversations.keys import Json, Reading, flag_of, plain
from wenxin_appzoo.data.conversations.layout import Fitted, Row, sft_row
from wenxin_appzoo.data.conversations.readers import ConversationReader, Open, expect_text
from wenxin_appzoo.data.conversations.template import ChatTemplate, why_too_large
from wenxin_appzoo.data.conversations.turns import Conversation, Turn
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import SftReaderOptions
from wenxin_appzoo.data.reader import NothingToLearn, Record
from wenxin_appzoo.data.tables import is_empty

_VERDICTS = dict.fromkeys(("good", "好", "赞"), True) | dict.fromkeys(("bad", "差", "踩"), False)


class RewardReader(ConversationReader):
    """A sequence is all that the chat template writes of a conversation, as in other tools."""

    Options = SftReaderOptions
    replies = ("chosen", "rejected")

    @property
    def text_count(self) -> int:
        return 2

    def record_of(self, item: Any) -> Record:
        """Two texts are a prompt and its reply."""
        if isinstance(item, list | tuple) and [type(it) for it in item] == [str, str]:
            item = [
                {"role": role, "content": it}
                for role, it in zip(("user", "assistant"), item, strict=True)
            ]
        return super().record_of(item)

    def row(
        self, values: Json, reading: Reading, template: ChatTemplate, limit: int, opened: Open
    ) -> Fitted:
        values, margin = _taken(values, "margin")
        prompt, *answers = read_pair(values, reading)
        (chosen, rejected), truncated = _sequences(template, prompt, answers, limit)
        if chosen == rejected:
            raise NothingToLearn("the answers are the same" + f" within {limit} tokens" * truncated)
        row = {"input_ids": chosen + rejected, "sequence_lengths": [len(chosen), len(rejected)]}
        return row | {"margin": _number(margin), "images": []}, truncated

    def to_predict(
        self, values: Json, reading: Reading, template: ChatTemplate, positions: int, opened: Open
    ) -> Row:
        limit = min(self.config.max_seq_len or positions, positions)
        if is_pair(values):
            raise ValueError("this is a pair, and a score is for one reply; give that as 'output'")
        whole = read_example(values, reading)
        if whole.turns[-1].role != "assistant":
            raise ValueError(
                "there is no reply to score; give one as 'output' or an assistant turn"
            )
        [ids], truncated = _sequences(template, whole.until(-1), [whole.turns[-1:]], limit)
        if truncated and not self.report.truncated:
            log.warning(f"A conversation is cut to {limit} tokens, so its score misses a part.")
        return self.apply_overflow({"input_ids": ids, "images": []}, truncated, limit)


class KtoReader(ConversationReader):
    """Only the last reply of a dialogue is judged."""

    Options = SftReaderOptions

    def row(
        self, values: Json, reading: Reading, template: ChatTemplate, limit: int, opened: Open
    ) -> Fitted:
        if is_pair(values):
            raise ValueError("this is a preference pair; train a Dpo, or give each reply a row")
        values, label = _taken(values, "label", "kto_tag")
        whole, desirable = read_example(values, reading), _verdict(label)
        if whole.turns[-1].role != "assistant":
            raise ValueError("there is no reply; give one as 'completion' or an assistant turn")
        if not whole.turns[-1].learned:
            raise ValueError("the last reply is masked, but the label is for it; remove its weight")
        expect_text(whole.turns)
        config = replace(self.config, mask_history=True, train_on_prompt=False)
        row, truncated = sft_row(template, whole.with_images(opened), limit, config)
        return row | {"desirable": int(desirable)}, truncated

    def prompt_row(self, record: Record, assets: Assets) -> Row:
        """A bad reply is no reference."""
        label = _taken(record.values, "label", "kto_tag")[1]
        return super().prompt_row(record, assets) | {"scored": int(_verdict(label))}

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        """Each row gets the reply of the nearest earlier row that has another prompt."""
        if self.predicting:
            return list(rows)
        limit = min(self.config.row_limit, assets.max_positions)
        used = [row for row in rows if row["targets"]]
        starts = [int(np.argmax(np.array(row["targets"]) >= 0)) for row in used]
        prompts = [row["input_ids"][: start + 1] for row, start in zip(used, starts, strict=True)]
        other = next((i for i in reversed(range(len(used))) if prompts[i] != prompts[0]), -1)
        for index, row in enumerate(used):
            other = index - 1 if index and prompts[index - 1] != prompts[index] else other
            reply = used[other]["targets"][starts[other] :]
            row["other_reply"] = reply[: limit - len(prompts[index])]
        return list(rows)

    def answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        flags = examples["desirable"] if "desirable" in examples.names else ()
        return (["good" if flag else "bad"] for flag in flags)


def _sequences(
    template: ChatTemplate, prompt: Conversation, answers: Sequence[list[Turn]], limit: int
) -> tuple[list[list[int]], bool]:
    """The prompt with each answer. The oldest exchanges go first, and then an answer's tail."""
    turns = prompt.turns
    expect_text([*turns, *(turn for answer in answers for turn in answer)])
    if prompt.images:
        raise ValueError("a reward model takes no images; remove them")

    def since(start: int, answer: list[Turn]) -> Conversation:
        system = [turn for turn in turns[:start] if turn.role == "system"]
        return Conversation(system + turns[start:] + answer, prompt.tools)

    def encoded(start: int) -> list[list[int]]:
        wholes = [since(start, answer) for answer in answers]
        if why := next(filter(None, map(why_too_large, wholes)), None):
            raise ValueError(why)
        return list(map(template.encode_whole, wholes))

    if max(map(len, found := encoded(0))) <= limit:
        return found, False
    starts = [index for index, turn in enumerate(turns) if turn.role == "user"]
    start = starts[
        bisect_left(starts[:-1], True, key=lambda it: max(map(len, encoded(it))) <= limit)
    ]
    if (asked := len(template.encode_prompt(since(start, [])))) >= limit:
        raise NothingToLearn(
            f"the prompt takes {asked} tokens, which leaves no room for the reply within {limit}; "
            "shorten it, or raise max_seq_len"
        )
    return [ids[:limit] for ids in encoded(start)], True


def _taken(values: Json, *names: str) -> tuple[Json, Any]:
    """The row without a column that a dialogue would read otherwise, and its value."""
    key = next((key for key in values if plain(key) in names), None)
    return {name: it for name, it in values.items() if name != key}, values.get(
        key
    ) if key else None


def _verdict(label: Any) -> bool:
    if is_empty(label):
        raise ValueError(
            "there is no 'label'; write true for a good reply, and false for a bad one"
        )
    if (flag := _VERDICTS.get(plain(str(label)), flag_of(label))) is None:
        raise ValueError(f"the label is {label!r:.40}; write true for a good reply, or false")
    return flag


def _number(margin: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := 0.0 if is_empty(margin) else float(margin)) < 1e38:
            return number
    raise ValueError(f"the margin is {margin!r:.40}; write a number, or leave it empty")

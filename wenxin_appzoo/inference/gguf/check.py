"""Whether llama.cpp gives a GGUF file our tokens, prompts, probabilities and stops."""

from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.tools import read_tools
from wenxin_appzoo.data.conversations.turns import Conversation, read_turns
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference.gguf.file_types import FileType
from wenxin_appzoo.inference.gguf.llama_cpp import UNCHECKED, Refused, Server, serving
from wenxin_appzoo.inference.gguf.vocabulary import TokenType, Vocabulary

CHECK_FILE = "llama_cpp_check.json"
Json = dict[str, Any]
_TEXTS = (
    "The train to the coast leaves at nine, but I'd rather walk. She's sure that we'll be late.",
    "今天天气很好，我们一起去公园散步吧！你觉得怎么样？",
    "Order 1234567890 costs $3,141.59, or 42% more than on 2024-07-26.",
    "def area(r):\n    if r < 0:\n\t\treturn None\r\n\n\n    return 3.14 * r ** 2  \n",
    "Emoji 😀👍🏽 and 👨‍👩‍👧, café, naïve, Ünïcode, Привет, こんにちは, 안녕, 𠮷",
    "IT'S  two  spaces,   three, a/b\\c <b>tags</b> and snake_case CamelCase...",
)
_SYSTEM = {"role": "system", "content": "Answer briefly.\n回答要简短。"}
_ASKED = {"role": "user", "content": 'What is "12 + 30"? 请回答。'}
_LATER = {"role": "assistant", "content": "It is 42."}, {"role": "user", "content": "Thanks! 😀\n"}
_CHATS = [_ASKED], [_SYSTEM, _ASKED], [_ASKED, *_LATER], [_SYSTEM, _ASKED, *_LATER]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "weather", "description": "今天的天气", "parameters": _CITY}
_LONGEST, _ROW_TOKENS, _ROWS_RUN, _CUTS = 160, 48, 2, 4
_LIKELIEST, _SPECIAL_TOKENS = 20, 64


@dataclass(frozen=True)
class Check:
    """What our model does. llama.cpp is asked later, when that has given up its memory."""

    assets: Assets
    vocabulary: Vocabulary
    real_rows: int
    texts: list[str]
    sequences: list[list[int]]
    logits: np.ndarray  # Of the token after each sequence.

    @classmethod
    def of(
        cls,
        assets: Assets,
        vocabulary: Vocabulary,
        rows: Examples | None,
        context: int,
        run: Callable[[Examples], np.ndarray],
    ) -> "Check":
        assert assets.template
        tokenizer, real = assets.tokenizer, rows.rows("input_ids") if rows else []
        whole = vocabulary.spelled(TokenType.CONTROL, TokenType.USER_DEFINED)
        half = _SPECIAL_TOKENS // 2  # The tokens that a run has added come last.
        texts = [*_TEXTS, *(f"a{it}b\n{it}\nc" for it in whole[:half] + whole[half:][-half:])]
        rows_text = (tokenizer.decode(ids, True) for ids in real)
        texts += filter(None, (vocabulary.comparable(text).lstrip() for text in rows_text))
        asked = assets.template.encode_prompt(_conversation([_ASKED]))
        long = tokenizer.ids([" ".join(_TEXTS)], special=True)[0][:_LONGEST]
        # Models lean on their first token, so a clipped row keeps it.
        clipped = ([int(ids[0]), *ids[1:][-_ROW_TOKENS:].tolist()] for ids in real[:_ROWS_RUN])
        sequences = [
            ids[: max(1, min(len(ids), context - 4) * cut // _CUTS)]
            for ids in (asked[-_LONGEST:], long, *clipped)
            for cut in range(1, _CUTS + 1)
        ]
        batch = [{"input_ids": ids, "token_type_ids": [0] * len(ids)} for ids in sequences]
        return cls(assets, vocabulary, len(real), texts, sequences, run(Examples.of(batch)))

    def run_on(self, path: Path, kind: FileType) -> Json:
        """The findings, which hold none of the user's data. Raises UserError if one is bad."""
        with serving(path, 2 * _LONGEST) as server:
            try:
                return {
                    "result": "passed",
                    "llama_cpp": server.version,
                    "type": kind.name,
                    "real_rows": self.real_rows,
                    "texts": self._compare_ids(server),
                    "prompts": self._compare_prompts(server),
                    "tools": self._compare_tools(server),
                    "probabilities": self._compare_probabilities(server, kind),
                    "stops": self._compare_stops(server),
                }
            except Refused as error:
                _fail(f"{error}.")

    def _compare_ids(self, server: Server) -> int:
        for text, ours in zip(self.texts, self.assets.tokenizer.ids(self.texts), strict=True):
            if (theirs := server.ids(self.vocabulary.opening(text) + text)) != ours:
                _fail(f"The token ids differ: {self._difference(ours, theirs)}.")
        return len(self.texts)

    def _compare_prompts(self, server: Server) -> int:
        cases = [(chat, ours) for chat in _CHATS if (ours := self._prompt(chat, []))]
        for chat, ours in cases:
            if (theirs := server.ids(server.prompt(chat, []), add_bos=True)) != ours:
                _fail(f"The rendered prompt differs: {self._difference(ours, theirs)}.")
        return len(cases)

    def _compare_tools(self, server: Server) -> str:
        """llama.cpp has its own ways with some templates' tools, which no file can change."""
        tools = [{"type": "function", "function": _TOOL}]
        if not (ours := self._prompt([_ASKED], tools)):
            return "none"
        try:
            theirs = server.ids(server.prompt([_ASKED], tools), add_bos=True)
        except Refused:
            return "differ"
        return "match" if theirs == ours else "differ"

    def _compare_probabilities(self, server: Server, kind: FileType) -> Json:
        errors, moved, same = [], [], 0
        for ids, logits in zip(self.sequences, self.logits.astype(np.float64), strict=True):
            if not (found := server.likeliest(ids, _LIKELIEST, self._plain_token)):
                _fail(f"Its probabilities are not finite in {kind.name}. Try --dtype bf16.")
            tokens, theirs = list(found), np.array(list(found.values()), np.float64)
            ours = (logits - np.logaddexp.reduce(logits))[tokens]
            errors.append(np.sqrt(np.mean((ours - theirs) ** 2)) / max(logits.std(), 0.01))
            moved.append(np.abs(np.exp(ours) - np.exp(theirs)).max())
            same += int(tokens[0] == logits.argmax())
        # A mean, since rounding may tip a router over to another expert for one token.
        if not (error := float(np.mean(errors))) <= kind.tolerance:
            _fail(
                f"The next-token probabilities differ: the error is {error:.2g}, and "
                f"{kind.tolerance} is allowed in {kind.name}."
            )
        return {
            "positions": len(errors),
            "same_likeliest_token": same,
            "largest_difference": float(f"{max(moved):.2g}"),
            "error": float(f"{error:.2g}"),
            "tolerance": kind.tolerance,
        }

    def _compare_stops(self, server: Server) -> list[str]:
        ends, spelled = self.vocabulary.keys["eos_token_ids"], self.vocabulary.tokens
        for token in [*ends, self._plain_token]:
            if (stops := server.stops_at(token, self.sequences[0][:1])) != (token in ends):
                _fail(f"A reply {'stops' if stops else 'does not stop'} at {spelled[token]}.")
        return [spelled[token] for token in ends]

    @property
    def _plain_token(self) -> int:
        return self.assets.tokenizer.ids(["a"])[0][-1]

    def _prompt(self, messages: list[Json], tools: list[Json]) -> list[int] | None:
        assert self.assets.template
        try:
            text = self.assets.template.text.prompt(_conversation(messages, tools), check=True)
        except ValueError:  # The template does not take it.
            return None
        return self.assets.tokenizer.ids([text])[0]

    def _difference(self, ours: list[int], theirs: list[int]) -> str:
        at = len(commonprefix([ours, theirs]))  # noqa: RUF071
        spelled = self.vocabulary.tokens
        here, there = ([spelled[i] for i in ids[max(0, at - 2) : at + 6]] for ids in (ours, theirs))
        return f"we have {here}, and llama.cpp has {there}"


def summary(found: Json) -> str:
    if found["result"] != "passed":
        return f"Not checked in llama.cpp: {found['reason']}."
    probabilities = found["probabilities"]
    rows = f"with {found['real_rows']} real rows" if found["real_rows"] else "with no data at hand"
    return (
        f"Checked in llama.cpp {found['llama_cpp']}, in {found['type']}, {rows}. The token ids of "
        f"{found['texts']} texts and {found['prompts']} chat prompts are the same, and a reply "
        f"stops at {' and '.join(found['stops'])}. The likeliest next token is the "
        f"same at {probabilities['same_likeliest_token']} of {probabilities['positions']} "
        f"positions, and probabilities differ by at most {probabilities['largest_difference']} "
        f"(error {probabilities['error']}; {probabilities['tolerance']} is allowed)."
    )


def _conversation(messages: list[Json], tools: list[Json] | None = None) -> Conversation:
    return Conversation(read_turns(messages), read_tools(tools or None))


def _fail(finding: str) -> NoReturn:
    raise UserError(
        f"The export fails its check in llama.cpp. {finding} Nothing was written. Upgrade "
        f"llama.cpp, or export as huggingface. {UNCHECKED}"
    ) from None

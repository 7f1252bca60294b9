"""The grammar of a reply: any reasoning, then an answer or calls, as its template has them."""

import json
from collections.abc import Sequence

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.reasoning import CLOSE, OPEN, RESPONSE_TAGS
from wenxin_appzoo.inference.generation.constraint import Constraint, TokenBytes
from wenxin_appzoo.inference.generation.structure import Structure
from wenxin_appzoo.inference.generation.thinking import TurnLayout
from wenxin_appzoo.inference.generation.tool_calls import BARE, PYTHON_TAG, CallFormat

_TERMINALS = r"""
SPACE: /[ \n]{1,4}/
TEXT: /(.|\n)*/
ID: /, ?"id": ?"[0-9A-Za-z]{9}"/
NO_OBJECT: /\s*[^\s{](.|\n)*/
"""


def constrain(
    structure: Structure, assets: Assets, layout: TurnLayout, calls: CallFormat | None
) -> Constraint:
    tokens = TokenBytes.of(assets)
    grammar = _Grammar(tokens, layout, calls or BARE).text(structure)
    return tokens.constraint(grammar, "response_format" if structure.answer else "tools")


class _Grammar:
    """In llguidance's dialect of Lark."""

    def __init__(self, tokens: TokenBytes, layout: TurnLayout, calls: CallFormat) -> None:
        self._tokens, self._layout, self._calls = tokens, layout, calls
        self._rules: list[str] = []

    def text(self, structure: Structure) -> str:
        start = f"start: {self._reasoning()} SPACE? ({' | '.join(self._bodies(structure))})"
        return "\n".join([start, *self._rules]) + _TERMINALS

    def _reasoning(self) -> str:
        if self._layout.reasoning == "open":
            return self._through(CLOSE)
        if self._layout.reasoning == "optional":
            return f"(SPACE? {self._marks(OPEN)} {self._through(CLOSE)})?"
        return ""

    def _bodies(self, structure: Structure) -> Sequence[str]:
        opening = self._calls.opening
        calls = self._after_opening(structure) if structure.arguments else ""
        mark = self._marks(opening)
        if not opening and _is_special(tag := self._marks(PYTHON_TAG)):
            mark = f"{tag}?"
        called = [f"{mark} {calls}"] if calls else []
        tags = list(map(self._marks, RESPONSE_TAGS)) if self._layout.wraps_answers else []
        if structure.must_call:
            return called
        if structure.answer:
            answer = self._rule(structure.answer)
            return [
                f"{tags[0]} SPACE? {answer} SPACE? {tags[1]} SPACE?" if tags else answer,
                *called,
            ]
        if not opening:
            return ["NO_OBJECT", *called]
        special = " | ".join(filter(_is_special, tags))
        before = f"(TEXT ({special}))*" if special else ""
        return [f"{before} (TEXT | {self._through(opening)} {calls})"]

    def _after_opening(self, structure: Structure) -> str:
        format, choices = self._calls, []
        for name, arguments in structure.arguments.items():
            head = json.dumps({"name": name, format.arguments_key: 0}, ensure_ascii=False)
            head = json.dumps(head.removesuffix(" 0}"), ensure_ascii=False)
            choices.append(f'{head} SPACE? {self._rule(arguments)} {"ID?" * format.has_id} "}}"')
        call = f"SPACE? {self._rule(' | '.join(choices))} SPACE?"
        more = structure.several_calls and format.several
        further = f"({self._marks(format.between)} {call})*" if more else ""
        return f"{call} {further} {self._marks(format.closing)} SPACE?"

    def _marks(self, text: str) -> str:
        """A model need not space them as the template does."""
        return " SPACE? ".join(" ".join(self._tokens.terminals(word)) for word in text.split())

    def _through(self, text: str) -> str:
        """Any text, up to the first of these marks and with them."""
        word, *others = text.split()
        first, *rest = self._tokens.terminals(word)
        if _is_special(first):  # Spelled in pieces, it reads the same.
            spelled = json.dumps(
                self._tokens[int(first.strip("<[]>"))].decode(), ensure_ascii=False
            )
            head = f"(TEXT {first} | {self._rule(f'TEXT {spelled}', '[lazy]')})"
        else:
            head = self._rule(f"TEXT {first}", "[lazy]")
        return " ".join([head, *rest, *(f"SPACE? {self._marks(it)}" for it in others)])

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _is_special(terminal: str) -> bool:
    return terminal.startswith("<[")

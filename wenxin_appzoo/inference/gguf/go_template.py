"""A chat template for Ollama, which runs Go's templates and not Jinja.

Ours writes marks, which shows the text that it puts between the turns of any two roles. That
table is kept only as far as it writes whole conversations as ours does.
"""

import re
from dataclasses import dataclass, field, replace

from wenxin_appzoo.data.conversations.reasoning import CLOSE, OPEN
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.conversations.turns import Conversation, turn
from wenxin_appzoo.inference.gguf.vocabulary import Vocabulary

Turns = list[tuple[str, str]]  # Each role and its text.
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_START = _END = ""
_MARK = re.compile(r"Wenxin(\d+)mark")
# What Ollama may be sent, and the roles of conversations that show whether the table has it.
_KINDS = {
    "a user's message": ("u",),
    "a system message": ("su",),
    "earlier turns": ("uau", "uauauau"),
    "earlier turns with a system message": ("suau", "suauau"),
    "a reply before the first user message": ("au", "auau"),
    "a reply before the first user message, with a system message": ("sau", "sauau"),
    "a system message after a reply": ("uasu", "uasuau"),
}
_USUAL_KINDS = 4
_TRIM = """\
{{- range len $text }}{{ if gt (index $text 0) 32 }}{{ break }}{{ end }}
  {{- $text = slice $text 1 }}{{ end }}
{{- range len $text }}{{ $end := len (slice $text 1) }}
  {{- if gt (index $text $end) 32 }}{{ break }}{{ end }}{{ $text = slice $text 0 $end }}{{ end }}"""
_DROP_REASONING = """\
{{- $whole := $text }}
{{- range $at := len $whole }}{{ $rest := slice $whole $at }}
  {{- if and (ge (len $rest) 8) (eq (slice $rest 0 8) "</think>") }}{{ $text = slice $rest 8 }}
  {{- end }}
{{- end }}"""
_DROP_LINE_BREAKS = """\
{{- if ne $text $whole }}
  {{- range len $text }}{{ if ne (index $text 0) 10 }}{{ break }}{{ end }}
    {{- $text = slice $text 1 }}{{ end }}
{{- end }}"""


@dataclass(frozen=True)
class GoTemplate:
    between: dict[tuple[str, str], str] = field(default_factory=dict)  # By the roles around it.
    late_system: bool = False  # The system text goes just before the last user message.
    trimmed: tuple[str, ...] = ()  # The roles whose texts lose the spaces at their ends.
    drops_reasoning: bool = False  # Of earlier replies.
    drops_line_breaks: bool = False  # Those after that reasoning.
    without_thinking: str | None = None  # The end of a prompt under `think: false`.
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, template: ChatTemplate) -> "GoTemplate":
        order = _MARK.findall(_ours(template, _marked("suau")) or "")
        made, lacking = cls(late_system=order == ["1", "2", "0", "3"]), []
        for number, (kind, cases) in enumerate(_KINDS.items()):
            ours = [(turns, _ours(template, turns)) for turns in map(_marked, cases)]
            if grown := made._with(ours):
                made = grown
            elif number < _USUAL_KINDS and any(_has_all(*case) for case in ours):
                lacking.append(kind)
        notes = [
            f"Ollama refuses a chat with {kind}: no Go template was found that writes it as the "
            "chat template does. Use llama-server, or send whole prompts with `raw`."
            for kind in lacking[:1]
        ]
        return replace(made, notes=tuple(notes))._with_changes(template)._with_switch(template)

    def render(self, turns: Turns) -> str | None:
        """What Ollama will write, if the table has these roles in this order."""
        text, before = "", _START
        for role, content in [*self._ordered(turns), (_END, "")]:
            if (before, role) not in self.between:
                return None
            if self.drops_reasoning and role == "assistant" and CLOSE in content:
                content = content.rpartition(CLOSE)[2].lstrip("\n" * self.drops_line_breaks)
            content = content.strip() if role in self.trimmed else content
            text, before = text + self.between[before, role] + content, role
        return text

    def source(self, vocabulary: Vocabulary) -> str:
        steps = dict(self.between)
        for roles, text in steps.items():
            if roles[0] == _START:  # Ollama adds the BOS token itself.
                steps[roles] = vocabulary.opening(text) + text.removeprefix(vocabulary.bos)
        ending = _written(steps.pop(("user", _END), ""))
        if self.without_thinking is not None:
            off = "{{ if and $.IsThinkSet (not $.Think) }}" + _written(self.without_thinking)
            ending = off + "{{ else }}" + ending + "{{ end }}"
        lines = ['{{- $before := "" }}']
        if self.late_system:
            lines += [
                "{{- $last := 0 }}",
                '{{- range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}',
                "{{- end }}",
                "{{- range $i, $_ := .Messages }}",
                "  {{- if and $.System (eq $i $last) }}",
                *_indented(self._turn(steps, '"system"', "$.System"), 2),
                "  {{- end }}",
                '  {{- if eq .Role "system" }}{{ continue }}{{ end }}',
            ]
        else:
            lines.append("{{- range .Messages }}")
        lines += _indented(self._turn(steps, ".Role", ".Content"))
        lines += ["{{- end }}", '{{- if eq $before "user" }}' + ending + "{{ end }}"]
        return "\n".join(lines)

    def _turn(self, steps: dict[tuple[str, str], str], role: str, content: str) -> list[str]:
        """Ollama drops the oldest turns to fit its context, so a chat may open with a reply."""
        lines = [_action('$roles := print $before ">"', role) + _action("$text :=", content)]
        branch = "if"
        for roles, text in steps.items():
            lines.append(_action(branch, "eq $roles", _quoted(">".join(roles))) + _written(text))
            branch = "else if"
        lines += [
            _action(branch, 'eq $roles ">assistant" "system>assistant"') + "{{ continue }}",
            '{{- else }}{{ template "This model takes no messages with these roles" $ }}{{ end }}',
        ]
        dropping = "\n".join([_DROP_REASONING, *[_DROP_LINE_BREAKS] * self.drops_line_breaks])
        changes = [(("assistant",) * self.drops_reasoning, dropping), (self.trimmed, _TRIM)]
        for roles_changed, change in changes:
            if roles_changed:
                test = _action("if eq", role, *map(_quoted, roles_changed))
                lines += [test, *_indented(change.splitlines()), "{{- end }}"]
        return [*lines, _action("$text") + _action("$before =", role)]

    def _ordered(self, turns: Turns) -> Turns:
        if not self.late_system:
            return turns
        *others, last = (each for each in turns if each[0] != "system")
        return [*others, *(each for each in turns if each[0] == "system"), last]

    def _with(self, cases: list[tuple[Turns, str | None]]) -> "GoTemplate | None":
        """With what lies between the turns of these, if it then writes them all as ours did."""
        between = dict(self.between)
        for turns, text in cases:
            roles = [_START, *(role for role, _ in self._ordered(turns)), _END]
            pairs = zip(roles, roles[1:], _MARK.split(text or "")[::2], strict=False)
            for before, after, piece in pairs:
                between.setdefault((before, after), piece)
        grown = replace(self, between=between)
        return grown if all(text and grown.render(turns) == text for turns, text in cases) else None

    def _with_changes(self, template: ChatTemplate) -> "GoTemplate":
        """What ours does to the text of a turn."""
        made, thought = self, f"{OPEN}\nhm\n{CLOSE}\n\n%s"
        cases = [(role, " \n%s\n ") for role in _ROLES.values()]
        for role, shape in [*cases, ("assistant", thought)]:
            plain = _marked({"system": "su", "user": "u", "assistant": "uau"}[role])
            turns = [(own, shape % text if own == role else text) for own, text in plain]
            if made.render(turns) in (None, ours := _ours(template, turns)):
                continue
            what, tries = "the spaces around", [replace(made, trimmed=(*made.trimmed, role))]
            if shape == thought:
                what, dropping = "the reasoning in", replace(made, drops_reasoning=True)
                tries = [dropping, replace(dropping, drops_line_breaks=True)]
            note = f"Ollama keeps {what} a message of the {role}, unlike the chat template."
            noted = replace(made, notes=(*made.notes, note))
            made = next((it for it in tries if it.render(turns) == ours), noted)
        return made

    def _with_switch(self, template: ChatTemplate) -> "GoTemplate":
        turns = _marked("u")
        usual, off = self.render(turns), _ours(template.thinking(False), turns)
        if usual is None or off in (None, usual):
            return self
        (head, _, _), (own, _, ending) = (it.partition(turns[0][1]) for it in (usual, off or ""))
        if own == head:
            return replace(self, without_thinking=ending)
        return replace(self, notes=(*self.notes, "In Ollama, `think: false` has no effect."))


def _action(*words: str) -> str:
    return "{{- " + " ".join(words) + " }}"


def _written(text: str) -> str:
    return _action(_quoted(text))


def _quoted(text: str) -> str:
    """As a string of Go's. A Modelfile drops what is not printable, and ends at three quotes."""

    def escaped(character: str) -> str:
        if character in '\n"\\':
            return {"\n": r"\n", '"': r"\x22", "\\": r"\\"}[character]
        return character if character.isprintable() else rf"\U{ord(character):08x}"

    return f'"{"".join(map(escaped, text))}"'


def _marked(roles: str) -> Turns:
    return [(_ROLES[role], f"Wenxin{number}mark") for number, role in enumerate(roles)]


def _ours(template: ChatTemplate, turns: Turns) -> str | None:
    try:
        return template.text.prompt(Conversation([turn(*each) for each in turns]))
    except ValueError:
        return None


def _has_all(turns: Turns, text: str | None) -> bool:
    """If not, we refuse such a conversation too."""
    return text is not None and all(content.lower() in text.lower() for _, content in turns)


def _indented(lines: list[str], levels: int = 1) -> list[str]:
    return ["  " * levels + line for line in lines]

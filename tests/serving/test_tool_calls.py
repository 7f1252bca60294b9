"""Calls are read back in whatever form a template writes them, wherever tokens happen to end."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wenxin_appzoo as wenxin
from tests.language import prompt_ids
from wenxin_appzoo.data.conversations.formats import read_conversation
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.inference.generation.tool_calls import CallFormat, CallReader

CALLS = [
    {"name": "f", "arguments": {"a": {"b": '}{ "雪" </tool_call>'}}},
    {"name": "g", "arguments": {}},
]
WRITTEN = {
    "tags": "{{ turn.content }}{% for call in calls %}{{ '\n' }}<tool_call>\n"
    "{{ call.function | tojson }}\n</tool_call>{% endfor %}",
    "list": "{{ turn.content }}{% if calls %}[TOOL_CALLS] "
    "{{ calls | map(attribute='function') | list | tojson }}{% endif %}",
    "bare": '{{ turn.content }}{% for call in calls %}{"name": "{{ call.function.name }}", '
    '"parameters": {{ call.function.arguments | tojson }}}{% endfor %}',
    "one or text": "{{ calls[0].function | tojson if calls else turn.content }}",
    "no JSON": "{{ turn.content }}{% for call in calls %}{{ call.function.name }}(){% endfor %}",
}


def template_of(decoder, style):
    tokenizer = wenxin.load_tokenizer(decoder)
    if style == "plain":
        del tokenizer.settings["chat_template"]
        return ChatTemplate(tokenizer)
    opening = "{% for turn in messages %}{% set calls = turn.tool_calls or [] %}<s>"
    closing = "</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    return ChatTemplate(tokenizer, opening + WRITTEN[style] + closing)


@pytest.fixture(scope="module", params=["tags", "list", "bare", "plain"])
def template(request, decoder):
    return template_of(decoder, request.param)


def read_back(template, text, size):
    reader = CallReader(CallFormat.of(template), {"f", "g"})
    said = "".join(reader.add(text[i : i + size]) for i in range(0, len(text), size))
    rest, calls = reader.finish()
    return said + rest, [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls]


def written(template, content, calls):
    reply = {"role": "assistant", "content": content, "tool_calls": calls}
    turns = [{"role": "user", "content": "?"}, reply]
    return template.last_reply(read_conversation({"messages": turns}))


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_calls_are_read_back(template, size):
    assert read_back(template, written(template, "", CALLS), size) == ("", CALLS)
    if CallFormat.of(template).opening:
        text = written(template, "A {brace} <b>", CALLS[:1])
        assert read_back(template, text, size) == ("A {brace} <b>", CALLS[:1])


def test_arguments_that_a_model_misnames_or_misplaces_are_not_lost(decoder):
    template, call = template_of(decoder, "tags"), {"name": "f", "arguments": {"a": 1}}
    text = written(template, "", [call])
    assert read_back(template, text.replace("arguments", "parameters"), 3) == ("", [call])
    flat = text.replace('"arguments": {"a": 1}', '"a": 1')
    assert read_back(template, flat, 3) == (flat, [])


def test_an_unknown_tool_or_a_broken_call_stays_text(template):
    unknown = written(template, "", [CALLS[0], {"name": "h", "arguments": {}}])
    for text in (unknown, written(template, "", CALLS).replace('"g"', "g")):
        assert read_back(template, text, 3) == (text, [])


@given(
    st.lists(st.sampled_from(["<tool", "_call>", "Call:", "{", "}", '"a"', " ", "\n", "雪"])),
    st.integers(1, 9),
)
def test_text_without_a_call_is_never_changed(template, parts, size):
    assert read_back(template, "".join(parts), size) == ("".join(parts), [])


def test_a_template_that_writes_one_call_or_text_takes_its_models_reply_back(decoder):
    template = template_of(decoder, "one or text")
    assert not CallFormat.of(template).several
    assert CallFormat.of(template_of(decoder, "tags")).several
    asked, called = {"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": CALLS[:1]}
    spoken = {**called, "content": "Let me look."}
    assert prompt_ids(template, [asked, spoken]) == prompt_ids(template, [asked, called])


def test_a_form_that_is_not_json_is_not_guessed_at(decoder):
    assert CallFormat.of(template_of(decoder, "no JSON")) is None

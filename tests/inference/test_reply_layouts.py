"""Under each template, what it writes for a reply passes the grammar, and is read back."""

import json
from dataclasses import replace
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.language import prompt_ids, write_decoder
from tests.serving.tools import TEMPLATE_WITH_TOOLS, formatted, function
from tests.thinking import TEMPLATES, user
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.inference.generation.grammar import constrain
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.structure import Structure
from wenxin_appzoo.inference.generation.thinking import ThinkingReader, TurnLayout
from wenxin_appzoo.inference.generation.tool_calls import CallFormat, CallReader, calls_in

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [function("f", SCHEMA, strict=True), function("天气", SCHEMA, strict=True)]
CALLS = [{"name": "f", "arguments": {"n": 1}}, {"name": "天气", "arguments": {"n": 2}}]
TAGS = ["<think>", "</think>", "<response>", "</response>", "<call>", "</call>"]
THOUGHT = 'Use {"name": "f"}?\n\nYes < no.'
WRITTEN = "".join(f"<call>{json.dumps(call, ensure_ascii=False)}</call>" for call in CALLS)
# What a model writes before its answer, and around it.
LAYOUTS = {
    "qwen3": (f"<think>\n{THOUGHT}\n</think>\n\n", "{}"),
    "qwq": (f"{THOUGHT}\n</think>\n\n", "{}"),
    "ernie": (f"{THOUGHT}\n</think>\n", "<response>\n{}\n</response>\n"),
}


def assets_of(folder, template, tags=()):
    write_decoder(folder, vocab_size=270)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(tags))
    tokenizer.save(str(folder / "tokenizer.json"))
    assets = find_model(folder).assets()
    return replace(assets, template=ChatTemplate(assets.tokenizer, template))


def passes(assets, text, tools=(), **settings):
    layout = TurnLayout.after(prompt_ids(assets.template, [user("?")]), assets)
    structure = Structure.of(Generation(**settings), tools)
    constraint = constrain(structure, assets, layout, CallFormat.of(assets.template))
    for token in chain(*assets.tokenizer.ids([*text.split("|cut|"), "</s>"])):
        if not constraint.allowed(270)[token]:
            return False
        constraint.advance(token)
    return True


def read_back(layout, text, size):
    reader, pieces = ThinkingReader(layout), [text[i : i + size] for i in range(0, len(text), size)]
    found = [*(reader.add(piece, False) for piece in pieces), reader.add("", True)]
    return tuple("".join(part) for part in zip(*found, strict=True))


@pytest.mark.parametrize("tags", [(), TAGS], ids=["spelled", "tokens"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_reasoning_is_free_and_what_follows_it_is_held(tmp_path, name, tags):
    assets, (thought, around) = assets_of(tmp_path, TEMPLATES[name], tags), LAYOUTS[name]
    answer, said = around.format('{"n": 1}'), around.format("Wait.")
    json_only, forced = {"response_format": formatted(SCHEMA)}, {"tool_choice": "required"}
    assert passes(assets, thought + answer, **json_only)
    assert passes(assets, answer, **json_only) == (name == "qwen3")  # The others must close it.
    for wrong in (
        thought,
        thought + said,
        thought + answer.replace("1", '"1"'),
        thought + answer * 2,
    ):
        assert not passes(assets, wrong, **json_only)
    assert passes(assets, thought + WRITTEN, TOOLS, **forced)
    assert not passes(assets, thought + WRITTEN, TOOLS, tool_choice=function("f"))
    assert not passes(assets, thought + said, TOOLS, **forced)
    for text in (said, WRITTEN, said + WRITTEN):
        assert passes(assets, thought + text, TOOLS)
    for wrong in (WRITTEN.replace("2", "[]"), said + WRITTEN.replace("f", "g")):
        assert not passes(assets, thought + wrong, TOOLS)
    assert not passes(
        assets, thought + WRITTEN.replace("<call", "<c|cut|all").replace("1", "[]"), TOOLS
    )
    assert not passes(assets, thought.replace("Yes", "</th|cut|ink>Yes") + answer, **json_only)
    assert all(passes(assets, thought + it, TOOLS, **json_only) for it in (answer, WRITTEN))


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("name", LAYOUTS)
def test_reasoning_answer_and_calls_are_told_apart(tmp_path, name, size):
    assets, (thought, around) = assets_of(tmp_path, TEMPLATES[name]), LAYOUTS[name]
    layout = TurnLayout.after(prompt_ids(assets.template, [user("?")]), assets)
    assert read_back(layout, thought + around.format(" a\n<b>"), size) == (THOUGHT, " a\n<b>")
    assert read_back(layout, thought[:-6], size) == (
        f"{THOUGHT}\n{thought[:-6].rpartition(chr(10))[2]}",
        "",
    )
    reasoning, rest = read_back(layout, thought + WRITTEN, size)
    assert (reasoning, calls_in(rest, CallFormat.of(assets.template), TOOLS)) == (THOUGHT, CALLS)


@given(st.lists(st.sampled_from([*TAGS, "<thi", "a", " ", "\n"])).map("".join), st.integers(1, 9))
def test_how_a_text_arrives_changes_nothing(text, size):
    assert read_back(TurnLayout(), text, size) == ("", text)
    for layout in (TurnLayout("optional"), TurnLayout("open", wraps_answers=True)):
        assert read_back(layout, text, size) == read_back(layout, text, 10**6)


@pytest.mark.parametrize(
    ("written", "calls"),
    [
        ("[CALLS] {{ turn.tool_calls | map(attribute='function') | list | tojson }}", 2),
        ("{{ turn.tool_calls[0].function | tojson }}", 1),
    ],
)
def test_a_list_of_calls_or_a_bare_one_is_held_too(tmp_path, written, calls):
    start, stop = TEMPLATE_WITH_TOOLS.index("{% for call"), TEMPLATE_WITH_TOOLS.index("</s>")
    own = f"{{% if turn.tool_calls %}}{written}{{% endif %}}"
    assets = assets_of(tmp_path, TEMPLATE_WITH_TOOLS[:start] + own + TEMPLATE_WITH_TOOLS[stop:])
    text = f"[CALLS] {json.dumps(CALLS, ensure_ascii=False)}" if calls > 1 else json.dumps(CALLS[0])
    assert passes(assets, text, TOOLS) and passes(assets, text, TOOLS, tool_choice="required")
    assert passes(assets, "No {call}.", TOOLS) and not passes(
        assets, text.replace("1", "{}"), TOOLS
    )


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (SCHEMA, False),
        ({"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": SCHEMA}}, False),
        (SCHEMA | {"additionalProperties": True}, True),
        (SCHEMA | {"required": ["n", "m"]}, True),
        ({"allOf": [SCHEMA, {"properties": {"m": {}}}]}, True),
        ({"$ref": "#/$defs/a", "properties": {"n": {}, "m": {}}, "$defs": {"a": SCHEMA}}, True),
    ],
)
def test_a_property_that_no_schema_names_is_not_invented(tmp_path, schema, allowed):
    assets = assets_of(tmp_path, TEMPLATE_WITH_TOOLS)
    assert passes(assets, '{"n": 1, "m": 2}', response_format=formatted(schema)) == allowed


def bare(folder, call):
    start, stop = TEMPLATE_WITH_TOOLS.index("{% for call"), TEMPLATE_WITH_TOOLS.index("</s>")
    own = f"{{% for call in turn.tool_calls or [] %}}{call}{{% endfor %}}"
    template = TEMPLATE_WITH_TOOLS[:start] + own + TEMPLATE_WITH_TOOLS[stop:]
    return assets_of(folder, template, ["<|python_tag|>"])


def test_llamas_tag_may_precede_a_call(tmp_path):
    assets = bare(tmp_path, "{{ call.function | tojson }}")
    text = f"<|python_tag|>{json.dumps(CALLS[0])}"
    assert passes(assets, text, TOOLS)
    reader = CallReader(CallFormat.of(assets.template), {"f"})
    assert reader.add(text[:14]) == reader.add(text[14:]) == reader.finish()[0] == ""
    assert calls_in(text, CallFormat.of(assets.template), TOOLS) == CALLS[:1]


def test_a_template_that_writes_ids_gets_short_ones_as_mistrals_must(tmp_path):
    assets = bare(tmp_path, "{{ dict(call.function, id=call.id) | tojson }}")
    text = json.dumps(CALLS[0] | {"id": "abcDEF123"})
    assert passes(assets, text, TOOLS)
    (reader := CallReader(CallFormat.of(assets.template), {"f"})).add(text)
    [call] = reader.finish()[1]
    assert call.id.isalnum() and len(call.id) == 9


def test_a_tool_with_an_empty_list_of_properties_gets_no_arguments(tmp_path):
    assets, tools = (
        bare(tmp_path, "{{ call.function | tojson }}"),
        [function("f", {"properties": {}})],
    )
    calls = (json.dumps({"name": "f", "arguments": it}) for it in ({}, {"z": 1}))
    assert [passes(assets, it, tools, tool_choice="required") for it in calls] == [True, False]

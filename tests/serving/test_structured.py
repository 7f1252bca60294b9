"""Structured output and forced calls. The tiny model was never taught any of it."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from tests.servers import ask
from tests.serving.tools import CALL, TOOLS, formatted, function

SHORT = {"type": "string", "maxLength": 5}
PLACE = {"type": "object", "properties": {"at": {"enum": ["京", None]}}, "required": ["at"]}
PLACE |= {"additionalProperties": False}
SCHEMAS = [
    PLACE,
    {"type": "string", "pattern": r"^[一-龥]{2}\d$"},
    {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 12}, "maxItems": 3},
    {"anyOf": [SHORT, {"$ref": "#/$defs/place"}], "$defs": {"place": PLACE}},
    {"type": "string", "format": "date"},
]


class Pet(BaseModel):
    kind: Literal["cat", "狗"]
    name: str = Field(max_length=4)
    age: int | None = Field(ge=0, le=30)


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def choices(client, text="sky", **settings):
    settings = {"temperature": 2, "seed": 0, "n": 6, **settings}
    return client.chat.completions.create(model="tiny", messages=ask(text), **settings).choices


def calls_of(choice):
    calls = (call.function for call in choice.message.tool_calls or ())
    return [{"name": it.name, "arguments": json.loads(it.arguments)} for it in calls]


def chain(length, nesting=0):
    """Each definition refers to the next."""
    definitions = {str(length): SHORT}
    for index in range(length):
        definitions[str(index)] = {"$ref": f"#/$defs/{index + 1}"}
        for _ in range(nesting):
            definitions[str(index)] = {"items": definitions[str(index)]}
    return {"$ref": "#/$defs/0", "$defs": definitions}


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_replies_validate(client, schema):
    found = choices(client, response_format=formatted(schema))
    assert {choice.finish_reason for choice in found} == {"stop"}
    assert len({choice.message.content for choice in found}) > 1
    for choice in found:
        reply = json.loads(choice.message.content)
        jsonschema.validate(reply, schema, format_checker=jsonschema.FormatChecker())


def test_a_json_object_begins_as_one_and_the_limit_cuts_it(client):
    for choice in choices(client, response_format={"type": "json_object"}, max_tokens=30):
        assert re.match(r'\s*\{\s*["}\s]', choice.message.content)
        assert choice.finish_reason == "length" or json.loads(choice.message.content) is not None


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_the_clients_parse_gives_an_object_and_takes_it_back_as_history(client):
    messages = ask("sky")
    for _ in range(2):
        answer = client.chat.completions.parse(
            model="tiny", messages=messages, response_format=Pet, temperature=0
        )
        assert isinstance(answer.choices[0].message.parsed, Pet)
        messages = [*messages, answer.choices[0].message, *ask("coal")]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_takes_a_schema_too(client):
    extra = {"response_format": formatted(PLACE)}
    answer = client.completions.create(model="tiny", prompt="a", max_tokens=200, extra_body=extra)
    jsonschema.validate(json.loads(answer.choices[0].text), PLACE)


def test_a_call_is_forced_by_name_or_among_all(client):
    tools = [function("f", PLACE), function("g")]
    found = choices(client, tools=tools, tool_choice="required", parallel_tool_calls=False, n=12)
    assert {(it.finish_reason, it.message.content) for it in found} == {("tool_calls", None)}
    calls = [call for choice in found for call in calls_of(choice)]
    assert len(calls) == 12 and {call["name"] for call in calls} == {"f", "g"}
    for call in calls:
        jsonschema.validate(call["arguments"], PLACE if call["name"] == "f" else {"const": {}})
    for choice in choices(client, tools=tools, tool_choice=function("g")):
        assert calls_of(choice) == [{"name": "g", "arguments": {}}]


def test_a_strict_tool_leaves_text_free_and_corrects_a_call(client):
    schema = PLACE | {"properties": {"at": {"const": "沪"}}}
    strict, greedy = [function("sky", schema, strict=True)], {"temperature": 0, "n": 1}
    [loose] = choices(client, "rain?", tools=[function("sky", schema)], **greedy)
    [held] = choices(client, "rain?", tools=strict, parallel_tool_calls=False, **greedy)
    assert (loose.message.content, calls_of(loose)) == ("ok", [CALL])
    assert (held.message.content, calls_of(held)) == ("ok", [CALL | {"arguments": {"at": "沪"}}])
    [spoken], [free] = (choices(client, "coal", tools=it, **greedy) for it in (strict, TOOLS))
    assert not free.message.tool_calls and spoken.message.content == free.message.content


def test_a_tool_that_is_not_strict_may_have_a_schema_that_cannot_be_enforced(client):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    [choice] = choices(client, "rain?", tools=[function("sky", schema)], tool_choice="required",
                       temperature=0, n=1, max_tokens=20)  # fmt: skip
    assert choice.message.content.lstrip().startswith("<c>")
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        choices(client, tools=[function("sky", schema, strict=True)])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"response_format": {"type": "json"}}, "json_object"),
        ({"response_format": {"type": "json_schema", "schema": {}}}, "json_schema"),
        ({"response_format": formatted({"not": SHORT})}, "not"),
        ({"response_format": formatted({"not": SHORT, "x-guidance": {"lenient": True}})}, "not"),
        ({"response_format": formatted({"$ref": "other.json"})}, "other.json"),
        ({"response_format": formatted({"minimum": 2, "maximum": 1, "type": "number"})}, "minimum"),
        ({"response_format": formatted({"enum": list(range(30_000))})}, "100,000 characters"),
        ({"response_format": formatted(chain(1, nesting=70))}, "64 levels"),
        ({"response_format": formatted(chain(2500))}, "2,501 definitions"),
        ({"response_format": formatted(chain(100, nesting=50))}, "101 definitions"),
        ({"response_format": formatted({"properties": dict.fromkeys(range(257), True)})}, "256"),
        ({"response_format": formatted({"$ref": "#"})}, "no reply can satisfy"),
        ({"tools": [function("f", chain(2500), strict=True)]}, "definitions"),
        ({"tools": [function("f", {"type": "array"}, strict=True)]}, "no object"),
        ({"tools": [function(str(i), strict=True) for i in range(129)]}, "more than 128"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "required"),
        ({"tool_choice": function("f"), "tools": TOOLS}, "no tool is called 'f'"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_cannot_be_enforced_is_refused_with_the_cause(client, fault, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        choices(client, **fault)
    assert refusal.value.param == next(iter(fault))


@pytest.mark.parametrize(("length", "nesting"), [(490, 0), (27, 50)])
def test_the_longest_chains_of_references_that_are_allowed_do_no_harm(server, length, nesting):
    body = {"messages": ask("sky"), "response_format": formatted(chain(length, nesting))}
    response = server.request("POST", "/v1/chat/completions", json=body | {"max_tokens": 3})
    assert response.status_code == 200

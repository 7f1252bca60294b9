"""How many of SmolLM2's sampled replies end and validate: ten under each of ten schemas."""

import asyncio
import json
from typing import Any

import httpx
import jsonschema
from pydantic_core import from_json
from servers import ROUTE, WENXIN, body, serving
from workloads import SMOLLM

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
MOST_TOKENS = 512


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def among(*choices: str) -> dict[str, Any]:
    return {"enum": list(choices)}


def many(items: dict[str, Any], **bounds: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **bounds}


PERSON = record(name=TEXT, age=WHOLE | {"minimum": 0, "maximum": 120})
SCHEMAS = {
    "Invent a person.": PERSON,
    "Rate this review: 'The soup was cold.'": record(
        sentiment=among("positive", "negative"),
        confidence={"type": "number", "minimum": 0, "maximum": 1},
    ),
    "判断情感：房间很干净，服务很好。": record(情感=among("正面", "负面"), 原因=TEXT),
    "Name some fruits.": record(fruits=many(TEXT, minItems=2)),
    "Schedule a meeting.": record(
        title=TEXT, day=TEXT | {"format": "date"}, online={"type": "boolean"}
    ),
    "Give a short recipe for tea.": record(name=TEXT, steps=many(TEXT, maxItems=4), minutes=WHOLE),
    "Write a postal address.": record(
        street=TEXT, zip=TEXT | {"pattern": "^[0-9]{5}$"}, flat={"type": ["integer", "null"]}
    ),
    "Invent a team of two.": record(
        members=many({"$ref": "#/$defs/person"}, minItems=2, maxItems=2)
    )
    | {"$defs": {"person": PERSON}},
    "Describe a shape.": {
        "anyOf": [record(kind=among("circle"), radius=WHOLE), record(kind=among("box"), side=WHOLE)]
    },
    "List the cities in 'I flew from Paris to Rome.'": many(record(city=TEXT, country=TEXT)),
}


def formatted(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


async def count_valid(client: httpx.AsyncClient, prompt: str, schema: dict[str, Any]) -> int:
    """A reply that ends must validate, and one that was cut must be JSON as far as it goes."""
    settings = {"temperature": 1, "seed": 0, "n": 10, "max_tokens": MOST_TOKENS}
    asked = body(f"{prompt} Answer in JSON.", response_format=formatted(schema), **settings)
    choices = (await client.post(ROUTE, json=asked)).raise_for_status().json()["choices"]
    for choice in choices:
        text = choice["message"]["content"]
        if choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        else:
            begun = from_json(text, allow_partial="trailing-strings")
            faults = jsonschema.Draft202012Validator(schema).iter_errors(begun)
            assert {fault.validator for fault in faults} <= {"required", "minItems"}, text
    return sum(choice["finish_reason"] == "stop" for choice in choices)


async def main() -> None:
    async with serving([*WENXIN, "serve", SMOLLM]) as client:
        counts = [await count_valid(client, *each) for each in SCHEMAS.items()]
    print(
        f"{sum(counts)} of 100 ended and validate: {counts}. The rest are valid as far as they go."
    )


if __name__ == "__main__":
    asyncio.run(main())

"""A user's JSON Schema as a rule of llguidance's grammar, or why it cannot be one."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from wenxin_appzoo.data.conversations.keys import Json
from wenxin_appzoo.inference.generation.options import SettingError

MOST_CHARACTERS, MOST_LEVELS, MOST_OPTIONAL = 100_000, 64, 256
# llguidance follows references by recursion, and a long enough chain would overflow its stack.
_MOST_LEVELS_BY_REFERENCE = 1500
# Room to indent, but not for the endless white space that a small model may fall into.
_LAYOUT = {"whitespace_pattern": r"[ \n\t]{1,24}"}
_OF_OBJECTS = {"properties", "required", "enum", "const"}
_OF_OBJECTS |= {"additionalProperties", "patternProperties", "minProperties"}


def rule_of(key: str, schema: Json) -> str:
    rule = "%json " + json.dumps(_closed(schema) | {"x-guidance": _LAYOUT})
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if is_error:
        reason = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", messages[0])
        reason = reason.partition("\n")[0].partition(" Enable ")[0].rstrip(".")
        raise SettingError(
            key, f"a reply cannot be held to its schema ({reason:.300}); change that"
        )
    return rule


def _closed(schema: Json) -> Json:
    """An object that lists its properties gets no others, which a model would only invent.

    Not if schemas are combined, since one of them may then need a property that another lacks.
    """
    schema = json.loads(json.dumps(schema))
    parts = list(_subschemas(schema))
    for part in parts:
        is_combined = part.keys() & _OF_OBJECTS and part.keys() & {"anyOf", "$ref"}
        if is_combined or part.keys() & {"allOf", "oneOf"} or {"anyOf", "$ref"} <= part.keys():
            return schema
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        is_plain = part.keys() & _OF_OBJECTS <= {"properties", "required"}
        if is_plain and listed and isinstance(listed, dict) and isinstance(required, list):
            part["additionalProperties"] = any(str(key) not in listed for key in required)
    return schema


def _subschemas(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        yield from (part for item in schema for part in _subschemas(item))
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties"):
            yield from _subschemas(schema.get(key))
        for named in (schema.get(key) for key in ("properties", "$defs", "definitions")):
            yield from _subschemas(list(named.values()) if isinstance(named, dict) else None)


def require_small(key: str, schema: Any) -> None:
    deepest: dict[str, int] = {}  # For each target of a reference.
    for count, (level, values) in enumerate(_containers(schema)):
        if level > MOST_LEVELS:
            raise SettingError(key, f"it nests more than {MOST_LEVELS} levels of JSON; flatten it")
        if 2 * count > MOST_CHARACTERS:
            break
        if isinstance(values, dict) and isinstance(target := values.get("$ref"), str):
            deepest[target] = level
    if len(json.dumps(schema, ensure_ascii=False)) > MOST_CHARACTERS:
        raise SettingError(key, f"it has more than {MOST_CHARACTERS:,} characters; shorten it")
    if max(map(_optional, _subschemas(schema)), default=0) > MOST_OPTIONAL:
        raise SettingError(
            key, f"an object has over {MOST_OPTIONAL} optional properties; drop some"
        )
    if sum(deepest.values()) > _MOST_LEVELS_BY_REFERENCE:
        raise SettingError(key, f"it refers to {len(deepest):,} definitions; use fewer")


def _optional(schema: Json) -> int:
    """Any of them may come next, which takes time in the square of their number."""
    listed, required = schema.get("properties"), schema.get("required")
    names = set(map(str, required)) if isinstance(required, list) else set()
    return len(listed.keys() - names) if isinstance(listed, dict) else 0


def _containers(value: Any) -> Iterator[tuple[int, Any]]:
    """Each list and object with its level, from the outside in."""
    level, current = 1, [value]
    while current := [it for it in current if isinstance(it, dict | list)]:
        yield from ((level, it) for it in current)
        inner = (it.values() if isinstance(it, dict) else it for it in current)
        level, current = level + 1, [item for items in inner for item in items]

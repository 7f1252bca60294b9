"""An option is declared once, as a dataclass field. Its schema and its parsing derive from that."""

import dataclasses
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import Registry

Schema = dict[str, Any]
REQUIRED: Any = dataclasses.MISSING
ALIAS_OF = "aliasOf"  # In the schema of an option's second name: its first.

_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    NoneType: "null",
}


def option(default: Any, description: str, **keywords: Any) -> Any:
    """A field. A callable `default` is a factory.

    `keywords` are JSON Schema's, like `minimum`, and `alias`: a second name for it in a config.
    """
    metadata = {"description": description, **keywords}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TypedOptions:
    """A block whose `type` names a registered class, and so decides its other keys."""

    registry: ClassVar[Registry]
    has_default_type: ClassVar[bool] = False  # Or other keys, or a saved model, may imply one.
    type: str = option("", "The registered class to use.")


def schema_of(annotation: Any) -> Schema:
    """The JSON Schema of a type annotation."""
    if _is_typed(annotation):
        return _dispatch_schema(annotation.registry, annotation.has_default_type)
    if dataclasses.is_dataclass(annotation):
        return object_schema(annotation)
    container, arguments = get_origin(annotation), get_args(annotation)
    if container is Literal:
        return {"enum": list(arguments)}
    if container in (Union, UnionType):
        return _union_schema([schema_of(member) for member in arguments])
    if container is list:
        return {"type": "array", "items": schema_of(arguments[0])}
    if container is dict:
        return {"type": "object", "additionalProperties": schema_of(arguments[1])}
    if annotation is Any:
        return {}
    if annotation not in _JSON_TYPES:
        raise UserError(f"An option cannot have the type {annotation}: JSON has no such values.")
    return {"type": _JSON_TYPES[annotation]}


def object_schema(options: Any) -> Schema:
    """Shared by all callers, so copy it before changing it."""
    return _object_schema(options, Registry.additions)


@cache
def _object_schema(options: Any, _additions: int) -> Schema:
    properties, required = {}, []
    for field, annotation in _fields(options):
        properties[field.name] = {**schema_of(annotation), **field.metadata}
        if field.default is not REQUIRED and field.name != "type":
            properties[field.name]["default"] = field.default
        elif callable(field.default_factory) and get_origin(annotation) in (list, dict):
            properties[field.name]["default"] = field.default_factory()
        elif field.default is REQUIRED and field.default_factory is REQUIRED:
            required.append(field.name)
    for name, entry in list(properties.items()):
        if alias := entry.pop("alias", None):
            properties.setdefault(alias, {**entry, ALIAS_OF: name})  # A field of that name wins.
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def build(annotation: Any, value: Any) -> Any:
    """Typed options from JSON that has passed `schema_of(annotation)`."""
    container, arguments = get_origin(annotation), get_args(annotation)
    if value is None:
        return None
    if annotation is Any and isinstance(value, dict | list):  # Plain JSON, with no Block in it.
        return build(dict[str, Any] if isinstance(value, dict) else list[Any], value)
    if container in (Union, UnionType):
        return build(next((m for m in arguments if _fits(m, value)), arguments[0]), value)
    if container is list:
        return [build(arguments[0], item) for item in value]
    if container is dict:
        return {key: build(arguments[1], item) for key, item in value.items()}
    if _is_typed(annotation):
        value = {"type": annotation.registry.default, **value}
        annotation = annotation.registry.options_of(value["type"])
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        known = {field.name: hint for field, hint in _fields(annotation)}
        return annotation(**{key: build(known[key], value[key]) for key in known if key in value})
    return annotation(value) if annotation in (int, float) else value


def _dispatch_schema(registry: Registry, has_default: bool) -> Schema:
    schemas = {name: object_schema(registry.options_of(name)) for name in registry.names}
    typed = {"type": "object", "required": ["type"]}
    usual: Schema = schemas[registry.default] if has_default else {"anyOf": list(schemas.values())}
    if all("type" in schema["required"] for schema in schemas.values()):
        usual = {"properties": {}, "required": ["type"]}  # No default's keys bind the others.
    names = {"title": registry.kind, "enum": registry.names}
    return {
        "type": "object",
        "properties": {**usual.get("properties", {}), "type": names},
        "required": usual.get("required", []),
        "allOf": [
            {"if": {**typed, "properties": {"type": {"const": name}}}, "then": schema}
            for name, schema in schemas.items()
        ],
        # For editors. We settle a missing type before validating, which gives better messages.
        "if": {"required": ["type"]},
        "else": usual,
    }


def _union_schema(members: list[Schema]) -> Schema:
    """One flat schema, not `anyOf`, so that an error can name the key that is at fault."""
    merged = {key: value for member in members for key, value in member.items()}
    if "enum" in merged:
        return {"enum": [value for member in members for value in member.get("enum", [None])]}
    return {**merged, "type": [member["type"] for member in members]}


def _fits(annotation: Any, value: Any) -> bool:
    kind = dict if dataclasses.is_dataclass(annotation) else get_origin(annotation) or annotation
    return isinstance(kind, type) and isinstance(value, kind)


def _is_typed(annotation: Any) -> bool:
    is_class = get_origin(annotation) is None and isinstance(annotation, type)
    return is_class and issubclass(annotation, TypedOptions)


@cache
def _fields(options: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    hints = get_type_hints(options)
    return [(field, hints[field.name]) for field in dataclasses.fields(options)]

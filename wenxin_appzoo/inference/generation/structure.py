"""What a reply must be: JSON under a schema, or calls of tools. This needs no tokenizer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.keys import Json
from wenxin_appzoo.inference.generation.options import Generation, SettingError
from wenxin_appzoo.inference.generation.schemas import require_small, rule_of

MOST_TOOLS = 128
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_SCHEMA_KEYS = {"name", "description", "schema", "strict"}


@dataclass(frozen=True)
class Structure:
    """Its schemas are rules of llguidance's grammar."""

    answer: str | None  # None: any text.
    arguments: dict[str, str]  # By the tools that may be called.
    must_call: bool
    several_calls: bool

    @classmethod
    def of(
        cls, options: Generation, tools: Sequence[Json], several_calls: bool = True
    ) -> "Structure | None":
        """None if the model may write what it likes."""
        answer, functions = _answer_rule(options), [tool["function"] for tool in tools]
        if name := _chosen_tool(options):
            functions, several_calls = [it for it in functions if it["name"] == name], False
        if (must_call := options.tool_choice != "auto") and not functions:
            reason = f"no tool is called '{name:.80}'" if name else "there are no tools to call"
            raise SettingError("tool_choice", reason)
        if not (answer or must_call or any(it.get("strict") for it in functions)):
            return None
        if len(functions) > MOST_TOOLS:
            raise SettingError("tools", f"there are more than {MOST_TOOLS}; send fewer")
        require_small("tools", [it.get("parameters") for it in functions])
        arguments = {it["name"]: _arguments_rule(it) for it in functions}
        return cls(answer, arguments, must_call, several_calls)


def require_usable(options: Generation, assets: Assets) -> None:
    """What can be told of these settings without a prompt."""
    size = assets.tokenizer.vocab_size
    if unknown := [token for token in options.logit_bias if int(token) >= size]:
        raise SettingError("logit_bias", f"{unknown[0]} is no token id, as those are below {size}")
    _answer_rule(options)
    _chosen_tool(options)


def _answer_rule(options: Generation) -> str | None:
    if (format := options.response_format) in (None, {"type": "text"}):
        return None
    if format == {"type": "json_object"}:
        return rule_of("response_format", _ANY_OBJECT)
    match format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as own, **rest}:
            if not rest and own.keys() <= _SCHEMA_KEYS:
                require_small("response_format", schema)
                return rule_of("response_format", schema)
    raise SettingError(
        "response_format",
        'write {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": ...}}',
    )


def _chosen_tool(options: Generation) -> str | None:
    match options.tool_choice:
        case "auto" | "required":
            return None
        case {"type": "function", "function": {"name": str(name)}} if name:
            return name
    raise SettingError(
        "tool_choice",
        'write "auto", "required", or {"type": "function", "function": {"name": ...}}',
    )


def _arguments_rule(function: Json) -> str:
    """A tool that is not strict is held to its schema only if that can be done."""
    schema = function.get("parameters") or _NO_ARGUMENTS
    is_object = isinstance(schema, dict) and schema.get("type", "object") == "object"
    if is_object and schema.get("properties") == {} and not schema.get("required"):
        schema = _NO_ARGUMENTS | schema
    if function.get("strict"):
        if not is_object:
            raise SettingError("tools", f"the parameters of '{function['name']:.80}' are no object")
        return rule_of("tools", schema | _ANY_OBJECT)
    with suppress(SettingError):
        return rule_of("tools", schema | _ANY_OBJECT if is_object else _ANY_OBJECT)
    return rule_of("tools", _ANY_OBJECT)

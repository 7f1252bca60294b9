"""Whether a reply is JSON, and fits a schema."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.data.tables import structured
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.patterns import Pattern
from wenxin_appzoo.evaluation.scorer import Scorer, ScorerOptions


@register
class Json(Scorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ScorerOptions):
        never_paths = ("schema", "column", "extract")

        schema: dict[str, Any] | None = option(None, "A JSON Schema that the reply must fit.")
        column: str | None = option(None, "The column with each row's own schema.")
        extract: str | None = option(
            None, "A regular expression whose group picks the JSON out, as from a code fence."
        )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.schema is not None and options.column is not None:
            raise ValueError("give `schema` or `column`, not both")
        self._extract = Pattern(options.extract, "extract") if options.extract else None
        self._validator = _validator_of(json.dumps(options.schema or {}))

    def check(self, row: Completion) -> None:
        self._validator_for(row)

    def score(self, completion: Completion) -> float:
        validator = self._validator_for(completion)
        text = self._extract.pick(completion.answer) if self._extract else completion.answer
        try:
            value = json.loads(text or "", parse_constant=_refuse)
        except (ValueError, RecursionError):
            return 0.0
        try:
            return float(validator.is_valid(value))
        except (RecursionError, OverflowError):  # A reply of 500 brackets, or 1e999.
            return 0.0

    def _validator_for(self, row: Completion) -> Any:
        if (name := self.options.column) is None:
            return self._validator
        if not isinstance(schema := structured(row.column(name)), dict):
            raise ValueError(f"the column '{name}' holds {schema!r:.60}. Write a schema, in braces")
        return _validator_of(json.dumps(schema))


@lru_cache(256)
def _validator_of(text: str) -> Any:
    schema = json.loads(text)
    stated = isinstance(schema.get("$schema"), str)
    kind = validators.validator_for(schema if stated else {}, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the schema is wrong at {error.json_path}: {error.message}") from None
    nothing: Registry[Any] = Registry()  # The default one would download a `$ref`.
    root = Resource.from_contents(schema, DRAFT202012)
    _require_targets(root, nothing.resolver_with_root(root))
    return validators.extend(kind, {"pattern": _pattern})(schema, registry=nothing)


def _require_targets(part: Resource[Any], resolver: Any) -> None:
    """Now, and not when the first reply gets that far."""
    for key in ("$ref", "$dynamicRef") if isinstance(part.contents, dict) else ():
        try:
            resolver.lookup(part.contents.get(key, "#"))
        except Unresolvable:
            raise ValueError(
                f"the schema's {key} '{part.contents[key]}' leads to nothing within it. Nothing "
                "is fetched, so copy that part under `$defs`"
            ) from None
    for inner in part.subresources():
        _require_targets(inner, resolver.in_subresource(inner))


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Exception]:
    """As the library's own, but with a time limit. In a schema, `.` is no line break."""
    if isinstance(value, str) and not Pattern(f"(?-s:{pattern})", "pattern").is_in(value):
        yield ValidationError("does not match")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")

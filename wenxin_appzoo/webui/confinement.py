"""What a config from a browser may not do: import code, or reach out of the workspace."""

from collections.abc import Iterator
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import SCORERS
from wenxin_appzoo.dialects.table import flat_dialect_of
from wenxin_appzoo.webui.workspace import Workspace

_REFUSED = {
    "imports": "it would run code",
    "extends": "it would bring in a config that is not shown",
    "collie": "it can bring in configs that are not shown",
}
_NEVER_PATHS = (
    *("trainer.project", "trainer.run_name", "trainer.swanlab.workspace"),
    *(".config.delimiter", ".config.sheet", ".config.columns", ".config.tags", ".split_char"),
    *(".config.default_system", "model.add_tokens", "model.class_weights"),
)


def confine(config: dict[str, Any], workspace: Workspace) -> None:
    """A text is taken for a path unless known not to be one, so no key can be missed."""
    if dialect := flat_dialect_of(config):  # It joins several paths in one text.
        raise UserError(
            f"{dialect.name}'s keys cannot be used here. Upload what `wenxin translate` prints for "
            "them."
        )
    for key, reason in _REFUSED.items():
        if config.get(key):
            raise _refusal(f"'{key}'", reason)
    for key, text in _texts(config, ""):
        if not workspace.holds(text):
            raise UserError(
                f"{key}: '{text:.80}' is outside the workspace. Upload the file, or copy it into "
                f"{workspace.root}, and give its path from there."
            )


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if key == "$schema" or key.endswith(_NEVER_PATHS):
        return
    if isinstance(value, dict):
        never_paths = _admit_scorer(value, key)
        for name, item in value.items():
            if name not in never_paths:
                yield from _texts(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list) and not key.endswith(".label_map"):  # Those are class names.
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str) and not _is_inline_template(key, value):
        yield key, value


def _admit_scorer(block: dict[str, Any], key: str) -> tuple[str, ...]:
    """Its keys that name no file, if it is a Scorer. One is known by its type, under any key."""
    if (name := block.get("type", "")) not in SCORERS.names:
        return ()
    options = SCORERS.options_of(name)
    if options.needs_trust:
        raise _refusal(f"{key}: the scorer {name}", options.needs_trust)
    return options.never_paths


def _refusal(what: str, reason: str) -> UserError:
    return UserError(
        f"{what} cannot be used here, as {reason}. Remove it, or run this config with "
        "`wenxin train`."
    )


def _is_inline_template(key: str, text: str) -> bool:
    return key.endswith(".chat_template") and ("{{" in text or "{%" in text)

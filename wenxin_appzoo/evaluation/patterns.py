"""A user's regular expression, which may backtrack for years on a reply that nobody foresaw."""

from collections.abc import Callable
from typing import Any

from wenxin_appzoo.evaluation.scorer import Unscored

_SECONDS = 1.0


class Pattern:
    """`.` also matches a line break. `key` is the option that holds it."""

    def __init__(self, text: str, key: str) -> None:
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it has a time limit.

        try:
            self._compiled, self._key = regex.compile(text, regex.DOTALL), key
        except regex.error as error:
            raise ValueError(
                f"`{key}` is not a regular expression: {error}. To mean a character such as ( "
                "itself, put a backslash before it, which JSON writes as \\\\"
            ) from None

    def is_in(self, text: str) -> bool:
        return bool(self._limited(self._compiled.search, text))

    def is_all_of(self, text: str) -> bool:
        return bool(self._limited(self._compiled.fullmatch, text))

    def pick(self, text: str) -> str | None:
        """Of the last match, the first group that took part, or else the whole."""
        found = self._limited(lambda it, **limit: [*self._compiled.finditer(it, **limit)], text)
        if not (matches := [match for match in found if match[0]]):  # `(.*)` also matches the end.
            return None
        return next((it for it in matches[-1].groups() if it is not None), matches[-1][0])

    def _limited(self, function: Callable[..., Any], text: str) -> Any:
        try:
            return function(text, timeout=_SECONDS)
        except TimeoutError:
            raise Unscored(
                f"`{self._key}` took over {_SECONDS:g} s, so rewrite it without a repeat inside a "
                "repeat"
            ) from None

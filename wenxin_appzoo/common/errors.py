"""Faults that the user can fix, as opposed to faults in this package."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A fault in the user's config, data or files. Shown without a traceback; exit status 2."""


class NotFinite(UserError, FloatingPointError):
    """A model's output is NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """SIGTERM, SIGHUP or Ctrl-C stopped the work."""


class RankEnded(RuntimeError):
    """Another rank failed or was stopped, so this one's traceback would tell nothing."""

    def __init__(self, message: str = "Stopped, since another rank has ended.") -> None:
        super().__init__(message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean '{by_lower_case[near[0]]}'?" if near else ""


def one_line(error: BaseException) -> str:
    """Its type and message, without the C++ stack that Paddle's may begin with."""
    text = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
    text = " ".join(text.split()).rstrip(".")
    if len(text) > 400:
        text = f"{text[:200]} ... {text[-200:]}"
    return f"{type(error).__name__}: {text}"

"""What a Scorer is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wenxin_appzoo.data.conversations.keys import Json, plain
from wenxin_appzoo.data.conversations.reasoning import CLOSE, OPEN, final_answer


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A generated reply, with the row that it answers.

    In training, `trainer_state` has `global_step`, `max_steps` and `epoch`.
    """

    text: str  # With any reasoning, and without the end token.
    prompt: Sequence[Json] = ()  # Messages, each with its `role` and `content`.
    reference: str | None = None  # The reply that closes the row, if there is one.
    columns: Mapping[str, Any] = field(default_factory=dict)  # The whole row.
    tools: Sequence[Json] = ()
    tool_calls: Sequence[Json] = ()  # Found in `text`. Each has a `name` and `arguments`.
    ids: Sequence[int] = ()  # With any end token.
    truncated: bool = False
    trainer_state: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""  # The row's file and line.

    @property
    def answer(self) -> str:
        """`text` without its reasoning. Empty if that never ends."""
        still_thinking = self.text.lstrip().startswith(OPEN) and CLOSE not in self.text
        return "" if still_thinking else final_answer(self.text)

    def column(self, name: str) -> Any:
        """Whatever its letter case. A ValueError names the columns that there are."""
        if name in self.columns:
            return self.columns[name]
        for key, value in self.columns.items():
            if plain(key) == plain(name):
                return value
        raise self.lacks(f"the column '{name}'", "Add it, or name one of those")

    def lacks(self, what: str, remedy: str) -> ValueError:
        """For a Scorer's `check` to raise."""
        names = ", ".join(self.columns) or "none"
        return ValueError(f"the row lacks {what}. Its columns are: {names}. {remedy}")

"""How a reply is generated."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.errors import UserError

MAX_DRAFT = 64


@dataclass(frozen=True, kw_only=True)
class Generation:
    max_new_tokens: int = option(256, "The most tokens in a reply.", minimum=1)
    temperature: float = option(0.0, "The sampling temperature. 0 is greedy decoding.", minimum=0)
    top_k: int = option(
        0, "Sample from this many of the likeliest tokens. 0 or -1: all.", minimum=-1
    )
    top_p: float = option(
        1.0,
        "Nucleus sampling: sample from the fewest tokens that hold this much of the probability.",
        minimum=0,
        maximum=1,
    )
    min_p: float = option(
        0.0,
        "Sample from the tokens whose probability is at least this share of the likeliest's.",
        minimum=0,
        maximum=1,
    )
    repetition_penalty: float = option(
        1.0,
        "Above 1, discourages the tokens of the prompt and the reply so far, as in `transformers`.",
        exclusiveMinimum=0,
    )
    frequency_penalty: float = option(
        0.0, "Taken off a token's logit for each time it is in the reply.", minimum=-2, maximum=2
    )
    presence_penalty: float = option(
        0.0, "Taken off a token's logit once it is in the reply.", minimum=-2, maximum=2
    )
    logit_bias: dict[str, float] = option(
        dict,
        "Added to the logits, by token id: -100 bans a token, and 100 forces it.",
        propertyNames={"pattern": "^[0-9]{1,9}$"},
        additionalProperties={"type": "number", "minimum": -100, "maximum": 100},
    )
    response_format: dict[str, Any] | None = option(
        None,
        "Structured output, as OpenAI's API takes it: the type `json_object`, or `json_schema`.",
    )
    tool_choice: str | dict[str, Any] = option(
        "auto",
        "`required`, or OpenAI's object that names a function, forces a call of a row's tools.",
    )
    stop: list[str] = option(
        list,
        "The reply ends just before the first of these strings.",
        items={"type": "string", "minLength": 1},
    )
    enable_thinking: bool | None = option(
        None, "Passed to the chat template. Unset: as the model was trained."
    )
    seed: int | None = option(
        None, "Makes sampling repeatable for a prompt, in any batch. Unset: it varies.", minimum=0
    )
    prompt_lookup_num_tokens: int | None = option(
        None,
        "Speculative decoding: draft up to this many tokens from the prompt and the reply so far. "
        "The same reply comes sooner where it copies. Try 10. Unset or 0: off.",
        minimum=0,
        maximum=MAX_DRAFT,
    )


class SettingError(UserError, ValueError):
    """`key` is the setting at fault."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"'{key}' cannot be used: {reason}.")
        self.key = key


def only_merged(adapter: Path, reason: str) -> UserError:
    return UserError(
        f"The adapter in {adapter} cannot share a base with others, since {reason}. Serve it by "
        "itself, as MODEL."
    )

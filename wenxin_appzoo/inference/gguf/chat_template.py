"""The chat template of training, made to write the same prompts in llama.cpp."""

import json
import re
from contextlib import suppress

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.reasoning import KEY
from wenxin_appzoo.data.conversations.rendering import render
from wenxin_appzoo.data.conversations.turns import Conversation, turn
from wenxin_appzoo.inference.gguf.vocabulary import Vocabulary

_ASKED = Conversation([turn("user", "?")])
_DATE = re.compile(r"""\bstrftime_now\(\s*("[^"\\]*"|'[^'\\]*')\s*\)""")


def portable_templates(assets: Assets, vocabulary: Vocabulary) -> dict[str, str]:
    """By name. Each first sets the variables that llama.cpp would give other values."""
    assert assets.template
    text = assets.template.text
    opening = "{{ ' ' }}" * bool(vocabulary.opening(text.prompt(_ASKED)))
    unset = ["date_string", *["enable_thinking"] * fixes_thinking(assets)]
    lacking = sorted(text.variables.keys() - {"bos_token", "eos_token"})
    values = {name: json.dumps(text.variables[name], ensure_ascii=False) for name in lacking}
    values |= dict.fromkeys(unset, "not_set")
    made = {}
    for name, source in text.templates.items():
        read = (it for it in values if re.search(rf"\b{re.escape(it)}\b", source))
        first = "".join(f"{{% set {it} = {values[it]} %}}" for it in read)
        # Jinja drops one line break after a tag. It must not be the source's own.
        head = f"{opening}{first}{{# from wenxin_appzoo #}}\n" if first or opening else ""
        made[name] = head + _DATE.sub(_training_date, source)
    return made


def fixes_thinking(assets: Assets) -> bool:
    """Whether llama.cpp's own `enable_thinking` could undo ours.

    That is true where it can parse a template's reasoning, and otherwise false.
    """
    template = assets.template
    assert template
    parses = KEY in template.text.templates["default"]
    theirs = (template.thinking(it).text for it in ([True] if parses else [True, False]))
    return any(it.prompt(_ASKED) != template.text.prompt(_ASKED) for it in theirs)


def joins_replies(assets: Assets) -> bool:
    """Whether a token may span the start of an earlier reply, where we always cut the text."""
    template = assets.template
    assert template
    for reply in ("It is", "the end", "好的"):
        chat = Conversation([*_ASKED.turns, turn("assistant", reply), *_ASKED.turns])
        with suppress(ValueError):
            if (
                template.encode_prompt(chat)
                != assets.tokenizer.ids([template.text.prompt(chat)])[0]
            ):
                return True
    return False


def _training_date(call: re.Match[str]) -> str:
    return json.dumps(render(f"{{{{ {call[0]} }}}}", {}, [{}])[0], ensure_ascii=False)

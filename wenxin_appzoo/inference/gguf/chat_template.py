"""The chat template of training, made to write the same prompts in llama.cpp."""

import json
import re

from wenxin_appzoo.data.assets import Assets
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
    """llama.cpp passes enable_thinking=true unless told not to, which would undo our default."""
    assert assets.template
    return assets.template.thinking(True).text.prompt(_ASKED) != assets.template.text.prompt(_ASKED)


def _training_date(call: re.Match[str]) -> str:
    return json.dumps(render(f"{{{{ {call[0]} }}}}", {}, [{}])[0], ensure_ascii=False)

"""Our models in lm-evaluation-harness, as its model type `wenxin`. It needs the extra `lm-eval`.

python -m wenxin_appzoo.harness --model wenxin --model_args pretrained=RUN --tasks hellaswag
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.extras import install_command, is_installed
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.comparing.candidates import open_for_scoring
from wenxin_appzoo.data.continuations import Continuation, encode, opening_id, windows
from wenxin_appzoo.data.conversations.turns import Conversation, read_turns
from wenxin_appzoo.inference.generation.options import Generation

if not is_installed("lm_eval"):
    raise ImportError(f"This needs lm_eval. Install with: {install_command('lm-eval')}.")

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

_BATCH_SIZE = 16


@register_model("wenxin")
class WenxinLM(TemplateLM):
    """`pretrained` is a run, checkpoint, export or hub name. `options` are keys of `inference`.

    The harness's `device` is PyTorch's, and defaults to a GPU: ours is `PADDLE_PLACE_TYPE`.
    """

    def __init__(
        self,
        pretrained: str,
        batch_size: int | str = _BATCH_SIZE,
        max_length: int | None = None,
        enable_thinking: bool | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._name = str(pretrained)
        self.batch_size = (
            int(batch_size) if str(batch_size).isdecimal() else max_batch_size or _BATCH_SIZE
        )
        prediction = open_for_scoring(self._name, self.batch_size, options)
        if not prediction.saved.generates:
            raise UserError(f"{pretrained} is not a language model. Use `wenxin compare`.")
        self._assets = assets = prediction.assets.thinking(enable_thinking)
        self.max_length = min(max_length or assets.max_positions, assets.max_positions)
        self._runtime: Any = prediction.start().runtime

    @property
    def eot_token_id(self) -> int | None:
        return self._assets.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return opening_id(self._assets.tokenizer)

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            return list(encode(string, self._assets.tokenizer))
        return self._assets.tokenizer.ids([string], special=add_special_tokens)[0]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        texts = [
            list(windows(it.args[0], self._assets.tokenizer, self.max_length)) for it in requests
        ]
        found = iter(self._score([window for own in texts for window in own]))
        totals = [float(sum(next(found)[0] for _ in own)) for own in texts]
        return self._cached("loglikelihood_rolling", [it.args for it in requests], totals)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        texts: dict[int, str] = {}
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        for indices in alike.values():
            options = _generation(requests[indices[0]].args[1])
            for start in range(0, len(indices), self.batch_size):
                batch = indices[start : start + self.batch_size]
                replies = self._generate([requests[it].args[0] for it in batch], options)
                texts.update(zip(batch, replies, strict=True))
        ordered = [texts[index] for index in range(len(requests))]
        return self._cached("generate_until", [it.args for it in requests], ordered)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without the prompt for a reply, the last message is left open, to be continued."""
        text, conversation = self._template.text, Conversation(read_turns(chat_history), [])
        if add_generation_prompt:
            return text.prompt(conversation)
        whole, last = text.whole(conversation), chat_history[-1]["content"]
        last = last if last in whole else last.strip()
        return whole[: whole.rindex(last) + len(last)]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return (
            str(self._assets.tokenizer.settings.get("chat_template", "")) if chat_template else None
        )

    @property
    def _template(self) -> Any:
        return self._assets.template

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """A context that is too long loses its start, as with the harness's own models."""
        wanted = []
        for texts, context, ids in requests:
            if not 0 < len(ids) <= self.max_length:
                raise UserError(
                    f"The continuation {texts[1]!r:.60} has {len(ids)} tokens, and 1 to "
                    f"{self.max_length} can be scored."
                )
            kept = context[len(ids) - self.max_length - 1 :] or [self.prefix_token_id]
            wanted.append(Continuation(tuple(kept), tuple(ids)))
        return self._cached("loglikelihood", [it[0] for it in requests], self._score(wanted))

    @turn()
    def _score(self, wanted: Sequence[Continuation]) -> list[tuple[float, bool]]:
        from wenxin_appzoo.inference.generation.likelihood import log_likelihoods

        return [
            (it.log_prob, it.is_greedy)
            for it in log_likelihoods(self._runtime, wanted, self.batch_size)
        ]

    @turn()
    def _generate(self, contexts: list[str], options: Generation) -> list[str]:
        from wenxin_appzoo.inference.generation.loop import decode

        if (room := self.max_length - options.max_new_tokens) < 1:
            raise UserError(
                f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens. Lower it."
            )
        prompts = [self.tok_encode(it)[-room:] or [self.prefix_token_id] for it in contexts]
        pieces = decode(self._runtime, self._assets, prompts, options, self.max_length)
        replies = {index: reply for index, reply, _ in pieces}
        return [replies[index].text for index in range(len(prompts))]

    def _cached(self, kind: str, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        for own, result in zip(arguments, results, strict=True):
            self.cache_hook.add_partial(kind, own, result)
        return results


def _generation(stated: dict[str, Any]) -> Generation:
    keys = dict(normalize_gen_kwargs(stated))
    if keys.get("num_beams") == 1:
        del keys["num_beams"]
    if keys.pop("do_sample"):
        keys.setdefault("temperature", 1.0)
    keys |= {
        "stop": list(filter(None, keys.pop("until"))),
        "max_new_tokens": keys.pop("max_gen_toks"),
    }
    return checked(Generation, keys, "generation_kwargs")


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate
    from pytablewriter import MarkdownTableWriter

    if not hasattr(MarkdownTableWriter, "headers"):  # The release that suits our chardet.
        MarkdownTableWriter.headers = MarkdownTableWriter.header_list

    try:
        cli_evaluate()
    except UserError as error:
        sys.exit(f"error: {error}")

"""Replies as the Scorers see them."""

from collections.abc import Sequence
from typing import Any

from wenxin_appzoo.common.device_memory import explained
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.prompts import records_in
from wenxin_appzoo.data.conversations.reasoning import OPEN, begun_block, final_answer
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.inference.generation.decoding import EagerDecoder
from wenxin_appzoo.inference.generation.loop import decode
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.reply import Reply
from wenxin_appzoo.inference.generation.tool_calls import BARE, CallFormat, calls_in
from wenxin_appzoo.parallel.ranks import Ranks


def complete(
    model: Any,
    ranks: Ranks,
    prompts: Examples,
    options: Generation,
    seeds: Sequence[Sequence[int]] = (),
) -> list[Completion]:
    """From a model as it is in memory: a reply to each prompt, or one for each of its `seeds`."""
    assets, ids = model.assets, [row.tolist() for row in prompts.each("input_ids")]
    runtime, images = EagerDecoder(model, ranks), images_of(prompts)
    with explained("while generating", "Lower trainer.generation_batch_size."):
        steps = decode(runtime, assets, ids, options, assets.max_positions, images, seeds=seeds)
        replies = {index: reply for index, reply, _ in steps}
    return completions_of(prompts, [replies[index] for index in sorted(replies)], assets)


def completions_of(prompts: Examples, replies: Sequence[Reply], assets: Assets) -> list[Completion]:
    """`prompts` are those of a Reader's `prompt_row`. Each has as many of the replies, in a run."""
    records, each = list(records_in(prompts)), len(replies) // len(prompts)
    has_tools = any(record["tools"] for record in records)
    format = (has_tools and assets.template and CallFormat.of(assets.template)) or BARE
    openings = [_opening(ids, assets) for ids in prompts.each("input_ids")]
    completions = []
    for index, reply in enumerate(replies):
        record, text = records[index // each], openings[index // each] + reply.text
        calls = calls_in(final_answer(text), format, record["tools"]) if record["tools"] else []
        truncated = reply.finish_reason == "length"
        completions.append(
            Completion(text=text, ids=reply.tokens, truncated=truncated, tool_calls=calls, **record)
        )
    return completions


def _opening(prompt: Any, assets: Assets) -> str:
    """If the prompt has opened the reasoning, a reply that is cut short in it has no answer."""
    begun = begun_block(assets.tokenizer.decode(prompt[-32:]))
    return begun if begun.strip() == OPEN else ""

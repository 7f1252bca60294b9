"""Choosing token after token for a batch of prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import cast

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.generation.constraint import Constraint
from wenxin_appzoo.inference.generation.decoding import DecoderRuntime, EagerDecoding
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.prompt_lookup import (
    PromptLookup,
    draft_tokens,
    pick_verified,
)
from wenxin_appzoo.inference.generation.reply import Reply
from wenxin_appzoo.inference.generation.sampling import Sampler


def decode(
    runtime: DecoderRuntime,
    assets: Assets,
    prompts: list[list[int]],
    options: Generation,
    limit: int,
    images: Sequence[Sequence[np.ndarray]] = (),
    constraints: Sequence[Constraint | None] = (),
    seeds: Sequence[Sequence[int]] = (),
) -> Iterator[tuple[int, Reply, str]]:
    """For each token chosen: its prompt's index, the reply so far, and the text that it settled.

    `limit` is for a prompt and its reply together. `images` and `constraints` are those of each
    prompt. Finished rows leave the batch. With `seeds`, a prompt is computed once, and gets a reply
    for each of its own; the index is then the reply's.
    """
    if (longest := max(map(len, prompts))) >= limit:
        raise UserError(
            f"A prompt of {longest} tokens leaves no room in {limit}. Shorten it, or raise the "
            "reader's config.max_seq_len."
        )
    capacities = [min(len(ids) + options.max_new_tokens, limit) for ids in prompts]
    decoding = runtime.start(capacities, list(map(runtime.vision_inputs, prompts, images)))
    logits, settings = decoding.feed(prompts), [options] * len(prompts)
    if seeds:
        rows = [row for row, own in enumerate(seeds) for _ in own]
        decoding.fork(rows)
        logits, prompts = logits.gather(paddle.to_tensor(rows)), [prompts[row] for row in rows]
        settings = [replace(options, seed=seed) for seed in chain(*seeds)]
    elif options.temperature and options.seed is None:
        settings = [replace(options, seed=seed) for seed in runtime.new_seeds(len(prompts))]
    samplers = [Sampler(*each) for each in zip_longest(settings, prompts, constraints)]
    replies = [
        Reply(assets.tokenizer, options, (), assets.end_ids, limit - len(ids)) for ids in prompts
    ]
    most = options.prompt_lookup_num_tokens if runtime.verifies_drafts else 0
    lookups = [PromptLookup(ids, reply, most) for ids, reply in zip(prompts, replies, strict=True)]
    running = list(range(len(prompts)))  # It, `samplers` and `lookups` have an entry for each row.

    def goes_on(row: int) -> bool:
        return not replies[running[row]].finish_reason

    while True:
        for row, _, token in pick_verified(samplers, lookups, logits, goes_on):
            if isinstance(token, Exception):
                raise token
            index = running[row]
            yield index, replies[index], replies[index].add(token)
        if not (rows := list(filter(goes_on, range(len(running))))):
            return
        if len(rows) < len(running):
            decoding.keep(rows)
            running, samplers = [running[row] for row in rows], [samplers[row] for row in rows]
            lookups = [lookups[row] for row in rows]
        if most:
            logits = _feed_drafts(cast(EagerDecoding, decoding), lookups)
        else:
            logits = decoding.feed([replies[index].tokens[-1:] for index in running])


def _feed_drafts(decoding: EagerDecoding, lookups: Sequence[PromptLookup]) -> Tensor:
    for row, lookup in enumerate(lookups):
        decoding.caches.truncate(row, lookup.settled)
    return decoding.feed(draft_tokens(lookups), every_token=True)

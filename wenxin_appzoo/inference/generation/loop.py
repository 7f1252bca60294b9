"""Choosing token after token for a batch of prompts."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.generation.batch_sampling import pick_tokens
from wenxin_appzoo.inference.generation.constraint import Constraint
from wenxin_appzoo.inference.generation.decoding import DecoderRuntime
from wenxin_appzoo.inference.generation.options import Generation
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
) -> Iterator[tuple[int, Reply, str]]:
    """For each token chosen: its prompt's index, the reply so far, and the text that it settled.

    `limit` is for a prompt and its reply together. `images` and `constraints` are those of each
    prompt. Finished rows leave the batch.
    """
    if (longest := max(map(len, prompts))) >= limit:
        raise UserError(
            f"A prompt of {longest} tokens leaves no room in {limit}. Shorten it, or raise the "
            "reader's config.max_seq_len."
        )
    samplers = [Sampler(options, ids, own) for ids, own in zip_longest(prompts, constraints)]
    replies = [
        Reply(assets.tokenizer, options, (), assets.end_ids, limit - len(ids)) for ids in prompts
    ]
    capacities = [min(len(ids) + options.max_new_tokens, limit) for ids in prompts]
    decoding = runtime.start(capacities, list(map(runtime.vision_inputs, prompts, images)))
    running, tokens = list(range(len(prompts))), prompts
    while running:
        picked = pick_tokens([samplers[index] for index in running], decoding.feed(tokens))
        for index, token in zip(running, picked, strict=True):
            if isinstance(token, Exception):
                raise token
            yield index, replies[index], replies[index].add(token)
        rows = [row for row, index in enumerate(running) if not replies[index].finish_reason]
        if 0 < len(rows) < len(running):
            decoding.keep(rows)
        running = [running[row] for row in rows]
        tokens = [replies[index].tokens[-1:] for index in running]

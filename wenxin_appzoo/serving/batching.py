"""Continuous batching: at each step, every reply gains a token, and prompts are read a little."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.generation.constraint import Constraint
from wenxin_appzoo.inference.generation.decoding import EagerDecoder
from wenxin_appzoo.inference.generation.options import Generation, SettingError
from wenxin_appzoo.inference.generation.prompt_lookup import (
    PromptLookup,
    draft_tokens,
    pick_verified,
)
from wenxin_appzoo.inference.generation.reply import Reply
from wenxin_appzoo.inference.generation.sampling import Sampler
from wenxin_appzoo.serving.engine import Engine, Job
from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.logprobs import Scored, score
from wenxin_appzoo.serving.options import ACCELERATOR_PREFILL, CPU_PREFILL, Limits
from wenxin_appzoo.serving.prefix_cache import PrefixCache, shared_length
from wenxin_appzoo.serving.scheduling import Progress, Scheduler

_SCORED_AT_ONCE = 256  # Tokens of a prompt whose logits are all wanted.


@dataclass(frozen=True)
class Token:
    """A reply has gained a token, which settled this text. A turn's end token has no score."""

    text: str
    finish_reason: str | None
    score: Scored | None = None


@dataclass(eq=False)
class Continuation(Job):
    """One reply to one prompt. Its random state is its own.

    It shares keys and values only within its `scope`, and with the same adapter.
    """

    assets: Assets
    prompt: list[int]
    options: Generation
    images: Sequence[np.ndarray] = ()
    is_turn: bool = False
    constraint: Constraint | None = None
    adapter: str | None = None
    scope: Hashable = None
    top_logprobs: int | None = None  # None: no scores at all.
    prompt_scores: list[Scored] | None = None  # A list gets those of the tokens after the first.
    cached_tokens: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        assets, options, room = self.assets, self.options, self.options.max_new_tokens
        continued = () if self.is_turn else self.prompt
        self.sampler = Sampler(options, self.prompt, self.constraint)
        self.reply = Reply(assets.tokenizer, options, continued, assets.end_ids, room)
        self.lookup = PromptLookup(self.prompt, self.reply, options.prompt_lookup_num_tokens)
        self.ids, self.key = np.array(self.prompt), (self.adapter, self.scope)


class GenerationEngine(Engine[Continuation]):
    def __init__(self, decoder: EagerDecoder, limits: Limits) -> None:
        super().__init__(limits)
        usual = CPU_PREFILL if paddle.get_device() == "cpu" else ACCELERATOR_PREFILL
        depth = 4 * decoder.config.hidden_size
        self._scheduler = Scheduler[Continuation](limits.max_prefill_tokens or usual, depth)
        self._decoder, self.prefixes = decoder, PrefixCache(limits.prefix_cache_mb << 20)
        self._start()

    def step(self, jobs: list[Continuation]) -> None:
        try:
            self._step(jobs)
        except Exception:  # The caches may be half written, and their memory may be needed.
            self._start()
            raise

    def _start(self) -> None:
        self._decoding = self._decoder.start([])
        self._caches = self._decoding.caches
        self._jobs: list[Continuation] = []  # One for each sequence of `_decoding`.
        # For each prompt that is being read, the prefix that it has in common with each other.
        self._shared: dict[Continuation, dict[Continuation, int]] = {}
        self.prefixes.clear()

    def _step(self, jobs: list[Continuation]) -> None:
        self._keep(jobs)
        for job in jobs:
            if job not in self._jobs:
                self._add(job)
        for job in self._shared:
            self._catch_up(job)
        replying = [job for job in self._jobs if job.reply.tokens]
        tokens = dict(zip(replying, draft_tokens([job.lookup for job in replying]), strict=True))
        read = {job: self._length(job) for job in self._shared}
        prompts = {job: Progress(done, len(job.prompt) - done) for job, done in read.items()}
        plan = self._scheduler.plan(prompts, len(tokens), lambda a, b: self._shared[a].get(b, 0))
        for job, count in plan.items():
            chunk = job.prompt[read[job] : read[job] + count]
            if job.prompt_scores is not None:
                self._feed_scored(job, chunk[:_SCORED_AT_ONCE])
            elif self._caches.pads:
                self._feed({job: chunk})
            else:
                tokens[job] = chunk
        if tokens:
            self._feed(tokens)
        self._keep(self.running)

    def _add(self, job: Continuation) -> None:
        self._shared[job] = {}
        for other in (other for other in self._jobs if other.key == job.key):
            shared = shared_length(job.ids, other.ids)
            self._shared[job][other] = self._shared.get(other, {})[job] = shared
        vision = self._decoder.vision_inputs(job.prompt, job.images)
        longest = len(job.prompt) + job.options.max_new_tokens
        self._jobs.insert(self._decoding.add(longest, vision, job.adapter), job)

    def _keep(self, jobs: Sequence[Continuation]) -> None:
        """The KV caches of all others move to the prefix cache."""
        for job in (job for job in self._jobs if job not in jobs):
            self._shared.pop(job, None)
            for shared in self._shared.values():
                shared.pop(job, None)
            if length := self._length(job):
                read = partial(self._caches.read, self._jobs.index(job))
                fed = np.array(job.prompt + job.reply.tokens)[:length]
                self.prefixes.add(job.key, fed, read, self._caches.token_bytes)
        rows = [row for row, job in enumerate(self._jobs) if job in jobs]
        self._decoding.keep(rows)
        self._jobs = [self._jobs[row] for row in rows]

    def _catch_up(self, job: Continuation) -> None:
        """Copy what an ended or a running sequence has of its prompt. The last token is always fed,
        for its logits.
        """
        if job.prompt_scores is not None:
            return
        row, before, wanted = self._jobs.index(job), self._length(job), job.ids[:-1]
        for span in self.prefixes.spans(job.key, wanted, before):
            self._caches.append(row, span)
        for other, shared in sorted(self._shared[job].items(), key=lambda it: -it[1]):
            start, stop = self._length(job), min(shared, self._length(other), len(wanted))
            if start < stop:
                self._caches.append(row, self._caches.read(self._jobs.index(other), start, stop))
        job.cached_tokens += self._length(job) - before

    def _length(self, job: Continuation) -> int:
        return self._caches.lengths[self._jobs.index(job)]

    def _feed(self, tokens: dict[Continuation, list[int]]) -> None:
        scored = [1 + len(job.lookup.draft) if job in tokens else 0 for job in self._jobs]
        logits = self._decoding.feed_scoring([tokens.get(job, []) for job in self._jobs], scored)
        owners = [job for job, count in zip(self._jobs, scored, strict=True) for _ in range(count)]
        rows = [row for row, job in enumerate(owners) if self._length(job) >= len(job.prompt)]
        if rows:
            own = logits if len(rows) == len(owners) else logits.gather(paddle.to_tensor(rows))
            self._extend(list(dict.fromkeys(owners[row] for row in rows)), own)

    def _feed_scored(self, job: Continuation, chunk: list[int]) -> None:
        assert job.prompt_scores is not None
        start = self._length(job) + 1
        logits = self._decoding.feed([chunk if it is job else [] for it in self._jobs], True)
        with self._failing_alone(job):
            if targets := job.prompt[start : start + len(chunk)]:
                job.prompt_scores += score(logits[: len(targets)], targets, job.top_logprobs or 0)
            if len(targets) < len(chunk):
                self._extend([job], logits[-1:])

    def _extend(self, jobs: list[Continuation], logits: Tensor) -> None:
        samplers, lookups = [job.sampler for job in jobs], [job.lookup for job in jobs]
        picks = pick_verified(samplers, lookups, logits, lambda index: jobs[index] in self.running)
        for index, row, picked in picks:
            self._shared.pop(job := jobs[index], None)
            with self._failing_alone(job):
                if isinstance(picked, Exception):
                    raise picked
                scored = None
                ends_turn = job.is_turn and picked in job.assets.end_ids
                if job.top_logprobs is not None and not ends_turn:
                    [scored] = score(logits[row : row + 1], [picked], job.top_logprobs)
                token = Token(job.reply.add(picked), job.reply.finish_reason, scored)
                if token.finish_reason:
                    self.finish(job, token)
                else:
                    job.send(token)
        for job in (job for job in jobs if job.lookup.draft):
            self._caches.truncate(self._jobs.index(job), job.lookup.settled)

    @contextmanager
    def _failing_alone(self, job: Continuation) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            self.finish(job, ApiError(400, str(error), param=error.key))
        except (FloatingPointError, ValueError) as error:
            self._caches.truncate(self._jobs.index(job), 0)  # Its keys may not be finite.
            self.fail([job], error)

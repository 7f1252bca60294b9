"""Prompts: each model replies, and is also asked how likely it finds the rows' own replies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.evaluation import Evaluation
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.results import Mean, Place, Results, Row, Total, units_of
from wenxin_appzoo.comparing.scorers import TOTAL, usual_scorers
from wenxin_appzoo.comparing.texts import bits_per_byte
from wenxin_appzoo.data.continuations import Continuation
from wenxin_appzoo.data.conversations.answered import AnsweredReader
from wenxin_appzoo.data.conversations.layout import scored_part
from wenxin_appzoo.data.conversations.prompts import records_in
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.data.options import ConversationConfig, SftReaderOptions
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.evaluation.completion import Completion

_ROWS_AT_ONCE_WITH_IMAGES = 16


class ReplyEvaluation(Evaluation):
    kind = "generated replies"

    def __init__(
        self, candidate: Candidate, request: Request, path: str, keys: Mapping[str, Any]
    ) -> None:
        super().__init__(candidate, request)
        keys = {"max_seq_len": self.assets.max_positions, **keys}
        config = request.reader_config(ConversationConfig, path, keys)
        self._reader = AnsweredReader(SftReaderOptions(type="GrpoReader", config=config))
        self._prompts = self._reader.load(self.assets)
        self._scorers = request.scorers or usual_scorers()
        self._records: dict[Place, tuple[int, Record, Completion]] = {}
        used = zip(self._used_records(self._reader), records_in(self._prompts), strict=True)
        for index, ((place, record), fields) in enumerate(used):
            row = Completion(text="", **fields)
            if request.scorers:
                request.scorers.check(row)
            elif row.reference is None:
                self.left_out[place] = "it has no reference to score a reply against"
                continue
            self._records[place] = index, record, row
            self.rows[place] = Row(_shown(row), self._reader.input_texts(record))
        if not self.rows:
            raise UserError(
                f"{path} has prompts without references, so nothing says which reply is better. "
                "Give each row its reply as 'output', or name a scorer that needs none, as in "
                """--scorer '{"type": "Regex", "pattern": "^Answer:"}'."""
            )

    def score(self, loaded: Loaded, places: Sequence[Place]) -> Results:
        from wenxin_appzoo.inference.generation.completions import completions_of

        indices, records, _ = zip(*(self._records[place] for place in places), strict=True)
        prompts, inference = self._prompts.take(np.array(indices)), loaded.inference
        replies = inference.replies(prompts, inference.options.generation, show_bar=True)
        completions = completions_of(prompts, replies, self.assets)
        scores: dict[str, Mean | Total] = dict(self._scores(completions))
        if not self.request.scorers:  # A scorer's reference may be an answer key, and no reply.
            references = [it.reference or "" for it in completions]
            scores.update(self._likelihoods(loaded, records, references))
        notes = []
        if cut := sum(it.truncated for it in completions):
            notes.append(
                f"{cut} of {len(replies)} replies of {self.candidate.name} were cut at a length "
                "limit. To see their ends, raise max_new_tokens."
            )
        units = units_of((self._records[it][2].prompt, self.rows[it].inputs) for it in places)
        return Results(scores, [{"reply": it.text} for it in completions], units=units, notes=notes)

    def _scores(self, completions: Sequence[Completion]) -> Iterator[tuple[str, Mean]]:
        table, scorers = self._scorers.score(completions), self._scorers.by_name
        if rewards := self.request.rewards:
            yield TOTAL, Mean(self._scorers.total(table, rewards))
        for (name, scorer), values in zip(scorers.items(), table.T, strict=True):
            yield name, Mean(values, scorer.greater_is_better)

    def _likelihoods(
        self, loaded: Loaded, records: Sequence[Record], references: Sequence[str]
    ) -> Iterator[tuple[str, Mean]]:
        step = _ROWS_AT_ONCE_WITH_IMAGES if self.assets.images else len(records)
        rows: list[list[float]] = []
        for start in range(0, len(records), step):
            answered = (
                self._reader.answered_rows(it, self.assets) for it in records[start : start + step]
            )
            rows += self._log_probs(loaded, [list(map(_continuation, own)) for own in answered])
        chosen, rejected = np.array([[*row, math.nan, math.nan][:2] for row in rows]).T
        if not np.isnan(margins := chosen - rejected).all():
            yield "preference_acc", Mean(np.where(np.isnan(margins), np.nan, margins > 0))
            yield "preference_margin", Mean(margins)
        yield "bits_per_byte", bits_per_byte(chosen.tolist(), references)


def _continuation(row: Mapping[str, Any]) -> Continuation:
    example = Examples.of([row])
    ids, targets = scored_part(example)
    first, last = np.flatnonzero(targets >= 0)[[0, -1]]
    reply = (*ids[first + 1 : last + 1].tolist(), int(targets[last]))
    return Continuation(tuple(ids[: first + 1].tolist()), reply, images_of(example)[0])


def _shown(row: Completion) -> dict[str, Any]:
    def text(message: Mapping[str, Any]) -> str:
        if not isinstance(content := message.get("content") or "", list):
            return str(content)
        return " ".join(part.get("text") or f"[{part.get('type')}]" for part in content)

    turns = [f"{it['role']}: " * (len(row.prompt) > 1) + text(it) for it in row.prompt]
    return {"prompt": "\n".join(turns)} | ({"reference": row.reference} if row.reference else {})

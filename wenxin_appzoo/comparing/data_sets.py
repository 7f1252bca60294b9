"""One `--data`: its kind, and the rows of it that every model can take."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.choices import ChoiceEvaluation
from wenxin_appzoo.comparing.pairing import Json, Pairing
from wenxin_appzoo.comparing.replies import ReplyEvaluation
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.results import Place, Results
from wenxin_appzoo.comparing.runs import file_keys
from wenxin_appzoo.comparing.tasks import TaskEvaluation
from wenxin_appzoo.comparing.texts import TextEvaluation
from wenxin_appzoo.data.choices.files import is_multiple_choice
from wenxin_appzoo.data.conversations.keys import plain
from wenxin_appzoo.data.conversations.names import (
    DIALOGUE_KEYS,
    KNOWN_KEYS,
    QUESTION_KEYS,
    with_usual_names,
)
from wenxin_appzoo.data.corpora.indexed import indexed_prefixes
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.data.tables import data_files, is_plain_text, read_objects

# These make a row's prompt, so a base model must be given what the tuned one was.
_PROMPT_KEYS = ("source_columns", "newline_before_input", "text_key")
_ROWS_SAMPLED, _REASONS_TOLD = 20, 5


class DataSet:
    def __init__(self, path: str, candidates: Sequence[Candidate], request: Request) -> None:
        self.path, self._candidates = path, candidates
        keys = file_keys([run for it in candidates for run in it.runs], path)
        if candidates[0].generates:
            keys = _prompt_keys(candidates) | keys
        self.type = _type_of(path, request, keys) if candidates[0].generates else TaskEvaluation
        own_keys = [file_keys(it.runs, path) for it in candidates]
        self._columns = [
            it.get("columns") or {} for it in own_keys if it and "columns" not in request.reader
        ]
        self._evaluations = [
            self.type(it, request, path, keys | own)
            for it, own in zip(candidates, own_keys, strict=True)
        ]
        self._left_out: dict[Place, str] = {}
        for own in reversed(self._evaluations):
            for place, reason in own.left_out.items():
                is_of_all = all(it.left_out.get(place) == reason for it in self._evaluations)
                self._left_out[place] = (
                    reason if is_of_all else f"for {own.candidate.name}, {reason}"
                )
        self.rows = dict(self._evaluations[0].rows)
        for own in self._evaluations:
            unpaired = (own.rows.keys() ^ self._evaluations[0].rows.keys()) - self._left_out.keys()
            self._left_out |= dict.fromkeys(
                unpaired, "the models' readers divide the file otherwise"
            )
        self._leave_out({})
        self._seen: list[set[Place]] = []
        self._results: list[Results] = []
        self._unsampled = 0

    def choose_rows(self, seen: Sequence[set[Place]], request: Request) -> None:
        """`seen` has the rows that each model was trained on."""
        self._seen = list(seen)
        for candidate, own in zip(self._candidates, seen, strict=True) if request.skip_seen else ():
            reason = f"it was in the training data of {candidate.name}"
            self._leave_out(dict.fromkeys(own & self.rows.keys(), reason))
        if request.max_rows and len(places := list(self.rows)) > request.max_rows:
            drawn = np.random.default_rng(0).choice(len(places), request.max_rows, replace=False)
            self._unsampled = len(places)
            self.rows = {places[it]: self.rows[places[it]] for it in sorted(drawn)}

    def score(self, model: int, loaded: Loaded) -> None:
        self._results.append(results := self._evaluations[model].score(loaded, list(self.rows)))
        if not results.scores.keys() & self._results[0].scores.keys():
            first, own = (self._candidates[it].name for it in (0, model))
            raise UserError(
                f"{self.path}: {first} is scored by {', '.join(self._results[0].scores)}, and "
                f"{own} by {', '.join(results.scores)}, so they share no score. Compare models of "
                "one task."
            )

    def report(self) -> Json:
        pairing = self._pairing()
        scores = pairing.scores()
        return {
            "path": self.path,
            "kind": " and ".join(dict.fromkeys(it.kind for it in self._evaluations)),
            "rows": len(self.rows),
            "scores": scores,
            "by_file": pairing.by_file(),
            "left_out": [
                {"place": str(it), "reason": self._left_out[it]} for it in sorted(self._left_out)
            ],
            "in_training_data": [len(own & self.rows.keys()) for own in self._seen],
            "warnings": list(dict.fromkeys(self._warnings())),
            "notes": list(dict.fromkeys(self._notes(scores))),
            "changes": list(pairing.changes(self._seen)),
        }

    def each_row(self) -> Iterator[Json]:
        pairing, models = self._pairing(), range(len(self._candidates))
        return (pairing.row(index, self._seen, models) for index in range(len(self.rows)))

    def _pairing(self) -> Pairing:
        return Pairing([it.name for it in self._candidates], self.rows, self._results)

    def _leave_out(self, reasons: Mapping[Place, str]) -> None:
        self._left_out |= reasons
        self.rows = {place: row for place, row in self.rows.items() if place not in self._left_out}
        if not self.rows:
            raise UserError(
                "\n".join([f"{self.path}: no row is left to compare on.", *self._omissions()])
            )

    def _omissions(self) -> Iterator[str]:
        """Reasons that differ only in their numbers are told once."""
        alike = defaultdict(list)
        for place in sorted(self._left_out):
            alike[re.sub(r"\b[0-9]+ tokens|'.*'", "", self._left_out[place])].append(place)
        for first, *others in islice(alike.values(), _REASONS_TOLD):
            more = f" and {len(others)} like it" * bool(others)
            yield f"Left out for all models: {first}{more}: {self._left_out[first]}."
        if rest := sum(map(len, islice(alike.values(), _REASONS_TOLD, None))):
            yield f"Left out for other reasons: {rest} row(s), which --json lists."

    def _warnings(self) -> Iterator[str]:
        for candidate, own in zip(self._candidates, self._seen, strict=True):
            if places := sorted(own & self.rows.keys()):
                yield (
                    f"{len(places)} of these {len(self.rows)} rows were in the training data of "
                    f"{candidate.name}, so its scores may be too good. The first is {places[0]}. "
                    "To leave them out, add --skip-seen."
                )
        if any(it != self._columns[0] for it in self._columns):
            each = "; ".join(map(str, self._columns))
            yield f"Each run reads this by its own columns: {each}. Or give one config.columns."
        tokenizers = {it.prediction.assets.tokenizer.fingerprint for it in self._candidates}
        if self._candidates[0].only_pretrains and len(tokenizers) > 1:
            yield "The tokenizers differ, so the models are not asked for the same tokens."
        if len({it.task for it in self._results}) > 1:
            yield "These models do different tasks, so a score may not mean the same for each."

    def _notes(self, scores: Json) -> Iterator[str]:
        yield from self._omissions()
        if self._unsampled:
            yield f"These rows were drawn at random from {self._unsampled}."
        fewer = defaultdict(list)
        for name, score in scores.items():
            fewer[score["rows"]].append(name)
        for rows, names in fewer.items():
            if rows < len(self.rows):
                yield (
                    f"{', '.join(names)}: of {rows} row(s). The other {len(self.rows) - rows} have "
                    "no such score from some model, and count for none."
                )
        for candidate, results in zip(self._candidates, self._results, strict=True):
            yield from results.notes
            if candidate.was_chosen_on(self.path):
                yield f"These rows chose {candidate.name}'s checkpoint, which flatters it a little."


def _prompt_keys(candidates: Sequence[Candidate]) -> Json:
    configs = [
        it.prediction.saved.described.reader.get("config", {}) for it in reversed(candidates)
    ]
    return {key: it[key] for it in configs for key in _PROMPT_KEYS if it.get(key) is not None}


def _type_of(path: str, request: Request, keys: Mapping[str, Any]) -> Any:
    """For language models, by the columns of the first file."""
    if indexed_prefixes(path):
        raise UserError(
            f"{path} holds the tokens of one tokenizer. Name the text that it was made of."
        )
    file, config = data_files(path)[0], request.reader_config(ReaderConfig, path, keys)
    keys = {**keys, **request.reader}
    if keys.get("columns"):
        return ReplyEvaluation
    if is_multiple_choice(file, config):
        return ChoiceEvaluation
    if is_plain_text(file, config):
        return ReplyEvaluation if request.scorers and len(request.data) == 1 else TextEvaluation
    text_key = keys.get("text_key", "text")
    rows = islice(read_objects(file, config, known=[text_key, *KNOWN_KEYS]), _ROWS_SAMPLED)
    names = with_usual_names({plain(key): True for row in rows for key in row.cells}).keys()
    is_text = plain(text_key) in names and names.isdisjoint([*DIALOGUE_KEYS, *QUESTION_KEYS])
    return TextEvaluation if is_text else ReplyEvaluation

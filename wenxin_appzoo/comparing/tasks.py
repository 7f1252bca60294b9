"""Any model that does not generate, on the rows of its own Reader and by its own metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise, starmap
from typing import Any

import numpy as np

from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import READERS
from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.evaluation import Evaluation
from wenxin_appzoo.comparing.request import Request, keys_of
from wenxin_appzoo.comparing.results import Place, Results, Row
from wenxin_appzoo.data.conversations.answered import AnsweredReader
from wenxin_appzoo.data.conversations.readers import ConversationReader
from wenxin_appzoo.data.options import ReaderOptions


class TaskEvaluation(Evaluation):
    def __init__(
        self, candidate: Candidate, request: Request, path: str, keys: Mapping[str, Any]
    ) -> None:
        super().__init__(candidate, request)
        described = candidate.prediction.saved.described
        self.kind = described.model["type"]
        block, own = described.reader, keys_of(candidate.prediction.reader.options.config)
        config = block.get("config", {}) | {key: keys[key] for key in own & keys.keys()}
        config |= {**request.reader, "data_path": path}
        options = checked(ReaderOptions, block | {"config": config}, candidate.name)
        self._reader = reader = READERS.find(options.type)(options, "dev_reader")
        self._examples = reader.load(self.assets)
        self.assets.require_fit(self._examples)
        texts = AnsweredReader(options) if isinstance(reader, ConversationReader) else reader
        for place, record in self._used_records(reader):
            shown = {
                str(key): it for key, it in record.values.items() if it is not None and it != []
            }
            self.rows[place] = Row(shown, texts.input_texts(record))
        # A Reader that splits a long row into several examples gives its record for each.
        counts = [len(list(own)) for _, own in groupby(list(reader.used_records()), id)]
        if (len(counts), sum(counts)) != (len(self.rows), len(self._examples.from_data_path)):
            raise UserError(
                f"{path}: {options.type} makes {len(self._examples)} examples of {len(self.rows)} "
                "rows, and its used_records does not say of which. Use `wenxin eval`."
            )
        spans = starmap(range, pairwise(accumulate(counts, initial=0)))
        self._examples_at = dict(zip(self.rows, spans, strict=True))

    def score(self, loaded: Loaded, places: Sequence[Place]) -> Results:
        from wenxin_appzoo.comparing.observing import observe

        own = [self._examples_at[place] for place in places]
        beside = range(len(self._examples.from_data_path), len(self._examples))
        examples = self._examples.take(np.array([*chain(*own), *beside]))
        results = observe(self.candidate, loaded, examples, list(map(len, own)))
        if cut := self._reader.report.truncated:
            note = f"{self.candidate.name} reads only a part of {cut} row(s), which are too long."
            return replace(results, notes=[note])
        return results

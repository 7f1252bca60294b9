"""Plain text, in bits per byte: unlike a perplexity, that does not depend on the tokenizer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.evaluation import Evaluation
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.results import Mean, Place, Results, Row, places_of
from wenxin_appzoo.data.continuations import windows
from wenxin_appzoo.data.corpora.documents import document_rows, texts_of
from wenxin_appzoo.data.options import PretrainConfig
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.data.tables import data_files


class TextEvaluation(Evaluation):
    kind = "plain text"

    def __init__(
        self, candidate: Candidate, request: Request, path: str, keys: Mapping[str, Any]
    ) -> None:
        super().__init__(candidate, request)
        config, report = request.reader_config(PretrainConfig, path, keys), DataReport()
        self._window, key = min(config.row_limit, self.assets.max_positions), [config.text_key]
        rows = [
            (file, row) for file in data_files(path) for row in document_rows(file, config, key)
        ]
        for place, (_, row) in zip(
            places_of((file, it.line) for file, it in rows), rows, strict=True
        ):
            try:
                if row.fault:
                    raise ValueError(row.fault)
                if (text := "".join(texts_of(row.cells, key)[0])).strip():
                    self.rows[place] = Row({"text": text}, [text])
                else:
                    self.left_out[place] = "the text is empty"
            except ValueError as error:
                report.skip(
                    len(self.rows) + report.skipped, place.file, place.line, str(error), bad=True
                )
        report.used = len(self.rows)
        report.check_rows("dev_reader", config, predicting=False)
        self._note_skipped(report)

    def score(self, loaded: Loaded, places: Sequence[Place]) -> Results:
        texts = [self.rows[place].inputs[0] for place in places]
        parts = [list(windows(text, self.assets.tokenizer, self._window)) for text in texts]
        log_probs = list(map(sum, self._log_probs(loaded, parts)))
        outputs = [{"log_likelihood": it} for it in log_probs]
        return Results({"bits_per_byte": bits_per_byte(log_probs, texts)}, outputs)


def bits_per_byte(log_probs: Sequence[float], texts: Sequence[str]) -> Mean:
    sizes = np.array([len(text.encode(errors="replace")) for text in texts], float)
    return Mean(-np.array(log_probs, float) / math.log(2), False, sizes)

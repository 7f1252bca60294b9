"""One model's view of one data set. Each kind of data has a subclass."""

import math
from collections.abc import Iterator, Sequence

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.results import Place, Results, Row, places_of
from wenxin_appzoo.data.continuations import Continuation
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.data.report import DataReport


class Evaluation:
    """The constructor reads and checks the rows, without Paddle."""

    kind: str  # For people.

    def __init__(self, candidate: Candidate, request: Request) -> None:
        self.candidate, self.request = candidate, request
        self.assets = candidate.prediction.assets
        self.rows: dict[Place, Row] = {}
        self.left_out: dict[Place, str] = {}  # With the reason.

    def score(self, loaded: Loaded, places: Sequence[Place]) -> Results:
        """Of these of its `rows`, in this order."""
        raise NotImplementedError

    def _used_records(self, reader: Reader) -> Iterator[tuple[Place, Record]]:
        """After `load`, one for each example. The others are noted as left out."""
        records = list(reader.records())
        reasons = {row["row"]: row["reason"] for row in reader.report.skipped_rows}
        for row, place in enumerate(places_of((it.path, it.line) for it in records)):
            if row in reasons:
                self.left_out[place] = reasons[row]
            else:
                yield place, records[row]

    def _note_skipped(self, report: DataReport) -> None:
        for row in report.skipped_rows:
            self.left_out[Place(row["file"], row["line"], -1 - row["row"])] = row["reason"]

    def _log_probs(
        self, loaded: Loaded, rows: Sequence[Sequence[Continuation]]
    ) -> list[list[float]]:
        from wenxin_appzoo.inference.generation.likelihood import log_likelihoods

        wanted = [each for row in rows for each in row]
        found = iter(log_likelihoods(loaded.inference.runtime, wanted, self.request.batch_size))
        log_probs = [[next(found).log_prob for _ in row] for row in rows]
        if not all(math.isfinite(it) for row in log_probs for it in row):
            raise UserError(
                f"{self.candidate.name} gives probabilities that are not numbers. Its weights are "
                "damaged, or overflow: try inference.dtype=fp32."
            )
        return log_probs

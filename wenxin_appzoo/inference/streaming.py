"""Predicting any number of rows in bounded memory, and saving as it goes.

Rows are batched by length within chunks of a fixed size. So a batch's rows depend only on the
input, and not on when a run was resumed or on how many ranks it has.
"""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.spool import Spool
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference.progress import Predictions, Progress

if TYPE_CHECKING:
    from wenxin_appzoo.inference.inference import Inference
    from wenxin_appzoo.parallel.ranks import Ranks

CHUNK_ROWS = 4096
SAVE_SECONDS = 1
_SAVE_SECONDS_OF_REPLICAS = 30  # At each save, they wait for the slowest.
_LINE_SECONDS = 30


def predict_all(
    inference: "Inference", examples: Examples, ranks: "Ranks", progress: Progress | None
) -> Spool[dict[str, Any]]:
    """In order. Only the first rank has a `progress`, and only it gets the predictions."""
    names = [f"{n} {chunk.fingerprint()}" for n, chunk in enumerate(examples.chunks(CHUNK_ROWS))]
    if any(theirs != names for theirs in ranks.gather(names)):
        raise UserError("The ranks read different rows. Give each the same, finished input.")
    kept = sum(len(progress.of(name)) for name in names) if progress else 0
    if progress and progress.has_predictions:
        log.info(f"Resuming from {progress.path}: {kept} of {len(examples)} rows are predicted.")
    elif progress:
        log.info(f"Saving to {progress.path} as it goes. If this is stopped, add --resume.")
    predictions: Spool[dict[str, Any]] = Spool()
    with _Bar(kept, len(examples), ranks.is_main) as bar:
        for name, chunk in zip(names, examples.chunks(CHUNK_ROWS), strict=True):
            found = progress.of(name) if progress else {}
            for more in _predict_rest(inference, chunk, ranks.gather(list(found))[0], ranks):
                found |= more
                if progress:
                    progress.add(name, more)
                bar.advance(len(more))
            if progress:
                predictions.add([found[row] for row in range(len(chunk))])
    return predictions


def _predict_rest(
    inference: "Inference", chunk: Examples, done: list[int], ranks: "Ranks"
) -> Iterator[Predictions]:
    """The rows that are not `done`: what all ranks have predicted, at each time to save."""
    wanted = np.ones(len(chunk), bool)
    wanted[done] = False
    batches = [rows[wanted[rows]] for rows in inference.batches(chunk) if wanted[rows].any()]
    own, left = iter(batches[ranks.dp_rank :: ranks.dp_size]), int(wanted.sum())
    while left:
        deadline = time.monotonic() + (
            _SAVE_SECONDS_OF_REPLICAS if ranks.dp_size > 1 else SAVE_SECONDS
        )
        share: Predictions = {}
        for rows in own:
            share.update(zip(rows.tolist(), inference.run(chunk.take(rows), False), strict=True))
            if any(ranks.agreed([time.monotonic() >= deadline])):
                break
        shares = ranks.gather(share if ranks.leads_stage else {})
        found = {row: it for each in shares for row, it in each.items()}
        left -= len(found)
        yield found


class _Bar(tqdm):
    """Off a terminal, a plain line now and then."""

    def __init__(self, done: int, total: int, shown: bool) -> None:
        hidden = not (shown and sys.stderr.isatty())
        super().__init__(initial=done, total=total, unit="row", disable=hidden)
        self._first = self._done = done
        self._began = self._last_line = time.monotonic()

    def advance(self, rows: int) -> None:
        self.update(rows)
        self._done, now = self._done + rows, time.monotonic()
        if self.disable and now - self._last_line >= _LINE_SECONDS:
            rate = (self._done - self._first) / (now - self._began)
            left = self.format_interval((self.total - self._done) / rate)
            log.info(f"Predicted {self._done}/{self.total} rows:  {rate:.1f} a second, {left} left")
            self._last_line = now

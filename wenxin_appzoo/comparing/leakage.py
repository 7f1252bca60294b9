"""Which of the scored rows were in a model's training data."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from wenxin_appzoo.checkpoints.run_layout import RESOLVED_CONFIG
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import READERS
from wenxin_appzoo.comparing.candidates import Candidate
from wenxin_appzoo.comparing.results import Place, Row
from wenxin_appzoo.comparing.runs import Run
from wenxin_appzoo.data.conversations.answered import AnsweredReader
from wenxin_appzoo.data.conversations.readers import ConversationReader
from wenxin_appzoo.data.corpora.indexed import indexed_prefixes
from wenxin_appzoo.data.labels import label_key
from wenxin_appzoo.data.options import ReaderOptions
from wenxin_appzoo.data.tables import data_exists, data_files

_UNCHECKED = "Whether it was trained on these rows is not known."
_HEADING = re.compile(r"^(question|q|问题|题目|[0-9]+)[:.、]")


class Leakage:
    """Rows are the same if their inputs are, but for case, width and spacing.

    A multiple-choice question may be anywhere in a row that has its choices too.
    """

    def __init__(self, data: Sequence[Mapping[Place, Row]]) -> None:
        self._by_inputs: dict[tuple[str, ...], set[Place]] = defaultdict(set)
        self._by_first_line: dict[str, list[tuple[Place, list[str]]]] = defaultdict(list)
        for place, row in (item for rows in data for item in rows.items()):
            if row.choices:
                parts = list(map(_bare, [*row.inputs, *row.choices]))
                self._by_first_line[_lines(row.inputs)[0]].append((place, parts))
            else:
                self._by_inputs[tuple(map(_bare, row.inputs))].add(place)
        self._of_run: dict[Run, tuple[set[Place], list[str]]] = {}

    def of(self, candidate: Candidate) -> tuple[set[Place], list[str]]:
        """The rows, and what limits the search for them."""
        manifest = candidate.prediction.saved.manifest
        if not candidate.runs and ((manifest and manifest.step) or candidate.prediction.saved.base):
            return set(), [f"{candidate.name} is not in its run's folder. {_UNCHECKED}"]
        for run in candidate.runs:
            if run not in self._of_run:
                self._of_run[run] = self._search(run, candidate)
        found = [self._of_run[run] for run in candidate.runs]
        return {it for places, _ in found for it in places}, [it for _, own in found for it in own]

    def _search(self, run: Run, candidate: Candidate) -> tuple[set[Place], list[str]]:
        found: set[Place] = set()
        try:
            reader, rows = _train_reader(run), 0
            for inputs in _inputs(reader, candidate):
                # Each earlier exchange of a dialogue was learned too.
                first = 1 if isinstance(reader, ConversationReader) else len(inputs)
                for stop in range(first, len(inputs) + 1):
                    found.update(self._matches(inputs[:stop]))
                rows += 1
        except (UserError, OSError) as error:
            reason = str(error).partition("\n")[0].rstrip(".:")
            return found, [
                f"The training data of {run.folder} cannot be read: {reason}. {_UNCHECKED}"
            ]
        return found, list(_cautions(run, reader, rows))

    def _matches(self, inputs: Sequence[str]) -> Iterator[Place]:
        bare = tuple(map(_bare, inputs))
        yield from self._by_inputs.get(bare, ()) if any(bare) else ()
        for line in _lines(inputs) if self._by_first_line else ():
            for place, parts in self._by_first_line.get(line, ()):
                if all(part in "".join(bare) for part in parts):
                    yield place


def _train_reader(run: Run) -> Any:
    if not (block := run.reader("train_reader")):
        raise UserError(f"its {RESOLVED_CONFIG} names none")
    if block.get("type") not in READERS.names:
        raise UserError(
            f"the reader {block.get('type')!r} is your own; name its module in --imports"
        )
    options = checked(ReaderOptions, block, str(run.folder / RESOLVED_CONFIG))
    for path in options.config.paths():
        if not data_exists(path):
            raise UserError(f"{path} is not there")
        if indexed_prefixes(path):
            raise UserError(f"{path} holds only tokens")
    return READERS.find(options.type)(options, "train_reader")


def _inputs(reader: Any, candidate: Candidate) -> Iterator[Sequence[str]]:
    """For each row. Those that were held out as dev data were not learned from."""
    if holds_out := reader.options.config.holds_out:
        reader.load(candidate.prediction.assets)
    texts = AnsweredReader(reader.options) if isinstance(reader, ConversationReader) else reader
    for record in reader.used_records() if holds_out else reader.records():
        inputs: list[str] = []
        with suppress(ValueError):  # The run skipped it too.
            record.require_sound()
            inputs = texts.input_texts(record)
        yield inputs


def _cautions(run: Run, reader: Any, rows: int) -> Iterator[str]:
    config, began = reader.options.config, (run.folder / RESOLVED_CONFIG).stat().st_mtime
    files = (file for path in config.paths() for file in data_files(path))
    rows, risk = reader.report.read or rows, "Rows that it was trained on may be missed."
    if getattr(config, "split", None):
        yield f"{run.folder} held out a share of its corpus, which is taken for training data here."
    elif run.rows_read not in (None, rows):
        change = f"from {run.rows_read} rows to {rows}"
        yield f"The training data of {run.folder} has changed, {change}. {risk}"
    elif newer := next((it for it in files if it.stat().st_mtime > began), None):
        yield f"{newer} was written after {run.folder} began, so it may have changed. {risk}"


def _bare(text: str) -> str:
    return "".join(label_key(text).split())


def _lines(texts: Sequence[str]) -> list[str]:
    return [_HEADING.sub("", _bare(line)) for text in texts for line in text.splitlines()]

"""Files of pairs, triples, scored pairs, or queries with lists of positives and negatives."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any

from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.column_names import Holds, holds, looks_like_header, plain
from wenxin_appzoo.data.columns import Columns
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.data.retrieval.options import RetrievalConfig
from wenxin_appzoo.data.tables import Row, data_files, is_empty, read_rows

QUERY_NAMES = "query|anchor|question1?|(text|sentence)_?[1a]|问题1?|查询|问句|(句子|文本)1"
DOCUMENT_NAMES = (
    "document|doc|passage|context|answer|response|question2|(text|sentence)_?[2b]"
    "|文档|段落|答案|回答|(问题|句子|文本)2"
)
POSITIVE_NAMES = "(pos|positives?)(_(passages|texts?))?|chosen|正例|正样本"
CORPUS_COLUMN = "text_a"  # In `config.columns`, as for any texts to predict.
# The best names of each role first.
_ROLES = {
    "query": [QUERY_NAMES],
    "positive": [POSITIVE_NAMES, DOCUMENT_NAMES],
    "negative": [
        r"((hard_)?(neg|negatives?)(_(passages|texts?))?|rejected|负例|负样本|text_c)_?\d*"
    ],
    "score": [
        "score|similarity(_score)?|relevance|分数|得分|相似度|相关性",
        "label|标签|is_duplicate",
    ],
}
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?%?")
_ROWS_SAMPLED, _MOST_TITLE_ROWS = 50, 5

Roles = dict[str, list[Any]]  # For each role, the places of its columns.


class RetrievalFiles:
    """A record's values are a list of cells for each role, and under `unused` any other keys."""

    def __init__(self, config: RetrievalConfig) -> None:
        self._config, self._described = config, set[Path]()
        self._roles_of = lru_cache(maxsize=64)(self._by_name)
        of_corpus = CORPUS_COLUMN if getattr(config, "corpus_path", None) else None
        self._stated = {role: it for role, it in config.columns.items() if role != of_corpus}
        for role in self._stated.keys() - _ROLES.keys():
            raise UserError(
                f"config.columns names '{role}', but the columns are {', '.join(_ROLES)}."
                f"{did_you_mean(role, _ROLES)}"
            )

    def records(self) -> Iterator[Record]:
        for path in data_files(self._config.data_path):
            yield from self._records_in(path)

    @cached_property
    def are_scored(self) -> bool:
        """As most of the first rows are."""
        sample = [it.values for it in islice(self.records(), _ROWS_SAMPLED) if not it.fault]
        return 2 * sum(bool(values["score"]) for values in sample) > len(sample)

    def _records_in(self, path: Path) -> Iterator[Record]:
        rows = (row for row in read_rows(path, self._config) if not row.blank)
        head = list(islice(rows, _ROWS_SAMPLED))
        sound = [row for row in head if not row.fault]
        header, table = None, None
        if sound and isinstance(sound[0].cells, dict):
            self._require_stated(path, [str(key) for row in sound for key in row.cells])
        elif sound:
            header = self._header(sound)
            self._require_stated(path, (header or sound[0]).cells)
            table = self._columns(path, header, [it for it in sound if it.line > _line(header)])
        for row in chain(head, rows):
            try:
                if row.line > _line(header):
                    yield self._record(path, row, table)
            except ValueError as error:
                yield Record({}, path, row.line, fault=str(error))

    def _record(self, path: Path, row: Row, table: tuple[Roles, Columns] | None) -> Record:
        if row.fault:
            raise ValueError(row.fault)
        cells: dict[Any, Any]
        if table:
            roles, cells = table[0], table[1].pick(row)
            names = table[1].header or []
        else:  # Each object has keys of its own: one may have no negatives.
            names, cells = list(row.cells), dict(enumerate(row.cells.values()))
            roles = self._roles_of(tuple(map(str, names)))
            self._describe(path, roles, names)
        values = {role: [cells[place] for place in roles.get(role, ())] for role in _ROLES}
        used = set(chain.from_iterable(roles.values()))
        unused = [str(name) for place, name in enumerate(names) if place not in used]
        return Record(values | {"unused": unused}, path, row.line)

    def _describe(self, path: Path, roles: Roles, names: Sequence[str]) -> None:
        if path not in self._described:
            self._described.add(path)
            said = (f"{role} is {_listed(names, at, ', ')}" for role, at in roles.items())
            log.info(f"{path}: {'; '.join(said)}.")

    def _require_stated(self, path: Path, names: list[str]) -> None:
        for role, column in self._stated.items():
            if isinstance(column, str) and plain(column) not in map(plain, names):
                raise UserError(
                    f"{path}: config.columns names '{column}' for the {role}, but the first rows "
                    f"have no such column.{did_you_mean(column, names)}"
                )

    def _header(self, rows: list[Row]) -> Row | None:
        """It may lie below a title."""
        stated = {plain(it) for it in self._stated.values() if isinstance(it, str)}
        if self._config.header is False and not stated:
            return None
        for place, row in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
            names = list(map(plain, row.cells))
            is_first_of_its_width = all(above.width < row.width for above in rows[:place])
            if stated.intersection(names) or (
                is_first_of_its_width and sum(map(_is_role, names)) > 1
            ):
                return row
        first = next((row for row in rows if row.width > 1), rows[0])
        return first if self._config.header or looks_like_header(first.cells) else None

    def _columns(self, path: Path, header: Row | None, rows: list[Row]) -> tuple[Roles, Columns]:
        names = header.cells[: header.width] if header else None
        width = len(names) if names else _usual_width(rows)
        try:
            roles = self._by_name(tuple(names)) if names else self._by_position(rows, width)
        except ValueError as error:
            raise UserError(f"{path}:{(header or rows[0]).line}: {error}.") from None
        places: Any = {place: place for place in chain.from_iterable(roles.values())}
        if max(places) >= width:
            raise UserError(f"{path} has {width} column(s), fewer than config.columns needs.")
        self._describe(path, roles, names or [f"column {n + 1}" for n in range(width)])
        return roles, Columns(places, names, width)

    def _by_name(self, names: tuple[str, ...]) -> Roles:
        spelled, roles = list(map(plain, names)), {}
        for role, column in self._stated.items():
            if isinstance(column, int) and 0 < column <= len(names):
                roles[role] = [column - 1]
            elif plain(str(column)) in spelled:
                roles[role] = [spelled.index(plain(str(column)))]
            elif role != "negative":
                raise ValueError(f"'{column}' is missing")
        settled = {"score"} if {"query", "positive"} <= self._stated.keys() else set()
        for role in (role for role in _ROLES if role not in {*self._stated, *settled}):
            free = [at for at in range(len(names)) if at not in chain(*roles.values())]
            named = ([at for at in free if re.fullmatch(it, spelled[at])] for it in _ROLES[role])
            if found := next(filter(None, named), None):
                if len(found) > 1 and role != "negative":
                    raise ValueError(
                        f"{_listed(names, found, ' or ')} could be the {role}; {_remedy(names)}"
                    )
                roles[role] = found
        spare = [at for at in range(len(names)) if at not in chain(*roles.values())]
        texts = [at for at in spare if holds(names[at]) in (Holds.TEXT, Holds.UNKNOWN)]
        is_nli = "premise" in spelled  # Its labels are classes, and a contradiction is the highest.
        if not {"query", "positive"} & roles.keys() and len(texts) == 2 and not is_nli:
            roles = {"query": texts[:1], "positive": texts[1:], **roles}
        for role in ("query", "positive"):
            if role not in roles:
                raise ValueError(
                    f"there is no {role} among {', '.join(names):.200}; {_remedy(names)}"
                )
        if "negative" in roles and "score" not in self._stated:
            roles.pop("score", None)  # Such as a teacher's margin.
        return roles

    def _by_position(self, rows: list[Row], width: int) -> Roles:
        if stated := self._stated:
            if not {"query", "positive"} <= stated.keys() or min(map(int, stated.values())) < 1:
                raise ValueError(
                    "without a header, config.columns must give the number, from 1, of the "
                    "query's column and of the positive's"
                )
            return {role: [int(column) - 1] for role, column in stated.items()}
        numbers = [at for at in range(width) if _holds_numbers(rows, at)]
        if width < 2 or numbers not in ([], [2]) or (numbers and width > 3):
            raise ValueError(
                f"found {width} column(s) and no known header, but expected a query, a positive, "
                "and then any negatives or one score; set config.delimiter, or give their numbers "
                'in config.columns, as in {"query": 2, "positive": 3, "score": 1}'
            )
        rest = {"score" if numbers else "negative": list(range(2, width))} if width > 2 else {}
        return {"query": [0], "positive": [1], **rest}


def _usual_width(rows: Sequence[Row]) -> int:
    """A stray separator makes its own row a bad one, and not all the others."""
    return min(mode(len(row.cells) for row in rows), max(row.width for row in rows))


def _line(header: Row | None) -> int:
    return header.line if header else 0


def _is_role(name: str) -> bool:
    return any(re.fullmatch(it, name) for patterns in _ROLES.values() for it in patterns)


def _holds_numbers(rows: Sequence[Row], place: int) -> bool:
    cells = [cell for row in rows for cell in row.cells[place : place + 1] if not is_empty(cell)]
    return 2 * sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in cells) >= len(cells) > 0


def _listed(names: Sequence[str], places: list[int], word: str) -> str:
    return word.join(repr(names[place]) for place in places)


def _remedy(names: Sequence[str]) -> str:
    first, second = [*names, "...", "..."][:2]
    return (
        f'name them in config.columns, as in {{"query": "{first:.40}", "positive": "{second:.40}"}}'
    )

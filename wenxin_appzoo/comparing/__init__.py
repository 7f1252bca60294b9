"""`wenxin compare`: several models on the same rows, and whether their differences are clear."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.common.log import log, show_progress
from wenxin_appzoo.common.signals import stoppable
from wenxin_appzoo.comparing.candidates import find_candidates
from wenxin_appzoo.comparing.choices import ChoiceEvaluation
from wenxin_appzoo.comparing.data_sets import DataSet
from wenxin_appzoo.comparing.leakage import Leakage
from wenxin_appzoo.comparing.replies import ReplyEvaluation
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.scorers import Named, named_scorers
from wenxin_appzoo.reports.comparison import write_page

PathName = str | os.PathLike[str]


@stoppable()
def compare(
    models: Sequence[PathName],
    data: PathName | Sequence[PathName],
    *,
    scorers: Named | Sequence[Named] = (),
    shots: int = 0,
    shots_from: PathName | None = None,
    max_rows: int | None = None,
    skip_seen: bool = False,
    batch_size: int = 16,
    generation: Mapping[str, Any] | None = None,
    inference: Mapping[str, Any] | None = None,
    reader: Mapping[str, Any] | None = None,
    html: PathName | None = None,
    rows: PathName | None = None,
) -> dict[str, Any]:
    """Each model's scores on each data set, and their paired differences from the first model's.

    `generation`, `inference` and `reader` hold keys of `inference.generation`, of `inference` and
    of a reader's `config`. `html` names a page to write, and `rows` a file for every row's results.
    """
    show_progress()
    listed, rewards = named_scorers(_several(scorers))
    request = Request(
        models=list(map(os.fspath, _several(models))),
        data=list(dict.fromkeys(map(os.fspath, _several(data)))),
        scorers=listed,
        rewards=rewards,
        shots=shots,
        shots_from=os.fspath(shots_from) if shots_from else None,
        max_rows=max_rows,
        skip_seen=skip_seen,
        batch_size=batch_size,
        generation=generation or {},
        inference=inference or {},
        reader=reader or {},
        page=Path(html) if html else None,
        rows=Path(rows) if rows else None,
    )
    candidates = find_candidates(request)
    sets = [DataSet(path, candidates, request) for path in request.data]
    _require_effect(request, sets)
    seen, cautions = zip(*map(Leakage([it.rows for it in sets]).of, candidates), strict=True)
    for each in sets:
        each.choose_rows(seen, request)
    for index, candidate in enumerate(candidates):
        with candidate.loaded() as loaded:
            for each in sets:
                log.info(f"Scoring {candidate.name} on {len(each.rows)} rows of {each.path}.")
                each.score(index, loaded)
    result = {
        "models": request.models,
        "data": [each.report() for each in sets],
        "warnings": list(dict.fromkeys(it for own in cautions for it in own)),
    }
    if request.page:
        write_page(request.page, result)
    if request.rows:
        with atomic_text(request.rows) as file:
            for row in (row for each in sets for row in each.each_row()):
                file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
    return result


def _several(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike | Mapping) else list(given)


def _require_effect(request: Request, sets: Sequence[DataSet]) -> None:
    types = {it.type for it in sets}
    if request.shots and ChoiceEvaluation not in types:
        raise UserError("--shots is for multiple choice, and no --data has those columns. Drop it.")
    for key in ["--scorer"] * bool(request.scorers) + list(request.generation):
        if ReplyEvaluation not in types:
            raise UserError(f"{key} is for generated replies, and no --data has prompts. Drop it.")

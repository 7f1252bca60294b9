"""The files that a sweep ends with."""

import json
from itertools import count
from pathlib import Path

from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.common.log import log
from wenxin_appzoo.sweep.ranking import Ranking

BEST_CONFIG = "best.json"


def write_results(folder: Path, ranking: Ranking) -> None:
    """Earlier files that differ are moved aside: the user may have edited them."""
    texts = {"ranking.txt": ranking.table(), "ranking.json": _json(ranking.to_json())}
    if ranking.winner:
        texts[BEST_CONFIG] = _json(ranking.winner.whole)
    earlier = [folder / name for name in {*texts, BEST_CONFIG} if (folder / name).exists()]
    if any(path.read_bytes() != texts.get(path.name, "").encode() for path in earlier):
        places = (folder / "previous" / str(number) for number in count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for path in earlier:
            path.rename(place / path.name)
        log.info(f"The earlier ranking and winner were moved to {place}.")
    for name, text in texts.items():
        with atomic_text(folder / name) as file:
            file.write(text)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"

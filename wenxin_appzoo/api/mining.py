"""`wenxin mine`: hard negatives, which the present model finds near a query."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.api import ModelName
from wenxin_appzoo.api.prediction import Prediction, prepare_model
from wenxin_appzoo.common.config.block import Origin, adopt
from wenxin_appzoo.common.config.sources import COMMAND_LINE
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_text, why_unwritable
from wenxin_appzoo.common.log import log, show_progress
from wenxin_appzoo.common.signals import stoppable
from wenxin_appzoo.data.options import BATCHING_KEYS, LOCAL_KEYS, ReaderOptions
from wenxin_appzoo.data.retrieval.readers import CorpusReader, EmbeddingReader
from wenxin_appzoo.data.retrieval.rows import Group, identity, is_scored
from wenxin_appzoo.data.tables import data_exists
from wenxin_appzoo.evaluation.retrieval import similarities, unit

USUAL_NEGATIVES, USUAL_MARGIN = 5, 0.05
_BATCH_SIZE = 32
_NOT_READ = ("data_path", "corpus_path", "max_negatives", "validation_split", "fold")


@stoppable()
def mine(
    model: ModelName,
    data: ModelName,
    to: ModelName,
    *,
    corpus: ModelName | None = None,
    negatives: int = USUAL_NEGATIVES,
    margin: float = USUAL_MARGIN,
    skip: int = 0,
    reader: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write `data` as `query`, `pos` and `neg`, with so many more negatives in each row.

    They come from its own documents and from `corpus`. One whose score is within `margin` of the
    query's weakest positive, as a share of that, is likely a positive too, and is passed over. So
    are the `skip` nearest of the rest. `reader` has keys of a reader's config.
    """
    show_progress()
    _check(target := Path(to), [data, corpus or data], negatives, margin, skip)
    if idle := sorted({*BATCHING_KEYS, *_NOT_READ} & set(reader or ())):
        raise UserError(f"{idle[0]} does nothing in mining. See `wenxin mine --help`.")
    of_texts = {key: it for key, it in (reader or {}).items() if key not in LOCAL_KEYS}
    prediction = prepare_model(os.fspath(model), _BATCH_SIZE, {}, reader=of_texts)
    if not isinstance(prediction.reader, EmbeddingReader):
        raise UserError(f"{model} is no embedding model. Train an Embedding, or name another.")
    groups, documents = _read(prediction, os.fspath(data), corpus, reader or {})
    queries, wanted = _distinct(group.query for group in groups), defaultdict[int, set[int]](set)
    places = {key: place for place, key in enumerate(documents)}
    for group in groups:
        wanted[identity(group.query)] |= {places[identity(text)] for text in group.positives}

    embedder: Any = prediction.start()
    log.info(f"Embedding {len(queries)} queries and {len(documents)} documents.")
    is_cosine, texts = embedder.model_settings["similarity"] != "dot", list(documents.values())
    asked, known = (
        (unit if is_cosine else np.asarray)(embedder.encode(each, prompt_name=role))
        for role, each in (("query", list(queries.values())), ("document", texts))
    )
    counts, nearest = Counter[str](), {}
    depth = skip + negatives + max(len(group.negatives) for group in groups)
    for key, scores in zip(queries, similarities(asked, known), strict=True):
        weakest = scores[list(wanted[key])].min()
        is_open = np.ones(len(scores), bool)
        is_open[list(wanted[key])] = is_open[places.get(key, [])] = False
        too_near = is_open & (scores >= weakest - margin * abs(weakest))
        counts["passed_over"] += int(too_near.sum())
        nearest[key] = _highest(scores, np.flatnonzero(is_open & ~too_near), depth)[skip:]

    with atomic_text(target) as file:
        for group in groups:
            had = set(map(identity, group.negatives))
            found = (texts[place] for place in nearest[identity(group.query)])
            new = [text for text in found if identity(text) not in had][:negatives]
            counts.update(negatives=len(new), short_rows=len(new) < negatives)
            row = {"query": group.query, "pos": group.positives, "neg": group.negatives + new}
            print(json.dumps(row, ensure_ascii=False), file=file)
    if short := counts["short_rows"]:
        log.warning(f"{short} row(s) got fewer than {negatives} negatives. Give a larger --corpus.")
    return {"path": str(target), "rows": len(groups), "documents": len(documents), **counts}


def _check(to: Path, inputs: list[ModelName], negatives: int, margin: float, skip: int) -> None:
    if negatives < 1 or skip < 0 or not margin < 1:
        raise UserError("--negatives must be at least 1, --skip at least 0, and --margin below 1.")
    if missing := [path for path in inputs if not data_exists(str(path))]:
        raise UserError(f"'{missing[0]}' does not exist.")
    if to.exists() or to.suffix.lower() != ".jsonl":
        raise UserError(f"{to}: name a new file that ends in .jsonl.")
    if why := why_unwritable(to.parent):
        raise UserError(f"{why} Choose another place.")


def _read(
    prediction: Prediction, data: str, corpus: ModelName | None, stated: Mapping[str, Any]
) -> tuple[list[Group], dict[int, str]]:
    """The rows, and every document by its identity."""
    paths = {"data_path": data, "corpus_path": corpus}
    block = adopt({"config": {**stated, **paths}}, Origin(COMMAND_LINE))
    block.fill_from(adopt(prediction.saved.described.reader, Origin("the saved model")))
    reader = EmbeddingReader(checked(ReaderOptions, block), "data")
    if is_scored(reader.load(prediction.assets)):
        raise UserError(f"{data} holds scored pairs. Mining needs queries with their positives.")
    groups = list(reader.groups())
    documents = [text for group in groups for text in group.documents]
    if corpus:
        (others := CorpusReader.beside(reader, os.fspath(corpus))).load(prediction.assets)
        documents += others.documents()
    return groups, _distinct(documents)


def _distinct(texts: Iterable[str]) -> dict[int, str]:
    return {identity(text): text for text in texts}


def _highest(scores: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    if len(among) > count:
        among = np.sort(among[np.argpartition(-scores[among], count)[:count]])
    return among[np.argsort(-scores[among], kind="stable")]

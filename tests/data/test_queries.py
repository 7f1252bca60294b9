"""The files of embedding models and rerankers, as people save them."""

import csv
import json

import pandas as pd
import pytest

import wenxin_appzoo as wenxin
from tests.retrieval import groups, retrieval_config, scored_pairs
from tests.support import shared, write
from tests.zoo import write_lines
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config

pytestmark = pytest.mark.usefixtures("here")
ROWS = groups(4, 2)
FLAT = [[row["query"], *row["pos"], *row["neg"]] for row in ROWS]
SCORED = [list(row.values()) for row in scored_pairs(6)]


@pytest.fixture
def load(encoder):
    def load(path, kind="Embedding", **reader):
        config = load_config(retrieval_config(kind, encoder, path, **reader), (), "check")
        inputs = find_inputs(config, resume=False)
        return inputs.first_reader.load(inputs.assets), inputs.first_reader.report

    return load


def table(name, rows, delimiter=","):
    with write(name, "").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return name


def frame(name):
    rows = pd.DataFrame(ROWS)
    getattr(rows, "to_" + name.partition(".")[2].replace("xlsx", "excel"))(name)
    return name


def passages(texts):
    return [{"docid": "1", "title": "", "text": text} for text in texts]


WITH_NEGATIVES = {
    "no header": lambda: write("a.tsv", FLAT),
    "numbered": lambda: table("a.csv", [["Anchor", "Positive", "negative_1", "Negative 2"], *FLAT]),
    "reordered, with an id": lambda: table(
        "a.csv",
        [["neg1", "neg2", "id", "正例", "问题"], *([*r[2:], 7, r[1], r[0]] for r in FLAT)],
        ";",
    ),
    "a title and gaps": lambda: table(
        "a.csv",
        [["March export"], [], ["query", "pos", "neg", "neg"], *FLAT[:2], [""] * 4, *FLAT[2:]],
    ),
    "lists in a CSV": lambda: frame("a.csv"),
    "lists in a sheet": lambda: frame("a.xlsx"),
    "Parquet": lambda: frame("a.parquet"),
    "one array": lambda: write("a.json", json.dumps(ROWS, indent=1)),
    "Tevatron's": lambda: write_lines(
        "a.jsonl",
        [
            {"query": it["query"], "positive_passages": passages(it["pos"])}
            | {"negative_passages": passages(it["neg"])}
            for it in ROWS
        ],
    ),
}


@pytest.mark.parametrize("case", WITH_NEGATIVES)
def test_each_layout_gives_the_rows_of_bges(load, case):
    expected = load(write_lines("bge.jsonl", ROWS))[0]
    assert expected["roles"].tolist() == [0, 1, 2, 2] * 4
    assert load(WITH_NEGATIVES[case]())[0].fingerprint() == expected.fingerprint()


@pytest.mark.parametrize(
    ("header", "order", "settings"),
    [
        ([], (0, 1, 2), {}),
        (["text_a", "text_b", "label"], (0, 1, 2), {}),
        (["Score", "Sentence 1", "Sentence 2"], (2, 0, 1), {}),
        (["句子1", "句子2", "相似度"], (0, 1, 2), {}),
        (
            ["gold", "b", "a"],
            (2, 1, 0),
            {"columns": {"query": "a", "positive": "b", "score": "gold"}},
        ),
        ([], (2, 0, 1), {"columns": {"query": 2, "positive": 3, "score": 1}}),
    ],
)
def test_scored_pairs_in_each_layout(load, header, order, settings):
    expected = load(write_lines("a.jsonl", scored_pairs(6)))[0]
    assert expected["score"].tolist() == pytest.approx([row[2] for row in SCORED])
    rows = [header, *([row[place] for place in order] for row in SCORED)]
    assert load(table("a.csv", rows), **settings)[0].fingerprint() == expected.fingerprint()


def test_the_case_of_bge_and_rows_of_differing_shapes(load):
    assert load(shared("cases/bge.jsonl"))[0]["roles"].tolist() == [0, 1, 2, 2] * 2
    rows = [
        {"query": "天", "pos": "地"},
        {"query": "人", "pos": ["山", "水"], "neg": "火", "type": 1},
    ]
    examples, report = load(write_lines("a.jsonl", rows))
    assert examples["roles"].tolist() == [0, 1, 0, 1, 1, 2] and report.unused_keys == ["type"]
    assert load("a.jsonl", "Reranker")[0]["roles"].tolist() == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("sound", "row", "reason"),
    [
        (ROWS, {"query": "天", "pos": [], "neg": ["地"]}, "the query has no positive"),
        (ROWS, {"query": "天", "pos": [" "]}, "the query has no positive"),
        (ROWS, {"query": "天", "neg": ["地"]}, "there is no positive among query, neg"),
        (ROWS, {"query": None, "pos": ["地"]}, "the query is empty"),
        (ROWS, {"query": "天", "pos": [["地"]]}, "the positive is not text"),
        (ROWS, {"query": "天", "pos": "地", "score": 1}, "the first rows have none"),
        (scored_pairs(3), {"text1": "天", "text2": "地", "score": "high"}, "'high', not a number"),
        (scored_pairs(3), {"text1": "天", "text2": "地", "score": "inf"}, "'inf', not a number"),
        (scored_pairs(3), {"text1": "天", "text2": "地"}, "the score is missing"),
    ],
)
def test_a_bad_row_is_named_or_skipped(load, sound, row, reason):
    write_lines("a.jsonl", [row, *sound])
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{reason}"):
        load("a.jsonl")
    assert len(load("a.jsonl", skip_bad_rows=True)[0]) == len(sound)


def test_a_stray_separator_costs_only_its_own_row(load):
    rows = [FLAT[0][:3], *(row[:2] for row in FLAT[1:])]
    assert load(write("a.tsv", rows), skip_bad_rows=True)[0]["roles"].tolist() == [0, 1] * 3


def test_texts_that_are_names_of_columns_hide_no_earlier_row(load):
    assert len(load(write("a.tsv", [("天", "地"), ("question", "answer"), ("人", "山")]))[0]) == 3


def test_naming_the_two_texts_leaves_a_score_unused(load):
    write_lines("a.jsonl", [{"question": q, "answer": a, "score": 15 * n} for q, a, n in SCORED])
    examples, report = load("a.jsonl", columns={"query": "question", "positive": "answer"})
    assert "score" not in examples.names and report.unused_keys == ["score"]


def test_a_list_in_a_cell_may_have_gaps_and_objects(load):
    rows = [["query", "pos", "neg"], ["天", "[{'text': '金'}]", "['水', nan]"]]
    expected = load(write("a.tsv", [("天", "金", "水")]))[0]
    assert load(table("a.csv", rows))[0].fingerprint() == expected.fingerprint()


def test_a_bad_first_score_makes_no_triples(load):
    with pytest.raises(UserError, match=r"a.csv:1: the score is 'n/a', not a number"):
        load(table("a.csv", [["天", "地", "n/a"], *SCORED]))


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([[2, *row[:2]] for row in FLAT], {}, r"no known header.*config\.columns"),
        ([["x", "y", "z"], *(r[:3] for r in FLAT)], {"header": True}, "there is no query among"),
        ([["query", "pos", "positive"], *(r[:3] for r in FLAT)], {}, "could be the positive"),
        (
            [["query", "pos", "other"], *(r[:3] for r in FLAT)],
            {"columns": {"negative": "othre"}},
            "Did you mean 'other'",
        ),
        ([["premise", "hypothesis", "label"], *SCORED], {}, "there is no query among"),
        (FLAT, {"columns": {"negativ": 3}}, "Did you mean 'negative'"),
    ],
)
def test_what_is_ambiguous_is_refused(load, rows, settings, message):
    with pytest.raises(UserError, match=message):
        load(table("a.csv", rows), **settings)


def test_what_is_cut_or_left_out_is_counted(load, said):
    rows = [*groups(3, 3), {"query": "天", "pos": ["地" * 50], "neg": ["地" * 50, "人"]}]
    examples, report = load(write_lines("a.jsonl", rows), max_negatives=2)
    assert examples.sequence_counts.tolist() == [4, 4, 4, 3] and report.truncated == 1
    assert "3 row(s) have more negatives than config.max_negatives, 2" in said()
    assert "1 row(s) list a positive among their negatives" in said()


@pytest.mark.parametrize(
    "split", [{"validation_split": 0.3}, {"fold": {"count": 3, "held_out": 3, "stratified": True}}]
)
def test_a_split_keeps_a_querys_rows_together(encoder, split):
    rows = [{"query": it["query"], "pos": text} for it in groups(10, 3) for text in it["neg"]]
    config = retrieval_config("Embedding", encoder, write_lines("a.jsonl", rows), **split)
    inputs = find_inputs(load_config(config, (), "check"), resume=False)
    asked = []
    for reader in inputs.readers.values():
        reader.load(inputs.assets)
        asked.append({group.query for group in reader.groups()})
    assert list(map(len, asked)) == [7, 3]


@pytest.mark.parametrize(
    ("kind", "rows", "settings", "message"),
    [
        ("Reranker", groups(4), {}, "has no negatives.*wenxin mine"),
        (
            "Reranker",
            [it | {"score": 4 * n - 1} for n, it in enumerate(scored_pairs(2))],
            {},
            "from -1 to 3.*max_score",
        ),
        (
            "Embedding",
            [it | {"score": 1} for it in scored_pairs(4)],
            {},
            "the same score in every row",
        ),
        ("Embedding", groups(4), {"corpus_path": "a.jsonl"}, "searched by dev or test queries"),
        ("Embedding", groups(4), {"prompts": {"document": "a", "passage": "b"}}, "differ"),
        ("Embedding", groups(4), {"batch_size": 1}, "nothing to be compared with"),
        ("Embedding", groups(4), {"model": {"matryoshka_dims": [32]}}, "at most the vectors' 16"),
        ("Embedding", groups(4), {"model": {"pooling": "cls+maen"}}, "Did you mean 'mean'"),
        ("Embedding", groups(4), {"prompt_name": "qeury"}, "Did you mean 'query'"),
    ],
)
def test_what_could_teach_nothing_is_refused(encoder, kind, rows, settings, message):
    with pytest.raises(UserError, match=message):
        wenxin.check(retrieval_config(kind, encoder, write_lines("a.jsonl", rows), **settings))


def test_a_highest_score_without_scores_is_reported(encoder, said):
    data = write_lines("a.jsonl", ROWS)
    wenxin.check(retrieval_config("Reranker", encoder, data, model={"max_score": 5}))
    assert "model.max_score: the data has no scored pairs" in said()

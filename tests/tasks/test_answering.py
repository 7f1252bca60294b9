"""Extractive question answering."""

import json
import random

import pytest

import wenxin_appzoo as wenxin
from tests.support import FILLERS, read, write
from tests.zoo import config_for, fit, rows_seen, write_lines
from wenxin_appzoo.api import check
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.questions.answers import is_chinese
from wenxin_appzoo.evaluation.answers import answer_scores

pytestmark = pytest.mark.usefixtures("here")
KIND, PASSAGE = "QuestionAnswering", "天地 人山"
ANSWERED = {"question": "好", "answers": [{"text": "人山", "answer_start": 3}]}
IMPOSSIBLE = {"question": "差", "is_impossible": True, "plausible_answers": [{"text": "天"}]}
SQUAD = {"data": [{"paragraphs": [{"context": PASSAGE, "qas": [ANSWERED, IMPOSSIBLE]}]}]}
ASKED = [{"query_text": "好", "answers": ["人山"]}, {"query_text": "差", "answers": []}]
FLAT = [
    {"context": PASSAGE, "question": "好", "answers": {"text": ["人山"], "answer_start": [3]}},
    {"context": PASSAGE, "question": "差", "answers": {"text": [], "answer_start": []}},
]
FILES = {
    "squad.json": SQUAD,
    "one_line.json": json.dumps(SQUAD),
    "cmrc.json": json.dumps([{"context_text": PASSAGE, "qas": ASKED}]),
    "datasets.jsonl": "\n".join(map(json.dumps, FLAT)),
    "run_qa.json": {"version": 1, "data": FLAT},
    "flagged.csv": "question,context,answer,is_impossible\n"
    + f"好,{PASSAGE},人山,False\n差,{PASSAGE},天,True\n",
    "with_data.jsonl": "\n".join(
        json.dumps(
            {"query": it["question"], "context": PASSAGE, "answers": it["answers"], "data": data}
        )
        for it, data in zip(FLAT, ([{"a": 1}, {"a": 2}], []), strict=True)
    ),
    "bare.tsv": f"好\t{PASSAGE}\t人山\n差\t{PASSAGE}\t\n",
    "chinese.csv": f"题库\n\n序号;文章;问题;答案\n1;{PASSAGE};好;人山\n2;{PASSAGE};差;\n",
    "pandas.csv": f'Query,Context,Answer\n好,{PASSAGE},"{FLAT[0]["answers"]}"\n差,{PASSAGE},[]\n',
}


def passages(count, seed):
    """The answer is 好, which every third passage lacks."""
    rng = random.Random(seed)
    for index in range(count):
        characters, answer = rng.choices(FILLERS, k=rng.randint(5, 40)), "好" * (index % 3 > 0)
        characters.insert(rng.randint(0, len(characters)), answer)
        yield {"question": "天", "context": "".join(characters), "answer": answer}


def test_it_finds_an_answer_in_any_window_or_says_that_there_is_none(encoder, said):
    files = (write_lines(f"{seed}.jsonl", passages(60, seed)) for seed in (0, 1))
    summary = fit(KIND, encoder, *files, epoch=8, rate=2e-2, max_seq_len=20)
    assert summary["dev"]["em"] == 1 and 0.9 < summary["intervals"]["dev"]["f1"][0] < 1
    long = "😀\r\n" + FILLERS * 12 + " 好" + FILLERS  # More windows than other tasks' rows have.
    items = [{"问题": "天", "文章": text} for text in (long, FILLERS, "")]
    found = wenxin.load("run").predict(items)
    spans = [(row["answer"], row["start"], row["end"]) for row in found]
    assert spans == [("好", long.index("好"), long.index("好") + 1), ("", 0, 0), ("", 0, 0)]
    assert 0.5 < found[0]["score"] <= 1
    assert wenxin.load("run", no_answer_threshold=100).predict(items[1])[0]["answer"]

    write(
        "asked.tsv", [("id", "passage", "question"), (7, long[3:], "天"), (8, long[3:] * 3, "天")]
    )
    reader = {"predict_reader": {"config": {"data_path": "asked.tsv"}}}
    model = str(wenxin.export("run", "export", "onnx"))
    inference = {"inference_model_path": model, "output_path": "out.jsonl", "layout": "table"}
    wenxin.infer({"dataset_reader": reader, "inference": inference})
    row = read("out.jsonl")[0]
    assert list(row) == ["id", "passage", "question", "prediction", "confidence", "start", "end"]
    assert (row["prediction"], row["start"]) == ("好", long.index("好") - 3)
    assert "predict_reader: 2 rows read, 2 used, 1 truncated" in said()


def test_a_model_that_saw_only_answers_always_gives_one(encoder):
    write_lines("rows.jsonl", [row for row in passages(30, 0) if row["answer"]])
    fit(KIND, encoder, "rows.jsonl", epoch=4, max_seq_len=20)
    assert wenxin.load("run").predict([["天", FILLERS]])[0]["answer"]
    assert not wenxin.load("run", no_answer_threshold=0).predict([["天", FILLERS]])[0]["answer"]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_rows(encoder, name):
    assert rows_seen(config_for(KIND, encoder, write(name, FILES[name]))) == [
        "[CLS] 好 [SEP] 天 地 人 山 [SEP]  ->  人山",
        "[CLS] 差 [SEP] 天 地 人 山 [SEP]  ->  none",
    ]


def test_an_answer_that_is_not_in_its_passage_is_a_bad_row_at_its_own_line(encoder):
    wrong = {"id": "q2", "question": "差", "answers": [{"text": "雪", "answer_start": 0}]}
    qas = [ANSWERED, wrong, {"question": "天"}]
    text = write("rows.json", {"data": [{"context": PASSAGE, "qas": qas}]}).read_text("utf-8")
    lines = [n for n, line in enumerate(text.split("\n"), 1) if '"question"' in line]
    with pytest.raises(UserError) as caught:
        check(config_for(KIND, encoder, "rows.json"))
    assert f"rows.json:{lines[1]}: in 'q2', the answer '雪' is not in" in str(caught.value)
    assert f"rows.json:{lines[2]}: the key 'answers' is missing" in str(caught.value)
    with pytest.raises(UserError, match=r"cut\.json:10: this is not JSON"):
        check(config_for(KIND, encoder, write("cut.json", text.replace('"text"', "text", 1))))


def test_answers_in_doubt_are_reported(encoder, said):
    rows = [("天", "好地好", "好", 3), ("天", "好地好", "好", ""), ("天", FILLERS * 2, FILLERS, 0)]
    write("rows.tsv", [("question", "context", "answer", "answer_start"), *rows])
    check(config_for(KIND, encoder, "rows.tsv", max_seq_len=16))
    for line, doubt in enumerate(("the nearest one", "occurs several times", "no window holds"), 2):
        assert any(doubt in it and f"rows.tsv:{line}" in it for it in said().split("\n"))


@pytest.mark.parametrize(
    ("question", "found", "answers", "scores"),
    [
        ("Who won?", "The Denver Broncos!", ["Panthers", "denver broncos"], (1, 1)),
        ("Who founded 元朝 then?", "Khan, Kublai, a ruler", ["Kublai Khan"], (0, 0.8)),
        ("NBA在哪里？", "美国，New York", ["York 美国"], (0, 4 / 7)),  # Only a run counts.
        ("Who?", "", ["nobody"], (0, 0)),
        ("Who?", "nobody", [], (0, 0)),
        ("谁？", "", [], (1, 1)),
    ],
)
def test_the_questions_language_chooses_squads_scores_or_cmrcs(question, found, answers, scores):
    assert answer_scores(found, answers, is_chinese(question)) == pytest.approx(scores)


def test_a_passage_is_held_out_with_all_of_its_questions(encoder):
    rows = [(question, context, "") for context in ("天地", "人山") for question in "水火木金土"]
    write("rows.tsv", [("question", "context", "answer"), *rows])
    seen = rows_seen(config_for(KIND, encoder, "rows.tsv", validation_split=0.5))
    train, dev = ({line.split("[SEP]")[1] for line in part} for part in (seen[:3], seen[3:]))
    assert len(train) == len(dev) == 1 and train != dev


def test_a_file_may_open_with_an_impossible_question_and_rename_its_offsets(encoder, said):
    rows = [IMPOSSIBLE | {"context": PASSAGE}, FLAT[0]]
    assert rows_seen(config_for(KIND, encoder, write_lines("a.jsonl", rows)))[1].endswith("人山")
    table = write("a.csv", "question,context,answer,pos,start\n好,天地天,天,1,2024-01-01\n")
    check(config_for(KIND, encoder, table, columns={"answer_start": "pos"}))
    assert "answer_start is 'pos'; not using 'start'" in said()
    assert "nearest" in said()

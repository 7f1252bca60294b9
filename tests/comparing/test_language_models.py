"""`wenxin compare` on language models: replies, plain text and multiple choice."""

import csv
import json
import math
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import wenxin_appzoo as wenxin
from tests.choices import questions, write_questions
from tests.language import FACTS, write_decoder, write_language_tasks, write_rows
from tests.pictures import write_picture_tasks
from tests.support import read, shell, write
from wenxin_appzoo.cli import main

SHORT = {"max_new_tokens": 16}
HOSTILE = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`base`, and `run`, which has learned the facts by heart."""
    folder = tmp_path_factory.mktemp("language")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_decoder(folder / "base", max_position_embeddings=512)
        write_decoder(folder / "short", seed=1)
        write_language_tasks(folder, "base")
        facts = [
            {"instruction": t + end, "output": c} for end in ("", "?") for t, c in FACTS.items()
        ]
        write_rows("twice.jsonl", facts)
        keys = ["epoch=40", "batch_size=14", "data_path=twice.jsonl"]
        wenxin.train("sft.json", [f"dataset_reader.train_reader.config.{key}" for key in keys])
    return folder


@pytest.fixture(autouse=True)
def models(here, trained):
    shutil.copytree(trained, here, dirs_exist_ok=True)


def compared(data, models=("base", "run"), **settings):
    (result,) = wenxin.compare(models, data, rows="rows.jsonl", **settings)["data"]
    return result, read("rows.jsonl")


def test_the_usual_use_shows_what_was_learned_and_what_is_unclear(capsys):
    write_questions("astronomy.csv", questions(12), "mmlu")
    data = ["--data", "twice.jsonl", "--data", "astronomy.csv"]
    assert main(["compare", "base", "run", *data, "max_new_tokens=16", "--rows", "r.jsonl"]) == 0
    learned, general = capsys.readouterr().out.split("\n\n")
    lines = [line.split() for line in learned.splitlines()]
    assert lines[2] == ["exact_match", "base", "0.0000"]
    assert lines[3][:3] == ["run", "1.0000", "+1.0000"] and lines[3][-1] == "better"
    assert "14 of these 14 rows were in the training data of run" in learned
    assert "replies of base were cut" in learned and "no clear difference" in general
    for index, name in enumerate(("base", "run")):
        replies = [row["models"][index]["output"]["reply"] for row in read("r.jsonl")[:7]]
        assert replies == wenxin.load(name).generate(list(FACTS), **SHORT)


def test_the_bits_of_the_references_are_the_dev_loss():
    data, _ = compared("sft_dev.jsonl", generation={"max_new_tokens": 1})
    scores = wenxin.evaluate("sft.json", ["trainer.load_parameters=base", "trainer.output_path=e"])
    size = sum(len(row["output"].encode()) for row in read("sft_dev.jsonl"))
    bits = scores["dev"]["loss"] * (size + 3) / math.log(2)  # A token a byte, and three ends.
    assert data["scores"]["bits_per_byte"]["values"][0] == pytest.approx(bits / size, rel=1e-4)


def test_images_are_part_of_a_prompt(here):
    write_picture_tasks(here)
    keys = ["train_reader.config.data_path=sft_dev.jsonl", "dev_reader.config.data_path=sft.jsonl"]
    keys = [f"dataset_reader.{key}" for key in keys]
    loss = wenxin.train("sft.json", [*keys, "trainer.output_path=seeing"])["dev"]["loss"]
    data, rows = compared("sft.jsonl", ["model", "seeing"], generation={"max_new_tokens": 1})
    size = sum(len(row["row"]["reference"]) for row in rows)
    bits = loss * (size + len(rows)) / math.log(2)
    assert data["scores"]["bits_per_byte"]["values"][1] == pytest.approx(bits / size, rel=1e-4)
    assert [row["models"][1]["in_training_data"] for row in rows] == [True] * 5 + [False] * 2


def test_pairs_are_scored_by_which_reply_is_likelier():
    pairs = read("dpo.jsonl")
    swapped = pairs[0] | {"chosen": pairs[0]["rejected"], "rejected": pairs[0]["chosen"]}
    data, rows = compared(write_rows("p.jsonl", [*pairs, swapped]), generation=SHORT)
    assert data["scores"]["preference_acc"]["values"][1] == 7 / 8
    assert data["scores"]["exact_match"]["values"][1] == 7 / 8
    margins = [row["models"][1]["scores"]["preference_margin"] for row in rows]
    assert margins[0] == pytest.approx(-margins[-1], rel=1e-4)


def test_an_undesirable_reply_is_no_reference():
    rows = [{"prompt": "sky", "completion": it, "label": it == "blue"} for it in ("red", "blue")]
    data, _ = compared(write_rows("kto.jsonl", rows), generation=SHORT)
    assert [it["place"] for it in data["left_out"]] == ["kto.jsonl:1"]
    assert data["scores"]["exact_match"]["values"] == [0, 1]
    asked = write_rows("asked.jsonl", [{"prompt": "sky", "label": False}])
    assert compared(asked, scorers="length", generation=SHORT)[0]["rows"] == 1


def test_a_configs_rewards_add_up_and_what_one_side_leaves_unscored_counts_for_neither(own_classes):
    write(
        "mine.py",
        "import wenxin_appzoo as wenxin\n"
        "@wenxin.register\n"
        "class Picky(wenxin.Scorer):\n"
        "    def score(self, reply):\n"
        "        return None if reply.text == 'blue' else reply.columns['worth']\n",
    )
    rewards = [
        {"type": "Regex", "pattern": "^(blue|red)$", "weight": 2},
        {"type": "Length", "weight": -0.1},
    ]
    scorers = [{"type": "Picky"}, {"type": "Length"}]
    write(
        "c.json",
        {"imports": ["mine.py"], "model": {"rewards": rewards}, "trainer": {"scorers": scorers}},
    )
    write_rows("asked.jsonl", [{"prompt": it, "worth": n + 1} for n, it in enumerate(FACTS)])
    data, rows = compared("asked.jsonl", scorers="c.json", generation=SHORT)
    assert list(data["scores"]) == ["reward", "regex", "length", "picky"]
    reward, regex, length, picky = data["scores"].values()
    assert regex["values"][1] == 2 / 7 and length["greater_is_better"] is False
    assert reward["values"] == pytest.approx(np.dot([2, -0.1], [regex["values"], length["values"]]))
    assert (picky["rows"], picky["values"]) == (6, [4.5, 4.5])
    assert [it["scores"]["picky"] for it in rows[0]["models"]] == [1, None]


def test_a_prompt_that_one_model_has_no_room_for_is_left_out_for_both():
    rows = [{"prompt": "x" * 200, "output": "y"}, *read("sft.jsonl")]
    data, rows = compared(write_rows("d.jsonl", rows), ["run", "short"], generation=SHORT)
    assert data["left_out"][0]["reason"].startswith("for short, the prompt takes")
    assert [row["place"] for row in rows] == [f"d.jsonl:{line}" for line in range(2, 9)]
    assert [row["models"][0]["output"]["reply"] for row in rows] == list(FACTS.values())


def test_a_run_on_a_run_has_seen_the_data_of_both():
    asked = questions(3)
    prompt = "\n".join([f"Question: {asked[1][0]}", *asked[1][1]])
    write_rows("more.jsonl", [{"prompt": it, "output": "A"} for it in (prompt, asked[2][0])])
    keys = ["dataset_reader.train_reader.config.data_path=more.jsonl", "model.pretrained=run"]
    wenxin.train("sft.json", [*keys, "trainer.output_path=later"])
    data = ["sft_dev.jsonl", write_questions("q.csv", asked, "mmlu")]
    result = wenxin.compare(["run", "later"], data, generation={"max_new_tokens": 1})
    assert [it["in_training_data"] for it in result["data"]] == [[3, 3], [0, 1]]


def test_text_stays_text_on_the_page_and_in_the_terminal(capsys):
    rows = [{"prompt": "sky", "output": HOSTILE}, {"prompt": HOSTILE, "output": HOSTILE}]
    write_rows(name := "\x1b[31m<b>.jsonl", rows)
    scorer = '{"type": "Length", "weight": -1}'
    command = ["compare", "base", "run", "--data", name, "--scorer", scorer, "max_new_tokens=30"]
    assert main(command) == main([*command, "--json"]) == 0
    page = Path("compare.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt;\\x1b[2J" in page
    assert not any(it in page for it in ("<script", "<b>", "\x1b", "src=", "href="))
    assert "\x1b" not in capsys.readouterr().out


def test_only_one_model_is_in_memory_at_a_time(monkeypatch):
    alive, counts, build = weakref.WeakSet(), [], wenxin.Model.__init__

    def counted(model, *arguments):
        build(model, *arguments)
        alive.add(model.network)
        counts.append(len(alive))

    monkeypatch.setattr(wenxin.Model, "__init__", counted)
    compared("sft_dev.jsonl", ["base", "run", "short"], generation={"max_new_tokens": 1})
    assert counts == [1, 1, 1]


def test_plain_text_is_in_bits_per_byte_also_beyond_a_models_positions():
    lines = ["sky is blue", "", "雪" * 70]
    data, rows = compared(write("book.txt", "\n".join(lines)), ["base", "short"])
    assert [row["place"] for row in rows] == ["book.txt:1", "book.txt:3"]
    total = sum(row["models"][1]["output"]["log_likelihood"] for row in rows)
    bits = data["scores"]["bits_per_byte"]["values"]
    assert bits[1] == pytest.approx(-total / math.log(2) / 221) and 7 < min(bits) < max(bits) < 11


def likelihoods(path, **settings):
    _, rows = compared(path, ["base", "base"], **settings)
    return np.array([row["models"][0]["output"]["log_likelihoods"] for row in rows])


def test_questions_score_alike_however_their_file_was_saved():
    plain = write_questions("a/anatomy.csv", questions(4, "zh"), "cmmlu")
    table = list(csv.reader(plain.read_text(encoding="utf-8").splitlines(keepends=True)))
    with write("b/anatomy.csv", "").open("w", encoding="gbk", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["解剖学"], [], *(it[::-1] for it in table)])
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save("anatomy.xlsx")
    wanted = likelihoods(plain)
    for other in ("b", "anatomy.xlsx"):
        np.testing.assert_array_equal(likelihoods(other), wanted)


def test_each_subject_has_its_own_shots_which_are_never_scored():
    for seed, subject in enumerate(("law", "art")):
        shots, asked = questions(3, seed=seed), questions(2, seed=seed + 5)
        write_questions(f"dev/{subject}_dev.csv", shots, "mmlu")
        write_questions(f"test/{subject}_test.csv", asked, "mmlu")
    data, _ = compared("test", shots=2)
    assert [it["rows"] for it in data["by_file"].values()] == [2, 2]
    together = write_questions("art.csv", [*shots[:2], *asked], "mmlu")
    alone = likelihoods(together, shots=2, shots_from=together)
    np.testing.assert_allclose(likelihoods("test", shots=2)[:2], alone, atol=1e-4)
    assert np.abs(likelihoods("test")[:2] - alone).max() > 0.01


def test_a_graph_export_is_scored_as_a_network():
    wenxin.export("short", "graph", "paddle")
    data, _ = compared(write("book.txt", "a line\nanother"), ["short", "graph"])
    assert data["scores"]["bits_per_byte"]["differences"][0]["difference"] == pytest.approx(
        0, abs=1e-5
    )


BAD_FILES = {
    "asked.jsonl": '{"prompt": "sky"}',
    "q.csv": "question,A,B,answer\nWhich?,x,y,A\nOr?,x,y,B",
    "number.csv": "question,A,B,answer\nWhich?,x,y,1",
    "hidden.csv": "id,question,A,B,C,D\n0,哪个,w,x,y,z",
    "gap.csv": "Which?,w,x,y,z,A\nOr?,w,,y,z,A",
    "beyond.jsonl": json.dumps({"question": "Which?", "choices": ["x", "y"], "answer": 2}),
}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("asked.jsonl", "asked.jsonl has prompts without references"),
        ("asked.jsonl --scorer exact_match", "asked.jsonl:1: the scorer 'exact_match'"),
        ("sft.jsonl --scorer ExactMach", "Did you mean 'ExactMatch'"),
        ("sft.jsonl --scorer regex", "'pattern' is missing"),
        ('sft.jsonl --scorer {"type":"Length","wieght":2}', "Did you mean 'weight'"),
        ("sft.jsonl --scorer sft.json", "neither trainer.scorers nor model.rewards"),
        ("sft.jsonl temprature=1", "Did you mean 'temperature'"),
        ("sft.jsonl --shots 2", "--shots is for multiple choice"),
        ("sft.jsonl --rows sft.jsonl", "this is an input"),
        ("q.csv --scorer length", "no --data has prompts"),
        ("q.csv --shots 1", "Name a file or folder of them in --shots-from"),
        ("q.csv --shots 3 --shots-from q.csv", "has 2 question(s), and --shots is 3"),
        ("q.csv --shots 2 --shots-from q.csv", "no row is left"),
        ("number.csv", "number.csv:2: the answer is '1'; give one letter from A to B"),
        ("hidden.csv", "hidden.csv:2: there is no answer"),
        ("gap.csv", "gap.csv:2: choice B is empty"),
        ("beyond.jsonl", "a place in 'choices' from 0 to 1"),
    ],
)
def test_bad_input_is_named(capsys, words, message):
    for name, text in BAD_FILES.items():
        write(name, text)
    assert main(["compare", "base", "run", "--data", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_bad_input_is_found_before_paddle_loads():
    code = (
        "import sys; from wenxin_appzoo.cli import main\n"
        "main('compare base run --data sft.jsonl --data q.csv --skip-seen'.split())\n"
        "print('paddle' in sys.modules)"
    )
    write("q.csv", BAD_FILES["q.csv"])
    done = shell(sys.executable, "-c", code)
    assert done.stdout == "False\n" and "no row is left" in done.stderr


def test_rows_with_one_prompt_are_one_draw():
    write_rows(
        "same.jsonl", [{"prompt": "sky", "chosen": "blue", "rejected": it} for it in "abcdefghijkl"]
    )
    data, _ = compared("same.jsonl", generation=SHORT)
    verdicts = {it["differences"][0]["verdict"] for it in data["scores"].values()}
    assert data["scores"]["exact_match"]["values"] == [0, 1] and verdicts == {
        "too few rows to tell"
    }


def test_a_plain_length_is_neither_better_nor_worse():
    data, _ = compared("twice.jsonl", scorers="length", generation=SHORT)
    assert data["scores"]["length"]["differences"][0]["verdict"] == "lower"


def test_a_stated_template_is_used_and_a_reply_that_it_cannot_write_is_unscored():
    turns = [{"role": "user", "content": "sky"}, {"role": "assistant", "content": "blue"}]
    thought = [turns[0], turns[1] | {"reasoning_content": "hm"}]
    write_rows("chat.jsonl", [{"messages": turns}, {"messages": thought}])
    usual, _ = compared("chat.jsonl", generation=SHORT)
    assert usual["scores"]["bits_per_byte"]["rows"] == 1
    other, _ = compared("chat.jsonl", generation=SHORT, reader={"default_system": "Be long."})
    assert other["scores"]["bits_per_byte"]["values"] != usual["scores"]["bits_per_byte"]["values"]


def test_an_earlier_exchange_of_a_training_dialogue_has_been_seen():
    write_rows("long.jsonl", [{"history": [["sky", "blue"]], "prompt": "thanks", "output": "ok"}])
    keys = "dataset_reader.train_reader.config.data_path=long.jsonl", "trainer.output_path=long"
    wenxin.train("sft.json", keys)
    data, _ = compared("sft.jsonl", ("base", "long"), generation={"max_new_tokens": 1})
    assert data["in_training_data"] == [0, 1]


def test_a_passage_is_a_part_of_its_question_and_an_ambiguous_answer_is_refused():
    row = {"question": "Which?", "choices": ["1", "2", "3"], "answer": 2}
    write_rows("read.jsonl", [row | {"passage": it} for it in ("one", "two")])
    first, second = (it["models"][0]["output"] for it in compared("read.jsonl")[1])
    assert first["log_likelihoods"] != second["log_likelihoods"]
    write_rows("read.jsonl", [row | {"answer": "2"}])
    with pytest.raises(wenxin.UserError, match="both a choice and a place"):
        compared("read.jsonl")

"""The commands, each in a process of its own."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.forking import forked
from tests.language import write_decoder
from tests.servers import started
from tests.support import ROOT, read, reviews, shell, write

# Fails if the command imports Paddle, which takes seconds.
WITHOUT_PADDLE = """
import sys
from wenxin_appzoo.cli import main
try:
    sys.exit(main())
finally:
    assert "paddle" not in sys.modules
"""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "download"),
        (["train", "--help"], 0, "--param_path"),
        (["schema"], 0, '"learning_rate"'),
        (["train", "task.json", "trainer.maxsteps=1"], 2, "Did you mean 'max_steps'"),
        (["train", "--param_path", "absent.json"], 2, "absent.json: no such file"),
        (["train", "task.json", "--epoch", "3"], 2, "config.epoch=3"),
        (
            ["train", "task.json", "dataset_reader.dev_reader.config.data_path=odd.tsv"],
            2,
            "odd.tsv:1",
        ),
        (["train"], 2, "Name a config file"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_paddle(task, arguments, status, message):
    write("odd.tsv", "好\tsuperb\n")
    done = shell(sys.executable, "-c", WITHOUT_PADDLE, *arguments, check=False)
    assert done.returncode == status and "Traceback" not in done.stderr
    assert message in (done.stderr if status else done.stdout)


def test_without_paddle_the_message_says_how_to_install_it(task):
    hidden = (
        "import importlib.util as u, sys; find = u.find_spec\n"
        "u.find_spec = lambda name, *a: None if name == 'paddle' else find(name, *a)\n"
        "from wenxin_appzoo.cli import main; sys.exit(main())"
    )
    done = shell(sys.executable, "-c", hidden, "train", task, check=False)
    assert done.returncode == 2 and "paddlepaddle-gpu" in done.stderr


@pytest.mark.parametrize("name", ["sentiment", "cls_ernie_3.0_xnli_ch", "cls_ernie_1.5b_xnli_ch"])
@pytest.mark.slow
def test_the_shipped_examples_train_convert_and_predict(here, encoder, name):
    forked("wenxin", "init", "text_classification", "mine")
    example, tiny = f"examples/{name}", (f"model.pretrained={encoder}", "trainer.max_steps=2")

    def run(script, suffix, *overrides):
        return forked(
            "python", script, "--param_path", f"{example}{suffix}.json", *overrides, cwd="mine"
        )

    assert json.loads(run("run_trainer.py", "", *tiny).stdout)["steps"] == 2
    run("run_trainer.py", "_save_infer_from_ckpt")
    assert Path(f"mine/output/{name}/save_inference_model/inference_step_1/model.json").exists()
    output = run("run_infer.py" if name == "sentiment" else "run_infer_ernie3.py", "_infer").stdout
    assert len(Path("mine", output.strip()).read_text().splitlines()) in (6, 8)


@pytest.mark.parametrize(
    ("kind", "name"), [("sft", "sft"), ("dpo", "dpo"), ("text_generation", "headlines")]
)
@pytest.mark.slow
def test_the_language_examples_train_convert_and_generate(here, kind, name):
    model = write_decoder(here / "model", max_position_embeddings=512)
    forked("wenxin", "init", kind, "mine")

    def run(script, suffix, *overrides):
        return forked("python", script, f"examples/{name}{suffix}.json", *overrides, cwd="mine")

    run("run_trainer.py", "", f"model.pretrained={model}", "trainer.max_steps=2")
    run("run_trainer.py", "_save_infer_from_ckpt")
    exports = Path(f"mine/output/{name}/save_inference_model")
    assert (exports / "inference_step_1/model.pdiparams").exists()
    assert (exports / "inference_step_2/model.safetensors.index.json").exists()
    run(
        "run_infer.py",
        "_infer",
        f"inference.inference_model_path={here / exports}/inference_step_1",
    )
    assert len(read("mine/output/replies.jsonl")) == len(read("mine/data/predict.jsonl"))


def test_init_leaves_an_occupied_folder_alone(here):
    write("mine/notes.txt", "precious")
    done = forked("wenxin", "init", "text_classification", "mine", check=False)
    assert done.returncode == 2 and [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_the_docs_example_adds_a_class_of_each_kind(task):
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    module, config = re.findall(r"```(?:python|json)\n(.*?)```", page, re.DOTALL)[:2]
    write("my_classes.py", module)
    write("mine.json", config.replace("examples/sentiment.json", task))
    write(
        "train.tsv",
        [("text_a", "weight", "label"), *((f"<b>{t}</b>", 0, y) for t, y in reviews(30))],
    )
    write("dev.tsv", [("text_a", "weight", "label"), *((t, 1, y) for t, y in reviews(7))])

    # Not a fork, so that the user's module is the first to import Paddle.
    done = shell("wenxin", "train", "mine.json", "trainer.save_inference_model=true")
    assert read("run/data_report.json")["train_reader"]["unk_rate"] == 0
    assert {line["loss"] for line in read("run/metrics.jsonl") if line["phase"] == "train"} == {0}
    assert json.loads(done.stdout)["dev"]["loss"] > 0
    assert all("rows" in line for line in read("run/metrics.jsonl") if line["phase"] == "train")

    forked("wenxin", "infer", "mine.json")
    assert [row["label"] for row in read("predictions.jsonl")] == ["unsure"] * 7

    done = forked("wenxin", "train", "mine.json", "model.smoothing=high", check=False)
    assert "model.smoothing: expected a number" in done.stderr
    done = forked("wenxin", "export", "run", "--to", "out", check=False)
    assert done.returncode == 2 and "`imports`" in done.stderr
    forked("wenxin", "export", "run", "--to", "out", "--imports", "my_classes.py")


def test_the_docs_example_adds_a_task(here, encoder):
    page = (ROOT / "docs/new-task.md").read_text(encoding="utf-8")
    module, config = re.findall(r"```(?:python|json)\n(.*?)```", page, re.DOTALL)
    write("stars.py", module)
    write("stars.json", config)
    for name, count in (("train", 160), ("dev", 10)):
        write(f"{name}.tsv", [(t, 1 + (y == "good")) for t, y in reviews(count, seed=count)])
    quick = "dataset_reader.train_reader.config.epoch=4", "model.optimization.learning_rate=5e-3"
    done = forked("wenxin", "train", "stars.json", f"model.pretrained={encoder}", *quick)
    assert json.loads(done.stdout)["dev"]["mean_error"] < 0.25
    forked("wenxin", "infer", "stars.json")
    assert [round(row["score"]) for row in read("output/stars.jsonl")] == [1, 2] * 5
    with started("serve", "output/stars", "--imports", "stars") as server:
        answer = server.request("POST", "/v1/classify", json={"input": "天好"}).json()
    assert round(answer["data"][0]["score"]) == 2


def test_the_page_of_options_is_current():
    page = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    assert page == forked("wenxin", "schema", "--markdown").stdout, "run `make docs`"

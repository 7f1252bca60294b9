"""`wenxin quantize`. The figures for real models are in docs/benchmarks.md."""

import io
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.language import FACTS, write_rows
from tests.quantization.support import DENSE, SPARSE, quantize, set_up
from tests.servers import ask, started
from tests.support import read, reviews, write
from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.checkpoints.weights import write_tensors
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels.quantized_weight import NORMAL_FLOATS, QuantizedWeight
from wenxin_appzoo.quantization.gptq import solve

ANY_LOSS = ("--max-loss", "1e9")


@pytest.fixture(scope="module", params=[DENSE, SPARSE], ids=["dense", "experts"])
def trained(request, tmp_path_factory):
    """It knows its facts by heart."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        set_up(folder, request.param)
        steps = [
            "trainer.max_steps=50",
            "trainer.eval_step=50",
            "model.optimization.learning_rate=5e-3",
        ]
        wenxin.train("sft.json", [*steps, "dataset_reader.train_reader.config.batch_size=7"])
    return folder


@pytest.mark.parametrize(
    ("method", "share"),
    [("wint8", 4), ("fp8", 4), ("int8", 4), ("wint4", 7.53), ("nf4", 7.11)],
)
def test_each_method_keeps_the_replies_in_a_share_of_the_bytes(
    here, capsys, trained, method, share
):
    data = ["--data", str(trained / "sft.jsonl")]
    calibration = ["--calibration-data", data[1]] if method in ("fp8", "wint4") else []
    result = quantize(capsys, trained / "run", method, *data, *calibration)
    assert (result["rows"], result["tokens"]) == (
        7,
        sum(len(c.encode()) + 1 for c in FACTS.values()),
    )
    assert 0 < abs(result["after"] / result["before"] - 1) < 0.02
    assert wenxin.load("small").generate(list(FACTS), max_new_tokens=16) == list(FACTS.values())

    tensors, floats = (
        open_tensors(Path("small")),
        open_tensors(wenxin.export("small", "f", "huggingface")),
    )
    names = (it for it in tensors if ".blocks." in it and it.endswith((".codes", ".scales")))
    coded = sum(tensors.as_stored()[name].nbytes for name in names)
    whole = sum(floats[name].nbytes for name in floats if name.endswith("_proj.weight"))
    assert whole / coded == pytest.approx(share, rel=0.04)
    assert wenxin.load("f").generate("sky") == "blue"


def test_the_scores_are_those_of_eval_and_the_result_chats(here, capsys, trained, monkeypatch):
    write_rows("rows.jsonl", [{"instruction": t, "output": "not so sure"} for t in FACTS])
    result = quantize(capsys, trained / "run", "wint4/8", "--data", "rows.jsonl", *ANY_LOSS)
    assert result["rows"] == 4  # The others were calibrated on.
    write_rows("last.jsonl", read("rows.jsonl")[3:])
    for key, model in (("before", trained / "run"), ("after", "small")):
        config = {
            "dataset_reader": {"dev_reader": {"config": {"data_path": "last.jsonl"}}},
            "trainer": {"load_parameters": model},
        }
        assert wenxin.evaluate(config)["dev"]["perplexity"] == pytest.approx(result[key], rel=1e-4)
    monkeypatch.setattr("sys.stdin", io.StringIO("grass\n"))
    assert main(["chat", "small"]) == 0
    assert capsys.readouterr().out.strip() == "green"


def test_gptq_lowers_the_error_of_a_layers_outputs():
    rng = np.random.default_rng(0)
    rows, mixing = rng.normal(size=(40, 200)).astype(np.float32), rng.normal(size=(60, 200))
    seen, unseen = (
        rng.normal(size=(2000, 60)) @ mixing + rng.normal(size=(2000, 200)) for _ in "ab"
    )
    calibrated, plain = solve(rows, seen.T @ seen, "int4"), QuantizedWeight.nearest("int4", rows)
    errors = [np.square(unseen @ (codes.values() - rows).T).mean() for codes in (calibrated, plain)]
    assert errors[0] < 0.4 * errors[1]
    unreached = solve(rows, np.zeros((200, 200)), "int4")  # It still has its scales searched.
    assert np.square(unreached.values() - rows).sum() < 0.8 * np.square(plain.values() - rows).sum()
    assert set(np.unique(calibrated.levels)) == set(range(-8, 8))


def test_a_loss_above_the_limit_writes_nothing(language_tasks, capsys, decoder):
    for data in ("pretrain.jsonl", "dpo.jsonl"):
        flags = ["--data", data, "--plain-rounding", "--max-loss", "-50"]
        assert "perplexity goes from" in quantize(capsys, decoder, "wint4", *flags, status=2)
        assert not list(Path().glob("*small*"))


def test_a_classifier_in_int8_is_scored_and_predicts(task, capsys):
    wenxin.train(task, ["trainer.max_steps=60", "trainer.eval_step=60", "model.dropout=0"])
    write("many.tsv", [("text_a", "label"), *reviews(100, seed=5)])
    result = quantize(capsys, "run", "int8", "--data", "many.tsv")
    assert (result["metric"], result["rows"]) == ("acc", 100)
    assert result["loss"] == pytest.approx(100 * (result["before"] - result["after"]), abs=1e-3)
    assert result["after"] > 0.9
    texts = [text for text, _ in reviews(20, seed=6)]
    ours, floats = (
        [r["probabilities"] for r in wenxin.load(m).predict(texts)] for m in ("small", "run")
    )
    assert 0 < np.abs(np.subtract(ours, floats)).max() < 0.02
    with started("serve", "small") as server:
        served = server.request("POST", "/v1/classify", json={"input": texts}).json()["data"]
    np.testing.assert_allclose([row["probabilities"] for row in served], ours, atol=5e-3)
    assert main(["infer", task, "inference.inference_model_path=small"]) == 0
    assert len(read("predictions.jsonl")) == 7
    assert "Only a language model" in quantize(capsys, "run", "wint4", to="x", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["wint4"], "needs text to calibrate on"),
        (["fp8"], "needs text to calibrate on"),
        (["wint8", "--max-loss", "1"], "--max-loss needs --data"),
        (["wint8", "--calibration-data", "sft.jsonl"], "needs no calibration"),
        (["wint8", "--data", "sft.jsonl", "--max-loss", "nan"], "must be a number"),
        (["nf4", "--plain-rounding"], "--plain-rounding is for"),
        (["nf4", "--bits", "6"], "--bits is for"),
        (["wint4", "--bits", "6", "--plain-rounding"], "--bits is for"),
        (["wint4", "--bits", "4", "--data", "sft.jsonl"], "--bits must be"),
        (["wint4", "--bits", "nan", "--data", "sft.jsonl"], "--bits must be"),
        (["wint8", "--data", "none.txt"], "'none.txt' does not exist"),
        (["fp8", "--data", "pretrain_dev.jsonl"], "too short to both"),
    ],
)
def test_flags_that_cannot_work_are_refused(language_tasks, capsys, decoder, arguments, message):
    assert message in quantize(capsys, decoder, *arguments, status=2)


def test_damaged_scales_and_a_second_round_are_refused(here, capsys, decoder):
    quantize(capsys, decoder, "wint8")
    assert "quantized already" in quantize(capsys, "small", "nf4", to="x", status=2)
    (path,) = Path("small").glob("*.safetensors")
    tensors, name = dict(open_tensors(path)), "network.blocks.1.down.scales"
    for scales, message in (
        (tensors[name] * 1.1, "does not reproduce"),
        (tensors[name][1:], "damaged"),
    ):
        write_tensors(path, tensors | {name: scales})
        accept_changes(path.parent)
        with pytest.raises(UserError, match=message):
            wenxin.load("small")


@pytest.mark.parametrize("method", ["wint8", "wint4", "fp8"])
def test_a_weight_that_is_not_a_number_is_named(here, capsys, method):
    set_up(here)
    path, name = Path("model/model.safetensors"), "model.layers.1.mlp.down_proj.weight"
    tensors = {name: values.copy() for name, values in open_tensors(path).items()}
    tensors[name][3, 3] = np.nan
    write_tensors(path, tensors)
    flags = ["--calibration-data", "sft.jsonl"] * (method != "wint8")
    said = quantize(capsys, "model", method, *flags, status=2)
    assert "network.blocks.1.down has weights that are NaN" in said


def test_a_language_model_in_four_bits_is_served_and_infers(here, capsys, trained):
    quantize(capsys, trained / "run", "wint4", "--calibration-data", str(trained / "sft.jsonl"))
    with started("serve", "small") as server:
        reply = server.client().chat.completions.create(
            model="small", messages=ask("sky"), temperature=0, max_tokens=16
        )
    assert reply.choices[0].message.content == "blue"
    config = {
        "dataset_reader": {"predict_reader": {"config": {"data_path": str(trained / "sft.jsonl")}}},
        "inference": {"inference_model_path": "small", "output_path": "replies.jsonl"},
    }
    assert main(["infer", str(write("infer.json", config))]) == 0
    assert [row["output"] for row in read("replies.jsonl")] == list(FACTS.values())


def test_a_metric_of_which_less_is_better_may_not_rise(task, capsys, monkeypatch):
    wenxin.train(task, ["trainer.max_steps=1"])
    model, scores = wenxin.Model.by_name("Classification"), iter([2.0, 3.0])
    monkeypatch.setattr(model, "best_metric", "own_loss")
    monkeypatch.setattr(model, "metrics", lambda *_: {"own_loss": next(scores)})
    said = quantize(capsys, "run", "wint8", "--data", "dev.tsv", status=2)
    assert "own_loss goes from 2 to 3, a loss of 50.00%" in said


def test_the_levels_of_nf4_are_quantiles_of_a_normal_distribution():
    quantiles = np.vectorize(NormalDist().inv_cdf)
    below, above = (quantiles(np.linspace(0.9677083, 0.5, count)[:-1]) for count in (8, 9))
    np.testing.assert_allclose(NORMAL_FLOATS, np.sort([*-below, 0, *above]) / above[0], atol=1e-6)

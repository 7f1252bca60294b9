"""Exports and predictions of one trained run."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.support import VOCAB, checkpoint, read, reviews, write, write_task
from wenxin_appzoo.api import infer
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference import export, tensorrt

TEXTS = [text for text, _ in reviews(20, seed=3)] + ["", "天" * 99]
EXPORT = "run/save_inference_model/inference_step_40"
ROWS = "dataset_reader.predict_reader.config"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        config = write_task(folder, encoder)
        write("train.tsv", [("label", "body"), *(row[::-1] for row in reviews(30))])
        settings = ["trainer.max_steps=40", "trainer.eval_step=40", "model.dropout=0"]
        length = "dataset_reader.train_reader.config.max_seq_len=30"
        wenxin.train(config, [*settings, length, "trainer.save_inference_model=true"])
    return folder


@pytest.fixture
def run(trained, here):
    shutil.copytree(trained, here, dirs_exist_ok=True)


def probabilities(model, texts=TEXTS, **options):
    return np.array([row["probabilities"] for row in wenxin.load(model, **options).predict(texts)])


@pytest.mark.parametrize("format", ["paddle", "onnx", "huggingface"])
def test_an_export_stands_alone_and_predicts_as_the_checkpoint(run, said, format):
    if format == "onnx":
        pytest.importorskip("paddle2onnx")
    expected = probabilities(checkpoint("run", 40))
    wenxin.export("run", "draft", format)
    assert "on 8 real rows" in said()
    Path("draft").rename("moved")
    shutil.rmtree("run")
    for batch_size in (1, 5):
        np.testing.assert_allclose(
            probabilities("moved", batch_size=batch_size), expected, atol=1e-5
        )
    assert len(np.unique(expected.round(4))) > 10


def test_a_graph_runs_in_paddle_inference_when_asked_or_without_compiled_kernels(
    run, said, monkeypatch
):
    eager = probabilities(EXPORT)
    assert "Paddle Inference" not in said()
    np.testing.assert_allclose(
        probabilities(EXPORT, runtime="graph", batch_size=5), eager, atol=1e-5
    )
    with pytest.raises(UserError, match=r"inference\.runtime is 'graph'"):
        wenxin.load(checkpoint("run", 40), runtime="graph")
    monkeypatch.setattr("wenxin_appzoo.kernels.native.library", None)
    wenxin.load(EXPORT)
    assert said().count("Paddle Inference") == 2


def test_a_graph_can_be_exported_again(run):
    wenxin.export(EXPORT, "again", "huggingface", data="dev.tsv")
    np.testing.assert_allclose(probabilities("again"), probabilities(EXPORT), atol=1e-5)


def test_predictions_keep_input_order_and_match_the_dev_score(run):
    rows = read(infer("task.json"))
    alone = [probabilities("run", [text])[0] for text, _ in reviews(7, seed=1)]
    np.testing.assert_allclose([row["probabilities"] for row in rows], alone, atol=1e-5)
    right = [
        row["label"] == label for row, (_, label) in zip(rows, reviews(7, seed=1), strict=True)
    ]
    assert np.mean(right) == read("run/summary.json")["dev"]["acc"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "好天\n\n差地\n\n", ["好天", "", "差地"]),
        ("a.tsv", "body\n好天\n差地\n", ["好天", "差地"]),
        ("a.tsv", "好天\tgood\n差地\tbad\n", ["好天", "差地"]),
        ("a.jsonl", '{"text": "好天", "label": "good"}\n{"text": "差地"}\n', ["好天", "差地"]),
        ("a.csv", 'text,label\n"好\n天",?\n', ["好 天"]),
    ],
)
def test_wenxins_text_output_has_a_line_for_each_row(run, name, content, texts):
    output = infer(
        "task.json", [f"{ROWS}.data_path={write(name, content)}", "inference.output_path=o.txt"]
    )
    lines = [line.split("\t") for line in output.read_text().splitlines()]
    assert [cells[0] for cells in lines] == texts
    np.testing.assert_allclose(
        [json.loads(c[-1]) for c in lines], probabilities("run", texts), atol=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{ROWS}.data_path=ragged.tsv"], r"ragged\.tsv:2: .*\n.*skips no row"),
        ([f"{ROWS}.data_path=quoted.txt"], r"quoted\.txt:1: a quote opens here"),
        ([f"{ROWS}.data_path=pairs.tsv"], r"pairs\.tsv:1: '山' is in the label column"),
        ([f"{ROWS}.vocab_path=swapped.txt"], "not the one that .* was trained with"),
        ([f"{ROWS}.do_lower_case=false"], "not the one that .* was trained with"),
        (["inference.num_labels=3"], "has 2 classes"),
        (["inference.output_path=dev.tsv"], "is a folder or an input"),
        (["inference.output_path=train.tsv"], "is a folder or an input"),
        (["inference.output_path=task.json"], "is a folder or an input"),
        (["inference.generation.seed=1"], "inference.generation: unknown key"),
        ([f"inference.inference_model_path={EXPORT[:-2]}42"], "These do: inference_step_40"),
    ],
)
def test_faults_stop_a_prediction_before_it_writes(run, overrides, message):
    write("ragged.tsv", "好\n差\t山\t水\n")
    write("quoted.txt", '"好\n天"\n差\n')
    write("pairs.tsv", "好\t山\n")
    write("swapped.txt", "\n".join([*VOCAB[:5], *reversed(VOCAB[5:])]))
    with pytest.raises(UserError, match=message):
        infer("task.json", overrides)
    assert not Path("predictions.jsonl").exists()


def test_one_step_too_high_finds_only_a_final_export(run, said):
    too_high = f"{EXPORT[:-2]}41"
    wenxin.load(too_high)
    assert "one too high" in said()
    write(f"{EXPORT}/wenxin.json", read(f"{EXPORT}/wenxin.json") | {"final": False})
    accept_changes(Path(EXPORT))
    with pytest.raises(UserError, match="These do"):
        wenxin.load(too_high)


def test_a_model_without_a_trained_head_does_not_predict(encoder):
    with pytest.raises(UserError, match="no trained head"):
        wenxin.load(encoder)


def test_a_pair_is_refused_by_a_model_of_one_text(run):
    with pytest.raises(UserError, match="Item 1: this model takes one text"):
        wenxin.load("run").predict(["好", ("好", "山")])


def test_an_export_that_differs_is_not_written(run, monkeypatch):
    write_graph = export.write_graph

    def other_weights(model, prefix):
        bias = model.classifier.bias.numpy()
        model.classifier.bias.set_value(bias + 0.05)
        names = write_graph(model, prefix)
        model.classifier.bias.set_value(bias)
        return names

    monkeypatch.setattr(export, "write_graph", other_weights)
    with pytest.raises(UserError, match="does not match the trained model"):
        wenxin.export("run", "exported")
    assert not list(Path().glob("*exported*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-64] + bytes(64), "does not reproduce the outputs"),
        (lambda data: data[:-64], "truncated"),
    ],
)
@pytest.mark.parametrize("runtime", ["eager", "graph"])
def test_loading_notices_damaged_weights_that_pass_the_checksums(run, damage, message, runtime):
    weights = Path(EXPORT, "model.pdiparams")
    weights.write_bytes(damage(weights.read_bytes()))
    accept_changes(Path(EXPORT))
    with pytest.raises(UserError, match=message):
        wenxin.load(EXPORT, runtime=runtime)


def test_an_export_carries_no_data_or_paths_of_the_user(run, trained, encoder):
    text = "".join(path.read_text() for path in Path(EXPORT).glob("*.json"))
    for private in (str(encoder), "train.tsv", max((row[0] for row in reviews(30)), key=len)):
        assert private not in text


def test_the_tokenizer_comes_alone_from_any_kind_of_folder(run, encoder):
    for name in ("run", EXPORT, encoder, encoder / "vocab.txt"):
        assert wenxin.load_tokenizer(name)("好A")["input_ids"] == [1, 5, VOCAB.index("a"), 2]


def test_without_tensorrt_it_says_so_and_runs(run, said):
    np.testing.assert_array_equal(probabilities("run", turn_on_trt=True), probabilities("run"))
    assert "this build of Paddle has no TensorRT" in said()


class TestAroundTensorrt:
    """Our side only: the converter is a stand-in that copies a graph."""

    @pytest.fixture
    def converter(self, run, here, monkeypatch):
        def convert(prefix, config):
            fake.calls.append(config)
            for suffix in (".json", ".pdiparams"):
                data = Path(prefix + suffix).read_bytes()
                data = data.replace(b'"1.tanh"', b'"1.cos"') if fake.lossy else data
                Path(config["save_model_dir"] + suffix).write_bytes(data)

        modes = SimpleNamespace(FP16="fp16")
        fake = SimpleNamespace(
            Input=dict, TensorRTConfig=dict, PrecisionMode=modes, convert=convert
        )
        fake.calls, fake.lossy = [], False
        monkeypatch.setitem(sys.modules, "paddle.tensorrt", fake)
        monkeypatch.setattr(tensorrt, "why_no_tensorrt", lambda device: None)
        monkeypatch.setattr(tensorrt, "_machine", lambda: "a card")
        monkeypatch.setenv("WENXIN_HOME", str(here / "cache"))
        return fake

    def test_an_engine_is_built_once_for_a_range_of_shapes(self, converter):
        for batch_size in (16, 16, 32):
            result = probabilities("run", turn_on_trt=True, batch_size=batch_size)
            np.testing.assert_allclose(result, probabilities("run"), atol=1e-5)
        assert len(converter.calls) == 2
        config = converter.calls[0]
        masks = {entry["name"]: entry["warmup_data"] for entry in config["inputs"]}[
            "attention_mask"
        ]
        assert [mask.shape for mask in masks] == [(1, 2), (16, 32), (16, 32)]
        assert config["precision_mode"] == "fp16" and all(mask.all() for mask in masks)

    def test_an_engine_that_strays_is_refused(self, converter):
        converter.lossy = True
        with pytest.raises(UserError, match="turn off turn_on_trt"):
            wenxin.load("run", turn_on_trt=True)

    def test_a_decoder_is_converted_with_its_cache(self, converter, decoder):
        wenxin.export(decoder, "graph", "paddle")
        converted, plain = wenxin.load("graph", turn_on_trt=True), wenxin.load(decoder)
        assert converted.generate("sky", max_new_tokens=5) == plain.generate(
            "sky", max_new_tokens=5
        )
        inputs = {entry["name"]: entry["warmup_data"] for entry in converter.calls[0]["inputs"]}
        assert list(inputs)[:4] == ["input_ids", "attention_mask", "past_key_0", "past_value_0"]
        for ids, mask, past in zip(*list(inputs.values())[:3], strict=True):
            assert mask.shape[1] == ids.shape[1] + past.shape[2]


def test_chat_refuses_a_model_that_generates_nothing(task, capsys):
    wenxin.train(task, ["trainer.max_steps=1"])
    assert main(["chat", "run"]) == 2
    assert "run is not a language model" in capsys.readouterr().err

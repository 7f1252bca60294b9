"""`wenxin quantize --bits`, and the embedding and head in 8 bits."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize

import wenxin_appzoo as wenxin
from tests.quantization.support import DENSE, SPARSE, quantize, set_up
from tests.support import read
from wenxin_appzoo.api.planning import read_run
from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.weights import write_tensors
from wenxin_appzoo.config import load_config
from wenxin_appzoo.quantization.budget import allocate
from wenxin_appzoo.reports.memory.estimate import Estimator

CALIBRATED = ("--calibration-data", "sft.jsonl")
TIED, UNTIED = (DENSE | {"tie_word_embeddings": it} for it in (True, False))


def logits(folder):
    """Of a prompt, and then of single tokens, which take other kernels."""
    decoding = wenxin.load(folder).runtime.start([40])
    fed = [*range(97, 127)], [0], [255]
    return np.concatenate([decoding.feed([ids], every_token=True).numpy() for ids in fed])


def kinds(folder):
    return {name: it["kind"] for name, it in read(f"{folder}/wenxin.json")["coded_layers"].items()}


@pytest.mark.parametrize("config", [TIED, UNTIED, SPARSE], ids=["tied", "untied", "experts"])
def test_a_budget_is_kept_and_buys_accuracy(here, capsys, config):
    set_up(here, config)
    weights = sum(it.size for it in open_tensors(Path("model")).values())
    said = quantize(capsys, "model", "wint4", *CALIBRATED, "--bits", "4", status=2)
    least = float(re.search(r"must be ([\d.]+) or more", said)[1])
    floats, errors = logits("model"), []
    for bits in (least, least + 1.5):
        to = f"in{bits}"
        result = quantize(capsys, "model", "wint4", *CALIBRATED, "--bits", str(bits), to=to)
        (file,) = Path(to).glob("*.safetensors")
        found = 8 * sum(len(it["data"]) for _, it in deserialize(file.read_bytes())) / weights
        assert bits - 0.15 < found <= bits
        assert result["bits_per_weight"] == pytest.approx(found, abs=1e-3)
        errors.append(np.median(np.square((ours := logits(to)) - floats)))
    assert errors[1] < errors[0] / 2
    assert {"int5", "int6"} & set(kinds(to).values())
    assert kinds(to)["network.embeddings.word"] == "int8"
    assert re.search(r"\d+ in int[56]", Path(to, "README.md").read_text())
    np.testing.assert_allclose(ours, logits(wenxin.export(to, "f", "huggingface")), atol=1e-4)


def test_a_matrix_that_the_loss_hardly_feels_gets_no_bits(here, capsys):
    set_up(here)
    path = Path("model/model.safetensors")
    tensors = dict(open_tensors(path))
    tensors["model.layers.0.mlp.down_proj.weight"] /= 100  # And so gate_up matters little, too.
    write_tensors(path, tensors)
    quantize(capsys, "model", "wint4", *CALIBRATED, "--bits", "6")
    plain = {name for name, kind in kinds("small").items() if kind == "int4"}
    assert plain == {"network.blocks.0.gate_up", "network.blocks.0.down"}


def test_what_does_not_fit_leaves_its_bytes_to_the_next_best():
    costs = {
        "large": [(0, 90), (9, 0)],
        "small": [(0, 8), (1, 2), (3, 0)],
        "idle": [(0, 0), (1, 0)],
    }
    assert allocate(costs, 8) == {"large": 0, "small": 2, "idle": 0}
    assert allocate(costs, 10) == {"large": 1, "small": 1, "idle": 0}


def test_qlora_trains_on_the_mixed_codes_as_they_are(here, capsys):
    set_up(here, TIED)
    quantize(capsys, "model", "wint4", *CALIBRATED, "--bits", "6")
    wenxin.export("small", "f", "huggingface")
    tuning = ["model.lora={}", "trainer.max_steps=3", "model.optimization.learning_rate=1e-2"]
    wenxin.train("sft.json", [*tuning, "model.pretrained=small", "model.quantization.type=wint4"])
    wenxin.train("sft.json", [*tuning, "model.pretrained=f", "trainer.output_path=floats"])
    np.testing.assert_allclose(tuned := logits("run"), logits("floats"), atol=2e-3)
    assert np.abs(tuned - logits("small")).max() > 0.1


def test_a_plan_counts_mixed_codes_as_they_are_stored(here, capsys):
    set_up(here, TIED)
    quantize(capsys, "model", "wint4", *CALIBRATED, "--bits", "6")
    quantize(capsys, "model", "wint4", *CALIBRATED, to="plain")

    def planned_less_stored(folder):
        settings = ["model.lora={}", f"model.pretrained={folder}", "model.quantization.type=wint4"]
        work, setup = read_run(load_config("sft.json", settings, "plan"), 1)
        stored = {name: it for name, it in open_tensors(Path(folder)).items() if ".blocks." in name}
        codes = sum(
            it.nbytes for name, it in stored.items() if name.endswith((".codes", ".scales"))
        )
        return Estimator(work).stages(setup)[0].weights - codes

    assert {"int5", "int6"} & set(kinds("small").values())
    assert planned_less_stored("small") == planned_less_stored("plain")

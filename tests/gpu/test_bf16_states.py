"""Master weights, gradients and moments in bf16, as the FP8 recipe has them."""

import gc
import shutil
from unittest.mock import patch

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.gpu import simulator
from tests.gpu.support import DEVICE, ON_DEVICE
from tests.quantization.support import SPARSE, set_up
from tests.support import checkpoint, curve, last_weights
from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.training.optimizer import Optimizer
from wenxin_appzoo.training.trainer import Trainer

pytestmark = [
    pytest.mark.skipif(DEVICE != "gpu", reason="other devices default to fp32"),
    pytest.mark.parametrize("precision", ["bf16"], indirect=True),
    pytest.mark.usefixtures("precision"),
]
QUIET = [ON_DEVICE, "dataset_reader.dev_reader=null"]
IN_BF16 = [f"model.optimization.{it}_dtype=bf16" for it in ("moments", "master")]
TABLE = "network.embeddings.word.weight"


def test_they_follow_the_curve_of_fp32_and_resume(here, language_tasks):
    settings = [*QUIET, "trainer.max_steps=20", "model.optimization.learning_rate=1e-3"]
    wenxin.train("sft.json", [*settings, "trainer.output_path=wide"])
    settings += [*IN_BF16, "trainer.save_steps=16"]
    wenxin.train("sft.json", settings)
    unbroken, wide = curve("run"), curve("wide")
    assert np.mean(wide[-4:]) < 0.95 * np.mean(wide[:4])
    assert unbroken != wide and unbroken == pytest.approx(wide, rel=0.02)
    shutil.rmtree(checkpoint("run", 20))
    wenxin.train("sft.json", [*settings, "trainer.save_inference_model=true"], resume=True)
    assert curve("run") == pytest.approx(unbroken, rel=0 if simulator.current() else 5e-3)
    table, exported = last_weights("run")[TABLE], "run/save_inference_model/inference_step_20"
    assert not (table.view(np.uint32) & 0xFFFF).any()
    exported = open_tensors(here / exported)
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], table)


@pytest.mark.simulated
def test_the_fp8_recipe_holds_three_bytes_a_parameter(here):
    set_up(here, SPARSE | {"num_hidden_layers": 5})
    train, step, held = Trainer.train, Optimizer.step, {}

    def loaded(trainer):
        held["loading"] = paddle.device.cuda.max_memory_allocated()
        train(trainer)

    def stepping(*arguments):
        held["gradients"] = paddle.device.cuda.memory_allocated()
        paddle.device.cuda.reset_max_memory_allocated()
        norm = step(*arguments)
        held["step"] = paddle.device.cuda.max_memory_allocated()
        return norm

    settings = [*QUIET, *IN_BF16, "model.quantization.type=fp8", "trainer.max_steps=2"]
    gc.collect()
    paddle.device.cuda.reset_max_memory_allocated()
    before = paddle.device.cuda.memory_allocated()
    with patch.object(Trainer, "train", loaded), patch.object(Optimizer, "step", stepping):
        wenxin.train("sft.json", [*settings, "trainer.parallel.offload_optimizer=true"])
    sizes = [it.size for it in last_weights("run").values()]
    held = {name: it - before for name, it in held.items()}
    print({name: it / sum(sizes) for name, it in held.items()}, max(sizes) / sum(sizes))
    assert 3 < held["gradients"] / sum(sizes) < 3.3
    assert held["loading"] < sum(sizes)  # All the masters would take twice that.
    assert held["step"] - held["gradients"] < 40 * max(sizes)

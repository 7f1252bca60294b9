"""AdamW's state in bf16, and the gradients that it takes."""

import shutil

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.support import assert_same_weights, checkpoint, curve, last_weights, read
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels import flat
from wenxin_appzoo.kernels.adamw import AdamW


def test_steps_below_the_last_bit_add_up_and_the_second_moment_decays(monkeypatch):
    """Rounded to the nearest, neither the weights nor that moment would ever move."""
    monkeypatch.setattr(flat, "CHUNK", 3000)

    def means(dtype):
        state = [paddle.full([4096], it).astype(dtype) for it in (1.5, 0.5, 1.5)]
        optimizer = AdamW(0.9, 0.999, 1e-8)
        optimizer.powers[:] = 0
        for step in range(150):
            with optimizer.step([gradient := paddle.ones([4096])], 0.5):
                optimizer.update(gradient, state, rate=1e-3, decay=0.0, seed=[step])
        return np.array([it.astype("float32").mean().item() for it in state[::2]])

    moved = 1.5 - means("float32")
    assert min(moved) > 0.05
    assert 1.5 - means("bfloat16") == pytest.approx(moved, rel=0.03)


def test_moments_in_bf16_follow_fp32_and_resume_exactly(language_tasks, said):
    settings = ["trainer.max_steps=12", "trainer.save_steps=8", "dataset_reader.dev_reader=null"]
    wenxin.train("sft.json", [*settings, "trainer.output_path=wide"])
    settings += [f"model.optimization.{it}_dtype=bf16" for it in ("moments", "master")]
    wenxin.train("sft.json", settings)
    assert "master_dtype has no effect: a CPU" in said()
    assert curve("wide") != curve("run") == pytest.approx(curve("wide"), rel=5e-3)
    unbroken = last_weights("run")
    shutil.rmtree(checkpoint("run", 12))
    wenxin.train("sft.json", settings, resume=True)
    assert_same_weights(last_weights("run"), unbroken)


def test_a_sparse_gradient_is_refused(task, own_classes):
    @wenxin.register
    class Sparse(wenxin.Model.by_name("Classification")):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.table = paddle.nn.Embedding(9, 1, sparse=True)

        def run(self, batch):
            return super().run(batch) * self.table(paddle.to_tensor([1]))

    with pytest.raises(UserError, match="sparse=True"):
        wenxin.train(task, ["model.type=Sparse"])


def test_a_model_may_drop_blocks(task, own_classes):
    @wenxin.register
    class Shallow(wenxin.Model.by_name("Classification")):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            del self.network.blocks[-1]

    folder = read(task)["model"]["pretrained"]
    scratch = "model.pretrained=null", f"model.config_path={folder}/config.json"
    vocabulary = f"dataset_reader.train_reader.config.vocab_path={folder}/vocab.txt"
    settings = ["model.type=Shallow", "trainer.max_steps=2", *scratch, vocabulary]
    assert wenxin.train(task, settings)["steps"] == 2

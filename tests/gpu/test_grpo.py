"""GRPO and generation during training, on an accelerator."""

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.gpu.support import ON_CPU, ON_DEVICE
from tests.grpo import set_up_grpo
from tests.support import curve
from wenxin_appzoo.models.grpo import Grpo

STEPS = "trainer.max_steps=3", "model.optimization.init_loss_scaling=128", "model.beta=0.1"


@pytest.mark.parametrize("adapter", [[], ["model.lora.rank=4"]])
def test_a_group_is_sampled_from_its_own_prompt_and_the_weights_of_now(
    here, precision, adapter, monkeypatch
):
    """Near a temperature of 0, each sampled token is all but the likeliest in training too."""
    set_up_grpo(here)
    found, loss = [], Grpo.loss

    def noting(model, outputs, batch):
        found.extend(outputs.tolist())
        return loss(model, outputs, batch)

    monkeypatch.setattr(Grpo, "loss", noting)
    settings = ON_DEVICE, f"trainer.precision={precision}", "model.temperature=0.05", *adapter
    wenxin.train("grpo.json", [*STEPS, *settings, "model.optimization.learning_rate=0.03"])
    assert len(found) > 50 and np.mean(found) > -0.5 and np.min(found) > -10
    assert curve("run", "kl")[0] < 1e-6 < curve("run", "kl")[-1]


def test_fp32_follows_the_cpu(here):
    set_up_grpo(here)
    settings = *STEPS, "model.num_iterations=2"
    wenxin.train("grpo.json", [*settings, ON_DEVICE, "trainer.precision=fp32"])
    wenxin.train("grpo.json", [*settings, *ON_CPU])
    for key in ("loss", "grad_norm", "kl"):
        assert curve("run", key) == pytest.approx(curve("cpu", key), rel=1e-3, abs=1e-6)

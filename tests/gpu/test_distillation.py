"""A teacher and its student on an accelerator."""

import pytest

import wenxin_appzoo as wenxin
from tests.gpu.support import ON_CPU, ON_DEVICE
from tests.gpu.test_against_cpu import STEADY, TOLERANCES
from tests.language import write_decoder
from tests.support import curve


@pytest.mark.parametrize(
    ("precision", "setting"),
    [
        ("bf16", "model.lora=null"),
        ("bf16", "model.teacher.temperature=2"),
        ("fp16", "model.lora={}"),
    ],
    indirect=["precision"],
)
def test_distillation_follows_the_cpus_curve(language_tasks, here, monkeypatch, precision, setting):
    write_decoder(here / "teacher", seed=1)
    settings = ["model.teacher.path=teacher", "trainer.max_steps=3", setting]
    settings += ["model.optimization.learning_rate=1e-3", "dataset_reader.dev_reader=null"]
    wenxin.train("sft.json", [*settings, *ON_CPU])
    monkeypatch.setenv("WENXIN_HOME", str(here / "home"))  # So the teacher runs there too.
    wenxin.train("sft.json", [*settings, *STEADY, ON_DEVICE, f"trainer.precision={precision}"])
    for key in ("cross_entropy", "teacher_loss", *["grad_norm"] * ("{}" not in setting)):
        assert curve("run", key) == pytest.approx(curve("cpu", key), rel=2 * TOLERANCES[precision])

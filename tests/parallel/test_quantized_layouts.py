"""Quantized training under `fleetrun`, against one process."""

import pytest

from tests.parallel.layouts import LORA, assert_matches_one_process, layout, train, train_alone
from tests.quantization.support import DENSE, SPARSE, set_up
from tests.support import checkpoint, curve
from wenxin_appzoo.checkpoints.saved import find_model

pytestmark = pytest.mark.slow

TYPE = "model.quantization.type"
FIRST_SPLIT = "network.blocks.0.attention_out"


@pytest.mark.parametrize(
    ("method", "config", "ranks", "dora"),
    [
        ("wint4/8", SPARSE, layout(tp_size=2, pp_size=2), "false"),
        ("nf4", DENSE, layout(2, sharding_stage=2), "false"),
        ("wint8", DENSE, layout(tp_size=2), "true"),
    ],
)
def test_lora_on_a_quantized_base(here, method, config, ranks, dora):
    set_up(here, config)
    settings = [*LORA, f"{TYPE}={method}", f"model.lora.dora={dora}"]
    train_alone("sft.json", *settings)
    train("sft.json", *ranks, *settings, "trainer.save_inference_model=true")
    assert_matches_one_process()


@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        (SPARSE, layout(tp_size=2)),
        (SPARSE, layout(tp_size=2, pp_size=2, ep_size=2)),
        (DENSE, layout(2, sharding_stage=1, pp_size=2)),
    ],
)
def test_fp8(here, config, ranks):
    """Sums over ranks differ in their last bits, which tips some values over to the next code."""
    set_up(here, config)
    settings = [f"{TYPE}=fp8", "model.quantization.live_scale_steps=4", "trainer.save_model_step=1"]
    train_alone("sft.json", *settings)
    train("sft.json", *ranks, *settings, "trainer.save_inference_model=true")
    # Nothing is summed before this layer, whose input the ranks split.
    ours, alone = (find_model(checkpoint(run, 1)).manifest.ranges for run in ("run", "single"))
    assert ours[FIRST_SPLIT] == pytest.approx(alone[FIRST_SPLIT], rel=1e-5)
    assert curve("run")[:2] == pytest.approx(curve("single")[:2], rel=2e-3)
    assert curve("run") == pytest.approx(curve("single"), rel=0.02)
    assert find_model("run").manifest.ranges == pytest.approx(
        find_model("single").manifest.ranges, rel=0.1
    )

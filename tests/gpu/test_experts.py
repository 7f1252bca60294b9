"""Token dispatch and grouped matmuls on an accelerator, against NumPy."""

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.experts import write_experts
from tests.gpu import simulator
from tests.gpu.support import DEVICE, ON_CPU
from tests.gpu.updates import second_update
from tests.kernels.support import random, value_and_gradients
from tests.language import write_language_tasks
from tests.support import curve
from wenxin_appzoo.kernels import grouped
from wenxin_appzoo.kernels.dispatch import Dispatch, OneToken
from wenxin_appzoo.kernels.precision import autocast
from wenxin_appzoo.networks.layers.basic import float_matmul

TOLERANCES = {"fp32": 2e-3, "fp16": 5e-3, "bf16": 3e-2}
FLASH = pytest.mark.skipif(DEVICE != "gpu", reason="Plain attention multiplies in fp32.")
PICKS = {
    "even": np.arange(192).reshape(-1, 2) % 6,
    "uneven": np.array([[1, 5]] * 9 + [[1, 2]] * 70 + [[4, 1]] * 21),  # None go to 0 or 3.
    "one expert": np.full((40, 1), 3),
    "one token": np.array([[4, 0, 1]]),
}


def set_up(folder, name="model", **changes):
    """One dense block, and one of experts."""
    write_language_tasks(folder, write_experts(folder / name, num_hidden_layers=2, **changes))


def dispatched(picks, weights=2**26):
    on_device = paddle.to_tensor(picks)
    return OneToken(on_device) if len(picks) == 1 else Dispatch(on_device, 6, weights)


def spread(dispatch, x):
    return dispatch.to_experts(x, paddle.zeros(dispatch.chosen.shape))[0]


@pytest.mark.every_device
@pytest.mark.parametrize("gathered", [0, 2**26], ids=["runs", "tiles"])
@pytest.mark.parametrize("picks", PICKS.values(), ids=PICKS)
def test_every_token_gets_its_experts_values_and_gradients(picks, gathered, precision, monkeypatch):
    monkeypatch.setattr(grouped, "GATHERED_AT_ONCE", gathered)
    x, weight, gates = random(len(picks), 24), random(6, 24, 40), random(*picks.shape)

    def mixture(x, weight, gates):
        with autocast(precision):
            dispatch = dispatched(picks)
            rows, gates = dispatch.to_experts(x, gates)
            rows = float_matmul(rows, weight, None, dispatch.groups)
            return dispatch.combine(rows * gates.astype(rows.dtype))

    dy, chosen = random(len(picks), 40, seed=9), np.eye(6)[picks]
    expected = (
        np.einsum("ti,tkio,tk->to", x, weight[picks], gates),
        np.einsum("to,tkio,tk->ti", dy, weight[picks], gates),
        np.einsum("ti,to,te->eio", x, dy, np.einsum("tk,tke->te", gates, chosen)),
        np.einsum("ti,tkio,to->tk", x, weight[picks], dy),
    )
    for ours, theirs in zip(
        value_and_gradients(mixture, (x, weight, gates)), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=TOLERANCES[precision] * np.abs(theirs).max())


@pytest.mark.simulated
@pytest.mark.parametrize(("loads", "matmuls"), [([40, 33, 37, 30], 1), ([9, 5, 2000, 3, 7], 3)])
def test_neighbors_share_a_matmul_but_are_not_padded_to_a_busy_expert(loads, matmuls, monkeypatch):
    monkeypatch.setattr(grouped, "GATHERED_AT_ONCE", 0)
    dispatch = dispatched(np.arange(len(loads)).repeat(loads)[:, None], weights=2**23)
    rows, weight = spread(dispatch, paddle.ones([sum(loads), 96])), paddle.ones([6, 96, 96])
    with simulator.record() as ran:
        grouped.grouped_linear(rows, weight, dispatch.groups)
    assert ran.launches("matmul") == matmuls and rows.shape[0] < 1.2 * sum(loads)
    assert not ran.launches("gather") + ran.launches("contiguous") + ran.copies("d2d")


def test_a_frozen_stack_in_16_bits_is_widened_a_few_experts_at_a_time(monkeypatch):
    monkeypatch.setattr(grouped, "DECODED_AT_ONCE", 4 * 24 * 40)
    picks, x, weight = PICKS["even"], random(96, 24), random(6, 24, 40).astype(np.float16)
    dispatch = dispatched(picks)
    rows = spread(dispatch, paddle.to_tensor(x))
    found = dispatch.combine(
        grouped.grouped_linear(rows, paddle.to_tensor(weight), dispatch.groups)
    )
    assert found.dtype == paddle.float32
    np.testing.assert_allclose(found.numpy(), np.einsum("ti,tkio->to", x, weight[picks]), atol=0.03)


@pytest.mark.simulated
@pytest.mark.parametrize("tuning", ["model.lora={}", "trainer.seed=1"], ids=["lora", "full"])
def test_launches_and_copies_do_not_grow_with_the_number_of_experts(here, tuning):
    def update(experts):
        set_up(here, str(experts), moe_num_experts=experts)
        where = f"trainer.output_path=run{experts}"
        return second_update("sft.json", tuning, "trainer.is_recompute=true", where)

    few, many = update(32), update(128)
    assert many.launches() <= few.launches()
    assert many.copies("h2d") == few.copies("h2d")
    # The loss, the norm, and the router's picks, which recomputation does not read again.
    assert many.copies("d2h") <= 3


@FLASH
@pytest.mark.simulated
def test_routers_compute_in_fp32_and_experts_in_16_bits(here):
    set_up(here)
    with simulator.as_device("a100"):
        ran = second_update("sft.json", "model.lora={}", "trainer.precision=fp16")
    assert {dtype for _, dtype in ran.kernels("topk")} == {"float32"}
    assert ran.launches("matmul", "float32") + ran.launches("linear_v2", "float32") == 1


@pytest.mark.parametrize("quantization", [[], ["model.quantization.type=nf4"]])
def test_dora_on_padded_experts_follows_the_cpus_curve(here, quantization):
    set_up(here)
    settings = ["model.lora.dora=true", "trainer.is_recompute=true", *quantization]
    second_update("sft.json", "trainer.precision=fp32", *settings)
    wenxin.train("sft.json", [*ON_CPU, "trainer.max_steps=2", *settings])
    for key in ("loss", "grad_norm", "balance_loss"):
        assert curve("run", key) == pytest.approx(curve("cpu", key), rel=5e-3)


@pytest.mark.simulated
@pytest.mark.parametrize(("gathered", "copies"), [(2**26, 0), (0, 1)], ids=["small", "large"])
def test_a_token_reads_only_its_own_experts(gathered, copies, monkeypatch):
    """Small experts are chosen on the device. Large ones would cost too much to copy."""
    monkeypatch.setattr(grouped, "GATHERED_AT_ONCE", gathered)
    picks, x, weight = PICKS["one token"], random(1, 24), random(6, 24, 40)
    weight[[2, 3, 5]] = np.nan
    dispatch, tensors = dispatched(picks), list(map(paddle.to_tensor, (x, weight)))
    with simulator.record() as ran:
        rows = [
            grouped.grouped_linear(spread(dispatch, tensors[0]), tensors[1], dispatch.groups)
            for _ in range(2)
        ]
    assert (ran.copies("d2h"), ran.copies("h2d")) == (copies, 0)
    np.testing.assert_allclose(rows[1].numpy(), x[0] @ weight[picks[0]], atol=1e-4)


def test_a_mixture_replies_as_on_the_cpu(here):
    write_experts(here / "model")
    for prompts in (["sky"], ["sky", "a ripe banana"]):
        expected, found = (
            wenxin.load("model", PADDLE_PLACE_TYPE=place).generate(prompts, max_new_tokens=4)
            for place in ("cpu", DEVICE)
        )
        assert found == expected

"""Quantized matmuls on an accelerator, against NumPy and against the CPU."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.gpu import simulator
from tests.gpu.support import DEVICE, ON_CPU, ON_DEVICE
from tests.gpu.test_experts import FLASH, PICKS, dispatched, spread
from tests.gpu.updates import second_update
from tests.kernels.support import random, value_and_gradients
from tests.kernels.test_quantized import codes_of
from tests.quantization.support import DENSE, SPARSE, quantize, set_up
from tests.support import curve
from wenxin_appzoo.kernels import grouped, weight_only
from wenxin_appzoo.kernels.fast_paths import capability
from wenxin_appzoo.kernels.precision import HALF_TYPES, autocast, autocast_type
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix, frozen_linear
from wenxin_appzoo.kernels.quantized_weight import KINDS

FORMS = [*KINDS, "fused int8", "fused int4"]


def on_device(form, *shape):
    """The matrix, and its values."""
    codes = codes_of(form.split()[-1], *shape)
    if form in KINDS:
        return QuantizedMatrix.of(codes), codes.values()
    if obstacle := weight_only.WEIGHT_ONLY.unavailable("bfloat16", codes.kind):
        pytest.skip(obstacle)
    return weight_only.WeightOnly(codes, capability()), codes.values()


def ones(form, *shape):
    return paddle.ones(shape, "float16" if form in KINDS else "bfloat16")


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02 * np.abs(theirs).max())


def settings_for(method):
    tuning = "trainer.seed=1" if method in ("fp8", "int8") else "model.lora={}"
    rates = ["model.optimization.learning_rate=1e-4", "model.optimization.init_loss_scaling=128"]
    return [f"model.quantization.type={method}", tuning, *rates]


@pytest.mark.every_device
@pytest.mark.parametrize("form", FORMS)
def test_a_product_and_its_gradient_have_the_autocast_type(form, precision):
    (matrix, values), x, dy = on_device(form, 64, 192), random(5, 192), random(5, 64, seed=9)
    for addend in (None, random(64), random(5, 64)):

        def product(x, addend=addend):
            with autocast(precision):
                added = None if addend is None else paddle.to_tensor(addend)
                y = frozen_linear(x, added, matrix, None)
                assert y.dtype == autocast_type()
                return y

        expected = x @ values.T + (0 if addend is None else addend), dy @ values
        assert_close(value_and_gradients(product, [x]), expected)
    np.testing.assert_allclose(matrix.weight().numpy(), values.T, rtol=2**-8)  # Of bf16 scales.


@pytest.mark.parametrize("kind", KINDS)
def test_codes_come_back_from_the_device_as_they_went(kind):
    codes = codes_of(kind, 3, 7, 130)
    matrix = QuantizedMatrix.of(codes)
    np.testing.assert_array_equal(matrix.codes().levels, codes.levels)
    np.testing.assert_array_equal(matrix.weight().numpy(), codes.values().swapaxes(1, 2))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("picks", PICKS.values(), ids=PICKS)
def test_products_with_a_stack_of_experts(form, picks, monkeypatch):
    monkeypatch.setattr(grouped, "DECODED_AT_ONCE", 4 * 64 * 128)
    (matrix, values), x = on_device(form, 6, 64, 128), random(len(picks), 128)

    def mixture(x):
        with autocast("fp16"):
            dispatch = dispatched(picks)
            return dispatch.combine(
                frozen_linear(spread(dispatch, x), None, matrix, dispatch.groups)
            )

    own, dy = values[picks].sum(axis=1), random(len(picks), 64, seed=9)
    expected = np.einsum("ti,toi->to", x, own), np.einsum("to,toi->ti", dy, own)
    assert_close(value_and_gradients(mixture, [x]), expected)


@pytest.mark.simulated
@pytest.mark.parametrize("form", FORMS)
def test_decoding_takes_no_fp32_copy_and_no_upload(form):
    (matrix, values), dy = on_device(form, 512, 512), ones(form, 2, 512)
    matrix.backward(dy, None)
    with simulator.record() as idle:
        pass
    with simulator.record() as ran:
        matrix.backward(dy, None)
    # Each bit below the upper four is looked up on its own, and added.
    size, launches = {"int5": (5.5, 14), "int6": (5.8, 19)}.get(form, (3.2, 7))
    assert ran.peak_memory - idle.peak_memory < size * values.size
    assert (ran.launches() <= launches, ran.copies("h2d"), ran.copies("d2h")) == (True, 0, 0)


@pytest.mark.simulated
@pytest.mark.parametrize("form", ["nf4", "fused int4"])
def test_a_token_decodes_only_its_own_experts(form):
    (matrix, values), picks = on_device(form, 32, 128, 128), np.array([[7, 2]])
    rows, groups = ones(form, 2, 128), dispatched(picks).groups
    found = matrix.forward(rows, None, groups).astype("float32").numpy()
    assert_close([found], [values[picks[0]].sum(axis=-1)])
    with simulator.record() as idle:
        pass
    with simulator.record() as ran:
        matrix.forward(rows, None, groups)
    assert ran.peak_memory - idle.peak_memory < 5 * values[:2].size


@pytest.mark.parametrize("method", ["wint4/8", "nf4", "fp8"])
def test_quantized_experts_follow_the_cpus_curve(here, method):
    set_up(here, SPARSE)
    settings = [*settings_for(method), "trainer.max_steps=3"]
    settings += ["trainer.parallel.offload_optimizer=true"] * (method == "fp8")
    wenxin.train("sft.json", [*settings, *ON_CPU])
    wenxin.train("sft.json", [*settings, ON_DEVICE, "trainer.save_inference_model=true"])
    assert curve("run") == pytest.approx(curve("cpu"), rel=0.05)


@FLASH
@pytest.mark.simulated
@pytest.mark.parametrize("half", HALF_TYPES)
@pytest.mark.parametrize("method", ["wint8", "wint4", "nf4", "fp8", "int8"])
def test_training_stays_in_16_bits_with_flash_attention(here, method, half):
    set_up(here)
    settings, dtype = settings_for(method), HALF_TYPES[half]
    with simulator.as_device("h100"):
        ran = second_update("sft.json", *settings, f"trainer.precision={half}")
    assert ran.launches("flashmask_attention", dtype) == DENSE["num_hidden_layers"]
    assert ran.launches("flashmask_attention_grad", dtype) == DENSE["num_hidden_layers"]
    products = 4 * DENSE["num_hidden_layers"]
    # QAT rotates each master weight once an update.
    assert ran.launches("matmul*", "float32") == products * (method in ("fp8", "int8"))
    assert ran.launches("weight_only_linear") == products * method.startswith("wint")
    assert ran.launches("fp8_fp8_half_gemm_fused") == products * (method == "fp8")
    assert ran.copies("d2h") < 4 and ran.copied_bytes("h2d") < 4096
    wenxin.train("sft.json", [*settings, *ON_CPU, "trainer.max_steps=2"])
    assert curve("run") == pytest.approx(curve("cpu"), rel=0.02)


@FLASH
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("method", "kernel", "fault"),
    [
        ("wint8", "weight_only_linear", simulator.corrupting),
        ("wint4", "weight_dequantize", simulator.corrupting),
        ("wint4", "weight_quantize", simulator.failing),
        ("fp8", "fp8_fp8_half_gemm_fused", simulator.corrupting),
        ("wint8", "weight_only_linear", None),
    ],
)
def test_without_a_working_kernel_the_weights_are_decoded(here, monkeypatch, method, kernel, fault):
    monkeypatch.setenv("WENXIN_HOME", str(here / "home"))  # Which remembers no earlier pass.
    set_up(here)
    with (
        simulator.as_device("h100" if fault else "v100"),
        fault(kernel) if fault else nullcontext(),
    ):
        assert not second_update("sft.json", *settings_for(method)).launches(kernel)
    wenxin.train("sft.json", [*settings_for(method), *ON_CPU, "trainer.max_steps=2"])
    assert curve("run") == pytest.approx(curve("cpu"), rel=0.02)


@pytest.mark.parametrize("method", ["wint4/8", "wint4", "nf4", "fp8", "int8"])
def test_a_quantized_mixture_gives_the_cpus_logits(here, capsys, method):
    set_up(here, SPARSE | {"moe_k": 4})  # With all experts in use, rounding cannot pick others.
    flags = ["--calibration-data", "sft.jsonl"] * (method in ("wint4/8", "wint4", "fp8"))
    quantize(capsys, "model", method, *flags, *["--bits", "5.5"] * (method == "wint4"))

    def logits(folder, place):
        decoding = wenxin.load(folder, PADDLE_PLACE_TYPE=place, dtype="fp32").runtime.start([20])
        return np.concatenate(
            [decoding.feed([ids]).numpy() for ids in ([*range(60, 72)], [9], [7])]
        )

    floats, expected = logits("model", "cpu"), logits("small", "cpu")
    error, rounding = (np.linalg.norm(it - expected) for it in (logits("small", DEVICE), floats))
    # The fused kernels give bf16, after which some activations round to another FP8 value.
    assert error < rounding * {"fp8": 0.75, "wint4/8": 0.25, "wint4": 0.25}.get(method, 0.01)

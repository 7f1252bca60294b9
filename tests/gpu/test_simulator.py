"""The simulator's counters and faults, on which the other tests rely."""

import numpy as np
import paddle
import pytest

from tests.gpu import simulator
from tests.gpu.simulator.host_arrays import LARGE, uniform_weights
from tests.support import ROOT, shell

pytestmark = pytest.mark.simulated
MB = 1 << 20


def product(dtype="float32"):
    x = paddle.ones([2, 3], dtype)
    return paddle.matmul(x, x, transpose_y=True).astype("float32").numpy()[0, 0]


def test_it_counts_launches_copies_and_memory():
    with simulator.record() as outer:
        with simulator.record() as idle:
            pass
        with simulator.record() as inner:
            paddle.to_tensor(np.zeros(MB, "float32")).astype("bfloat16")
        assert product("bfloat16") == 3
    assert inner.kernels() == {("cast", "float32"): 1}
    assert (inner.copied_bytes("h2d"), inner.copies("d2h")) == (4 * MB, 0)
    assert (outer.launches("mat*", "bfloat16"), outer.copies("d2h")) == (1, 1)
    assert outer.peak_memory == inner.peak_memory
    assert inner.peak_memory - idle.peak_memory == pytest.approx(6 * MB, rel=0.01)


def test_faults_last_for_their_block():
    with simulator.failing("gelu", "matmul"), pytest.raises(OSError, match="CUDA error"):
        product()
    with simulator.corrupting("matmul"):
        assert product() == 4.75
    with simulator.memory_limit(8 * MB):
        paddle.ones([MB])
        with pytest.raises(MemoryError, match="Out of memory"):
            paddle.ones([64 * MB])
    assert product() == 3


def test_it_refuses_what_cuda_would():
    with simulator.as_device("v100"):
        assert product("float16") == 3
        with pytest.raises(ValueError, match="capability >= 80"):
            product("bfloat16")
    with pytest.raises(RuntimeError, match="not registered"):
        paddle.ones([2], "bfloat16").amax()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: np.concatenate([x.T, x.T], axis=-1).astype("float16"),
        lambda x: np.abs(np.pad(x, [(0, 0), (0, 8)]).reshape(4, -1, 8)).max(axis=-1),
        lambda x: np.stack([x, x], 1).sum(0, keepdims=True) + 1,
        lambda x: np.searchsorted([-1, 1], np.repeat(x, 2, axis=-1)),
        lambda x: np.repeat(x[:, :8], 64, axis=-1) + 1,
        lambda x: x[None][..., np.arange(3, 9), :],
        lambda x: np.linalg.norm(x - 2, axis=1),
        lambda x: np.isfinite(x[:, :2] @ x[:2]).all(),
    ],
)
def test_skipped_work_on_the_host_gives_what_numpy_would(work, monkeypatch):
    monkeypatch.setenv("SIMULATOR_SHAPES_ONLY", "1")
    with uniform_weights():
        found = np.asarray(work(np.empty((LARGE // 512, 512), "float32")))
    np.testing.assert_array_equal(
        found, work(np.zeros((LARGE // 512, 512), "float32")), strict=True
    )


@pytest.mark.slow
def test_a_7b_model_trains_with_lora_in_18_gb():
    output = shell(
        "python",
        ROOT / "benchmarks/gpu_shapes.py",
        "lora",
        **simulator.environment("a100", shapes_only=True),
    ).stdout
    _, _, peak, whole, plan, _, flash, *_ = output.splitlines()[-1].split()
    assert 14 < float(peak) <= float(whole) <= 18  # The weights alone take 14 GB.
    assert float(plan) == pytest.approx(float(peak), rel=0.1)
    assert int(flash) == 2 * 28  # Gradient checkpointing runs each block twice.


@pytest.mark.slow
def test_a_rank_of_112_needs_what_the_plan_says():
    """The 300B at 32K, with TP, SP, EP and a pipeline."""
    words = ROOT / "benchmarks/gpu_ranks.py", "sft/ernie_4.5_300b_a47b_full_32k"
    _, gpus, _, peak, plan, _, whole, *_ = shell("python", *words).stdout.splitlines()[-1].split()
    assert int(gpus) == 112
    assert float(plan) == pytest.approx(float(peak), rel=0.1)
    assert 45 < float(peak) <= float(whole) <= 72  # 18 bytes a parameter come to 45 GB.

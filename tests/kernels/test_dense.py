"""Products, and what the backward pass keeps."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.support import assert_agree, random
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.kernels import activations, dense
from wenxin_appzoo.kernels.cpu import usable_builds
from wenxin_appzoo.kernels.panels import Panels

# Around the edges of a vector, a tile, a block, and the choice of a route.
SIZES = st.sampled_from([1, 2, 5, 6, 7, 8, 17, 24, 25, 49, 64, 65, 97, 256, 257, 530, 1100])


def test_the_kernels_were_compiled():
    builds = usable_builds()
    assert "portable" in builds, "Install a C++17 compiler, then this package again."
    assert list(builds) == builds["portable"].runnable.split()


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans())
def test_matmul_equals_numpy_in_double_precision(m, n, k, transpose_a, transpose_b):
    a, b = random(m, k), random(k, n, seed=1)
    stored = (x.T.copy() if turned else x for x, turned in [(a, transpose_a), (b, transpose_b)])
    product = dense.matmul(*map(paddle.to_tensor, stored), transpose_a, transpose_b)
    np.testing.assert_allclose(product.numpy(), a.astype(float) @ b, atol=2e-4)


def test_a_gradient_of_more_rows_than_are_packed_at_once():
    x, dy = random(30, 4200), random(30, 40)
    product = dense.matmul(paddle.to_tensor(x), paddle.to_tensor(dy), transpose_a=True)
    np.testing.assert_allclose(product.numpy(), x.T @ dy, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 7, 300, 4200])
@pytest.mark.parametrize("addend", ["none", "bias", "matrix"])
def test_linear(rows, addend):
    addends = {"none": [], "bias": [random(37)], "matrix": [random(rows, 37)]}[addend]
    arrays = random(rows, 270), random(270, 37), *addends
    assert_agree(dense.linear, lambda x, w, b=0: paddle.matmul(x, w) + b, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("m, k, n, rank, addends", [(90, 70, 37, 3, 0), (9, 801, 1100, 25, 1)])
@pytest.mark.usefixtures("compiled")
def test_adapted_linear(m, k, n, rank, addends, dtype):
    held = paddle.to_tensor(random(k, n)).astype(dtype)
    weight = held.astype("float32")
    arrays = random(m, k), random(k, rank), random(rank, n), *[random(m, n)] * addends
    assert_agree(
        lambda x, down, up, addend=None: dense.adapted_linear(x, held, down, up, addend),
        lambda x, down, up, addend=0: x @ weight + x @ down @ up + addend,
        *arrays,
    )


def test_views_are_read_as_they_look():
    x, weight = random(9, 12), random(5, 6)
    result = dense.linear(paddle.to_tensor(x)[2:, 3:9], paddle.to_tensor(weight).T)
    np.testing.assert_allclose(result.numpy(), x[2:, 3:9] @ weight.T, atol=1e-5)


@pytest.mark.parametrize("weight, bias", [([4, 3], [3]), ([5, 3], [2]), ([5, 3], [6, 3])])
def test_shapes_that_do_not_fit_are_refused(weight, bias):
    with pytest.raises(ValueError):
        dense.linear(paddle.ones([7, 5]), paddle.ones(weight), paddle.ones(bias))


def test_a_frozen_weight_gets_no_gradient():
    x = paddle.to_tensor(random(7, 5), stop_gradient=False)
    weight, bias = paddle.to_tensor(random(5, 3)), paddle.to_tensor(random(3))
    dense.linear(x, weight, bias).sum().backward()
    np.testing.assert_allclose(x.grad.numpy()[0], weight.numpy().sum(1), rtol=1e-5)
    assert weight.grad is None and bias.grad is None


@pytest.mark.parametrize(
    "make, frozen, held",
    [(paddle.sin, False, True), (paddle.sin, True, False), (activations.gelu, False, False)],
)
def test_an_input_is_kept_only_if_needed_and_dear(compiled, make, frozen, held):
    x = make(paddle.to_tensor(random(7, 5), stop_gradient=False))
    y = dense.linear(x, paddle.to_tensor(random(5, 3), stop_gradient=frozen))
    x = weakref.ref(x)
    gc.collect()
    assert (x() is not None) == held
    y.sum().backward()
    assert x() is None


@pytest.mark.parametrize("changed", [False, True])
def test_a_cheap_input_is_made_again_unless_it_was_changed(changed):
    def chain(gelu, linear):
        return lambda x, w: linear(gelu(x).scale_(2) if changed else gelu(x), w)

    reference = chain(paddle.nn.functional.gelu, paddle.matmul)
    assert_agree(chain(activations.gelu, dense.linear), reference, random(7, 5), random(5, 3))


def test_results_depend_neither_on_threads_nor_on_other_callers(compiled):
    pairs = [(random(m, 300), random(300, 530)) for m in (1, 8, 200)]
    pairs = [tuple(map(paddle.to_tensor, pair)) for pair in pairs]

    def products(_=None):
        return [dense.matmul(a, b).numpy().tobytes() for a, b in pairs]

    compiled.set_threads(1)
    alone = products()
    compiled.set_threads(5)
    with ThreadPoolExecutor(3) as callers:
        assert all(result == alone for result in callers.map(products, range(30)))


@pytest.mark.parametrize("rows", [1, 3, 9, 70])
def test_weights_in_bf16_give_the_same_bits_as_in_fp32(compiled, rows):
    weights = paddle.to_tensor(random(100, 531)).astype("bfloat16")
    x = paddle.to_tensor(random(rows, 531, seed=1))
    narrow, wide = (dense.matmul(x, w, False, True) for w in (weights, weights.astype("float32")))
    np.testing.assert_array_equal(narrow.numpy(), wide.numpy())


@pytest.mark.parametrize("rank", [0, 19])
@pytest.mark.parametrize("shape", [(1, 1), (531, 100), (1700, 1403)])
def test_panels_give_a_row_the_same_bits_among_any_others_and_in_bf16(compiled, shape, rank):
    weights, lora = (
        random(*shape).astype(BFLOAT16),
        (random(shape[0], rank) / 9, random(rank, shape[1])),
    )
    x, addend = random(263, shape[0], seed=1), random(263, shape[1], seed=2)
    narrow, wide = (
        Panels(it, lora=lora if rank else None) for it in (weights, weights.astype("f"))
    )
    whole = wide.product(paddle.to_tensor(x), paddle.to_tensor(addend)).numpy()
    np.testing.assert_allclose(
        whole, x @ (weights.astype(float) + lora[0] @ lora[1]) + addend, atol=3e-4
    )
    for rows in (slice(1), slice(2), slice(1, 4), slice(5, 12), slice(9, 250)):
        found = narrow.product(paddle.to_tensor(x[rows]), paddle.to_tensor(addend[rows]))
        np.testing.assert_array_equal(found.numpy(), whole[rows])
    np.testing.assert_array_equal(narrow.of_outputs(np.arange(shape[1])), weights.T)


def test_changing_a_kept_input_in_place_is_an_error():
    x = paddle.to_tensor(random(7, 5), stop_gradient=False) * 1
    y = dense.linear(x, paddle.to_tensor(random(5, 3), stop_gradient=False))
    x.scale_(10)
    with pytest.raises(Exception, match="inplace operation"):
        y.sum().backward()

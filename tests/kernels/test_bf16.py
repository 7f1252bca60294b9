"""Products in bf16, against fp64 products of the factors as `ml_dtypes` rounds them.

A build without the instructions emulates them, on the same packed factors.
"""

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.support import random, value_and_gradients
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.kernels import dense
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.kernels.grouped import Grouping, grouped_linear
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.precision import autocast
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix, frozen_linear
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight

pytestmark = pytest.mark.usefixtures("compiled")
SIZES = st.sampled_from([1, 2, 7, 16, 17, 31, 33, 64, 65, 97, 257, 530])


def rounded(values):
    return np.asarray(values, np.float32).astype(BFLOAT16).astype(float)


def in_bf16(function):
    """Only the forward pass is under autocast, as in training."""

    def run(*inputs):
        with autocast("bf16"):
            return function(*inputs)

    return run


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SIZES, SIZES, SIZES | st.just(1601), st.booleans(), st.booleans(), st.booleans())
def test_matmul(m, n, k, transpose_a, transpose_b, b_is_bf16):
    a, b = random(m, k), random(k, n, seed=1)
    stored = (x.T.copy() if turned else x for x, turned in [(a, transpose_a), (b, transpose_b)])
    left, right = map(paddle.to_tensor, stored)
    right = right.astype("bfloat16") if b_is_bf16 else right
    product = in_bf16(dense.matmul)(left, right, transpose_a, transpose_b)
    np.testing.assert_allclose(product.numpy(), rounded(a) @ rounded(b), rtol=0, atol=5e-4)


def test_ties_go_to_even_and_what_is_not_finite_stays_so():
    nan = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    column = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, np.inf, 3.4e38, *nan], np.float32)
    product = in_bf16(dense.matmul)(paddle.to_tensor(column[:, None]), paddle.ones([1, 1]))
    expected = [1, 1 + 2**-6, -1, np.inf, np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(product.numpy()[:, 0], expected)


def test_a_linear_layer_rounds_its_factors_in_both_passes_and_never_its_bias():
    x, weight, bias, dy = random(70, 45), random(45, 37), random(37), random(70, 37, seed=9)
    found = value_and_gradients(in_bf16(dense.linear), [x, weight, bias])
    x, weight, low = map(rounded, (x, weight, dy))
    for ours, theirs in zip(
        found, [x @ weight + bias, low @ weight.T, x.T @ low, dy.sum(0)], strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-5)


def test_experts():
    x, stack, dy = random(50, 19), random(2, 19, 21), rounded(random(50, 21, seed=9))
    experts = in_bf16(lambda x, w: grouped_linear(x, w, Grouping(np.array([3, 47]))))
    y, dx, d_stack = value_and_gradients(experts, [x, stack])
    x, stack = rounded(x), rounded(stack)
    for index, rows in enumerate([slice(3), slice(3, 50)]):
        np.testing.assert_allclose(y[rows], x[rows] @ stack[index], rtol=0, atol=5e-5)
        np.testing.assert_allclose(dx[rows], dy[rows] @ stack[index].T, rtol=0, atol=5e-5)
        np.testing.assert_allclose(d_stack[index], x[rows].T @ dy[rows], rtol=0, atol=5e-5)


def test_quantized_weights():
    codes, x = QuantizedWeight.nearest("nf4", random(70, 130)), random(90, 130)
    layer = in_bf16(lambda x: frozen_linear(x, None, QuantizedMatrix.of(codes), None))
    (y, dx), rows = value_and_gradients(layer, [x]), rounded(codes.values())
    np.testing.assert_allclose(y, rounded(x) @ rows.T, rtol=0, atol=1e-4)
    np.testing.assert_allclose(dx, rounded(random(90, 70, seed=9)) @ rows, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [7, 64])
def test_attention(size):
    heads, layout = Heads(1, 1, size), SharedPrefix(np.array([[301]]))
    qkv, dy = random(301, heads.width), rounded(random(301, size, seed=9))
    found = value_and_gradients(in_bf16(lambda x: layout.attend(x, heads, 0.0, 0)), [qkv])
    query, key, value = np.split(rounded(qkv), 3, axis=1)
    weights = np.tril(np.exp(query @ key.T * heads.score_scale))
    weights /= weights.sum(1, keepdims=True)
    slopes = dy @ value.T
    slopes = rounded(weights * (slopes - (weights * slopes).sum(1, keepdims=True)) * size**-0.5)
    gradient = np.hstack([slopes @ key, slopes.T @ query, rounded(weights).T @ dy])
    exact = value_and_gradients(lambda x: layout.attend(x, heads, 0.0, 0), [qkv])
    for ours, theirs, wide in zip(found, [rounded(weights) @ value, gradient], exact, strict=True):
        # A weight near a tie may round the other way, so the mean is compared.
        assert np.abs(ours - theirs).mean() < np.abs(wide - theirs).mean() / 50


@pytest.mark.parametrize("shape", [(1, 1), (531, 100), (1700, 203)])
def test_panels_give_a_row_the_same_bits_among_any_others(shape):
    weights, x = random(*shape).astype(BFLOAT16), random(260, shape[0], seed=1)
    panels = Panels(weights, in_bf16=True)
    whole = panels.product(paddle.to_tensor(x)).numpy()
    np.testing.assert_allclose(whole, rounded(x) @ rounded(weights), rtol=0, atol=5e-4)
    for rows in (slice(1), slice(1, 3), slice(5, 12), slice(9, 50)):
        np.testing.assert_array_equal(panels.product(paddle.to_tensor(x[rows])), whole[rows])
    np.testing.assert_array_equal(panels.of_outputs(np.arange(shape[1])), weights.T)

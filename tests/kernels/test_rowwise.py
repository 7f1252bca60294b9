"""Each kernel against its plain Paddle reference, in value and gradient."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.kernels.support import assert_agree, random, traced, value_and_gradients
from wenxin_appzoo.kernels import activations, adamw, log_probs, native, norms, rotary
from wenxin_appzoo.kernels.heads import Heads


def test_gelu_near_zero_and_far_out():
    x = random(300, 301) * 3
    x[0, :8] = [0, 1e-30, -1e-42, 1e-6, -12, 12, 60, -60]
    assert_agree(activations.gelu, F.gelu, x, tolerance=3e-7)


def test_swiglu_far_out():
    x = random(300, 402) * 3
    x[0, :2] = -200, 200
    assert_agree(activations.swiglu, activations.swiglu_reference, x, tolerance=1e-6)


def test_geglu_is_gated_by_the_tanh_form():
    def reference(x):
        gate, up = x.astype("float64").chunk(2, axis=1)
        return gate / 2 * (1 + ((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up

    x = random(300, 402) * 3
    assert_agree(activations.geglu, reference, x)
    x[0, :4] = -200, 200, -12, 0
    assert_agree(activations.geglu, reference, x)


@pytest.mark.parametrize("gated", [activations.swiglu, activations.geglu])
def test_a_gated_activation_is_recomputed_and_not_kept(compiled, gated):
    y = gated(paddle.to_tensor(random(5, 12), stop_gradient=False))
    again = native.save_for_backward(y)()
    assert again.data_ptr() != y.data_ptr()
    np.testing.assert_array_equal(again, y)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "operation",
    [
        activations.gelu,
        activations.swiglu,
        activations.geglu,
        lambda x: norms.rms_norm(x, paddle.ones([22]), 1e-5),
        lambda x: log_probs.log_probs(x, paddle.eye(22), paddle.to_tensor([0, 0]), False),
    ],
)
def test_nothing_hides_a_value_that_is_not_finite(operation, value):
    x = random(2, 22)
    x[1, 3] = value
    assert not operation(paddle.to_tensor(x)).isfinite().all()


def test_dropout_keeps_the_mean_and_masks_the_gradient_alike():
    paddle.seed(1)
    ones = np.ones((512, 512), "f")
    output, gradient = value_and_gradients(lambda x: activations.dropout(x, 0.25), [ones])
    assert np.unique(output).tolist() == pytest.approx([0, 4 / 3])
    assert (output == 0).mean() == pytest.approx(0.25, abs=0.005)
    np.testing.assert_allclose(gradient, output * random(512, 512, seed=9), rtol=1e-6)
    flat = output.ravel()
    for distance in (1, 2, 16, 512, 1 << 14):
        assert abs(np.corrcoef(flat[distance:], flat[:-distance])[0, 1]) < 0.01


def test_dropout_follows_paddles_seed():
    def mask(seed):
        paddle.seed(seed)
        return [activations.dropout(paddle.ones([64]), 0.5).tolist() for _ in range(2)]

    assert mask(1) == mask(1) != mask(2)
    assert mask(1)[0] != mask(1)[1]


@pytest.mark.parametrize("shape", [(7, 6), (600, 70)])
def test_norms(shape):
    x, weight, bias = random(*shape) + 3, random(shape[1]), random(shape[1], seed=1)
    kernels = norms.rms_norm, norms.rms_norm_reference
    assert_agree(*(partial(kernel, epsilon=1e-3) for kernel in kernels), x, weight)
    assert_agree(
        partial(norms.layer_norm, epsilon=9e-4),
        lambda x, weight, bias: F.layer_norm(x, shape[1:], weight, bias, 9e-4),
        *(x, weight, bias),
    )


def qk_norm(qkv, query_weight, key_weight):
    """For 4 query heads and 2 key heads of 22, with an epsilon of 0.01."""
    x = qkv.reshape([-1, 8, 22])
    unit = x / ((x * x).mean(axis=2, keepdim=True) + 0.01).sqrt()
    parts = unit[:, :4] * query_weight, unit[:, 4:6] * key_weight, x[:, 6:]
    return paddle.concat(parts, axis=1).flatten(1)


def rms_norm_heads(qkv, query_weight, key_weight):
    return norms.rms_norm_heads(qkv, Heads(4, 2, 22), query_weight, key_weight, 0.01)


@pytest.mark.parametrize("rows", [1, 300])
def test_qk_norm_normalizes_each_query_and_key_head_and_leaves_values(rows):
    qkv, weights = random(rows, 176), (random(22), random(22, seed=1))
    assert_agree(rms_norm_heads, qk_norm, qkv, *weights)
    frozen = [paddle.to_tensor(weight) for weight in weights]
    assert_agree(lambda x: rms_norm_heads(x, *frozen), lambda x: qk_norm(x, *frozen), qkv)


def test_qk_norm_and_geglu_are_traced_for_any_number_of_tokens():
    def layer(qkv, query_weight, key_weight):
        return activations.geglu(rms_norm_heads(qkv, query_weight, key_weight))

    specs = [paddle.static.InputSpec(shape) for shape in ([-1, 176], [22], [22])]
    graph = traced(layer, *specs)
    for rows in (1, 7):
        inputs = [*map(paddle.to_tensor, (random(rows, 176), random(22), random(22, seed=1)))]
        np.testing.assert_allclose(graph(*inputs), layer(*inputs), atol=1e-5)


def test_a_frozen_layer_norm_passes_the_same_gradient_back():
    arrays = random(7, 6), random(6), random(6, seed=1)
    frozen = [paddle.to_tensor(array) for array in arrays[1:]]
    found = value_and_gradients(lambda x: norms.layer_norm(x, *frozen, 1e-5), arrays[:1])
    expected = value_and_gradients(lambda x, *rest: F.layer_norm(x, [6], *rest), arrays)
    np.testing.assert_allclose(found, expected[:2], atol=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate_turns_queries_and_keys_and_leaves_values(interleaved):
    heads, angles = Heads(4, 2, 22), paddle.to_tensor(random(7, 1, 11))
    turn = rotary.Angles(angles.cos(), angles.sin(), interleaved)

    def reference(qkv):
        *turning, value = heads.split(qkv)
        turned = (rotary.turn_reference(x, turn) for x in turning)
        return paddle.concat([*turned, value], axis=1).flatten(1)

    assert_agree(lambda x: rotary.rotate(x, turn, heads), reference, random(7, 176))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_log_probs_in_chunks(monkeypatch, tied, frozen):
    monkeypatch.setattr(log_probs, "LOGITS_AT_ONCE", 3 * 21)
    head = random(21, 4) if tied else random(4, 21)
    settings = {"targets": paddle.to_tensor([3, 0, 20, 7, 7, 1, 2]), "tied": tied}
    settings |= {"head": paddle.to_tensor(head)} if frozen else {}
    kernels = (partial(f, **settings) for f in (log_probs.log_probs, log_probs.log_probs_reference))
    assert_agree(*kernels, random(7, 4), *([] if frozen else [head]))


def test_a_real_vocabulary_is_scored_without_the_quadratic_log_softmax(monkeypatch):
    monkeypatch.delattr(F, "log_softmax")  # On a CPU it would take 6 s for each of these rows.
    hidden, head, targets = random(3, 4), random(151_936, 4), np.array([0, 151_935, 777])
    logits = hidden.astype(float) @ head.T
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    score = partial(log_probs.log_probs, targets=paddle.to_tensor(targets), tied=True)
    found, gradient, _ = value_and_gradients(score, [hidden, head])
    np.testing.assert_allclose(found, expected[range(3), targets], atol=1e-4)
    slopes = head[targets] - np.exp(expected) @ head
    np.testing.assert_allclose(gradient, slopes * random(3, seed=9)[:, None], atol=1e-3)


def test_a_hopeless_target_has_a_finite_log_probability():
    hidden, head = paddle.to_tensor([[300.0]]), paddle.to_tensor([[1.0, -1.0]])
    assert log_probs.log_probs(hidden, head, paddle.to_tensor([1]), False).item() == -600


def test_a_target_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match=r"from 0 to 1|less than 2|< 2"):
        log_probs.log_probs(paddle.ones([1, 1]), paddle.ones([1, 2]), paddle.to_tensor([2]), False)


def test_adamw_equals_paddles_with_decay_ratios_and_scaled_gradients():
    for shape, ratio, decay in ([150, 131], 1.0, 0.5), ([5], 3.0, 0.0):
        theirs = paddle.create_parameter(shape, "float32")
        theirs.set_value(random(*shape))
        ours, *moments = theirs.detach().clone(), paddle.zeros(shape), paddle.zeros(shape)
        reference = paddle.optimizer.AdamW(0.01 * ratio, 0.8, 0.95, 1e-3, [theirs], decay)
        optimizer = adamw.AdamW(0.8, 0.95, 1e-3)
        for step in range(5):
            gradient = paddle.to_tensor(random(*shape, seed=step + 1))
            theirs.grad = 0.01 * gradient
            reference.step()
            with optimizer.step([gradient], 0.01):
                optimizer.update(gradient, [ours, *moments], 0.01 * ratio, decay)
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=2e-6)


def test_squared_norm():
    arrays = [random(150, 131), random(5)]
    expected = sum((array.astype(float) ** 2).sum() for array in arrays)
    assert adamw.squared_norm(list(map(paddle.to_tensor, arrays))) == pytest.approx(expected, 1e-5)


def test_shapes_and_rates_at_the_edge():
    x, ones = paddle.to_tensor(random(2, 4, 6)), paddle.ones([6])
    assert activations.swiglu(x).shape == [2, 4, 3]
    assert norms.layer_norm(x, ones, ones, 1e-5).shape == norms.rms_norm(x, ones, 1e-5).shape
    assert not activations.dropout(x, 1.0).any()
    with pytest.raises(ValueError):
        norms.layer_norm(x[0], ones, ones[:2], 1e-5)

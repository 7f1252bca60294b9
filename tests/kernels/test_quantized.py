"""Products in 8 to 4 bits, against NumPy in double precision and `ml_dtypes`."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.nn.quant import weight_quantize

from tests.kernels.support import random
from wenxin_appzoo.kernels import dense, rounding, weight_only
from wenxin_appzoo.kernels.grouped import Grouping
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.kernels.quantized_weight import (
    KINDS,
    LARGEST,
    QuantizedWeight,
    hadamard_matrix,
    table,
)

E4M3 = ml_dtypes.float8_e4m3fn
BYTES = np.array([byte for byte in range(256) if byte & 0x7F != 0x7F], np.uint8)  # No NaN.
SHAPES = [(1, 1, 1), (1, 7, 64), (5, 66, 130), (24, 4, 192), (25, 130, 70), (131, 65, 577)]


def codes_of(kind, *shape):
    if kind in ("int4", "int5", "int6"):  # Every level, and scales of either sign.
        top, groups = 2 ** (int(kind[-1]) - 1), -(-shape[-1] // 64)
        levels = np.random.default_rng(0).integers(-top, top, shape, np.int8)
        return QuantizedWeight(kind, levels, random(*shape[:-1], groups) / top)
    if kind != "e4m3":
        return QuantizedWeight.nearest(kind, random(*shape))
    levels = np.random.default_rng(0).choice(BYTES, shape).view(np.int8)
    return QuantizedWeight(kind, levels, np.abs(random(*shape[:-1], 1)) / 200)


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, atol=1e-5 * np.abs(expected).max())


def test_every_e4m3_code_has_its_value():
    expected = BYTES.view(E4M3).astype(np.float32)
    np.testing.assert_array_equal(table("e4m3")[BYTES], expected)
    matrix = QuantizedMatrix.of(
        QuantizedWeight("e4m3", BYTES.view(np.int8)[None], np.ones((1, 1), np.float32))
    )
    for rows in (slice(None), *(slice(at, at + 20) for at in range(0, 254, 20))):  # Both routes.
        picked = matrix.forward(paddle.eye(254)[rows], None, None)
        np.testing.assert_array_equal(picked.numpy()[:, 0], expected[rows])


def test_e4m3_rounding_agrees_with_ml_dtypes_on_every_code_and_at_the_halfway_points():
    values = np.unique(BYTES.view(E4M3).astype(np.float32))
    halfway = (values[1:] + values[:-1]) / 2
    beside = [np.nextafter(halfway, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([values, halfway, *beside, (random(5000) * 100).clip(-448, 448)])
    codes = rounding.encoded(paddle.to_tensor(x), 1.0, "e4m3").view("uint8").numpy()
    np.testing.assert_array_equal(codes, x.astype(E4M3).view(np.uint8))
    for scale in (1.0, 0.125):
        found = rounding.rounded(paddle.to_tensor(x[None] * np.float32(scale)), scale, "e4m3")
        np.testing.assert_array_equal(found.numpy()[0], x.astype(E4M3).astype(np.float32) * scale)


@pytest.mark.parametrize("kind", ["e4m3", "int8"])
def test_what_is_too_large_becomes_the_largest(kind):
    found = rounding.rounded(paddle.to_tensor([[1e3, -1e30, np.inf, 2.5, -3.5]]), 1.0, kind)
    ties = [2.5, -3.5] if kind == "e4m3" else [2, -4]
    assert found.tolist() == [[LARGEST[kind], -LARGEST[kind], LARGEST[kind], *ties]]


@pytest.mark.parametrize("kind", ["int8", "int6", "int5", "int4", "nf4"])
def test_rounding_picks_the_nearest_level_and_packing_keeps_it(kind):
    bits = int(kind[-1])
    rows = random(9, 150)
    rows[3] = 0
    codes = QuantizedWeight.nearest(kind, rows)
    scales = np.repeat(codes.scales, 150 if kind == "int8" else 64, axis=1)[:, :150]
    levels = table(kind)[:16] if kind == "nf4" else np.arange(1 - 2 ** (bits - 1), 2 ** (bits - 1))
    least = np.abs(rows[..., None] - scales[..., None] * levels).min(axis=-1)
    np.testing.assert_allclose(np.abs(codes.values() - rows), least, atol=1e-6)
    assert codes.packed().nbytes == 9 * 192 * bits // 8
    np.testing.assert_array_equal(QuantizedMatrix.of(codes).codes().levels, codes.levels)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_products_with_coded_weights(kind, rows, outputs, inputs):
    codes, x, dy = (
        codes_of(kind, outputs, inputs),
        random(rows, inputs),
        random(rows, outputs, seed=1),
    )
    matrix, values = QuantizedMatrix.of(codes), codes.values().astype(float)
    np.testing.assert_array_equal(matrix.weight().numpy(), codes.values().T)
    for addend in (dy, dy[0]):
        found = matrix.forward(paddle.to_tensor(x), paddle.to_tensor(addend), None)
        assert_close(found, x @ values.T + addend)
    assert_close(matrix.backward(paddle.to_tensor(dy), None), dy @ values)


@pytest.mark.parametrize("kind", KINDS)
def test_products_with_a_stack_of_experts(kind):
    codes, groups = codes_of(kind, 4, 21, 130), np.array([30, 0, 2, 9])
    own, x, dy = (
        np.repeat(codes.values().astype(float), groups, axis=0),
        random(41, 130),
        random(41, 21),
    )
    matrix, groups = QuantizedMatrix.of(codes), Grouping(groups)
    assert_close(matrix.forward(paddle.to_tensor(x), None, groups), np.einsum("ri,roi->ro", x, own))
    assert_close(matrix.backward(paddle.to_tensor(dy), groups), np.einsum("ro,roi->ri", dy, own))


@pytest.mark.parametrize("scale", [None, 0.02])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [*SHAPES, (4200, 20, 70)])
def test_products_in_whole_numbers(scale, rows, outputs, inputs):
    codes, x, bias = codes_of("int8", outputs, inputs), random(rows, inputs), random(outputs)
    steps = np.float32(scale) if scale else np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    expected = (np.rint(x / steps).clip(-127, 127) * steps) @ codes.values().astype(float).T + bias
    x, bias = map(paddle.to_tensor, (x, bias))
    assert_close(rounding.rounded_linear(x, scale, QuantizedMatrix.of(codes), bias, None), expected)


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_the_number_of_threads_changes_no_bit(compiled, rows):
    matrix, found = QuantizedMatrix.of(codes_of("int8", 1001, 130)), set()
    x, bias = paddle.to_tensor(random(rows, 130)), paddle.to_tensor(random(1001))
    for threads in (1, 2, 3, 7):
        compiled.set_threads(threads)
        found.add(matrix.forward(x, bias, None).numpy().tobytes())
    assert len(found) == 1


def test_the_largest_whole_numbers_do_not_overflow():
    matrix = QuantizedMatrix.of(
        QuantizedWeight.nearest("int8", np.full((3, 30000), -1, np.float32))
    )
    assert_close(
        rounding.rounded_linear(paddle.ones([7, 30000]), None, matrix, None, None),
        -3e4 * np.ones((7, 3)),
    )


@pytest.mark.parametrize("block", [1, 2, 32, 128])
def test_the_hadamard_transform(block):
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    np.testing.assert_array_equal(hadamard_matrix(block), matrix)
    x = random(70, 384)
    mixed, largest = rounding.hadamard(paddle.to_tensor(x), block)
    assert_close(mixed, x @ np.kron(np.eye(384 // block), matrix))
    assert largest.item() == np.abs(mixed.numpy()).max()
    np.testing.assert_array_equal(dense.transposed(paddle.to_tensor(x[:, 1:])).numpy(), x[:, 1:].T)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_layout_for_a_gpu_is_that_of_paddles_own_rounding(kind):
    levels = QuantizedWeight.nearest(kind, random(128, 192)).levels
    weights = paddle.to_tensor(levels.T.astype(np.float16))
    theirs, scales = weight_quantize(
        weights, f"weight_only_{kind}", 80, 64 if kind == "int4" else -1
    )
    assert (scales.numpy() == 1).all()
    np.testing.assert_array_equal(weight_only.laid_out(levels, kind, 80).numpy(), theirs.numpy())

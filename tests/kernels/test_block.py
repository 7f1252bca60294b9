"""The compiled blocks against the plain operations."""

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.kernels.support import random
from tests.retrieval import texts, write_embedder
from tests.support import store_as
from wenxin_appzoo.api.quantizing import Request, quantize
from wenxin_appzoo.inference import compiling
from wenxin_appzoo.kernels import activations, native, norms, rotary
from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.block import BlockWeights, CompiledBlocks
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.kv_cache import DecodeBatch, KVCache
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.networks.families.bert import Bert


def tensor(*shape, seed=0):
    return paddle.to_tensor(random(*shape, seed=seed))


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("heads", [Heads(4, 2, 10), Heads(4, 2, 10, window=5, scale=0.2)])
def test_prefill_and_decode_equal_the_plain_block(compiled, monkeypatch, heads, qk_norm):
    matrices = [tensor(*shape) / 5 for shape in [(80, 24), (24, 40), (64, 24), (24, 32)]]
    block_norms, hidden, angles = (tensor(24), tensor(24, seed=1)), tensor(30, 24), tensor(30, 1, 5)
    head_norms = (tensor(10), tensor(10, seed=1)) if qk_norm else None
    layers = [(Panels(matrix.T.numpy()), None) for matrix in matrices]
    weights = BlockWeights(layers, block_norms, 0, heads.window, head_norms)
    block = CompiledBlocks([weights], heads, False, 1e-3)
    cos, sin, cache = angles.cos(), angles.sin(), KVCache(1, 2, 30, 10)
    found = [
        block(hidden[a:b], cos[a:b], sin[a:b], DecodeBatch([cache], [b - a]))
        for a, b in [(0, 26), (26, 27), (27, 30)]
    ]

    monkeypatch.setattr(native, "library", None)
    to_qkv, to_out, gate_up, down = (matrix.T for matrix in matrices)
    qkv = norms.rms_norm(hidden, block_norms[0], 1e-3) @ to_qkv
    if head_norms:
        qkv = norms.rms_norm_heads(qkv, heads, *head_norms, 1e-3)
    qkv = rotary.rotate(qkv, rotary.Angles(cos, sin), heads)
    x = hidden + SharedPrefix(np.array([[30]])).attend(qkv, heads, 0.0, 0) @ to_out
    expected = x + activations.swiglu(norms.rms_norm(x, block_norms[1], 1e-3) @ gate_up) @ down
    np.testing.assert_allclose(paddle.concat(found), expected, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_an_encoders_blocks_equal_the_plain_ones(compiled, tmp_path, monkeypatch, dtype):
    folder, given = write_embedder(tmp_path / "model"), [*texts(40), "天" * 18]
    if dtype == "int8":
        folder = quantize(Request(model=str(folder), method=dtype, to=tmp_path / dtype))["path"]
    else:
        store_as(folder, dtype)
    model = wenxin.load(folder)
    calls, kernel = [], compiled.encoder_block
    monkeypatch.setattr(compiled, "encoder_block", lambda *it: calls.append(kernel(*it)))
    found = model.encode(given)
    assert len(calls) == 3  # For each batch the first block, as the last computes only [CLS].
    monkeypatch.setattr(compiling, "_can_compile", lambda _: False)
    np.testing.assert_allclose(found, wenxin.load(folder).encode(given), atol=1e-6)
    assert len(calls) == 3


@pytest.mark.parametrize("lengths", [[1], [7, 2, 200]])
def test_sizes_that_fill_no_panel_or_take_several_slices(compiled, lengths):
    sizes = {"hidden_size": 70, "intermediate_size": 1030, "num_attention_heads": 7}
    block = (
        Bert(vocab_size=9, num_hidden_layers=1, max_position_embeddings=9, **sizes).block(0).build()
    )
    block.eval()
    for seed, parameter in enumerate(block.parameters()):
        parameter.set_value(tensor(*parameter.shape, seed=seed) / 5)
    arguments = tensor(sum(lengths), 70), Packed(np.array(lengths)), False
    expected = block(*arguments).numpy()
    compiling.compile_blocks(paddle.nn.LayerList([block]))
    assert "forward" in vars(block)
    np.testing.assert_allclose(block(*arguments), expected, atol=1e-5)

"""The compiled CPU kernels, each against the same operation with them turned off."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.doctor.findings import Verdict
from wenxin_appzoo.kernels import activations, cpu_bf16, dense, native, norms, rotary, rounding
from wenxin_appzoo.kernels.adamw import AdamW, squared_norm
from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.kernels.fast_paths import Case, find_fault
from wenxin_appzoo.kernels.grouped import Grouping, grouped_linear
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.kv_cache import DecodeBatch, KVCache
from wenxin_appzoo.kernels.log_probs import log_probs
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix, frozen_linear
from wenxin_appzoo.kernels.quantized_weight import Kind, QuantizedWeight

_HEADS, _TOKENS = Heads(4, 2, 20), 70
_STATES, _QKV, _MATRIX = (_TOKENS, 130), (_TOKENS, _HEADS.width), (130, 66)
_TOLERANCE = 1e-4
_KINDS: tuple[Kind, ...] = ("int8", "int6", "int5", "int4", "nf4")


def checks() -> Iterator[tuple[str, Callable[[], Verdict]]]:
    if native.library:
        yield from ((f"Compiled {name}", partial(_check, it)) for name, it in _cases().items())
    if not cpu_bf16.obstacle():
        yield "Compiled products in bf16", _check_bf16


def _check_bf16() -> Verdict:
    fault = cpu_bf16.fault(native.library)
    return ("failed", f"{fault}. Runs use fp32 in its place.") if fault else ("passed", "bf16")


def _check(cases: list[Case]) -> Verdict:
    native.start_kernels()
    if fault := find_fault(lambda: cases, "float32"):
        return "failed", f"{fault}. Set WENXIN_KERNELS=paddle, and please report this."
    return "passed", "fp32"


def _cases() -> dict[str, list[Case]]:
    rows, parts = np.array([1, 69]), np.array([[20, 3, 40], [5, 1, 1]])
    forks = np.array([[20, 7], [5, 5]])
    gain, head_gain = _STATES[1:], (_HEADS.size,)
    return {
        "matmul": [
            *(_case(dense.linear, (count, 130), _MATRIX, (66,)) for count in (2, _TOKENS)),
            *(_case(_with_bf16_weight, (count, 130)) for count in (2, _TOKENS)),
            _case(partial(grouped_linear, groups=Grouping(rows)), _STATES, (2, *_MATRIX)),
        ],
        "quantized matmul": [
            *(_case(partial(_quantized, it), (n, 130)) for it in _KINDS for n in (2, _TOKENS)),
            _case(_in_integers, _STATES, gradients=False),
        ],
        "attention": [
            _case(lambda qkv: Packed(rows).attend(qkv, Heads(2, 2, 20), 0, False), (_TOKENS, 120)),
            _case(lambda qkv: SharedPrefix(parts, forks).attend(qkv, _HEADS, 0, 0), _QKV),
            Case(_cached, _at_once, [_QKV], False, _TOLERANCE),
        ],
        "norms": [
            _case(partial(norms.layer_norm, epsilon=1e-5), _STATES, gain, gain),
            _case(partial(norms.rms_norm, epsilon=1e-5), _STATES, gain),
            _case(
                lambda x, q, k: norms.rms_norm_heads(x, _HEADS, q, k, 1e-5), _QKV, *[head_gain] * 2
            ),
        ],
        "activations": [
            _case(it, _STATES) for it in (activations.gelu, activations.swiglu, activations.geglu)
        ],
        "RoPE": [_case(partial(_rotated, interleaved=it), _QKV) for it in (False, True)],
        "cross-entropy": [
            _case(
                lambda x, head: log_probs(x, head, paddle.arange(_TOKENS) % 66, False),
                _STATES,
                _MATRIX,
            )
        ],
        "AdamW": [_case(_updated, _MATRIX, gradients=False)],
    }


def _case(
    operation: Callable[..., Tensor], *shapes: tuple[int, ...], gradients: bool = True
) -> Case:
    return Case(
        operation, patch.object(native, "library", None)(operation), shapes, gradients, _TOLERANCE
    )


def _with_bf16_weight(x: Tensor) -> Tensor:
    weight = np.random.default_rng(0).normal(size=_MATRIX)
    return dense.linear(x, paddle.to_tensor(weight, "float32").astype("bfloat16"))


def _matrix(kind: Kind) -> QuantizedMatrix:
    rows = np.random.default_rng(0).normal(size=_MATRIX[::-1]).astype("float32")
    return QuantizedMatrix.of(QuantizedWeight.nearest(kind, rows))


def _quantized(kind: Kind, x: Tensor) -> Tensor:
    return frozen_linear(x, None, _matrix(kind), None)


def _in_integers(x: Tensor) -> Tensor:
    return rounding.rounded_linear(x, 1 / 32, _matrix("int8"), None, None)


def _cached(qkv: Tensor) -> Tensor:
    cache = KVCache(1, _HEADS.kv_heads, _TOKENS, _HEADS.size)
    steps = paddle.split(qkv, [_TOKENS - 1, 1])
    return paddle.concat([DecodeBatch([cache], [len(x)]).attend(x, _HEADS, 0, 0) for x in steps])


def _at_once(qkv: Tensor) -> Tensor:
    return SharedPrefix(np.array([[_TOKENS]])).attend_reference(qkv, _HEADS)


def _rotated(qkv: Tensor, interleaved: bool) -> Tensor:
    radians = paddle.arange(_TOKENS * _HEADS.size // 2, dtype="float32").reshape([_TOKENS, 1, -1])
    return rotary.rotate(qkv, rotary.Angles(radians.cos(), radians.sin(), interleaved), _HEADS)


def _updated(target: Tensor) -> Tensor:
    """Weights after three clipped steps toward `target`."""
    state, optimizer = [paddle.zeros_like(target) for _ in range(3)], AdamW(0.9, 0.999, 1e-8)
    for _ in range(3):
        gradient = 2 * (state[0] - target.detach())
        with optimizer.step([gradient], squared_norm([gradient]) ** -0.5):
            optimizer.update(gradient, state, rate=0.1, decay=0.01)
    return state[0]

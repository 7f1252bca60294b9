"""Running an encoder's blocks as one compiled call each, on a CPU."""

from collections.abc import Callable
from functools import partial
from inspect import isfunction
from typing import Any

from paddle import Tensor, nn

from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.block import CompiledEncoderBlock
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.networks.layers.basic import Linear, float_matmul
from wenxin_appzoo.networks.layers.encoder import EncoderBlock
from wenxin_appzoo.quantization.matmuls import FakeQuantLinear

_LINEARS, _NORMS = ("qkv", "attention_out", "up", "down"), ("attention_norm", "output_norm")
_LAYERS = *_LINEARS, *_NORMS


def compile_blocks(network: nn.Layer, in_bf16: bool = False) -> None:
    """Afterwards they can only predict, on packed rows."""
    blocks: list[Any] = [layer for layer in network.sublayers() if isinstance(layer, EncoderBlock)]
    for block in filter(_can_compile, blocks):
        linears, norms = ([getattr(block, name) for name in names] for names in (_LINEARS, _NORMS))
        products = [(_matrix(layer, in_bf16), layer.bias) for layer in linears]
        vectors = [vector for it in norms for vector in (it.weight, it.bias)]
        settings = block.spec.heads, block.spec.output_norm.epsilon
        compiled = CompiledEncoderBlock(products, vectors, *settings)
        block.forward = partial(_run, compiled, block.forward)
        for layer in linears if block is not blocks[-1] else ():  # That may run as before.
            layer.weight._clear_data()


def is_stock(layer: nn.Layer, wrappers: type | tuple[()] = ()) -> bool:
    """Only a layer of ours, with nothing overridden, is known to equal its fast path.

    The caller will see to any `wrappers` of that class.
    """
    kind = type(layer)
    if kind in (nn.LayerList, nn.LayerDict, nn.ParameterList):
        return True
    code = kind, *filter(isfunction, vars(kind).values())
    is_ours = all(it.__module__.startswith("wenxin_appzoo.") for it in code)
    overridden = any(callable(getattr(kind, name, None)) for name in vars(layer))
    wrapped = not all(isinstance(it, wrappers) for it in getattr(layer, "wrappers", ()))
    hooked = layer._forward_pre_hooks or layer._forward_post_hooks or wrapped
    return is_ours and not (overridden or hooked)


def _can_compile(block: Any) -> bool:
    if type(block) is not EncoderBlock or not all(map(is_stock, block.sublayers(True))):
        return False
    spec, layers = block.spec, [getattr(block, name) for name in _LAYERS]
    norms = {(it.rms, it.offset, it.epsilon) for it in (spec.attention_norm, spec.output_norm)}
    is_berts = not spec.pre_norm and spec.activation == "gelu"
    return (
        is_berts
        and norms == {(False, 0, spec.output_norm.epsilon)}
        and all(it.spec == getattr(spec, name) for name, it in zip(_LAYERS, layers, strict=True))
        and all(it.bias is not None and runs_natively(it.bias) for it in layers)
        and all(_is_plain(it.matmul) for it in layers if isinstance(it, Linear))
    )


def _is_plain(matmul: Any) -> bool:
    return matmul is float_matmul or (type(matmul) is FakeQuantLinear and matmul.is_dynamic_int8)


def _matrix(layer: Linear, in_bf16: bool) -> Panels | QuantizedMatrix:
    if layer.matmul is float_matmul:
        return Panels(layer.weight.numpy(), in_bf16)  # NumPy gets the bits of bf16.
    return layer.matmul.matrix


def _run(
    compiled: CompiledEncoderBlock,
    plain: Callable[..., Tensor],
    hidden: Tensor,
    layout: Packed,
    first_only: bool,
) -> Tensor:
    return plain(hidden, layout, first_only) if first_only else compiled(hidden, layout)

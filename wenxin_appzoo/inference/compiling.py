"""Running an encoder's blocks as one compiled call each, on a CPU."""

from collections.abc import Callable
from functools import partial
from inspect import isfunction
from typing import Any

from paddle import Tensor, nn

from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.block import CompiledEncoderBlock
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.networks.layers.basic import Linear, float_matmul
from wenxin_appzoo.networks.layers.encoder import EncoderBlock

_LAYERS = ("qkv", "attention_out", "attention_norm", "up", "down", "output_norm")


def compile_blocks(network: nn.Layer) -> None:
    """Afterwards they can only predict, on packed rows."""
    blocks: list[Any] = [layer for layer in network.sublayers() if isinstance(layer, EncoderBlock)]
    for block in filter(_can_compile, blocks):
        layers = [(getattr(block, name).weight, getattr(block, name).bias) for name in _LAYERS]
        compiled = CompiledEncoderBlock(layers, block.spec.heads, block.spec.output_norm.epsilon)
        block.forward = partial(_run, compiled, block.forward)
        for weight, _ in layers if block is not blocks[-1] else ():  # That may run as before.
            if weight.ndim == 2:
                weight._clear_data()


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
        and all(it.matmul is float_matmul for it in layers if isinstance(it, Linear))
    )


def _run(
    compiled: CompiledEncoderBlock,
    plain: Callable[..., Tensor],
    hidden: Tensor,
    layout: Packed,
    first_only: bool,
) -> Tensor:
    return plain(hidden, layout, first_only) if first_only else compiled(hidden, layout)

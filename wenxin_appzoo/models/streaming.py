"""Running a model that is never whole in memory: a block has its weights only while it runs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import paddle
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.formats.floats import FLOATS
from wenxin_appzoo.checkpoints.param_state import fill, source_of, state_of, to_array
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.precision import is_built_in
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD
from wenxin_appzoo.quantization.lazy import drop_codes


def unfill(parameters: Iterable[Tensor], *, unrounded: bool = False) -> None:
    """Each gets a source in place of its memory, and will next be filled in fp32.

    With `unrounded`, one that was rounded to be held in 16 bits is read from its file again.
    """
    for parameter in parameters:
        state = state_of(parameter)
        state.source = state.source or (state.unrounded if unrounded else None)
        state.unrounded = None
        state.dtypes = (FLOATS["float32"],) if state.dtypes else ()
        if parameter._is_initialized():
            state.source = state.source or partial(to_array, parameter.detach().clone())
            parameter._clear_data()


@contextmanager
def streamed(model: Model) -> Iterator[None]:
    """Within it, a model whose tensors still have their sources can run. They keep them.

    A user's layer may read any weight at any time, so a model that has one is filled whole.
    """
    layers, rest = dict(model.named_sublayers()), model.state_dict()
    with ExitStack() as undo:
        for path in _filled_in_turn(model) if is_built_in(model) else ():
            layer = layers[path]
            undo.callback(layer.register_forward_pre_hook(_fill_layer).remove)
            undo.callback(layer.register_forward_post_hook(_clear_layer).remove)
            for name in layer.state_dict():
                del rest[f"{path}.{name}"]
        undo.callback(_clear, rest.values())
        _fill(rest.values())
        yield


@contextmanager
def filled(layer: nn.Layer) -> Iterator[None]:
    """Likewise, for one layer that does not run."""
    _fill_layer(layer)
    yield
    _clear_layer(layer)


def _filled_in_turn(model: Model) -> list[str]:
    """The blocks; and the embedding and the LM head, unless they are one."""
    network = model.config
    blocks = (path for it in network.steps if it.kind.endswith("_block") for path in it.layers)
    ends = (EMBEDDING, HEAD) if network.output_weight == HEAD else ()
    return [*blocks, *(name.removesuffix(".weight") for name in ends)]


def _fill_layer(layer: nn.Layer, *_: object) -> None:
    _fill(layer.state_dict().values())


def _clear_layer(layer: nn.Layer, *_: object) -> None:
    _clear(layer.state_dict().values())
    drop_codes(layer)


def _fill(tensors: Iterable[Tensor]) -> None:
    on_cpu = paddle.get_device() == "cpu"
    for tensor in tensors:
        state = state_of(tensor)
        is_matrix = tensor.ndim > 1 and (state.dtypes or tensor.dtype == paddle.float32)
        if (source := state.source) and on_cpu and is_matrix:  # `fill` would copy the array.
            values = np.require(source_of(tensor)(), np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
            paddle.from_dlpack(values)._share_buffer_to(tensor)
        else:
            fill(tensor)
            state.source = source


def _clear(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if state_of(tensor).source and tensor._is_initialized():
            tensor._clear_data()

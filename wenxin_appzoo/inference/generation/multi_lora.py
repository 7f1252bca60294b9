"""Several LoRA adapters on one base. Each sequence of a batch has its own, or none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.adapters.adapter import Matmul, adapters_of
from wenxin_appzoo.checkpoints.param_state import fill
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.generation.options import only_merged
from wenxin_appzoo.inference.generation.prepacking import packed
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.precision import lowered
from wenxin_appzoo.models.loading import load_trained
from wenxin_appzoo.networks.layers.basic import float_matmul
from wenxin_appzoo.networks.layers.moe import Moe

Factors = dict[str, tuple[Matmul, Matmul]]  # One layer's down and up, by adapter.


class MultiLora:
    """The base is multiplied once for the whole batch. Each adapter then adds to its own rows."""

    def __init__(self, model: Any) -> None:
        self._model, self._layers = model, dict(model.named_sublayers())
        self._factors: dict[str, Factors] = {}
        self._wrappers: dict[str, Callable[..., Tensor]] = {}
        self._batch: _Owners

    def add(self, name: str, saved: SavedModel, assets: Assets) -> None:
        """Loading it proves that it was trained on this base, whose weights it does not hold."""
        own: Any = load_trained(
            saved, assets, merged=False, filled=False, quantization=None, dtype="fp32"
        )
        if _ropes(own) != _ropes(self._model):
            raise only_merged(saved.folder, "it was trained with another RoPE scaling")
        for path, adapter in adapters_of(own).items():
            for parameter in (it for each in adapter.params.values() for it in each):
                fill(parameter)
            with paddle.no_grad():
                factors = adapter.low_rank()
            if factors is None:
                raise only_merged(
                    saved.folder, f"it is {adapter.options.adapter_type}, not plain LoRA"
                )
            if not path.startswith("network.blocks."):
                raise only_merged(saved.folder, f"it adapts {next(iter(adapter.targets))}")
            if not all(np.isfinite(it.numpy()).all() for it in factors):
                raise UserError(
                    f"{saved.folder} has weights that are not finite. Use another save."
                )
            down, up = map(self._matmul, factors)
            self._factors.setdefault(path, {})[name] = down, up
            self._wrappers[path] = partial(self._linear, self._factors[path])
        moes = (path for path, layer in self._layers.items() if isinstance(layer, Moe))
        for path in moes:
            if any(adapted.startswith(f"{path}.") for adapted in self._factors):
                self._wrappers[path] = self._mixture

    @contextmanager
    def applied(
        self, names: Sequence[str | None], counts: Sequence[int], scored: Sequence[int]
    ) -> Iterator[None]:
        """For sequences with these adapters, and so many new tokens, of which some are scored."""
        self._batch = _Owners(names, counts, scored)
        wrappers = self._wrappers if any(self._batch.names) else {}
        for path, wrapper in wrappers.items():
            self._layers[path].wrappers.append(wrapper)
        try:
            yield
        finally:
            for path in wrappers:
                self._layers[path].wrappers.pop()

    def _matmul(self, factor: Tensor) -> Matmul:
        if runs_natively(factor):
            return packed(factor.numpy()).product
        with self._model.autocast():
            weight = lowered(factor.detach())
        return lambda x, addend, groups: float_matmul(x, weight, addend, groups)

    def _linear(
        self, factors: Factors, base: Matmul, x: Tensor, addend: Tensor | None, groups: Groups
    ) -> Tensor:
        y, batch = base(x, addend, groups), self._batch
        for name in filter(factors.__contains__, batch.names):
            down, up = factors[name]
            narrow = down(x, None, groups)
            y = up(narrow * batch.mask(name, len(x)) if batch.is_mixed else narrow, y, groups)
        return y

    def _mixture(
        self,
        mix: Callable[..., Tensor],
        x: Tensor,
        residual: Tensor | None,
        block: int,
        pools: np.ndarray | None,
        stats: None,
    ) -> Tensor:
        """Experts reorder their tokens, so they get those of one adapter at a time."""
        batch, results = self._batch, []
        if not batch.is_mixed:
            return mix(x, residual, block, pools, stats)
        members = [np.flatnonzero(batch.owns(name, len(x))) for name in batch.names]
        for name, rows in zip(batch.names, members, strict=True):
            self._batch, index = _Owners([name], [len(rows)], [0]), paddle.to_tensor(rows)
            own = (it if it is None else paddle.gather(it, index) for it in (x, residual))
            results.append(mix(*own, block, pools if pools is None else pools[rows], stats))
        self._batch, order = batch, np.concatenate(members).argsort()
        return paddle.gather(paddle.concat(results), paddle.to_tensor(order))


class _Owners:
    """A batch's rows are its tokens, or in the last block those that are scored."""

    def __init__(
        self, names: Sequence[str | None], counts: Sequence[int], scored: Sequence[int]
    ) -> None:
        self._each, self._counts = list(compress(names, counts)), list(filter(None, counts))
        self._scored = list(compress(scored, counts))
        self.names: list[Any] = list(dict.fromkeys(self._each))
        self.is_mixed = len(self.names) > 1
        self._masks: dict[tuple[str, int], Tensor] = {}

    def owns(self, name: str | None, rows: int) -> np.ndarray:
        owned = np.array([each == name for each in self._each])
        return owned.repeat(self._counts if rows == sum(self._counts) else self._scored)

    def mask(self, name: str, rows: int) -> Tensor:
        if (name, rows) not in self._masks:
            column = self.owns(name, rows)[:, None].astype(np.float32)
            self._masks[name, rows] = lowered(paddle.to_tensor(column))
        return self._masks[name, rows]


def _ropes(model: Any) -> list[Any]:
    return [block.spec.rope for block in model.network.blocks]

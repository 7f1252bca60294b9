"""What the tensors of a PEFT adapter do to those of its base. None of them may go unused."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.formats.floats import is_floating
from wenxin_appzoo.checkpoints.formats.stored import Loader
from wenxin_appzoo.checkpoints.peft.config import CONFIG_FILE, MERGE_IT, PeftConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD
from wenxin_appzoo.networks.naming import Stored
from wenxin_appzoo.networks.params import ParamSpec

PREFIX = "base_model.model."
# How a tensor's name may end, with the module's tensor that it changes, and its role there.
_ENDINGS = {
    ".lora_A.weight": ("weight", "a"),
    ".lora_B.weight": ("weight", "b"),
    ".lora_embedding_A": ("weight", "embedding_a"),
    ".lora_embedding_B": ("weight", "embedding_b"),
    ".lora_magnitude_vector": ("weight", "magnitude"),
    ".lora_magnitude_vector.weight": ("weight", "magnitude"),
    ".token_adapter.trainable_tokens_delta": ("weight", "rows"),
    ".token_adapter.base_layer.weight": ("weight", "base"),
    ".original_module.weight": ("weight", "base"),
    ".base_layer.weight": ("weight", "base"),
    ".base_layer.bias": ("bias", "base"),
    ".modules_to_save.weight": ("weight", "copy"),
    ".modules_to_save.bias": ("bias", "copy"),
    ".original_module.bias": ("bias", "base"),
    ".weight": ("weight", "copy"),
    ".bias": ("bias", "copy"),
}
_FACTORS = {"a", "b", "embedding_a", "embedding_b", "magnitude"}
_OTHER_BASE = "Is it for another model? To name its base, write BASE+ADAPTER."


@dataclass
class Change:
    """To one tensor, as `transformers` lays it out.

    Its `parts` go by role. A `base` is saved in place of the base's own tensor, as after resizing,
    and a `copy` is one of `modules_to_save`. `rows` replace those with the `ids`.
    """

    module: str
    ids: list[int]
    parts: dict[str, Loader] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def whole(self) -> Loader | None:
        return self.parts.get("copy") or self.parts.get("base")

    @property
    def has_factors(self) -> bool:
        return bool(_FACTORS & self.parts.keys())

    def applied(self, values: np.ndarray, scale: float) -> np.ndarray:
        values, parts = self.whole() if self.whole else values, self.parts
        if "rows" in parts:
            values[self.ids] = parts["rows"]()
        if "a" in parts:
            values = values + parts["b"]() * np.float32(scale) @ parts["a"]()
        if "embedding_a" in parts:
            update = parts["embedding_b"]() * np.float32(scale) @ parts["embedding_a"]()
            values += update.T
        if "magnitude" in parts:
            values = values * (parts["magnitude"]() / np.linalg.norm(values, axis=1))[:, None]
        return values


class Changes:
    """By our names for the tensors. `network` is the base's, with the adapter's vocabulary."""

    def __init__(self, file: Path, config: PeftConfig, base: Network) -> None:
        self._file, self._config = file, config
        self._found = self._read()
        self._places = _places(base.untied(), self._found)
        known = {theirs for stored in self._places.values() for theirs in stored.names}
        if unknown := self._found.keys() - known:
            raise UserError(f"{file} changes {min(unknown)}, which its base lacks. {_OTHER_BASE}")
        config.require_quick({name.rpartition(".")[0] for name in known})
        self.network = base.resized(
            self.rows_of(EMBEDDING) or self.rows_of(HEAD) or base.vocab_size
        )
        if base.output_weight == EMBEDDING and not self._share_with_head():
            self.network = self.network.untied()
        specs = self.network.untied().params
        for name, stored in self._places.items():
            self._check(name, stored, specs.get(name))
        if config.trainable_token_indices and all(
            "rows" not in it.parts for it in self._found.values()
        ):
            raise UserError(f"{file} lacks the trainable_token_indices of its {CONFIG_FILE}.")

    def __iter__(self) -> Iterator[str]:
        names = (name for name in self._places if any(self.of(name)))
        return (name for name in names if name != HEAD or self.network.output_weight == HEAD)

    def of(self, name: str) -> list[Change | None]:
        """For each of the tensors that ours is fused or stacked from."""
        stored = self._places.get(name)
        return [self._found.get(theirs) for theirs in stored.names] if stored else []

    def rows_of(self, name: str) -> int | None:
        """Of a matrix that the file holds whole."""
        shapes = next((change.shapes for change in self.of(name) if change), {})
        return next(iter(shapes.get("copy") or shapes.get("base") or ()), None)

    def applied(self, name: str, values: np.ndarray) -> np.ndarray:
        """Changes our tensor in place."""
        stored = self._places[name]
        for own, matrix in zip(
            stored.unstacked(), values if stored.stack else [values], strict=True
        ):
            cuts = np.cumsum(own.widths_within(matrix.shape[-1]))[:-1]
            for theirs, part in zip(own.names, np.split(matrix, cuts, axis=-1), strict=True):
                if change := self._found.get(theirs):
                    part = part.T if stored.transposed else part
                    self._require_shapes(change, part.shape)
                    part[...] = change.applied(part, self._config.scale(change.module))
        return values

    def _read(self) -> dict[str, Change]:
        tensors, config = open_tensors(self._file), self._config
        found: dict[str, Change] = {}
        for name in tensors:
            if not (ending := max(filter(name.endswith, _ENDINGS), key=len, default="")):
                raise UserError(f"{self._file}: {name} is no part of a LoRA adapter. {MERGE_IT}")
            if not (is_floating(values := tensors[name]) and np.isfinite(values).all()):
                raise UserError(f"{self._file}: {name} is not all finite floats. Use another save.")
            module, (tensor, role) = name.removeprefix(PREFIX)[: -len(ending)], _ENDINGS[ending]
            role = "base" if role == "copy" and not config.saves(module) else role
            blank = Change(module, config.token_ids(module))
            change = found.setdefault(f"{module}.{tensor}", blank)
            change.parts[role] = partial(tensors.__getitem__, name)
            change.shapes[role] = values.shape
        if not found:
            raise UserError(f"{self._file} holds no tensors. Save the adapter again.")
        return found

    def _share_with_head(self) -> bool:
        """Gives each of a tied pair what it shares with the other. True if they are still equal."""
        names = [self._places[name].names[0] for name in (EMBEDDING, HEAD)]
        blanks = (Change(name.removesuffix(".weight"), []) for name in names)
        table, head = (self._found.get(name, it) for name, it in zip(names, blanks, strict=True))
        shared = [(table, head, "base"), (head, table, "base"), (table, head, "rows")]
        if self._config.ensure_weight_tying:
            shared += [(table, head, "copy"), (head, table, "copy")]
        for giver, taker, role in shared:
            if role in giver.parts and role not in taker.parts:
                taker.parts[role], taker.shapes[role] = giver.parts[role], giver.shapes[role]
                taker.ids = giver.ids if role == "rows" else taker.ids
        if "rows" in head.parts and not head.ids:
            head.ids = table.ids
        self._found |= {name: it for name, it in zip(names, (table, head), strict=True) if it.parts}
        if table.has_factors or head.has_factors or table.ids != head.ids:
            return False
        return _equal(table.whole, head.whole) and _equal(
            *(it.parts.get("rows") for it in (table, head))
        )

    def _check(self, name: str, stored: Stored, spec: ParamSpec | None) -> None:
        """PEFT would skip a tensor that its config leaves out, and not fill a missing one."""
        config = self._config
        for theirs in stored.names:
            module, change = theirs.rpartition(".")[0], self._found.get(theirs)
            is_adapted = bool(change and change.has_factors)
            is_tied = name == HEAD and config.ensure_weight_tying
            if is_adapted and not (config.adapts(module) or is_tied):
                raise UserError(
                    f"{self._file} adapts {module}, which the target_modules, exclude_modules and "
                    f"layers_to_transform of its {CONFIG_FILE} leave out. Use the config that was "
                    "saved with it."
                )
            is_target = spec and spec.adaptable and not stored.stack and config.adapts(module)
            if (is_target and not is_adapted) or (spec and config.saves(module) and not change):
                message = f"has nothing for {module}, which its {CONFIG_FILE} names."
                raise UserError(f"{self._file} {message} {_OTHER_BASE}")
        if spec is None:  # A Model's head, which is checked as it is read.
            return
        *rest, total = spec.shape[bool(stored.stack) :]
        for own in stored.unstacked():
            for theirs, width in zip(own.names, own.widths_within(total), strict=True):
                if change := self._found.get(theirs):
                    self._require_shapes(change, (*rest, width)[:: -1 if own.transposed else 1])

    def _require_shapes(self, change: Change, shape: tuple[int, ...]) -> None:
        config, rows, width = self._config, shape[0], shape[-1]
        rank, wanted = config.rank(change.module), dict.fromkeys(("base", "copy"), shape)
        wanted["rows"] = len(change.ids), width
        wanted = {role: it for role, it in wanted.items() if role in change.shapes}
        if "embedding_a" in change.parts and config.use_dora:
            raise UserError(f"{self._file}: use_dora on an embedding is not supported. {MERGE_IT}")
        if "embedding_a" in change.parts:
            wanted |= {"embedding_a": (rank, rows), "embedding_b": (width, rank)}
        elif change.has_factors:
            wanted |= {"a": (rank, width), "b": (rows, rank)}
            wanted |= {"magnitude": (rows,)} if config.use_dora else {}
        if change.shapes != wanted:
            raise UserError(
                f"{self._file}: {change.module} has the tensors {change.shapes}, but its base and "
                f"the r and use_dora of its {CONFIG_FILE} need {wanted}. {_OTHER_BASE}"
            )
        if "rows" in wanted and not all(0 <= index < rows for index in change.ids):
            raise UserError(
                f"{self._file}: trainable_token_indices go beyond the {rows} rows of its base. "
                "Save the adapter with save_embedding_layers=True."
            )


def _places(network: Network, found: dict[str, Any]) -> dict[str, Stored]:
    """Each of our tensors that a Model may have, under the names that fit the file best."""
    choices = []
    for naming in (naming for naming in network.module_namings if naming.transposes_linears):
        heads = () if network.can_generate else naming.head_layers
        names = [*network.params, *(f"{it}.{own}" for it in heads for own in ("weight", "bias"))]
        for prefix in naming.prefixes:
            choices.append({name: it for name in names if (it := naming.find(name, prefix))})

    def fitting(places: dict[str, Stored]) -> int:
        return sum(theirs in found for stored in places.values() for theirs in stored.names)

    return max(choices, key=fitting, default={})


def _equal(first: Loader | None, second: Loader | None) -> bool:
    return first is second or bool(first and second and np.array_equal(first(), second()))

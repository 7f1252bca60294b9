"""Moving tensors between files and a network, under our names or another tool's."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from wenxin_appzoo.checkpoints.formats.floats import is_floating
from wenxin_appzoo.checkpoints.formats.rows import Rows, chunks_of
from wenxin_appzoo.checkpoints.formats.safetensors_file import Writer
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors, Loader
from wenxin_appzoo.checkpoints.manifest import FORMAT_VERSION
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.networks.naming import Naming, Stored

if TYPE_CHECKING:
    from paddle import Tensor, nn

WEIGHTS_FILE = "model.safetensors"


def find_tensors(
    shapes: Mapping[str, Sequence[int]],
    tensors: Mapping[str, np.ndarray],
    namings: Sequence[Naming],
    source: Path,
    *,
    optional: Collection[str] = (),
    skipped: Collection[str] = (),
    any_order: bool = False,
) -> dict[str, Loader]:
    """How to read each tensor. Nothing is read yet.

    The layers in `optional` may be absent as a whole, and those in `skipped` are not read. With
    `any_order`, a matrix that is stored transposed comes column-major, which saves turning it.
    """
    plan = _plan(list(shapes), tensors, namings, source)
    found = {name for name in shapes if all(part in tensors for part in plan[name].names)}
    unfilled = {*skipped, *(set(optional) - {name.partition(".")[0] for name in found})}
    wanted = [name for name in shapes if name.partition(".")[0] not in unfilled]
    if missing := [part for name in wanted for part in plan[name].names if part not in tensors]:
        raise UserError(
            f"{source} lacks {len(missing)} tensor(s) that the model needs: {_few(missing)}. "
            f"It has {_few(tensors)}. Check that the weights and the config belong together, "
            "and that the model has been trained for this task."
        )
    return {
        name: partial(_read, tensors, plan[name], shapes[name], source, any_order)
        for name in wanted
    }


def read_tensor(
    name: str,
    shape: Sequence[int],
    tensors: Mapping[str, np.ndarray],
    namings: Sequence[Naming],
    source: Path,
) -> np.ndarray:
    """One of ours, whatever else the file holds."""
    places = (naming.find(name, prefix) for naming in namings for prefix in naming.prefixes)
    for stored in filter(None, [*places, Stored((name,))]):
        if all(part in tensors for part in stored.names):
            with suppress(UserError):  # Two namings may differ only in a transpose.
                return _read(tensors, stored, shape, source)
    raise UserError(f"{source} lacks {name} of the shape {list(shape)}.")


def write_tensors(path: Path, arrays: Mapping[str, np.ndarray], framework: str = "np") -> None:
    try:
        save_file(dict(arrays), path, metadata={"format": framework})
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)|code: (\d+)", str(error)):  # Such as a full disk.
            code = int(number[1] or number[2])
            raise OSError(code, os.strerror(code), str(path)) from None
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library leaves it private to its owner.


def write_shards(
    folder: Path, tensors: Iterable[tuple[str, np.ndarray]], limit: int, framework: str
) -> None:
    """Files of at most `limit` bytes, tensor sizes allowing, and their index."""
    shard_of: dict[str, int] = {}
    shards: list[Writer] = []
    with ExitStack() as open_shard:
        for name, array in tensors:
            if (
                not shards
                or shards[-1].size + array.nbytes > limit
                or not shards[-1].has_room_for(name)
            ):
                open_shard.close()
                writer = Writer(folder / f"{len(shards)}.shard", framework)
                shards.append(open_shard.enter_context(closing(writer)))
            shards[-1].add(name, array)
            shard_of[name] = len(shards) - 1
            del array  # Before the next is read.
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for index, file in enumerate(files):
        (folder / f"{index}.shard").rename(folder / file)
    metadata = {"total_size": sum(shard.size for shard in shards), "format_version": FORMAT_VERSION}
    places = {name: files[index] for name, index in shard_of.items()}
    write_json(folder / f"{WEIGHTS_FILE}.index.json", {"metadata": metadata, "weight_map": places})


def trainable_state(layer: nn.Layer) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in layer.named_parameters() if not tensor.stop_gradient}


def renamed(arrays: Mapping[str, np.ndarray], naming: Naming, prefix: str) -> dict[str, np.ndarray]:
    """As `in_layout`, but all at once, and contiguous."""
    views = in_layout(((name, array.view) for name, array in arrays.items()), naming, prefix)
    return {name: np.ascontiguousarray(view) for name, view in views}


def in_layout(
    loaders: Iterable[tuple[str, Loader]], naming: Naming, prefix: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Our tensors as another tool has them, read in turn. Those that it lacks keep their names.

    They are views, and need not be contiguous.
    """
    for name, read in loaders:
        yield from _views(read(), naming.find(name, prefix) or Stored((name,)))


def _views(array: np.ndarray, stored: Stored) -> Iterator[tuple[str, np.ndarray]]:
    for own, matrix in zip(stored.unstacked(), array if stored.stack else [array], strict=True):
        cuts = np.cumsum(own.widths_within(matrix.shape[-1]))[:-1]
        for name, part in zip(own.names, np.split(matrix, cuts, axis=-1), strict=True):
            yield name, part.T if stored.transposed else part


def _plan(
    names: list[str], tensors: Mapping[str, np.ndarray], namings: Sequence[Naming], source: Path
) -> dict[str, Stored]:
    """Where each of our tensors is stored, under the naming that finds the most, or our own."""

    def plan_for(choice: tuple[Naming, str]) -> dict[str, Stored]:
        return {name: choice[0].find(name, choice[1]) or Stored((name,)) for name in names}

    def count(plan: dict[str, Stored]) -> int:
        return sum(stored.names[0] in tensors for stored in plan.values())

    if not namings:
        return {name: Stored((name,)) for name in names}
    choices = [(naming, prefix) for naming in namings for prefix in naming.prefixes]
    naming, prefix = max(choices, key=lambda choice: count(plan_for(choice)))
    theirs = plan_for((naming, prefix))
    used = {part for stored in theirs.values() for part in stored.names}
    left = {name: naming.in_body(name, prefix) for name in tensors if name not in used}
    if deeper := [name for name, layer in left.items() if layer and "{}" in layer]:
        raise UserError(
            f"{source} has more layers or biases than its config says: {_few(deeper)}. Use the "
            "config that came with the weights."
        )
    if others := [name for name, layer in left.items() if layer and layer.startswith("network.")]:
        log.warning(f"{source}: the network's config has no use for {_few(others)}.")
    return theirs


def _read(
    tensors: Mapping[str, np.ndarray],
    stored: Stored,
    shape: Sequence[int],
    source: Path,
    any_order: bool = False,
) -> np.ndarray:
    """Filled in place, a few rows at a time: it may be many gigabytes."""
    whole: np.ndarray | None = None
    for name, blank in _views(np.broadcast_to(False, shape), stored):
        part = _checked(tensors, name, blank.shape, source)
        if stored.names == (name,) and not (stored.transposed or stored.stack):
            return np.ascontiguousarray(part[:])
        if whole is None:
            by_columns = any_order and stored.transposed and not stored.stack
            whole = np.empty(shape, part.dtype, "F" if by_columns else "C")
            places = dict(_views(whole, stored))
        elif whole.dtype not in (part.dtype, np.float32):
            with np.errstate(all="ignore"):  # Some of it has no values yet.
                places = dict(_views(whole := whole.astype(np.float32), stored))
        for rows, values in chunks_of(part):
            places[name][rows] = values
    assert whole is not None
    return whole


def _checked(
    tensors: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...], source: Path
) -> Rows:
    part = tensors.unread(name) if isinstance(tensors, LazyTensors) else tensors[name]
    if not is_floating(part):
        raise UserError(f"{source}: '{name}' holds {part.dtype}. Use weights that are floats.")
    if part.shape != shape:
        raise UserError(
            f"{source}: '{name}' has the shape {list(part.shape)}, but the model needs "
            f"{list(shape)}. Check the network's config and the number of labels."
        )
    return part


def _few(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")

"""Reading a checkpoint. Every piece is checked against the config before any is read."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from wenxin_appzoo.checkpoints.convert.common_config import CommonConfig
from wenxin_appzoo.checkpoints.convert.mcore.layout import Layout, Place
from wenxin_appzoo.checkpoints.convert.mcore.origin import find_origin
from wenxin_appzoo.checkpoints.convert.mcore.shards import Checkpoint, open_checkpoint
from wenxin_appzoo.checkpoints.convert.mcore.splitting import Splitting
from wenxin_appzoo.checkpoints.convert.model import StreamedModel, are_copies
from wenxin_appzoo.checkpoints.convert.options import Conversion
from wenxin_appzoo.checkpoints.formats.floats import is_floating
from wenxin_appzoo.checkpoints.formats.rows import LazyRows, Rows
from wenxin_appzoo.common.errors import UserError

_ONE_CHECKPOINT = "Check that all files are from one checkpoint, and that the config is theirs."


def read_mcore(flags: Conversion, common: CommonConfig | None) -> StreamedModel:
    checkpoint = open_checkpoint(Path(flags.load_ckpt_path).expanduser())
    layout, rows = checkpoint.layout, checkpoint.vocab_rows
    if flags.save_platform != "mcore":  # Otherwise the flags are the new layout.
        _require_stated_sizes(layout, flags, checkpoint.folder)
    config, tokenizer_folder = find_origin(checkpoint, flags, common)
    # AIAK's converter does not say, and leaves the channels as they came.
    interleaved = checkpoint.first.args.get("rotary_interleaved", config.interleaved_rope)
    splitting = Splitting(config, layout.tp, rows, bool(interleaved))

    places, copy = layout.places(config), layout.tied_copy
    # Megatron keeps a copy only in a pipeline, but a converter may write one regardless.
    last = checkpoint.stages[copy.stage][0].states[copy.key]
    has_copy = config.tie_word_embeddings and copy.theirs in last
    _require_exactly([*places, copy] if has_copy else places, checkpoint, splitting)
    if has_copy and not are_copies(*(next(_pieces(it, checkpoint)) for it in (places[0], copy))):
        raise UserError(
            f"{checkpoint.folder} has an {copy.theirs} of its own, but is said to tie it to the "
            f"embedding. {_ONE_CHECKPOINT}"
        )
    tensors = {place.ours: partial(_read, place, checkpoint, splitting) for place in places}
    return StreamedModel(config, tensors, tokenizer_folder)


def _require_stated_sizes(layout: Layout, flags: Conversion, folder: Path) -> None:
    for flag, found in (("tensor", layout.tp), ("pipeline", layout.pp)):
        stated = getattr(flags, f"{flag}_model_parallel_size")
        if stated not in (None, found):
            raise UserError(
                f"--{flag}_model_parallel_size is {stated}, but {folder} has {found} {flag} "
                "rank(s). Copy in any files that are missing, or drop the flag."
            )


def _require_exactly(places: list[Place], checkpoint: Checkpoint, splitting: Splitting) -> None:
    for stage, shards in enumerate(checkpoint.stages):
        wanted = {
            (place.key, place.theirs): splitting.piece_shape(place.ours)
            for place in places
            if place.stage == stage
        }
        for shard in shards:
            held = {
                (key, name): tensor.shape
                for key, state in shard.states.items()
                for name, tensor in state.items()
            }
            for place in wanted | held:
                if held.get(place) != wanted.get(place):
                    raise UserError(
                        f"{shard.path}: for '{place[1]}' it has {_shape(held.get(place))}, and "
                        f"the model {_shape(wanted.get(place))}. {_ONE_CHECKPOINT}"
                    )


def _shape(shape: tuple[float, ...] | None) -> str:
    return "nothing" if shape is None else f"[{', '.join(f'{size:.12g}' for size in shape)}]"


def _read(place: Place, checkpoint: Checkpoint, splitting: Splitting) -> np.ndarray:
    pieces = _pieces(place, checkpoint)
    if not splitting.is_copied(place.ours):
        return splitting.join(place.ours, pieces)
    first = next(pieces)
    for shard, copy in zip(checkpoint.stages[place.stage][1:], pieces, strict=True):
        if not are_copies(first, copy):
            raise UserError(
                f"{shard.path}: its copy of '{place.theirs}' is not the first rank's. "
                f"{_ONE_CHECKPOINT}"
            )
    return first[:]


def _pieces(place: Place, checkpoint: Checkpoint) -> Iterator[Rows]:
    dtype = None
    for shard in checkpoint.stages[place.stage]:
        read = shard.states[place.key][place.theirs].read
        piece = read if isinstance(read, LazyRows) else read()
        dtype = piece.dtype if dtype is None else dtype
        if not is_floating(piece) or piece.dtype != dtype:
            raise UserError(
                f"{shard.path}: '{place.theirs}' holds {piece.dtype.name}, and all ranks must "
                f"hold one type of float. {_ONE_CHECKPOINT}"
            )
        yield piece

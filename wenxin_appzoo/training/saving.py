"""Writing a checkpoint: each rank its own pieces, and the first all the rest."""

from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path

import numpy as np

from wenxin_appzoo.checkpoints.description import write_description
from wenxin_appzoo.checkpoints.formats.safetensors_file import Writer
from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.pieces import Pieces, file_of_rank, is_whole, write_index
from wenxin_appzoo.checkpoints.run_layout import STATE_FILE
from wenxin_appzoo.common.checksums import checksum, write_checksums, write_into
from wenxin_appzoo.common.drafts import draft_beside
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_folder, sync, write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.parallel.ranks import Ranks
from wenxin_appzoo.training.state import State

OPTIMIZER_FILE = "optimizer.safetensors"


def save_checkpoint(
    target: Path,
    model: Model,
    manifest: Manifest,
    state: State,
    files: dict[str, Pieces],
    writers: Iterable[Callable[[Path], None]],
    results: Iterable[Callable[[Path], None]],
    ranks: Ranks,
) -> None:
    """Every rank calls this. The folder gets its name only when all have written.

    `results` write what an evaluation has found, and so also add to a checkpoint that exists.
    """
    if ranks.gather(target.exists())[0]:  # It was saved before its evaluation, now made.
        if ranks.is_main:
            for write in (*results, manifest.write):
                write_into(target, write)
            write_into(target, lambda folder: write_json(folder / STATE_FILE, asdict(state)))
        return
    try:
        with atomic_folder(target) if ranks.is_main else nullcontext(target) as draft:
            folder = ranks.gather(draft)[0]
            known: dict[str, str] = {}
            for name, pieces in files.items():
                known |= _write_pieces(folder / name, pieces, state.step, ranks)
            if ranks.is_main:
                write_description(folder, manifest, model.config, model.assets)
                write_json(folder / STATE_FILE, asdict(state))
                for write in (*writers, *results):
                    write(folder)
                write_checksums(folder, known=known)
    except OSError as error:
        raise UserError(
            f"Cannot save {target}: {error.strerror}. Earlier checkpoints are whole; make room, "
            "and go on with --resume."
        ) from None
    log.info(f"Saved {target}.")


def require_shared_folder(run: Path, ranks: Ranks) -> None:
    """Found out now, and not at the first save. The first rank has made the folder."""
    with draft_beside(run / "token") if ranks.is_main else nullcontext(run) as draft:
        if ranks.is_main:
            draft.touch()
        seen = ranks.gather(ranks.gather(draft)[0].exists())
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see rank 0's {run}. Put trainer.output_path on a "
            "file system that all nodes share."
        )


def require_same_step(step: int, ranks: Ranks) -> None:
    """Each rank has checked the checkpoints for itself, and a node may have read one wrongly."""
    if len(set(steps := ranks.gather(step))) > 1:
        raise UserError(
            f"The ranks would resume from different steps: {steps}. Run `wenxin verify` on the "
            "run's folder from each node, to find which of them reads it wrongly."
        )


def _write_pieces(path: Path, pieces: Pieces, step: int, ranks: Ranks) -> dict[str, str]:
    """Returns the checksums of all ranks' files. Each rank reads only its own."""
    parts = ranks.gather({name: part for name, (_, part) in pieces.items()})
    own = path if is_whole(parts) else path.with_name(file_of_rank(path.name, ranks.rank))
    if pieces:
        with closing(Writer(own, "np", pieces)) as file:
            for name, (read, _) in pieces.items():  # The host may have no room for all in fp32.
                file.add(name, _finite(read(), name, step))
        sync(own)
    written = ranks.gather({own.name: checksum(own)} if pieces else {})
    if ranks.is_main and own != path:
        write_index(path, parts)
    return {name: digest for of_rank in written for name, digest in of_rank.items()}


def _finite(values: np.ndarray, name: str, step: int) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError(
            f"After step {step}, {name} is NaN or infinite, so it is not saved. Lower "
            "model.optimization.learning_rate."
        )
    return values

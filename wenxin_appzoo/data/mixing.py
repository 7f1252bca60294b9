"""Several datasets, drawn from by weight."""

from pathlib import Path

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import MixtureConfig, ReaderConfig

DATASET_LOSS = "loss/"


def rows_drawn(sizes: np.ndarray, config: MixtureConfig) -> np.ndarray:
    """How many rows an epoch takes from each source. Odd rows go to the largest remainders."""
    weights = np.array(config.weights() or [1.0])
    total = config.rows_per_epoch or sizes[weights > 0].sum()
    exact = weights / weights.sum() * total
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def dataset_losses(examples: Examples, config: ReaderConfig) -> dict[int, str]:
    """The name of the loss of each entry of `data_path` that has rows, if there are several."""
    if len(paths := config.paths()) < 2:
        return {}
    stems = [Path(path).stem for path in paths]
    names = [f"{it}_{at + 1}" if stems.count(it) > 1 else it for at, it in enumerate(stems)]
    return {int(index): DATASET_LOSS + names[index] for index in np.unique(examples.datasets)}


def check_weights(config: MixtureConfig, reader: str) -> None:
    weights = [source.weight for source in config.sources()]
    if any(weight is not None for weight in weights) and (None in weights or not any(weights)):
        raise UserError(
            f"dataset_reader.{reader}.config.data_path: give a weight to every dataset or to "
            "none, and make at least one weight more than 0."
        )


def check_mixture(examples: Examples, config: MixtureConfig) -> None:
    if not config.weights():
        return
    sources = config.sources()
    sizes = np.bincount(examples["source"], minlength=len(sources))
    for source, size, drawn in zip(sources, sizes, rows_drawn(sizes, config), strict=True):
        if source.weight and not size:
            raise UserError(f"{source.path}: no usable rows, but its weight is not 0.")
        log.info(f"{source.path}: {size} rows; an epoch draws {drawn}.")
        if source.weight and not drawn:
            log.warning(f"{source.path} is never drawn. Raise its weight or rows_per_epoch.")

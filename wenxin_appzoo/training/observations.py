"""What the Model observed of the dev and test rows, kept in the best checkpoint for the report.

By the end of a run the best weights are gone from memory, and may fit in no single rank's.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.integrity import require_whole

OBSERVATIONS_FILE = "observations.npz"

REPLY, SCORE = "generated_reply", "score/"  # What Scorers leave: a column, and the start of some.
Observations = dict[str, dict[str, np.ndarray]]  # By the fingerprint of the rows.


def scores_in(observed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key.removeprefix(SCORE): it for key, it in observed.items() if key.startswith(SCORE)}


def write_observations(folder: Path, observed: Observations) -> None:
    arrays: dict[str, Any] = {
        f"{fingerprint}.{name}": array
        for fingerprint, seen in observed.items()
        for name, array in seen.items()
        if not array.dtype.hasobject  # It would need a pickle.
    }
    if arrays:
        np.savez(folder / OBSERVATIONS_FILE, **arrays)


def read_observations(folder: Path) -> Observations:
    """Empty if the file is missing or damaged."""
    observed: Observations = defaultdict(dict)
    try:
        require_whole(folder, lambda name: name == OBSERVATIONS_FILE)
        with np.load(folder / OBSERVATIONS_FILE, allow_pickle=False) as arrays:
            for key, array in arrays.items():
                fingerprint, name = key.split(".", 1)
                observed[fingerprint][name] = array
    except Exception:  # Without checksums, zipfile and NumPy raise many kinds.
        return {}
    return dict(observed)

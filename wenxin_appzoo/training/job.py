"""What a Trainer is given."""

from dataclasses import dataclass, field

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.batching import rows_in_batches
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.parallel.model import ParallelModel
from wenxin_appzoo.training.options import TrainerOptions


@dataclass(frozen=True)
class Job:
    """`data` and `batching` are keyed by phase: `train`, `dev`, `test`."""

    model: Model
    manifest: Manifest
    data: dict[str, Examples]
    batching: dict[str, ReaderConfig]
    parallel: ParallelModel
    device: str
    options: TrainerOptions = field(default_factory=TrainerOptions)
    prompts: dict[str, Examples] = field(default_factory=dict)  # Of the rows that Scorers score.


def limit_evaluation(
    data: dict[str, Examples], batching: dict[str, ReaderConfig], batches: int | None
) -> dict[str, Examples]:
    """With only the first `batches` of the dev and test rows."""
    limited = dict(data)
    for phase, examples in data.items():
        if phase == "train" or not batches:
            continue
        own = examples.from_data_path
        if (rows := rows_in_batches(own.lengths, batching[phase], batches)) < len(own):
            log.info(f"Only {rows} of the {len(own)} {phase} rows are scored.")
            limited[phase] = examples.shortened(rows)
    return limited

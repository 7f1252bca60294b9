"""`wenxin infer`: from a file of rows to a file of predictions."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.prediction import Prediction, check_output, load_items, prepare_prediction
from wenxin_appzoo.checkpoints.saved import SavedModel, lineage
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import is_first_rank, launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import set_up_device
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.cache import content_digest
from wenxin_appzoo.data.reader import is_built_in
from wenxin_appzoo.inference.output_files import repeats_rows
from wenxin_appzoo.inference.progress import Progress, claimed
from wenxin_appzoo.inference.streaming import predict_all

if TYPE_CHECKING:
    from wenxin_appzoo.inference.inference import Inference

# A run may be resumed with others of these, as on another machine.
_FREE_KEYS = ("inference_model_path", "output_path", "layout", "PADDLE_PLACE_TYPE", "thread_num")
_WEIGHTS = (".safetensors", ".pdparams", ".pdiparams", ".bin", ".onnx")


def predict_file(config: Config, resume: bool = False) -> Path | None:
    """Under fleetrun, each replica of `tp_size` ranks predicts its share of the batches."""
    prediction = replace(prepare_prediction(config), tp_size=config.trainer.parallel.tp_size)
    check_output(config, prediction.options)
    if launched_processes() > 1:  # Fleet's start would not wait for the digest of a large model.
        device = set_up_device(prediction.options.PADDLE_PLACE_TYPE, prediction.options.thread_num)
        from wenxin_appzoo.parallel.ranks import join_ranks

        join_ranks(device, None)
    with _recorded(prediction, resume) if is_first_rank() else nullcontext() as progress:
        examples = load_items(config, prediction)
        inference = prediction.start()
        if progress and not resume:
            progress.set_aside()
        predictions = predict_all(inference, examples, inference.job_ranks, progress)
        return _write(inference, predictions) if progress else None


@contextmanager
def _recorded(prediction: Prediction, resume: bool) -> Iterator[Progress]:
    with claimed(output := Path(prediction.options.output_path)):
        progress = Progress(output, _settings(prediction))
        if resume:
            progress.resume()
        try:
            yield progress
        except BaseException:
            if progress.has_predictions:
                log.warning(f"What was predicted is in {progress.path}. To go on, add --resume.")
            raise
        progress.remove()


def _write(inference: "Inference", predictions: Sequence[dict[str, Any]]) -> Path:
    reader, output = inference.reader, Path(inference.options.output_path)
    is_ours = is_built_in(inference.write)
    if changed := reader.changed_file():
        if not (is_ours and repeats_rows(output, inference.options.layout)):
            raise UserError(
                f"{changed} changed during the run, so the lines of {output} would not match its "
                "rows. Run again once nothing writes to it."
            )
        log.warning(f"{changed} changed during the run. {output} has its rows as they were before.")
    # A user's `write` may change predictions in place, so it gets a real list.
    inference.write(reader.used_records(), predictions if is_ours else list(predictions))
    log.info(f"Wrote {len(predictions)} predictions to {output}.")
    return output


def _settings(prediction: Prediction) -> dict[str, Any]:
    """All that decides a prediction, but for the row's own tokens."""
    options = {
        k: v for k, v in prediction.options.resume_signature().items() if k not in _FREE_KEYS
    }
    return {
        **{f"inference.{key}": value for key, value in options.items()},
        "max_seq_len": prediction.reader.options.config.max_seq_len,
        "the model": [_described(saved) for saved in lineage(prediction.saved)],
        "the tokenizer or labels": prediction.assets.describe(),
    }


def _described(saved: SavedModel) -> list[Any]:
    """By content, as a job that is moved or started anew may download its model again."""
    weights = (it for it in saved.folder.iterdir() if it.suffix in _WEIGHTS)
    named = {*weights, *saved.folder.glob("params/*"), saved.weights, saved.config_path}
    files = sorted(it for it in named if it and it.is_file() and "optimizer" not in it.stem)
    with ThreadPoolExecutor() as pool:
        return [asdict(saved.described), *pool.map(content_digest, files)]

"""An Inference runs a saved model over rows, and says what its outputs mean."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from tqdm import tqdm

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.device_memory import TO_PREDICT, explained
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import INFERENCES, Registrable
from wenxin_appzoo.common.runtime import default_threads, device_in_use
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.batching import batches_by_length
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.items import as_items
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.inference import tensorrt
from wenxin_appzoo.inference.options import InferenceOptions
from wenxin_appzoo.inference.output_files import is_table, write_predictions
from wenxin_appzoo.inference.probes import (
    LONG_PROBE,
    TOLERANCES,
    Runtime,
    replay_probes,
    sequences_in_a_row,
)
from wenxin_appzoo.inference.runtimes import open_runtime, quantized_runtime
from wenxin_appzoo.inference.tables import write_table
from wenxin_appzoo.parallel.ranks import ONE_PROCESS, Ranks

T = TypeVar("T")
_TENSORRT_TOKENS = 2048  # Where the reader sets no limit.


class Inference(Registrable):
    """Subclasses give `interpret`, or for outputs by token `interpret_batch`."""

    registry = INFERENCES
    Options: ClassVar[type] = InferenceOptions
    task: ClassVar[str] = "classify"  # Unless it generates, a server answers at /v1/<task>.
    job_ranks = ONE_PROCESS  # TP ranks must all predict the same batches, in the same order.

    def __init__(
        self,
        options: InferenceOptions,
        saved: SavedModel,
        assets: Assets,
        reader: Reader,
        device: str,
    ) -> None:
        self.options: Any = options  # Of the subclass's `Options`.
        self.assets, self.reader = assets, reader
        self.max_rows, self.max_length = sys.maxsize, assets.max_positions  # Of the runtime.
        self._paddle_device = device_in_use()
        self.runtime = self._start(saved, device)

    @classmethod
    def on_ranks(cls, ranks: Ranks, *arguments: Any) -> "Inference":
        """With this rank's part of the model. No subclass's `__init__` need know of ranks."""
        inference = cls.__new__(cls)
        inference.job_ranks = ranks
        cls.__init__(inference, *arguments)
        return inference

    def interpret(self, outputs: np.ndarray) -> dict[str, Any]:
        """One row's prediction, as JSON, from the model's outputs for it."""
        raise NotImplementedError

    def interpret_batch(self, outputs: np.ndarray, batch: Examples) -> list[dict[str, Any]]:
        return list(map(self.interpret, outputs))

    def as_text(self, prediction: dict[str, Any]) -> str:
        """What follows the input's columns in a `.txt` output."""
        return json.dumps(prediction, ensure_ascii=False)

    def as_columns(self, prediction: dict[str, Any]) -> dict[str, Any]:
        """What follows the input's columns in a table, by name."""
        return prediction

    def predict(self, items: Any) -> list[dict[str, Any]]:
        """A prediction for each text, pair of texts, dict of fields, or row of a DataFrame.

        One text is one item. A subclass may add keywords, as generation does.
        """
        items = as_items(items, self.reader)
        return self.run(self.reader.encode_items(items, self.assets)) if items else []

    @explained("while predicting", TO_PREDICT)
    def run(self, examples: Examples, show_bar: bool = False) -> list[dict[str, Any]]:
        """Rows are batched by length, and come back in their own order."""
        predictions: dict[int, dict[str, Any]] = {}
        for rows, found in self.each_batch(examples, self.interpret_batch, show_bar):
            predictions.update(zip(rows.tolist(), found, strict=True))
        return [predictions[row] for row in range(len(examples))]

    def each_batch(
        self, examples: Examples, use: Callable[[np.ndarray, Examples], T], show_bar: bool = False
    ) -> Iterator[tuple[np.ndarray, T]]:
        """Its rows, and what `use` makes of its outputs."""
        self.assets.require_fit(examples)
        for rows in tqdm(self.batches(examples), unit="batch", disable=None if show_bar else True):
            batch = examples.take(rows)
            with turn(self._paddle_device):
                found = use(self.runtime(batch), batch)
            yield rows, found

    def batches(self, examples: Examples) -> list[np.ndarray]:
        batches = batches_by_length(examples.lengths, self.reader.options.config)
        most = self.max_rows // int(examples.sequence_counts.max())
        return [
            rows[start : start + most] for rows in batches for start in range(0, len(rows), most)
        ]

    def write(self, records: Iterable[Record], predictions: Sequence[dict[str, Any]]) -> Path:
        path = Path(self.options.output_path)
        if is_table(path, self.options.layout):
            write_table(path, zip(records, map(self.as_columns, predictions), strict=True))
        else:
            write_predictions(path, zip(records, predictions, strict=True), self.as_text)
            log.info('For your own columns with the prediction, set inference.layout to "table".')
        return path

    def _start(self, saved: SavedModel, device: str) -> Runtime:
        kind, threads = saved.described.format, self.options.thread_num or default_threads()
        ranks = self.job_ranks if self.job_ranks.splits_weights else ONE_PROCESS
        if method := self.options.quantization:
            return quantized_runtime(saved, self.assets, method, self.options.dtype, ranks)
        if self.options.turn_on_trt:
            obstacle = tensorrt.why_no_tensorrt(device)
            if obstacle is None and kind == "paddle":
                return self._start_tensorrt(saved, threads)
            obstacle = obstacle or "TensorRT needs an export of the format paddle"
            log.warning(f"turn_on_trt is set, but {obstacle}. Running without it.")
        if kind == "onnx" and device != "cpu":
            log.warning("An ONNX export runs on the CPU here. For a GPU, export as paddle.")
        choices = self.options.runtime, self.options.dtype
        return open_runtime(saved, self.assets, threads, *choices, ranks)

    def _start_tensorrt(self, saved: SavedModel, threads: int) -> Runtime:
        config = self.reader.options.config
        stated = config.max_seq_len if saved.generates else self.reader.max_seq_len
        self.max_length = min(stated or _TENSORRT_TOKENS, self.max_length)
        rows = config.batch_size // self.max_length if config.in_tokens else config.batch_size
        # The engine must also take the recorded probes.
        longest_probe = LONG_PROBE if saved.network.can_generate else 32
        self.max_rows = max(rows, self.reader.most_sequences) * sequences_in_a_row(saved.folder)
        length = max(self.max_length, longest_probe)
        runtime = tensorrt.converted_runtime(saved, self.assets, self.max_rows, length, threads)
        replay_probes(
            saved.folder, runtime, TOLERANCES["fp16"], "FP16 is too coarse; turn off turn_on_trt."
        )
        return runtime

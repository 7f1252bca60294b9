"""A Model is a network, a head, a loss and metrics. It knows nothing of optimizers or ranks."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import INFERENCES, MODELS, Registrable
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.evaluation.intervals import Estimates
from wenxin_appzoo.kernels.precision import autocast
from wenxin_appzoo.models.metrics import GREATER_IS_BETTER, guess_greater_is_better
from wenxin_appzoo.models.model_options import ModelOptions
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.quantization.ranges import RangeObserver


class Model(nn.Layer, Registrable):
    """`self.network` is the pretrained part; every other layer belongs to the head.

    `forward(tokens)` gives one row of outputs for each row of data, or if the class is `per_token`
    for each token. It is what gets exported. `sequences` is how many make one row of its input.
    """

    registry = MODELS
    Options: ClassVar[type] = ModelOptions
    inference_type: ClassVar[str] = INFERENCES.default
    export_format: ClassVar[str] = "paddle"
    best_metric: ClassVar[str] = "loss"
    greater_is_better: ClassVar[dict[str, bool]] = GREATER_IS_BETTER  # A subclass adds to it.
    report_sections: ClassVar[tuple[str, ...]] = ("confusion",)  # Of `report.html`.
    label_layers: ClassVar[tuple[str, ...]] = ()  # These start afresh when the classes change.
    per_token: ClassVar[bool] = False
    sequences: ClassVar[int] = 1
    compares_rows: ClassVar[bool] = False  # Then `loss` gets a whole update, from all ranks.
    evaluates_at_start: ClassVar[bool] = False  # As its pretrained weights can do the task.

    def __init__(self, options: ModelOptions, config: Network, assets: Assets) -> None:
        super().__init__()
        self.options: Any = options  # Of the subclass's `Options`.
        self.config = config
        self.assets = assets
        self.network = config.build()
        for name, parameter in self.network.named_parameters("network"):
            parameter.stop_gradient |= name in config.params and not config.params[name].trainable
        self.compute_precision = "fp32"
        self.weights_dtype = options.dtype  # Or fp32, where `auto` must keep to that.
        self.base: dict[str, Any] | None = None  # With adapters, the weights of their base.
        self.dev_fit: dict[str, Any] = {}  # What `fit_to_dev` gave for the present weights.
        self.ranges: Any = None  # Of the inputs of layers that quantize them.
        if options.quantization and options.quantization.rounds_activations:
            self.ranges = RangeObserver(options.quantization)

    @property
    def generates(self) -> bool:
        """If so, it is exported and served with a KV cache. If not, its `forward` is."""
        return False

    @property
    def usual_format(self) -> str:
        """An adapter on quantized weights is merged in float."""
        is_quantized = self.options.quantization and not self.options.lora
        return "quantized" if is_quantized else self.export_format

    @property
    def needs_reference(self) -> bool:
        """If so, `batch["reference"]` holds what `run` gave under the starting weights."""
        return False

    def autocast(self) -> AbstractContextManager[Any]:
        """Outside it the model computes in fp32, and widens a 16-bit weight at each use."""
        precision = self.compute_precision
        return nullcontext() if precision == "fp32" else autocast(precision)

    def rows_for_update(self, batch: Examples, seeds: list[list[int]]) -> Examples:
        """The training rows as one update sees them. Each row has a seed, alike on any layout."""
        return batch

    def run(self, batch: Examples) -> Any:
        return self(self.network.arrange(batch))

    def predict(self, batch: Examples) -> Tensor:
        """What an export must reproduce."""
        return self.run(batch)

    def calibrate(self, batch: Examples) -> None:
        """Pass all of the batch's tokens through the layers that may be quantized."""
        self.predict(batch)

    def loss(self, outputs: Any, batch: Examples) -> dict[str, Tensor]:
        """Named terms, each a sum over the batch. The trainer divides and adds them."""
        raise NotImplementedError

    def count(self, term: str, batch: Examples) -> float:
        """What a term is summed over. The trainer divides by the count of the whole update."""
        return len(batch)

    def fit_to_dev(self, outputs: np.ndarray, rows: Examples) -> dict[str, Any]:
        """JSON for `self.dev_fit`, where the options ask for it. It is saved with the weights."""
        return {}

    def observe(self, outputs: Any, batch: Examples) -> dict[str, np.ndarray]:
        """What `metrics` needs to know of this batch."""
        return {}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        """Scores from the observations of many batches, joined end to end."""
        return {}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        """The scores whose 95% intervals have a closed form."""
        return {}

    def scores_by_row(
        self, observed: dict[str, np.ndarray], rows: Examples
    ) -> dict[str, np.ndarray]:
        """For `wenxin compare`, where `metrics` of one row alone would not say how it did.

        `observed` is of all `rows`, in order, and NaN leaves a row out. A name that is also a
        metric's must average to it. The first tells which rows got better.
        """
        return {}

    def sampling_units(self, rows: Examples) -> np.ndarray:
        """A number for each row, equal for those that are not independent of each other."""
        return np.arange(len(rows))

    def best_metric_on(self, dev: Examples) -> str:
        """For a Model whose metrics depend on the kind of its rows."""
        return self.best_metric

    def maximizes(self, metric: str) -> bool:
        """Whether a higher score is the better one."""
        for declared in (vars(kind).get("greater_is_better", {}) for kind in type(self).__mro__):
            if metric in declared:
                return declared[metric]
        greater = guess_greater_is_better(metric)
        log.warning(
            f"Nothing declares the direction of the metric '{metric}', so "
            f"{'higher' if greater else 'lower'} is taken to be better. Set "
            "trainer.greater_is_better, or the Model's greater_is_better."
        )
        return greater

    def fresh_layers(self, labels: Labels) -> tuple[str, ...]:
        """Those that a new head does not take from weights that were trained for these classes."""
        return self.label_layers if labels != self.assets.labels else ()

    def as_probes(self, rows: Examples) -> Examples:
        """Rows of random tokens, as an export is to be checked on them."""
        return rows

    def fold_head(self) -> dict[str, Any]:
        """Move into its weights what `transformers` would not do. Returns the changed options."""
        return {}

    def huggingface_config(self) -> dict[str, Any]:
        """The `config.json` under which `transformers` computes the same outputs."""
        raise UserError(
            f"`transformers` has no class for the model type '{self.options.type}'. Export as "
            "paddle or onnx."
        )

    def write_modules(self, folder: Path, manifest: Manifest) -> Collection[str]:
        """Further files of a `huggingface` export. Returns the names of the tensors in them."""
        return ()

    def labelled_config(self, head: str, names: Sequence[str] = ()) -> dict[str, Any]:
        """`huggingface_config` under that head of `transformers`, for `names` or the classes."""
        if (family := self.config.huggingface_class) is None:
            return Model.huggingface_config(self)
        names = names or self.assets.labels.names
        ids = {name: index for index, name in enumerate(names)}
        return {
            "pad_token_id": self.assets.tokenizer.pad_id,
            **self.config.to_json(),
            "architectures": [family + head],
            **({"id2label": dict(enumerate(names)), "label2id": ids} if names else {}),
        }

    def described(self, manifest: Manifest) -> Manifest:
        """With what has been learned outside its parameters."""
        ranges = self.ranges.values if self.ranges else {}
        return replace(manifest, ranges=ranges, dev_fit=self.dev_fit)

    def settings(self) -> dict[str, Any]:
        """The part of this model's JSON that travels with its weights."""
        settings = asdict(self.options).items()
        return {key: value for key, value in settings if key not in self.options.local_keys}

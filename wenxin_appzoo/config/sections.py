"""The top level of a config."""

from dataclasses import dataclass

from wenxin_appzoo.common.config.options import Schema, object_schema, option
from wenxin_appzoo.config.axes import KFold
from wenxin_appzoo.data.options import ReaderOptions
from wenxin_appzoo.inference.options import InferenceOptions
from wenxin_appzoo.models.model_options import ModelOptions
from wenxin_appzoo.training.options import TrainerOptions

# What a reader cannot use, and so neither inherits nor appears with in a resolved config.
_ONE_PASS = {
    **dict.fromkeys(
        ("epoch", "shuffle", "rows_per_epoch"), "outside training, each row is read once"
    ),
    "max_negatives": "outside training, every negative is used",
}
UNUSED_READER_KEYS = {
    "train_reader": {},
    "dev_reader": _ONE_PASS,
    "test_reader": _ONE_PASS,
    "predict_reader": {
        **_ONE_PASS,
        "skip_bad_rows": "prediction skips no row",
        "corpus_path": "prediction searches nothing",
        "packing": "prompts are not packed",
        **dict.fromkeys(
            ("mask_history", "train_on_prompt", "train_on_empty_think"), "prediction has no loss"
        ),
        **dict.fromkeys(("split", "fold", "validation_split"), "prediction skips no row"),
    },
}


@dataclass(frozen=True, kw_only=True)
class Readers:
    train_reader: ReaderOptions | None = option(None, "The training data; the others inherit.")
    dev_reader: ReaderOptions | None = option(None, "The data that picks the best checkpoint.")
    test_reader: ReaderOptions | None = option(None, "Data that is only scored.")
    predict_reader: ReaderOptions | None = option(None, "The rows to predict.")
    k_fold: KFold | None = option(None, "Cross-validation, for `wenxin sweep`.")


@dataclass(frozen=True, kw_only=True)
class Sections:
    extends: str | None = option(None, "Another config to start from.")
    imports: list[str] = option(list, "Modules or `.py` files that register classes of your own.")
    dataset_reader: Readers = option(Readers, "The data.")
    model: ModelOptions | None = option(None, "What is trained.")
    trainer: TrainerOptions | None = option(None, "How it is trained.")
    inference: InferenceOptions | None = option(None, "How a trained model predicts.")


def schema() -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **object_schema(Sections)}

"""Options of the built-in Inference classes."""

from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from wenxin_appzoo.common.config.options import TypedOptions, build, option
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import INFERENCES
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.output_files import is_taken, require_writable
from wenxin_appzoo.models.retrieval.options import EmbeddingOptions
from wenxin_appzoo.networks.params import WeightType

if TYPE_CHECKING:
    from wenxin_appzoo.checkpoints.saved import SavedModel
    from wenxin_appzoo.data.assets import Assets
    from wenxin_appzoo.data.labels import Labels
    from wenxin_appzoo.data.reader import Reader

ExportFormat = Literal[
    "paddle",
    "huggingface",
    "sentence-transformers",
    "ernie-paddle",
    "onnx",
    "peft",
    "quantized",
    "gguf",
]
EXPORT_FORMATS = get_args(ExportFormat)
SHARD_GB = 5.0
NEEDS_NETWORK = (
    "inference.output_server_path needs the network itself, since a graph gives only the logits"
)


def missing_for_onnx(package: str | None) -> str:
    return (
        f"ONNX needs the package {package}. Install it with: pip install paddle2onnx onnxruntime "
        '(in a clone: pip install ".[onnx]").'
    )


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(TypedOptions):
    registry = INFERENCES
    generates: ClassVar[bool | None] = None  # Whether its Model must; None for either.
    own_suffixes: ClassVar[tuple[str, ...]] = ()  # Of files that only its own `write` makes.

    inference_model_path: str | None = option(
        None,
        "A run folder, checkpoint, export, pretrained folder or hub name. Unset: this config's "
        "`trainer.output_path`.",
    )
    output_path: str = option(
        "output/predict_result.txt",
        "`.xlsx`, `.parquet`, `.csv`, `.jsonl` or `.json`, or else tab-separated text.",
    )
    layout: Literal["table"] | None = option(
        None,
        "`table`: the input's own columns, then the prediction and its confidence. `.xlsx` and "
        "`.parquet` always have it. Unset, other files have the prediction's own keys.",
    )
    PADDLE_PLACE_TYPE: Literal["cpu", "gpu", "xpu", "npu"] | None = option(
        None, "The device. Unset: `$PADDLE_PLACE_TYPE`, else the best present.", alias="device"
    )
    thread_num: int | None = option(
        None, "CPU threads. Unset: `OMP_NUM_THREADS`, else all cores.", minimum=1
    )
    dtype: WeightType = option(
        "auto",
        "How weights are held, and on a GPU the precision of activations and the KV cache. `auto` "
        "is the type of the model's file. With `bf16`, a CPU that has the instructions also "
        "multiplies in it. A static graph keeps its own.",
    )
    quantization: Literal["wint8", "wint4", "wint4/8", "nf4"] | None = option(
        None,
        "Round the weights as they load, to save memory. Unlike `wenxin quantize`, this neither "
        "calibrates nor measures what is lost.",
    )
    runtime: Literal["auto", "eager", "graph"] = option(
        "auto",
        "What runs a `paddle` export: the unpadded network, or the graph in Paddle Inference. "
        "`auto` takes the network on a CPU with compiled kernels, where it is faster.",
    )
    turn_on_trt: bool = option(False, "Run a `paddle` export through TensorRT, in FP16.")

    def validate(self, saved: "SavedModel", assets: "Assets", reader: "Reader") -> None:
        """Raise UserError for what cannot work on `saved`, before Paddle loads."""
        kind, choice = saved.described.format, self.runtime
        remedy = "Remove inference.quantization."
        if self.quantization and (self.turn_on_trt or choice == "graph" or kind == "onnx"):
            raise UserError(f"A static graph is not quantized. {remedy}")
        if self.quantization and not any(it.quantizable for it in saved.network.params.values()):
            raise UserError(f"{saved.folder} has no blocks to quantize. {remedy}")
        if choice != "auto" and kind != "paddle" and (choice == "graph") != (kind == "onnx"):
            raise UserError(
                f"inference.runtime is '{choice}', but {saved.folder} cannot run that way: only "
                "a `paddle` export is both a network and a static graph. Remove the key."
            )
        if kind == "onnx" and not find_spec("onnxruntime"):
            raise UserError(missing_for_onnx("onnxruntime"))

    def adjust(self, assets: "Assets") -> "Assets":
        """The model's assets, as these options encode with them."""
        return assets

    def resume_signature(self) -> dict[str, Any]:
        """By key, for a prediction that resumes."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class PlainInferenceOptions(InferenceOptions):
    generates = False


@dataclass(frozen=True, kw_only=True)
class AnswerInferenceOptions(PlainInferenceOptions):
    no_answer_threshold: float | None = option(
        None,
        "Give no answer where its logits exceed the best span's by more than this. Unset: 0 for a "
        "model with `no_answer`; any other always answers.",
    )


@dataclass(frozen=True, kw_only=True)
class FillMaskInferenceOptions(PlainInferenceOptions):
    top_k: int = option(5, "List this many tokens for each mask, the likeliest first.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class LabelInferenceOptions(InferenceOptions):
    generates = False

    num_labels: int | None = option(
        None, "If set, the model must have this many classes.", minimum=2
    )

    def validate(self, saved: "SavedModel", assets: "Assets", reader: "Reader") -> None:
        check_num_labels(self.num_labels, assets.labels, saved.folder)
        super().validate(saved, assets, reader)


def check_num_labels(count: int | None, labels: "Labels", model: object) -> None:
    if count not in (None, len(labels)):
        raise UserError(
            f"num_labels is {count}, but {model} has {len(labels)} classes ({labels}). Check the "
            "model's path."
        )


TaggingInferenceOptions = ExtractionInferenceOptions = LabelInferenceOptions


@dataclass(frozen=True, kw_only=True)
class TopKOptions(LabelInferenceOptions):
    top_k: int | None = option(
        None, "Also list this many labels with their probabilities, the likeliest first.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class ClassificationInferenceOptions(TopKOptions):
    threshold: float | None = option(
        None,
        "With two classes: the probability above which the second is chosen. Unset: the one tuned "
        "on dev, if any.",
        minimum=0,
        maximum=1,
    )
    output_server_path: str | None = option(
        None,
        "Two-stack ERNIE 3.0: a second file, with the shared stack's output for each row's first "
        "token. Its name chooses its form, as with `output_path`.",
    )

    def validate(self, saved: "SavedModel", assets: "Assets", reader: "Reader") -> None:
        if stated(self, "threshold") is not None and len(assets.labels) != 2:
            raise UserError(
                f"inference.threshold divides two classes, but {saved.folder} has "
                f"{len(assets.labels)}. Remove it."
            )
        if self.output_server_path and saved.network.intermediate_output:
            require_writable(Path(self.output_server_path))
            others = [self.output_path, *reader.options.config.paths()]
            if is_taken(Path(self.output_server_path), others):
                raise UserError(
                    "inference.output_server_path is a folder, an input or output_path, or belongs "
                    "to a run. Name a new file."
                )
            if saved.described.format == "onnx" or self.runtime == "graph":
                raise UserError(
                    f"{NEEDS_NETWORK}. Remove the key, or run a checkpoint or paddle export "
                    "eagerly."
                )
        super().validate(saved, assets, reader)


class _Default(float):
    """Not the same as an equal value that the user has stated."""


@dataclass(frozen=True, kw_only=True)
class ThresholdOptions(TopKOptions):
    threshold: float = option(
        _Default(0.5),
        "The probability above which a label, or a match, holds. If set, it overrides the "
        "thresholds tuned on dev.",
        minimum=0,
        maximum=1,
    )

    def resume_signature(self) -> dict[str, Any]:
        return super().resume_signature() | ({"threshold": None} if leaves_threshold(self) else {})


def leaves_threshold(options: Any) -> bool:
    """Whether the user leaves it to the model."""
    if isinstance(options, ClassificationInferenceOptions):
        return stated(options, "threshold") is None
    return isinstance(getattr(options, "threshold", None), _Default)


def stated(options: Any, key: str) -> Any:
    """A classifier's option, or None where a user's class lacks it or has its own of that name."""
    ours = ClassificationInferenceOptions.__dataclass_fields__[key]
    return getattr(options, key) if options.__dataclass_fields__.get(key) is ours else None


MultiLabelInferenceOptions = SimilarityInferenceOptions = ThresholdOptions


@dataclass(frozen=True, kw_only=True)
class RerankerInferenceOptions(InferenceOptions):
    generates = False


@dataclass(frozen=True, kw_only=True)
class EmbeddingInferenceOptions(InferenceOptions):
    generates, own_suffixes = False, (".npy",)

    dimensions: int | None = option(
        None, "Shorten each vector to this size, as a Matryoshka model allows.", minimum=1
    )

    def validate(self, saved: "SavedModel", assets: "Assets", reader: "Reader") -> None:
        if (self.dimensions or 0) > (size := vector_size(saved)):
            raise UserError(f"inference.dimensions is {self.dimensions}, but at most {size} fit.")
        if self.layout and self.output_path.lower().endswith(".npy"):
            raise UserError("A .npy file holds only vectors. Remove inference.layout.")
        super().validate(saved, assets, reader)


def vector_size(saved: "SavedModel") -> int:
    """Of an embedding model, whose class may be a user's that is not here."""
    keys = {key: saved.described.model[key] for key in ("pooling", "dense", "truncate_dim")}
    return build(EmbeddingOptions, keys | {"type": "Embedding"}).vector_size(saved.network)


@dataclass(frozen=True, kw_only=True)
class GenerationInferenceOptions(InferenceOptions):
    generates = True

    generation: Generation = option(Generation, "How tokens are chosen, and when to stop.")

    def validate(self, saved: "SavedModel", assets: "Assets", reader: "Reader") -> None:
        from wenxin_appzoo.inference.generation.structure import require_usable

        require_usable(self.generation, assets)
        super().validate(saved, assets, reader)

    def adjust(self, assets: "Assets") -> "Assets":
        return assets.thinking(self.generation.enable_thinking)

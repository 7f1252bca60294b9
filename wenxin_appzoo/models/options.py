"""Options of the built-in Models."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.models import distillation, language_teacher, vocabulary
from wenxin_appzoo.models.choices import Choices, LabelChoices, TagChoices
from wenxin_appzoo.models.class_weights import ClassWeightOptions
from wenxin_appzoo.models.distillation import Teacher
from wenxin_appzoo.models.language_teacher import LanguageTeacher, teacher_in
from wenxin_appzoo.models.model_options import Inputs, ModelOptions
from wenxin_appzoo.models.optimization import Optimization
from wenxin_appzoo.models.pooling_options import PoolingOptions, pools, with_pretrained_pooling
from wenxin_appzoo.models.threshold_tuning import ThresholdTuningOptions
from wenxin_appzoo.networks.base import Network


@dataclass(frozen=True, kw_only=True)
class LabeledOptions(ModelOptions):
    num_labels: int | None = option(
        None, "The number of classes; whole-number labels are then ids. Unset: as found.", minimum=2
    )

    def head_sizes(self, network: Network) -> list[int]:
        width, labels = network.output_size, self.num_labels or 2
        return [width * width, width, width * labels, labels]


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions(ThresholdTuningOptions, ClassWeightOptions, LabeledOptions):
    dev_fit_keys = ("tune_thresholds", "temperature_scaling")
    local_keys = (*ClassWeightOptions.local_keys, *dev_fit_keys, "teacher")
    choices = Choices()

    temperature_scaling: bool = option(
        False,
        "Calibrate the probabilities: divide the logits by a temperature that is fitted on dev and "
        "saved with the model.",
    )
    teacher: Teacher | None = option(None, "Knowledge distillation from another model.")

    def extra_readers(self, config: RunConfig, train: Reader) -> dict[str, Reader]:
        return distillation.unlabeled_readers(config, self.teacher, train) if self.teacher else {}

    def prepare_data(self, config: RunConfig, inputs: Inputs) -> Callable[[Examples], Examples]:
        if self.teacher is None:
            return super().prepare_data(config, inputs)
        return distillation.with_teacher(config, inputs, self.teacher.path)

    def resume_signature(self) -> dict[str, Any]:
        teacher = self.teacher and [self.teacher.temperature, self.teacher.weight]
        return super().resume_signature() | {"teacher": teacher}


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(ClassifierOptions):
    local_keys = (*ClassifierOptions.local_keys, "num_layers", "num_shared_layers")
    # The manual's configs must still run with a plain encoder in the large model's place.
    family_keys: ClassVar[dict[str, str]] = {
        "num_layers": "the depth comes from the model's own config",
        "num_shared_layers": "this encoder has no separate shared stack",
        "train_shared_stack": "this encoder has no separate shared stack, so nothing is frozen",
    }

    train_shared_stack: bool = option(
        True, "Two-stack ERNIE 3.0: false freezes the embeddings, the shared stack and the bridge."
    )
    num_layers: int | None = option(
        None, "Two-stack ERNIE 3.0: if set, it must have this many blocks in all.", minimum=1
    )
    num_shared_layers: int | None = option(
        None, "Two-stack ERNIE 3.0: if set, this many of them must be shared.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class MultiLabelOptions(ClassificationOptions):
    reader_type, several_labels = "MultiLabelReader", True
    choices = LabelChoices()


@dataclass(frozen=True, kw_only=True)
class MatchingOptions(ClassificationOptions):
    reader_type = "PairReader"


@dataclass(frozen=True, kw_only=True)
class TowerOptions(PoolingOptions):
    """Without `pooling`, as in every model of format 1, the vector is that of BERT's pooler."""

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        own = self
        if pools(self) and self.pooling == "pooler":
            own = replace(self, pooling=None)
        elif MODELS.is_built_in(self.type):  # A user's subclass may count on the pooler.
            try:
                own = with_pretrained_pooling(self, saved)
            except UserError as error:
                raise UserError(f"{error} Or set model.pooling to pooler.") from None
        if own.pooling and own.pooling != self.pooling:
            log.info(f"The vectors are pooled as in {saved.folder}: {own.pooling}.")
        return super(TowerOptions, own).validate(config, saved, trained)


@dataclass(frozen=True, kw_only=True)
class TowerMatchingOptions(TowerOptions, ClassifierOptions):
    reader_type, in_transformers = "TowerReader", False

    hid_dim: int = option(128, "The hidden size of the head's first layer.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class RankingOptions(TowerOptions, ThresholdTuningOptions, LabeledOptions):
    reader_type, in_transformers = "RankingReader", False

    margin: float = option(
        0.2, "The margin of the ranking loss, in cosine similarity.", exclusiveMinimum=0, maximum=2
    )


@dataclass(frozen=True, kw_only=True)
class TaggingOptions(ClassWeightOptions, LabeledOptions):
    reader_type, label_column = "TaggingReader", "tags"
    choices = TagChoices()


@dataclass(frozen=True, kw_only=True)
class ExtractionOptions(LabeledOptions):
    reader_type, in_transformers = "ExtractionReader", False


@dataclass(frozen=True, kw_only=True)
class WordsOptimization(Optimization):
    learning_rate: float = option(1e-3, "AdamW's peak learning rate.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class WordsOptions(LabeledOptions):
    network_kind, in_transformers, needs_weights = "words", False, False

    optimization: WordsOptimization = option(
        WordsOptimization, "The optimizer and its learning rate schedule."
    )
    emb_dim: int = option(128, "The size of the word embeddings.", minimum=1)
    hid_dim: int = option(128, "The hidden size of the head's first layer.", minimum=1)
    max_words: int = option(
        50000, "Without a `vocab_path`: the size of the vocabulary built from the data.", minimum=1
    )

    def starting_point(self, config: RunConfig) -> SavedModel:
        return vocabulary.blank_model(config, self)

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        super().validate(config, saved, trained)
        vocabulary.check_words(config, self, saved, trained)
        return replace(self, emb_dim=saved.network.hidden_size)


@dataclass(frozen=True, kw_only=True)
class BagOfWordsOptions(WordsOptions, ClassifierOptions):
    hid_dim2: int = option(96, "The hidden size of the head's second layer.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class TextCnnOptions(BagOfWordsOptions):
    filter_sizes: list[int] = option(
        lambda: [3],
        "The kernel size of each convolution, in words.",
        minItems=1,
        items={"type": "integer", "minimum": 1, "maximum": 64},
    )


@dataclass(frozen=True, kw_only=True)
class BagOfWordsRankingOptions(WordsOptions, ThresholdTuningOptions):
    reader_type = "RankingReader"

    margin: float = option(
        0.1, "The margin of the ranking loss, in cosine similarity.", exclusiveMinimum=0, maximum=2
    )


@dataclass(frozen=True, kw_only=True)
class Experts:
    balance_loss: float = option(
        1e-5,
        "MoE: the weight of the auxiliary load balancing loss.",
        alias="router_aux_loss_coef",
        minimum=0,
    )
    z_loss: float = option(0.0, "MoE: the weight of the router z-loss.", minimum=0)
    orthogonal_loss: float = option(
        0.0, "MoE: the weight of the router orthogonality loss.", minimum=0
    )
    correction_rate: float = option(
        0.0,
        "MoE: the bias update rate of auxiliary-loss-free load balancing. Not with LoRA.",
        minimum=0,
    )

    def factors(self) -> dict[str, float]:
        weights = asdict(self).items()
        return {name: weight for name, weight in weights if name.endswith("_loss") and weight}


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(ModelOptions):
    network_kind, generates, learns_replies = "decoder", True, True
    family_keys: ClassVar[dict[str, str]] = {
        "experts": "this network has no experts",
        "freeze_vision_tower": "this network has no vision tower",
    }

    experts: Experts = option(Experts, "Load balancing for a mixture of experts (MoE).")
    freeze_vision_tower: bool = option(
        True,
        "For a vision-language model (VLM): false also trains its vision encoder, or adapters on "
        "it.",
    )


@dataclass(frozen=True, kw_only=True)
class SftOptions(LanguageOptions):
    reader_type = "SftReader"
    local_keys = (*LanguageOptions.local_keys, "teacher")

    teacher: LanguageTeacher | None = option(None, "Knowledge distillation from another model.")

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        options = super().validate(config, saved, trained)
        if teacher_in(self) and config.trainer.is_do_train:
            language_teacher.check_student(config, self.type)
        return options

    def prepare_data(self, config: RunConfig, inputs: Inputs) -> Callable[[Examples], Examples]:
        if teacher := teacher_in(self):
            return language_teacher.with_teacher(config, inputs, teacher)
        return super().prepare_data(config, inputs)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        super().check_data(config, inputs, data)
        if (teacher := teacher_in(self)) and "train" in data:
            language_teacher.check_lengths(config, teacher, data["train"])

    def resume_signature(self) -> dict[str, Any]:
        """The teacher's weights are in the fingerprint of the training data."""
        teacher = teacher_in(self)
        return super().resume_signature() | {"teacher": teacher and teacher.settings}


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(LanguageOptions):
    reader_type, learns_replies = "PretrainReader", False


_LOSSES_THAT_READ = {
    "label_smoothing": ("sigmoid", "simpo"),
    "simpo_gamma": ("simpo",),
    "dpop_lambda": ("dpop",),
    "normalize_logps": ("sigmoid", "hinge", "dpop", "kto_pair", "sppo_hard", "nca_pair"),
}


@dataclass(frozen=True, kw_only=True)
class DpoOptimization(Optimization):
    learning_rate: float = option(
        1e-6, "AdamW's peak learning rate. LoRA needs a higher one.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class DpoOptions(LanguageOptions):
    reader_type = "DpoReader"

    optimization: DpoOptimization = option(
        DpoOptimization, "The optimizer and its learning rate schedule."
    )
    loss_type: Literal[
        "sigmoid",
        "hinge",
        "ipo",
        "simpo",
        "dpop",
        "kto_pair",
        "sppo_hard",
        "nca_pair",
        "or",
        "orpo",
    ] = option("sigmoid", "The preference loss.")
    beta: float = option(
        0.1, "The strength of the KL penalty toward the reference model.", exclusiveMinimum=0
    )
    label_smoothing: float = option(
        0.0, "`sigmoid`, `simpo`: the share of wrong preferences.", minimum=0, exclusiveMaximum=0.5
    )
    simpo_gamma: float = option(0.5, "`simpo`: the target reward margin.")
    dpop_lambda: float = option(50.0, "`dpop`: the penalty if the chosen answer falls.", minimum=0)
    pref_loss_ratio: float = option(1.0, "The weight of the preference loss.", minimum=0)
    sft_loss_ratio: float = option(0.0, "The weight of the chosen answer's SFT loss.", minimum=0)
    normalize_logps: bool = option(
        False, "As in ERNIEKit: scale each answer's score by the pair's mean length over its own."
    )
    reference_free: bool = option(False, "Compare with no reference model.")

    @property
    def scores_per_token(self) -> bool:
        return self.loss_type not in _LOSSES_THAT_READ["normalize_logps"]

    @property
    def uses_reference(self) -> bool:
        return not self.reference_free and self.loss_type not in ("simpo", "or", "orpo")

    @property
    def sft_weight(self) -> float:
        return 1.0 if self.loss_type == "orpo" else self.sft_loss_ratio

    def unused_keys(self) -> dict[str, str]:
        unread = [key for key, losses in _LOSSES_THAT_READ.items() if self.loss_type not in losses]
        unread += ["sft_loss_ratio"] if self.loss_type == "orpo" else []
        reasons = dict.fromkeys(unread, f"loss_type '{self.loss_type}' does not use it")
        if self.loss_type in ("or", "orpo"):
            reasons["beta"] = "it only scales the logged rewards; pref_loss_ratio weighs the loss"
        changed = {k: v for k, v in reasons.items() if getattr(self, k) != getattr(DpoOptions, k)}
        return super().unused_keys() | changed

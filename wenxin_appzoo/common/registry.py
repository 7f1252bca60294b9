"""JSON `type` strings to classes. Built-in classes are imported only when they are used."""

import importlib
import importlib.util
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import Any, ClassVar, TypeVar, overload

from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.log import log, root_logger_hidden
from wenxin_appzoo.common.runtime import prepare_environment


@dataclass(frozen=True)
class _BuiltIn:
    class_path: str
    options_path: str


class Registry:
    """The classes of one kind. `default` stands in where a config names no type.

    The modules of `package` register further built-in classes, and are imported on first use.
    """

    additions: ClassVar[int] = 0  # To any registry. A schema made before one is out of date.

    def __init__(self, kind: str, default: str, package: str = "", **built_ins: _BuiltIn) -> None:
        self.kind, self.default, self._package = kind, default, package
        self.built_ins: dict[str, _BuiltIn | type[Registrable]] = dict(built_ins)
        self._added: dict[str, type[Registrable]] = {}
        self._discovered = False

    @property
    def names(self) -> list[str]:
        self._discover()
        return list(self.built_ins | self._added)

    def add(self, name: str, cls: type["Registrable"]) -> None:
        if self._package and cls.__module__.startswith(f"{self._package}."):
            self.built_ins[name] = cls
            return
        ours, earlier = _qualified_name(cls), _qualified_name(self._added.get(name, cls))
        if earlier != ours:  # A notebook cell that runs twice defines the same class twice.
            raise UserError(
                f"{self.kind} type '{name}' is already taken by {earlier}. Register {ours} under "
                "another name."
            )
        if name in self.names and name not in self._added:  # It may have come with a later release.
            log.warning(f"{ours} takes the place of the built-in {self.kind} '{name}'.")
        self._added[name] = cls
        Registry.additions += 1

    def find(self, name: str) -> Any:
        entry = self._entry(name)
        with root_logger_hidden():
            return resolve_name(entry.class_path) if isinstance(entry, _BuiltIn) else entry

    def is_built_in(self, name: str) -> bool:
        return name in self.names and name not in self._added

    def options_of(self, name: str) -> Any:
        """The dataclass of a type's options. This never imports Paddle."""
        entry = self._entry(name)
        return resolve_name(entry.options_path) if isinstance(entry, _BuiltIn) else entry.Options

    def explain_unknown(self, name: str) -> str:
        return (
            f"'{name}' is not a registered {self.kind} type.{did_you_mean(name, self.names)} "
            f"Known types: {', '.join(self.names)}. For a class of your own, name its module in "
            "`imports`."
        )

    def _entry(self, name: str) -> "_BuiltIn | type[Registrable]":
        if name not in self.names:
            raise UserError(self.explain_unknown(name))
        return self._added.get(name) or self.built_ins[name]

    def _discover(self) -> None:
        if self._package and not self._discovered:
            self._discovered = True
            for module in iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")


class Registrable:
    """Base of the base classes. `Options` is the dataclass of a class's JSON block."""

    registry: ClassVar[Registry]
    Options: ClassVar[type]

    @classmethod
    def by_name(cls, name: str) -> Any:
        """The class behind a JSON type string, for example to derive from a built-in one."""
        return cls.registry.find(name)


R = TypeVar("R", bound=type[Registrable])


@overload
def register(target: R) -> R: ...
@overload
def register(target: str, *others: str) -> Callable[[R], R]: ...
def register(target: Any, *others: str) -> Any:
    """Class decorator: `@register` uses the class's name as its type, `@register("X")` uses X."""

    def add(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, Registrable)):
            raise UserError(
                f"Cannot register {cls!r}: derive it from Reader, Field, Network, Model, Adapter, "
                "Trainer, Callback, Scorer or Inference."
            )
        if hasattr(cls, "Options") and "__dataclass_fields__" not in vars(cls.Options):
            raise UserError(
                f"{cls.__name__}.Options needs the decorator @dataclass(frozen=True, kw_only=True)."
            )
        for key in getattr(getattr(cls, "Options", None), "__dataclass_fields__", ()):
            if any(callable(getattr(base, key, None)) for base in cls.Options.__mro__[1:]):
                raise UserError(f"{cls.__name__}.Options: '{key}' is a method's name. Rename it.")
        for name in (target, *others) if isinstance(target, str) else [cls.__name__]:
            cls.registry.add(name, cls)
        return cls

    return add if isinstance(target, str) else add(target)


def import_user_module(name: str) -> None:
    """Import a `.py` file, or a module by its dotted name, starting at the working directory."""
    prepare_environment()  # The module may import Paddle.
    folder, module = Path.cwd(), name
    if name.endswith(".py"):
        file = Path(name).resolve()
        if not file.is_file():
            raise UserError(f"there is no file '{name}' in {folder}.")
        folder, module = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        with root_logger_hidden():
            imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The user's module was found, and its own import failed.
        raise UserError(f"there is no module '{name}' in {folder} or installed.") from None
    if name.endswith(".py") and Path(getattr(imported, "__file__", None) or "") != file:
        raise UserError(f"another module is already called '{module}'. Rename the file '{name}'.")


def _qualified_name(entry: type) -> str:
    return f"{entry.__module__}:{entry.__qualname__}"


def _built_in(module: str, name: str, options: str = "", home: str = "") -> _BuiltIn:
    """A class in `package.module`, with `<name>Options` in `home` or else in `package.options`."""
    home = home or module.partition(".")[0] + ".options"
    return _BuiltIn(
        f"wenxin_appzoo.{module}:{name}", f"wenxin_appzoo.{home}:{options or name}Options"
    )


_OF_QUERIES, _OF_RETRIEVAL = "data.retrieval.options", "models.retrieval.options"
READERS = Registry(
    "Reader",
    default="ClassificationReader",
    ClassificationReader=_built_in("data.classification", "ClassificationReader"),
    MultiLabelReader=_built_in("data.multi_label", "MultiLabelReader"),
    PairReader=_built_in("data.matching", "PairReader"),
    TowerReader=_built_in("data.matching", "TowerReader"),
    RankingReader=_built_in("data.matching", "RankingReader"),
    EmbeddingReader=_built_in("data.retrieval.readers", "EmbeddingReader", home=_OF_QUERIES),
    RerankerReader=_built_in("data.retrieval.readers", "RerankerReader", home=_OF_QUERIES),
    TaggingReader=_built_in("data.spans.tagging", "TaggingReader"),
    ExtractionReader=_built_in("data.spans.extraction", "ExtractionReader"),
    RegressionReader=_built_in("data.regression", "RegressionReader", "ColumnsReader"),
    QuestionReader=_built_in(
        "data.questions.reader", "QuestionReader", home="data.questions.options"
    ),
    MaskingReader=_built_in("data.masking.reader", "MaskingReader", home="data.masking.options"),
    SftReader=_built_in("data.conversations.readers", "SftReader"),
    DpoReader=_built_in("data.conversations.readers", "DpoReader"),
    RewardReader=_built_in("data.conversations.feedback", "RewardReader", "SftReader"),
    KtoReader=_built_in("data.conversations.feedback", "KtoReader", "SftReader"),
    GrpoReader=_built_in("data.conversations.readers", "GrpoReader", "SftReader"),
    PretrainReader=_built_in("data.corpora.reader", "PretrainReader"),
)
FIELDS = Registry(
    "Field",
    default="TextField",
    TextField=_built_in("data.fields", "TextField"),
    LabelField=_built_in("data.fields", "LabelField"),
    MultiLabelField=_built_in("data.fields", "MultiLabelField"),
    TagField=_built_in("data.fields", "TagField"),
    NumberField=_built_in("data.fields", "NumberField"),
    ImageField=_built_in("data.images.field", "ImageField"),
    UnusedField=_built_in("data.fields", "UnusedField"),
)
_ENCODER_TASKS = "models.encoder_options"
MODELS = Registry(
    "Model",
    default="Classification",
    Classification=_built_in("models.classification", "Classification"),
    MultiLabel=_built_in("models.classification", "MultiLabel"),
    BagOfWords=_built_in("models.words", "BagOfWords"),
    TextCnn=_built_in("models.words", "TextCnn"),
    Matching=_built_in("models.matching", "Matching"),
    TowerMatching=_built_in("models.matching", "TowerMatching"),
    Ranking=_built_in("models.matching", "Ranking"),
    BagOfWordsRanking=_built_in("models.words", "BagOfWordsRanking"),
    Embedding=_built_in("models.retrieval.embedding", "Embedding", home=_OF_RETRIEVAL),
    Reranker=_built_in("models.retrieval.reranker", "Reranker", home=_OF_RETRIEVAL),
    Tagging=_built_in("models.tagging", "Tagging"),
    Extraction=_built_in("models.extraction", "Extraction"),
    Regression=_built_in("models.regression", "Regression", home=_ENCODER_TASKS),
    QuestionAnswering=_built_in("models.answering", "QuestionAnswering", home=_ENCODER_TASKS),
    MaskedLM=_built_in("models.masked_lm", "MaskedLM", home=_ENCODER_TASKS),
    Sft=_built_in("models.language", "Sft"),
    Dpo=_built_in("models.dpo", "Dpo"),
    Reward=_built_in("models.reward", "Reward", home="models.feedback_options"),
    Kto=_built_in("models.kto", "Kto", home="models.feedback_options"),
    Grpo=_built_in("models.grpo", "Grpo", home="models.grpo_options"),
    Pretrain=_built_in("models.language", "Pretrain"),
)
NETWORKS = Registry("Network", default="bert", package="wenxin_appzoo.networks.families")
ADAPTERS = Registry(
    "Adapter",
    default="Lora",
    Lora=_built_in("adapters.lora", "Lora"),
    Dora=_built_in("adapters.dora", "Dora"),
)
CALLBACKS = Registry(
    "Callback",
    default="TensorBoard",
    Reference=_built_in("training.callbacks.reference", "Reference", "Callback"),
    Scoring=_built_in("training.callbacks.scoring", "Scoring", "Callback"),
    Rollouts=_built_in("training.callbacks.rollouts", "Rollouts", "Callback"),
    GradedDropout=_built_in("training.callbacks.graded_dropout", "GradedDropout", "Callback"),
    ClassWeights=_built_in("training.callbacks.class_weights", "ClassWeights", "Callback"),
    Qat=_built_in("training.callbacks.qat", "Qat", "Callback"),
    MoeBalance=_built_in("training.callbacks.moe_balance", "MoeBalance", "Callback"),
    VisualDl=_built_in("training.callbacks.loggers", "VisualDl", "Callback"),
    TensorBoard=_built_in("training.callbacks.loggers", "TensorBoard", "Callback"),
    SwanLab=_built_in("training.callbacks.trackers", "SwanLab", "Callback"),
    Wandb=_built_in("training.callbacks.trackers", "Wandb", "Callback"),
    Mlflow=_built_in("training.callbacks.trackers", "Mlflow", "Callback"),
)
SCORERS = Registry(
    "Scorer",
    default="Regex",
    package="wenxin_appzoo.evaluation.scorers",
    RewardModel=_built_in("api.reward_scorer", "RewardModel", home="evaluation.scorers.reward"),
)
TRAINERS = Registry("Trainer", default="Trainer", Trainer=_built_in("training.trainer", "Trainer"))
INFERENCES = Registry(
    "Inference",
    default="ClassificationInference",
    ClassificationInference=_built_in("inference.classification", "ClassificationInference"),
    MultiLabelInference=_built_in("inference.classification", "MultiLabelInference"),
    SimilarityInference=_built_in("inference.classification", "SimilarityInference"),
    EmbeddingInference=_built_in("inference.retrieval", "EmbeddingInference"),
    RerankerInference=_built_in("inference.retrieval", "RerankerInference"),
    TaggingInference=_built_in("inference.spans", "TaggingInference"),
    ExtractionInference=_built_in("inference.spans", "ExtractionInference"),
    RegressionInference=_built_in("inference.regression", "RegressionInference", "PlainInference"),
    AnswerInference=_built_in("inference.answering", "AnswerInference"),
    FillMaskInference=_built_in("inference.fill_mask", "FillMaskInference"),
    GenerationInference=_built_in("inference.generation.inference", "GenerationInference"),
)
_IN_MODELS = (READERS, FIELDS, MODELS, NETWORKS, ADAPTERS, INFERENCES)


def user_types(settings: Any) -> list[str]:
    """Those that a model's JSON `settings` name, and that a user has registered."""
    own = (name for it in _IN_MODELS for name in it.names if not it.is_built_in(name))
    return [name for name in own if json.dumps(name) in json.dumps(settings)]


def require_user_types(names: Iterable[str], folder: Path) -> None:
    """A built-in class of the same name would run, and compute something else."""
    for name in set(names) - set(user_types(list(names))):
        if any(registry.is_built_in(name) for registry in _IN_MODELS):
            raise UserError(
                f"{folder} was trained with a class of your own, '{name}', and not with the "
                "built-in one. Name its module in `imports`, or import it first."
            )

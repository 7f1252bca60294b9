"""The base of every Model's options: its keys, its hooks, and the checks that all share."""

from collections.abc import Callable, Mapping
from dataclasses import Field, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

from wenxin_appzoo.adapters.options import AdapterOptions, LoraOptions, vocabulary_modules
from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.saved import SavedModel, lineage
from wenxin_appzoo.common.config.options import TypedOptions, build, option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS, TRAINERS
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.evaluation.scorer import ScorerOptions
from wenxin_appzoo.models.choices import Choices
from wenxin_appzoo.models.optimization import Optimization
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.decoder import EMBEDDING
from wenxin_appzoo.networks.params import WeightType
from wenxin_appzoo.networks.vocabulary import TOKEN_AXES
from wenxin_appzoo.parallel.layout import settled, why_unsupported
from wenxin_appzoo.quantization.options import Quantization


@dataclass(frozen=True, kw_only=True)
class ModelOptions(TypedOptions):
    """They also say all that must be known of a Model before Paddle loads."""

    registry = MODELS
    network_kind: ClassVar[str | tuple[str, ...]] = "encoder"
    generates: ClassVar[bool] = False
    lm_head: ClassVar[bool] = True  # False builds a decoder without the head for its vocabulary.
    learns_replies: ClassVar[bool] = False  # And with them the chat template's end token.
    on_policy: ClassVar[bool] = False  # Its rows are prompts, and it learns from its own replies.
    needs_weights: ClassVar[bool] = True
    pretrains: ClassVar[bool] = False  # Then a run is of this type only if its config says so.
    reader_type: ClassVar[str] = "ClassificationReader"
    inference_type: ClassVar[str | None] = None  # Its Model's, where `check` must know that.
    several_labels: ClassVar[bool] = False
    choices: ClassVar[Choices | None] = None  # For `wenxin audit`, if `predict` gives logits.
    in_transformers: ClassVar[bool] = True  # False if it is known to have no class there.
    in_sentence_transformers: ClassVar[bool] = False
    # These describe one run, and so do not travel with a trained model.
    local_keys: ClassVar[tuple[str, ...]] = ("pretrained", "config_path", "dropout", "optimization")
    dev_fit_keys: ClassVar[tuple[str, ...]] = ()  # Flags that ask for the Model's `fit_to_dev`.
    family_keys: ClassVar[dict[str, str]] = {}  # Each with why most families do not read it.

    pretrained: str | None = option(
        None,
        "A hub name, catalog name, folder or weight file. An adapter, PEFT's or a run's, is merged "
        "into its base; to go on training it, name it in `trainer.load_parameters`. Wherever a "
        "model is named, `BASE+ADAPTER` gives an adapter its base, and `BASE+A+B` stacks two.",
    )
    config_path: str | None = option(
        None, "The network's JSON, if it is not with the weights. Alone, it gives random weights."
    )
    dropout: float | None = option(
        None, "Overrides every dropout rate.", minimum=0, exclusiveMaximum=1
    )
    dtype: WeightType = option(
        "auto",
        "How frozen weights are held. `auto` takes 16 bits wherever that changes no product. "
        "`bf16` or `fp16` also becomes the type of exports. Trained weights are fp32.",
    )
    optimization: Optimization = option(
        Optimization, "The optimizer and its learning rate schedule."
    )
    add_tokens: list[str] | None = option(
        None,
        "New tokens, for which the tokenizer and the embeddings grow. Under LoRA, the embeddings "
        "and the LM head join `modules_to_save`.",
        items={"type": "string", "minLength": 1},
    )
    lora: AdapterOptions | None = option(
        None, "Freeze the network and train LoRA adapters; `{}` is enough."
    )
    quantization: Quantization | None = option(
        None, "Quantization: QLoRA, or quantization-aware training (QAT)."
    )

    @property
    def effective_lora(self) -> AdapterOptions | None:
        """`lora`, under `dropout`."""
        if isinstance(self.lora, LoraOptions) and self.dropout is not None:
            return replace(self.lora, dropout=self.dropout)
        return self.lora

    @property
    def fitted_on_dev(self) -> list[str]:
        return [key for key in self.dev_fit_keys if getattr(self, key)]

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def sampled_tokens(self) -> int:
        """The most that a row gains in training, for `wenxin plan`."""
        return 0

    @property
    def reward_scorers(self) -> list[ScorerOptions]:
        """For a Model that is `on_policy`."""
        return []

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        """How to run another tool's model, if it was trained for this task. Not inherited."""
        return None

    def configure_network(self, network: Network) -> Network:
        return network.configured(vars(self), self.lm_head)

    def starting_point(self, config: RunConfig) -> SavedModel:
        """For a Model that `needs_weights` from no file, where the config names none."""
        raise NotImplementedError

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> "ModelOptions":
        """Raise `config.error` for what cannot work on `saved`. Returns the options to run with."""
        _check_type(self, config, saved, trained)
        network = self.configure_network(saved.network)
        options = _training_new_tokens(self, config, network)
        _check_network(options, config, network)
        unread = self.family_keys.keys() - set(network.option_keys)
        changed = (it.name for it in fields(self) if it.name in unread and _is_changed(self, it))
        config.note_unused({f"model.{key}": self.family_keys[key] for key in changed})
        return options

    def inherited_reader(self, saved: SavedModel) -> dict[str, Any] | None:
        """Settings of the readers that `pretrained` brings along, such as its prompts."""
        return None

    def extra_readers(self, config: RunConfig, train: Reader) -> dict[str, Reader]:
        """Of data that the Model's own keys name."""
        return {}

    def check_data(self, config: RunConfig, inputs: "Inputs", data: Mapping[str, Examples]) -> None:
        """Raise `config.error` for what cannot work on these rows, which are keyed by phase."""

    def fit_to_data(self, config: RunConfig, data: Mapping[str, Examples]) -> "ModelOptions":
        """With the keys whose default is found in these rows. They are saved with the model."""
        return self

    def prepare_data(self, config: RunConfig, inputs: "Inputs") -> Callable[[Examples], Examples]:
        """What to do to the training rows. `wenxin check` calls this, but not its result."""
        return lambda rows: rows

    def resume_signature(self) -> dict[str, Any]:
        """What must not change when a run resumes, beyond the keys that are saved with it."""
        lora = self.lora and asdict(self.lora) | {"type": self.lora.adapter_type}
        if lora and not lora["modules_to_save"]:  # As runs from before this key have it.
            del lora["modules_to_save"]
        flags = {key: getattr(self, key) for key in self.dev_fit_keys}
        steps = asdict(self.optimization)
        del steps["moments_dtype"], steps["master_dtype"]  # Checkpoints are fp32 under either.
        return {"lora": lora, "dropout": self.dropout, **steps, **flags}

    def head_sizes(self, network: Network) -> list[int]:
        """Of the head's parameters, for `wenxin plan`."""
        return []

    def unused_keys(self) -> dict[str, str]:
        """The keys that the other values leave without effect, each with the reason."""
        reasons, graded = {}, self.optimization.graded_dropout
        if graded and self.dropout is not None:
            reasons["optimization.graded_dropout"] = "model.dropout overrides every rate"
        if self.optimization.dropout_warmup_steps and (reasons or not graded):
            reasons["optimization.dropout_warmup_steps"] = "there is no graded dropout to warm up"
        unused = self.quantization.unused_keys() if self.quantization else {}
        return reasons | {f"quantization.{key}": reason for key, reason in unused.items()}


@dataclass(frozen=True)
class Inputs:
    """What a run starts from. `trained` weights come with their head."""

    saved: SavedModel
    trained: bool
    resumed: Path | None  # A checkpoint to continue from.
    model: ModelOptions
    assets: Assets
    readers: dict[str, Reader]  # By phase. The first sets up the others.
    extra_readers: dict[str, Reader]  # The Model's own.
    open_model: Callable[[str, int, dict[str, Any]], Any]  # By name, batch size and `inference`.

    @property
    def first_reader(self) -> Reader:
        return next(iter(self.readers.values()))


def has_user_code(options: ModelOptions, trainer: str) -> bool:
    """Then `auto` means fp32, since its `numpy()` would silently give bf16 as integers."""
    return not (MODELS.is_built_in(options.type) and TRAINERS.is_built_in(trainer))


def weights_dtype(options: ModelOptions, trainer: str) -> WeightType:
    return "fp32" if options.dtype == "auto" and has_user_code(options, trainer) else options.dtype


def _check_type(options: ModelOptions, config: RunConfig, saved: SavedModel, trained: bool) -> None:
    network = saved.network
    if not network.suits(options):
        suited = (name for name in MODELS.names if network.suits(MODELS.options_of(name)))
        message = f"{options.type} does not fit the {network.kind} in {saved.folder}."
        raise config.error("model.type", f"{message} Use {' or '.join(suited)}.")
    earlier = saved.manifest.model["type"] if trained and saved.manifest else options.type
    built_in = all(map(MODELS.is_built_in, (earlier, options.type)))
    if earlier != options.type and built_in and not options.generates:
        remedy = "To put a new head on it, name it in model.pretrained."
        raise config.error("model.type", f"{saved.folder} is a {earlier}. {remedy}")


def _training_new_tokens(
    options: ModelOptions, config: RunConfig, network: Network
) -> ModelOptions:
    """Under LoRA, the rows of `add_tokens` would stay as they start."""
    if not options.add_tokens:
        return options
    if not (network.namings and EMBEDDING in network.params):
        message = f"a {options.type} has no pretrained vocabulary to add to. Remove it."
        raise config.error("model.add_tokens", message)
    lora, matrices = options.lora, TOKEN_AXES.keys() & network.params
    if not lora or matrices <= lora.saved_params(network):
        return options
    modules = list(dict.fromkeys([*(lora.modules_to_save or ()), *vocabulary_modules(network)]))
    log.info(f"So that the new tokens can learn, modules_to_save is {', '.join(modules)}.")
    return replace(options, lora=replace(lora, modules_to_save=modules))


def _check_network(options: ModelOptions, config: RunConfig, network: Network) -> None:
    trainer, quantization = config.trainer, options.quantization
    for key in ("lora", "quantization") if not network.num_hidden_layers else ():
        if getattr(options, key):
            raise config.error(f"model.{key}", f"a {options.type} has no blocks for it. Remove it.")
    if options.lora:
        options.lora.layers(network)  # Which refuses a target that matches none.
        whole = options.lora.saved_params(network) if quantization else ()
        if any(network.params[name].quantizable for name in whole):
            message = "names a linear layer that model.quantization freezes. Adapt it instead."
            raise config.error("model.lora.modules_to_save", message)
    layout, unused = settled(trainer.parallel, network)
    config.note_unused({f"trainer.parallel.{key}": why for key, why in unused.items()})
    if found := why_unsupported(layout, network, options.lora):
        raise config.error(f"trainer.parallel.{found[0]}", found[1])
    network.validate(vars(options), config)
    sizes = trainer.parallel.tp_size, trainer.parallel.sharding_stage
    uses = {"adapts": options.lora is not None, "trains": trainer.is_do_train}
    if quantization and (why := quantization.why_unsupported(network, *sizes, **uses)):
        raise config.error("model.quantization.type", why)


def check_weights(
    options: ModelOptions, config: RunConfig, saved: SavedModel, trained: bool, resumed: bool
) -> None:
    """What only a run can get wrong, and not its plan."""
    trainer, run = config.trainer, Path(config.trainer.output_path).resolve()
    if trained and saved.base and (options.lora or trainer.is_do_train):
        _check_continued(options, config, saved)
    if options.lora and trainer.is_do_train and not resumed:
        sources = lineage(saved, weights=False)
        if any(s.manifest and s.folder.resolve().parent.parent == run for s in sources):
            message = "holds weights that the new adapter will depend on. Choose another folder."
            raise config.error("trainer.output_path", message)
        if trained and saved.base:
            log.warning(
                f"Training goes on in the adapter of {saved.folder}. To merge it and start a new "
                "one, or train in full, name it in model.pretrained instead."
            )
    if trainer.save_inference_model and not trainer.is_do_train and not options.lora:
        own = None if saved.base else saved.described.model.get("quantization")
        if options.quantization and asdict(options.quantization) != own:
            message = "a conversion neither calibrates nor limits the loss. Use `wenxin quantize`."
            raise config.error("model.quantization", message)


def saved_adapter(saved: SavedModel) -> tuple[AdapterOptions, Network]:
    """Its options, and its network with the layers frozen that had no adapters."""
    model = saved.described.model
    network = replace(saved.network, frozen=saved.network.frozen_by(model))
    return build(AdapterOptions, model["lora"]), network


def _check_continued(options: ModelOptions, config: RunConfig, saved: SavedModel) -> None:
    remedy = "To merge that and train another on top, name it in model.pretrained."
    if why := saved.why_not_continued:
        raise UserError(f"The adapter in {saved.folder} can only be merged, since {why}. {remedy}")
    if not (lora := options.effective_lora):
        return
    (own, adapted), network = saved_adapter(saved), options.configure_network(saved.network)
    if (
        lora.computation != own.computation
        or lora.layers(network) != own.layers(adapted)
        or not lora.saved_params(network) >= own.saved_params(adapted) & network.params.keys()
    ):
        raise UserError(
            "model.lora differs in type, rank, alpha or layers from the adapter in "
            f"{saved.folder}. To go on with that as it is, remove model.lora. {remedy}"
        )


def _is_changed(options: ModelOptions, key: Field[Any]) -> bool:
    default = key.default_factory() if callable(key.default_factory) else key.default
    return getattr(options, key.name) != default

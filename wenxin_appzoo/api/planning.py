"""From a config to what decides its memory. No weights, tokenizer, data or Paddle are needed."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.saved import SavedModel, find_base, find_sizes
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.images import ImageSettings
from wenxin_appzoo.data.options import MixtureConfig, TextFieldOptions
from wenxin_appzoo.data.reader import USUAL_MAX_SEQ_LEN
from wenxin_appzoo.kernels.cpu import chosen_build
from wenxin_appzoo.kernels.quantized_weight import KINDS, Kind
from wenxin_appzoo.models.language_teacher import teacher_in
from wenxin_appzoo.models.model_options import ModelOptions, has_user_code, weights_dtype
from wenxin_appzoo.models_hub.fetch import local_path
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.parallel.layout import settled
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.quantization.options import Quantization
from wenxin_appzoo.reports.memory.text import describe
from wenxin_appzoo.reports.memory.workload import FP32, GB, Kernels, Setup, Workload

_MOST_DEVICES = 1 << 20
_SEQUENCES = {"DpoReader": 2, "TowerReader": 2, "RankingReader": 3, "EmbeddingReader": 2}
_SEQUENCES |= {"RewardReader": 2, "KtoReader": 2}
_ACCELERATORS = ("gpu", "xpu", "npu")


def plan_memory(config: Config, devices: int, memory: float) -> str:
    if not 1 <= devices <= _MOST_DEVICES:
        raise UserError(f"--devices must be from 1 to {_MOST_DEVICES}, not {devices}.")
    if not 0 < memory * GB < math.inf:
        raise UserError(f"--memory must be a number of GB above 0, not {memory:g}.")
    return describe(*read_run(config, devices), devices, memory * GB)


def read_model(config: Config) -> tuple[SavedModel, ModelOptions, Any, Network]:
    """What a run starts from, the options of its Model and train_reader, and its network."""
    if not config.model().needs_weights:
        raise config.error("model.type", "a non-pretrained baseline is small, and needs no plan.")
    saved = _find_network(config)
    is_described = saved.manifest or saved.base
    trained = saved.described if is_described and _trained_weights(config) else None
    model = config.model(trained.model if trained else None).validate(config, saved, bool(trained))
    reader = config.reader(
        "train_reader", trained.reader if trained else model.inherited_reader(saved)
    )
    network = model.configure_network(saved.network)
    if model.add_tokens and not trained:  # At most: only the tokenizer knows of spare rows.
        network = network.resized(network.vocab_size + len(model.add_tokens))
    return saved, model, reader, network


def read_run(config: Config, devices: int, device: str | None = None) -> tuple[Workload, Setup]:
    """The config's work, and its own layout on that many devices."""
    saved, model, reader, network = read_model(config)
    trainer, device = config.trainer, device or _device(config)
    precision = _precision(trainer.precision, device, has_user_code(model, trainer.type))
    dtype, kernels = weights_dtype(model, trainer.type), _kernels(device)
    work = Workload(
        network=network,
        lora=model.effective_lora,
        quantization=model.quantization,
        head_sizes=tuple(model.head_sizes(network)),
        max_seq_len=min(_max_seq_len(reader), network.max_position_embeddings),
        sampled_tokens=model.sampled_tokens,
        generates=model.on_policy or bool(trainer.scorers),
        on_policy=model.on_policy,
        distills=teacher_in(model) is not None,
        stored_kinds=_stored_kinds(saved, model.quantization),
        max_pixels=getattr(reader.config, "max_pixels", None) or ImageSettings.max_pixels,
        sequences=_SEQUENCES.get(model.reader_type, 1) + getattr(reader.config, "max_negatives", 0),
        in_tokens=reader.config.in_tokens,
        packing=getattr(reader.config, "packing", False),
        device=device,
        precision=precision,
        frozen_bytes=2 if _holds_half(dtype, saved, precision, kernels) else FP32,
        kernels=kernels,
        moments_dtype=model.optimization.moments_dtype,
        master_dtype=model.optimization.master_dtype,
        has_callbacks=bool(trainer.callbacks),
    )
    batch = reader.config.batch_size, trainer.gradient_accumulation_steps
    parallel = _layout(config, network, devices)
    return work, Setup(parallel, *batch, trainer.is_recompute, trainer.parallel)


def _layout(config: Config, network: Network, devices: int) -> Parallel:
    """As it would take effect. It may need another number of devices."""
    layout = settled(config.trainer.parallel, network, devices)[0]
    ranks = layout.tp_size * layout.cp_size  # Of a replica, on each stage.
    step = layout.ep_size // math.gcd(layout.ep_size, ranks)
    dp_size = layout.dp_size or max(1, devices // (layout.replica_size * step)) * step
    if dp_size % step:
        raise config.error(
            "trainer.parallel.ep_size",
            f"{layout.ep_size} does not divide the {dp_size * ranks} rank(s) of a stage. Make "
            f"dp_size a multiple of {step}.",
        )
    return replace(layout, dp_size=dp_size)


def _stored_kinds(saved: SavedModel, quantization: Quantization | None) -> dict[str, Kind]:
    """A run keeps the codes of a base that is quantized alike, and GPTQ may have mixed them."""
    if quantization and saved.base:
        with suppress(UserError):  # A plan does without it.
            saved = find_base(saved, weights=False)
    if not (quantization and saved.manifest):
        return {}
    is_alike = (saved.manifest.model.get("quantization") or {}).get("type") == quantization.type
    layers = saved.manifest.coded_layers.items() if is_alike else ()
    return {name: layer["kind"] for name, layer in layers if layer.get("kind") in KINDS}


def _trained_weights(config: Config) -> str | None:
    return config.trainer.load_parameters or config.trainer.load_checkpoint


def _find_network(config: Config) -> SavedModel:
    """As a run finds it, except that the weights to start from need not have been trained yet."""
    trained, pretrained = _trained_weights(config), config.get("model.pretrained")
    is_here = trained and local_path(trained.rpartition("+")[2])
    saved = find_sizes(trained) if trained and (is_here or local_path(trained)) else None
    if saved and (saved.manifest or saved.base):
        return saved
    if stated := config.get("model.config_path"):
        return SavedModel(Path(stated).parent, None, stated_config=Path(stated))
    if saved and saved.config_path:
        return saved
    if not (name := pretrained or trained):
        raise config.error("model.pretrained", "name the model here, or its JSON in config_path.")
    try:
        return find_sizes(name)
    except UserError as error:
        raise UserError(f"{error} A plan needs only its JSON, in model.config_path.") from None


def _max_seq_len(reader: Any) -> int:
    if isinstance(reader.config, MixtureConfig):
        return reader.config.row_limit
    fields = getattr(reader, "fields", ())
    own = [field.max_seq_len or 0 for field in fields if isinstance(field, TextFieldOptions)]
    return reader.config.max_seq_len or (max(own) if own and all(own) else USUAL_MAX_SEQ_LEN)


def _device(config: Config) -> str:
    """Only Paddle could tell the best device present, and the run may be for another machine."""
    if stated := config.trainer.PADDLE_PLACE_TYPE or os.environ.get("PADDLE_PLACE_TYPE"):
        if stated not in ("cpu", *_ACCELERATORS):
            raise UserError(
                f"PADDLE_PLACE_TYPE is '{stated}', not cpu, {', '.join(_ACCELERATORS)}."
            )
        return stated
    builds = {"gpu": "paddlepaddle-gpu", "xpu": "paddlepaddle-xpu", "npu": "paddle-custom-npu"}
    installed = (kind for kind in _ACCELERATORS if any(metadata.distributions(name=builds[kind])))
    return next(installed, "cpu" if config.trainer.precision in ("auto", "fp32") else "gpu")


def _precision(wanted: str, device: str, user_code: bool) -> str:
    if wanted == "auto" or device == "cpu":
        return "bf16" if device == "gpu" and not user_code else "fp32"
    return wanted


def _holds_half(dtype: str, saved: SavedModel, precision: str, kernels: Kernels) -> bool:
    """As `choose_weight_types` will find, if the model's config is right about its file."""
    if kernels == "compiled":
        return dtype == "bf16" or (dtype == "auto" and saved.stated_dtype == "bfloat16")
    return dtype != "fp32" and precision != "fp32"


def _kernels(device: str) -> Kernels:
    if device == "gpu":
        return "fused"
    return "compiled" if device == "cpu" and chosen_build() else "reference"

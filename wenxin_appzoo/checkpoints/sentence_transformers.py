"""The files that sentence-transformers keeps beside a network, read as our settings and written
from them. Whatever would change a vector is honored or refused.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors, reading
from wenxin_appzoo.checkpoints.weights import WEIGHTS_FILE, write_tensors
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.models_hub.layout import (
    CONFIG,
    MODULE_SETTINGS,
    MODULES,
    OLDER_MODULE_SETTINGS,
    PROMPT_SETTINGS,
)
from wenxin_appzoo.networks.checks import require_only, without_nulls

Json = dict[str, Any]

DENSE = "pooling.dense"  # Our name for its Dense modules.
# The older spelling, which every version reads. Several modes concatenate in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    **{
        name.lower(): f"torch.nn.modules.activation.{name}"
        for name in ("Tanh", "ReLU", "GELU", "Sigmoid")
    },
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_NO_OTHER_INPUTS: Json = {
    **dict.fromkeys(("query_length", "document_length", "query_expansion")),
    "processing_kwargs": {},
}


class _Module(NamedTuple):
    kind: str
    folder: Path

    @property
    def config(self) -> Json:
        return without_nulls(read_json(self.folder / CONFIG))


def _of_any_json(read: Callable[..., tuple[Json, Json]]) -> Callable[..., tuple[Json, Json]]:
    @wraps(read)
    def checked(folder: Path, *rest: Json) -> tuple[Json, Json]:
        try:
            return read(folder, *rest)
        except (TypeError, AttributeError) as error:
            raise UserError(
                f"{folder}: a value in the JSON files of its modules has the wrong type ({error}). "
                "Correct it, or download the model again."
            ) from None

    return checked


@_of_any_json
def read_embedder(folder: Path) -> tuple[Json, Json]:
    """The keys of `model`, and of a reader's `config`."""
    modules = _modules(folder)
    normalizes = [it.kind for it in modules[-1:]] == ["Normalize"]
    order = ["Transformer", "Pooling", *["Dense"] * (len(modules) - 2 - normalizes)]
    _require_order(folder, modules, order + ["Normalize"] * normalizes)
    if normalizes and (modules[-1].folder / CONFIG).is_file():
        require_only(modules[-1].config, _ON_THE_VECTOR, f"{modules[-1].folder / CONFIG}:")
    pooling, settings = modules[1].config, _settings(folder / PROMPT_SETTINGS)
    modes = _pooling_modes(pooling)
    if odd := [mode for mode in modes if mode not in POOLING_FLAGS]:
        raise UserError(f"{modules[1].folder / CONFIG}: the pooling {odd[0]!r} is not supported.")
    similarity = settings.get("similarity_fn_name", "cosine")
    model = {
        "pooling": "+".join(modes),
        "include_prompt": pooling.get("include_prompt", True),
        "dense": [_dense(it) for it in modules if it.kind == "Dense"],
        "normalize": normalizes,
        "truncate_dim": settings.get("truncate_dim"),
        "similarity": similarity.removesuffix("_product"),
    }
    prompts = without_nulls(settings.get("prompts", {}))
    reader = {"prompts": prompts, "prompt_name": settings.get("default_prompt_name")}
    return model, reader | _text_settings(folder)


@_of_any_json
def read_reranker(folder: Path, config: Json) -> tuple[Json, Json]:
    """As `read_embedder`. Before `modules.json`, the activation was in `config.json`."""
    if (folder / MODULES).is_file():
        _require_order(folder, _modules(folder), ["Transformer"])
    settings = _settings(path := folder / PROMPT_SETTINGS)
    require_only(settings, {"default_prompt_name": None}, f"{path}:")
    stated = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    activation = _activation(stated or "Sigmoid", folder, ("identity", "sigmoid"))
    return {"activation": activation}, _text_settings(folder)


def dense_tensors(folder: Path) -> LazyTensors:
    """Those of its Dense modules, under our names."""

    def read(module: _Module, tensor: str) -> np.ndarray:
        return open_tensors(module.folder).as_stored()[f"linear.{tensor}"].T

    modules = [it for it in _modules(folder) if it.kind == "Dense"]
    loaders = {
        f"{DENSE}.{index}.{tensor}": partial(read, module, tensor)
        for index, module in enumerate(modules)
        for tensor in ("weight", "bias")[: 1 + module.config.get("bias", True)]
    }
    return LazyTensors(folder, loaders)


def write_embedder(
    folder: Path, model: Json, reader: Json, width: int, tensors: Mapping[str, np.ndarray]
) -> None:
    """`width` is that of the network's states, and `tensors` are those of the Dense modules."""
    modes = model["pooling"].split("+")
    pooling: Json = {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}
    pooling = pooling if _pooling_modes(pooling) == modes else {"pooling_mode": modes}
    pooling |= {"word_embedding_dimension": width, "include_prompt": model["include_prompt"]}
    write_json(folder / "1_Pooling" / CONFIG, pooling)
    kinds = ["Transformer", "Pooling"]
    for index, dense in enumerate(model["dense"]):
        place, weight = folder / f"{len(kinds)}_Dense", tensors[f"{DENSE}.{index}.weight"]
        config = dict(zip(("in_features", "out_features"), weight.shape, strict=True))
        config |= {"bias": dense["bias"], "activation_function": ACTIVATIONS[dense["activation"]]}
        write_json(place / CONFIG, config)
        arrays = {"linear.weight": np.ascontiguousarray(weight.T)}
        arrays |= {"linear.bias": tensors[f"{DENSE}.{index}.bias"]} if dense["bias"] else {}
        write_tensors(place / WEIGHTS_FILE, arrays, "pt")
        kinds.append("Dense")
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds + ["Normalize"] * model["normalize"])
    ]
    write_json(folder / MODULES, modules)
    text = {"max_seq_length": reader["max_seq_len"], "do_lower_case": reader["lower_texts"]}
    write_json(folder / MODULE_SETTINGS, text)
    settings = {
        "prompts": reader["prompts"],
        "default_prompt_name": reader["prompt_name"],
        "similarity_fn_name": model["similarity"],
        "truncate_dim": model["truncate_dim"],
    }
    write_json(folder / PROMPT_SETTINGS, settings)


def _modules(folder: Path) -> list[_Module]:
    """A class of another package keeps its whole name, and so is none that we know."""
    with reading(path := folder / MODULES):
        listed = json.loads(path.read_text(encoding="utf-8-sig"))
        pairs = [(str(it["type"]), Path(it["path"])) for it in listed]
    if outside := [place for _, place in pairs if place.anchor or ".." in place.parts]:
        raise UserError(f"{path}: '{outside[0]}' is outside its folder. Move it there.")
    return [
        _Module(name.split(".")[-1] if name.startswith("sentence_transformers.") else name, place)
        for name, place in ((name, folder / place) for name, place in pairs)
    ]


def _require_order(folder: Path, modules: list[_Module], order: list[str]) -> None:
    kinds = [it.kind for it in modules]
    if kinds == order and modules[0].folder == folder:
        return
    odd = next((kind for kind, due in zip(kinds, [*order, ""], strict=False) if kind != due), None)
    fault = f"the module {odd} is not supported there" if odd else "its modules are not supported"
    raise UserError(
        f"{folder / MODULES}: {fault}. An embedding model has a Transformer in the folder itself, "
        "a Pooling, any Dense layers, and perhaps a Normalize; a reranker has only the first. "
        "Choose another model."
    )


def _settings(path: Path) -> Json:
    return without_nulls(read_json(path)) if path.is_file() else {}


def _text_settings(folder: Path) -> Json:
    older = sorted(folder.glob(OLDER_MODULE_SETTINGS))
    path = (
        older[0] if older and not (folder / MODULE_SETTINGS).exists() else folder / MODULE_SETTINGS
    )
    settings = _settings(path)
    require_only(settings, _NO_OTHER_INPUTS, f"{path}:")
    if "message" in settings.get("modality_config", {}):
        raise UserError(
            f"{path}: texts in a chat template are not supported. Choose another model."
        )
    own = _settings(folder / "tokenizer_config.json").get("model_max_length")
    length = settings.get("max_seq_length", own)
    return {
        "max_seq_len": int(length) if length and length < 10**9 else None,  # 1e30 is no limit.
        "lower_texts": settings.get("do_lower_case", False),
    }


def _pooling_modes(config: Json) -> list[str]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else modes


def _dense(module: _Module) -> Json:
    config, path = module.config, module.folder / CONFIG
    require_only(config, _ON_THE_VECTOR | {"use_residual": False}, f"{path}:")
    activation = _activation(config.get("activation_function", "Tanh"), path, tuple(ACTIVATIONS))
    return {
        "size": config.get("out_features"),
        "bias": config.get("bias", True),
        "activation": activation,
    }


def _activation(stated: str, where: Path, known: tuple[str, ...]) -> str:
    package, _, name = str(stated).rpartition(".")
    if name.lower() not in known or package.partition(".")[0] not in ("torch", ""):
        raise UserError(
            f"{where}: the activation {stated} is not supported, but only {', '.join(known)}. "
            "Choose another model."
        )
    return name.lower()

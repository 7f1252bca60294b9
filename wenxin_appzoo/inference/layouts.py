"""Writing a model's weights for other tools: `transformers`, ERNIE's own, and PEFT."""

from contextlib import closing
from pathlib import Path
from typing import Any

from wenxin_appzoo.adapters.adapter import adapters_of, peft_names
from wenxin_appzoo.adapters.options import vocabulary_modules
from wenxin_appzoo.checkpoints.description import with_dtype
from wenxin_appzoo.checkpoints.formats.safetensors_file import Writer
from wenxin_appzoo.checkpoints.formats.stored import transposed
from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.param_state import stored_source_of
from wenxin_appzoo.checkpoints.peft.changes import PREFIX
from wenxin_appzoo.checkpoints.peft.config import CONFIG_FILE
from wenxin_appzoo.checkpoints.saved import ADAPTER_FILE
from wenxin_appzoo.checkpoints.weights import in_layout, trainable_state, write_shards
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.kernels.precision import HALF_TYPES
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.streaming import streamed
from wenxin_appzoo.models_hub.fetch import local_path, repository
from wenxin_appzoo.models_hub.snapshots import DEFAULT_HUB
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD


def write_layout(
    model: Model, folder: Path, manifest: Manifest, shard_bytes: int, dtype: str
) -> None:
    """Sharded safetensors and `config.json`, as `huggingface` or `ernie-paddle`."""
    network: Any = model.config
    format, apart = manifest.format, model.write_modules(folder, manifest)
    state = {name: it for name, it in model.state_dict().items() if name not in apart}
    with streamed(model):  # A user's Model may state some of its weights there.
        config = model.huggingface_config()
    naming, prefix = network.export_naming(format, model.per_token)
    if format == "ernie-paddle":
        config = network.for_paddle()
        network.name_paddle_tokenizer(folder)
    head = [name for name in state if not name.startswith("network.")]
    kind = " or ".join(config.get("architectures", ()))
    if ignored := [name for name in head if "CausalLM" in kind or not naming.find(name, prefix)]:
        log.warning(
            f"Other tools open this export as {kind}, and ignore "
            f"{', '.join(ignored[:4])}. Only wenxin_appzoo computes with those."
        )
    tensors = in_layout(
        ((name, stored_source_of(it)) for name, it in state.items()), naming, prefix
    )
    stated = HALF_TYPES.get(dtype, "float32")
    typed = with_dtype(config, stated, for_paddle=format == "ernie-paddle")
    write_shards(folder, tensors, shard_bytes, "pt" if format == "huggingface" else "np")
    write_json(folder / "config.json", typed)
    if model.generates:
        write_json(folder / "generation_config.json", model.assets.generation_config())


def write_peft(model: Model, folder: Path) -> None:
    assert model.base is not None
    names, state, adapters = peft_names(model), trainable_state(model), adapters_of(model).values()
    method = next(iter(adapters)).peft_config()
    lora, network = model.options.lora, model.config
    whole, modules = lora.saved_params(network), lora.modules_to_save
    if others := state.keys() - names.keys() - whole:
        raise UserError(f"An adapter alone would lose {min(others)}. Export the merged model.")
    sources = {name: stored_source_of(tensor) for name, tensor in state.items()}
    factors = ((theirs, sources[ours]().T) for ours, theirs in names.items())
    saved = {name: sources[name] for name in sorted(whole)}
    if network.output_weight == EMBEDDING and EMBEDDING in whole:  # PEFT unties what it saves.
        saved[HEAD] = transposed(saved[EMBEDDING])
        modules = list(dict.fromkeys([*modules, *vocabulary_modules(network)]))
    naming = network.namings[0]
    parts = (part for name in saved if (it := naming.find(name, PREFIX)) for part in it.names)
    with closing(Writer(folder / ADAPTER_FILE, "pt", [*names.values(), *parts])) as writer:
        for name, values in factors:
            writer.add(name, values)
        for name, values in in_layout(saved.items(), naming, naming.prefixes[0]):
            writer.add(PREFIX + name, values)
            del values  # Before the next is read.
    targets = sorted({name.rpartition(".")[2] for adapter in adapters for name in adapter.targets})
    place = model.base["places"][0]
    hub = None if local_path(place) else repository(place)  # PEFT has a key for the revision.
    config = method | {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": hub.repo if hub else place,
        "revision": hub.revision if hub and hub.hub in (None, DEFAULT_HUB) else None,
        "target_modules": lora.targets or targets,
        "modules_to_save": modules or None,
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, config)

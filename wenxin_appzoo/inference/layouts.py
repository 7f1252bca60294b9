"""Writing a model's weights for other tools: `transformers`, ERNIE's own, and PEFT."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wenxin_appzoo.adapters.lora import peft_names
from wenxin_appzoo.checkpoints.saved import ADAPTER_FILE
from wenxin_appzoo.checkpoints.weights import renamed, trainable_state, write_shards, write_tensors
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.decoder_config import ERNIE_TOKENIZER_CLASS


def write_layout(model: Model, folder: Path, format: str, shard_bytes: int) -> None:
    """Sharded safetensors and `config.json`, as `huggingface` or `ernie-paddle`."""
    config, namings = model.huggingface_config(), model.config.namings
    if format == "ernie-paddle":
        naming, prefix = namings[1], namings[1].prefixes[0]
        config = model.config.for_paddle()
        if "tokenizer.model" in model.assets.companions:
            settings = folder / "tokenizer_config.json"
            write_json(settings, read_json(settings) | {"tokenizer_class": ERNIE_TOKENIZER_CLASS})
    else:
        # XLM-R's second naming is for a head without a pooler.
        naming = namings[bool(model.per_token and model.config.position_offset)]
        own = f"{config['model_type']}."
        prefix = own if own in naming.prefixes else naming.prefixes[0]

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in model.state_dict().items():
            yield from renamed({name: tensor.numpy()}, naming, prefix).items()

    write_shards(folder, tensors(), shard_bytes, "pt" if format == "huggingface" else "np")
    write_json(folder / "config.json", config)
    if model.config.kind == "decoder":
        write_json(folder / "generation_config.json", model.assets.generation_config())


def write_peft(model: Model, folder: Path) -> None:
    assert model.base is not None
    lora, names, state = model.options.lora, peft_names(model), trainable_state(model)
    if others := state.keys() - names.keys():
        raise UserError(f"An adapter alone would lose {min(others)}. Export the merged model.")
    arrays = {names[name]: np.ascontiguousarray(tensor.numpy().T) for name, tensor in state.items()}
    write_tensors(folder / ADAPTER_FILE, arrays, "pt")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.base["places"][0],
        "r": lora.rank,
        "lora_alpha": lora.stated_alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "target_modules": lora.targets or sorted({name.split(".")[-3] for name in arrays}),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)

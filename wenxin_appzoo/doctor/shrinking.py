"""A shrunken copy of a run: its layout, task and adapters, on a small random model and random rows.

Every rank writes the same files into a folder of its own. This needs no Paddle.
"""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wenxin_appzoo.api.planning import read_model
from wenxin_appzoo.api.scoring import require_generating_layout
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.checkpoints.weights import WEIGHTS_FILE, in_layout, write_tensors
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS, READERS
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.options import MixtureConfig
from wenxin_appzoo.doctor.rows import ROWS, synthetic_rows
from wenxin_appzoo.models.model_options import ModelOptions
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.decoder import EMBEDDING
from wenxin_appzoo.networks.families import read_network_config
from wenxin_appzoo.networks.params import INPUTS

UPDATES = 4
_BATCH_SIZE, _ROW_LIMIT, _VOCABULARY = 4, 80, 256
_SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
_TEMPLATE = (
    "{% for it in messages %}[CLS]{{ it.content }}[SEP]{% endfor %}"
    "{% if add_generation_prompt %}[CLS]{% endif %}"
)
# A wrong update must show in the next loss. The epsilon keeps Adam from magnifying rounding noise.
_OPTIMIZATION: dict[str, Any] = {"learning_rate": 1e-3, "lr_scheduler": "constant", "epsilon": 1e-4}
_OPTIMIZATION |= {"warmup_steps": 0, "warmup_proportion": 0, "init_loss_scaling": 128}
_OF_THE_REAL_MODEL = ("add_tokens", "num_labels", "matryoshka_dims")
_OF_THE_REAL_RUN = (
    *("load_parameters", "load_checkpoint", "export_format", "scorers", "callbacks"),
    *("is_eval_dev", "is_eval_test", "best_metric"),
)


def write_copy(config: Config, folder: Path) -> dict[str, Any]:
    """Returns its config. What the run would refuse of its layout is refused here."""
    if "train" not in config.phases() or not config.get("dataset_reader.train_reader"):
        raise config.error("dataset_reader.train_reader", "is needed, to check a training layout.")
    if not config.model().needs_weights:
        raise config.error("model.type", "a baseline is small already. Train it for a few steps.")
    saved, options, reader, network = read_model(config)
    require_generating_layout(config, options, network)
    trainer, layout = config.trainer, config.trainer.parallel
    # Each TP rank needs whole groups of quantized inputs.
    inner = layout.tp_size * (128 if options.quantization else 32)
    vocab_size = _VOCABULARY // layout.tp_size * layout.tp_size
    vocab_size += network.vocab_size % layout.tp_size
    _write_model(folder, saved.network.shrunk(max(3, 2 * layout.pp_size), inner, vocab_size))
    model = _model_keys(options, reader, network) | {"pretrained": str(folder)}
    accumulation = min(trainer.gradient_accumulation_steps, max(2, layout.pp_size))
    micro_batches = accumulation * launched_processes() // (layout.tp_size * layout.pp_size)
    kind = MODELS.options_of(model["type"]).reader_type
    rows = _write_rows(folder, kind, UPDATES * micro_batches * _BATCH_SIZE)
    batching: dict[str, Any] = {"data_path": str(rows), "batch_size": _BATCH_SIZE}
    if isinstance(reader.config, MixtureConfig):
        shaping = ("packing", "isolate_documents") if model["type"] == options.type else ()
        batching |= {key: True for key in shaping if getattr(reader.config, key, False)}
        batching["max_seq_len"] = _ROW_LIMIT
    own = {"output_path": str(folder / "run"), "event_files": [], "max_steps": UPDATES}
    own["gradient_accumulation_steps"] = accumulation
    return {
        "dataset_reader": {"train_reader": {"type": kind, "config": batching}},
        "model": model,
        "trainer": {k: v for k, v in asdict(trainer).items() if k not in _OF_THE_REAL_RUN} | own,
    }


def _model_keys(options: ModelOptions, reader: Any, network: Network) -> dict[str, Any]:
    """Where rows cannot be made up for its task, the network's usual one stands in."""
    keys = asdict(options)
    is_usual = READERS.is_built_in(reader.type) and not getattr(reader, "fields", None)
    has_rows = options.reader_type in ROWS and READERS.is_built_in(options.reader_type)
    if not (has_rows and (is_usual or MODELS.is_built_in(options.type))):
        task = network.usual_task({})[0]
        log.warning(f"There are no synthetic rows for {options.type}, so {task} stands in for it.")
        shared = keys.keys() & {it.name for it in fields(MODELS.options_of(task))}
        keys = {key: keys[key] for key in shared} | {"type": task}
    dropped = *options.local_keys, *_OF_THE_REAL_MODEL
    keys = {key: value for key, value in keys.items() if key not in dropped}
    return keys | {"dropout": 0, "optimization": asdict(options.optimization) | _OPTIMIZATION}


def _write_model(folder: Path, stated: dict[str, Any]) -> None:
    """In bf16, as most are published. A block adds little to its input, or rounding would grow."""
    write_json(folder / "config.json", stated)
    network, rng, weights = (
        read_network_config(folder / "config.json"),
        np.random.default_rng(0),
        {},
    )
    for name, spec in network.params.items():
        noise, (kind, start) = rng.standard_normal(spec.shape, np.float32), spec.init
        if kind == "constant":
            values = start + noise * (0.1 * spec.trainable)
        elif name == EMBEDDING:
            values = noise / 4
        else:
            values = noise * spec.shape[-2:][0] ** -0.5 / (4 if spec.split == INPUTS else 1)
        weights[name] = values.astype(BFLOAT16)
    for naming in network.namings[:1]:
        views = in_layout([(k, it.view) for k, it in weights.items()], naming, naming.prefixes[0])
        weights = {name: np.ascontiguousarray(view) for name, view in views}
    write_tensors(folder / WEIGHTS_FILE, weights)
    tokens = [*_SPECIAL, *map(_character, range(len(_SPECIAL), network.vocab_size))]
    (folder / "vocab.txt").write_text("".join(f"{it}\n" for it in tokens), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"eos_token": "[SEP]", "chat_template": _TEMPLATE})


def _write_rows(folder: Path, reader: str, count: int) -> Path:
    """Of a few tokens, so that the loss falls, which are spread over all TP ranks' embeddings."""
    assets, path = find_model(folder).assets(), folder / "rows.jsonl"
    ids, image = set(range(len(_SPECIAL), assets.tokenizer.vocab_size, 7)), None
    if images := assets.images:
        ids -= {images.token_id, images.start_id, images.end_id}
        shape = 2 * images.side, 2 * images.side, 3
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        Image.fromarray(pixels).save(image := folder / "image.png")
    rows = synthetic_rows(reader, count, list(map(_character, sorted(ids))), image)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def _character(token: int) -> str:
    """A Chinese one, which is a token wherever it stands."""
    return chr(0x4E00 + token)

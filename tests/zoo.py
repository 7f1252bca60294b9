"""A tiny encoder that knows the sample data's characters, and short configs for the other tasks."""

import json
from pathlib import Path

from safetensors.numpy import save_file

import wenxin_appzoo as wenxin
from tests.support import ENCODER, TASKS, encoder_weights, write
from wenxin_appzoo.api import check

SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
PIECES = ["play", "##ing", "new", "york", "ann", "##ie", "in", "is", "115"]
QUIET = {"event_files": [], "thread_num": 1, "train_log_step": 1, "save_inference_model": False}


def write_zoo_encoder(folder, **changes):
    files = [path for path in TASKS.glob("[tsi]*/data/**/*.*") if path.suffix != ".png"]
    characters = set("".join(path.read_text(encoding="utf-8") for path in files).lower())
    vocab = [*SPECIAL, *PIECES, *sorted(c for c in characters if not c.isspace())]
    config = ENCODER | {"vocab_size": len(vocab), "max_position_embeddings": 128} | changes
    config |= {"hidden_size": 32}
    write(folder / "config.json", config)
    write(folder / "vocab.txt", "\n".join(vocab) + "\n")
    save_file(encoder_weights(config), folder / "model.safetensors")
    return folder


def config_for(kind, encoder, train, dev=None, *, rate=1e-2, model=None, run="run", **reader):
    readers = {"train_reader": {"config": {"data_path": str(train), "batch_size": 8, **reader}}}
    readers |= {"dev_reader": {"config": {"data_path": str(dev)}}} if dev else {}
    weights = {"pretrained": str(encoder)} if encoder else {}
    settings = {"type": kind, "dropout": 0, "optimization": {"learning_rate": rate}}
    return {
        "dataset_reader": readers,
        "model": settings | weights | (model or {}),
        "trainer": {"output_path": run, **QUIET},
    }


def fit(*arguments, **settings):
    return wenxin.train(config_for(*arguments, **settings))


def write_lines(path, rows):
    return write(Path(path), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def rows_seen(config):
    """The first training rows as `wenxin check` shows them, without their places."""
    return [line.partition(": ")[2] for line in check(config).split("\n") if "->" in line]

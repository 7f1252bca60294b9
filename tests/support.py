"""A tiny model and a task that it can learn, and ways to run the product on them."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "wenxin_appzoo/tasks"
FILLERS = "天地人山水火木金土日月星风云雨雪"
VOCAB = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", "好", "差", *FILLERS, "a", "b", ",", '"']
ENCODER = {
    "model_type": "bert",
    "vocab_size": len(VOCAB),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 40,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}
TRAINER = {
    "output_path": "run",
    "train_log_step": 1,
    "save_inference_model": False,
    "event_files": [],
    "thread_num": 1,
}


def shared(name):
    """Public data and other tools' files, which are not ours to ship. See docs/development.md."""
    path = Path(os.environ.get("WENXIN_SHARED", ROOT.parent / "shared"), name)
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path


def encoder_weights(config=ENCODER, seed=0):
    """Random tensors under Hugging Face's names."""
    rng, width, inner = (
        np.random.default_rng(seed),
        config["hidden_size"],
        config["intermediate_size"],
    )
    weights = {}

    def add(name, *shape, mean=0.0):
        weights[f"bert.{name}"] = rng.normal(mean, 0.15, shape).astype(np.float32)

    def layer(name, *shape):
        add(f"{name}.weight", *shape, mean=1.0 if "LayerNorm" in name else 0.0)
        add(f"{name}.bias", shape[0])

    add("embeddings.word_embeddings.weight", config["vocab_size"], width)
    add("embeddings.position_embeddings.weight", config["max_position_embeddings"], width)
    add("embeddings.token_type_embeddings.weight", config["type_vocab_size"], width)
    if config.get("use_task_id"):
        add("embeddings.task_type_embeddings.weight", config["task_type_vocab_size"], width)
    layer("embeddings.LayerNorm", width)
    for index in range(config["num_hidden_layers"]):
        block = f"encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            layer(f"{block}.attention.{name}", width, width)
        layer(f"{block}.attention.output.LayerNorm", width)
        layer(f"{block}.intermediate.dense", inner, width)
        layer(f"{block}.output.dense", width, inner)
        layer(f"{block}.output.LayerNorm", width)
    layer("pooler.dense", width, width)
    return weights


def write_encoder(folder, config=ENCODER, weights=None):
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "config.json", config)
    write(folder / "vocab.txt", "\n".join(VOCAB) + "\n")
    save_file(weights or encoder_weights(config), folder / "model.safetensors")
    return folder


def store_as(folder, dtype):
    """Round a model's weights, as published ones are."""
    weights = load_file(folder / "model.safetensors")
    kind = getattr(ml_dtypes, dtype, dtype)
    save_file({name: it.astype(kind) for name, it in weights.items()}, folder / "model.safetensors")
    return folder


def reviews(count, seed=0):
    """(text, label) rows of differing lengths; one character decides the label."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        characters = rng.choices(FILLERS, k=rng.randint(1, 12))
        characters.insert(rng.randint(0, len(characters)), "差好"[index % 2])
        rows.append(("".join(characters), ("bad", "good")[index % 2]))
    return rows


def write(path, content):
    """Text as it is, rows as TSV, anything else as JSON."""
    if isinstance(content, list):
        content = "".join("\t".join(map(str, row)) + "\n" for row in content)
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, indent=2)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8", newline="")
    return path


def read(path):
    text = Path(path).read_text(encoding="utf-8")
    return (
        [json.loads(line) for line in text.splitlines()]
        if str(path).endswith("l")
        else json.loads(text)
    )


def write_task(folder, encoder):
    """Fill `folder` with data and `task.json`, whose paths are relative to it."""
    write(folder / "train.tsv", [("text_a", "label"), *reviews(30)])
    write(folder / "dev.tsv", [("text_a", "label"), *reviews(7, seed=1)])
    config = {
        "dataset_reader": {
            "train_reader": {"config": {"data_path": "train.tsv", "batch_size": 8}},
            "dev_reader": {"config": {"data_path": "dev.tsv"}},
            "predict_reader": {"config": {"data_path": "dev.tsv", "batch_size": 3}},
        },
        "model": {"pretrained": str(encoder), "optimization": {"learning_rate": 3e-3}},
        "trainer": TRAINER,
        "inference": {"output_path": "predictions.jsonl", "thread_num": 1},
    }
    return write(folder / "task.json", config)


def checkpoint(run, step):
    return Path(run) / f"save_checkpoints/checkpoints_step_{step}"


def steps_in(run, kind="save_checkpoints"):
    return sorted(int(path.name.rpartition("_")[2]) for path in (Path(run) / kind).iterdir())


def last_weights(run):
    return load_file(checkpoint(run, steps_in(run)[-1]) / "model.safetensors")


def curve(run, key="loss", phase="train"):
    return [line[key] for line in read(Path(run) / "metrics.jsonl") if line["phase"] == phase]


def dev_metric(run):
    """GRPO has no dev loss."""
    return "loss" if "loss" in read(Path(run) / "summary.json")["dev"] else "reward"


def assert_same_weights(ours, theirs, atol=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


def shell(*command, cwd=None, check=True, timeout=600, **variables):
    """Run a command with this environment's programs first on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # fleetrun binds its ports seconds after it picks them, so no connection or worker may get one.
    port = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
    loopback = {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    loopback["PORT_RANGE"] = f"{port}:{port + 999}"
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"PATH": path} | loopback | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not (check and done.returncode), done.stdout[-4000:] + done.stderr[-4000:]
    return done


def doctor(*arguments, **variables):
    """Its exit status, the first line of each finding by name, and its whole output."""
    command = sys.executable, "-m", "wenxin_appzoo", "doctor", *arguments
    done = shell(*command, check=False, **variables)
    assert "Traceback" not in done.stdout + done.stderr
    lines = re.finditer(r"^(?:passed|failed|unavailable) +(.+?): .*", done.stdout, re.MULTILINE)
    return done.returncode, {line[1]: line[0] for line in lines}, done.stdout


def fleetrun(ranks, *arguments, check=True):
    script = TASKS / "text_classification/run_trainer.py"
    launch = ("fleetrun", "--nproc_per_node", ranks, "--log_dir", "log")
    return shell(*launch, script, *arguments, check=check, timeout=240)

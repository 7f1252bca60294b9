"""A tiny random model of `transformers` for each family, and ways to compare ours with it."""

import json
import re
import shutil
import threading
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import torch
import transformers
from fastapi.testclient import TestClient
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.experts import MOE, VL, write_tokenizer
from tests.language import DECODER, write_language_tasks
from tests.support import ENCODER, VOCAB, read, write, write_task
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.checkpoints.weights import renamed, trainable_state
from wenxin_appzoo.cli import main
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import image_columns
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight
from wenxin_appzoo.models.loading import load_trained
from wenxin_appzoo.serving import server

ABSENT = object()


class Case(NamedTuple):
    config: dict
    edits: dict | None = None  # Of the `config.json` that `transformers` wrote.


def decoder(model_type, edits=None, **keys):
    """Three blocks, since the last is never compiled, and two stages then differ."""
    return Case(DECODER | {"model_type": model_type, "num_hidden_layers": 3, **keys}, edits)


def encoder(model_type, **keys):
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return Case(ENCODER | off | {"model_type": model_type, **keys})


OWN_HEAD = {"tie_word_embeddings": False}
LONG = {"original_max_position_embeddings": 24, "rope_theta": 100.0, "factor": 4.0}
YARN = {"rope_type": "yarn", "beta_fast": 2, **LONG}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 40,
    "sliding_window": 6,
    "layer_types": [LOCAL, GLOBAL, LOCAL],
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 30.0},
        GLOBAL: {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    },
}
NO_NEW_KEYS = dict.fromkeys(("layer_types", "rope_parameters", "_sliding_window_pattern"), ABSENT)
OLD_GEMMA = NO_NEW_KEYS | {
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 30.0,
    "sliding_window_pattern": 2,
}
ROBERTA = {
    "type_vocab_size": 1,
    "pad_token_id": 3,
}  # It counts positions by an id that no text has.

# These go through everything.
DECODERS = {
    "llama": decoder("llama"),
    "qwen2": decoder("qwen2", **OWN_HEAD),
    "qwen3": decoder("qwen3", head_dim=16),
    "qwen3_moe": decoder("qwen3_moe", **EXPERTS, **OWN_HEAD, norm_topk_prob=True),
    "mistral": decoder("mistral", sliding_window=6, head_dim=16, **OWN_HEAD),
    "gemma3_text": decoder("gemma3_text", **GEMMA),
    "ernie4_5": decoder("ernie4_5", head_dim=16),
    "ernie4_5_moe": Case(MOE),
    "ernie4_5_vl_moe": Case(VL),
}
ENCODERS = {
    "bert": encoder("bert"),
    "xlm-roberta": encoder("xlm-roberta", **ROBERTA),
    "roberta": encoder("roberta", **ROBERTA),
    "distilbert": Case(
        {"model_type": "distilbert", "vocab_size": len(VOCAB), "max_position_embeddings": 40}
        | {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
        | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    ),
}
FAMILIES = DECODERS | ENCODERS

# These are compared, and exported.
VARIANTS = {
    "llama, biases": decoder("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=4),
    "llama, linear": decoder("llama", rope_parameters={"rope_type": "linear", "factor": 2.0}),
    "llama, dynamic": decoder("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "llama 3": decoder("llama", rope_parameters=LLAMA_3),
    "llama, linear as type": decoder(
        "llama", {"rope_parameters": {"type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    ),
    "qwen2, yarn": decoder("qwen2", rope_parameters=YARN),
    "qwen2, yarn in the old keys": decoder(
        "qwen2",
        {
            "rope_parameters": ABSENT,
            "rope_theta": 100.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24},
        },
    ),
    "qwen3, biases, yarn": decoder("qwen3", attention_bias=True, rope_parameters=YARN, **OWN_HEAD),
    "qwen3, head_dim absent": decoder("qwen3", {"head_dim": ABSENT}, head_dim=128),
    "qwen3_moe, a dense block, old keys": decoder(
        "qwen3_moe",
        {"num_local_experts": ABSENT, "num_experts": 6, "norm_topk_prob": ABSENT},
        **EXPERTS,
        mlp_only_layers=[1],
    ),
    "qwen3_moe, every other block": decoder(
        "qwen3_moe", **EXPERTS, num_hidden_layers=4, decoder_sparse_step=2, norm_topk_prob=False
    ),
    "mistral, window null": decoder("mistral", sliding_window=None),
    "mistral, window absent": decoder("mistral", {"sliding_window": ABSENT, "head_dim": ABSENT}),
    "gemma3_text, old keys": decoder("gemma3_text", OLD_GEMMA, **GEMMA),
    "gemma3_text, keys absent": decoder(
        "gemma3_text",
        NO_NEW_KEYS | dict.fromkeys(("query_pre_attn_scalar", "tie_word_embeddings"), ABSENT),
        num_hidden_layers=7,
        sliding_window=6,
    ),
    "gemma3_text, biases": decoder("gemma3_text", **GEMMA, **OWN_HEAD, attention_bias=True),
    "ernie4_5, biases": decoder("ernie4_5", use_bias=True, **OWN_HEAD),
    "ernie": encoder("ernie", use_task_id=True, task_type_vocab_size=3, hidden_act="relu"),
    "distilbert, relu": Case(ENCODERS["distilbert"].config | {"activation": "relu"}),
}
CASES = FAMILIES | VARIANTS


def generates(name):
    return CASES[name].config["model_type"] in DECODERS


def auto_class(model_type):
    if model_type == VL["model_type"]:
        return transformers.AutoModelForImageTextToText
    if model_type in DECODERS:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForSequenceClassification


def their_model(folder, kind=None):
    kind = kind or auto_class(read(Path(folder, "config.json"))["model_type"])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


def our_model(folder, **changes):
    saved = find_model(folder)
    return load_trained(saved, saved.assets(), **changes)


def save_oracle(name, folder="theirs", kind=None, labels=("bad", "good")):
    (stated, edits), folder = CASES[name], Path(folder)
    names = {} if generates(name) else {"id2label": dict(enumerate(labels))}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(stated)), **names)
    model = (kind or auto_class(stated["model_type"])).from_config(config)
    with torch.no_grad():  # The usual start has biases of 0 and norms of 1, which hide mix-ups.
        for key, parameter in model.named_parameters():
            parameter += (0.05 if "correction" in key else 0.2) * torch.randn_like(parameter)
            if re.search(r"model\.norm\.weight", key):  # Or a tied head only repeats its input.
                parameter += torch.randn_like(parameter) - 1
    model.save_pretrained(folder)
    edited = read(folder / "config.json") | (edits or {})
    write(folder / "config.json", {key: it for key, it in edited.items() if it is not ABSENT})
    if generates(name):
        write_tokenizer(folder, stated)
    else:
        write(folder / "vocab.txt", "\n".join(VOCAB) + "\n")
    return their_model(folder, kind)


def set_up(name, folder=Path()):
    """The oracle, saved in `theirs`, and `task.json`, which trains it."""
    oracle = save_oracle(name, folder / "theirs")
    if generates(name):
        write_language_tasks(folder, "theirs")
        shutil.copy(folder / "sft.json", folder / "task.json")
    else:
        write_task(folder, "theirs")
    return oracle


def rows_for(name):
    """No low ids: PyTorch gives a padding token's embedding no gradient."""
    top, lengths = (258, (90, 7, 33)) if generates(name) else (len(VOCAB), (30, 4, 13))
    return [np.random.default_rng(size).integers(4, top, size).tolist() for size in lengths]


def as_batch(model, rows):
    if model.generates:
        return Examples.of(
            [{"input_ids": row[:-1], "targets": row[1:], **image_columns([])} for row in rows]
        )
    return Examples.of(
        [
            {"input_ids": row, "token_type_ids": [0] * len(row), "label": len(row) % 2}
            for row in rows
        ]
    )


@paddle.no_grad()
def our_logits(model, rows):
    batch, network = as_batch(model, rows), model.network
    logits = network.logits(network(*model.inputs(batch))) if model.generates else model.run(batch)
    return logits.numpy()


@torch.no_grad()
def their_logits(model, rows):
    outputs = [model(input_ids=torch.tensor([row])).logits for row in rows]
    return np.concatenate([it[0, :-1] if it.ndim == 3 else it for it in outputs])


def our_loss(model, rows):
    batch = as_batch(model, rows)
    loss = model.loss(model.run(batch), batch)["cross_entropy"]
    loss.backward()
    return loss.item()


def their_loss(model, rows):
    loss = 0
    for row in map(torch.tensor, rows):
        if model.config.model_type in DECODERS:
            loss += model(input_ids=row[None], labels=row[None]).loss * (len(row) - 1)
        else:
            loss += model(input_ids=row[None], labels=torch.tensor([len(row) % 2])).loss
    loss.backward()
    return loss.item()


def our_gradients(model):
    return {
        name: np.zeros(it.shape, np.float32) if it.grad is None else it.grad.numpy()
        for name, it in trainable_state(model).items()
    }


def gradients_as_saved(ours, oracle):
    """Theirs go through a file, since `transformers` holds its experts in another way."""
    holder = deepcopy(oracle)
    for parameter, own in zip(holder.parameters(), oracle.parameters(), strict=True):
        parameter.data = torch.zeros_like(own) if own.grad is None else own.grad
    holder.save_pretrained("gradients")
    naming = ours.config.export_naming("huggingface", per_token=False)
    saved = load_file("gradients/model.safetensors")
    found = renamed(our_gradients(ours), *naming)
    # We freeze some that text gives no gradient: a router's correction, and a vision tower.
    return found, {name: it for name, it in saved.items() if name in found or it.any()}


def assert_same_gradients(ours, theirs):
    """Each on its own scale, or a small one such as a QK norm's could be anything."""
    assert ours.keys() == theirs.keys()
    largest = max(np.abs(gradient).max() for gradient in theirs.values())
    assert largest > 1e-3
    for name, gradient in theirs.items():
        limit = 1e-4 * np.abs(gradient).max() + 1e-6 * largest
        np.testing.assert_allclose(ours[name], gradient, rtol=0, atol=limit, err_msg=name)


def save_rounded(kind):
    """`theirs` again, with the values that the codes of its blocks' matrices stand for."""
    weights = load_file("theirs/model.safetensors")
    for key, array in weights.items():
        if (
            array.ndim == 2
            and re.search(r"layers?\.\d", key)
            and not re.search(r"gate\.|moe_", key)
        ):
            weights[key] = QuantizedWeight.nearest(kind, array).values()
    shutil.copytree("theirs", "rounded")
    save_file(weights, "rounded/model.safetensors", {"format": "pt"})
    return their_model("rounded")


def planned(config_path, task, *overrides):
    """The parameters that `wenxin plan` counts, and those of them that learn."""
    config = {
        "dataset_reader": {"train_reader": {"config": {"data_path": "absent"}}},
        "model": {"type": task, "config_path": str(config_path)},
    }
    text = wenxin.plan(config, overrides, memory=80)
    counts = re.search(r"of ([\d,]+) parameters, ([\d,]+) of them trainable", text)
    return tuple(int(count.replace(",", "")) for count in counts.groups())


def served(model, path, body):
    """One request to `wenxin serve`, whose routes run in this process."""
    replies = []

    def start(host, app, finish_requests):
        host._socket.close()
        post = threading.Thread(
            target=lambda: replies.append(TestClient(app).post(path, json=body | {"model": model}))
        )
        post.start()
        return post

    with mock.patch.object(server.Host, "start", start):
        assert main(["serve", model, "--port", "0"]) == 0
    return replies[0].raise_for_status().json()

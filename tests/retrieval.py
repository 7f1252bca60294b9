"""Small retrieval data, and a folder in the layout of sentence-transformers."""

import random

import numpy as np
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.support import FILLERS, checkpoint, write, write_encoder
from tests.zoo import config_for

ONE_STEP = ["trainer.max_steps=1", "model.optimization.max_grad_norm=0"]


def texts(count, seed=0):
    """All different, and of differing lengths."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found["".join(rng.choices(FILLERS, k=rng.randint(2, 10)))] = None
    return list(found)


def groups(count, negatives=0, seed=0):
    """A positive is its query backwards, with one more character."""
    drawn = iter(texts(count * (1 + negatives), seed))
    return [
        {"query": (query := next(drawn)), "pos": [query[::-1] + "a"]}
        | {"neg": [next(drawn) + "b" for _ in range(negatives)]}
        for _ in range(count)
    ]


def scored_pairs(count, seed=0):
    """With ties among the scores."""
    drawn, rng = texts(2 * count, seed), random.Random(seed)
    pairs = zip(drawn[::2], drawn[1::2], strict=True)
    return [{"sentence1": a, "sentence2": b, "score": rng.randint(0, 10) / 10} for a, b in pairs]


def retrieval_config(kind, start, train, dev=None, **settings):
    return config_for(kind, start, train, dev, shuffle=False, **settings)


def first_gradient(run):
    """AdamW's first moment is a tenth of it after one step."""
    state = load_file(checkpoint(run, 1) / "optimizer.safetensors")
    return {k.removesuffix(".moment1"): 10 * v for k, v in state.items() if k.endswith(".moment1")}


def gradient_of(config, *overrides):
    wenxin.train(config, [*ONE_STEP, *overrides])
    return first_gradient(config["trainer"]["output_path"])


def assert_same_gradient(ours, theirs, rel=1e-4):
    assert ours.keys() == theirs.keys()
    largest = max(np.abs(it).max() for it in theirs.values())
    assert largest > 1e-3
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=rel * largest, err_msg=name)


def write_embedder(folder, kinds=("Pooling", "Dense", "Normalize"), **settings):
    """Its first token, through a Dense layer of 6."""
    write_encoder(folder)
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, kind in enumerate(kinds, 1):
        package = "" if "." in kind else "sentence_transformers.models."
        modules.append({"path": f"{number}_{kind}", "type": package + kind})
    write(folder / "modules.json", str(modules).replace("'", '"'))
    write(folder / "1_Pooling/config.json", {"pooling_mode_cls_token": True})
    write(folder / "2_Dense/config.json", {"in_features": 16, "out_features": 6})
    rng = np.random.default_rng(0)
    dense = {"linear.weight": rng.normal(0, 0.3, (6, 16)), "linear.bias": rng.normal(0, 0.3, 6)}
    save_file({k: v.astype("f4") for k, v in dense.items()}, folder / "2_Dense/model.safetensors")
    write(folder / "sentence_bert_config.json", {"max_seq_length": 20})
    prompts = {"query": "好", "passage": "差差"}
    write(folder / "config_sentence_transformers.json", {"prompts": prompts, **settings})
    return folder

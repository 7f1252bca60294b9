"""Gradient caching and pooling under mixed precision."""

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.gpu.support import DEVICE, ON_DEVICE
from tests.retrieval import gradient_of, groups, retrieval_config, texts, write_embedder
from tests.zoo import write_lines


@pytest.mark.parametrize(
    ("kind", "model"), [("Embedding", {"pooling": "mean+max", "dense": []}), ("Reranker", {})]
)
def test_a_step_and_a_prediction_are_near_the_cpus(here, kind, model):
    data = write_lines("a.jsonl", groups(16, 1))
    config = retrieval_config(
        kind, write_embedder(here / "model"), data, data, rate=0, model=model, batch_size=4
    )
    config["trainer"]["gradient_accumulation_steps"] = 4
    expected, found = (
        np.concatenate([it.ravel() for it in gradient_of(config, place).values()])
        for place in ("trainer.PADDLE_PLACE_TYPE=cpu", ON_DEVICE)
    )
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    items = texts(5) if kind == "Embedding" else [("天", text) for text in texts(5)]
    exact, half = (
        [[*row.values()] for row in wenxin.load("run", **options).predict(items)]
        for options in ({"device": "cpu"}, {"device": DEVICE, "dtype": "fp16"})
    )
    np.testing.assert_allclose(half, exact, atol=0.03)

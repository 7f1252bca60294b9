"""Sampling against `transformers`, and scores against sacreBLEU and Google's ROUGE."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

from wenxin_appzoo.evaluation.overlap import text_scores
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.sampling import Sampler

VOCABULARY = 5000
ROUGES = ["rouge1", "rouge2", "rougeL"]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    list(itertools.product([0.6, 1.7], [0, 1, 40], [0.0, 0.3, 0.95, 1.0], [0.8, 1.0, 1.5])),
)
def test_probabilities_at_each_step(temperature, top_k, top_p, penalty):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, VOCABULARY)
    history = [*rng.integers(VOCABULARY, size=500).tolist(), int(logits.argmax())]
    min_p = 0.1 * (penalty == 1)
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": penalty}
    options = Generation(temperature=temperature, **filters, seed=0)
    sampler = Sampler(options, history)
    oracle = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or VOCABULARY),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    for _ in range(5):
        expected = oracle(torch.tensor([history]), torch.tensor(logits[None])).softmax(-1)[0]
        tokens, probabilities = sampler.candidates(logits)
        assert sorted(tokens) == expected.nonzero().flatten().tolist()
        np.testing.assert_allclose(probabilities, expected.numpy()[tokens], rtol=1e-9)
        history.append(sampler.pick(logits))


@pytest.mark.parametrize(
    ("words", "joiner", "bleu_tokenizer", "rouge_tokenizer"),
    [
        (["The", "the", "pool", "isn't", "open,", "until", "9.30", "(today)."], " ", "13a", None),
        (
            ["图书馆", "周一", "闭馆", "，", "读者", "还书", "。"],
            "",
            "zh",
            SimpleNamespace(tokenize=lambda text: [c for c in text if c not in "，。"]),
        ),
    ],
    ids=["English", "Chinese"],
)
def test_scores(monkeypatch, words, joiner, bleu_tokenizer, rouge_tokenizer):
    monkeypatch.setattr("wenxin_appzoo.evaluation.overlap._ROWS", 7)
    rng = random.Random(0)
    texts = [joiner.join(rng.choices(words, k=rng.randint(5, 90))) for _ in range(80)]
    outputs, references = texts[:40], texts[40:]
    scorer = RougeScorer(ROUGES, tokenizer=rouge_tokenizer)
    rows = list(map(scorer.score, references, outputs))
    expected = {name: np.mean([row[name].fmeasure for row in rows]) for name in ROUGES}
    bleu = sacrebleu.corpus_bleu(outputs, [references], tokenize=bleu_tokenizer)
    assert text_scores(outputs, references) == pytest.approx(expected | {"bleu": bleu.score / 100})

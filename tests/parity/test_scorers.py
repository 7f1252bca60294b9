"""Scorers against `rouge_score`, `sacrebleu` and `trl`'s reward functions."""

import random
from types import SimpleNamespace

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from trl import rewards

from tests.scoring import QUESTION, reply, scores
from tests.support import write

ENGLISH = ["The", "the", "cat", "sat", "on", "a", "mat,", "red", "3.5", "dog's", "ran."]
CHINESE = list("今天气很好我们去公园玩，。")


def pairs(words, between):
    rng = random.Random(0)
    texts = [
        between.join([words[2], *rng.choices(words, k=rng.randint(1, 12))]) for _ in range(120)
    ]
    return [*zip(texts[::2], texts[1::2], strict=True), (f"{texts[0].upper()}!", texts[0])]


def assert_equal(block, texts, oracle):
    found = scores(block, [reply(*pair) for pair in texts])
    assert found == pytest.approx([oracle(*pair) for pair in texts]) and len(set(found)) > 1


@pytest.mark.parametrize("variant", ["rouge1", "rouge2", "rougeL"])
def test_rouge(variant):
    characters = SimpleNamespace(tokenize=lambda text: [it for it in text if it.isalnum()])
    for texts, tokenizer in ((pairs(ENGLISH, " "), None), (pairs(CHINESE, ""), characters)):
        oracle = RougeScorer([variant], tokenizer=tokenizer).score
        block = {"type": "Rouge", "variant": variant}
        assert_equal(block, texts, lambda a, b, it=oracle: it(b, a)[variant].fmeasure)


@pytest.mark.parametrize(("words", "between", "kind"), [(ENGLISH, " ", "13a"), (CHINESE, "", "zh")])
def test_bleu(words, between, kind):
    def oracle(output, reference):
        return sacrebleu.sentence_bleu(output, [reference], tokenize=kind).score / 100

    assert_equal({"type": "Bleu"}, pairs(words, between), oracle)


def test_trls_own_reward_functions_run_unchanged(own_classes):
    write(
        "made.py",
        "from trl.rewards import *\n"
        "overlong = get_soft_overlong_punishment(8, 4)\n"
        "repeats = get_repetition_penalty_reward(2)\n",
    )
    texts, ids = ["<think>想</think>好", "<think>想", "好"], [[1, 2], [3] * 6, [4, 5] * 5]
    replies = [
        reply(text, ids=each, columns={"prompt": QUESTION})
        for text, each in zip(texts, ids, strict=True)
    ]
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    for function, expected in {
        "trl.rewards:think_format_reward": rewards.think_format_reward(chats),
        "made.py:overlong": rewards.get_soft_overlong_punishment(8, 4)(ids),
        "made.py:repeats": rewards.get_repetition_penalty_reward(2)(ids),
    }.items():
        assert scores({"type": "Function", "function": function}, replies) == expected
        assert len(set(expected)) > 1

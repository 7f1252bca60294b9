"""Scorers as a config lists them, and replies for them."""

import math

from wenxin_appzoo import Completion
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.evaluation.scorer import ScorerOptions, Scorers

QUESTION = [{"role": "user", "content": "天空是什么颜色？"}]


def scorers(*blocks):
    return Scorers([checked(ScorerOptions, block) for block in blocks], "model.rewards")


def reply(text, reference=None, **fields):
    fields = {"prompt": QUESTION, "where": "dev.jsonl:3"} | fields
    return Completion(text=text, reference=reference, **fields)


def scores(block, replies):
    """Checked first, as in a run. None for those that are unscored."""
    listed = scorers(block)
    for each in replies:
        listed.check(each)
    return [None if math.isnan(it) else it for it in listed.score(replies)[:, 0].tolist()]


def score(block, text, reference=None, **fields):
    return scores(block, [reply(text, reference, **fields)])[0]

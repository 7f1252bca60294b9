"""A run that is killed and resumed again and again ends as an unbroken one."""

import pytest

from tests.grpo import set_up_grpo
from tests.killing import DROPOUT, assert_kills_change_nothing


@pytest.mark.parametrize("config", DROPOUT)
@pytest.mark.slow
@pytest.mark.long
def test_twenty_kills_change_nothing(task, language_tasks, config):
    inside_saves = assert_kills_change_nothing(config, kills=20)
    print(f"{config}: {inside_saves} of 20 kills fell inside a save")
    assert inside_saves > 0


@pytest.mark.slow
def test_kills_change_no_sample_of_grpo(here):
    set_up_grpo(here)
    settings = "model.lora.dropout=0.1", "model.beta=0.1", "model.num_iterations=2"
    assert_kills_change_nothing("grpo.json", 3, *settings)

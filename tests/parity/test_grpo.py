"""Whole GRPO runs against `trl`, which is given the completions that ours sampled."""

import json
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from safetensors.numpy import load_file

import wenxin_appzoo as wenxin
from tests.grpo import END_IDS, set_up_grpo
from tests.language import FACTS
from tests.support import curve

LORA = "model.lora.rank=4"
RATE, STEPS = 0.02, 4
CASES = {
    "dapo": {},
    "grpo, kl": {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7},
    "dr_grpo, lora": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3},
    "clips": {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": 0.3, "beta": 0.1},
    "masked, lora": {"mask_truncated_completions": True, "scale_rewards": "batch"},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "num_iterations": 2,
        "epsilon": 0.05,
        "beta": 0.1,
    },
}


def parity_of(ids, colour):
    """One group's rewards are equal, and some completions have none."""
    return 1.0 if colour == "blue" else None if ids[0] % 5 == 0 else float(ids[0] % 2)


def shortness(ids, colour):
    return None if colour == "blue" or ids[0] % 10 == 0 else -len(ids)


def our_run(settings):
    sampled = []

    @wenxin.register
    class Parity(wenxin.Scorer):
        optional = True

        def score(self, completion):
            if completion.trainer_state["global_step"] < STEPS:
                sampled.append(completion)
            return parity_of(completion.ids, completion.columns["colour"])

    @wenxin.register
    class Shortness(wenxin.Scorer):
        optional = True

        def score(self, completion):
            return shortness(completion.ids, completion.columns["colour"])

    reader, rates = "dataset_reader.train_reader.config", "model.optimization"
    usual = [
        'model.rewards=[{"type": "Parity"}, {"type": "Shortness", "weight": 0.2}]',
        f'{reader}={{"data_path": "grpo.jsonl", "batch_size": 3, "shuffle": false}}',
        f'{rates}={{"learning_rate": {RATE}, "min_lr": {RATE}, "warmup_proportion": 0}}',
        *(f"{rates}.weight_decay=0", f"{rates}.epsilon=1e-3", "dataset_reader.dev_reader=null"),
        *("trainer.gradient_accumulation_steps=2", f"trainer.max_steps={STEPS}", *settings),
    ]
    lines = Path("grpo.jsonl").read_text().splitlines(keepends=True)
    Path("grpo.jsonl").write_text("".join(lines[:6]))
    if LORA in settings:  # The adapters as they start.
        still = f"{rates}.learning_rate=0", f"{rates}.min_lr=0", "trainer.output_path=still"
        wenxin.train("grpo.json", [*usual, *still, "trainer.max_steps=1"])
        wenxin.export("still", "start", "peft")
        sampled.clear()
    wenxin.train("grpo.json", usual)
    return sampled


def their_run(keys, sampled, has_lora):
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    if has_lora:
        model = peft.PeftModel.from_pretrained(model, "start", is_trainable=True)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("model")

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            taken = []
            for text in tokenizer.batch_decode(prompt_ids):
                own = next(it for it in sampled if f"u:{it.prompt[0]['content']}<" in text)
                taken.append(list(sampled.pop(sampled.index(own)).ids))
            return taken, None, None

    def of_batch(score):
        def reward(completion_ids, colour, **_):
            return list(map(score, completion_ids, colour))

        reward.__name__ = score.__name__
        return reward

    rows = [{"prompt": [{"role": "user", "content": t}], "colour": c} for t, c in FACTS.items()]
    arguments = trl.GRPOConfig(
        **{"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False},
        **{"learning_rate": RATE, "lr_scheduler_type": "constant", "adam_epsilon": 1e-3},
        **{"num_generations": 4, "max_completion_length": 6, "reward_weights": [1, 0.2]},
        **{"per_device_train_batch_size": 24, "max_steps": STEPS, "logging_steps": 1},
        **{"report_to": [], "save_strategy": "no", "disable_tqdm": True, **keys},
    )
    trainer = Replaying(
        model,
        [of_batch(parity_of), of_batch(shortness)],
        arguments,
        datasets.Dataset.from_list(rows[:6]),
        processing_class=tokenizer,
    )
    trainer.eos_token_ids = END_IDS
    trainer.train()
    assert not sampled
    return trainer


@pytest.mark.parametrize("name", CASES)
def test_a_run_follows_that_of_trl(here, own_classes, name):
    set_up_grpo(here, architectures=["LlamaForCausalLM"])
    keys, has_lora = CASES[name], "lora" in name
    settings = [f"model.{key}={json.dumps(value)}" for key, value in keys.items()]
    trainer = their_run(keys, our_run(settings + [LORA] * has_lora), has_lora)

    def theirs(key):
        return [line[key] for line in trainer.state.log_history if key in line]

    assert curve("run") == pytest.approx(theirs("loss"), rel=1e-3, abs=2e-6)
    assert curve("run", "grad_norm") == pytest.approx(theirs("grad_norm"), rel=2e-4)
    if "num_iterations" in keys:
        assert curve("run", "clip_ratio")[1] > 0.1
    else:
        assert curve("run", "reward") == pytest.approx(theirs("reward"), abs=1e-6)
        assert curve("run", "reward_std") == pytest.approx(theirs("reward_std"), abs=1e-6)
    if "beta" in keys:
        assert curve("run", "kl") == pytest.approx(theirs("kl"), rel=1e-3, abs=1e-6)
        assert curve("run", "kl")[-1] > 1e-3
    [file] = wenxin.export("run", "merged", "huggingface").glob("model*.safetensors")
    ours = load_file(file)
    start = load_file("model/model.safetensors")
    final = (trainer.model.merge_and_unload() if has_lora else trainer.model).state_dict()
    moved, off = (
        np.linalg.norm([np.linalg.norm(it[key] - final[key].numpy()) for key in start])
        for it in (start, ours)
    )
    assert off < 1e-3 * moved

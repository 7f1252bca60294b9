"""GRPO. tests/parity holds whole runs to `trl`'s."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.experts import MOE, write_experts
from tests.grpo import set_up_grpo, write_grpo_task
from tests.language import write_rows
from tests.pictures import write_picture_tasks
from tests.support import (
    assert_same_weights,
    checkpoint,
    curve,
    last_weights,
    read,
    steps_in,
    write,
)
from wenxin_appzoo.checkpoints.run_layout import read_metrics
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference.generation import prepacking
from wenxin_appzoo.kernels import native
from wenxin_appzoo.models.grpo import Grpo
from wenxin_appzoo.networks.layers.decoder import Decoder

DATA = "dataset_reader.train_reader.config"
NO_DEV = "dataset_reader.dev_reader=null"
LORA = "model.lora.rank=4"
PROBE = 'model.rewards=[{"type": "Probe"}]'


@pytest.fixture(autouse=True)
def tasks(here, own_classes):
    set_up_grpo(here)


def probe(score=lambda completion: len(completion.text)):
    """Registers the Scorer `Probe`, and gives the list of what it sees."""
    seen = []

    @wenxin.register
    class Probe(wenxin.Scorer):
        def score(self, completion):
            seen.append(completion)
            return score(completion)

    return seen


def train(*overrides, steps=3, resume=False):
    return wenxin.train("grpo.json", [f"trainer.max_steps={steps}", *overrides], resume=resume)


def test_it_learns_what_is_rewarded_and_shows_it(said):
    digit = 'model.rewards=[{"type": "Regex", "name": "digit", "pattern": "^[0-9<]"}]'
    rate = "model.optimization.learning_rate=0.03"
    settings = digit, rate, "model.num_generations=16", "model.max_completion_length=2"
    summary = train(
        *settings, "trainer.eval_step=20", "trainer.save_inference_model=true", steps=20
    )
    assert summary["start"]["dev"]["reward"] < 0.3 and summary["best"]["reward"] == 1
    assert summary["completions"] == 10 * 7 * 16 and summary["intervals"]["dev"]["digit"][1] == 1
    assert curve("run", "reward")[0] < 0.2 and curve("run", "reward")[-1] > 0.7
    line = next(it for it in read_metrics(Path("run")) if it["phase"] == "train")
    logged = "digit digit_std reward_std completion_length truncated frac_reward_zero_std samples"
    assert line.keys() >= set(logged.split())
    assert [sample["reward"] for sample in line["samples"]] == [1, 0]
    reply = wenxin.load("run").generate("sky", max_new_tokens=2)
    assert (
        reply[0] in "0123456789<"
        and "From the highest score" in Path("run/report.html").read_text()
    )


@pytest.mark.parametrize(
    "settings",
    [
        [LORA, "model.beta=0.1", "model.lora.dropout=0.1"],
        ["model.beta=0.1", "model.num_iterations=3", "trainer.gradient_checkpointing=true"],
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(settings):
    settings = [*settings, "trainer.save_model_step=4", "trainer.train_log_step=3"]
    whole = train(*settings, "trainer.output_path=whole", steps=9)
    shutil.copytree("whole", "run")
    for step in steps_in("run"):
        if step > 4:
            shutil.rmtree(checkpoint("run", step))
    resumed = train(*settings, steps=9, resume=True)
    assert_same_weights(last_weights("run"), last_weights("whole"))
    assert read_metrics(Path("run")) == read_metrics(Path("whole"))
    assert (resumed["best"], resumed["completions"]) == (whole["best"], whole["completions"])


def test_the_samples_do_not_depend_on_how_they_are_batched():
    seen, runs = probe(), []
    for settings in ([], ["trainer.generation_batch_size=1", f"{DATA}.batch_size=2"]):
        accumulation = f"trainer.gradient_accumulation_steps={2 if settings else 1}"
        train(PROBE, NO_DEV, accumulation, *settings)
        runs.append(([(it.where, it.ids) for it in seen], last_weights("run")))
        seen.clear()
    assert runs[0][0] == runs[1][0] and len({str(it) for it in runs[0][0]}) > 40
    assert_same_weights(runs[0][1], runs[1][1], atol=1e-4)


@pytest.mark.skipif(native.library is None, reason="needs the compiled kernels")
@pytest.mark.parametrize(
    "settings",
    [[], [LORA], [LORA, "model.lora.dora=true"], [LORA, "model.quantization.type=wint8"]],
)
def test_the_prepacked_copy_samples_what_the_live_weights_do(settings, monkeypatch):
    seen = probe()
    train(PROBE, NO_DEV, *settings, "model.optimization.learning_rate=0.1", steps=4)
    fast, weights = [it.ids for it in seen], last_weights("run")
    seen.clear()
    monkeypatch.setattr(prepacking, "_can_prepack", lambda network: False)
    train(PROBE, NO_DEV, *settings, "model.optimization.learning_rate=0.1", steps=4)
    assert [it.ids for it in seen] == fast
    assert_same_weights(last_weights("run"), weights)


def test_a_prompt_is_computed_once_and_equal_groups_not_at_all(monkeypatch, said):
    write_rows(Path("grpo.jsonl"), [{"prompt": it * 40} for it in "ab"])
    seen, passes, forward = (
        probe(lambda it: it.ids[0] * ("a" in it.prompt[0]["content"])),
        [],
        Decoder.forward,
    )

    def counting(network, ids, *rest):
        passes.append((network.training, len(ids)))
        return forward(network, ids, *rest)

    monkeypatch.setattr(Decoder, "forward", counting)
    train(PROBE, NO_DEV, steps=1)
    prompt = len("<u:>\n<a:") + 40
    learned = sum(len(it.ids) for it in seen if "a" in it.prompt[0]["content"])
    assert passes[0] == (False, 2 * prompt) and max(size for _, size in passes[1:-1]) <= 8
    assert [size for training, size in passes if training] == [prompt - 1 + learned]
    assert "No group" not in said() and curve("run", "frac_reward_zero_std") == [0.5]


def test_equal_rewards_are_warned_of_and_change_nothing(said):
    probe(lambda _: 0.1)
    train(
        PROBE,
        NO_DEV,
        "model.num_generations=3",
        "model.optimization.weight_decay=0",
        "trainer.save_model_step=1",
    )
    assert "No group's rewards differed" in said() and curve("run", "grad_norm") == [0, 0, 0]


def test_a_kl_term_keeps_equal_groups_and_starts_from_the_loaded_adapter():
    write_rows(Path("sft.jsonl"), [{"prompt": "sky", "completion": "blue"}] * 4)
    wenxin.train("sft.json", [LORA, "trainer.output_path=sft", f"{DATA}.epoch=3"])
    probe(lambda it: len(it.text) * (it.trainer_state["global_step"] < 2))
    train(PROBE, NO_DEV, "trainer.load_parameters=sft", "model.beta=1", LORA)
    kls = curve("run", "kl")
    assert kls[0] < 1e-9 and kls[2] > 1e-4 and curve("run", "grad_norm")[2] > 1e-3


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: float("nan"), "gave nan")],
)
def test_a_failing_scorer_is_named_with_its_row_and_the_run_resumes(fault, message):
    broken = [True]

    def score(it):
        due = broken and it.trainer_state["global_step"] >= 2 and it.columns["colour"] == "green"
        return fault() if due else len(it.text)

    probe(score)
    settings = PROBE, NO_DEV, "trainer.save_model_step=2"
    with pytest.raises(UserError, match=f"grpo.jsonl:2: the scorer 'probe' {message}"):
        train(*settings, steps=4)
    broken.clear()
    assert steps_in("run") == [2] and train(*settings, steps=4, resume=True)["steps"] == 4
    train(*settings, "trainer.output_path=whole", steps=4)
    assert_same_weights(last_weights("run"), last_weights("whole"))


def test_a_scorer_sees_every_column_of_any_kind_of_row():
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    rows = [
        {"prompt": chat, "answer": ["a", "b"], "label": "positive"},
        {"question": "1+1", "answer": 2, "level": {"hard": False}},
        {"messages": [*chat, {"role": "assistant", "content": "参考"}]},
        {"问题": "你好", "答案": "好"},
        {"messages": chat, "answer": "7"},
        {"question": "2+2", "prompt": [{"role": "user", "content": "Add: 2+2"}], "answer": ["4"]},
    ]
    write_rows(Path("grpo.jsonl"), [*rows, {"prompt": "long" * 30}])
    seen = probe()
    summary = train(PROBE, NO_DEV, steps=2)
    by_line = {int(it.where.rpartition(":")[2]): it for it in seen}
    assert [by_line[line].columns for line in range(1, 7)] == rows and summary["examples"] == 6
    assert [by_line[line].reference for line in range(1, 7)] == [None, "2", "参考", "好", "7", "4"]
    assert by_line[1].prompt == by_line[3].prompt == chat


def test_an_answer_never_becomes_a_part_of_its_prompt():
    write("rows.csv", "problem,answer\n1+1,2\n")
    seen, data = probe(), f"{DATA}.data_path=rows.csv"
    with pytest.raises(UserError, match=r"rows\.csv:2: no known format"):
        train(data, NO_DEV)
    train(PROBE, data, NO_DEV, f'{DATA}.columns={{"prompt": "problem"}}', steps=1)
    assert (seen[0].prompt[0]["content"], seen[0].reference) == ("1+1", "2")


def test_a_prompt_that_begins_the_reply_is_refused():
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "In 3 steps"}]
    write_rows(Path("grpo.jsonl"), [{"prompt": turns, "solution": 42}])
    with pytest.raises(UserError, match=r"grpo\.jsonl:1: the prompt ends with a reply"):
        train()


def test_a_function_gets_the_same_from_any_form_of_a_file():
    write(
        "mine.py",
        "def is_text(completions, **_):\n    return [type(it) is str for it in completions]",
    )
    reward = 'model.rewards=[{"type": "Function", "function": "mine.py:is_text"}]'
    chat = '"[{""role"": ""user"", ""content"": ""q""}]"'
    for table, is_text in (("prompt,n\nq,1", 1), ("问题;n\nq;1", 1), (f"Prompt,n\n{chat},1", 0)):
        write("rows.csv", table)
        train(reward, NO_DEV, f"{DATA}.data_path=rows.csv", steps=1)
        assert curve("run", "reward") == [is_text]


def test_a_reply_that_one_reward_fails_on_is_neither_favored_nor_punished():
    probe(lambda it: 0.9 if it.ids[0] % 2 else None)
    train('model.rewards=[{"type": "Probe"}, {"type": "Regex", "pattern": ".*"}]', NO_DEV)
    assert curve("run", "grad_norm") == [0, 0, 0] and min(curve("run", "unscored")) > 0.1
    assert curve("run", "reward") == pytest.approx([1.9] * 3)


def test_masked_completions_leave_no_gradient_even_under_a_kl_term(here, said):
    write("model/config.json", read("model/config.json") | {"eos_token_id": 1})
    masked = "model.mask_truncated_completions=true", "model.max_completion_length=1"
    train(*masked, "model.beta=0.1", NO_DEV, steps=1)
    assert curve("run", "grad_norm") == curve("run", "kl") == [0] and "was truncated" in said()


def test_a_changed_answer_is_other_data():
    train(NO_DEV)
    write("grpo.jsonl", Path("grpo.jsonl").read_text().replace("blue", "grey"))
    with pytest.raises(UserError, match="training data"):
        train(NO_DEV, resume=True)


@pytest.mark.parametrize("family", ["moe", "vlm"])
def test_other_families_sample_from_the_policy_that_is_trained(here, family, monkeypatch):
    """At a temperature near 0, each sampled token must have a probability near 1 in training."""
    if family == "vlm":
        write_picture_tasks(here)
        write_grpo_task(here, "sft.jsonl")
    else:
        shutil.rmtree("model")
        write_experts(here / "model", MOE)
    found, loss = [], Grpo.loss

    def noting(model, outputs, batch):
        found.extend(outputs.tolist())
        return loss(model, outputs, batch)

    monkeypatch.setattr(Grpo, "loss", noting)
    train(LORA, "model.temperature=1e-4", "model.beta=0.1", steps=2)
    assert len(found) > 28 and np.min(found) > -1e-2
    probe(lambda _: 1)
    train(PROBE, LORA, steps=1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.rewards=[]", "GRPO needs a reward"),
        ("trainer.parallel.tp_size=2", "tp_size.*whole model"),
        ("trainer.parallel.pp_size=2", "pp_size.*whole model"),
        ("trainer.parallel.sharding_stage=3", "sharding_stage.*whole model"),
        (f"{DATA}.packing=true", "packing.*counts prompts"),
        ("model.max_completion_length=90", "leaves only 75"),
        ("trainer.best_metric=loss", "not one of: reward, letter, length"),
        ('trainer.scorers=[{"type": "Length"}]', "two scorers are called 'length'"),
        ('trainer.scorers=[{"type": "Length", "name": "kl"}]', "already has a 'kl'"),
    ],
)
def test_check_refuses(setting, message):
    with pytest.raises(UserError, match=message):
        wenxin.check("grpo.json", [setting])


def test_check_describes_the_prompts_and_a_saved_model_names_no_reward(said):
    assert "sky" in wenxin.check("grpo.json", ["model.epsilon=0.1"])
    assert "importance ratio is always 1" in said()
    best = train()["best"]
    assert "Regex" not in (checkpoint("run", 3) / "wenxin.json").read_text()
    assert wenxin.evaluate("grpo.json")["dev"]["reward"] == best["reward"]

"""Every layout against one process."""

from functools import partial

import pytest

from tests.feedback import write_feedback_tasks
from tests.grpo import set_up_grpo
from tests.language import write_decoder
from tests.parallel.layouts import (
    BATCH_OF_64,
    LORA,
    RECOMPUTE,
    ROUTER_LOSSES,
    assert_each_matches_one_process,
    assert_matches_one_process,
    assert_same_routing,
    layout,
    set_up,
    set_up_embedding,
    set_up_experts,
    train,
    train_alone,
)
from tests.pictures import write_picture_tasks
from tests.retrieval import assert_same_gradient, first_gradient
from tests.support import checkpoint, curve, fleetrun, read, shell, steps_in, write
from wenxin_appzoo.checkpoints.run_layout import read_metrics

pytestmark = pytest.mark.slow

SCRATCH = ["model.pretrained=null", "model.config_path=model/config.json"]
CORRECTED = [*ROUTER_LOSSES, "model.experts.correction_rate=0.01"]
TOWER = ["model.freeze_vision_tower=false"]
tied, moe = set_up, set_up_experts
untied = partial(set_up, head=True, tie_word_embeddings=False, attention_bias=True)


def judged(folder):
    set_up(folder)
    write_feedback_tasks(folder)


def taught(folder):
    set_up(folder)
    write_decoder(folder / "teacher", seed=1)


TEACHER = ["model.teacher.path=teacher", "model.teacher.top_k=8"]
images = write_picture_tasks  # Of rows with and without, so that a rank often has none.
EMBEDDER = set_up_embedding, "embedding.json", BATCH_OF_64
ON_A_DECODER = partial(set_up_embedding, write_model=write_decoder), *EMBEDDER[1:]
CASES = {
    "dp 2": (
        layout(2),
        [
            (tied, "sft.json", []),
            (tied, "pretrain.json", SCRATCH),
            (moe, "sft.json", CORRECTED),
            (set_up_grpo, "grpo.json", [*LORA, "model.beta=0.1", "model.num_iterations=2"]),
            EMBEDDER,
        ],
    ),
    "stage 1": (layout(2, sharding_stage=1), [(tied, "sft.json", [])]),
    "stage 2": (
        layout(2, sharding_stage=2),
        [
            (tied, "sft.json", []),
            (tied, "dpo.json", [*LORA, *RECOMPUTE]),
            (tied, "pretrain.json", []),
            (moe, "pretrain.json", [*ROUTER_LOSSES, *SCRATCH]),
            (images, "sft.json", TOWER),
            (set_up_grpo, "grpo.json", ["model.beta=0.1"]),
            EMBEDDER,
        ],
    ),
    "stage 3": (
        layout(2, sharding_stage=3),
        [
            (untied, "dpo.json", [*LORA, *RECOMPUTE]),
            (untied, "pretrain.json", SCRATCH),
            (moe, "sft.json", [*CORRECTED, *RECOMPUTE]),
            (moe, "dpo.json", [*ROUTER_LOSSES, *LORA]),
            (images, "sft.json", TOWER),
            (images, "dpo.json", [*LORA, *RECOMPUTE]),
            (judged, "reward.json", []),
            (taught, "sft.json", [*TEACHER, *RECOMPUTE]),
            EMBEDDER,
        ],
    ),
    "tp 2": (
        layout(tp_size=2),
        [
            (untied, "sft.json", [*LORA, *RECOMPUTE]),
            (moe, "dpo.json", [*ROUTER_LOSSES, *LORA, *RECOMPUTE]),
            ON_A_DECODER,
            (judged, "reward.json", LORA),
        ],
    ),
    "pp 2": (layout(pp_size=2), [(tied, "sft.json", []), (taught, "sft.json", [*TEACHER, *LORA])]),
    "pp 4": (layout(pp_size=4, pp_partition_method="uniform"), [(tied, "dpo.json", LORA)]),
    "dp 2 x pp 2": (layout(2, pp_size=2), [(tied, "sft.json", [])]),
    "tp 2 x pp 2": (
        layout(tp_size=2, pp_size=2),
        [
            (tied, "sft.json", []),
            (tied, "pretrain.json", SCRATCH),
            (moe, "sft.json", CORRECTED),
            (images, "sft.json", []),
            (judged, "kto.json", LORA),
            (images, "sft.json", TOWER),
        ],
    ),
    "stage 1 x tp 2": (layout(2, sharding_stage=1, tp_size=2), [(untied, "dpo.json", [])]),
    "stage 1 x pp 2": (
        layout(2, sharding_stage=1, pp_size=2),
        [(tied, "pretrain.json", []), (moe, "sft.json", [*ROUTER_LOSSES, *LORA])],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_a_layout_matches_one_process(here, name):
    ranks_and_layout, cases = CASES[name]
    folders = assert_each_matches_one_process(ranks_and_layout, cases)
    for folder, (model, _, _) in zip(folders, cases, strict=True):
        if model is moe:
            assert_same_routing(folder / "run", folder / "single")
        for key in ("samples", "reward", "completion_length") if model is set_up_grpo else ():
            assert logged(folder / "run", key) == logged(folder / "single", key) != []
        if model is set_up_embedding and name == "dp 2":
            assert_gradient_is_that_of_one_batch(folder)


def logged(run, key):
    return [line[key] for line in read_metrics(run) if key in line]


def test_a_scorer_that_fails_on_one_rank_stops_both(here):
    set_up_grpo(here)
    write("mine.py", "def picky(colour, **_):\n    return [1 / (it != 'red') for it in colour]\n")
    reward = 'model.rewards=[{"type": "Function", "function": "mine.py:picky"}]'
    assert fleetrun(
        2, "grpo.json", reward, "dataset_reader.dev_reader=null", check=False
    ).returncode
    assert "grpo.jsonl:7: the scorer 'picky' raised" in (here / "log/workerlog.0").read_text()


def assert_gradient_is_that_of_one_batch(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        whole = "dataset_reader.train_reader.config.batch_size=64", "trainer.output_path=whole"
        train("embedding.json", 1, *whole, "trainer.max_steps=1")
        assert_same_gradient(first_gradient("run"), first_gradient("whole"))


@pytest.mark.long
def test_a_run_under_stage_3_goes_on_under_any_layout(here):
    set_up(here)
    train_alone("sft.json")
    train("sft.json", *layout(2, sharding_stage=3))
    assert_matches_one_process()
    start = f"trainer.load_checkpoint={checkpoint('run', 5)}"
    for name, other in {
        "alone": layout(),
        "piped": layout(pp_size=2),
        "same": layout(2, sharding_stage=3, offload_optimizer=True),
    }.items():
        train("sft.json", *other, start, f"trainer.output_path={name}")
        assert_matches_one_process(name, start=5)


def test_one_script_trains_scores_predicts_and_saves_on_a_signal_however_slowly(here):
    set_up(here)
    write(
        "job.py",
        """
import os, signal, time
import wenxin_appzoo as wenxin
from wenxin_appzoo.api import infer
from wenxin_appzoo.training import saving

split = ["trainer.parallel.tp_size=2", "trainer.max_steps=3"]
trained = wenxin.train("sft.json", split)
assert wenxin.evaluate("sft.json", split)["dev"] == trained["dev"]
infer("sft.json", ["inference.generation.max_new_tokens=2"])

@wenxin.register
class Signalled(wenxin.Trainer):
    def update(self, *arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return super().update(*arguments)

describe = saving.write_description
saving.write_description = lambda *arguments: (time.sleep(8), describe(*arguments))
wenxin.train("sft.json", [*split, "trainer.type=Signalled", "trainer.output_path=stopped"])
""",
    )
    done = shell("fleetrun", "--nproc_per_node", 2, "job.py", check=False, timeout=240)
    assert "Stopped and saved after step 1" in done.stdout + done.stderr
    assert (len(curve("run")), len(read("replies.jsonl")), steps_in("stopped")) == (3, 7, [1])

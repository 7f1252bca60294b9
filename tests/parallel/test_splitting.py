"""Tensor and pipeline parallelism, and stage 3. The other layouts are in test_layouts.py."""

import shutil
from pathlib import Path

import pytest

import wenxin_appzoo as wenxin
from tests.language import FACTS
from tests.parallel.layouts import (
    assert_matches_one_process,
    layout,
    set_up,
    set_up_experts,
    train,
    train_alone,
)
from tests.resuming import watched
from tests.support import TASKS, checkpoint, curve, fleetrun, read, shell
from wenxin_appzoo.api import check, infer
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference.streaming import CHUNK_ROWS
from wenxin_appzoo.parallel.partition import cut_points

PARALLEL = "trainer.parallel"


@pytest.mark.slow
def test_a_run_under_tp_exports_and_goes_on_under_pp_and_alone(here):
    set_up(here)
    train_alone("sft.json")
    train("sft.json", *layout(tp_size=2), "trainer.save_inference_model=true")
    assert_matches_one_process()
    replies = [
        wenxin.load(model).generate(list(FACTS), max_new_tokens=4)
        for model in (checkpoint("single", 10), "run/save_inference_model/inference_step_10")
    ]
    assert replies[0] == replies[1]
    scores = wenxin.evaluate("sft.json", [f"{PARALLEL}.tp_size=2"])
    assert scores["dev"]["loss"] == pytest.approx(curve("single", "loss", "dev")[-1], rel=1e-4)

    start = f"trainer.load_checkpoint={checkpoint('run', 5)}"
    for name, other in {
        "piped": layout(pp_size=2),
        "alone": layout(offload_optimizer=True),
    }.items():
        train("sft.json", *other, start, f"trainer.output_path={name}")
        assert_matches_one_process(name, start=5)

    pieces = sorted(checkpoint("run", 10).glob("*-rank1.safetensors"))
    assert len(pieces) == 2
    for piece in pieces:
        whole = piece.read_bytes()
        piece.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(UserError, match=f"{piece.name} has changed"):
            wenxin.train("sft.json", [f"trainer.load_checkpoint={piece.parent}"])
        piece.write_bytes(whole)


@pytest.mark.slow
def test_an_encoder_under_stage_3_and_its_prediction_on_three_ranks(task):
    settings = ["trainer.max_steps=4", "model.optimization.epsilon=1e-4"]
    alone = ["trainer.gradient_accumulation_steps=2", "trainer.output_path=single"]
    wenxin.train(task, [*settings, *alone])
    fleetrun(2, task, *settings, f"{PARALLEL}.sharding_stage=3")
    for key in ("loss", "grad_norm"):
        assert curve("run", key) == pytest.approx(curve("single", key), rel=1e-4)

    expected = read(infer(task, ["trainer.output_path=single"]))
    script = TASKS / "text_classification/run_infer.py"
    three = "inference.output_path=three.jsonl"
    with watched(1, chunk=CHUNK_ROWS), pytest.raises(KeyboardInterrupt):
        infer(task, [three])
    done = shell("fleetrun", "--nproc_per_node", 3, script, task, three, "--resume")
    assert "3 of 7 rows are predicted" in done.stdout + done.stderr
    assert Path("three.jsonl").read_bytes() == infer(task).read_bytes()
    assert [row["probabilities"][0] for row in read("three.jsonl")] == pytest.approx(
        [row["probabilities"][0] for row in expected], abs=1e-5
    )


@pytest.mark.parametrize(
    "config, settings, reason",
    [
        ("sft.json", ["tp_size=4"], r"tp_size: 4 does not divide .*key_value_heads, 2.*: 1, 2\."),
        ("sft.json", ["pp_size=6"], "only 5 layers"),
        ("sft.json", ["pp_size=2", "pp_partition_method=type:llama"], "matches none of"),
        ("sft.json", ["pp_size=2", "pp_partition_method=type:("], "no regular expression"),
        ("sft.json", ["pp_size=2", "sharding_stage=3"], "do not combine with pp_size"),
        ("sft.json", ["cp_size=3"], r"cp_size: 3 ranks cannot share the model's .*: 1, 2, 4\."),
        ("sft.json", ["cp_size=4", "tp_size=2"], r"each TP rank's 2 attention heads .*: 1, 2\."),
        ("task.json", ["cp_size=2"], "an encoder takes only"),
        ("task.json", ["tp_size=2"], "an encoder takes only"),
    ],
)
def test_what_cannot_work_is_refused_without_weights(
    task, language_tasks, config, settings, reason
):
    source = read(config)["model"]["pretrained"]
    shutil.copytree(source, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match=reason):
        check(config, ["model.pretrained=bare", *(f"{PARALLEL}.{each}" for each in settings)])


def test_experts_are_dealt_out_evenly_or_not_at_all(here, said):
    set_up_experts(here)
    reason = "3 does not divide the model's 8 experts. These do: 1, 2, 4, 8"
    with pytest.raises(UserError, match=f"expert_model_parallel_size: {reason}"):
        check("sft.json", [f"{PARALLEL}.expert_model_parallel_size=3"])
    check("sft.json", [f"{PARALLEL}.ep_size=3", f"{PARALLEL}.strict=false"])
    assert reason in said()


@pytest.mark.parametrize(
    "settings, reason",
    [
        (["sequence_parallel=true"], "sequence_parallel: tp_size is 1"),
        (["ep_size=2", "strict=false"], "ep_size: the model has no experts"),
        (["cp_size=2", "strict=false"], "cp_size: it needs a multiple of 2 ranks, and there are 1"),
    ],
)
def test_a_key_that_cannot_take_effect_is_reported(language_tasks, said, settings, reason):
    wenxin.train("sft.json", ["trainer.max_steps=1", *(f"{PARALLEL}.{it}" for it in settings)])
    assert reason in said()


@pytest.mark.parametrize(
    "settings, reason",
    [
        (["tp_size=2", "pp_size=2"], "tp_size 2 x pp_size 2 needs 4 ranks, but 1 process"),
        (["cp_size=2"], "cp_size 2 needs 2 ranks, .* `wenxin plan --devices 1`"),
        (["ep_size=2"], "ep_size: 2 does not divide the 1 rank.* Launch 2 ranks, or use 1"),
    ],
)
def test_a_layout_must_fit_the_launch(language_tasks, settings, reason):
    with pytest.raises(UserError, match=reason):
        wenxin.train("sft.json", [f"{PARALLEL}.{each}" for each in settings])
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "method, stages, cuts",
    [
        ("uniform", 4, [0, 3, 5, 7, 9]),
        ("parameters", 2, [0, 4, 9]),
        ("parameters", 3, [0, 1, 8, 9]),
        ("type:transformer", 3, [0, 3, 5, 9]),
        ("TYPE:^(embedding|head)$", 2, [0, 8, 9]),
    ],
)
def test_where_a_pipeline_cuts(method, stages, cuts):
    assert cut_points(method, [600, *[100] * 6, 1, 600], stages) == cuts

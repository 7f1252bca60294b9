"""Sequence, context and expert parallelism against one process."""

from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.parallel.layouts import (
    LORA,
    RECOMPUTE,
    ROUTER_LOSSES,
    assert_matches_one_process,
    assert_same_routing,
    layout,
    set_up,
    set_up_experts,
    train,
    train_alone,
    train_in_one_job,
)
from tests.pictures import write_picture_tasks
from tests.support import checkpoint, fleetrun, read, write

pytestmark = [pytest.mark.slow, pytest.mark.long]

CORRECTED = [*ROUTER_LOSSES, "model.experts.correction_rate=0.01"]
PACKED = [f"dataset_reader.train_reader.config.{it}" for it in ("packing=true", "max_seq_len=64")]
WINDOW = {"model_type": "mistral", "sliding_window": 5}
SP = {"tp_size": 2, "sequence_parallel": True}


def lopsided(folder):
    """Every token picks two of the first four experts, so that the other rank gets none."""
    set_up_experts(folder)
    weights = load_file(path := folder / "model/model.safetensors")
    for name in (name for name in weights if "correction" in name):
        weights[name][..., :4] += 2
    save_file(weights, path)


RUNS = {
    "dense": (set_up, "sft.json", []),
    "biased": (
        partial(set_up, head=True, tie_word_embeddings=False, attention_bias=True),
        "dpo.json",
        RECOMPUTE,
    ),
    "windowed": (partial(set_up, **WINDOW), "sft.json", [*PACKED, *LORA]),
    "experts": (set_up_experts, "sft.json", CORRECTED),
    "adapted experts": (set_up_experts, "dpo.json", [*ROUTER_LOSSES, *LORA, *RECOMPUTE]),
    "lopsided": (lopsided, "sft.json", [*PACKED, *ROUTER_LOSSES, *RECOMPUTE]),
    "quantized experts": (
        set_up_experts,
        "sft.json",
        [*LORA, "model.lora.dora=true", "model.quantization.type=wint8"],
    ),
    "images": (
        write_picture_tasks,
        "sft.json",
        [*ROUTER_LOSSES, "model.freeze_vision_tower=false"],
    ),
    "adapted images": (write_picture_tasks, "sft.json", [*LORA, *RECOMPUTE]),
}
# The layouts of a job have the same `tp_size` and `pp_size`.
JOBS = {
    "tp 2": [
        (layout(**SP), ["dense", "biased", "windowed", "experts", "adapted images"]),
        (layout(tp_size=2, ep_size=2), ["experts", "lopsided", "quantized experts", "images"]),
    ],
    "2 ranks": [
        (layout(cp_size=2), ["dense", "biased", "windowed", "adapted experts", "images"]),
        (layout(2, ep_size=2), ["adapted experts", "lopsided", "images"]),
    ],
    "4 ranks": [
        (layout(cp_size=4), ["dense"]),  # More than the KV heads.
        (layout(2, cp_size=2, ep_size=4), ["adapted experts"]),
    ],
    "tp 2 x 2": [
        (layout(cp_size=2, **SP), ["experts"]),
        (layout(2, tp_size=2, ep_size=2, sharding_stage=1), ["experts"]),
    ],
    "tp 2 x pp 2": [
        (layout(pp_size=2, **SP), ["dense"]),
        (layout(tp_size=2, pp_size=2, ep_size=2), ["adapted experts", "adapted images"]),
    ],
    "pp 2 x 2": [(layout(pp_size=2, cp_size=2, ep_size=2), ["lopsided"])],
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The folder in which one process has made the run of that name."""
    folders = {}

    def find(name):
        if name not in folders:
            prepare, config, settings = RUNS[name]
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder := tmp_path_factory.mktemp("alone"))
                prepare(folder)
                train_alone(config, *settings)
            folders[name] = folder
        return folders[name]

    return find


@pytest.mark.parametrize("job", JOBS)
def test_a_layout_matches_one_process(here, alone, monkeypatch, job):
    cases = [(split, name) for (_, *split), names in JOBS[job] for name in names]
    runs = [
        (alone(name), RUNS[name][1], [*split, *RUNS[name][2], f"trainer.output_path={here}/{i}"])
        for i, (split, name) in enumerate(cases)
    ]
    train_in_one_job(JOBS[job][0][0][0], runs)
    for i, (split, name) in enumerate(cases):
        monkeypatch.chdir(alone(name))
        print(name, split)
        assert_matches_one_process(here / str(i))
        if ROUTER_LOSSES[0] in RUNS[name][2]:
            assert_same_routing(here / str(i), "single")
        if name == "lopsided":
            loads = read(here / str(i) / "summary.json")["dev"]["expert_loads"]
            assert not np.array(list(loads.values()))[:, 4:].any()


def test_checkpoints_move_between_these_layouts_and_the_others(here, alone, monkeypatch):
    monkeypatch.chdir(folder := alone("experts"))

    def going_on(source, name):
        start = f"trainer.load_checkpoint={checkpoint(source, 5)}"
        return *CORRECTED, start, f"trainer.output_path={here / name}"

    (ranks, *spread), (_, *split) = layout(tp_size=2, ep_size=2), layout(tp_size=2)
    train_in_one_job(
        ranks,
        [
            (folder, "sft.json", [*spread, *CORRECTED, f"trainer.output_path={here}/spread"]),
            (folder, "sft.json", [*split, *CORRECTED, f"trainer.output_path={here}/split"]),
            (folder, "sft.json", [*split, *going_on(here / "spread", "to split")]),
            (folder, "sft.json", [*spread, *going_on(here / "split", "to spread")]),
        ],
    )
    (_, *cp), (_, *dp) = layout(cp_size=2, ep_size=2), layout(2, strict=False, cp_size=2)
    train_in_one_job(
        ranks,
        [
            (folder, "sft.json", [*cp, *going_on(here / "split", "to cp")]),
            # As for ERNIEKit's key, in a run that began while it was ignored.
            (folder, "sft.json", [*dp, *going_on(here / "spread", "to dp")]),
        ],
    )
    train("sft.json", *layout(), *going_on(here / "spread", "to one"))
    for name in ("to split", "to spread", "to cp", "to dp", "to one"):
        assert_matches_one_process(here / name, start=5)


def test_replicas_that_share_experts_refuse_a_model_that_calls_its_network_twice(here):
    set_up_experts(here)
    write(
        "twice.py",
        """
import wenxin_appzoo as wenxin

@wenxin.register
class Twice(wenxin.Model.by_name("Sft")):
    def run(self, batch):
        return super().run(batch) + super().run(batch)
""",
    )
    own = 'imports=["twice"]', "model.type=Twice", "trainer.parallel.ep_size=2"
    assert fleetrun(2, "sft.json", *own, check=False).returncode
    assert "calls its network twice" in (here / "log/workerlog.0").read_text()

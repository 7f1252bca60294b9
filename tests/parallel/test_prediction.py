"""`infer` and `eval` under tensor parallelism, against one process."""

from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.experts import write_experts
from tests.language import DECODER, FACTS, write_decoder, write_rows
from tests.parallel.layouts import LORA, SETTINGS, layout, set_up, set_up_experts, train_alone
from tests.pictures import write_picture_tasks
from tests.quantization.support import DENSE, quantize
from tests.resuming import watched
from tests.retrieval import groups, retrieval_config
from tests.support import ROOT, read, shell, store_as, write
from wenxin_appzoo.api import check, infer
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference.streaming import CHUNK_ROWS

JOB = Path(__file__).with_name("predicting.py")
TP = "trainer.parallel.tp_size=2"
SAMPLED = ["temperature=1.5", "top_p=0.95", "repetition_penalty=1.2"]


def case(model, *settings, data="sft.jsonl", generation=()):
    """A config that only predicts, and its overrides."""
    reader = {"config": {"data_path": data, "batch_size": 2}}
    inference = {"inference_model_path": str(model), "thread_num": 1}
    config = {"dataset_reader": {"predict_reader": reader}, "inference": inference}
    if generation is not None:
        settings += tuple(f"inference.generation.{it}" for it in ("max_new_tokens=8", *generation))
    return config, [TP, *settings]


def alone(config, overrides):
    return read(infer(config, [*overrides, "inference.output_path=alone.jsonl"]))


def write_models(here, capsys):
    """The cases that must equal one process."""
    (here / "seeing").mkdir()
    write_picture_tasks(here / "seeing")
    set_up(here)
    base, short = store_as(write_decoder(here / "base"), "bfloat16"), "trainer.max_steps=3"
    wenxin.train("sft.json", [*LORA, short, f"model.pretrained={base}", "trainer.output_path=lora"])
    wenxin.train("dpo.json", ["model.type=Reward", short, "trainer.output_path=reward"])
    pairs = write_rows("pairs.jsonl", groups(8))
    wenxin.train(retrieval_config("Embedding", here / "model", pairs, run="vectors"))
    write("texts.txt", "\n".join(FACTS))
    wide = write_experts(here / "wide", DENSE, std=0.08)
    quantize(capsys, wide, "fp8", "--data", "sft.jsonl", "--max-loss", "100", to="fp8")
    odd = write_experts(here / "odd", DECODER, vocab_size=259, tie_word_embeddings=False)
    return {
        "greedy": case("model"),
        "seeded": case("model", generation=[*SAMPLED, "seed=3"]),
        "drafted": case("model", generation=["prompt_lookup_num_tokens=4"]),
        "whole head": case(odd, generation=[*SAMPLED, "seed=3"]),
        "adapter": case("lora"),
        "experts": case(write_experts(here / "experts")),
        "images": case("seeing/model", data="seeing/sft.jsonl"),
        "rounded": case(wide, "inference.quantization=wint4"),
        "fp8": case("fp8", generation=["max_new_tokens=1"]),
        "reward": case("reward", generation=None),
        "vectors": case("vectors", data="texts.txt", generation=None),
        "graph": case(wenxin.export("lora", "graph", "paddle"), "inference.runtime=graph"),
        "three": case("model", "trainer.parallel.tp_size=3"),
        "resumed": case("model", generation=[*SAMPLED, "seed=4"]),
    }


@pytest.mark.slow
@pytest.mark.long
def test_two_replicas_of_two_ranks_predict_as_one_process(here, capsys):
    cases, (ranks, *split) = write_models(here, capsys), layout(tp_size=2, pp_size=2)
    cases["trained"] = "sft.json", [*split, "inference.generation.max_new_tokens=8"]
    config, overrides = cases["resumed"]
    with watched(1, chunk=CHUNK_ROWS), pytest.raises(KeyboardInterrupt):
        infer(config, [*overrides, "inference.output_path=resumed.jsonl"])
    write("cases.json", cases | {"unseeded": case("model", generation=SAMPLED)})
    launch = "fleetrun", "--nproc_per_node", ranks, "--log_dir", "log"
    shell(*launch, JOB, *SETTINGS, "trainer.max_steps=2", *split, PYTHONPATH=str(ROOT))

    for name, each in cases.items():
        ours, expected = read(f"{name}.jsonl"), alone(*each)
        assert len({str(row) for row in expected}) > 1, name
        if key := {"reward": "score", "vectors": "embedding"}.get(name):
            ours, expected = ([row[key] for row in rows] for rows in (ours, expected))
            np.testing.assert_allclose(ours, expected, atol=1e-5)
        else:
            assert ours == expected, name
    for name in ("greedy", "experts", "trained", "unseeded"):
        noted = [read(f"{name}.{rank}.json") for rank in range(ranks)]
        assert (noted[0], noted[2]) == (noted[1], noted[3])
        assert [len(it["predictions"]) for it in noted] == [4, 4, 3, 3]
        assert 0.5 < noted[0]["share"] < 0.52
    assert read("greedy.0.json")["token_bytes"] * 2 == read("three.0.json")["token_bytes"]
    assert sum(len(read(f"resumed.{rank}.json")["predictions"]) for rank in (0, 2)) == 5
    log = Path("log/workerlog.0").read_text()
    assert log.count("2 ranks split the weights and the KV cache, in 2 replica") == len(cases) - 1
    assert "tp_size: a static graph cannot be split" in log and "tp_size: 3 does not divide" in log


def test_one_process_says_that_it_holds_the_whole_model(language_tasks, decoder, said):
    assert len(alone(*case(decoder))) == len(FACTS)
    assert "holds the whole model, despite trainer.parallel.tp_size: 1 process" in said()


SCORING = [
    'imports=["checksum.py"]',
    'trainer.scorers=[{"type": "Checksum"}]',
    "trainer.generation.max_new_tokens=8",
    "trainer.generation.temperature=1",
    "dataset_reader.dev_reader.config.data_path=sft.jsonl",
]
CHECKSUM = """
import wenxin_appzoo as wenxin

@wenxin.register
class Checksum(wenxin.Scorer):
    def score(self, completion):
        return sum(completion.ids)
"""
EVALUATE = """
import os
import wenxin_appzoo as wenxin
from tests.support import write

for number, split in enumerate({0}):
    scores = wenxin.evaluate("sft.json", ["trainer.output_path=single", *split, *{1}])
    write(f"{{number}}.{{os.environ['PADDLE_TRAINER_ID']}}.json", scores["dev"])
"""


@pytest.mark.slow
def test_eval_scores_replies_under_tp_sp_and_ep(here, own_classes):
    write("checksum.py", CHECKSUM)
    set_up_experts(here)
    train_alone("sft.json", "trainer.max_steps=3")
    keys = {}, {"sequence_parallel": True}, {"ep_size": 2}
    splits = [layout(tp_size=2, **it)[1:] for it in keys]
    script = write("job.py", EVALUATE.format(splits, SCORING))
    shell("fleetrun", "--nproc_per_node", 2, "--log_dir", "log", script, PYTHONPATH=str(ROOT))
    expected = wenxin.evaluate("sft.json", ["trainer.output_path=single", *SCORING])["dev"]
    assert expected["checksum"] > 0
    for scores in (read(f"{n}.{rank}.json") for n in range(len(splits)) for rank in (0, 1)):
        for key in ("loss", "checksum", "truncated"):
            assert scores[key] == pytest.approx(expected[key], rel=1e-5), key


def test_replicas_that_share_experts_cannot_generate(here):
    set_up_experts(here)
    with pytest.raises(UserError, match=r"ep_size: trainer\.scorers generates.*divides it"):
        check(
            "sft.json", ['trainer.scorers=[{"type": "Length"}]', TP, "trainer.parallel.ep_size=4"]
        )

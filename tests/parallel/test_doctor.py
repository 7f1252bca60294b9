"""`fleetrun wenxin doctor CONFIG`, and the shrunken copies that it trains."""

import re
from pathlib import Path

import pytest

import wenxin_appzoo as wenxin
from tests.erniekit import CONFIGS
from tests.experts import MOE, VL
from tests.language import DECODER
from tests.parallel.layouts import LORA, RECOMPUTE
from tests.support import ENCODER, ROOT, curve, shell, write
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.config import load_config
from wenxin_appzoo.doctor.shrinking import write_copy
from wenxin_appzoo.networks.families import network_from

# Far too large to be built.
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 54, "head_dim": 8}
DENSE = DECODER | LARGE | {"vocab_size": 100_001, "tie_word_embeddings": False}
SPARSE = MOE | LARGE | {"vocab_size": 100_000, "moe_layer_start_index": 3}
SPARSE |= {"moe_intermediate_size": 3584}
PARALLEL = "trainer.parallel"
JOB = """
from contextlib import redirect_stderr, redirect_stdout
from os import environ
from wenxin_appzoo.cli import main

for name, words in {}.items():
    with open(f"{{name}}.{{environ['PADDLE_TRAINER_ID']}}.txt", "w") as file:
        with redirect_stdout(file), redirect_stderr(file):
            print("status", main(["doctor", *words]))
"""
FAULTY = """
import os
import wenxin_appzoo as wenxin

@wenxin.register
class Faulty(wenxin.Trainer):
    def prepare(self, checkpoint):
        super().prepare(checkpoint)
        if os.environ["PADDLE_TRAINER_ID"] == "1":
            self.model.network.blocks[-1].mlp_norm.weight.register_hook(lambda dy: FACTOR * dy)
"""


def task(name, network, kind="Sft", **reader):
    """A config whose model has only its `config.json`, and whose data does not exist."""
    write(f"{name}/config.json", network)
    readers = {"train_reader": {"config": {"data_path": "absent.jsonl", **reader}}}
    model, trainer = {"type": kind, "pretrained": name}, {"thread_num": 1}
    return str(
        write(f"{name}.json", {"dataset_reader": readers, "model": model, "trainer": trainer})
    )


def bandwidths(output):
    lines = re.findall(
        r"^  (\w+) +([\w-]+) +(\S+) GB/s among ranks (\d+, \d+)", output, re.MULTILINE
    )
    assert all(float(speed) > 0 for _, _, speed, _ in lines)
    return {name: (kind, ranks) for name, kind, _, ranks in lines}


@pytest.mark.slow
@pytest.mark.long
def test_sound_layouts_pass_and_one_that_cannot_work_is_refused(here):
    dense, tp = task("dense", DENSE, packing=True), f"{PARALLEL}.tp_size=2"
    sparse = task("sparse", SPARSE | {"head_dim": 32}, "Dpo")
    cases = {
        "dense": [dense, tp, *RECOMPUTE],
        "yaml": [str(CONFIGS / "moe_sft.yaml"), "model_name_or_path=sparse"],
        "quantized": [sparse, tp, *LORA, "model.quantization.type=wint4"],
        "images": [task("images", VL), tp, f"{PARALLEL}.ep_size=2"],
        "launch": [dense, tp, f"{PARALLEL}.pp_size=2"],
        "heads": [task("heads", DENSE | {"num_key_value_heads": 1}), tp],
    }
    shell("fleetrun", "--nproc_per_node", 2, "--log_dir", "log", write("job.py", JOB.format(cases)))
    said = {name: Path(f"{name}.0.txt").read_text() for name in cases}
    for name in ("dense", "yaml", "quantized", "images"):
        print(said[name])
        assert said[name].endswith("No check failed.\nstatus 0\n")
        errors = re.findall(r"passed .*: (\S+) from one process; 0.001 is allowed", said[name])
        assert len(errors) == 2 and max(map(float, errors)) < 1e-4
    assert "Layout: dp_size 1, tp_size 2, ep_size 2, sequence_parallel, on 2" in said["yaml"]
    kinds = {"world": "all-reduce", "tensor": "all-reduce"}
    assert bandwidths(said["dense"]) == {name: (kind, "0, 1") for name, kind in kinds.items()}
    kinds |= {"tokens": "all-gather", "experts": "all-to-all"}
    assert bandwidths(said["yaml"]) == {name: (kind, "0, 1") for name, kind in kinds.items()}
    assert re.search("needs 4 ranks, but 2.*status 2", said["launch"], re.DOTALL)
    assert re.search("2 does not divide .*key_value_heads.*status 2", said["heads"], re.DOTALL)
    assert Path("quantized.1.txt").read_text() == "status 0\n"
    assert not Path("output").exists()


@pytest.mark.slow
def test_a_wrong_gradient_on_one_rank_fails(here):
    write("faulty.py", f"FACTOR = 30{FAULTY}")
    settings = f"{PARALLEL}.pp_size=2", 'imports=["faulty.py"]', "trainer.type=Faulty"
    launch = "fleetrun", "--nproc_per_node", 2, "--log_dir", "log"
    words = "wenxin", "doctor", task("dense", DENSE), *settings
    done = shell(*launch, *words, check=False, PYTHONPATH=str(ROOT))
    output = Path("log/workerlog.0").read_text()
    print(output)
    assert done.returncode and "Failed: " in done.stdout
    assert re.search(r"failed +Each tensor's .* in network.blocks.3.mlp_norm.weight", output)
    assert re.search(
        r"failed +Gradient norm in fp32: .* at update 1\.\s+Even alone, rank\(s\) \[1\]", output
    )
    assert bandwidths(output)["stages"] == ("send", "0, 1")


@pytest.mark.parametrize(
    "kind", [name for name in MODELS.built_ins if MODELS.options_of(name).needs_weights]
)
def test_every_tasks_copy_trains(here, kind, said):
    is_decoder = "decoder" in MODELS.options_of(kind).network_kind
    config = task("model", DENSE if is_decoder else ENCODER | LARGE, kind)
    rewards = ['model.rewards=[{"type": "Length"}]'] * (kind == "Grpo")
    (here / "copy").mkdir()
    copy = write_copy(load_config(config, rewards, "doctor"), here / "copy")
    assert copy["model"]["type"] == kind or "Sft stands in" in said()
    settings = "max_steps=1", "train_log_step=1", "save_inference_model=false"
    wenxin.train(copy, [f"trainer.{it}" for it in settings])
    assert curve("copy/run", "grad_norm")[0] > 1e-3


QWEN3 = {"model_type": "qwen3_moe", "decoder_sparse_step": 5, "mlp_only_layers": [4]}


@pytest.mark.parametrize(
    "stated",
    [
        SPARSE,
        DENSE | QWEN3,
        DENSE | {"model_type": "gemma3_text"},
        DENSE | {"model_type": "qwen2", "head_dim": None, "eos_token_id": [100_000, 7]},
        VL,
    ],
    ids=lambda it: it["model_type"],
)
def test_a_shrunken_decoder_keeps_each_kind_of_block(stated):
    def kinds(network):
        blocks = map(network.block, range(network.num_hidden_layers))
        return {(it.window, it.rope, it.qkv.widths, it.mixture is None) for it in blocks}

    whole = network_from(stated, Path("config.json"))
    small = network_from(whole.shrunk(2, 32, 257), Path("config.json"))
    assert (type(small), small.num_hidden_layers, small.vocab_size) == (type(whole), 2, 257)
    assert (kinds(small), small.output_weight) == (kinds(whole), whole.output_weight)
    experts = [{(it.down.experts, it.active) for it in each.experts} for each in (small, whole)]
    assert experts[0] == experts[1]
    assert sum(it.size for it in small.params.values()) < 5e6


def test_a_shrunken_encoder_keeps_its_two_stacks():
    stacks = {"num_sharing_layers": 48, "branch_hidden_size": 768, "branch_num_attention_heads": 12}
    whole = network_from(ENCODER | LARGE | stacks, Path("config.json"))
    small = network_from(whole.shrunk(3, 32, 256), Path("config.json"))
    assert (small.num_sharing_layers, small.num_hidden_layers) == (1, 3)
    assert sum(it.size for it in small.params.values()) < 1e6

"""The resident memory of exports and conversions. benchmarks/export_memory.py has a real model."""

import json
import sys
from weakref import WeakSet

import numpy as np
import pytest
from safetensors.numpy import save_file

import wenxin_appzoo as wenxin
from tests.converting import bits, command
from tests.forking import forked
from tests.language import write_decoder, write_language_tasks
from tests.parallel.layouts import train_in_one_job
from tests.quantization.support import SPARSE, quantize, set_up
from tests.support import checkpoint, read, write
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.checkpoints.pieces import Part, file_of_rank, write_index
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.networks.families import read_network_config

ONE_STEP = ["trainer.max_steps=1", "dataset_reader.dev_reader=null"]
LARGE = {"vocab_size": 1 << 15, "hidden_size": 384, "intermediate_size": 768, "head_dim": 96}
LARGE |= {"num_hidden_layers": 12}
TABLE = 4 * LARGE["vocab_size"] * LARGE["hidden_size"]  # 50 MB. The blocks have 64, the head 50.
BESIDE = 35e6  # Rows in transit, activations and the heap's holes take 25 to 29 MB.
# The first commands, on the tiny model, load all that the others need.
PROGRAM = """
import json, re, sys
from wenxin_appzoo.cli import main

def held(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

tiny, large = json.loads(sys.argv[1])
assert not any(map(main, tiny))
before = held("VmRSS")
for command in large:
    assert main(command) == 0
    print("added", held("VmHWM") - before, *command)
"""


def enlarged(run):
    """Its checkpoint becomes that of a larger model, as two ranks of ZeRO-3 write it."""
    folder, rng = checkpoint(run, 1), np.random.default_rng(0)
    network = read_network_config(write(path := folder / "config.json", read(path) | LARGE))
    files, parts = ({}, {}), ({}, {})
    for name, spec in network.params.items():
        halves = (rng.random((2, spec.size // 2), np.float32) - 0.5) / 10
        for rank, half in enumerate(halves):
            files[rank][name] = half
            parts[rank][name] = Part(spec.shape, None, [[rank * len(half), (rank + 1) * len(half)]])
    for rank, arrays in enumerate(files):
        save_file(arrays, folder / file_of_rank("model.safetensors", rank))
    write_index(folder / "model.safetensors", parts)
    (folder / "model.safetensors").unlink()
    accept_changes(folder)


def commands(run, adapter, qat):
    return [
        ["export", run, "--to", f"{run}.hf"],
        ["export", run, "--to", f"{run}.gguf", "--format", "gguf", "--dtype", "fp32"],
        ["export", adapter, "--to", f"{run}.merged", "--dtype", "bf16"],
        ["export", qat, "--to", f"{run}.quantized"],
        command("paddle", "mcore", run, f"{run}.mcore"),
        command("mcore", "paddle", f"{run}.mcore", f"{run}.paddle"),
        command("paddle", "huggingface", f"{run}.paddle", f"{run}.back"),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_no_export_or_conversion_holds_twice_the_largest_tensor(here):
    write_language_tasks(here, write_decoder(here / "model", head=True, tie_word_embeddings=False))

    def train(run, *settings):
        wenxin.train("sft.json", [*ONE_STEP, f"trainer.output_path={run}", *settings])

    for size in ("tiny", "large"):
        train(size)
        train(f"{size}_qat", "model.quantization.type=int8")
        if size == "large":
            enlarged(size)
            enlarged(f"{size}_qat")
        train(f"{size}_lora", f"model.pretrained={size}", "model.lora.rank=2")
    both = [commands(size, f"{size}_lora", f"{size}_qat") for size in ("tiny", "large")]
    # With no PATH, it finds no llama.cpp to check in.
    done = forked("python", write("program.py", PROGRAM), json.dumps(both), PATH="")
    lines = [line for line in done.stdout.splitlines() if line.startswith("added")]
    print(*lines, sep="\n")
    assert len(lines) == 7 and TABLE / 2 < int(lines[-1].split()[1]) < 1.5 * TABLE + BESIDE
    assert bits("large.back") == bits("large.hf")


@pytest.mark.slow
def test_replicas_give_up_their_weights_and_the_first_exports_the_checkpoint(here):
    set_up(here)
    runs = {
        "qlora": ["model.lora.rank=2", "model.quantization.type=nf4"],
        "qat": ["model.quantization.type=int8"],
    }
    closing = ["trainer.max_steps=2", "trainer.save_inference_model=true"]
    jobs = [[*closing, f"trainer.output_path={run}", *own] for run, own in runs.items()]
    train_in_one_job(2, [(here, "sft.json", settings) for settings in jobs])
    for run in runs:
        again = wenxin.export(run, f"{run}.again")
        assert bits(f"{run}/save_inference_model/inference_step_2") == bits(again)


@pytest.mark.parametrize("source", ["qlora", "qat", "quantized"])
def test_only_one_blocks_quantized_weights_are_held(here, capsys, monkeypatch, source):
    set_up(here, SPARSE | {"num_hidden_layers": 4, "moe_layer_start_index": 0})
    if source == "quantized":
        quantize(capsys, "model", "wint4", "--plain-rounding", to="run")
    else:
        qlora = ["model.quantization.type=nf4", "model.lora.rank=2"]
        settings = qlora if source == "qlora" else ["model.quantization.type=fp8"]
        wenxin.train("sft.json", [*ONE_STEP, *settings])
    live, counts, build = WeakSet(), [], QuantizedMatrix.__init__

    def counted(matrix, *arguments):
        build(matrix, *arguments)
        live.add(matrix)
        counts.append(len(live))

    monkeypatch.setattr(QuantizedMatrix, "__init__", counted)
    wenxin.export("run", "exported")
    assert max(counts) == 6  # Two of attention, and two each of routed and shared experts.
    assert isinstance(wenxin.load("exported").generate("sky", max_new_tokens=2), str)

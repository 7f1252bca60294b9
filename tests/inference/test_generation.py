"""Generation and exports of a tiny decoder that has learned a few replies by heart."""

import re
import shutil
import subprocess
import sys
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.language import FACTS, write_decoder, write_language_tasks
from tests.stepping import train_adapter
from tests.support import read, store_as, write
from wenxin_appzoo.api import infer
from wenxin_appzoo.api.quantizing import Request, quantize
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.checkpoints.param_state import set_source, source_of
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference import export
from wenxin_appzoo.inference.generation import decoding, prepacking
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.block import CompiledBlocks

PROMPTS, REPLIES = list(FACTS), list(FACTS.values())
SAMPLED = {"temperature": 3.0, "top_k": 40, "top_p": 0.95, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, decoder):
    folder = tmp_path_factory.mktemp("trained")
    write_language_tasks(folder, decoder)
    settings = ["model.lora.rank=16", "dataset_reader.train_reader.config.epoch=100"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        wenxin.train("sft.json", [*settings, "dataset_reader.dev_reader=null"])
        wenxin.export("run", "graph", "paddle")
    return folder


@pytest.fixture
def run(trained, here):
    shutil.copytree(trained, here, dirs_exist_ok=True)


@pytest.fixture(params=[("run", "auto"), ("graph", "graph"), ("graph", "auto")], ids="-".join)
def model(request, trained):
    return wenxin.load(trained / request.param[0], batch_size=4, runtime=request.param[1])


def test_it_gives_the_replies_that_it_learned_and_stops(model):
    assert model.predict(PROMPTS) == [{"output": r, "finish_reason": "stop"} for r in REPLIES]
    assert [model.generate(prompt) for prompt in PROMPTS] == REPLIES
    assert model.generate([{"role": "user", "content": "sky"}]) == "blue"


def test_a_seeded_reply_is_the_same_alone_batched_and_streamed(model):
    batched = model.generate(PROMPTS, seed=1, **SAMPLED)
    assert batched == [model.generate(prompt, seed=1, **SAMPLED) for prompt in PROMPTS]
    assert batched == ["".join(model.stream(prompt, seed=1, **SAMPLED)) for prompt in PROMPTS]
    assert batched != model.generate(PROMPTS, seed=2, **SAMPLED)


def test_streams_that_take_turns_keep_their_own_caches(model):
    pieces = zip_longest(*map(model.stream, PROMPTS), fillvalue="")
    assert list(map("".join, zip(*pieces, strict=True))) == REPLIES


def test_a_graph_takes_long_prompts_in_chunks(trained, monkeypatch):
    monkeypatch.setattr(decoding, "PROMPT_CHUNK", 4)
    assert wenxin.load(trained / "graph", runtime="graph").generate(PROMPTS) == REPLIES


def test_max_seq_len_limits_prompt_and_reply_only_where_it_is_stated(run):
    short = "dataset_reader.{}_reader.config.max_seq_len=24"
    assert read(infer("sft.json", [short.format("train")]))[4]["output"] == "black, mostly"
    assert read(infer("sft.json", [short.format("predict")]))[4]["finish_reason"] == "length"


def test_a_stream_splits_no_character(model):
    assert list(model.stream("雪")) == ["白", "😀"]


def test_limits_and_stop_strings(model):
    assert model.predict("coal", max_new_tokens=3) == [{"output": "bla", "finish_reason": "length"}]
    assert model.predict("coal", stop=", m") == [{"output": "black", "finish_reason": "stop"}]
    assert model.predict("x" * 87, **SAMPLED, seed=0)[0]["finish_reason"] == "length"
    with pytest.raises(UserError, match="Item 0"):
        model.generate("x" * 200)
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        model.generate("sky", temprature=1)


def test_a_file_is_answered_in_order_and_scored(run):
    alone = {
        "dataset_reader": {"predict_reader": {"config": {"data_path": "sft.jsonl"}}},
        "inference": {
            "inference_model_path": "graph",
            "output_path": "out.jsonl",
            "generation": {"seed": 1},
        },
    }
    assert [row["output"] for row in read(infer(alone))] == REPLIES
    assert read("out.jsonl.scores.json")["rougeL"] == 1
    infer(alone, ["inference.generation.max_new_tokens=4"])
    assert read("out.jsonl.scores.json")["rougeL"] < 0.5

    prompts = f"dataset_reader.predict_reader.config.data_path={write('p.txt', 'coal')}"
    assert (
        infer("sft.json", [prompts, "inference.output_path=o.txt"]).read_text()
        == "coal\tblack, mostly\n"
    )


def test_a_merged_export_is_sharded_and_stands_alone(run, decoder):
    wenxin.export("run", "merged", max_shard_size=4e-5)
    shutil.rmtree("run")
    shards = set(read("merged/model.safetensors.index.json")["weight_map"].values())
    assert len(shards) > 2 and shards == {
        path.name for path in Path("merged").glob("*.safetensors")
    }
    assert str(decoder) not in "".join(path.read_text() for path in Path("merged").glob("*.json"))
    assert wenxin.load("merged").generate(PROMPTS) == REPLIES


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_merge_that_loses_the_adapter_is_not_written(run, monkeypatch, dtype):
    merge = export.merge_adapters

    def erase_and_merge(model):
        for name, parameter in model.named_parameters():
            if "lora_b" in name:
                set_source(parameter, partial(np.multiply, source_of(parameter)(), 0.9))
        merge(model)

    monkeypatch.setattr(export, "merge_adapters", erase_and_merge)
    with pytest.raises(UserError, match="does not match the trained model"):
        wenxin.export("run", "merged", dtype=dtype)


def test_an_adapter_alone(run):
    wenxin.export("run", "adapter", "peft")
    names = load_file("adapter/adapter_model.safetensors")
    assert names["base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"].shape == (16, 16)
    assert wenxin.load("adapter").generate(PROMPTS) == REPLIES
    with pytest.raises(UserError, match="has no adapter"):
        wenxin.export("graph", "none", "peft")


def test_ernies_own_layout(run, here):
    ernie = write_decoder(here / "ernie", model_type="ernie4_5")
    wenxin.export(ernie, "theirs", "ernie-paddle")
    tensors = load_file("theirs/model-00001-of-00001.safetensors")
    source = load_file(ernie / "model.safetensors")
    fused = tensors["ernie.layers.0.mlp.up_gate_proj.weight"]
    assert (fused[:, :48] == source["model.layers.0.mlp.gate_proj.weight"].T).all()
    fused = tensors["ernie.layers.0.self_attn.qkv_proj.weight"]
    assert (fused[:, 32:48] == source["model.layers.0.self_attn.k_proj.weight"].T).all()

    Path("theirs/wenxin.json").unlink()
    accept_changes(Path("theirs"))
    wenxin.export("theirs", "back")
    back = load_file("back/model-00001-of-00001.safetensors")
    assert back.keys() == source.keys() and all((back[n] == source[n]).all() for n in source)
    for format in ("ernie-paddle", "onnx"):
        with pytest.raises(UserError, match="Export as"):
            wenxin.export("run", "refused", format)


def test_chat_keeps_the_conversation_until_it_is_cleared(run):
    done = subprocess.run(
        [sys.executable, "-m", "wenxin_appzoo", "chat", "run", "max_new_tokens=8"],
        input="\n".join(["sky", "grass", "clear", "x" * 200, "grass", "exit", "sky"]),
        capture_output=True,
        text=True,
    )
    turns = [
        {"role": r, "content": c}
        for r, c in zip(["user", "assistant", "user"], ["sky", "blue", "grass"], strict=True)
    ]
    second = wenxin.load("run").generate(turns, max_new_tokens=8)
    assert (done.returncode, done.stdout) == (0, f"blue\n{second}\n\ngreen\n")
    assert second != "green" and "`clear` starts a new" in done.stderr


@pytest.mark.parametrize("exact_in_bf16", [False, True])
def test_arranging_weights_for_generation_rounds_none(here, exact_in_bf16):
    weights = load_file(write_decoder(here / "model") / "model.safetensors")
    for values in weights.values() if exact_in_bf16 else ():
        values.view(np.uint32)[...] &= 0xFFFF0000
    save_file(weights, "model/model.safetensors")
    wenxin.export("model", "graph", "paddle")
    rows = Examples.of([{"input_ids": list(range(2, length))} for length in (5, 60)])
    eager, graph = (wenxin.load("graph", runtime=kind).runtime for kind in ("eager", "graph"))
    np.testing.assert_allclose(eager(rows), graph(rows), atol=2e-5)
    if native.library is None:
        pytest.skip("needs the compiled kernels")
    packed = eager._model.network.blocks[0].qkv.matmul.matrix
    assert packed.is_bf16 == exact_in_bf16


@pytest.mark.skipif(native.library is None, reason="needs the compiled kernels")
@pytest.mark.parametrize(
    "lora, apart", [("rank=1", True), ("rank=16", False), ("dora=true", False)]
)
def test_a_small_adapter_leaves_its_base_in_bf16(here, lora, apart):
    write_language_tasks(here, store_as(write_decoder(here / "base"), "bfloat16"))
    train_adapter("run", f"model.lora.{lora}")
    rows = Examples.of([{"input_ids": list(range(2, length))} for length in (5, 60)])
    runtime, merged = (wenxin.load("run", dtype=it).runtime for it in ("auto", "fp32"))
    assert runtime._model.network.blocks[0].gate_up.matmul.matrix.is_bf16 == apart
    np.testing.assert_allclose(runtime(rows), merged(rows), atol=2e-5)
    assert np.abs(runtime(rows) - wenxin.load("base").runtime(rows)).max() > 0.1


@pytest.mark.parametrize("stored", ["fp32", "bf16", "wint8", "nf4"])
def test_a_block_in_one_call_equals_its_layers(here, monkeypatch, stored):
    if native.library is None:
        pytest.skip("needs the compiled kernels")
    folder = write_decoder(here / "model", model_type="qwen2")
    weights, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in weights if re.search("[qkv]_proj", name)]:
        weights[name.replace("weight", "bias")] = rng.normal(size=len(weights[name])).astype("f")
    if stored == "bf16":
        weights = {k: (v.view(np.uint32) & 0xFFFF0000).view("f") for k, v in weights.items()}
    save_file(weights, folder / "model.safetensors")
    if stored in ("wint8", "nf4"):
        folder = quantize(Request(model=str(folder), method=stored, to=here / "small"))["path"]
    rows = Examples.of([{"input_ids": rng.integers(250, size=n)} for n in (2, 70, 9)])

    calls, call = [], CompiledBlocks.__call__
    monkeypatch.setattr(CompiledBlocks, "__call__", lambda *a: calls.append(a) or call(*a))
    at_once = wenxin.load(folder).runtime(rows)
    block, hidden, cos, sin, layout = calls[0]
    with pytest.raises(ValueError):  # The kernel would read past the end.
        call(block, hidden, cos[:1], sin, layout)
    monkeypatch.setattr(prepacking, "compiled_steps", lambda network: network.steps())
    np.testing.assert_array_equal(at_once, wenxin.load(folder).runtime(rows))

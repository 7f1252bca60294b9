"""GGUF exports, without the engines. `test_gguf_engines.py` runs them."""

import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.engines import FAMILIES, with_template, write_byte_bpe, write_family, write_sentencepiece
from tests.experts import VL, write_experts
from tests.support import read, write
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference import formats
from wenxin_appzoo.inference.gguf import writing
from wenxin_appzoo.networks.layers.decoder import Decoder

YARN = FAMILIES["qwen2"]["rope_scaling"]
AS_GGUF = ["trainer.export_format=gguf", "trainer.save_inference_model=true", "trainer.max_steps=2"]


@pytest.fixture(autouse=True)
def programs(here, monkeypatch):
    """An empty folder in place of llama.cpp's. Gives a way to put a script there."""
    others = os.environ["PATH"].split(os.pathsep)
    kept = [it for it in others if not shutil.which("llama-server", path=it)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(here / "bin"), *kept]))
    return lambda name, script: write(here / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)


def opened(folder):
    file = gguf.GGUFReader(Path(folder, "model.gguf"))
    keys = {name: field.contents() for name, field in file.fields.items()}
    return keys, {tensor.name: tensor for tensor in file.tensors}


def floats(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("f16", "F16", 3e-4), ("bf16", "BF16", 2e-3), ("q8_0", "Q8_0", 3e-3)],
)
def test_matrices_get_the_type_and_norms_and_routers_stay_fp32(here, said, dtype, kind, error):
    model = write_family(here / "model", "ernie4_5_moe", intermediate_size=40)
    assert main(["export", "model", "--format", "gguf", "--dtype", dtype, "--to", "out"]) == 0
    (keys, tensors), theirs = opened("out"), load_file(model / "model.safetensors")
    assert keys["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    types = {name: tensor.tensor_type.name for name, tensor in tensors.items()}
    assert types["blk.1.ffn_up_exps.weight"] == types["token_embd.weight"] == kind
    assert types["blk.1.ffn_gate_inp.weight"] == types["output_norm.weight"] == "F32"
    assert types["blk.0.ffn_down.weight"] == kind.replace("Q8_0", "F16")  # 40 fills no blocks.
    expert = theirs["model.layers.1.mlp.experts.3.up_proj.weight"]
    assert 0 < np.abs(floats(tensors["blk.1.ffn_up_exps.weight"])[3] - expert).max() < error
    assert read("out/llama_cpp_check.json")["result"] == "not checked"
    assert (
        "Not checked in llama.cpp" in said() and "Not checked" in Path("out/README.md").read_text()
    )


def test_a_qlora_run_ends_with_the_merged_weights_and_can_still_be_loaded(language_tasks, said):
    qlora = ["model.lora.rank=4", "model.quantization.type=wint8", 'model.add_tokens=["<|x|>"]']
    wenxin.train("sft.json", [*AS_GGUF, *qlora])
    export = Path("run/save_inference_model/inference_step_2")
    keys, tensors = opened(export)
    merged = load_file(next(wenxin.export("run", "merged").glob("*.safetensors")))
    for ours, theirs in [
        ("blk.1.ffn_up", "model.layers.1.mlp.up_proj"),
        ("token_embd", "model.embed_tokens"),
    ]:
        expected = merged[f"{theirs}.weight"].astype(np.float16)
        np.testing.assert_array_equal(tensors[f"{ours}.weight"].data, expected)
    assert keys["tokenizer.ggml.tokens"][258:] == ["<|x|>", "[PAD259]"]
    assert keys["tokenizer.ggml.token_type"][257:] == [1, 3, 5]
    assert "quantized to wint8" in (export / "README.md").read_text()

    assert len(wenxin.load("run").generate(["sky"], max_new_tokens=2)) == 1
    with pytest.raises(UserError, match=r"is a gguf export, which runs in llama\.cpp or Ollama"):
        wenxin.load(export)
    write(export / "Modelfile", "edited")
    assert main(["verify", "run"]) == 0
    write(export / "model.gguf", "damaged")
    assert main(["verify", "run"]) != 0


def test_one_parameter_is_read_for_each_tensor_that_is_written(here, monkeypatch):
    write_family(here / "model", "qwen3")
    networks, held, build, encode = [], [], Decoder.__init__, writing._Encoded._encode
    monkeypatch.setattr(Decoder, "__init__", lambda it, *a: (networks.append(it), build(it, *a))[1])
    written = gguf.GGUFWriter.write_tensor_data

    def watched(*arguments):
        filled = sum(it._is_initialized() for each in networks for it in each.parameters())
        held.append(("encoded", filled))
        return encode(*arguments)

    monkeypatch.setattr(writing._Encoded, "_encode", watched)
    monkeypatch.setattr(
        gguf.GGUFWriter, "write_tensor_data", lambda *a: (held.append("written"), written(*a))
    )
    assert networks == [] and wenxin.export("model", "out", "gguf") and networks
    assert held == ["written", ("encoded", 0)] * len(opened("out")[1])


def test_the_engines_get_the_bases_sampling_or_else_greedy_decoding(here):
    model = write_family(here / "model", "qwen2", max_position_embeddings=32768)
    stated = {"temperature": 0.75, "top_k": 20, "repetition_penalty": 1.25}
    for do_sample, temperature, top_k in [(True, 0.75, 20), (False, 0.0, 0)]:
        write(model / "generation_config.json", stated | {"do_sample": do_sample})
        export = wenxin.export(model, str(do_sample), "gguf")
        keys, lines = opened(export)[0], (export / "Modelfile").read_text().splitlines()
        expected = [f"temperature {temperature}", f"top_k {top_k}", "repeat_penalty 1.25"]
        expected += ["top_p 1.0", "min_p 0.0", "num_ctx 8192", 'stop "<|im_end|>"']
        assert {f"PARAMETER {it}" for it in expected} <= set(lines)
        found = [keys[f"general.sampling.{it}"] for it in ("temp", "top_k", "penalty_repeat")]
        assert found == [temperature, top_k, 1.25]
        assert "repeat_penalty 1 and" in str(read(export / "llama_cpp_check.json")["notes"])
    write(
        model / "generation_config.json", {"do_sample": True, "top_k": 2**31, "temperature": 1e40}
    )
    keys = opened(wenxin.export(model, "odd", "gguf"))[0]
    assert [keys[f"general.sampling.{it}"] for it in ("temp", "top_k")] == [1, 50]


def test_gemmas_token_without_an_embedding_is_left_out(here):
    model = write_family(here / "model", "gemma3_text")
    size, extra = wenxin.load_tokenizer(model).vocab_size, {"image_token": "<image_soft_token>"}
    write_family(model, "gemma3_text", vocab_size=size)
    added = {"added_tokens_decoder": {size: {"content": extra["image_token"], "special": True}}}
    settings = read(model / "tokenizer_config.json") | extra | {"extra_special_tokens": extra}
    write(model / "tokenizer_config.json", settings | added)
    assert wenxin.load_tokenizer(model).vocab_size == size + 1
    assert len(opened(wenxin.export(model, "out", "gguf"))[0]["tokenizer.ggml.tokens"]) == size
    copy = wenxin.load(wenxin.export(model, "copy", "huggingface"))
    assert copy.predict("<image_soft_token>", max_new_tokens=2)[0]["finish_reason"]


def test_mistrals_context_ends_with_its_window(here, said):
    export = wenxin.export(write_family(here / "model", "mistral"), "out", "gguf")
    assert opened(export)[0]["llama.context_length"] == 100
    assert "PARAMETER num_ctx 100\n" in (export / "Modelfile").read_text()
    assert "no sliding window for Mistral" in said()


def test_a_template_that_ollama_cannot_follow_is_named(here, said):
    numbered = "{% for it in messages %}{{ loop.index }}. {{ it.content }}<|im_end|>{% endfor %}"
    wenxin.export(with_template(write_family(here / "model", "qwen2"), numbered), "out", "gguf")
    assert "Ollama refuses a chat with earlier turns" in said()
    assert "user>assistant" not in Path("out/Modelfile").read_text()


def test_a_weight_beyond_fp16_is_an_error_on_request_and_else_bf16(here, said):
    path = write_family(here / "model", "qwen2") / "model.safetensors"
    (weights := load_file(path))["model.layers.1.mlp.up_proj.weight"][0, 0] = 1e5
    save_file(weights, path)
    with pytest.raises(UserError, match=r"blocks\.1\.gate_up\.weight .* Use --dtype bf16"):
        wenxin.export("model", "out", "gguf", dtype="f16")
    assert opened(wenxin.export("model", "out", "gguf"))[0]["general.file_type"] == 32
    assert "written in bf16" in said()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 2}}, "YaRN with its own beta_fast"),
        ("qwen3", {"rope_scaling": FAMILIES["llama"]["rope_scaling"]}, "rope_scaling 'llama3'"),
        ("qwen3", {"attention_bias": True}, "biases"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "dense blocks"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma3_text", {"sliding_window_pattern": 2}, "every sixth"),
        ("ernie4_5", {"use_bias": True}, "biases"),
        ("ernie4_5_moe", {"moe_layer_end_index": 1}, "dense block after a sparse one"),
    ],
)
def test_a_config_that_llama_cpp_cannot_run_is_refused(here, family, changes, message):
    (write_family(here / "model", family, **changes) / "model.safetensors").write_bytes(b"unread")
    with pytest.raises(
        UserError, match=f"llama.cpp cannot run .*{message}.* Export as huggingface"
    ):
        wenxin.export("model", "out", "gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (None, "splits words in a way of its own"),
        ({"model_type": "unigram"}, "is a Unigram model"),
        ({"byte_fallback": False}, "has no byte fallback"),
        ({"remove_extra_whitespaces": True}, "with a Replace step"),
        ({"user_defined_symbols": "<b>"}, "user-defined pieces such as <b>"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_before_training(
    language_tasks, changes, message
):
    model = write_family(Path("model"), "qwen2")
    write_sentencepiece(model, {}, **changes) if changes else write_byte_bpe(model, r"\w+")
    with pytest.raises(UserError, match=f"trainer.export_format: .*{message}"):
        wenxin.train("sft.json", [*AS_GGUF, "model.pretrained=model"])
    assert not Path("run/metrics.jsonl").exists()
    with pytest.raises(UserError, match=message):
        wenxin.export(model, "out", "gguf")


def test_other_refusals_name_their_remedy(task, decoder, monkeypatch):
    with pytest.raises(UserError, match="Only a language model has a GGUF export"):
        wenxin.train(task, AS_GGUF)
    with pytest.raises(UserError, match="cannot run a model of the type ernie4_5_vl_moe"):
        wenxin.export(write_experts(Path("vl"), VL), "out", "gguf")
    with pytest.raises(UserError, match="Only GGUF has the type q8_0"):
        wenxin.export(decoder, "out", dtype="q8_0")
    with pytest.raises(UserError, match=r"llama-quantize, which is not on the PATH.*--dtype q8_0"):
        wenxin.export(decoder, "out", "gguf", dtype="q4_k_m")
    write(shutil.copytree(decoder, "ends") + "/generation_config.json", {"eos_token_id": [4, 5, 6]})
    with pytest.raises(UserError, match="no room for the stop token"):
        wenxin.export("ends", "out", "gguf")
    monkeypatch.setattr(formats, "is_installed", lambda _: False)
    with pytest.raises(UserError, match=r"wenxin_appzoo\[gguf\]"):
        wenxin.export(decoder, "out", "gguf")


@pytest.mark.parametrize(
    ("program", "dtype"), [("llama-server", "f16"), ("llama-quantize", "q6_k")]
)
def test_a_program_that_fails_is_quoted_and_nothing_is_left(
    here, decoder, programs, program, dtype
):
    programs(program, "echo unknown architecture; exit 3")
    with pytest.raises(UserError, match=f"(?s){program} cannot .*unknown architecture.*Upgrade"):
        wenxin.export(decoder, "out", "gguf", dtype=dtype)
    assert [path.name for path in here.iterdir()] == ["bin"]


def test_a_check_that_cannot_start_says_so_and_can_be_skipped(here, decoder, programs, monkeypatch):
    programs("llama-server", "")
    (here / "bin/llama-server").write_bytes(b"no program")
    with pytest.raises(UserError, match="llama-server cannot be started"):
        wenxin.export(decoder, "out", "gguf")
    monkeypatch.setenv("WENXIN_SKIP_GGUF_CHECK", "1")
    found = read(wenxin.export(decoder, "out", "gguf") / "llama_cpp_check.json")
    assert (found["result"], found["reason"]) == ("not checked", "WENXIN_SKIP_GGUF_CHECK was set")

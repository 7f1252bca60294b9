"""Every example config of LLaMA-Factory and ERNIEKit, run on tiny models of the same families.

Only the model, the data's paths, sizes and the parallel layout are overridden.
"""

import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml

import wenxin_appzoo as wenxin
from tests.experts import MOE, VL, write_experts
from tests.language import DECODER, write_rows
from tests.llamafactory import chat, command, with_chatml_tokens, write_qwen3
from tests.pictures import BAIDU_LAYOUT, COLOURS, erniekit_row, layout, saved, shape
from tests.servers import ask, started
from tests.support import curve, read, shared, write

pytestmark = pytest.mark.usefixtures("one_thread")

FACTORY_TRAINING = [
    *(
        f"train_lora/qwen3_lora_{name}"
        for name in ("sft", "sft_ds3", "dpo", "kto", "reward", "pretrain")
    ),
    *("train_full/qwen3_full_sft", "train_qlora/qwen3_lora_sft_otfq"),
]
MERGE, CHAT = "merge_lora/qwen3_lora_sft", "inference/qwen3_lora_sft"

ERNIE_TRAINING = [
    *(f"ERNIE-4.5-0.3B/{name}" for name in ("pt/run_pt_8k", "pt/run_pt_8k_offline_data")),
    *(f"ERNIE-4.5-0.3B/{name}_8k" for name in ("sft/run_sft", "sft/run_ocr_sft", "dpo/run_dpo")),
    "ERNIE-4.5-21B-A3B/dpo/run_dpo_wint8mix_lora_8k",
    "ERNIE-4.5-21B-A3B-Thinking/sft/run_sft_lora_8k",
    "xpu/ERNIE-4.5-21B-A3B/sft/run_sft_lora_8k",
    *(f"ERNIE-4.5-300B-A47B/{name}_8k" for name in ("sft/run_sft_fp8", "dpo/run_dpo")),
    *(f"ERNIE-4.5-VL-28B-A3B/{name}_8k" for name in ("pt/run_sft", "sft/run_sft")),
    "ERNIE-4.5-VL-28B-A3B-Thinking/sft/run_sft_8k",
]
ERNIE_CHAT = [
    f"ERNIE-4.5-{name}/run_chat" for name in ("0.3B", "21B-A3B", "21B-A3B-Thinking", "VL-28B-A3B")
]
VL_LORA = "ERNIE-4.5-VL-28B-A3B/sft/run_sft_lora_8k"
VL_EXPORT = "ERNIE-4.5-VL-28B-A3B/run_export"
EVAL = "ERNIE-4.5-21B-A3B/run_eval"

# ERNIE 4.5 Thinking's layout: the prompt opens the block, and history loses its reasoning.
THINKING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}"
    "{% if turn.role == 'assistant' %}"
    "{% set thought, _, answer = turn.content.rpartition('</think>') %}"
    "{% if loop.last %}{{ '<think>\\n' + (turn.reasoning_content or thought.split('<think>')[-1])"
    ".strip() + '\\n</think>\\n' }}{% endif %}"
    "{{ '<response>\\n' + answer.strip() + '\\n</response>\\n' }}"
    "{% else %}{{ turn.content }}{% endif %}{{ '<|im_end|>\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
)


def factory(name):
    return shared(f"compat/llamafactory/examples/{name}.yaml")


def ernie(name):
    return shared(f"compat/erniekit/configs/{name}.yaml")


def test_no_file_is_left_out():
    tested = {
        *map(factory, [*FACTORY_TRAINING, MERGE, CHAT]),
        *map(ernie, [*ERNIE_TRAINING, *ERNIE_CHAT, VL_LORA, VL_EXPORT, EVAL]),
    }
    folders = map(shared, ("compat/llamafactory", "compat/erniekit"))
    assert tested == {path for folder in folders for path in folder.rglob("*.yaml")}


def assert_trained(summary, folder):
    assert summary["steps"] == 2
    assert all(0 < value < math.inf for value in curve(folder) + curve(folder, "grad_norm"))


@pytest.fixture
def qwen3(here):
    """In a folder like LLaMA-Factory's own, from which its examples name their files."""
    for name in ("data", "examples"):
        (here / name).symlink_to(shared(f"compat/llamafactory/{name}"))
    return f"model_name_or_path={write_qwen3(here / 'qwen3')}"


def train_factory(capsys, name, model):
    sizes = "max_steps=2", "max_samples=8", "cutoff_len=384", "gradient_accumulation_steps=2"
    summary = command(capsys, "train", factory(name), model, *sizes)
    assert_trained(summary, folder := yaml.safe_load(factory(name).read_text())["output_dir"])
    return folder


@pytest.mark.parametrize("name", FACTORY_TRAINING)
def test_llama_factory_trains(name, qwen3, capsys):
    folder = train_factory(capsys, name, qwen3)
    assert "dpo" not in name or curve(folder)[0] == pytest.approx(math.log(2), abs=1e-3)
    assert "kto" not in name or curve(folder)[0] == pytest.approx(0.5, abs=1e-3)


def test_llama_factory_merges_and_chats_as_transformers_does(qwen3, capsys, monkeypatch):
    train_factory(capsys, "train_lora/qwen3_lora_sft", qwen3)
    merged = command(capsys, "export", factory(MERGE), qwen3)
    assert merged == "saves/qwen3_sft_merged"
    model = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype="auto")
    assert model.dtype == torch.bfloat16
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template(ask("Hi"), add_generation_prompt=True, tokenize=False)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    ids = model.float().generate(**inputs, max_new_tokens=6, do_sample=False)[0]
    expected = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    talk = capsys, monkeypatch, "Hi", factory(CHAT), qwen3
    assert chat(*talk, "max_new_tokens=24", "inference.generation.seed=1")
    assert chat(*talk, "max_new_tokens=6", "do_sample=false") == expected.strip() != ""
    with started("api", factory(CHAT), qwen3, "do_sample=false") as server:
        reply = server.client().chat.completions.create(
            model="default", messages=ask("Hi"), max_tokens=6
        )
    assert reply.choices[0].message.content == expected


def test_an_adapter_that_llama_factory_trained_is_merged_as_peft_merges_it(qwen3, capsys):
    """It is `peft`'s, and names a base that is not here."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained("qwen3")
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model.peft_config["default"].base_model_name_or_path = "/elsewhere/Qwen3"
    model.save_pretrained("saves/qwen3-4b/lora/sft", save_embedding_layers=False)
    merged = command(capsys, "export", factory(MERGE), qwen3, "infer_dtype=float32")
    ours = transformers.AutoModelForCausalLM.from_pretrained(merged)
    torch.testing.assert_close(ours.state_dict(), model.merge_and_unload().state_dict())


def write_ernie(name):
    folder, long = Path("model"), {"max_position_embeddings": 2048}
    if "VL" in name:
        write_experts(folder, VL, text_config=VL["text_config"] | long)
        template = layout(opening="<think>\\n") if "Thinking" in name else BAIDU_LAYOUT
    else:
        dense = DECODER | {"model_type": "ernie4_5"}
        with_chatml_tokens(write_experts(folder, dense if "0.3B" in name else MOE, **long))
        template = THINKING if "Thinking" in name else None
    settings = read(folder / "tokenizer_config.json")
    write(folder / "tokenizer_config.json", settings | {"chat_template": template or BAIDU_LAYOUT})
    return f"model_name_or_path={folder}"


def ernie_data(name, capsys):
    """ERNIEKit's own rows, where its documentation has some."""
    data = shared("compat/erniekit/data")
    if "offline" in name:
        texts = write_rows("t.jsonl", [{"text": f"Document {n}."} for n in range(2000)])
        command(
            capsys,
            *("preprocess", "--input", texts, "--output-prefix", "corpus"),
            *("--tokenizer-model", "model", "--workers", 1),
        )
        return ["input_dir=0.4 corpus_text_document 0.6 corpus_text_document"]
    thought = "<think>\nLook.\n</think>\n\n" * ("Thinking" in name)
    if "VL" in name:
        rows = [erniekit_row(saved(shape(it), f"{it}.png"), thought + it) for it in COLOURS]
        text = [f"text_dataset_path={data}/docs-sft.jsonl"] * ("/pt/" in name)
        return [f"train_dataset_path={write_rows('images.jsonl', rows)}", *text]
    if thought:
        turns = [*ask("2+2?"), {"role": "assistant", "content": f"{thought}4"}]
        path = write_rows("thinking.jsonl", [{"messages": turns}, {"messages": turns * 2}])
    else:
        kind = name.split("/")[-2]
        path = data / {"pt": "pt-eval.jsonl", "dpo": "docs-dpo.jsonl"}.get(kind, "docs-sft.jsonl")
    return [f"{phase}_dataset_path={path}" for phase in ("train", "eval")]


def train_ernie(capsys, name):
    sizes = "max_steps=2", "max_seq_len=512", "gradient_accumulation_steps=2"
    ranks = "tensor_parallel_degree=1", "pipeline_parallel_degree=1"
    device = ["device=cpu"] * name.startswith("xpu")
    words = write_ernie(name), *ernie_data(name, capsys), *sizes, *ranks, *device
    strict = "dataset_reader.train_reader.config.skip_bad_rows=false"
    wenxin.check(ernie(name), [*words, strict])  # Or a run could pass on its simplest row.
    summary = command(capsys, "train", ernie(name), *words)
    assert_trained(summary, "output")


@pytest.mark.parametrize("name", ERNIE_TRAINING)
def test_erniekit_trains(name, here, capsys):
    train_ernie(capsys, name)


def test_erniekit_trains_and_exports_a_vision_adapter(here, capsys):
    train_ernie(capsys, VL_LORA)
    merged = command(capsys, "export", ernie(VL_EXPORT), "model_name_or_path=model")
    replies = (wenxin.load(it).generate("Hi", max_new_tokens=6) for it in (merged, "output"))
    assert len(set(replies)) == 1


def test_erniekit_evaluates(here, capsys):
    words = write_ernie(EVAL), ernie_data(EVAL, capsys)[1], "max_seq_len=512"
    assert 0 < command(capsys, "eval", ernie(EVAL), *words)["dev"]["loss"] < math.inf


@pytest.mark.parametrize("name", ERNIE_CHAT)
def test_erniekit_serves_and_chats(name, here, capsys, monkeypatch):
    model, stated = write_ernie(name), yaml.safe_load(ernie(name).read_text())
    with started("server", ernie(name), model) as server:
        port = f"port={server.url.rpartition(':')[2]}"
        assert chat(capsys, monkeypatch, "Hi", ernie(name), port, "max_new_tokens=24")
        method = stated.get("quantization")
        assert (f"rounded to {method}" in server.log.read_text()) == bool(method)

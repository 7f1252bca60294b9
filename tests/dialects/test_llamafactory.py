"""LLaMA-Factory's configs: its defaults, its datasets, its templates and its commands."""

import json
from contextlib import suppress
from dataclasses import asdict

import pytest

import wenxin_appzoo as wenxin
from tests.dialects.translation import assert_translation_runs_alike
from tests.language import FACTS, write_rows
from tests.llamafactory import chat, command, write_qwen3
from tests.support import read, write
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.common.config.block import Findings
from wenxin_appzoo.common.config.sources import read_config
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config
from wenxin_appzoo.config.deployment import load_server
from wenxin_appzoo.dialects.llamafactory import KEYS, translate
from wenxin_appzoo.dialects.verbs import Run
from wenxin_appzoo.inference.generation.tool_calls import CallFormat

INFO = {
    "facts": {"file_name": "facts.json"},
    "zh": {"file_name": "zh.jsonl", "columns": {"prompt": "问", "response": "答"}},
    "talk": {
        "file_name": "talk.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "turns", "system": "rules"},
        "tags": {"role_tag": "who", "content_tag": "says", "user_tag": "me", "assistant_tag": "it"},
    },
    "pairs": {
        "file_name": "zh.jsonl",
        "ranking": True,
        "columns": {"prompt": "问", "chosen": "答", "rejected": "错"},
    },
    "text": {"file_name": "zh.jsonl", "columns": {"prompt": "答"}},
    "some": {"file_name": "facts.json", "num_samples": 20},
    "hub": {"hf_hub_url": "a/b"},
    "typo": {"file_name": "facts.json", "colums": {}},
    "kto": {"file_name": "facts.json", "columns": {"kto_tag": "label"}},
}
USER, REPLY = "<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return write_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(autouse=True)
def files(here, qwen3):
    facts = [{"instruction": q, "input": "?", "output": a} for q, a in FACTS.items()]
    write("data/facts.json", json.dumps(facts))
    write_rows("data/zh.jsonl", [{"问": "雪", "input": "x", "答": "白", "错": "黑"}])
    turns = [("me", "a"), ("it", "b"), ("me", "c"), ("it", "<think>\nhm\n</think>\n\nd")]
    talk = {"rules": "R", "turns": [{"who": who, "says": says} for who, says in turns]}
    write_rows("data/talk.jsonl", [talk])
    write("data/dataset_info.json", INFO)
    model = f"model_name_or_path: {qwen3}\ntemplate: qwen3_nothink\n"
    write("a.yaml", f"{model}do_train: true\ndataset: facts\noutput_dir: out\n")
    write("use.yaml", f"{model}adapter_name_or_path: out\n")


def configured(*overrides):
    return load_config("a.yaml", overrides, "train")


def shown(*overrides):
    """The first rows as the model sees them, with the tokens of the loss in ⟦ ⟧."""
    return wenxin.check("a.yaml", overrides).replace("\\n", "\n")


def test_its_defaults_apply():
    config = configured()
    model, rows = config.model(), config.reader("train_reader").config
    assert (model.type, model.lora.rank, model.lora.scale) == ("Sft", 8, 2)
    optimization = {"learning_rate": 5e-5, "lr_scheduler": "linear", "max_grad_norm": 1}
    optimization |= {"weight_decay": 0, "warmup_proportion": 0, "warmup_steps": 0}
    assert optimization.items() <= asdict(model.optimization).items()
    assert (rows.batch_size, rows.epoch, rows.max_seq_len, rows.packing) == (8, 3, 2048, False)
    trainer = {"random_seed": 42, "precision": "fp32", "is_recompute": True, "resume": True}
    trainer |= {"train_log_step": 500, "save_model_step": 500, "save_inference_model": False}
    assert trainer.items() <= asdict(config.trainer).items()
    assert model.experts.balance_loss == 0 and config.phases() == ["train"]


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ("lora_target=q_proj,v_proj", "model.lora.targets", ["q_proj", "v_proj"]),
        ("additional_target=lm_head", "model.lora.modules_to_save", ["lm_head"]),
        ("add_tokens=<a> add_special_tokens=<b>,<c>", "model.add_tokens", ["<a>", "<b>", "<c>"]),
        ("model_name_or_path=a/b model_revision=v1", "model.pretrained", "a/b@v1"),
        ("model_name_or_path=m adapter_name_or_path=a,b", "trainer.load_parameters", "m+a+b"),
        (
            "model_name_or_path=m adapter_name_or_path=a create_new_adapter=true",
            "model.pretrained",
            "m+a",
        ),
        ("quantization_bit=8", "model.quantization.type", "wint8"),
        ("stage=dpo dataset=pairs pref_beta=0.3", "model.beta", 0.3),
        ("stage=dpo dataset=pairs pref_loss=orpo", "model.pref_loss_ratio", 0.1),
        ("warmup_steps=0.25", "model.optimization.warmup_proportion", 0.25),
        (
            "lr_scheduler_type=cosine_with_min_lr lr_scheduler_kwargs.min_lr_rate=0.5",
            "model.optimization.min_lr",
            2.5e-5,
        ),
        ("val_size=0.2 eval_strategy=steps logging_steps=7", "trainer.eval_step", 7),
        ("val_size=0.2", "trainer.is_eval_dev", False),
        ("val_size=3", "dataset_reader.train_reader.config.validation_split", 3),
        (
            "stage=pt dataset=text val_size=0.25",
            "dataset_reader.train_reader.config.split",
            [0.75, 0.25],
        ),
        ("dataset=some", "dataset_reader.train_reader.config.rows_per_epoch", 20),
        ("neat_packing=true", "dataset_reader.train_reader.config.packing", True),
        ("overwrite_output_dir=true", "trainer.resume", False),
        ("resume_from_checkpoint=out/x", "trainer.load_checkpoint", "out/x"),
        ("ddp_timeout=180000000", "trainer.parallel.timeout", 180_000_000),
        ("ddp_timeout=-1", "trainer.parallel.timeout", None),
        ("seed=1 trainer.seed=2", "trainer.random_seed", 2),
    ],
)
def test_keys_take_effect(overrides, key, value):
    assert configured(*overrides.split()).get(key) == value


def test_datasets_mix_by_their_probabilities():
    words = "dataset=facts,zh", "mix_strategy=interleave_over", "interleave_probs=0.8,0.2"
    assert configured(*words).reader("train_reader").config.weights() == [0.8, 0.2]


def test_a_deepspeed_file_takes_auto_from_the_other_keys(said):
    auto = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps"), "auto")
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    fp16 = {"enabled": "auto", "initial_scale_power": 10}
    write("ds.json", auto | {"zero_optimization": zero, "fp16": fp16, "gradient_clipping": 9})
    config = configured("deepspeed=ds.json", "fp16=true", "gradient_accumulation_steps=4")
    trainer, optimization = config.trainer, config.model().optimization
    assert (trainer.precision, trainer.gradient_accumulation_steps) == ("fp16", 4)
    assert (trainer.parallel.sharding_stage, trainer.parallel.offload_optimizer) == (2, True)
    assert (optimization.init_loss_scaling, optimization.lr_scheduler) == (1024, "linear")
    assert "gradient_clipping: max_grad_norm is set" in said()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage=kto", "kto_tag"),
        ("stage=rm", "must be true for the stages dpo and rm"),
        ("finetuning_type=freeze", "'freeze' is not one of: lora, full"),
        ("lora_rnak=4", "lora_rnak: unknown or unsupported key. Did you mean 'lora_rank'?"),
        ("template=glm4", "Remove the key to use the model's own chat template"),
        ("dataset=fact", "'fact' is not in data/dataset_info.json. Did you mean 'facts'?"),
        ("dataset_dir=elsewhere", "elsewhere/dataset_info.json: no such file"),
        ("dataset=hub", r"dataset_info.json:\d+: hub.hf_hub_url: datasets are not downloaded"),
        ("dataset=typo", "typo.colums: unknown or unsupported key. Did you mean 'columns'?"),
        ("dataset=kto", "kto.columns.kto_tag: would train on the bad replies"),
        ("dataset=pairs", "pairs.ranking: must be true for the stages dpo and rm"),
        ("dataset=some,facts", "give num_samples to all of these datasets, or to none"),
        ("val_size=0.1 eval_dataset=zh", "val_size: set this or eval_dataset, not both"),
        ("eval_strategy=epoch", "there is nothing to evaluate. Set this, or val_size"),
        ("num_train_epochs=1.5", "must be whole"),
        ("save_steps=0.1", "give a number of steps"),
        ("use_galore=true", "the optimizer is AdamW"),
        ("learning_rate=fast", "command line: learning_rate: expected a number"),
        ("do_train=false", "do_train: set this or do_eval to true"),
    ],
)
def test_what_cannot_work_is_refused_under_its_own_name(overrides, message):
    with pytest.raises(UserError, match=message):
        configured(*overrides.split())


def test_no_key_is_passed_over_in_silence():
    """Given a value that no rule expects, a key changes the run, is reported, or is refused."""

    def translated(**changes):
        config, findings = read_config(written | changes), Findings()
        with suppress(UserError):
            translate(config, Run(only_evaluates=False, launched=None), findings)
        return config, [origin.key for origin, _ in findings.errors + findings.ignored]

    written = {"model_name_or_path": "m", "do_train": True, "dataset": "facts"}
    write("data/dataset_info.json", {"facts": INFO["facts"]})
    plain, _ = translated()
    for key in KEYS:
        config, named = translated(**{key: 0.625})
        assert config != plain or key in named, key


def test_each_dataset_is_read_by_its_own_columns_and_tags(said):
    text = shown("dataset=facts,zh,talk", "max_samples=1", "default_system=S")
    system = "<|im_start|>system\n{}<|im_end|>\n"
    assert system.format("S") + USER.format("sky\n?") + REPLY + "⟦blue<|im_end|>⟧" in text
    assert system.format("S") + USER.format("雪") + REPLY + "⟦白<|im_end|>⟧" in text
    assert system.format("R") + USER.format("a") + REPLY + "⟦b<|im_end|>⟧" in text
    assert "3 rows read" in said()
    assert "not using the keys input" in said()  # As in LLaMA-Factory, once columns are named.


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("template=qwen3", REPLY + "⟦<think>\n\n</think>\n\n白<|im_end|>⟧"),
        ("template=qwen3 enable_thinking=null", REPLY + "<think>\n\n</think>\n\n⟦白<|im_end|>⟧"),
        ("template=qwen3 enable_thinking=false", REPLY + "<think>\n\n</think>\n\n⟦白<|im_end|>⟧"),
        ("template=qwen3 dataset=talk", "⟦<think>\nhm\n</think>\n\nd<|im_end|>⟧"),
        ("dataset=talk mask_history=true", REPLY + "b<|im_end|>\n" + USER.format("c")),
        ("template=qwen", "You are a helpful assistant.<|im_end|>\n" + USER.format("雪")),
        ("template=qwen default_system=''", " " + USER.format("雪")),
        ("template=default", "Human: 雪</s>\nAssistant:⟦白</s>⟧"),
        ("template=mistral default_system=S", "[INST] S\n\n雪[/INST]⟦ 白</s>⟧"),
        ("template=null", "<s>u:雪</s>\n<s>a:⟦白</s>⟧"),
    ],
)
def test_the_named_template_is_what_is_trained(overrides, expected):
    assert expected in shown("dataset=zh", *overrides.split())


def test_a_template_of_another_family_is_refused():
    with pytest.raises(UserError, match="ends a reply with no special token"):
        shown("template=llama3")


def test_train_eval_export_and_chat_in_turn(capsys, monkeypatch, said):
    words = "max_steps=2", "val_size=2", "do_eval=true", "learning_rate=0.05", "logging_steps=1"
    assert_translation_runs_alike(capsys, "a.yaml", *words)
    loss = read("out/summary.json")["dev"]["loss"]
    assert command(capsys, "eval", "a.yaml", *words)["dev"]["loss"] == pytest.approx(loss)
    alone = "dataset=facts", "val_size=2", "do_eval=true"
    assert command(capsys, "eval", "use.yaml", *alone)["dev"]["loss"] == pytest.approx(loss)

    merged = command(capsys, "export", "use.yaml", "export_dir=merged", "infer_dtype=float32")
    expected = wenxin.load(merged).generate("sky", max_new_tokens=8).strip()
    greedy = capsys, monkeypatch, "sky", "use.yaml", "do_sample=false", "max_new_tokens=8"
    assert chat(*greedy) == expected != chat(*greedy, "adapter_name_or_path=null")
    assert expected != chat(*greedy, "template=default")
    assert chat(*greedy, "quantization_bit=4") and "rounded to nf4" in said()

    before = len(said())
    more = "adapter_name_or_path=out", "output_dir=more", "learning_rate=0"
    assert command(capsys, "train", "a.yaml", *words, *more)["dev"]["loss"] == pytest.approx(loss)
    assert "no effect" not in said()[before:]  # Not of defaults, which nobody wrote.


def test_a_server_has_its_sampling_and_template():
    _, server = load_server("use.yaml", ["adapter_name_or_path=null", "top_k=5"])
    sampling = {"temperature": 0.95, "top_p": 0.7, "top_k": 5, "max_new_tokens": 1024}
    assert sampling.items() <= server.settings.items() and server.port == 8000
    assert "<|im_start|>" in server.reader["chat_template"]


def test_tool_calls_are_trained_in_qwens_format_and_a_server_can_read_them():
    call = {"name": "f", "arguments": {"x": "雪"}}
    turns = [
        ("human", "q"),
        ("function_call", json.dumps(call)),
        ("observation", "o"),
        ("gpt", "r"),
    ]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    write_rows("data/calls.jsonl", [row | {"tools": json.dumps([{"name": "f"}])}])
    entry = {"file_name": "calls.jsonl", "formatting": "sharegpt", "columns": {"tools": "tools"}}
    write("data/dataset_info.json", {"facts": entry})
    written = f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call><|im_end|>"
    result = USER.format("<tool_response>\no\n</tool_response>")
    assert f"⟦{written}⟧\n{result}{REPLY}⟦r<|im_end|>⟧" in shown()
    assert CallFormat.of(find_inputs(configured(), resume=False).assets.template)
    with pytest.raises(UserError, match="chat template"):
        shown("template=chatml")


def test_reasoning_is_not_dropped_in_silence_when_thinking_is_off(said):
    shown("dataset=zh,talk", "template=qwen3", "enable_thinking=false")
    assert "talk.jsonl:1: a reply has reasoning" in said()

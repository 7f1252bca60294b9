"""The decoder, SFT, DPO, LoRA and generation against `transformers`, `trl` and `peft`."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import paddle
import peft
import pytest
import torch
import transformers
import trl

import wenxin_appzoo as wenxin
from tests.engines import needs, ollama_in
from tests.language import DECODER, write_byte_tokenizer
from tests.parity.oracles import random_decoder
from tests.support import read, shared, write
from wenxin_appzoo.adapters.adapter import peft_names
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.checkpoints.weights import renamed, trainable_state
from wenxin_appzoo.config import load_config
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference.gguf.llama_cpp import serving
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.models.loading import build_model, load_trained
from wenxin_appzoo.parallel.ranks import Ranks

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write a haiku about autumn rain.",
    "Explain in simple words why the sky is blue, and why sunsets are red.",
    "用一句话介绍长城。",
    "List five fruits.",
    "def fibonacci(n):",
    "Hi!",
    "Translate into German: The library opens at nine and closes at five, except on Sundays.",
    "What is 17 times 23? Show your steps.",
    "Tell me a short story about a lighthouse keeper 🐚",
]
LONG = {"original_max_position_embeddings": 24, "rope_theta": 100.0, "factor": 4.0}
VARIANTS = {
    "ernie, biases, own head": ("ernie4_5", {"use_bias": True, "tie_word_embeddings": False}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "beta_fast": 2, **LONG}}),
}


def their_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def save_oracle(variant, dtype=torch.float32):
    family, changes = VARIANTS[variant]
    sizes = {key: value for key, value in DECODER.items() if key != "model_type"}
    model = random_decoder(family, sizes | changes)
    model.to(dtype).save_pretrained("theirs", max_shard_size="20KB")
    write_byte_tokenizer(Path("theirs"))
    return their_model("theirs")


def our_model(name):
    saved = find_model(name)
    return load_trained(saved, saved.assets())


@paddle.no_grad()
def our_logits(model, rows):
    ids, layout = np.concatenate(rows), SharedPrefix(np.array([[len(row)] for row in rows]))
    return model.network.logits(model.states(ids, layout, np.arange(len(ids)))).numpy()


@torch.no_grad()
def their_logits(model, rows):
    return np.concatenate([model(torch.tensor([row])).logits[0].numpy() for row in rows])


def assert_same_gradients(ours, oracle):
    gradients = {name: parameter.grad.numpy() for name, parameter in trainable_state(ours).items()}
    if ours.base:
        gradients = {theirs: gradients[name].T for name, theirs in peft_names(ours).items()}
    else:
        gradients = renamed(gradients, ours.config.namings[0], "model.")
    theirs = {
        n.replace(".default", ""): p.grad for n, p in oracle.named_parameters() if p.requires_grad
    }
    assert gradients.keys() == theirs.keys()
    scale = max(gradient.abs().max().item() for gradient in theirs.values())
    assert scale > 1e-3
    for name, gradient in theirs.items():
        np.testing.assert_allclose(
            gradients[name], gradient, rtol=0, atol=1e-4 * scale, err_msg=name
        )


# Not id 0: ERNIE pads with it, and PyTorch gives a padding token's embedding no gradient.
ROWS = [
    np.random.default_rng(length).integers(1, 258, size=length).tolist() for length in (90, 7, 33)
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_files(here, dtype):
    oracle = save_oracle("qwen2", dtype)
    assert len(list(Path("theirs").glob("*.safetensors"))) > 1
    np.testing.assert_allclose(
        our_logits(our_model("theirs"), ROWS), their_logits(oracle, ROWS), atol=1e-4
    )


@pytest.mark.parametrize("variant", ["ernie, biases, own head", "qwen2, yarn"])
def test_each_export_computes_the_same(here, variant):
    expected = their_logits(save_oracle(variant), ROWS)
    source = wenxin.export("theirs", "paddle", "ernie-paddle") if "ernie" in variant else "theirs"
    wenxin.export(wenxin.export(source, "graph", "paddle"), "back", "huggingface")
    np.testing.assert_array_equal(their_logits(their_model("back"), ROWS), expected)
    last = wenxin.load("graph", runtime="graph").runtime(
        Examples.of([{"input_ids": row} for row in ROWS])
    )
    np.testing.assert_allclose(last, expected[np.cumsum([90, 7, 33]) - 1], atol=1e-4)


def chat(prompt, *reply):
    return [
        {"role": r, "content": c}
        for r, c in zip(("user", "assistant"), (prompt, *reply), strict=False)
    ]


def their_reply(model, tokenizer, prompt, count):
    ids = tokenizer.apply_chat_template(
        chat(prompt), add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**ids, max_new_tokens=count, do_sample=False)[0].tolist()
    return tokens, tokenizer.decode(tokens[ids["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.long
def test_smollm_logits_and_greedy_replies(here):
    oracle, tokenizer = their_model(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    rows, replies = zip(
        *(their_reply(oracle, tokenizer, prompt, 32) for prompt in PROMPTS), strict=True
    )
    error = np.abs(our_logits(our_model(SMOLLM), rows) - their_logits(oracle, rows)).max()
    print(f"largest difference in the logits of {sum(map(len, rows))} tokens: {error:.1e}")
    assert error < 1e-3

    for name in (SMOLLM, wenxin.export(SMOLLM, "graph", "paddle")):
        model = wenxin.load(name, runtime="eager" if name == SMOLLM else "graph")
        batch = model.reader.encode_items(PROMPTS, model.assets)
        prompts = [row.tolist() for row in batch.each("input_ids")]
        settings = replace(model.options.generation, max_new_tokens=32)
        tokens = {i: prompts[i] + reply.tokens for i, reply, _ in model._decode(batch, settings)}
        assert [tokens[i] for i in range(10)] == list(rows)
        assert [model.generate(prompt, max_new_tokens=32) for prompt in PROMPTS] == list(replies)


def prepared(task, rows, **model):
    """Our model and the whole of `rows` as one batch, by way of a config."""
    write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    config = {"dataset_reader": {"train_reader": {"config": {"data_path": "rows.jsonl"}}}}
    config["model"] = {"type": task, "pretrained": "theirs", **model}
    inputs = find_inputs(load_config(config, (), "train"), resume=False)
    ours, _ = build_model(inputs.model, inputs.saved, inputs.assets, Ranks(), new_head=True)
    return ours, inputs.first_reader.load(inputs.assets)


def our_loss(ours, batch):
    terms = ours.loss(ours.run(batch), batch)
    loss = sum(term / ours.count(name, batch) for name, term in terms.items())
    loss.backward()
    return loss.item()


def their_loss(trainer):
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item()


@torch.no_grad()
def move_both(ours, oracle):
    """The same random step for our trainable tensors and theirs."""
    rng, theirs = np.random.default_rng(1), dict(oracle.named_parameters())
    for name, parameter in trainable_state(ours).items():
        value = parameter.numpy() + rng.normal(0, 0.03, parameter.shape).astype(np.float32)
        parameter.set_value(value)
        if ours.base:
            values = {peft_names(ours)[name].replace(".weight", ".default.weight"): value.T}
        else:
            values = renamed({name: value}, ours.config.namings[0], "model.")
        for key, array in values.items():
            theirs[key].copy_(torch.tensor(array))


TRL = {
    "output_dir": "trl",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": [],
}
ADAPTERS = {
    "full": (None, None),
    "lora": ({"rank": 4, "alpha": 6}, {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}),
    "rslora": (
        {"rank": 4, "rslora": True, "targets": ["v_proj", "up_proj"]},
        {"r": 4, "lora_alpha": 8, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    ),
}


@pytest.fixture
def oracle(here):
    """`trl` also learns whatever follows the end token, so this template ends a turn with it."""
    model = save_oracle("qwen2")
    settings = read("theirs/tokenizer_config.json")
    write(
        "theirs/tokenizer_config.json",
        settings | {"chat_template": settings["chat_template"].replace("\n", "")},
    )
    return model


def their_trainer(kind, arguments, oracle, rows, lora, **more):
    return kind(
        model=oracle,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained("theirs"),
        peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora),
        **more,
    )


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_sft_against_trl(oracle, adapter):
    chats = [chat(prompt[:40], prompt[::-3]) for prompt in PROMPTS[:6]]
    ours, batch = prepared(
        "Sft", [{"messages": turns} for turns in chats], lora=ADAPTERS[adapter][0]
    )
    rows = [{"prompt": turns[:1], "completion": turns[1:]} for turns in chats]
    trainer = their_trainer(
        trl.SFTTrainer, trl.SFTConfig(**TRL), oracle, rows, ADAPTERS[adapter][1]
    )
    move_both(ours, trainer.model)
    assert our_loss(ours, batch) == pytest.approx(their_loss(trainer), rel=1e-5)
    assert_same_gradients(ours, trainer.model)


@pytest.mark.parametrize(
    ("loss_type", "adapter"),
    [
        *((loss, "full") for loss in ("sigmoid", "hinge", "ipo", "sppo_hard", "nca_pair")),
        ("sigmoid", "lora"),
    ],
)
def test_dpo_against_trl(oracle, loss_type, adapter):
    rows = [
        {"prompt": chat(p[:40]), "chosen": chat("", p[::-3])[1:], "rejected": chat("", p[:9])[1:]}
        for p in PROMPTS[:6]
    ]
    ours, batch = prepared("Dpo", rows, loss_type=loss_type, lora=ADAPTERS[adapter][0])
    batch = batch.with_column("reference", ours.run(batch).numpy())
    reference = their_model("theirs") if adapter == "full" else None
    arguments = trl.DPOConfig(loss_type=[loss_type], **TRL)
    trainer = their_trainer(
        trl.DPOTrainer, arguments, oracle, rows, ADAPTERS[adapter][1], ref_model=reference
    )
    move_both(ours, trainer.model)
    assert our_loss(ours, batch) == pytest.approx(their_loss(trainer), rel=1e-4)
    assert_same_gradients(ours, trainer.model)


@pytest.mark.parametrize("adapter", ["full", "lora"])
def test_kto_against_trl(oracle, adapter):
    rows = [
        {"prompt": chat(p[:40]), "completion": chat("", p[::-3])[1:], "label": i % 3 > 0}
        for i, p in enumerate(PROMPTS[:6])
    ]
    weights = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.6}
    paddle.seed(0)
    shuffled = list(datasets.Dataset.from_list(rows).shuffle(seed=0))  # As `trl` will.
    ours, batch = prepared("Kto", shuffled, lora=ADAPTERS[adapter][0], **weights)
    batch = batch.with_column("reference", ours.run(batch).numpy())
    reference = their_model("theirs") if adapter == "full" else None
    arguments = trl.KTOConfig(per_device_train_batch_size=6, seed=0, **weights, **TRL)
    trainer = their_trainer(
        trl.KTOTrainer, arguments, oracle, rows, ADAPTERS[adapter][1], ref_model=reference
    )
    move_both(ours, trainer.model)
    assert our_loss(ours, batch) == pytest.approx(their_loss(trainer), rel=1e-4)
    assert_same_gradients(ours, trainer.model)
    kl = ours.metrics(ours.observe(ours.run(batch), batch))["kl"]
    assert kl == pytest.approx(trainer._metrics["train"]["kl"][-1], abs=1e-3)
    assert (kl > 0) == (adapter == "lora")  # So both sides of its clamp are tested.


def test_a_reward_model_against_trl_and_its_export_in_transformers(here):
    save_oracle("qwen2")
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(
        "theirs", num_labels=1, dtype=torch.float32
    )
    oracle.config.pad_token_id = 1  # Only now, or that token's embedding would not learn.
    oracle.save_pretrained("theirs")
    rows = [
        {
            "prompt": chat(p[:40]),
            "chosen": chat("", p[:9] + "!")[1:],
            "rejected": chat("", p[: i * 3] + "?")[1:],
            "margin": i / 4,
        }
        for i, p in enumerate(PROMPTS[:6])
    ]
    ours, batch = prepared("Reward", rows, center_rewards_coefficient=0.3)
    arguments = trl.RewardConfig(center_rewards_coefficient=0.3, **TRL)
    trainer = their_trainer(trl.RewardTrainer, arguments, oracle, rows, None)
    assert our_loss(ours, batch) == pytest.approx(their_loss(trainer), rel=1e-5)
    assert_same_gradients(ours, trainer.model)

    chats = [row["prompt"] + row["chosen"] for row in rows]
    config = {"dataset_reader": {"train_reader": {"config": {"data_path": "rows.jsonl"}}}}
    wenxin.train(config, ["model.type=Reward", "model.pretrained=theirs", "model.lora={}"])
    for folder in ("theirs", "output/save_inference_model/inference_step_1"):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        expected = [
            model(**tokenizer.apply_chat_template(it, return_tensors="pt")).logits.item()
            for it in chats
        ]
        found = [row["score"] for row in wenxin.load(folder).predict(chats)]
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_16_bit_export_opens_in_transformers_and_peft(oracle, dtype):
    data = {"data_path": write("rows.jsonl", json.dumps({"messages": chat("Hi!", "Hello.")}))}
    model = {"type": "Sft", "pretrained": "theirs", "lora": {}, "dtype": dtype}
    model["optimization"] = {"learning_rate": 3e-2}
    config = {"dataset_reader": {"train_reader": {"config": data}}, "model": model}
    wenxin.train(config, ["trainer.max_steps=3"])
    merged = "output/save_inference_model/inference_step_3"
    stated = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert stated.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    adapter = wenxin.export("output", "adapter", "peft")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    for theirs, folder in [(their_model(merged), merged), (adapted, adapter)]:
        saved, logits = find_model(folder), their_logits(theirs, ROWS)
        ours = load_trained(saved, saved.assets(), dtype="fp32")
        np.testing.assert_allclose(our_logits(ours, ROWS), logits, rtol=0, atol=2e-4)
        assert np.abs(logits - their_logits(oracle, ROWS)).max() > 0.1


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Its run, and its greedy replies to the first prompts."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = sorted(read(shared("data/instructions/alpaca_en.json")), key=lambda row: len(str(row)))[
        :8
    ]
    data = {
        "data_path": str(write(folder / "rows.json", json.dumps(rows))),
        "batch_size": 4,
        "epoch": 2,
    }
    model = {
        "type": "Sft",
        "pretrained": SMOLLM,
        "lora": {},
        "optimization": {"learning_rate": 3e-3},
    }
    config = {"dataset_reader": {"train_reader": {"config": data}}, "model": model}
    wenxin.train(config | {"trainer": {"output_path": str(run := folder / "run")}})
    return run, wenxin.load(run, generation={"max_new_tokens": 24}).predict(PROMPTS[:3])


@needs("llama-server")
@needs("ollama")
@pytest.mark.long
def test_a_tuned_smollm_replies_and_stops_the_same_in_llama_server_and_ollama(here, tuned):
    run, replies = tuned
    export = wenxin.export(run, here / "smollm", "gguf", dtype="f16")
    assert read(export / "llama_cpp_check.json")["result"] == "passed"
    assert "stop" in [it["finish_reason"] for it in replies]
    with serving(export / "model.gguf", 256) as server, ollama_in(here) as ollama:
        name = ollama.create(export)
        for prompt, ours in zip(PROMPTS, replies, strict=False):
            chat, expected = (
                [{"role": "user", "content": prompt}],
                (ours["output"], ours["finish_reason"]),
            )
            answer = server.ask("POST", "/v1/chat/completions", messages=chat, max_tokens=24)
            [choice] = answer["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == expected
            answer = ollama.chat(name, chat, {"num_predict": 24})
            assert (answer["message"]["content"], answer["done_reason"]) == expected


@pytest.mark.long
def test_a_tuned_smollm_replies_the_same_in_transformers_and_peft(here, tuned):
    run, ours = tuned[0], [reply["output"] for reply in tuned[1]]
    wenxin.export(run, "adapter", "peft")
    merged = run / "save_inference_model/inference_step_4"
    assert ours != wenxin.load(SMOLLM).generate(PROMPTS[:3], max_new_tokens=24)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
    for theirs, folder in [(their_model(merged), merged), (adapted, "adapter")]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert [their_reply(theirs, tokenizer, prompt, 24)[1] for prompt in PROMPTS[:3]] == ours

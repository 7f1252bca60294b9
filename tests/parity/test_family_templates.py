"""The published chat templates of Qwen3, Gemma 3 and Mistral, of which `trl` has copies.

Each gets a small tokenizer that is built like its family's own.
"""

from pathlib import Path

import pytest
import transformers
import trl
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import wenxin_appzoo as wenxin
from tests.experts import write_experts
from tests.language import write_language_tasks, write_rows
from tests.parity.families import CASES, served
from tests.support import write
from tests.thinking import DATA, learned_runs
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.config import load_config

pytestmark = pytest.mark.usefixtures("one_thread")

EMPTY_THINK = "<think>\n\n</think>\n\n"
LEARN_EMPTY = f"{DATA}.train_on_empty_think=true"
# The family, and the text of a learned reply.
TEMPLATES = {
    "qwen3": ("qwen3", EMPTY_THINK + "{}<|im_end|>"),
    "qwen3_v2": ("qwen3", EMPTY_THINK + "{}<|im_end|>"),
    "qwen3_instruct_2507": ("qwen3", "{}<|im_end|>"),
    "gemma3": ("gemma3_text", "{}<end_of_turn>"),
    "mistral": ("mistral", " {}</s>"),
    "mistral_v2": ("mistral", " {}</s>"),
    "mistral_v3": ("mistral", "{}</s>"),
}
THINKING = ["qwen3", "qwen3_v2"]
DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the sky like?"},
    {"role": "assistant", "content": "The sky is blue."},
    {"role": "user", "content": "And 雪?"},
    {"role": "assistant", "content": "白😀\nlike the clouds"},
]


def tokenizer_like(family):
    """With its settings. Ids 0 and 1 are `bos` and `eos`, as in the tiny configs."""
    texts = [turn["content"] for turn in DIALOGUE] * 3
    if family == "qwen3":
        special, alphabet = (
            ["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
            pre_tokenizers.ByteLevel.alphabet(),
        )
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=300, special_tokens=special, initial_alphabet=alphabet
        )
        tokenizer.train_from_iterator(texts, trainer)
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        return tokenizer, {"eos_token": special[1], "pad_token": special[0]}
    tokenizer, steps = (
        Tokenizer(models.BPE(unk_token="<unk>")),
        [decoders.Replace("▁", " "), decoders.Fuse()],
    )
    if family == "mistral":  # Only the start of a text gains a space.
        special = ["<s>", "</s>", "<unk>"]
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", 1))
    else:
        special = ["<bos>", "<eos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    alphabet = [*map(chr, range(33, 127)), "\n"]
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=130, special_tokens=special, initial_alphabet=alphabet),
    )
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{special[0]} $A", special_tokens=[(special[0], 0)]
    )
    return tokenizer, dict(zip(("bos_token", "eos_token", "unk_token"), special, strict=False))


def set_up(folder, template):
    family = TEMPLATES[template][0]
    tokenizer, settings = tokenizer_like(family)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 1024}
    model = write_experts(folder / "model", CASES[family].config | sizes, std=0.05)
    text = (
        Path(trl.__file__)
        .with_name("chat_templates")
        .joinpath(f"{template}.jinja")
        .read_text(encoding="utf-8")
    )
    write(model / "tokenizer.json", tokenizer.to_str())
    write(model / "tokenizer_config.json", settings | {"chat_template": text})
    write_language_tasks(folder, model)
    return transformers.PreTrainedTokenizerFast.from_pretrained(model)


def encoded(messages, **row):
    """The ids of a training row, and each run of them that is learned."""
    write_rows("sft.jsonl", [{"messages": messages, **row}])
    inputs = find_inputs(load_config("sft.json", [LEARN_EMPTY], "train"), resume=False)
    runs = learned_runs(inputs.first_reader.load(inputs.assets))
    return sorted(runs, key=lambda run: len(run[0]))


def assert_learned(tokenizer, messages, replies, **row):
    """Each reply comes after just the prompt that generation would give it."""
    found = encoded(messages, **row)
    assert len(found) == len(replies)
    for (before, learned), (turn, text) in zip(found, replies.items(), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, **row)
        assert before == prompt["input_ids"]
        assert tokenizer.decode(before + learned) == tokenizer.decode(before) + text


@pytest.mark.parametrize("template", TEMPLATES)
def test_exactly_the_replies_are_learned(here, template):
    tokenizer, reply = set_up(here, template), TEMPLATES[template][1]
    messages = DIALOGUE[template == "mistral_v3" :]  # It has no system turn.
    turns = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    replies = {turn: reply.format(messages[turn]["content"]) for turn in turns}
    assert_learned(tokenizer, messages[:-2], {turns[0]: replies[turns[0]]})
    assert_learned(tokenizer, messages, replies)


def test_qwen3_learns_reasoning_and_tool_calls(here):
    tokenizer, thought = set_up(here, "qwen3"), "<think>\nHm.\n</think>\n\n"
    for reply in ({"content": "Blue.", "reasoning_content": "Hm."}, {"content": f"{thought}Blue."}):
        messages = [DIALOGUE[1], {"role": "assistant", **reply}]
        assert_learned(tokenizer, messages, {1: f"{thought}Blue.<|im_end|>"})
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
    messages = [DIALOGUE[1], {"role": "assistant", "content": "", "tool_calls": [call]}]
    written = '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call><|im_end|>'
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert_learned(tokenizer, messages, {1: EMPTY_THINK + written}, tools=tools)


@pytest.mark.parametrize(
    ("template", "messages", "row", "message"),
    [
        ("mistral_v3", DIALOGUE, {}, "must alternate"),
        ("mistral", DIALOGUE, {"tools": [{"name": "look"}]}, "leaves out the tools"),
        ("gemma3", DIALOGUE, {"tools": [{"name": "look"}]}, "leaves out the tools"),
        ("gemma3", [DIALOGUE[1], DIALOGUE[2] | {"content": "a<end_of_turn>b"}], {}, "end it early"),
        ("gemma3", [DIALOGUE[1], DIALOGUE[2] | {"reasoning_content": "Hm."}], {}, "reasoning"),
    ],
)
def test_what_a_template_cannot_write_is_refused(here, template, messages, row, message):
    set_up(here, template)
    with pytest.raises(wenxin.UserError, match=message):
        encoded(messages, **row)


@pytest.mark.parametrize("template", ["qwen3", "gemma3", "mistral"])
def test_a_tuned_model_stops_at_the_end_token_here_and_in_transformers(here, template):
    tokenizer = set_up(here, template)
    write_rows("sft.jsonl", [{"messages": DIALOGUE[1:3]}])
    wenxin.train(
        "sft.json", [LEARN_EMPTY, "trainer.max_steps=60", "dataset_reader.dev_reader=null"]
    )
    (found,) = wenxin.load("run").predict(DIALOGUE[1:2], max_new_tokens=40)
    said = EMPTY_THINK * (template in THINKING) + DIALOGUE[2]["content"]
    assert found == {"output": said, "finish_reason": "stop"}
    ((before, learned),) = encoded(DIALOGUE[1:3])
    greedy = {"temperature": 0, "max_tokens": 40}
    chat = served("run", "/v1/chat/completions", {"messages": DIALOGUE[1:2], **greedy})
    assert chat["choices"][0]["message"]["content"] == DIALOGUE[2]["content"]
    text = served("run", "/v1/completions", {"prompt": before, **greedy})["choices"][0]["text"]
    assert tokenizer.decode(before) + text == tokenizer.decode(before + learned[:-1])

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        wenxin.export("run", "tuned", "huggingface")
    )
    inputs = tokenizer.apply_chat_template(
        DIALOGUE[1:2], add_generation_prompt=True, return_tensors="pt"
    )
    assert theirs.generate(**inputs, max_new_tokens=40)[0].tolist() == before + learned

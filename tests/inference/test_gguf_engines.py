"""GGUF exports of tiny models in llama.cpp and in Ollama, on loopback."""

import subprocess
from functools import cache

import pytest

import wenxin_appzoo as wenxin
from tests.engines import FAMILIES, needs, ollama_in, with_template, write_family
from tests.language import prompt_ids, write_language_tasks, write_rows
from tests.support import read, write
from tests.thinking import DATA, TEMPLATES, reply, user
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.conversations.turns import Conversation, read_turns
from wenxin_appzoo.inference.gguf import export as gguf_export
from wenxin_appzoo.inference.gguf.llama_cpp import serving
from wenxin_appzoo.networks.families import llama

pytestmark = [pytest.mark.slow, needs("llama-server")]
SYSTEM = {"role": "system", "content": ' Be "brief".\n'}
CHATS = [
    [user("hi 12")],
    [SYSTEM, user(" 你好\n")],
    [user("a"), reply("b", thought="x"), user("c")],
    [SYSTEM, user("a"), reply(" b\n"), user("the train"), reply("好"), user("{{ .System }}")],
]
ODD_TEXT = 'Say """hi"""\n{{ .Prompt }} \\n {% x %}\t\u200b小文\nPARAMETER stop "a"'


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a family's tiny model, and its export."""
    folder = tmp_path_factory.mktemp("families")

    @cache
    def export(family):
        model = write_family(folder / "models" / family, family)
        return model, wenxin.export(model, folder / family, "gguf")

    return export


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_in(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run that knows its facts, with a system text of its own and without thinking."""
    folder = tmp_path_factory.mktemp("tuned")
    model = write_family(folder / "model", "qwen3")
    write_language_tasks(
        folder, with_template(model, TEMPLATES["qwen3"].replace("</s>", "<|im_end|>"))
    )
    config = read(folder / "sft.json")
    config["dataset_reader"]["train_reader"]["config"] |= {"default_system": ODD_TEXT}
    settings = [
        f"{DATA}.enable_thinking=false",
        f"{DATA}.epoch=25",
        "dataset_reader.dev_reader=null",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        wenxin.train(config, settings)
        return folder / "run", wenxin.export("run", folder / "tuned", "gguf")


def our_prompt(model, chat, thinking=None):
    template = find_model(model).assets().template.thinking(thinking)
    return template.text.prompt(Conversation(read_turns(chat)))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_our_probabilities_in_llama_cpp(exported, family):
    found = read(exported(family)[1] / "llama_cpp_check.json")
    assert (found["result"], found["prompts"]) == ("passed", 4)
    assert 0 < found["probabilities"]["error"] < 0.005
    assert ("<|end_of_sentence|>" in found["stops"]) == family.startswith("ernie")


@needs("llama-quantize")
@pytest.mark.parametrize("dtype", ["bf16", "q8_0", "q4_k_m"])
def test_other_types_are_checked_too(here, exported, dtype):
    model, wide = exported("ernie4_5_moe")
    export = wenxin.export(model, "out", "gguf", dtype=dtype)
    found, first = (read(it / "llama_cpp_check.json") for it in (export, wide))
    assert (found["result"], found["type"]) == ("passed", dtype.upper())
    assert found["probabilities"]["error"] > first["probabilities"]["error"]
    assert found.get("before_quantizing", {}).get("type") == ("F16" if "_k" in dtype else None)
    assert [path.name for path in export.glob("model.*")] == ["model.gguf"]


def test_a_row_with_a_word_that_only_llama_cpp_takes_for_special_passes(here):
    model = write_family(here / "model", "qwen2")
    spec = read(model / "tokenizer.json")
    vocabulary = spec["model"]["vocab"]
    vocabulary["</s>"] = vocabulary.pop("".join(spec["model"]["merges"].pop()))
    write(model / "tokenizer.json", spec)
    write_rows("rows.jsonl", [{"instruction": "Is <s>this</s> valid?", "output": "Yes."}])
    found = read(wenxin.export(model, "out", "gguf", data="rows.jsonl") / "llama_cpp_check.json")
    assert (found["result"], found["real_rows"]) == ("passed", 1)
    assert "reads </s> in a prompt" in str(found["notes"])


def unpermuted(patch):
    patch.setattr(llama, "interleave_heads", lambda size, values: values)


def with_keys(keys):
    right = gguf_export.metadata
    return lambda patch: patch.setattr(gguf_export, "metadata", lambda *it: right(*it) | keys)


@pytest.mark.parametrize(
    ("family", "spoil", "message"),
    [
        ("llama", unpermuted, "probabilities differ"),
        (
            "llama",
            with_keys({"tokenizer.chat_template": "[INST]{{ messages[0].content }}"}),
            "prompt differs",
        ),
        ("qwen2", with_keys({"tokenizer.ggml.pre": "gpt-2"}), "token ids differ"),
        ("ernie4_5", with_keys({"tokenizer.ggml.eot_token_id": 2}), "does not stop at <.end_of_s"),
    ],
    ids=["permutation", "template", "splitter", "stop"],
)
def test_a_fault_that_is_put_in_fails_the_check(
    here, exported, monkeypatch, family, spoil, message
):
    (model, _), started, start = exported(family), [], subprocess.Popen.__init__
    spoil(monkeypatch)
    monkeypatch.setattr(
        subprocess.Popen,
        "__init__",
        lambda it, *a, **k: (started.append(it), start(it, *a, **k))[1],
    )
    with pytest.raises(UserError, match=f"fails its check in llama.cpp.*{message}"):
        wenxin.export(model, "out", "gguf", dtype="q8_0")
    assert not list(here.iterdir())
    assert [it.poll() is not None for it in started if "llama-server" in it.args] == [True]


def test_a_tuned_model_has_its_template_replies_and_stops_in_llama_server(tuned):
    (run, export), asked = tuned, [user("雪")]
    found = read(export / "llama_cpp_check.json")
    assert found["real_rows"] == 7 and "banana" not in str(found)
    with serving(export / "model.gguf", 256) as server:
        prompt = server.prompt(asked, [])
        assert ODD_TEXT in prompt and prompt.endswith("<think>\n\n</think>\n\n")
        assert server.ids(prompt) == prompt_ids(find_model(run).assets().template, asked)
        [choice] = server.ask("POST", "/v1/chat/completions", messages=asked, max_tokens=20)[
            "choices"
        ]
    assert wenxin.load(run).generate(["雪"]) == ["白😀"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("白😀", "stop")


@needs("ollama")
def test_a_tuned_model_has_its_template_replies_and_stops_in_ollama(tuned, ollama):
    run, name = tuned[0], ollama.create(tuned[1])
    for chat in CHATS:
        assert ollama.prompt(name, chat) == our_prompt(run, chat)
    answer = ollama.chat(name, [user("雪")], {"num_predict": 20})
    assert (answer["message"]["content"], answer["done_reason"]) == ("白😀", "stop")
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert "does not support tools" in ollama.chat(name, CHATS[0], tools=tools)["error"]


@needs("ollama")
@pytest.mark.parametrize("family", ["mistral", "qwen2", "ernie4_5"])
def test_ollama_writes_our_prompts(exported, ollama, family):
    model, name = exported(family)[0], ollama.create(exported(family)[1])
    tokenizer = wenxin.load_tokenizer(model)
    for chat in CHATS:
        ours = our_prompt(model, chat)
        assert ollama.prompt(name, chat) == ours.removeprefix("<s>")  # It adds that itself.
        counted = ollama.chat(name, chat, {"num_predict": 1})["prompt_eval_count"]
        assert counted == len(tokenizer.ids([ours])[0])
    without = our_prompt(model, CHATS[0], thinking=False).removeprefix("<s>")
    assert ollama.prompt(name, CHATS[0], think=False) == without
    with_result = [user("a"), {"role": "tool", "content": "b"}]
    assert "takes no messages with these roles" in ollama.prompt(name, with_result)

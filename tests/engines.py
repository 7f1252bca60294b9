"""Tiny models of each family for GGUF, and Ollama on loopback."""

import io
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import httpx
import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.experts import write_experts
from tests.language import DECODER
from tests.support import read, write

_SIZES = {key: value for key, value in DECODER.items() if key != "model_type"}
_SIZES |= {"vocab_size": 448, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
_SIZES |= {"max_position_embeddings": 512, "eos_token_id": None}
_EXPERTS = {"moe_intermediate_size": 32, "tie_word_embeddings": False}
_SHORT = {"factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {
        **dict.fromkeys(("attention_bias", "mlp_bias"), True),
        "tie_word_embeddings": False,
        "rope_scaling": _SHORT | {"type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4},
    },
    "mistral": {"sliding_window": 100, "head_dim": 32},
    "qwen2": {"rope_scaling": _SHORT | {"type": "yarn"}},
    "qwen3": {"head_dim": 32, "rope_theta": 1e6},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window": 16,
        "query_pre_attn_scalar": 64,
        "rope_local_base_freq": 100,
        "rope_scaling": {"type": "linear", "factor": 8.0},
    },
    "ernie4_5": {"head_dim": 32},
    "ernie4_5_moe": _EXPERTS | {"moe_num_experts": 4, "moe_k": 2, "num_hidden_layers": 3},
}
_CORPUS = [
    "The train leaves at nine, and she's sure that the weather is fine there. Answer briefly.",
    "今天天气很好，我们一起去公园散步吧！ user assistant system 12 30 42 1234 2024",
    "def area(r):\n    if r < 0:\n        return None\n\n\n",
] * 4
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = (
    "{% for it in messages %}{% set text = it.content %}"
    "{% if it.role == 'assistant' and not loop.last %}"
    "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
    "<|im_start|>{{ it.role }}\n{{ text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)
# As Mistral's: the system text goes into the last user turn.
INSTRUCT = (
    "{{ bos_token }}{% for it in messages %}{% if it.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ it.content }}[/INST]{% elif it.role == 'assistant' %} {{ it.content | trim }}"
    "{{ eos_token }}{% endif %}{% endfor %}"
)
# As ERNIE's: it ends a reply with a token that llama.cpp knows nothing of.
ERNIE = (
    "{{ cls_token }}{% for it in messages %}{{ it.role }}: {{ it.content | trim }}"
    "{{ sep_token if it.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_byte_bpe(folder, words=QWEN_WORDS, template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    write(folder / "tokenizer.json", tokenizer.to_str())
    write(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": template})


@cache
def _pieces(**changes):
    options = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"hard_vocab_limit": False, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=(file := io.BytesIO()), **options | changes
    )
    return file.getvalue()


def write_sentencepiece(folder, settings, **changes):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(_pieces(**changes))
    usual = {"tokenizer_class": "LlamaTokenizer", "chat_template": INSTRUCT}
    write(folder / "tokenizer_config.json", usual | settings)


def write_family(folder, family, **changes):
    """With the kind of tokenizer and of template that the family has."""
    write_experts(folder, _SIZES | {"model_type": family} | FAMILIES[family], 0.15, **changes)
    if family.startswith("qwen"):
        write_byte_bpe(folder)
    elif family.startswith("ernie"):
        marks = {"cls_token": "<|begin_of_sentence|>", "sep_token": "<|end_of_sentence|>"}
        settings = marks | {"tokenizer_class": "Ernie4_5_Tokenizer", "chat_template": ERNIE}
        whole = {"control_symbols": ",".join(marks.values()), "user_defined_symbols": "1,2,▁▁,<b>"}
        write_sentencepiece(folder, settings, add_dummy_prefix=False, **whole)
    else:
        spaces = {"llama": {}, "mistral": {"legacy": False}}
        write_sentencepiece(folder, spaces.get(family, {"add_prefix_space": False}))
    return folder


def with_template(folder, template):
    path = folder / "tokenizer_config.json"
    write(path, read(path) | {"chat_template": template})
    return folder


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on the PATH")


class Ollama:
    def __init__(self, client, environment):
        self.client, self._environment = client, environment

    def create(self, export):
        command = ["ollama", "create", export.name, "-f", export / "Modelfile"]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return export.name

    def chat(self, model, messages, options=(), **more):
        body = {"model": model, "messages": messages, "stream": False, **more}
        options = {"num_thread": 1, **dict(options)}
        return self.client.post("/api/chat", json=body | {"options": options}).json()

    def prompt(self, model, messages, **more):
        answer = self.chat(model, messages, _debug_render_only=True, **more)
        return answer.get("error") or answer["_debug_info"]["rendered_template"]


@contextmanager
def ollama_in(folder):
    """It has its own home, and none of the user's settings or proxies."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": host}
    environment |= {"OLLAMA_MODELS": str(folder / "models"), "OLLAMA_NO_CLOUD": "1"}
    # As its own proxy, it can reach no other host.
    environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{host}")
    environment["OLLAMA_MAX_LOADED_MODELS"] = "1"
    client = httpx.Client(base_url=f"http://{host}", timeout=60, trust_env=False)
    with client, (folder / "ollama.log").open("wb") as log:
        server = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
        try:
            for _ in range(1200):
                assert server.poll() is None, (folder / "ollama.log").read_text()
                with suppress(httpx.TransportError):
                    client.get("/api/version")
                    break
                time.sleep(0.05)
            yield Ollama(client, environment)
        finally:
            server.terminate()  # It then ends its runners.
            try:
                server.wait(30)
            finally:
                server.kill()

"""Generation compiles a block only if it is unchanged.

Each change multiplies the first MLP's output, so a plain Llama with such weights is the oracle.
"""

import pytest
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.language import FACTS, write_decoder
from tests.servers import ask, started
from tests.support import write
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.block import CompiledBlocks

MODULE = """
from dataclasses import dataclass
from wenxin_appzoo import DecoderBlock, Model, register

def forward(block, hidden, context):
    hidden = block.attention_out(block.attend(block.attention_norm(hidden), context), hidden)
    return hidden - 2 * block.feed_forward(block.mlp_norm(hidden), context)

class Block(DecoderBlock):
    forward = forward

@register
class Changed(Model.by_name("Sft")):
    @dataclass(frozen=True, kw_only=True)
    class Options(Model.by_name("Sft").Options):
        change: str = ""

    def __init__(self, options, config, assets):
        super().__init__(options, config, assets)
        block = self.network.blocks[0]

        class Down(type(block.down)):
            def forward(self, x, residual=None):
                return super().forward(-2 * x, residual)

        match options.change:
            case "subclass":
                self.network.blocks[0] = Block(block.spec)
            case "instance":
                block.forward = lambda *arguments: forward(block, *arguments)
            case "method":
                usual = block.feed_forward
                block.feed_forward = lambda x, context, residual: residual - 2 * usual(x, context)
            case "hook":
                block.register_forward_post_hook(lambda it, given, _: forward(it, *given))
            case "inner hook":
                block.down.register_forward_pre_hook(lambda _, given: (-2 * given[0], given[1]))
            case "sublayer":
                block.down = Down(block.down.spec)
"""


def replies(name):
    return wenxin.load(name).generate(list(FACTS), max_new_tokens=6)


def save(change):
    write("changed.py", MODULE)
    unmoved = "trainer.max_steps=1", "model.optimization.learning_rate=0"
    stated = 'imports=["changed"]', "model.type=Changed", f"model.change={change}"
    wenxin.train("sft.json", [*stated, *unmoved])


@pytest.fixture(scope="module")
def expected(tmp_path_factory, decoder):
    folder = write_decoder(tmp_path_factory.mktemp("scaled"))
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= -2
    save_file(weights, folder / "model.safetensors")
    texts = replies(folder)
    assert texts != replies(decoder)
    return texts


@pytest.mark.parametrize("change", ["instance", "method", "hook", "inner hook", "sublayer"])
def test_a_changed_block_is_honored(own_classes, language_tasks, expected, change):
    save(change)
    assert replies("run") == expected


def test_a_subclassed_block_is_honored_by_a_server_too(own_classes, language_tasks, expected):
    save("subclass")
    assert replies("run") == expected
    with started("serve", "run", "--imports", "changed") as server:
        for prompt, text in zip(FACTS, expected, strict=True):
            body = {"messages": ask(prompt), "max_tokens": 6, "temperature": 0}
            answer = server.request("POST", "/v1/chat/completions", json=body).json()
            assert answer["choices"][0]["message"]["content"] == text


def test_a_patched_class_is_honored(decoder, expected, monkeypatch):
    usual = wenxin.DecoderBlock.feed_forward

    def scaled(block, x, context, residual):
        return residual + (1 if block.spec.index else -2) * usual(block, x, context)

    monkeypatch.setattr(wenxin.DecoderBlock, "feed_forward", scaled)
    assert replies(decoder) == expected


@pytest.mark.skipif(native.library is None, reason="needs the compiled kernels")
def test_an_unchanged_block_is_compiled(own_classes, language_tasks, monkeypatch):
    save("none")
    calls, call = [], CompiledBlocks.__call__
    monkeypatch.setattr(CompiledBlocks, "__call__", lambda *them: calls.append(1) or call(*them))
    replies("run")
    assert calls

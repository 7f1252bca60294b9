"""Several adapters on one base, against each merged into it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.experts import MOE, write_experts
from tests.forking import forked
from tests.language import DECODER, FACTS, write_decoder, write_language_tasks
from tests.servers import ask, started
from tests.stepping import finish, scores_of, steps, submit, train_adapter, with_adapters
from wenxin_appzoo.serving.batching import GenerationEngine
from wenxin_appzoo.serving.options import Limits


def answer(client, model, text):
    settings = {"temperature": 0, "max_tokens": 14, "logprobs": True}
    return client.chat.completions.create(model=model, messages=ask(text), **settings)


def test_each_request_gets_its_own_adapter_and_template_in_a_mixed_batch(talker, here):
    base = talker.parent / "base"
    write_language_tasks(here, base)
    train_adapter("other", 'model.lora={"rank": 3, "targets": ["v_proj", "down_proj"]}')
    wenxin.export("other", "peft", format="peft")
    (here / "peft/wenxin.json").unlink(), (here / "peft/checksums.xxh128").unlink()
    paths = {"base": base, "talker": talker, "other": "other", "peft": "peft"}
    flags = [f"{name}={path}" for name, path in list(paths.items())[1:]]
    flags = "--served-model-name", "base", "--max-model-len", 96, "--lora", *flags, "thread_num=1"
    asked = [(name, thing) for thing in FACTS for name in paths]
    with started("serve", base, *flags, cwd=here) as server, server.client() as client:
        listed = [(it.id, getattr(it, "parent", None)) for it in client.models.list()]
        with ThreadPoolExecutor(16) as pool:
            mixed = list(pool.map(lambda it: answer(client, *it), asked))
        alone = [answer(client, *it) for it in asked]
    assert listed == [("base", None), ("talker", "base"), ("other", "base"), ("peft", "base")]
    assert [it.choices for it in mixed] == [it.choices for it in alone]
    for name, path in paths.items():
        replies = [it.choices[0].message.content for it in mixed if it.model == name]
        assert replies == wenxin.load(path).generate(list(FACTS), max_new_tokens=14)
    assert len({it.choices[0].message.content for it in mixed[:3]}) == 3


@pytest.mark.parametrize("network", [DECODER, MOE], ids=["dense", "moe"])
def test_scores_are_those_of_the_merged_models(here, network):
    write_language_tasks(here, write_experts(here / "base", network))
    train_adapter("a", "model.lora.rank=4")
    train_adapter("b", 'model.lora={"rank": 2, "targets": ["up_proj"], "rslora": true}')
    model, prompts = with_adapters(wenxin.load("base"), "base", "a", "b"), ["sky", "a ripe banana"]
    engine, names = GenerationEngine(model.runtime, Limits(max_prefill_tokens=30)), ["a", None, "b"]
    sent = {
        (n, p): submit(engine, model, p, n, max_new_tokens=5)[1] for p in prompts for n in names
    }
    finish(engine)
    for (name, prompt), found in sent.items():
        merged = wenxin.load(name or "base")
        _, expected = submit(
            own := GenerationEngine(merged.runtime, Limits()), merged, prompt, max_new_tokens=5
        )
        finish(own)
        np.testing.assert_allclose(scores_of(found), scores_of(expected), atol=1e-4)
    assert len({scores_of(sent[name, "sky"])[0] for name in names}) == 3

    def served(lookup):
        """A step has one request's draft, and part of another's prompt."""
        engine = GenerationEngine(model.runtime, Limits(max_prefill_tokens=30))
        settings = {"prompt_lookup_num_tokens": lookup, "logit_bias": {"70": 100}}
        first, early = submit(engine, model, [70] * 12, "a", max_new_tokens=30, **settings)
        steps(engine, 2)
        _, late = submit(engine, model, list(range(60, 130)), max_new_tokens=3)
        finish(engine)
        assert bool(first.reply.drafted) == bool(lookup)
        return scores_of(early) + scores_of(late)

    plain = served(0)
    assert len(plain) == 33
    np.testing.assert_allclose(served(5), plain, atol=1e-4)


@pytest.mark.parametrize(
    ("lora", "words", "message"),
    [
        ('{"dora": true}', "base a=a", "Dora, not plain LoRA. Serve it by itself"),
        ('{"modules_to_save": ["embed_tokens"]}', "base a=a", "trains embed_tokens whole"),
        ("{}", "other a=a", "trained on other weights"),
        (None, "base a=other", "is a whole model"),
        (None, "base a=x a=y", "another NAME"),
        (None, "base path", "NAME=PATH"),
        (None, "base default=x", "names the base"),
    ],
)
def test_an_adapter_that_would_not_be_itself_is_refused(here, lora, words, message):
    write_language_tasks(here, write_decoder(here / "base"))
    write_decoder(here / "other", seed=1)
    if lora:
        train_adapter("a", f"model.lora={lora}")
    model, *adapters = words.split()
    done = forked("wenxin", "serve", model, "--port", 0, "--lora", *adapters, check=False)
    assert done.returncode == 2 and message in done.stderr


def test_an_adapter_of_quantized_weights_warns_on_float_ones(here):
    write_language_tasks(here, write_decoder(here / "base"))
    train_adapter("a", "model.lora={}", "model.quantization.type=nf4")
    with started("serve", "base", "--lora", "a=a", cwd=here) as server:
        assert "trained on nf4 weights, and runs here on float" in server.log.read_text()
    with started("serve", "base", "quantization=nf4", "--lora", "a=a", cwd=here) as server:
        assert "trained on" not in server.log.read_text()
        found = answer(server.client(), "a", "sky").choices[0].message.content
    assert found == wenxin.load("a").generate("sky", max_new_tokens=14)

"""Batched generation on an accelerator: what it gives, against the CPU, and what it launches."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.experts import MOE, write_experts
from tests.gpu import simulator
from tests.gpu.simulator import memory
from tests.gpu.support import DEVICE
from tests.kernels.support import random
from tests.language import DECODER, FACTS, write_decoder, write_language_tasks
from tests.pictures import COLOURS, question, shape, write_picture_tasks
from tests.servers import ask, started
from tests.stepping import finish, scores_of, submit, train_adapter, with_adapters
from wenxin_appzoo.inference.generation.batch_sampling import pick_tokens, weights_of
from wenxin_appzoo.inference.generation.grammar import constrain
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.sampling import Sampler
from wenxin_appzoo.inference.generation.structure import Structure
from wenxin_appzoo.inference.generation.thinking import TurnLayout
from wenxin_appzoo.kernels import fast_paths, kv_cache
from wenxin_appzoo.kernels.batched_cache import BatchedCache
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.precision import HALF_TYPES
from wenxin_appzoo.serving.batching import GenerationEngine
from wenxin_appzoo.serving.options import Limits

PROMPTS, REPLIES = list(FACTS), list(FACTS.values())
GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 100, "sliding_window_pattern": 2}
NETWORKS = {
    "gqa": DECODER,
    "gemma": DECODER | GEMMA | {"model_type": "gemma3_text", "sliding_window": 5},
    "moe": MOE | {"moe_k": 8},  # With all experts in use, rounding cannot pick others.
}
TOLERANCES = {"fp32": 2e-3, "fp16": 1e-2, "bf16": 6e-2}
PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.4, "presence_penalty": -0.3}
SETTINGS = [
    {},
    PENALTIES,
    {"temperature": 1.5},
    {"temperature": 1e-9},
    {"temperature": 2, "top_k": 9},
    {"temperature": 0.8, "top_p": 0.83},
    {"temperature": 1, "top_p": 0},
    {"temperature": 3, "top_k": 999, "frequency_penalty": 1},
    {"temperature": 2, "top_k": -1, "min_p": 0.2, "logit_bias": {"3": -100, "9": 4}, **PENALTIES},
    {"temperature": 3, "top_k": 30, "top_p": 0.62, **PENALTIES},
]


def load(folder, precision="fp32", place=DEVICE, **options):
    return wenxin.load(folder, PADDLE_PLACE_TYPE=place, dtype=precision, **options)


def tied_logits(seed=0):
    """In steps, as 16-bit logits are, so that top_k and top_p end among equals."""
    logits = np.round(np.random.default_rng(seed).normal(size=200) * 4) / 2
    logits[[3, 150]], logits[[0, 77, 199]] = logits.max(), -np.inf
    return logits.astype(np.float32)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It knows FACTS by heart, through a window that is shorter than its prompts."""
    folder = tmp_path_factory.mktemp("trained")
    base = write_decoder(folder / "base", model_type="mistral", sliding_window=9)
    write_language_tasks(folder, base)
    settings = ["dataset_reader.train_reader.config.epoch=60", "dataset_reader.dev_reader=null"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        wenxin.train("sft.json", [*settings, "trainer.PADDLE_PLACE_TYPE=cpu"])
    return folder / "run"


@pytest.mark.parametrize("network", NETWORKS)
def test_logits_follow_the_cpus_as_sequences_join_and_leave(here, network, precision, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_SPARE", 2)
    write_experts(here / "model", NETWORKS[network])

    def logits(model):
        decoding, rng = model.runtime.start([60] * 3), np.random.default_rng(0)

        def feed(*counts):
            return decoding.feed([rng.integers(250, size=n).tolist() for n in counts]).numpy()

        found = [feed(12, 1, 7), feed(1, 1, 1), feed(1, 0, 1), feed(20, 3, 0)]
        decoding.keep([0, 1])
        decoding.add(60)
        found += [feed(0, 0, 9), feed(1, 1, 1)]
        decoding.keep([1])
        return np.concatenate([*found, feed(1)])

    expected = logits(load("model", place="cpu"))
    error = np.abs(logits(load("model", precision)) - expected).max()
    assert error <= TOLERANCES[precision] * np.abs(expected).max()


@pytest.mark.parametrize("gpu", [None, pytest.param("v100", marks=pytest.mark.simulated)])
def test_huge_biases_of_queries_and_keys_cost_no_precision(precision, gpu, monkeypatch):
    """Qwen2 has them. They add one number to all of a query's scores, here beyond fp16's range."""
    if gpu and (DEVICE != "gpu" or precision == "bf16"):
        pytest.skip("needs a GPU of this type")
    heads, dtype = Heads(4, 2, 64), HALF_TYPES.get(precision, "float32")
    qkv = paddle.to_tensor(random(3, 14, heads.width)).astype(dtype).astype("float32").numpy()

    def attended(bias, dtype):
        qkv[:, :, : 6 * 64 : 64] = bias
        cache, found = BatchedCache(), []
        for counts in ([9], [1], [2, 5], [1, 1, 1], [1, 0, 1]):
            if len(counts) > len(cache.lengths):
                cache.add(14)
            if counts == [1, 0, 1]:  # The first sequence goes through the prefix cache.
                spans = cache.read(0, 0, 5), cache.read(0, 5, 13)
                cache.keep([1, 2])
                cache.add(14)
                for span in spans:
                    cache.append(0, span)
            rows = [
                x[n : n + count] for x, n, count in zip(qkv, cache.lengths, counts, strict=False)
            ]
            new = paddle.to_tensor(np.concatenate(rows)).astype(dtype)
            found.append(cache.extend(counts).attend(new, heads, 0.0, 0).astype("float32").numpy())
        return np.concatenate(found)

    monkeypatch.setattr(fast_paths, "_verdicts", {})  # Those for a V100 must not outlast the test.
    with simulator.as_device(gpu) if gpu else nullcontext():
        found = attended(30 if precision == "fp32" else 768, dtype)
    np.testing.assert_allclose(found, attended(0, "float32"), atol=2 * TOLERANCES[precision])


def test_greedy_text_is_the_cpus_alone_batched_and_streamed(trained, precision):
    assert load(trained, place="cpu").generate(PROMPTS) == REPLIES
    model = load(trained, precision)
    assert model.generate(PROMPTS) == REPLIES
    assert model.generate("coal") == "".join(model.stream("coal")) == FACTS["coal"]


def test_images_among_texts_get_the_cpus_replies(here):
    write_picture_tasks(here, tie_word_embeddings=False)
    prompts = [ask("No image."), *([question(shape(colour))] for colour in list(COLOURS)[:2])]
    expected = load("model", place="cpu").generate(prompts, max_new_tokens=4)
    assert load("model").generate(prompts, max_new_tokens=4) == expected


def test_each_rows_weights_are_the_host_samplers_distribution():
    options = [Generation(**it | {"logit_bias": {}}) for it in SETTINGS if it.get("temperature")]
    logits = tied_logits()
    for batch in (options, *([it] for it in options)):
        gaps = paddle.to_tensor(np.tile(logits.max() - logits, (len(batch), 1)))
        for own, weights in zip(batch, weights_of(batch, gaps).numpy(), strict=True):
            tokens, probabilities = Sampler(own, []).candidates(logits)
            expected = np.bincount(tokens, probabilities, len(logits))
            assert np.array_equal(weights > 0, expected > 0)
            np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4)


def test_draws_under_top_p_follow_the_host_samplers_distribution():
    samplers = [Sampler(Generation(**SETTINGS[-1], seed=seed), [3, 8]) for seed in range(2000)]
    tokens, probabilities = samplers[0].candidates(logits := tied_logits())
    picked = pick_tokens(samplers, paddle.to_tensor(np.tile(logits, (2000, 1))))
    assert set(picked) == set(tokens)
    np.testing.assert_allclose(np.bincount(picked)[tokens] / 2000, probabilities, atol=0.025)


def test_a_seed_picks_the_same_tokens_in_any_batch_and_on_the_host():
    def picks(settings, place=None):
        samplers = [Sampler(Generation(**it, seed=5), [3, 8]) for it in settings]
        steps = (np.tile(tied_logits(step % 2), (len(settings), 1)) for step in range(10))
        return np.array([pick_tokens(samplers, paddle.to_tensor(x, place=place)) for x in steps]).T

    for own, batched in zip(SETTINGS, picks(SETTINGS), strict=True):
        assert np.array_equal(picks([own])[0], batched)
        if not 0 < own.get("top_p", 1) < 1:  # The host lays out those tokens in another order.
            assert np.array_equal(picks([own], paddle.CPUPlace())[0], batched)


@pytest.mark.parametrize("settings", [{}, SETTINGS[-1]])
def test_broken_logits_fail_their_own_row(settings):
    logits = paddle.to_tensor([[1, np.nan], [-np.inf, 1], [np.inf, 1], [-np.inf, -np.inf]])
    first, sound, *rest = pick_tokens([Sampler(Generation(**settings), []) for _ in logits], logits)
    assert sound == 1 and all("weights are damaged" in str(error) for error in (first, *rest))


def test_requests_that_join_and_leave_get_the_replies_that_they_get_alone(trained):
    model = load(trained)
    engine = GenerationEngine(model.runtime, Limits(max_num_seqs=3, max_prefill_tokens=8))
    settings = [it | {"seed": 1, "max_new_tokens": 4 + i % 4 * 2} for i, it in enumerate(SETTINGS)]
    requests = list(zip(PROMPTS * 2, settings, strict=False))
    jobs = [submit(engine, model, prompt, **own)[0] for prompt, own in requests]
    finish(engine)
    alone = [model.generate(prompt, **own) for prompt, own in requests]
    assert [job.reply.text for job in jobs] == alone


@pytest.mark.parametrize("network", ["gqa", "moe"])
def test_cached_prefixes_and_mixed_adapters_score_as_on_the_cpu(here, network, precision):
    write_language_tasks(here, write_experts(here / "base", NETWORKS[network]))
    train_adapter("a", "model.lora.rank=4")
    prompts = [(text, name) for text in ("a ripe pear", "a ripe plum") for name in ("a", None)]

    def served(model):
        engine, jobs = GenerationEngine(with_adapters(model, "base", "a").runtime, Limits()), []
        for _ in range(2):  # The bias keeps a near tie from choosing another token.
            forced = {"max_new_tokens": 3, "logit_bias": {"70": 100}}
            jobs += [submit(engine, model, *prompt, **forced) for prompt in prompts]
            finish(engine)
        return [job.cached_tokens for job, _ in jobs], [scores_of(sent) for _, sent in jobs]

    (cached, expected), found = served(load("base", place="cpu")), served(load("base", precision))
    assert found[0] == cached == [0, 0, 11, 11] + [18] * 4
    np.testing.assert_allclose(found[1], expected, atol=6 * TOLERANCES[precision])


def test_prompt_lookup_with_mixed_adapters_scores_as_the_cpu_does_without(here, precision):
    write_language_tasks(here, write_experts(here / "base", NETWORKS["gemma"] | {"head_dim": 8}))
    train_adapter("a", "model.lora.rank=4")
    # The bias keeps a near tie from choosing another token. The prompts mislead some drafts.
    forced = {"max_new_tokens": 12, "logit_bias": {"70": 100}}
    prompts = [([70] * 6 + [9, 8, 7], "a"), ([5, 70, 70, 70, 70, 70, 3, 4], None), ([8], "a")]

    def served(model, **lookup):
        engine = GenerationEngine(with_adapters(model, "base", "a").runtime, Limits())
        jobs = [submit(engine, model, *prompt, **forced, **lookup) for prompt in prompts]
        finish(engine)
        return [job.reply for job, _ in jobs], [scores_of(sent) for _, sent in jobs]

    replies, found = served(load("base", precision), prompt_lookup_num_tokens=4)
    assert 0 < sum(it.accepted for it in replies) < sum(it.drafted for it in replies)
    expected = served(load("base", place="cpu"))[1]
    np.testing.assert_allclose(found, expected, atol=6 * TOLERANCES[precision])


def test_a_reply_under_a_schema_joins_free_ones(trained):
    model, schema = load(trained), {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    assert model.generate("sky", response_format=schema).strip() == "7"
    structure = Structure.of(Generation(response_format=schema), [])
    held = Sampler(Generation(), [], constrain(structure, model.assets, TurnLayout(), None))
    logits = paddle.to_tensor(np.tile(np.arange(260, dtype=np.float32), (2, 1)))
    [[space]] = model.assets.tokenizer.ids([" "])
    assert pick_tokens([held, Sampler(Generation(), [])], logits) == [space, 259]


@pytest.mark.simulated
def test_a_server_goes_on_after_its_cache_found_no_memory_to_grow(trained, monkeypatch):
    model = load(trained)
    engine = GenerationEngine(model.runtime, Limits())
    running, sent = submit(engine, model, "coal", max_new_tokens=10**5)
    engine.run(lambda: not running.reply.tokens)
    monkeypatch.setattr(kv_cache, "_LEAST_SPARE", 10**5)
    _, refused = submit(engine, model, "sky")
    with simulator.memory_limit(30e6):  # Two of its four tensors fit.
        finish(engine)
    assert sent[-1].status == refused[-1].status == 500
    later, _ = submit(engine, model, "grass")
    finish(engine)
    assert later.reply.text == "green"


@pytest.mark.slow
def test_a_server_answers_requests_at_once(trained):
    settings = f"PADDLE_PLACE_TYPE={DEVICE}", "dtype=fp16", "--max-num-seqs", 3
    with started("serve", trained, *settings, fork=False) as server, ThreadPoolExecutor(7) as pool:
        create = server.client().chat.completions.create
        answers = pool.map(lambda it: create(model="default", messages=ask(it), top_p=0), PROMPTS)
        assert [answer.choices[0].message.content for answer in answers] == REPLIES


def one_token(model, batch, settings, length=20):
    """What runs for the third token of each reply."""
    decoding = model.runtime.start([length + 8] * batch)
    samplers = [Sampler(Generation(**settings), [5, 6]) for _ in range(batch)]
    tokens = [[5] * (length - row) for row in range(batch)]
    for _ in range(3):
        with simulator.record() as ran:
            tokens = [[token] for token in pick_tokens(samplers, decoding.feed(tokens))]
    return ran


@pytest.mark.simulated
@pytest.mark.parametrize("settings", [{}, SETTINGS[-1]], ids=["greedy", "sampled"])
def test_a_token_takes_the_same_launches_in_any_batch(trained, precision, settings):
    model = load(trained, precision)
    few, many = (one_token(model, batch, settings) for batch in (2, 9))
    assert few.kernels() == many.kernels()
    # Paddle copies the tokens' whole allocation. The logits would take 9,360 bytes.
    assert (many.copies("d2h"), many.copied_bytes("d2h")) == (1, 256)
    has_flash = precision != "fp32" and simulator.current().capability >= 80
    attention = many.launches("flash_attn_unpadded"), many.launches("softmax")
    assert attention == ((2, 0) if has_flash else (0, 2))
    cached = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[precision]
    assert many.launches("scatter", cached) >= 4 and many.launches("embedding", cached) == 1


@pytest.mark.simulated
def test_prompts_take_the_same_launches_in_any_batch(trained, precision):
    runtime, found = load(trained, precision).runtime, []
    for batch in (2, 2, 9):  # The first checks the kernels.
        with simulator.record() as ran:
            runtime.start([30] * batch).feed([[5] * (20 - row) for row in range(batch)])
        found.append(ran.kernels())
    assert found[1] == found[2]


@pytest.mark.simulated
def test_a_token_does_not_copy_the_cache(here, precision):
    write_experts(here / "model", DECODER | {"head_dim": 128, "num_attention_heads": 2})
    runtime = load("model", precision).runtime
    before = memory.allocated()
    decoding = runtime.start([96] * 8)
    decoding.feed([[5] * 90] * 8)
    decoding.keep([0, 2, 3, 5, 7])
    decoding.feed([[5]] * 5)
    held = memory.allocated()
    with simulator.record() as ran:
        decoding.feed([[5]] * 5)
    keys = 8 * 2 * 96 * 128 * (4 if precision == "fp32" else 2)  # Of one layer, in bytes.
    assert held - before == pytest.approx(4 * keys, rel=0.05)
    assert ran.peak_memory - held < keys / 4 and ran.copied_bytes("d2d") < keys / 4


@pytest.mark.simulated
@pytest.mark.skipif(DEVICE != "gpu", reason="needs CUDA's kernels")
@pytest.mark.parametrize("fault", [None, simulator.failing, simulator.corrupting])
def test_replies_need_no_flash_attention(trained, fault, said, monkeypatch, tmp_path):
    monkeypatch.setenv("WENXIN_HOME", str(tmp_path))  # No check is remembered there.
    monkeypatch.setattr(fast_paths, "_verdicts", {})
    kernels = "flash_attn_unpadded", "flashmask_attention"
    with (
        simulator.as_device("a100" if fault else "v100"),
        fault(*kernels) if fault else nullcontext(),
    ):
        assert load(trained, "fp16").generate(PROMPTS) == REPLIES
    assert ("over the KV cache in fp16 failed its check" in said()) == bool(fault)

"""The contract of a model family. Each one that is registered is held to `transformers` here."""

from dataclasses import replace
from itertools import product

import numpy as np
import peft
import pytest
import torch
import transformers

import wenxin_appzoo as wenxin
from tests.parallel.layouts import LORA, layout, train_alone, train_in_one_job
from tests.parity.families import (
    CASES,
    DECODERS,
    ENCODERS,
    FAMILIES,
    GLOBAL,
    LOCAL,
    assert_same_gradients,
    auto_class,
    generates,
    gradients_as_saved,
    our_logits,
    our_loss,
    our_model,
    planned,
    rows_for,
    save_oracle,
    save_rounded,
    served,
    set_up,
    their_logits,
    their_loss,
    their_model,
)
from tests.quantization.support import quantize
from tests.servers import ask
from tests.support import (
    ROOT,
    assert_same_weights,
    checkpoint,
    curve,
    last_weights,
    read,
    reviews,
    shared,
    write,
)
from wenxin_appzoo.checkpoints.pieces import open_saved
from wenxin_appzoo.common.registry import NETWORKS
from wenxin_appzoo.inference.generation.loop import decode
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.block import CompiledBlocks
from wenxin_appzoo.networks.families import read_network_config

pytestmark = pytest.mark.usefixtures("one_thread")

# `transformers` lacks these, so each names the test that holds it to something else.
ELSEWHERE = {
    "ernie3": "models/test_two_stacks.py::test_checkpoint_graph_and_shared_states_equal_numpy",
    "words": "tasks/test_classifiers.py::test_a_model_of_words_needs_only_data_and_ignores_padding",
}
WITHOUT_GRAPH = {"ernie4_5_vl_moe"}
WITH_EXPERTS = {name for name in DECODERS if "moe" in name}
COMPILED = {"llama", "qwen2", "qwen3", "mistral", "ernie4_5"}
SHORT = ["trainer.max_steps=3", "dataset_reader.dev_reader=null"]
TEXTS = [text for text, _ in reviews(3)]


def test_every_registered_family_has_a_case():
    registered = {NETWORKS.find(name) for name in NETWORKS.names if NETWORKS.is_built_in(name)}
    assert registered == set(map(NETWORKS.find, FAMILIES | ELSEWHERE))
    assert all(case.config["model_type"] == name for name, case in FAMILIES.items())
    for name, test in ELSEWHERE.items():
        file, function = test.split("::")
        assert name not in transformers.CONFIG_MAPPING
        assert f"\ndef {function}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")


@pytest.fixture
def kernels(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(native, "library", None)
    elif native.library is None:
        pytest.skip("needs the compiled kernels")
    return request.param


def on_both_kernels(names):
    """A variant differs only in its settings, which both kinds of kernel get alike."""
    cases = [(name, "compiled") for name in names]
    cases += [(name, "plain") for name in names if name in FAMILIES]
    return pytest.mark.parametrize(("name", "kernels"), cases, indirect=["kernels"])


@on_both_kernels(CASES)
def test_logits_loss_and_gradients(here, name, kernels):
    oracle, ours, rows = save_oracle(name), our_model("theirs"), rows_for(name)
    np.testing.assert_allclose(our_logits(ours, rows), their_logits(oracle, rows), atol=1e-4)
    assert our_loss(ours, rows) == pytest.approx(their_loss(oracle, rows), rel=1e-5)
    assert_same_gradients(*gradients_as_saved(ours, oracle))


@pytest.mark.parametrize("name", CASES)
def test_the_huggingface_export_computes_the_same(here, name):
    oracle, rows = save_oracle(name), rows_for(name)
    back = their_model(wenxin.export("theirs", "back", "huggingface"))
    assert type(back) is type(oracle)
    np.testing.assert_allclose(their_logits(back, rows), their_logits(oracle, rows), atol=1e-6)


def test_mistral_without_the_key_has_a_window_and_with_null_none(here):
    row, last = np.random.default_rng(0).integers(4, 258, 4300).tolist(), {}
    for name in ("mistral, window absent", "mistral, window null"):
        save_oracle(name)
        write("theirs/config.json", read("theirs/config.json") | {"max_position_embeddings": 4300})
        last[name] = their_logits(their_model("theirs"), [row])[-50:]
        ours = our_logits(our_model("theirs"), [row])[-50:]
        np.testing.assert_allclose(ours, last[name], atol=1e-3)
    assert np.abs(np.subtract(*last.values())).max() > 0.02


def assert_same_greedy_tokens(model, oracle, name):
    """Alone and batched. A window of 6 ends within two of the prompts, and after the third."""
    prompts = [row[:size] for row, size in zip(rows_for(name), (40, 3, 17), strict=True)]
    greedy = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": 1}
    expected = [oracle.generate(torch.tensor([row]), **greedy)[0].tolist() for row in prompts]
    assert len({token for row in expected for token in row[-12:]}) > 3
    settings = replace(model.options.generation, max_new_tokens=16)

    def continued(rows):
        steps = decode(model.runtime, model.assets, rows, settings, 96)
        tokens = {index: rows[index] + reply.tokens for index, reply, _ in steps}
        return [tokens[index] for index in range(len(rows))]

    assert continued(prompts) == expected
    assert [continued([row])[0] for row in prompts] == expected
    decoding = model.runtime.start([len(row) for row in expected])
    decoding.feed([row[:-1] for row in expected])
    logits = [their_logits(oracle, [[*row, 4]])[-1] for row in expected]
    np.testing.assert_allclose(decoding.feed([row[-1:] for row in expected]), logits, atol=1e-4)


@on_both_kernels(list(filter(generates, CASES)))
def test_greedy_tokens_in_the_network(here, name, kernels, monkeypatch):
    calls, run = [], CompiledBlocks.__call__
    monkeypatch.setattr(CompiledBlocks, "__call__", lambda *given: calls.append(1) or run(*given))
    oracle = save_oracle(name)
    assert_same_greedy_tokens(wenxin.load("theirs", runtime="eager"), oracle, name)
    assert calls or not (kernels == "compiled" and name in COMPILED)


@pytest.mark.parametrize("name", DECODERS)
def test_greedy_tokens_in_the_static_graph(here, name, said):
    oracle = save_oracle(name)
    if name in WITHOUT_GRAPH:
        with pytest.raises(wenxin.UserError, match="huggingface"):
            wenxin.export("theirs", "graph", "paddle")
        return
    model = wenxin.load(wenxin.export("theirs", "graph", "paddle"), runtime="graph")
    assert "static graph" in said()
    assert_same_greedy_tokens(model, oracle, name)


@torch.no_grad()
def their_probabilities(oracle, folder="theirs"):
    rows = wenxin.load_tokenizer(folder)(TEXTS)["input_ids"]
    return [oracle(torch.tensor([row])).logits[0].softmax(-1).numpy() for row in rows]


@pytest.mark.parametrize("format", ["paddle", "onnx"])
@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_predicts_the_same_from_its_graph(here, name, format):
    expected = their_probabilities(save_oracle(name))
    model = wenxin.load(wenxin.export("theirs", "graph", format), runtime="graph")
    found = [row["probabilities"] for row in model.predict(TEXTS)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_tags(here, name):
    tags, kind = ["O", "B-X", "I-X"], transformers.AutoModelForTokenClassification
    oracle = save_oracle(name, kind=kind, labels=tags)

    def assert_same_tags(folder, theirs):
        found = wenxin.load(folder).predict(TEXTS)
        expected = [[tags[i] for i in it[1:-1].argmax(1)] for it in their_probabilities(theirs)]
        assert [row["tags"] for row in found] == expected

    assert_same_tags("theirs", oracle)
    rows = [(" ".join(t), " ".join(tags[ord(c) % 2] for c in t)) for t, _ in reviews(8)]
    config = {
        "dataset_reader": {"train_reader": {"config": {"data_path": write("tags.tsv", rows)}}},
        "model": {"type": "Tagging", "optimization": {"learning_rate": 1e-2}},
        "trainer": {"load_parameters": "theirs", "export_format": "huggingface"},
    }
    wenxin.train(config, SHORT)
    tuned = their_model("output/save_inference_model/inference_step_3", kind)
    assert not torch.equal(tuned.classifier.weight, oracle.classifier.weight)
    assert_same_tags("output", tuned)


@pytest.mark.parametrize("name", FAMILIES)
def test_lora_trains_and_its_exports_open_in_transformers_and_peft(here, name):
    oracle, rows = set_up(name), rows_for(name)
    wenxin.train("task.json", [*SHORT, *LORA])
    ours = our_logits(our_model("run", merged=False), rows)
    assert np.abs(ours - their_logits(oracle, rows)).max() > 0.01
    opened = [their_model(wenxin.export("run", "merged", "huggingface"))]
    if name in DECODERS.keys() - WITH_EXPERTS:
        opened += [peft.PeftModel.from_pretrained(oracle, wenxin.export("run", "adapter", "peft"))]
    for theirs in opened:
        np.testing.assert_allclose(their_logits(theirs, rows), ours, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_checkpointing_changes_nothing(here, name):
    set_up(name)
    wenxin.train("task.json", SHORT)
    again = ["trainer.gradient_checkpointing=true", "trainer.output_path=again"]
    wenxin.train("task.json", [*SHORT, *again])
    assert_same_weights(last_weights("again"), last_weights("run"), atol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_qlora_equals_lora_on_the_rounded_weights(here, name):
    set_up(name)
    save_rounded("nf4")
    wenxin.train("task.json", [*SHORT, *LORA, "model.quantization.type=nf4"])
    wenxin.train("task.json", [*SHORT, *LORA, "model.pretrained=rounded", "trainer.output_path=f"])
    for key in ("loss", "grad_norm"):
        assert curve("run", key) == pytest.approx(curve("f", key), rel=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_quantize(here, name, capsys):
    """The export opens as floats in `transformers`, which then computes what its codes do."""
    set_up(name)
    method, data = ("wint4", "sft.jsonl") if generates(name) else ("wint8", "dev.tsv")
    result = quantize(capsys, "theirs", method, "--data", data, "--max-loss", "50")
    assert result["after"] == pytest.approx(result["before"], rel=0.5)
    floats, small = their_model(wenxin.export("small", "f", "huggingface")), wenxin.load("small")
    rows = rows_for(name)
    assert np.abs(their_logits(floats, rows) - their_logits(their_model("theirs"), rows)).max() > 0
    if generates(name):
        decoding = small.runtime.start(list(map(len, rows)))
        found = decoding.feed([row[:-1] for row in rows])
        expected = [their_logits(floats, [row])[-1] for row in rows]
    else:
        found = [row["probabilities"] for row in small.predict(TEXTS)]
        expected = their_probabilities(floats)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_plan_counts_the_parameters(here, name):
    oracle, task = save_oracle(name), "Sft" if generates(name) else "Classification"
    assert planned("theirs/config.json", task)[0] == oracle.num_parameters()


def test_plan_counts_the_parameters_of_published_models(here):
    paths = sorted(shared("compat/model-configs").glob("*/*config.json"))
    paths = [path for path in paths if path.name in ("config.json", "ernie_config.json")]
    assert paths
    for path in paths:
        stated = read(path)
        if "sent_type_vocab_size" in stated:  # Wenxin's spelling, which `transformers` lacks.
            stated |= {"model_type": "ernie", "type_vocab_size": stated["sent_type_vocab_size"]}
        stated.pop("id2label", None)
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(**stated)
            oracle = auto_class(stated["model_type"]).from_config(config)
        task = "Sft" if stated["model_type"] in DECODERS else "Classification"
        print(f"{path.parent.name}: {oracle.num_parameters():,}")
        assert planned(path, task)[0] == oracle.num_parameters(), path


@pytest.mark.parametrize("name", FAMILIES)
def test_serving(here, name):
    oracle = save_oracle(name)
    if not generates(name):
        found = served("theirs", "/v1/classify", {"input": TEXTS})["data"]
        found = [row["probabilities"] for row in found]
        np.testing.assert_allclose(found, their_probabilities(oracle), atol=1e-5)
        return
    tokenizer, messages = transformers.PreTrainedTokenizerFast.from_pretrained("theirs"), ask("sky")
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = oracle.generate(**ids, max_new_tokens=12, do_sample=False)[0, len(ids[0]) :]
    body = {"messages": messages, "max_tokens": 12, "temperature": 0}
    (choice,) = served("theirs", "/v1/chat/completions", body)["choices"]
    assert choice["message"]["content"] == tokenizer.decode(reply, skip_special_tokens=True)


METHODS = {"full": [], "lora": LORA, "dora": [*LORA, "model.lora.dora=true"]}
WITH_DORA = [("qwen2", "dora"), ("qwen3_moe", "dora")]
SPLIT = [*product(DECODERS, ("full", "lora")), *WITH_DORA]
LAYOUTS = {
    "tp": (layout(tp_size=2), SPLIT),
    "pp": (layout(pp_size=2), SPLIT),
    "zero": (
        layout(2, sharding_stage=3),
        [*product(FAMILIES, ["full"]), *WITH_DORA, ("bert", "dora")],
    ),
}


@pytest.mark.slow
@pytest.mark.long
def test_tp_pp_and_zero_3_equal_one_process(here, monkeypatch):
    for name, method in sorted({case for _, cases in LAYOUTS.values() for case in cases}):
        set_up(name, here / name / method)
        monkeypatch.chdir(here / name / method)
        train_alone("task.json", *SHORT, *METHODS[method])
    for run, ((ranks, *split), cases) in LAYOUTS.items():
        settings = [*SHORT, *split, f"trainer.output_path={run}"]
        runs = [(here / name / how, "task.json", settings + METHODS[how]) for name, how in cases]
        train_in_one_job(ranks, runs)
        for name, method in cases:
            assert_same_run(here / name / method / run, here / name / method / "single")


def assert_same_run(split, single):
    """Tensor by tensor, since a QK norm's few values would hide in a sum over all."""
    for key in ("loss", "grad_norm"):
        assert curve(split, key) == pytest.approx(curve(single, key), rel=1e-4), split
    start, expected, found = (
        open_saved(checkpoint(*place) / "model.safetensors")
        for place in ((single, 1), (single, 3), (split, 3))
    )
    assert found.keys() == expected.keys()
    for key in expected:
        moved = np.linalg.norm(expected[key] - start[key])
        assert np.linalg.norm(found[key] - expected[key]) <= 0.01 * moved + 1e-7, (split, key)
        assert moved > 1e-4 or not key.endswith(("query_norm.weight", "key_norm.weight"))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral", {"layer_types": [GLOBAL, LOCAL, GLOBAL]}, "layer_types"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3_text", {"layer_types": [LOCAL]}, "layer_types"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ("gemma3_text", {"rope_parameters": {LOCAL: {"rope_type": "linear"}}}, "rope_type"),
        ("gemma3_text", {"rope_parameters": {LOCAL: {"type": "linear", "factor": 2}}}, "linear"),
        ("gemma3_text", {"model_type": "gemma3"}, "gemma3_text"),
        ("roberta", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("roberta", {"is_decoder": True}, "is_decoder"),
        ("distilbert", {"activation": "silu"}, "'silu'"),
        ("distilbert", {"dim": None}, "'dim'"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(here, name, changes, message):
    with pytest.raises(wenxin.UserError, match=rf"config\.json: .*{message}"):
        read_network_config(write("config.json", CASES[name].config | changes))

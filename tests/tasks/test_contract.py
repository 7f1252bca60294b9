"""What every registered Model does, shown on its own example."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.language import write_decoder, write_rows
from tests.resuming import assert_resumes
from tests.servers import started
from tests.support import assert_same_weights, checkpoint, curve, last_weights, read
from wenxin_appzoo.api import check
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.webui.settings import Draft, settings
from wenxin_appzoo.webui.workspace import EXAMPLES

BUILT_IN = [name for name in MODELS.names if MODELS.is_built_in(name)]
SHORT = [
    *("trainer.max_steps=4", "trainer.save_model_step=2", "trainer.max_eval_batches=1"),
    *("trainer.train_log_step=1", "trainer.event_files=[]", "trainer.thread_num=1"),
    *("trainer.keep_best=false", "model.optimization.learning_rate=1e-3"),
    *("trainer.save_inference_model=false", "trainer.save_total_limit=null"),
]
TEXTS = ["李明在苏州买了一本书，物流很快。", "好", "他毕业于南山大学，任职于明远公司"]


def close(ours, theirs):
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(close(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(close, ours, theirs))
    return np.isclose(ours, theirs, atol=1e-4) if isinstance(ours, float) else ours == theirs


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.slow
def test_a_model_goes_from_its_example_to_a_server(here, monkeypatch, capsys, tiny, kind):
    network, example = MODELS.options_of(kind).network_kind, EXAMPLES[kind]
    assert Draft.of(read(example)).task == kind
    assert kind in settings()["model.optimization.learning_rate"].schemas
    assert main(["init", example.parents[1].name, "mine"]) == 0
    monkeypatch.chdir("mine")
    if network == "decoder":
        tiny = write_decoder(here / "model", max_position_embeddings=512)
    config = f"examples/{example.name}"
    short = [*SHORT, *[f"model.pretrained={tiny}"] * (network != "words")]
    if MODELS.options_of(kind).on_policy:  # A random model would earn none of the example's.
        short += 'model.rewards=[{"type": "Length"}]', "model.max_completion_length=4"

    assert main(["check", config, *short]) == 0
    assert "As the model sees them" in capsys.readouterr().out

    summary = wenxin.train(config, [*short, "trainer.output_path=whole"])
    assert summary["steps"] == 4 and MODELS.find(kind).best_metric in summary["dev"]
    with pytest.raises(UserError) as caught:
        check(config, [*short, "trainer.keep_best=true", "trainer.best_metric=none"])
    offered = re.search(r"not one of: (.*?)\.", str(caught.value))[1].split(", ")
    assert set(offered) == {name for name, it in summary["dev"].items() if isinstance(it, float)}
    assert "<h2>Metrics" in Path("whole/report.html").read_text(encoding="utf-8")
    first, last = load_file(checkpoint("whole", 2) / "model.safetensors"), last_weights("whole")
    assert all((first[name] != last[name]).any() for name in last if last[name].ndim > 1)

    shutil.copytree("whole", "cut")
    shutil.rmtree(checkpoint("cut", 4))
    wenxin.train(config, [*short, "trainer.output_path=cut"], resume=True)
    assert_same_weights(last_weights("cut"), last)
    assert curve("cut") == curve("whole")

    if kind == "Extraction":  # It starts at long odds against any mark, and would find nothing.
        last["classifier.bias"] += 4
        save_file(last, checkpoint("whole", 4) / "model.safetensors")
        accept_changes(checkpoint("whole", 4))
    wenxin.export("whole", "export", "paddle")
    shutil.rmtree("data")
    eager, graph = wenxin.load("whole", thread_num=1), wenxin.load("export", runtime="graph")
    texts = [f"{text}[MASK]" for text in TEXTS] if kind == "MaskedLM" else TEXTS
    assert_infers_in_parts(texts, eager.reader.text_count, network == "decoder")
    with started("serve", "export", "thread_num=1") as server:
        if MODELS.options_of(kind).generates:
            assert_generates_alike(eager, graph, server)
        else:
            assert_predicts_alike(texts, eager, graph, server)


def assert_infers_in_parts(texts, count, chats):
    keys = (["prompt", "completion"] if chats else ["text_a", "text_b"])[: count or 1]
    keys, generates = ["text"] if keys == ["text_a"] else keys, keys == ["prompt"]
    write_rows("new.jsonl", [dict.fromkeys(keys, text) for text in texts * 2])
    inference = {"inference_model_path": "export", "output_path": "out.txt", "thread_num": 1}
    config = {
        "dataset_reader": {"predict_reader": {"config": {"data_path": "new.jsonl"}}},
        "inference": inference | ({"generation": {"max_new_tokens": 2}} if generates else {}),
    }
    assert_resumes(config)


def assert_predicts_alike(texts, eager, graph, server):
    card = server.request("GET", "/v1/models").json()["data"][0]
    items = [[text, texts[0]] for text in texts] if card["texts"] == 2 else texts
    expected = [eager.predict([item])[0] for item in items]
    first, second = (row | {"text": ""} for row in expected[:2])  # An echo would always differ.
    assert first != second
    assert close(graph.predict(items), expected)
    served = server.request("POST", f"/v1/{card['task']}", json={"input": items}).json()["data"]
    assert close([{key: row[key] for key in expected[0]} for row in served], expected)


def assert_generates_alike(eager, graph, server):
    messages = [{"role": "user", "content": "sky"}]
    expected, exported = (
        model.generate([{"messages": messages}], max_new_tokens=4, temperature=0)
        for model in (eager, graph)
    )
    assert exported == expected
    body = {"messages": messages, "max_tokens": 4, "temperature": 0}
    reply = server.request("POST", "/v1/chat/completions", json=body).json()
    assert [reply["choices"][0]["message"]["content"]] == expected

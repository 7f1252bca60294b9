"""The Hub's library reads its environment on import, so these fetch in a child process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.models_hub.fetch import fetch

CHILD = """
import json, sys
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.models_hub.fetch import fetch
for name in sys.argv[2:]:
    try:
        print(fetch(name, weights=json.loads(sys.argv[1])))
    except UserError as error:
        print(error)
"""
SMALL = {"config.json": b"{}", "tokenizer_config.json": b"{ }", "vocab.txt": b"[PAD]\n"}
SMALL |= {"preprocessor_config.json": b"{  }", "processor_config.json": b"{   }"}
UNWANTED = ["modeling.py", "model.onnx", "tf_model.h5", "flax_model.msgpack", "onnx/config.json"]
SHARDED = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}
    ).encode(),
    "1.safetensors": b"first",
    "2.safetensors": b"second",
}


def fetch_online(*names, weights=True):
    """For each name, its folder or the message of its error."""
    command = [sys.executable, "-c", CHILD, json.dumps(weights), *names]
    return subprocess.check_output(command, text=True, timeout=60).splitlines()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_only_the_best_weights_are_taken_and_then_open_offline(server):
    formats = [
        {"model.safetensors": b"safe"},
        SHARDED,
        {"model_state.pdparams": b"paddle"},
        {"pytorch_model.bin": b"torch"},
    ]
    repos = [f"owner/model{rank}" for rank in range(len(formats))]
    for rank, repo in enumerate(repos):
        offered = {name: body for files in formats[rank:] for name, body in files.items()}
        server.publish(repo, SMALL | offered | dict.fromkeys(UNWANTED, b"unwanted"))

    folders = fetch_online(*repos)
    assert [contents(folder) for folder in folders] == [SMALL | files for files in formats]
    server.requests.clear()
    assert fetch_online(*repos) == folders
    assert not server.requests


def test_a_tokenizer_comes_alone_and_is_not_taken_for_the_model(server):
    server.publish("google-bert/bert-base-chinese", SMALL | {"model.safetensors": b"safe"})
    [folder] = fetch_online("bert-base-chinese", weights=False)
    assert contents(folder) == SMALL
    assert fetch("bert-base-chinese", weights=False) == Path(folder)
    with pytest.raises(UserError, match="not cached, and HF_HUB_OFFLINE is set"):
        fetch("bert-base-chinese")
    [folder] = fetch_online("bert-base-chinese")
    assert "model.safetensors" in contents(folder)


@pytest.mark.parametrize(
    ("lost", "weights"), [("2.safetensors", True), ("tokenizer_config.json", False)]
)
def test_an_interrupted_download_is_not_taken_for_whole(server, lost, weights):
    server.publish("owner/model", SMALL | SHARDED | {lost: 400})
    [message] = fetch_online("owner/model", weights=weights)
    assert "Could not download" in message

    server.publish("owner/model", SMALL | SHARDED)
    [folder] = fetch_online("owner/model", weights=weights)
    assert lost in contents(folder)
    assert server.offsets("/owner/model/resolve/main/config.json") == [0]


def test_a_later_run_resumes_weights_and_only_the_hub_sees_the_token(
    server, file_host, monkeypatch
):
    monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    path, body = "/owner/model/resolve/main/2.safetensors", bytes(range(250)) * 4
    server.publish("owner/model", SMALL | SHARDED | {"2.safetensors": f"{file_host.url}/big"})
    server.sizes[path] = len(body)
    file_host.files["/big"] = body
    file_host.cuts["/big"] = [100] * 5
    [message] = fetch_online("owner/model")
    assert "Run again to resume" in message

    file_host.sent.clear()
    [folder] = fetch_online("owner/model")
    assert contents(folder) == SMALL | SHARDED | {"2.safetensors": body}
    assert file_host.offsets("/big") == [500]
    assert server.offsets("/owner/model/resolve/main/1.safetensors") == [0]
    assert (server.tokens[path], file_host.tokens["/big"]) == ("Bearer hf_test", None)


def test_weights_of_the_wrong_size_are_not_kept(server, file_host):
    server.publish("owner/model", SMALL | {"model.safetensors": f"{file_host.url}/big"})
    server.sizes["/owner/model/resolve/main/model.safetensors"] = 4
    file_host.files["/big"] = b"sa"
    [message] = fetch_online("owner/model")
    assert "2 bytes instead of 4" in message

    file_host.files["/big"] = b"safe"
    [folder] = fetch_online("owner/model")
    assert contents(folder)["model.safetensors"] == b"safe"


def test_a_chat_model_comes_with_its_template_and_end_tokens(server):
    names = [
        "config.json",
        "generation_config.json",
        "chat_template.jinja",
        "tokenizer.model",
        "tokenizer_config.json",
        "added_tokens.json",
        "special_tokens_map.json",
    ]
    needed = {name: name.encode() for name in names} | SHARDED
    server.publish("baidu/ERNIE-4.5-0.3B-Paddle", needed | {"tokenization_ernie4_5.py": b"code"})
    [folder] = fetch_online("ernie_4.5_0.3b_paddle")
    assert contents(folder) == needed


def test_each_failure_names_its_remedy(server):
    index = json.dumps({"weight_map": {"a": "modeling.py"}}).encode()
    server.publish("owner/code", SMALL | {"model.safetensors.index.json": index})
    server.publish("owner/onnx", SMALL | {"model.onnx": b"graph"})
    server.publish("owner/images", {"config.json": b"{}", "model.safetensors": b"safe"})
    server.files |= {"/api/models/owner/gated": 403, "/api/models/owner/down": 503}
    server.publish("owner/dropped", SMALL)
    server.cuts["/api/models/owner/dropped"] = [1] * 10
    expected = {
        "owner/code": "must name .safetensors files",
        "owner/onnx": "no model that we can read",
        "owner/images": "no tokenizer",
        "owner/gated": "Accept its terms",
        "owner/down": "set HF_ENDPOINT to a mirror",
        "owner/dropped": "set HF_ENDPOINT to a mirror",
        "google-bert/bert-base-chines": "Did you mean 'google-bert/bert-base-chinese'",
    }
    for message, remedy in zip(fetch_online(*expected), expected.values(), strict=True):
        assert remedy in message

"""What holds on every hub, through its real client."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.models_hub.repositories import ADAPTER, MODEL, SMALL, contents, refuse, sharded
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.models.pooling_options import embedder_settings
from wenxin_appzoo.models_hub.fetch import fetch, fetch_config, fetch_pinned
from wenxin_appzoo.models_hub.snapshots import HUBS

pytestmark = [pytest.mark.parametrize("hub", HUBS), pytest.mark.usefixtures("pauses")]

SHARDED = sharded("model.safetensors")
FORMATS = [
    {"model.safetensors": b"safe"},
    SHARDED,
    {"model_state.pdparams": b"paddle"},
    {"pytorch_model.bin": b"torch"},
    sharded("pytorch_model.bin"),
]
UNWANTED = ["modeling.py", "model.onnx", "training_args.bin", "onnx/config.json"]


def listing_path(hub):
    paths = "/api/models/owner/model", "/api/v1/models/owner/model/repo/files/master"
    return paths[hub == "modelscope"]


def go_down(server):
    kept = dict(server.files)
    server.files |= dict.fromkeys(kept, 503)
    return kept


@pytest.mark.parametrize("rank", range(len(FORMATS)))
def test_only_the_best_weights_are_taken_and_then_open_with_no_request(server, hub, rank):
    offered = {name: body for files in FORMATS[rank:] for name, body in files.items()}
    server.publish("owner/model", SMALL | offered | dict.fromkeys(UNWANTED, b"unwanted"))
    folder = fetch(f"{hub}:owner/model")
    assert contents(folder) == SMALL | FORMATS[rank]
    server.requests.clear()
    assert fetch(f"{hub}:owner/model") == fetch_config(f"{hub}:owner/model") == folder
    assert not server.requests


MODULES = {"modules.json": b"[]", "sentence_bert_config.json": b"{}", "1_Pooling/config.json": b"p"}
DENSE = {"2_Dense/config.json": b"d", "2_Dense/model.safetensors": b"weights"}


def test_the_modules_of_an_embedding_model_come_with_it(server, hub, tmp_path):
    unwanted = dict.fromkeys(["2_Dense/pytorch_model.bin", "onnx/config.json"], b"unwanted")
    server.publish("owner/model", MODEL | MODULES | DENSE | unwanted)
    assert main(["download", f"{hub}:owner/model", "--to", str(tmp_path / "copy")]) == 0
    for folder in (fetch(f"{hub}:owner/model"), tmp_path / "copy"):
        assert {name: (folder / name).read_bytes() for name in MODULES | DENSE} == MODULES | DENSE
        assert not any((folder / name).exists() for name in unwanted)


def test_a_cache_without_modules_still_opens_offline(server, hub):
    server.publish("owner/model", MODEL | MODULES)
    folder = fetch(f"{hub}:owner/model")
    for name in MODULES:  # As the first release left it.
        (folder / name).unlink()
    kept = go_down(server)
    assert fetch(f"{hub}:owner/model") == folder
    with pytest.raises(UserError, match="lacks the model's pooling, and its hub is out of reach"):
        embedder_settings(SavedModel(folder, folder))
    server.files |= kept
    assert (fetch(f"{hub}:owner/model") / "1_Pooling/config.json").read_bytes() == b"p"


def test_a_model_comes_in_parts_from_one_commit(server, hub):
    name = f"{hub}:owner/model"
    server.publish("owner/model", MODEL)
    assert contents(fetch_config(name)) == {"config.json": b"{}"}
    assert contents(fetch(name, weights=False)) == SMALL
    server.publish("owner/model", MODEL | {"model.safetensors": b"newer"})
    assert contents(fetch(name)) == MODEL


def test_a_commit_that_is_gone_gives_way_to_its_branch(server, hub):
    commit = server.publish("owner/model", MODEL)[hub]
    fetch_config(f"{hub}:owner/model")
    server.files = {path: body for path, body in server.files.items() if commit not in path}
    server.publish("owner/model", newer := MODEL | {"model.safetensors": b"newer"})
    assert contents(fetch(f"{hub}:owner/model")) == newer


def test_revisions_are_kept_apart_and_resolve_to_commits(server, hub, tmp_path):
    published = {}
    for revision in ("v1.0", "refs/pr/2", None):
        files = MODEL | {"model.safetensors": str(revision).encode()}
        published[revision] = files, server.publish("owner/model", files, revision)[hub]
    published["main"] = published[None]
    for revision, (files, commit) in published.items():
        folder, pinned = fetch_pinned(f"{hub}:owner/model" + (f"@{revision}" if revision else ""))
        assert (contents(folder), pinned) == (files, f"{hub}:owner/model@{commit}")
        server.requests.clear()
        assert fetch_pinned(pinned) == (folder, pinned)
        assert not server.requests

    server.publish("owner/model", MODEL)  # On another machine, after the branch has moved.
    shutil.rmtree(tmp_path / ("ms" if hub == "modelscope" else "hf"))
    assert contents(fetch(pinned)) == published[None][0]
    with pytest.raises(UserError, match="v9"):
        fetch(f"{hub}:owner/model@v9")


@pytest.mark.parametrize(
    "files",
    [ADAPTER, ADAPTER | SMALL, {"adapter_config.json": b"{}", "adapter_model.bin": b"old"}],
    ids=["alone", "with a tokenizer", "pickled"],
)
def test_an_adapter_comes_with_whatever_tokenizer_it_has(server, hub, files):
    server.publish("owner/lora", files | dict.fromkeys(UNWANTED, b"unwanted"))
    name = f"{hub}:owner/lora"
    assert "adapter_config.json" in contents(fetch_config(name))
    assert not any("adapter_model" in file for file in contents(fetch(name, weights=False)))
    assert contents(fetch(name)) == files
    assert main(["download", name]) == 0
    assert contents("lora_dir").items() >= {k: files[k] for k in files if "adapter" in k}.items()


def test_a_merged_model_is_taken_before_an_adapter_beside_it(server, hub):
    server.publish("owner/model", MODEL | ADAPTER)
    assert contents(fetch(f"{hub}:owner/model")) == MODEL


@pytest.mark.parametrize(
    ("lost", "weights"), [("2.safetensors", True), ("chat_template.jinja", False)]
)
def test_an_interrupted_download_is_not_taken_for_whole(server, hub, lost, weights):
    name = f"{hub}:owner/model"
    server.publish("owner/model", SMALL | SHARDED)
    kept = refuse(server, lost)
    with pytest.raises(UserError, match="Could not download"):
        fetch(name, weights=weights)
    kept = go_down(server) | kept
    with pytest.raises(UserError, match=f"is incomplete .*{lost}"):
        fetch(name, weights=weights)
    server.files |= kept
    assert contents(fetch(name, weights=weights)) == SMALL | (SHARDED if weights else {})
    assert server.offsets("/config.json") == [0]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("generation_config.json", Path.unlink),
        ("1.safetensors", lambda path: path.resolve().unlink()),
        ("2.safetensors", lambda path: path.write_bytes(b"sec")),
        ("vocab.txt", lambda path: path.write_bytes(b"[PA")),
    ],
    ids=["deleted", "pruned", "cut weights", "cut vocabulary"],
)
def test_a_damaged_cache_is_refused_offline_and_mended_online(server, hub, name, damage):
    server.publish("owner/model", SMALL | SHARDED)
    damage(fetch(f"{hub}:owner/model") / name)
    kept = go_down(server)
    with pytest.raises(UserError, match=f"missing or damaged: {name}"):
        fetch(f"{hub}:owner/model")
    server.files |= kept
    assert contents(fetch(f"{hub}:owner/model")) == SMALL | SHARDED


def test_a_config_edited_in_the_cache_is_kept(server, hub):
    server.publish("owner/model", MODEL)
    (fetch(f"{hub}:owner/model") / "config.json").write_text('{"mine": 1}')
    assert contents(fetch(f"{hub}:owner/model"))["config.json"] == b'{"mine": 1}'


def test_a_rate_limit_is_waited_out(server, hub, pauses):
    server.publish("owner/model", MODEL)
    # More than the clients' own retries.
    server.limits[listing_path(hub)] = [{"Retry-After": "41"}] * 5
    for path in server.files:
        if path.endswith("/model.safetensors"):
            server.limits[path] = [{"Retry-After": "0"}] * 8
    assert contents(fetch(f"{hub}:owner/model")) == MODEL
    assert set(pauses) == {41, 0}


@pytest.mark.parametrize(
    ("headers", "waited"), [({}, [2, 4, 8, 16, 32]), ({"Retry-After": "3600"}, [])]
)
def test_a_rate_limit_that_does_not_end_is_reported(server, hub, pauses, headers, waited):
    server.limits[listing_path(hub)] = [headers] * 100
    with pytest.raises(UserError, match=r"HTTP 429.*_TOKEN"):
        fetch(f"{hub}:owner/model")
    assert pauses == waited


def test_ranks_that_ask_at_once_share_one_download(server, hub):
    server.publish("owner/model", MODEL)
    with ThreadPoolExecutor(3) as ranks:
        assert len(set(ranks.map(fetch, [f"{hub}:owner/model"] * 3))) == 1
    assert server.offsets("/model.safetensors") == [0]


def index_of(*shards):
    return {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(shards))})}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SMALL | index_of("modeling.py"), "must name .safetensors files"),
        (SMALL | index_of("1.safetensors"), "lacks 1.safetensors, a shard"),
        (SMALL | {"model.onnx": b"graph"}, "no model that we can read"),
        ({"adapter_config.json": b"{}"}, "no model that we can read"),
        ({"config.json": b"{}", "model.safetensors": b"safe"}, "no tokenizer"),
    ],
)
def test_a_repository_that_is_no_model_is_refused(server, hub, files, message):
    server.publish(
        "owner/model", {k: v if type(v) is bytes else v.encode() for k, v in files.items()}
    )
    with pytest.raises(UserError, match=message):
        fetch(f"{hub}:owner/model")


@pytest.mark.parametrize(
    ("answer", "remedy"),
    [
        (403, "gated.*_TOKEN"),
        (404, "neither a local folder nor a model.*_TOKEN"),
        (503, "set .*_ENDPOINT"),
        (b"<html>Log in", "set .*_ENDPOINT"),
    ],
)
def test_each_failure_names_its_remedy(server, hub, answer, remedy):
    server.files[listing_path(hub)] = answer
    with pytest.raises(UserError, match=remedy):
        fetch(f"{hub}:owner/model")


def test_a_misspelled_name_gets_a_suggestion(hub):
    with pytest.raises(UserError, match="Did you mean 'Qwen/Qwen3-8B'"):
        fetch(f"{hub}:Qwen/Qwen3_8B")


def test_a_cache_that_cannot_be_written_names_its_variable(server, hub, tmp_path):
    server.publish("owner/model", MODEL)
    (tmp_path / "hf").touch()
    (tmp_path / "ms").touch()
    with pytest.raises(UserError, match=r"Set (HF_HOME|MODELSCOPE_CACHE) to move it"):
        fetch(f"{hub}:owner/model")


def test_the_command_fills_a_folder_from_a_revision_and_says_which_commit(server, hub, capsys):
    bins = sharded("pytorch_model.bin")
    commit = server.publish("owner/model", SMALL | bins, "refs/pr/1")[hub]
    for _ in range(2):
        main(["download", f"{hub}:owner/model@refs/pr/1"])
    assert "nothing to do" in capsys.readouterr().out
    assert contents("model_dir/params") == bins
    receipt = json.loads(Path("model_dir/source.json").read_text())
    assert receipt["resolved"] == f"{hub}:owner/model@{commit}"


def test_a_client_asks_for_the_model_alone_and_identifies_no_machine(server, hub, tmp_path):
    """In a new process, where the client has its own defaults."""
    server.publish("owner/model", MODEL)
    code = f"from wenxin_appzoo.models_hub.fetch import fetch; fetch('{hub}:owner/model')"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=60)
    assert server.offsets("/model.safetensors") == [0]
    assert all("/owner/model" in path for path in server.requests)
    for agent in server.agents:
        assert "torch/" not in agent and agent.count("session_id/") == agent.count("_id/none")
    assert not (tmp_path / "ms-home").exists()


def test_a_download_needs_only_the_hubs_own_cache(server, hub, tmp_path):
    (tmp_path / "cache").touch()  # In the place of WENXIN_HOME.
    server.publish("owner/model", MODEL)
    assert contents(fetch(f"{hub}:owner/model")) == MODEL

"""No damaged file of a checkpoint, an export or a cache changes a result in silence.

`FLIPS=40 pytest tests/checkpoints/test_damage.py` tries that many bytes of each file.
"""

import os
import random
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import wenxin_appzoo as wenxin
from tests.converting import command, convert
from tests.language import TEMPLATE, write_decoder, write_language_tasks
from tests.support import (
    assert_same_weights,
    checkpoint,
    curve,
    last_weights,
    read,
    steps_in,
    write,
    write_task,
)
from wenxin_appzoo.api import check
from wenxin_appzoo.cli import main
from wenxin_appzoo.common import checksums
from wenxin_appzoo.common.errors import UserError

FLIPS = int(os.environ.get("FLIPS", "2"))
LIST = "checksums.xxh128"
RUN = ["trainer.max_steps=3", "trainer.save_model_step=1", "trainer.keep_best=false"]
DPO = ["trainer.max_steps=1", "model.lora.rank=2", "trainer.output_path=dpo"]
EXPORT = Path("run/save_inference_model/inference_step_3")
TEXTS = ["好山", "水差"]


@pytest.fixture(scope="module")
def written(tmp_path_factory, encoder, decoder):
    folder = tmp_path_factory.mktemp("written")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_task(folder, encoder)
        write_language_tasks(folder, decoder)
        wenxin.train("task.json", RUN)
        wenxin.export("run", EXPORT, "huggingface")
        wenxin.train("dpo.json", DPO)
    return folder


@pytest.fixture
def project(written, here):
    shutil.copytree(written, here, dirs_exist_ok=True)


@contextmanager
def holding(path, content):
    """None takes the file away."""
    whole = path.read_bytes()
    path.unlink() if content is None else path.write_bytes(content)
    yield
    path.write_bytes(whole)


def flips(folder, count=FLIPS):
    """Each file's name, while one of its bytes is wrong."""
    rng, paths = random.Random(0), sorted(filter(Path.is_file, Path(folder).rglob("*")))
    assert len(paths) > 1
    paths = [path for path in paths if path.name != "README.md"]  # A model card may be edited.
    for path in (path for path in paths for _ in range(count) if path.stat().st_size):
        content = bytearray(path.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        with holding(path, content):
            yield path.name


def predictions(model):
    return wenxin.load(model, thread_num=1).predict(TEXTS)


def assert_refuses_flips(folder, use):
    for name in flips(folder):
        with pytest.raises(UserError, match=f"damaged or was edited: (.*/)?{name} "):
            use()


@pytest.mark.parametrize(
    ("run", "format"),
    [
        *(("run", format) for format in ("paddle", "onnx", "quantized")),
        *(("dpo", format) for format in ("huggingface", "peft")),
        ("ernie", "ernie-paddle"),
    ],
)
def test_a_flipped_byte_in_an_export_is_named(project, run, format):
    if format == "onnx":
        pytest.importorskip("paddle2onnx")
    write_decoder(Path("ernie"), model_type="ernie4_5")
    if format == "quantized":
        assert main(["quantize", run, "--method", "wint8", "--to", "out"]) == 0
    else:
        wenxin.export(run, "out", format)
    assert_refuses_flips("out", lambda: wenxin.load("out"))
    assert main(["verify", "out"]) == 0


def test_a_flipped_byte_in_a_converted_model_is_named(here, decoder, capsys):
    convert("huggingface", "mcore", decoder, "mcore", tp=2)
    for name in flips("mcore/release"):
        assert main(command("mcore", "paddle", "mcore", "out")) == 2
        assert f"{name} " in capsys.readouterr().err
    convert("mcore", "paddle", "mcore", "out")
    assert_refuses_flips("out", lambda: wenxin.load("out"))


def test_a_flipped_byte_in_a_named_checkpoint_is_named(project):
    folder = checkpoint("dpo", 1)
    assert (folder / "reference.safetensors").exists()  # A callback's file.
    start = [*DPO, f"trainer.load_checkpoint={folder}", "trainer.output_path=other"]
    assert_refuses_flips(folder, lambda: wenxin.train("dpo.json", start))


def test_a_run_predicts_with_the_save_before_a_damaged_one(project, said):
    last, before = predictions("run"), predictions(checkpoint("run", 2))
    assert last != before
    for name in flips(EXPORT, FLIPS // 2):
        start = len(said())
        assert predictions("run") == last
        assert f"{name} " in said()[start:] and f"{checkpoint('run', 3)} instead" in said()[start:]
    shutil.rmtree(EXPORT)
    for name in flips(checkpoint("run", 3), FLIPS // 2):
        start = len(said())
        assert predictions("run") == (last if name == "optimizer.safetensors" else before)
        assert (f"{name} " in said()[start:]) == (name != "optimizer.safetensors")


def test_a_damaged_best_checkpoint_gives_way_to_the_one_before_it(project, said):
    state = checkpoint("run", 3) / "trainer_state.json"
    write(state, read(state) | {"best_step": 2})
    assert main(["verify", "--accept", str(state.parent)]) == 0
    os.truncate(checkpoint("run", 2) / "model.safetensors", 999)
    assert read(wenxin.export("run", "out", "huggingface") / "wenxin.json")["step"] == 1
    first = f"trainer.load_parameters={checkpoint('run', 1)}"
    assert wenxin.evaluate("task.json") == wenxin.evaluate("task.json", [first])
    assert said().count(f"Using {checkpoint('run', 1)} instead") == 2


def test_damaged_observations_cost_the_report_its_best_step_and_not_the_model(task):
    settings = ["trainer.max_steps=2", "trainer.eval_step=1", "trainer.train_log_step=2"]
    settings += ["trainer.best_metric=loss", "model.optimization.learning_rate=0"]  # A tie.
    assert wenxin.train(task, settings)["best_checkpoint"]["step"] == 1
    folder = checkpoint("run", 1)
    (folder / "since_last_log.npz").unlink()
    content = bytearray((folder / "observations.npz").read_bytes())
    content[content.index(b"PK\1\2") + 33] ^= 64  # A ZIP reader then sees only the first array.
    (folder / "observations.npz").write_bytes(content)
    assert read(wenxin.export("run", "out", "huggingface") / "wenxin.json")["step"] == 1
    assert "best_checkpoint" not in wenxin.train(task, settings, resume=True)
    assert main(["verify", str(folder)]) == 2


@pytest.mark.parametrize("name", ["optimizer.safetensors", "wenxin.json"])
def test_resuming_sets_a_damaged_checkpoint_aside_and_ends_as_if_unbroken(project, said, name):
    weights, losses = last_weights("run"), curve("run")
    os.truncate(checkpoint("run", 3) / name, 99)
    wenxin.train("task.json", [*RUN, "trainer.resume=true", "trainer.save_total_limit=1"])
    assert f"{name} has changed" in said() and f"from {checkpoint('run', 2)}, after" in said()
    assert (checkpoint("run/previous/1", 3) / name).stat().st_size == 99
    assert_same_weights(last_weights("run"), weights)
    assert curve("run") == losses and steps_in("run") == [3]


def test_without_a_whole_checkpoint_nothing_starts_afresh(project):
    for step in (1, 2, 3):
        (checkpoint("run", step) / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"(?s)step_3 .*step_2 .*step_1 .*json is missing"):
        wenxin.train("task.json", RUN, resume=True)
    assert steps_in("run") == [1, 2, 3] and not Path("run/previous").exists()


def test_a_run_exports_its_whole_checkpoints_and_replaces_a_damaged_export(project, said):
    expected = predictions(EXPORT)
    for folder in (checkpoint("run", 2), EXPORT):
        os.truncate(next(folder.glob("model*.safetensors")), 999)
    exporting = ["trainer.save_inference_model=true", "trainer.export_format=huggingface"]
    wenxin.train("task.json", [*RUN, *exporting], resume=True)
    assert steps_in("run", "save_inference_model") == [1, 3]
    assert "step_2 is damaged or was edited: model.safetensors has changed" in said()
    assert predictions(EXPORT) == expected
    assert Path("run/previous/1", EXPORT.relative_to("run")).is_dir()


def test_a_flipped_byte_in_the_cache_has_it_rebuilt(project, monkeypatch, said):
    monkeypatch.setenv("WENXIN_HOME", "home")
    for config in ("task.json", "pretrain.json"):
        expected = check(config, ["dataset_reader.dev_reader=null"])
        for name in flips("home", FLIPS // 2):
            start = len(said())
            assert check(config, ["dataset_reader.dev_reader=null"]) == expected
            assert f"is damaged ({name} " in said()[start:]
        shutil.rmtree("home")


def test_missing_swapped_and_added_files(project):
    folder, expected = checkpoint("run", 3), predictions(EXPORT)
    listed, manifest = (folder / LIST).read_bytes(), (folder / "wenxin.json").read_bytes()
    for name, content, fault in [
        ("model.safetensors", (checkpoint("run", 2) / "model.safetensors").read_bytes(), "has"),
        ("wenxin.json", manifest.replace(b'version": 2', b'version": 1'), "has changed"),
        ("wenxin.json", None, "is missing"),
        (LIST, listed[: listed.rindex(b"\n", 0, -1) + 1], "is damaged"),
    ]:
        with holding(folder / name, content), pytest.raises(UserError, match=f"{name} {fault}"):
            wenxin.load(folder)
    for name in (".DS_Store", "README.md", "results.json", "_opt_cache/engine"):
        write(EXPORT / name, "Mine.")
    assert predictions(EXPORT) == expected
    shutil.copy(checkpoint("run", 2) / "model.safetensors", EXPORT)
    with pytest.raises(UserError, match=r"model\.safetensors was added"):
        wenxin.load(EXPORT)


def test_an_edit_takes_effect_once_the_advice_is_followed(project):
    folder = wenxin.export("dpo", "my model")
    write(folder / "chat_template.jinja", "Hi! " + TEMPLATE)
    write(folder / "generation_config.json", {"eos_token_id": 7})
    write(folder / "README.md", "Not checked, now or later.")
    faults = r"generation_config\.json has changed, chat_template\.jinja was added"
    with pytest.raises(UserError, match=faults) as refusal:
        wenxin.load(folder)
    assert main(shlex.split(str(refusal.value).split("`")[1])[1:]) == 0
    (folder / "README.md").unlink()
    assert wenxin.load(folder).assets.tokenizer.settings["chat_template"].startswith("Hi!")


def test_windows_line_ends_and_a_lost_list_only_warn(project, said):
    expected = predictions(EXPORT)
    for path in [*EXPORT.glob("*.json"), EXPORT / "vocab.txt", EXPORT / LIST]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert predictions(EXPORT) == expected and said().count("Windows line ends") == 1
    (EXPORT / LIST).unlink()
    assert predictions(EXPORT) == expected and f"has lost its {LIST}" in said()
    assert main(["verify", "run"]) == 2


def test_only_what_a_job_reads_is_hashed_and_a_large_file_once(project, monkeypatch):
    hashed, checksum = [], checksums.checksum
    monkeypatch.setattr(checksums, "checksum", lambda it: hashed.append(it.name) or checksum(it))
    monkeypatch.setattr(checksums, "_REMEMBERED_BYTES", 0)
    wenxin.load_tokenizer("run")
    check("task.json", [f"trainer.load_parameters={checkpoint('run', 3)}"])
    assert not [name for name in hashed if name.endswith(".safetensors")]
    for _ in range(2):
        wenxin.load(checkpoint("run", 3))
    assert [name for name in hashed if name.endswith(".safetensors")] == ["model.safetensors"]


def test_a_checkpoint_is_whole_at_each_moment_of_an_update(project, monkeypatch):
    folder, replace, moments = checkpoint("run", 3), Path.replace, []

    def watched(path, target):
        replace(path, target)
        if target.parent == folder:
            moments.append(main(["verify", str(folder)]))

    monkeypatch.setattr(Path, "replace", watched)
    names = "trainer_state.json", "new.json"
    checksums.write_into(folder, lambda draft: [write(draft / name, {}) for name in names])
    assert moments == [0] * 4 and read(folder / "trainer_state.json") == {}
    for name in names:
        with holding(folder / name, b"{ }"):
            assert main(["verify", str(folder)]) == 2

"""The examples for large models: planned at their real size, and trained at a tiny one."""

import re

import pytest

import wenxin_appzoo as wenxin
from tests.experts import MOE, VL, write_experts
from tests.reports.test_plan import ERNIE, offers
from tests.support import ROOT, TASKS, curve, write
from wenxin_appzoo.api import plan
from wenxin_appzoo.api.planning import read_run
from wenxin_appzoo.config import load_config
from wenxin_appzoo.reports.memory.estimate import Estimator
from wenxin_appzoo.reports.memory.workload import GB

# Those for 32K differ only in their length and layout, which a stand-in does not have.
EXAMPLES = sorted(
    it for it in TASKS.glob("*/examples/ernie_4.5_*_a[34]*.json") if "32k" not in it.name
)
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda p: f"{p.parts[-3]}-{p.stem}")
READER, PARALLEL = "dataset_reader.train_reader.config", "trainer.parallel"
# ERNIEKit's fewest GPUs of 80 GB, at 8K and at 32K.
ERNIEKIT = {
    ("sft", "VL-424B-A47B", "LoRA"): (16, 16),
    ("sft", "VL-424B-A47B", "wint4/8"): (8, 8),
    ("sft", "300B-A47B", "full"): (96, 112),
    ("sft", "300B-A47B", "fp8"): (16, 16),
    ("sft", "300B-A47B", "wint4/8"): (4, 8),
    ("dpo", "300B-A47B", "full"): (112, 112),
    ("dpo", "300B-A47B", "LoRA"): (16, 16),
    ("sft", "VL-28B-A3B", "full"): (8, 8),
    ("sft", "VL-28B-A3B", "LoRA"): (4, 4),
    ("sft", "21B-A3B", "full"): (8, 8),
    ("sft", "21B-A3B", "wint4/8"): (1, 1),
    ("dpo", "21B-A3B", "full"): (8, 8),
    ("dpo", "21B-A3B", "LoRA"): (1, 1),
    ("sft", "0.3B", "full"): (1, 1),
    ("sft", "0.3B", "wint4/8"): (1, 1),
    ("dpo", "0.3B", "full"): (1, 1),
    ("dpo", "0.3B", "LoRA"): (1, 1),
}
ENDINGS = {
    "LoRA": ("8k", "32k"),
    "full": ("full", "full_32k"),
    "fp8": ("fp8", "fp8_32k"),
    "wint4/8": ("wint8mix", "wint8mix_32k"),
}


@pytest.fixture(autouse=True)
def hub_cache(here, monkeypatch):
    monkeypatch.delenv("PADDLE_PLACE_TYPE", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(here / "hub"))
    return here / "hub"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")
    moe = write_experts(folder / "moe", MOE, max_position_embeddings=1024)
    return {False: moe, True: write_experts(folder / "vl", VL)}


def planned(name):
    config = {
        "dataset_reader": {"train_reader": {"config": {"data_path": "absent"}}},
        "model": {"type": "Sft", "pretrained": name},
    }
    text = plan(config, devices=1, memory=1e6)
    counts = re.search(r"decoder of ([\d,]+).*?([\d,]+) parameters are active", text, re.DOTALL)
    return [int(count.replace(",", "")) for count in counts.groups()]


@pytest.mark.parametrize(
    ("size", "total", "active"),
    [("21B-A3B", 21, 3), ("300B-A47B", 300, 47), ("VL-28B-A3B", 28, 3), ("VL-424B-A47B", 424, 47)],
)
def test_the_catalog_gives_the_sizes_in_the_names(size, total, active):
    counts = planned(f"baidu/ERNIE-4.5-{size}-PT")
    assert counts == planned(f"ERNIE-4.5-{size}-Paddle")
    assert counts == pytest.approx([total * 1e9, active * 1e9], abs=1.5e9)


def test_a_downloaded_config_comes_before_the_catalog(hub_cache):
    repository = hub_cache / "models--baidu--ERNIE-4.5-21B-A3B-PT"
    write(repository / "refs/main", "0" * 40)
    write(repository / "snapshots" / ("0" * 40) / "config.json", MOE)
    assert planned("ernie_4.5_21b_a3b")[0] < 1e6


def gpus_in_readme(path):
    """A row has an example and its GPUs for 8K, and then for 32K."""
    readme = (path.parents[1] / "README.md").read_text()
    return int(re.search(rf"`{path.stem.removeprefix('ernie_4.5_')}` \| (\d+) \|", readme)[1])


@pytest.mark.parametrize("long", [False, True], ids=["8k", "32k"])
@pytest.mark.parametrize(("task", "size", "method"), ERNIEKIT)
def test_an_example_fits_on_no_more_gpus_than_erniekit(task, size, method, long, here, monkeypatch):
    name = f"ernie_4.5_{size.lower().replace('-', '_')}_{ENDINGS[method][long]}.json"
    sizes = [f"model.config_path={here / write('0.3b.json', ERNIE)}"] if size == "0.3B" else []
    monkeypatch.chdir(TASKS / task)
    config = load_config(path := TASKS / task / "examples" / name, sizes, "check")
    work, setup = read_run(config, gpus := gpus_in_readme(path))
    assert config.get("model.pretrained") == f"baidu/ERNIE-4.5-{size}-PT"
    assert work.row == (8192, 32768)[long] * (2 if task == "dpo" else 1)
    rank = 8 if (task, size, long) == ("dpo", "21B-A3B", True) else 32  # As the page says.
    assert getattr(work.lora, "rank", None) == (rank if method in ("LoRA", "wint4/8") else None)
    assert getattr(work.quantization, "type", method) == method
    assert bool(work.quantization) == (method in ("fp8", "wint4/8"))

    stages = Estimator(work).stages(setup)
    peak = max(stage.total for stage in stages) / GB
    assert setup.devices == gpus <= ERNIEKIT[task, size, method][long]
    assert peak <= 0.9 * 80
    on_hosts = sum(stage.offloaded for stage in stages) * gpus / len(stages)
    assert (work.master_dtype == "bf16") == (work.moments_dtype == "bf16") == (method == "fp8")
    assert method != "fp8" or 6 * 297e9 < on_hosts < 2e12  # ERNIEKit's row allows 2 TB.
    row = rf"^\| {size} \| {task.upper()}, {method} \|.*"
    cells = re.search(row, (ROOT / "docs/planning.md").read_text(), re.M)[0].split(" | ")
    theirs, ours, documented = cells[2 + 3 * long : 5 + 3 * long]
    assert (int(theirs), int(ours)) == (ERNIEKIT[task, size, method][long], gpus)
    assert float(documented.strip("\\* |")) == pytest.approx(peak, abs=0.06)


@pytest.mark.parametrize("name", ["21b_a3b_8k", "21b_a3b_32k", "300b_a47b_8k"])
def test_the_other_examples_fit_too(name, monkeypatch):
    monkeypatch.chdir(TASKS / "sft")
    path = TASKS / f"sft/examples/ernie_4.5_{name}.json"
    assert "It fits" in plan(path, devices=gpus_in_readme(path), memory=80)


@pytest.mark.parametrize(
    ("example", "gpus"), [("dpo/300b_a47b_full_32k", 112), ("sft/300b_a47b_wint8mix", 4)]
)
def test_a_plan_finds_such_a_layout_by_itself(example, gpus, monkeypatch):
    task, name = example.split("/")
    monkeypatch.chdir(TASKS / task)
    path, unset = f"examples/ernie_4.5_{name}.json", [f"{PARALLEL}=null"]
    [pasted] = offers(plan(path, unset, devices=gpus, memory=80))
    assert "It fits" in plan(path, unset + pasted, devices=gpus, memory=80)


def test_bf16_state_is_offered_but_never_chosen(monkeypatch):
    monkeypatch.chdir(TASKS / "sft")
    path = "examples/ernie_4.5_300b_a47b_fp8.json"
    exact = [f"model.optimization.{it}_dtype=fp32" for it in ("moments", "master")]
    text = plan(path, exact, devices=16, memory=80)
    assert "No layout fits on 16" in text
    [pasted] = (it for it in offers(text) if "model.optimization.master_dtype=bf16" in it)
    assert "It fits" in plan(path, exact + pasted, devices=16, memory=80)


@each_example
@pytest.mark.slow
def test_each_trains_a_stand_in(path, stand_ins, here, monkeypatch):
    monkeypatch.chdir(path.parents[1])
    overrides = [
        f"model.pretrained={stand_ins['_vl_' in path.name]}",
        f"{READER}.max_seq_len=256",
        f"trainer.output_path={here / 'output'}",
        *(f"{PARALLEL}.{axis}_size=1" for axis in ("tp", "pp", "ep")),
        *("trainer.max_steps=1", "trainer.gradient_accumulation_steps=1"),
        *("trainer.is_eval_dev=false", "trainer.save_inference_model=false"),
    ]
    assert wenxin.train(path, overrides)["steps"] == 1
    assert curve(here / "output", "grad_norm")[0] > 0

"""The package as a user gets it: built, installed elsewhere, and run outside the checkout."""

import os
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, read, shell


def lend_requirements(package, extras, packages, lent):
    """Link into `packages` what pip would install with it, and nothing else that we have."""
    for wanted in map(Requirement, package.requires or ()):
        applies = (
            not wanted.marker or wanted.marker.evaluate({"extra": it}) for it in ("", *extras)
        )
        if any(applies) and str(wanted) not in lent:
            lent.add(str(wanted))
            found = metadata.distribution(wanted.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (packages / name).exists():
                    (packages / name).symlink_to(found.locate_file(name))
            lend_requirements(found, wanted.extras, packages, lent)


@pytest.mark.parametrize("source", ["wheel", "git with no compiler"])
@pytest.mark.slow
@pytest.mark.long
def test_init_train_and_infer(here, encoder, source):
    target = f"git+{ROOT.as_uri()}"
    tools = {"CC": "absent", "CXX": "absent"} if "no compiler" in source else {}
    if source == "wheel":
        shell("git", "clone", "--quiet", ROOT, "clone")
        shell(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (target,) = Path("dist").glob("*.whl")
    shell(sys.executable, "-m", "venv", "--without-pip", "env")
    shell(sys.executable, "-m", "pip", "--python", "env", "install", "--no-deps", target, **tools)
    (packages,) = Path("env").glob("lib/*/site-packages")
    (ours,) = metadata.distributions(name="wenxin_appzoo", path=[str(packages)])
    lend_requirements(ours, ["cpu"], packages, set())
    assert not any((packages / name).exists() for name in ("visualdl", "pandas", "requests"))

    def run(*command, cwd="mine"):
        return shell(*command, cwd=cwd, PATH=f"{here}/env/bin{os.pathsep}{os.environ['PATH']}")

    run("wenxin", "init", "text_classification", "mine", cwd=".")
    assert (
        str(here)
        in run("python", "-c", "import wenxin_appzoo; print(wenxin_appzoo.__file__)").stdout
    )
    committed = shell("git", "ls-tree", "-r", "--name-only", "HEAD", "wenxin_appzoo", cwd=ROOT)
    assert [name for name in committed.stdout.splitlines() if not (packages / name).exists()] == []
    fleetrun = ["-m", "paddle.distributed.launch", "--nproc_per_node", "2", "--log_dir", "log"]
    trained = run(
        "python",
        *(fleetrun if tools else ()),  # Once is enough.
        "run_trainer.py",
        "--param_path",
        "examples/sentiment.json",
        f"model.pretrained={encoder}",
    )
    assert ("CPU kernels: Paddle's own" if tools else "CPU kernels: compiled") in (
        trained.stderr + trained.stdout
    )
    assert [file.name[:10] for file in Path("mine/output/sentiment/events").iterdir()] == [
        "events.out"
    ]
    run("python", "run_infer.py", "--param_path", "examples/sentiment_infer.json")
    assert len(read("mine/output/predictions.jsonl")) == 8

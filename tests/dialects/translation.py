"""What `wenxin translate` promises for a config of any dialect."""

import json
from pathlib import Path

import wenxin_appzoo as wenxin
from tests.support import assert_same_weights, curve, last_weights, read, write
from wenxin_appzoo.cli import main


def assert_translation_runs_alike(capsys, config, *overrides):
    """Returns the translation, which as one of our own configs must translate to itself."""

    def translate(*words):
        capsys.readouterr()
        assert main(["translate", *map(str, words)]) == 0
        return capsys.readouterr().out

    ours = write("translated.json", translate(config, *overrides))
    assert json.loads(translate(ours)) == read(ours)
    run = Path(read(ours)["trainer"]["output_path"])
    wenxin.train(config, overrides)
    first = run.rename("first")
    wenxin.train(ours)
    assert read(run / "config.resolved.json") == read(first / "config.resolved.json")
    assert curve(run) == curve(first)
    assert_same_weights(last_weights(run), last_weights(first))
    return read(ours)

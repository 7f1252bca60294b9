"""Configs with the keys and values of ERNIEKit's for the 0.3B, and its commands run on them."""

import io
import json
import sys
from pathlib import Path

from wenxin_appzoo.cli import main

CONFIGS = Path(__file__).parent / "dialects/erniekit"
TRAINING = ("sft", "sft_lora", "dpo", "dpo_lora")


def run(capsys, verb, name, *overrides):
    """What the command prints, once it has succeeded."""
    capsys.readouterr()
    assert main([verb, str(CONFIGS / f"{name}.yaml"), *map(str, overrides)]) == 0
    printed = capsys.readouterr().out
    return json.loads(printed) if printed.startswith("{\n") else printed.strip()


def chat(capsys, monkeypatch, server, line, *overrides):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{line}\nexit\n"))
    return run(capsys, "chat", "chat", f"port={server.url.rpartition(':')[2]}", *overrides)

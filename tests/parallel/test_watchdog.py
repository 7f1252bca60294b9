"""Jobs of three ranks without Paddle, whose collectives keep the GIL and may never return."""

import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

RANK = """
import ctypes, os, signal, socket, sys, time
from pathlib import Path
from wenxin_appzoo.common.errors import RankEnded
from wenxin_appzoo.parallel.watchdog import count, watched

rank, hold = int(os.environ["PADDLE_TRAINER_ID"]), ctypes.PyDLL(None).sleep

def run(timeout=0):
    return watched(timeout, resumable=True)

def meet():
    Path(f"ready{rank}").touch()
    while len(list(Path().glob("ready*"))) < 3:
        time.sleep(0.1)
    time.sleep(2)  # The watchdogs start.
    count("0,1,2")

def wait(channel="0,1,2"):
    count(channel)
    hold(60)

def send(number):
    os.kill(os.getpid(), number)

def lose_a_peer():
    time.sleep(0.5)
    raise OSError("connection closed by peer")

def knock():
    host, port = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[-1].split(":")
    for text in (b"", b"GET / HTTP/1.1\\r\\n\\r\\n", bytes(range(256)) * 99, b'0 {"rank": 1}\\n'):
        with socket.create_connection((host, int(port))) as stray:
            stray.sendall(text)

def fail():
    raise ValueError("no good")
"""


def in_a_run(*statements, timeout=0):
    """One for each rank."""
    return f"with run({timeout}):\n    meet()\n    exec({statements!r}[rank])"


KILLED, FROZEN, WAITS = "send(signal.SIGKILL)", "send(signal.SIGSTOP)", "wait()"
# The job; the rank to name; what became of it.
FAULTS = {
    "the first is killed": (in_a_run(KILLED, WAITS, "hold(60)"), 0, "was killed"),
    "the last is killed": (in_a_run(WAITS, "lose_a_peer()", KILLED), 2, "was killed"),
    "the last loses a peer": (in_a_run(WAITS, KILLED, "lose_a_peer()"), 1, "was killed"),
    "one raises": (in_a_run("fail()", WAITS, WAITS), 0, "ended with ValueError: no good"),
    "none waits yet": (in_a_run("hold(60)", "hold(60)", "fail()"), 2, "ended with ValueError"),
    "one is frozen": (in_a_run(FROZEN, "hold(60)", "hold(60)", timeout=3), 0, "is frozen"),
    "Gloo gives up on it": (in_a_run("lose_a_peer()", FROZEN, WAITS), 1, "is frozen"),
    "a chain waits": (in_a_run("hold(60)", "wait('0>1')", "wait('1,2')", timeout=3), 0, "has st"),
    "one skips a run": (
        f"{in_a_run('', '', '')}\nif rank:\n    with run(): wait()",
        0,
        "ended before the others",
    ),
}
SOUND = {
    "one is slow": in_a_run("hold(6); count('0,1')", "count('0,1'); hold(6)", "knock(); hold(6)"),
    "all are slow": in_a_run("hold(7)", "hold(7)", "hold(7)", timeout=4),
    "the first exports": in_a_run("hold(7)", "", "", timeout=4),
    "the script goes on": f"""{in_a_run("", "", "", timeout=4)}
time.sleep(7 * (rank == 1))
with run(4):
    count("0,1,2")
    time.sleep(7 * (rank != 1))
""",
    "all try again": """try:
    with run(): meet(), fail()
except ValueError:
    time.sleep(3 * (rank == 1))
with run():
    count("0,1,2")
    time.sleep(3 * (rank != 1))
""",
}


def launch(folder, script):
    """Each rank's exit status and log, and the seconds from their meeting to the last exit."""
    with ExitStack() as stack:
        reserved = stack.enter_context(socket.socket())  # Bound, so that nothing else takes it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        job = {
            "PADDLE_TRAINERS_NUM": "3",
            "PADDLE_TRAINER_ENDPOINTS": ",".join([f"127.0.0.1:{reserved.getsockname()[1]}"] * 3),
            "PADDLE_LOG_DIR": str(folder),
            "PYTHONPATH": str(ROOT),
        }
        logs, ranks = [folder / f"workerlog.{rank}" for rank in range(3)], []
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [sys.executable, "-S", "-c", RANK + script],
                cwd=folder,
                env=os.environ | job | {"PADDLE_TRAINER_ID": str(rank)},
                stderr=stack.enter_context(log.open("w")),
            )
            stack.callback(process.kill)
            ranks.append(process)
        statuses = [process.wait(50) for process in ranks]
    met = 2 + max(path.stat().st_mtime for path in folder.glob("ready*"))
    return statuses, [log.read_text() for log in logs], time.time() - met


def at_once(scripts, folder):
    """They mostly sleep."""
    folders = [folder / str(number) for number in range(len(scripts))]
    for each in folders:
        each.mkdir()
    with ThreadPoolExecutor(len(scripts)) as pool:
        return dict(zip(scripts, pool.map(launch, folders, scripts.values()), strict=True))


def test_the_others_name_the_first_cause_and_exit_in_time(tmp_path):
    ended = at_once({name: script for name, (script, _, _) in FAULTS.items()}, tmp_path)
    for name, (script, named, what) in FAULTS.items():
        statuses, logs, seconds = ended[name]
        message = (
            rf"ERROR: Rank {named} on \S+ \(127.0.0.1\) {what}.*/workerlog.{named}\..*--resume"
        )
        for rank in {0, 1, 2} - {named}:
            assert statuses[rank] and logs[rank].count("ERROR") == 1, (name, logs)
            assert re.search(message, logs[rank]), (name, logs)
        assert seconds < 10 + 3 * ("run(3)" in script), name
    assert ended["one raises"][1][0].endswith("ValueError: no good\n")
    assert "RankEnded" in ended["the last loses a peer"][1][2].splitlines()[-1]
    assert "most recent call first" in ended["a chain waits"][1][0]  # Where it is stuck.


def test_no_false_alarms(tmp_path):
    for name, (statuses, logs, _) in at_once(SOUND, tmp_path).items():
        assert (statuses, logs) == ([0] * 3, [""] * 3), name

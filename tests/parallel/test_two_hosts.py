"""Two hosts, as network namespaces that reach only each other, each with its own `fleetrun`."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.parallel.layouts import (
    SETTINGS,
    assert_matches_one_process,
    layout,
    set_up,
    train,
    train_alone,
    weights,
)
from tests.support import TASKS, curve, shell, steps_in, write

pytestmark = [pytest.mark.slow, pytest.mark.long]

ADDRESSES, LINK = ("192.0.2.1", "192.0.2.2"), "wenxin0"
TIMEOUT, TO_EXIT = 6, 10
FAULT = """
import ctypes, os, subprocess
from pathlib import Path
import wenxin_appzoo as wenxin

hold = ctypes.PyDLL(None).sleep  # It keeps the GIL.

@wenxin.register
class Fault(wenxin.Callback):
    def on_step_begin(self, step):
        self.step = step + 1
        self.at("update")

    def on_save(self, folder):
        self.at("save")

    def at(self, event):
        if os.environ["FAULT_AT"] == f"rank {self.ranks.rank} {event} {self.step}":
            Path(os.environ["FAULT_MARK"]).touch()
            exec(os.environ["FAULT"])
"""
JOB = [
    *(TASKS / "sft/run_trainer.py", "sft.json", *SETTINGS, *layout(pp_size=2)[1:]),
    *("trainer.save_model_step=2", 'imports=["fault"]', 'trainer.callbacks=[{"type": "Fault"}]'),
]


class Host:
    def __init__(self, stack):
        command = "unshare", "--net", "sh", "-c", "echo ready; exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.pid = (holder := stack.enter_context(subprocess.Popen(command, **pipes))).pid
        if not holder.stdout.readline():
            pytest.skip("needs the right to make network namespaces")
        self.namespace = Path(f"/proc/{self.pid}/ns/net").readlink()
        assert self.namespace != Path("/proc/self/ns/net").readlink()
        stack.callback(self.kill)

    def run(self, *command, **options):
        return shell("nsenter", "--target", self.pid, "--net", *command, **options)

    def processes(self):
        """Only this test has started any in it."""
        found = set()
        for link in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (link / "ns/net").readlink() == self.namespace:
                    found.add(int(link.name))
        return found - {self.pid}

    def kill(self):
        """All at one moment, so that none can tell of another."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.processes():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)


@contextmanager
def two_hosts():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    with ThreadPoolExecutor(2) as launchers, ExitStack() as stack:
        hosts = first, second = Host(stack), Host(stack)
        pair = "type", "veth", "peer", "name", LINK, "netns", second.pid
        if first.run("ip", "link", "add", LINK, *pair, check=False).returncode:
            pytest.skip("needs the right to make a veth pair")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run("ip", "address", "add", f"{address}/24", "dev", LINK)
            host.run("ip", "link", "set", "lo", "up")

        def launch(name, *overrides, at="", fault=""):
            """Returns once the fault has begun. Host N logs into `NAME/N`."""
            variables = {"FAULT_AT": at, "FAULT": fault, "FAULT_MARK": f"{name}/begun"}
            variables |= {"GLOO_SOCKET_IFNAME": LINK, "no_proxy": "*"}
            nodes = "fleetrun", "--nnodes", 2, "--master", f"{ADDRESSES[0]}:8090"
            jobs = []
            for node, host in enumerate(hosts):
                host.run("ip", "link", "set", LINK, "up")
                command = *nodes, "--rank", node, "--log_dir", f"{name}/{node}", *JOB, *overrides
                own = {"POD_IP": ADDRESSES[node], "check": not at, "timeout": 240}
                jobs.append(launchers.submit(host.run, *command, **own, **variables))
            while at and not Path(f"{name}/begun").exists():
                assert not any(job.done() for job in jobs), [log(name, node) for node in (0, 1)]
                time.sleep(0.1)
            return jobs

        yield hosts, launch


def log(name, node):
    return Path(f"{name}/{node}/workerlog.0").read_text()


def assert_names(job, seconds, name, node, what):
    """The other host's rank. `fleetrun` itself takes up to 5 s more to notice and end."""
    assert job.result(seconds + 5).returncode
    (message,) = [line for line in log(name, node).splitlines() if line.startswith("ERROR")]
    assert message.startswith(f"ERROR: Rank {1 - node} on ") and "--resume" in message
    assert f"({ADDRESSES[1 - node]}) {what}" in message
    assert f"{Path(name).resolve()}/{1 - node}/workerlog.0" in message


def test_a_run_survives_a_dead_host_a_lost_link_and_a_stall(here):
    set_up(here)
    write("fault.py", FAULT)
    with two_hosts() as (_, launch_other), two_hosts() as (hosts, launch):
        # Gloo's own patience is 30 s.
        slow = {"at": "rank 1 update 1", "fault": "hold(33)"}
        unbroken = launch_other("slow", "trainer.output_path=unbroken", **slow)

        # It holds the run's lock and Paddle's store, and has written half a checkpoint.
        jobs = launch("killed", at="rank 0 save 4", fault="while True: hold(200)")
        hosts[0].kill()
        assert_names(jobs[1], TO_EXIT, "killed", 1, "was killed")
        assert list(Path("run/save_checkpoints").glob(".*.partial/*/*.safetensors"))
        shutil.copytree("run", "alone")

        resume = "--resume", f"trainer.parallel.timeout={TIMEOUT}"
        down = f"subprocess.run('ip link set {LINK} down'.split(), check=True)"
        jobs = launch("cut", *resume, at="rank 1 update 5", fault=down)
        for node, job in enumerate(jobs):
            assert_names(job, TIMEOUT + TO_EXIT, "cut", node, "has been silent")

        jobs = launch("stalled", *resume, at="rank 0 update 8", fault="while True: hold(200)")
        assert_names(jobs[1], TIMEOUT + TO_EXIT, "stalled", 1, "has stalled")
        assert jobs[0].result(TO_EXIT).returncode and 'fault.py", line' in log("stalled", 0)

        assert not any(job.result().returncode for job in [*launch("rest", "--resume"), *unbroken])
        assert "after step 6 of 10" in log("rest", 0)

    assert weights("run", 10).tobytes() == weights("unbroken", 10).tobytes()
    assert curve("run") == curve("unbroken") and steps_in("run") == steps_in("unbroken")
    train_alone("sft.json")
    assert_matches_one_process()
    train("sft.json", *layout(), "trainer.output_path=alone", "trainer.resume=true")
    assert curve("alone")[:2] == curve("unbroken")[:2]
    assert_matches_one_process("alone")

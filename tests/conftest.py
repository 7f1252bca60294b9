import gc
import logging
import os
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.language import write_decoder, write_language_tasks
from tests.support import write_encoder, write_task
from wenxin_appzoo.common import registry
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import prepare_environment

prepare_environment()
os.environ["WENXIN_CPU_BF16"] = "0"  # The same results on any processor. Tests of bf16 set it.
os.environ["LANGSMITH_TRACING_V2"] = "false"  # LangChain would send its calls away.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    # Under nohup. Children would inherit the ignoring, but do not inherit a handler.
    signal.signal(signal.SIGHUP, lambda *_: None)

SLOW_PROGRAM = re.compile(r"\bfleetrun$|\bpaddle\.distributed\.launch$|/playwright/driver/")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Long tests go first in each worker's share, so that none is left to run alone at the end."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    # Neighbours stay together, and the last come first: the browser's tests then run in turn and
    # are not stolen. An open page takes half a core, so two at once would near their deadlines.
    long = [item for item in reversed(items) if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    items.clear()
    for left in range(workers, 0, -1):
        share, first = (len(long) + len(rest)) // left, len(long) // left
        items += long[:first] + rest[: share - first]
        del long[:first], rest[: share - first]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that Paddle and Gradio made as they loaded.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test, or its fixture, may start fleetrun or a browser only if it is marked slow."""
    start = subprocess.Popen.__init__

    def start_unless_slow(process, args, *rest, **options):
        words = args if isinstance(args, list | tuple) else str(args).split()
        if any(SLOW_PROGRAM.search(str(word)) for word in words):
            pytest.fail(f"Mark this test with @pytest.mark.slow, since it starts {args}.")
        start(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("slow"):
            patch.setattr(subprocess.Popen, "__init__", start_unless_slow)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WENXIN_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def language_tasks(here, decoder):
    """`sft.json`, `dpo.json` and `pretrain.json` in the working directory."""
    write_language_tasks(here, decoder)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def own_classes(here, monkeypatch):
    """An empty working directory. What a test imports and registers there is forgotten after it."""
    for each in vars(registry).values():
        if isinstance(each, registry.Registry):
            monkeypatch.setattr(each, "_added", dict(each._added))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    registry.Registry.additions += 1  # Or a schema with those classes would stay cached.
    for module in here.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture
def task(here, encoder):
    """The name of a small working config in the working directory."""
    return write_task(here, encoder).name


@pytest.fixture
def said():
    """Everything that the product has logged during this test."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield lambda: "\n".join(messages)
    log.removeHandler(handler)

import sys

import pytest
import torch

from wenxin_appzoo.common import runtime
from wenxin_appzoo.common.extras import TRACKERS

# `trl` would import each one that it finds. Their own tests run in other processes.
sys.modules.update(dict.fromkeys(TRACKERS))


@pytest.fixture
def here(here):
    """Real weights are not kept after a test: the temporary folder may be in memory."""
    yield here
    for path in here.rglob("*"):
        if not path.is_symlink() and path.is_file() and path.stat().st_size > 20e6:
            path.unlink()


@pytest.fixture
def one_thread(monkeypatch):
    """On tiny models, more would only spin."""
    monkeypatch.setattr(runtime, "_STATED_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

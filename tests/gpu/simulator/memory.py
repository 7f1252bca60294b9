"""What Paddle's allocator knows of this process's device, in bytes."""

import os

from paddle.base import core

from tests.gpu.simulator.library import library


def _index():
    return int(os.environ.get(f"FLAGS_selected_{os.environ['SIMULATOR_KIND']}s", "0").split(",")[0])


def allocated(statistic="Allocated"):
    return core.device_memory_stat_current_value(statistic, _index())


def peak(statistic="Allocated"):
    return core.device_memory_stat_peak_value(statistic, _index())


def peak_on_host():
    """Of Paddle's tensors there, over the whole process."""
    return core.host_memory_stat_peak_value("Allocated", 0)


def reset_peak():
    core.device_memory_stat_reset_peak_value("Allocated", _index())


def empty_cache():
    library().release_cache(_index())

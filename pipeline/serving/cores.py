"""Keeps some cores from the tokenizer. With none free, the thread that holds the GIL waits for one, and so do all."""

import math
import os
from contextlib import suppress
from pathlib import Path

_MOST_SPARED = 4  # for the event loop, the thread that feeds the engine, and the system's networking
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # of cgroups 2, and of cgroups 1


def _quota() -> float:
    """How many cores' worth of time a container may use."""
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


def spare_some() -> None:
    """It counts only before the tokenizer's first batch. Under a smaller quota, the library takes few enough."""
    cores = len(os.sched_getaffinity(0))
    if (threads := cores - min(cores // 4, _MOST_SPARED)) < min(cores, _quota()):
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))

"""The time and the memory that fusing one graph may take. Both grow with its weights."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from pipeline.plugins.errors import BertfuseError

SECONDS, BYTES = 30, 3 * 2**29
SPENT = "the memory that `fuse` allows itself is used up"
_SECONDS_A_WEIGHT, _BYTES_A_WEIGHT = 1e-7, 12


@dataclass
class _Left:
    seconds: float
    deadline: float  # in processor time, so that a busy machine refuses nothing
    bytes: int


_left: ContextVar[_Left | None] = ContextVar("budget", default=None)


def most_bytes(weights: int) -> int:
    return BYTES + _BYTES_A_WEIGHT * weights


@contextmanager
def for_weights(count: int) -> Iterator[None]:
    seconds = SECONDS + _SECONDS_A_WEIGHT * count
    token = _left.set(_Left(seconds, time.thread_time() + seconds, most_bytes(count)))
    try:
        yield
    finally:
        _left.reset(token)


def check_time() -> None:
    if (left := _left.get()) and time.thread_time() > left.deadline:
        raise BertfuseError(f"the graph takes more than {left.seconds:.0f} s to analyse, which is the limit")


def take(size: int) -> bool:
    """Whether so many more bytes may be kept."""
    if left := _left.get():
        if size > left.bytes:
            return False
        left.bytes -= size
    return True

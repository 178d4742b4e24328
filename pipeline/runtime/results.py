"""Host arrays for large results, which the GPU writes directly. Copying them once more takes longer than the model."""

import ctypes
import math
import weakref
from collections import deque

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.plan import next_power_of_two
from pipeline.runtime import cuda
from pipeline.runtime.program import Shape

SMALLEST_BYTES = 1 << 18  # below this, the copy is cheaper than a transfer of its own
MOST_BYTES = 1 << 29  # such memory cannot be swapped out


class ResultPool:
    """An array is its caller's for as long as it or any view of it lives. Then its memory serves another result."""

    def __init__(self, device: cuda.Device) -> None:
        self._device, self._bytes = device, 0
        self._idle: list[cuda.RegisteredMemory] = []
        self._returned: deque[cuda.RegisteredMemory] = deque()  # from whichever thread drops an array

    def _memory(self, size: int) -> cuda.RegisteredMemory | None:
        while self._returned:
            self._idle.append(self._returned.popleft())
        for index, memory in enumerate(self._idle):
            if memory.size == size:
                return self._idle.pop(index)
        while self._idle and self._bytes + size > MOST_BYTES >= size:
            self._bytes -= self._idle.pop(0).size
        if self._bytes + size > MOST_BYTES:
            return None
        try:
            memory = cuda.RegisteredMemory(self._device, size)
        except (BertfuseError, OSError):  # the system may limit locked memory, and a copy still gives the result
            return None
        self._bytes += size
        return memory

    def array(self, shape: Shape, dtype: np.dtype) -> np.ndarray | None:
        """None if callers hold all the memory that the pool may take. One caller at a time."""
        size = math.prod(shape) * dtype.itemsize
        step = next_power_of_two(size) // 4  # few sizes, so that changing shapes share memory
        if (memory := self._memory(-(-size // step) * step)) is None:
            return None
        loan = (ctypes.c_uint8 * memory.size).from_address(memory.address)
        weakref.finalize(loan, _give_back, weakref.ref(self), memory).atexit = False
        return np.ndarray(shape, dtype, loan)


def _give_back(owner: "weakref.ref[ResultPool]", memory: cuda.RegisteredMemory) -> None:
    if pool := owner():
        pool._returned.append(memory)

"""The buffers that carry callers' arrays, with host memory standing in for the GPU's."""

from types import SimpleNamespace

import numpy as np
import pytest

from pipeline import BertfuseError
from pipeline.runtime import cuda
from pipeline.runtime.staging import Staging


def host_memory(device, size):
    content = np.zeros(size, np.uint8)
    return SimpleNamespace(size=size, address=content.ctypes.data, bytes=content)


def no_memory(device, size):
    raise BertfuseError("out of memory")


def test_request_that_ran_out_of_gpu_memory_gets_its_room_the_next_time(monkeypatch):
    monkeypatch.setattr(cuda, "PinnedMemory", host_memory)
    monkeypatch.setattr(cuda, "garbage", host_memory)
    byte, shapes = np.dtype(np.uint8), ((1, 4 << 20),)
    staging = Staging(SimpleNamespace(inputs={"x": byte}, outputs={"y": byte}, output_shapes=tuple), None)

    monkeypatch.setattr(cuda, "garbage", no_memory)
    with pytest.raises(BertfuseError, match="out of memory"):
        staging.output_shapes(shapes)

    monkeypatch.setattr(cuda, "garbage", host_memory)
    assert staging.output_shapes(shapes) == shapes
    assert staging.memory.size >= 8 << 20

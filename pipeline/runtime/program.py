"""What a backend gives a session to run, and how host arrays get in and out of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from pipeline.runtime import cuda

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]


class Program(Protocol):
    """Work on the GPU, over dense, aligned buffers. One caller at a time, with the device's context current."""

    inputs: dict[str, np.dtype]
    outputs: dict[str, np.dtype]

    def output_shapes(self, shapes: Shapes) -> Shapes: ...

    def enqueue(self, shapes: Shapes, addresses: Sequence[int], stream: int, replay: bool = True) -> None:
        """Addresses are the inputs', then the outputs'. Without `replay` no graph is used, so a caller can capture."""


def offsets_of(shapes: Shapes, dtypes: Sequence[np.dtype]) -> list[int]:
    """Where each tensor starts in one buffer, then where the last ends."""
    offsets = [0]
    for shape, dtype in zip(shapes, dtypes, strict=True):
        offsets.append(offsets[-1] + cuda.aligned(math.prod(shape) * dtype.itemsize))
    return offsets


class Staging:
    """Runs a program on NumPy arrays: one copy to the GPU and one back, through pinned memory."""

    def __init__(self, program: Program, device: cuda.Device) -> None:
        self._program, self._device = program, device
        self._dtypes = [*program.inputs.values(), *program.outputs.values()]
        self._reserve(0)

    def _reserve(self, size: int) -> None:
        self._shapes: Shapes | None = None
        self._host, self._gpu = cuda.PinnedMemory(self._device, size), cuda.Memory(self._device, size)

    def _lay_out(self, shapes: Shapes) -> None:
        every = shapes + self._program.output_shapes(shapes)
        offsets = offsets_of(every, self._dtypes)
        if offsets[-1] > self._host.size:
            self._reserve(max(offsets[-1], self._host.size * 3 // 2))
        places = zip(every, self._dtypes, offsets, strict=False)
        self._views = [np.ndarray(shape, dtype, self._host.bytes, offset) for shape, dtype, offset in places]
        self._addresses = [self._gpu.address + offset for offset in offsets[:-1]]
        self._shapes, self._middle, self._end = shapes, offsets[len(shapes)], offsets[-1]

    def __call__(self, feeds: Mapping[str, np.ndarray], stream: int) -> dict[str, np.ndarray]:
        arrays = [feeds[name] for name in self._program.inputs]
        if (shapes := tuple([array.shape for array in arrays])) != self._shapes:
            self._lay_out(shapes)
        for view, array in zip(self._views, arrays, strict=False):
            view[...] = array
        host, gpu, middle = self._host.address, self._gpu.address, self._middle
        cuda.copy(gpu, host, middle, stream)
        self._program.enqueue(shapes, self._addresses, stream)
        cuda.copy(host + middle, gpu + middle, self._end - middle, stream)
        cuda.synchronize(stream)
        return {name: view.copy() for name, view in zip(self._program.outputs, self._views[len(arrays) :], strict=True)}

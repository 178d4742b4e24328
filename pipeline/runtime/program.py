"""What a backend gives a session to run, and how host arrays get in and out of it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pipeline.runtime import cuda

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]

CACHED_SHAPES = 4096
_FIRST_BYTES = 1 << 20
_LENGTH_STEP = 16
_MOST_ROUNDED_TOKENS = 4096  # beyond this, the kernels take longer than launching them one by one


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


@dataclass(frozen=True)
class Rounding:
    """Pads small requests to one of a few lengths, so that a stream of changing lengths reuses a few CUDA graphs."""

    profiles: Sequence[Sequence[int]]
    by_token: Collection[str]  # the outputs to cut back

    def length_for(self, batch: int, sequence: int) -> int:
        rounded = -(-sequence // _LENGTH_STEP) * _LENGTH_STEP
        fits = any(batch <= most and rounded <= longest for most, longest in self.profiles)
        return rounded if fits and batch * rounded <= _MOST_ROUNDED_TOKENS else sequence


@dataclass(frozen=True)
class _Layout:
    shapes: Shapes  # as the program gets them
    addresses: list[int]
    inputs: list[np.ndarray]
    padding: list[np.ndarray]
    outputs: list[np.ndarray]
    middle: int
    end: int


class Staging:
    """Runs a program on NumPy arrays: one copy to the GPU and one back, through pinned memory."""

    def __init__(self, program: Program, device: cuda.Device, rounding: Rounding | None = None) -> None:
        self._program, self._device, self._rounding = program, device, rounding
        self._dtypes = [*program.inputs.values(), *program.outputs.values()]
        self._reserve(_FIRST_BYTES)

    def _reserve(self, size: int) -> None:
        self._layouts: dict[Shapes, _Layout] = {}
        self._host, self._gpu = cuda.PinnedMemory(self._device, size), cuda.Memory(self._device, size)

    def _lay_out(self, given: Shapes) -> _Layout:
        shapes, rounding = given, self._rounding
        if rounding:
            length = rounding.length_for(*max(given))
            shapes = tuple([(rows, length) for rows, _ in given])
        every = shapes + self._program.output_shapes(shapes)
        offsets = offsets_of(every, self._dtypes)
        if offsets[-1] > self._host.size:
            self._reserve(max(offsets[-1], self._host.size * 2))
        places = zip(every, self._dtypes, offsets, strict=False)
        views = [np.ndarray(shape, dtype, self._host.bytes, offset) for shape, dtype, offset in places]
        inputs, outputs, padding = views[: len(given)], views[len(given) :], []
        if rounding and shapes != given:
            real = np.s_[:, : given[0][1]]
            inputs, padding = [view[real] for view in inputs], [view[:, given[0][1] :] for view in inputs]
            named = zip(self._program.outputs, outputs, strict=True)
            outputs = [view[real] if name in rounding.by_token else view for name, view in named]
        if len(self._layouts) >= CACHED_SHAPES:
            self._layouts.clear()
        addresses = [self._gpu.address + offset for offset in offsets[:-1]]
        self._layouts[given] = _Layout(shapes, addresses, inputs, padding, outputs, offsets[len(given)], offsets[-1])
        return self._layouts[given]

    def __call__(self, feeds: Mapping[str, np.ndarray], stream: int) -> dict[str, np.ndarray]:
        arrays = [feeds[name] for name in self._program.inputs]
        given = tuple([array.shape for array in arrays])
        layout = self._layouts.get(given) or self._lay_out(given)
        for view, array in zip(layout.inputs, arrays, strict=True):
            view[...] = array
        for view in layout.padding:
            view.fill(0)
        host, gpu, middle = self._host.address, self._gpu.address, layout.middle
        cuda.copy(gpu, host, middle, stream)
        self._program.enqueue(layout.shapes, layout.addresses, stream)
        cuda.copy(host + middle, gpu + middle, layout.end - middle, stream)
        cuda.synchronize(stream)
        return {name: view.copy() for name, view in zip(self._program.outputs, layout.outputs, strict=True)}

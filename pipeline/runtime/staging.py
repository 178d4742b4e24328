"""Runs a program on buffers of its own, so that its CUDA graphs serve callers' arrays wherever those lie."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.plugins.plan import next_power_of_two
from pipeline.runtime import cuda
from pipeline.runtime.program import CACHED_SHAPES, ByShapes, Program, Shapes, offsets_of

_FIRST_BYTES = 1 << 20
_LONGEST_STEP, _MOST_ADDED_TOKENS = 16, 128
_MOST_ROUNDED_TOKENS = 4096  # beyond this, the kernels take longer than launching them one by one
_MOST_COPIED_TOKENS = 1280  # padding GPU tensors takes copies, so it pays for fewer


@dataclass(frozen=True)
class Rounding:
    """Pads small requests to one of a few lengths, so that a stream of changing lengths reuses a few CUDA graphs."""

    profiles: Sequence[Sequence[int]]
    by_token: Collection[str]  # the outputs to cut back

    def length_for(self, batch: int, sequence: int) -> int:
        step = min(max(_MOST_ADDED_TOKENS // next_power_of_two(batch), 1), _LONGEST_STEP)
        rounded = -(-sequence // step) * step
        room = max([longest for most, longest in self.profiles if batch <= most])
        return min(rounded, room) if batch * rounded <= _MOST_ROUNDED_TOKENS else sequence

    def shapes_for(self, given: Shapes) -> Shapes:
        length = self.length_for(*max(given))
        return tuple([(rows, length) for rows, _ in given])


@dataclass(frozen=True)
class _Layout:
    """The inputs, then the outputs: in pinned memory, and at the same offsets on the GPU."""

    shapes: Shapes  # of the inputs
    addresses: list[int]
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    middle: int
    end: int


class Staging:
    def __init__(self, program: Program, device: cuda.Device, rounding: Rounding | None = None) -> None:
        self._program, self._device = program, device
        self.rounded = functools.lru_cache(CACHED_SHAPES)(rounding.shapes_for if rounding else lambda given: given)
        self._dtypes = [*program.inputs.values(), *program.outputs.values()]
        self._by_token = [bool(rounding and name in rounding.by_token) for name in program.outputs]
        self._reserve(_FIRST_BYTES)

    def _reserve(self, size: int) -> None:
        self._layouts = ByShapes[_Layout]()
        # Both grow or neither does. The GPU's is filled, since the copy back also reads the gaps between the outputs.
        self._host, self.memory = cuda.PinnedMemory(self._device, size), cuda.garbage(self._device, size)

    def _layout_for(self, shapes: Shapes) -> _Layout:
        if known := self._layouts.get(shapes):
            return known
        every, count = shapes + self._program.output_shapes(shapes), len(shapes)
        offsets = offsets_of(every, self._dtypes)
        if offsets[-1] > self._host.size:
            self._reserve(max(offsets[-1], self._host.size * 2))
        places = zip(every, self._dtypes, offsets, strict=False)
        views = [np.ndarray(shape, dtype, self._host.bytes, offset) for shape, dtype, offset in places]
        addresses = [self.memory.address + offset for offset in offsets[:-1]]
        self._layouts[shapes] = _Layout(shapes, addresses, views[:count], views[count:], offsets[count], offsets[-1])
        return self._layouts[shapes]

    def pads_tensors(self, given: Shapes) -> bool:
        rounded = self.rounded(given)
        return rounded != given and math.prod(max(rounded)) <= _MOST_COPIED_TOKENS

    def run_arrays(self, feeds: Mapping[str, np.ndarray], stream: int) -> dict[str, np.ndarray]:
        """With one copy to the GPU and one back."""
        arrays = [feeds[name] for name in self._program.inputs]
        given = tuple([array.shape for array in arrays])
        layout = self._layout_for(self.rounded(given))
        real = np.s_[:, : given[0][1]] if layout.shapes != given else ...
        if layout.shapes != given:
            self._host.bytes[: layout.middle] = 0
        for view, array in zip(layout.inputs, arrays, strict=True):
            view[real] = array
        host, gpu, middle = self._host.address, self.memory.address, layout.middle
        cuda.copy(gpu, host, middle, stream)
        self._program.enqueue(layout.shapes, layout.addresses, stream)
        cuda.copy(host + middle, gpu + middle, layout.end - middle, stream)
        cuda.synchronize(stream)
        outputs = zip(self._program.outputs, layout.outputs, self._by_token, strict=True)
        return {name: (view[real] if by_token else view).copy() for name, view, by_token in outputs}

    def output_shapes(self, given: Shapes) -> Shapes:
        views = zip(self._layout_for(self.rounded(given)).outputs, self._by_token, strict=True)
        return tuple([(view[:, : given[0][1]] if by_token else view).shape for view, by_token in views])

    def enqueue(self, given: Shapes, addresses: Sequence[int], stream: int, replay: bool) -> None:
        """As Program.enqueue, for tensors on the GPU that are to be padded."""
        layout, length, count = self._layout_for(self.rounded(given)), given[0][1], len(given)
        cuda.fill(self.memory.address, 0, layout.middle, stream)
        for view, own, callers in zip(layout.inputs, layout.addresses, addresses, strict=False):
            width = length * view.itemsize
            cuda.copy_rows(own, view.strides[0], callers, width, width, len(view), stream)
        self._program.enqueue(layout.shapes, layout.addresses, stream, replay)
        outputs = zip(layout.outputs, layout.addresses[count:], addresses[count:], self._by_token, strict=True)
        for view, own, callers, by_token in outputs:
            width = length * view.strides[1] if by_token else view.strides[0]
            cuda.copy_rows(callers, width, own, view.strides[0], width, len(view), stream)

"""Runs a program on buffers of its own, so that its CUDA graphs serve callers' arrays wherever those lie."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.plugins.plan import next_power_of_two
from pipeline.runtime import cuda
from pipeline.runtime.copier import Copier
from pipeline.runtime.program import CACHED_SHAPES, ByShapes, Program, Shapes, offsets_of
from pipeline.runtime.results import SMALLEST_BYTES, ResultPool

_FIRST_BYTES = 1 << 20
_LONGEST_STEP, _MOST_ADDED_TOKENS = 16, 128
# Beyond either, the kernels take longer than launching them one by one. Work is tokens times the hidden size squared.
_MOST_ROUNDED_TOKENS, _MOST_ROUNDED_WORK = 4096, 1280 * 768**2
_MOST_TOUCHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Rounding:
    """Pads small requests to one of a few lengths, so that a stream of changing lengths reuses a few CUDA graphs."""

    profiles: Sequence[Sequence[int]]
    by_token: Collection[str]  # the outputs to cut back
    hidden_size: int

    def length_for(self, batch: int, sequence: int) -> int:
        step = min(max(_MOST_ADDED_TOKENS // next_power_of_two(batch), 1), _LONGEST_STEP)
        rounded = -(-sequence // step) * step
        room = max([longest for most, longest in self.profiles if batch <= most])
        pays = batch * rounded <= _MOST_ROUNDED_TOKENS and batch * rounded * self.hidden_size**2 <= _MOST_ROUNDED_WORK
        return min(rounded, room) if pays else sequence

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
    def __init__(
        self, program: Program, device: cuda.Device, rounding: Rounding | None = None, copier: Copier | None = None
    ) -> None:
        self._program, self._device, self._copier = program, device, copier
        self.rounded = functools.lru_cache(CACHED_SHAPES)(rounding.shapes_for if rounding else lambda given: given)
        self._dtypes = [*program.inputs.values(), *program.outputs.values()]
        self._by_token = [bool(rounding and name in rounding.by_token) for name in program.outputs]
        self._results = ResultPool(device)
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
        return self._copier is not None and self.rounded(given) != given

    def run_arrays(self, feeds: Mapping[str, np.ndarray], stream: int) -> dict[str, np.ndarray]:
        return self.start(feeds, stream)()

    def start(self, feeds: Mapping[str, np.ndarray], stream: int) -> Callable[[], dict[str, np.ndarray]]:
        """With one copy to the GPU, and one back for small results.

        It returns a function that waits for the outputs. Until that has been called, the buffers are in use.
        """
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
        kinds = zip(layout.outputs, self._by_token, strict=True)
        views = [view[real] if by_token else view for view, by_token in kinds]
        if layout.end - middle < SMALLEST_BYTES:
            cuda.copy(host + middle, gpu + middle, layout.end - middle, stream)
            lent: list[np.ndarray | None] = [None] * len(views)
        else:
            lent = list(self._fetch_each(layout, views, stream))
        results = [_touched_like(view) if array is None else array for view, array in zip(views, lent, strict=True)]

        def finish() -> dict[str, np.ndarray]:
            cuda.synchronize(stream)
            for result, view, loan in zip(results, views, lent, strict=True):
                if loan is None:
                    result[...] = view
            return outputs

        outputs = dict(zip(self._program.outputs, results, strict=True))
        return finish

    def _fetch_each(self, layout: _Layout, views: list[np.ndarray], stream: int) -> Iterator[np.ndarray | None]:
        """Starts each output's copy: straight into the array that it yields, or else into the output's view."""
        for view, whole, address in zip(views, layout.outputs, layout.addresses[len(layout.inputs) :], strict=True):
            array = self._results.array(view.shape, view.dtype) if view.nbytes >= SMALLEST_BYTES else None
            if array is None:
                cuda.copy(whole.ctypes.data, address, whole.nbytes, stream)
            else:
                rows = len(array)
                cuda.copy_rows_to_host(array.ctypes.data, address, whole.strides[0], array.strides[0], rows, stream)
            yield array

    def output_shapes(self, given: Shapes) -> Shapes:
        views, length = zip(self._layout_for(self.rounded(given)).outputs, self._by_token, strict=True), given[0][1]
        return tuple([(len(view), length, *view.shape[2:]) if by_token else view.shape for view, by_token in views])

    def enqueue(self, given: Shapes, addresses: Sequence[int], stream: int, replay: bool) -> None:
        """As Program.enqueue, for tensors on the GPU that are to be padded."""
        assert self._copier
        layout, length, count = self._layout_for(self.rounded(given)), given[0][1], len(given)
        inputs = [
            (own, callers, view.strides[0], length * view.itemsize, len(view))
            for view, own, callers in zip(layout.inputs, layout.addresses, addresses, strict=False)
        ]
        places = zip(layout.outputs, layout.addresses[count:], addresses[count:], self._by_token, strict=True)
        outputs = [
            (callers, own, length * view.strides[1] if by_token else view.strides[0], view.strides[0], len(view))
            for view, own, callers, by_token in places
        ]
        self._copier.enqueue(inputs, stream)
        self._program.enqueue(layout.shapes, layout.addresses, stream, replay)
        self._copier.enqueue(outputs, stream)


def _touched_like(view: np.ndarray) -> np.ndarray:
    """Room for a result. Its page faults and cache misses are taken now, while the GPU works."""
    room = np.empty(view.shape, view.dtype)
    room.reshape(-1)[: _MOST_TOUCHED_BYTES // room.itemsize].fill(0)
    return room

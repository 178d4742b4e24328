"""Runs an engine's stages for many callers: one at a time, each after the one before, whatever their streams."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.plugins.dtypes import Arrays
from pipeline.runtime import cuda
from pipeline.runtime.program import Program, Rounding, Staging
from pipeline.runtime.tensors import ArrayLibrary, Torch

# A program for the GPU, or standard nodes that run on the host.
Stage = Program | Callable[[Arrays], Arrays]


class Executor:
    def __init__(
        self, stages: Sequence[Stage], outputs: Sequence[str], device: cuda.Device, rounding: Rounding | None = None
    ) -> None:
        self.device, self._outputs = device, outputs
        self._stages = [stage if callable(stage) else Staging(stage, device, rounding) for stage in stages]
        whole = len(stages) == 1 and not callable(stages[0]) and list(stages[0].outputs) == list(outputs)
        self.program: Program | None = stages[0] if whole and not callable(stages[0]) else None
        self._own_stream, self._done = cuda.Stream(device), cuda.Event(device)
        self._last_stream = self._own_stream.handle
        self._lock = threading.Lock()

    def _switch_to(self, stream: int) -> None:
        """The activations' memory is shared, so a run must wait for the last one."""
        if stream != self._last_stream:
            self._done.hold(stream)
            self._last_stream = stream

    def run_arrays(self, feeds: Arrays) -> dict[str, np.ndarray]:
        stream, known = self._own_stream.handle, dict(feeds)
        with self._lock, self.device:
            self._switch_to(stream)
            for stage in self._stages:
                known |= stage(known, stream) if isinstance(stage, Staging) else stage(known)
        return {name: known[name].copy() if name in feeds else known[name] for name in self._outputs}

    def run_tensors(
        self, feeds: Mapping[str, Any], dtypes: Mapping[str, np.dtype], library: ArrayLibrary | Torch
    ) -> dict:
        if (program := self.program) is None:
            return self._through_host(feeds, dtypes, library)
        inputs = [library.dense(feeds[name], dtype) for name, dtype in program.inputs.items()]
        shapes, like, stream = tuple([tuple(tensor.shape) for tensor, _ in inputs]), inputs[0][0], library.stream()
        with self._lock, self.device:
            kinds = zip(program.output_shapes(shapes), program.outputs.values(), strict=True)
            outputs = [library.empty(shape, dtype, like) for shape, dtype in kinds]
            addresses = [address for _, address in inputs + outputs]
            if cuda.is_capturing(stream):
                program.enqueue(shapes, addresses, stream, replay=False)
            else:
                self._switch_to(stream)
                program.enqueue(shapes, addresses, stream)
                self._done.record(stream)
            return {name: library.finish(t, self._done) for name, (t, _) in zip(program.outputs, outputs, strict=True)}

    def _through_host(
        self, feeds: Mapping[str, Any], dtypes: Mapping[str, np.dtype], library: ArrayLibrary | Torch
    ) -> dict:
        """Standard nodes run on the host, so this blocks."""
        stream, arrays, results = library.stream(), {}, {}
        with self.device:
            for name, dtype in dtypes.items():
                tensor, address = library.dense(feeds[name], dtype)
                arrays[name] = np.empty(tuple(tensor.shape), dtype)
                cuda.copy(arrays[name].ctypes.data, address, arrays[name].nbytes, stream)
                cuda.synchronize(stream)
            for name, array in self.run_arrays(arrays).items():
                results[name], address = library.empty(array.shape, array.dtype, tensor)
                dense = np.ascontiguousarray(array)
                cuda.copy(address, dense.ctypes.data, dense.nbytes, stream)
                cuda.synchronize(stream)
        return results

    def drain(self) -> None:
        """Waits for the work that was enqueued."""
        with self._lock, self.device:
            self._switch_to(self._own_stream.handle)
            cuda.synchronize(self._own_stream.handle)

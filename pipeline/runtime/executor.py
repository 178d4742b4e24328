"""Runs an engine's stages for many callers: one at a time, each after the one before, whatever their streams."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.plugins.dtypes import Arrays
from pipeline.runtime import cuda
from pipeline.runtime.copier import Copier
from pipeline.runtime.program import Program
from pipeline.runtime.staging import Rounding, Staging
from pipeline.runtime.tensors import ArrayLibrary, Torch

# A program for the GPU, or standard nodes that run on the host.
Stage = Program | Callable[[Arrays], Arrays]

# A caller's graph may be replayed after the session is closed, so the memory that it uses must stay.
_IN_CALLERS_GRAPHS: set[object] = set()


class _Started(Mapping[str, np.ndarray]):
    """A run's outputs. Reading them waits for the GPU."""

    def __init__(self, executor: "Executor", finish: Callable[[], dict[str, np.ndarray]]) -> None:
        self._executor, self.finish = executor, finish
        self.outputs: dict[str, np.ndarray] | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        if self.outputs is None:
            self._executor.wait_for(self)
        assert self.outputs is not None
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._executor.outputs)

    def __len__(self) -> int:
        return len(self._executor.outputs)


class Executor:
    def __init__(
        self,
        stages: Sequence[Stage],
        outputs: Sequence[str],
        device: cuda.Device,
        rounding: Rounding | None = None,
        copier: Copier | None = None,
    ) -> None:
        self.device, self.outputs = device, outputs
        self._stages = [stage if callable(stage) else Staging(stage, device, rounding, copier) for stage in stages]
        whole = len(stages) == 1 and not callable(stages[0]) and list(stages[0].outputs) == list(outputs)
        self.program: Program | None = stages[0] if whole and not callable(stages[0]) else None
        self._own_stream, self._done = cuda.Stream(device), cuda.Event(device)
        self._last_stream = self._own_stream.handle
        self._lock = threading.Lock()
        self._started: _Started | None = None  # a run that still has the staging buffers

    def _finish(self) -> None:
        if (started := self._started) is not None:
            started.outputs, self._started = started.finish(), None

    def _switch_to(self, stream: int) -> None:
        """The activations' memory is shared, so a run must wait for the last one."""
        if stream != self._last_stream or self in _IN_CALLERS_GRAPHS:
            self._done.hold(stream)
            self._last_stream = stream

    def run_arrays(self, feeds: Arrays) -> dict[str, np.ndarray]:
        stream, known = self._own_stream.handle, dict(feeds)
        with self._lock, self.device:
            self._finish()
            self._switch_to(stream)
            for stage in self._stages:
                known |= stage.run_arrays(known, stream) if isinstance(stage, Staging) else stage(known)
        return {name: known[name].copy() if name in feeds else known[name] for name in self.outputs}

    def start_arrays(self, feeds: Arrays) -> Arrays:
        """Waits for the run before, but not for this one, unless part of it runs on the host."""
        stream, staging = self._own_stream.handle, self._stages[0]
        if not self.program or not isinstance(staging, Staging):
            return self.run_arrays(feeds)
        with self._lock, self.device:
            self._finish()
            self._switch_to(stream)
            self._started = _Started(self, staging.start(feeds, stream))
            return self._started

    def wait_for(self, started: _Started) -> None:
        with self._lock, self.device:
            if self._started is started:
                self._finish()

    def run_tensors(self, feeds: Mapping[str, Any], library: ArrayLibrary | Torch) -> dict:
        """For an engine that is one program."""
        program, staging = self.program, self._stages[0]
        assert program and isinstance(staging, Staging)
        inputs = [library.dense(feeds[name], dtype) for name, dtype in program.inputs.items()]
        shapes, like, stream = tuple([tuple(tensor.shape) for tensor, _ in inputs]), inputs[0][0], library.stream()
        with self._lock, self.device:
            self._finish()
            captured, is_padded = cuda.is_capturing(stream), staging.pads_tensors(shapes)
            runner = staging if is_padded else program
            kinds = zip(runner.output_shapes(shapes), program.outputs.values(), strict=True)
            outputs = [library.empty(shape, dtype, like) for shape, dtype in kinds]
            if captured:
                _IN_CALLERS_GRAPHS.update((self, staging.memory))
                self._done.hold(stream, captured)
            else:
                self._switch_to(stream)
            runner.enqueue(shapes, [address for _, address in inputs + outputs], stream, replay=not captured)
            self._done.record(stream, captured)
            return {name: library.finish(t, self._done) for name, (t, _) in zip(program.outputs, outputs, strict=True)}

    def drain(self) -> None:
        """Waits for the work that was enqueued."""
        with self._lock, self.device:
            self._finish()
            self._switch_to(self._own_stream.handle)
            cuda.synchronize(self._own_stream.handle)

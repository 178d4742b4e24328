"""Runs a TensorRT engine: contexts for each profile, and one more for each CUDA graph."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.artifact.manifest import Manifest
from pipeline.plugins.dtypes import BFLOAT16
from pipeline.runtime import cuda
from pipeline.runtime.graphs import Graph, GraphCache
from pipeline.runtime.program import ByShapes, Shapes, offsets_of

# A graph needs fixed addresses, so tensors are copied in and out. Past this size that costs more than it saves.
_MOST_BYTES_TO_COPY = 4 << 20


@dataclass(frozen=True)
class _Replay:
    context: Any  # a graph keeps using its context's state
    graph: Graph
    addresses: list[int]


class TensorRTProgram:
    def __init__(
        self, trt: Any, logger: Any, runtime: Any, engine: Any, manifest: Manifest, device: cuda.Device
    ) -> None:
        self._trt, self._logger, self._engine, self._device = trt, logger, engine, device
        self._runtime = runtime  # it must outlive the engine
        self._profiles = [list(manifest.signature.shapes_at(*profile).values()) for profile in manifest.profiles]
        self.inputs = {each.name: self._dtype(each.name) for each in manifest.signature.inputs}
        self.outputs = {name: self._dtype(name) for name in manifest.signature.outputs}
        # Runs never overlap, so all contexts share one block of activations.
        self._activations = cuda.Memory(device, engine.device_memory_size_v2)
        self._fixed = cuda.Memory(device, _MOST_BYTES_TO_COPY)
        self._stream = cuda.Stream(device)
        self._contexts = [self._new_context(profile) for profile in range(len(self._profiles))]
        # A context that a graph uses must not change, so shapes are worked out by contexts that never run.
        self._idle_contexts = [self._new_context(profile) for profile in range(len(self._profiles))]
        self._captured_by_callers: set[Any] = set()
        self._output_shapes = ByShapes[Shapes]()
        self._replays: GraphCache[_Replay] = GraphCache()

    def _dtype(self, name: str) -> np.dtype:
        dtype = self._engine.get_tensor_dtype(name)
        return BFLOAT16 if dtype == self._trt.DataType.BF16 else np.dtype(self._trt.nptype(dtype))

    def _require(self, succeeded: object, what: str) -> None:
        if not succeeded:
            raise self._logger.failure(what)

    def _new_context(self, profile: int) -> Any:
        context = self._engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._require(context, "create an execution context")
        context.set_device_memory(self._activations.address, self._activations.size)
        try:
            context.set_optimization_profile_async(profile, self._stream.handle)
        except RuntimeError as error:
            raise self._logger.failure("select a profile") from error
        cuda.synchronize(self._stream.handle)
        return context

    def _profile_for(self, shapes: Shapes) -> int:
        """The smallest that holds the shapes."""
        holding = [
            (sum(map(math.prod, largest)), index)
            for index, largest in enumerate(self._profiles)
            if all(size <= most for pair in zip(shapes, largest, strict=True) for size, most in zip(*pair, strict=True))
        ]
        return min(holding)[1]

    def _shaped(self, context: Any, shapes: Shapes) -> Any:
        for name, shape in zip(self.inputs, shapes, strict=True):
            self._require(context.set_input_shape(name, shape), f"give '{name}' the shape {list(shape)}")
        return context

    def _execute(self, context: Any, addresses: Sequence[int], stream: int) -> None:
        for name, address in zip((*self.inputs, *self.outputs), addresses, strict=True):
            self._require(context.set_tensor_address(name, address), f"bind '{name}'")
        self._require(context.execute_async_v3(stream), "run the engine")

    def output_shapes(self, shapes: Shapes) -> Shapes:
        if shapes not in self._output_shapes:
            context = self._shaped(self._idle_contexts[self._profile_for(shapes)], shapes)
            found = tuple(tuple(context.get_tensor_shape(name)) for name in self.outputs)
            for name, shape in zip(self.outputs, found, strict=True):
                self._require(-1 not in shape, f"tell the shape of '{name}' before a run: use --backend direct")
            self._output_shapes[shapes] = found
        return self._output_shapes[shapes]

    def _context_for(self, shapes: Shapes, being_captured: bool) -> Any:
        """A caller's graph gets the context that its warm-up ran in, and later runs get another."""
        profile = self._profile_for(shapes)
        if being_captured:
            self._captured_by_callers.add(self._contexts[profile])
        elif self._contexts[profile] in self._captured_by_callers:
            self._contexts[profile] = self._new_context(profile)
        return self._shaped(self._contexts[profile], shapes)

    def _capture(self, shapes: Shapes, offsets: list[int], stream: int) -> _Replay:
        context = self._shaped(self._new_context(self._profile_for(shapes)), shapes)
        addresses = [self._fixed.address + offset for offset in offsets[:-1]]
        self._execute(context, addresses, stream)  # TensorRT finishes its set-up in the first run of a shape
        return _Replay(context, Graph(self._device, functools.partial(self._execute, context, addresses)), addresses)

    def enqueue(self, shapes: Shapes, addresses: Sequence[int], stream: int, replay: bool = True) -> None:
        every, dtypes = shapes + self.output_shapes(shapes), [*self.inputs.values(), *self.outputs.values()]
        offsets = offsets_of(every, dtypes)
        if replay and offsets[-1] <= _MOST_BYTES_TO_COPY:
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(every, dtypes, strict=True)]
            if found := self._replays.get(shapes, lambda: self._capture(shapes, offsets, stream)):
                moves = list(zip(found.addresses, addresses, sizes, strict=True))
                for fixed, callers, size in moves[: len(shapes)]:
                    cuda.copy(fixed, callers, size, stream)
                found.graph.launch(stream)
                for fixed, callers, size in moves[len(shapes) :]:
                    cuda.copy(callers, fixed, size, stream)
                return
        self._execute(self._context_for(shapes, being_captured=not replay), addresses, stream)

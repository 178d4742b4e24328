"""Runs a TensorRT engine, with an execution context for each profile.

It makes no CUDA graphs of its own. TensorRT's launches can only be captured from a stream, and other threads' calls
would fail during that capture.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.artifact.manifest import Manifest
from pipeline.plugins.dtypes import BFLOAT16
from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda
from pipeline.runtime.program import ByShapes, Shapes

_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per thread: TensorRT waits for the GPU when it is given one


class Contexts[Context]:
    """One profile's execution context. A captured graph keeps using its context's state, so it gets that for good."""

    def __init__(self, first: Context) -> None:
        self._current: Context | None = first
        self._last_shapes: Shapes | None = None
        self._in_graphs: list[Context] = []

    def for_run(self, shapes: Shapes, make: Callable[[], Context]) -> Context:
        if self._current is None:
            self._current = make()
        self._last_shapes = shapes
        return self._current

    def for_capture(self, shapes: Shapes) -> Context:
        """TensorRT finishes its set-up in a context's first run of a shape, which cannot be captured."""
        if self._current is None or shapes != self._last_shapes:
            raise BertfuseError("before each capture of a TensorRT engine, make one plain call with the same shapes")
        self._in_graphs.append(self._current)
        self._current = None
        return self._in_graphs[-1]


class TensorRTProgram:
    def __init__(
        self, trt: Any, logger: Any, runtime: Any, engine: Any, manifest: Manifest, device: cuda.Device
    ) -> None:
        self._trt, self._logger, self._engine = trt, logger, engine
        self._runtime = runtime  # it must outlive the engine
        self._profiles = [list(manifest.signature.shapes_at(*profile).values()) for profile in manifest.profiles]
        self.inputs = {each.name: self._dtype(each.name) for each in manifest.signature.inputs}
        self.outputs = {name: self._dtype(name) for name in manifest.signature.outputs}
        # Runs never overlap, so all contexts share one block of activations.
        self._activations = cuda.Memory(device, engine.device_memory_size_v2)
        self._stream, self._handover = cuda.Stream(device), cuda.Event(device)
        self._contexts = [Contexts(self._new_context(profile)) for profile in range(len(self._profiles))]
        # A context that a graph uses must not change, so shapes are worked out by contexts that never run.
        self._idle_contexts = [self._new_context(profile) for profile in range(len(self._profiles))]
        self._output_shapes = ByShapes[Shapes]()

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

    def enqueue(self, shapes: Shapes, addresses: Sequence[int], stream: int, replay: bool = True) -> None:
        contexts = self._contexts[profile := self._profile_for(shapes)]
        make = functools.partial(self._new_context, profile)
        context = self._shaped(contexts.for_run(shapes, make) if replay else contexts.for_capture(shapes), shapes)
        if stream not in _DEFAULT_STREAMS:
            self._execute(context, addresses, stream)
            return
        self._handover.record(stream)
        self._handover.hold(self._stream.handle)
        self._execute(context, addresses, self._stream.handle)
        self._handover.record(self._stream.handle)
        self._handover.hold(stream)

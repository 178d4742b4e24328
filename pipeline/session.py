"""Runs an engine folder on the GPU, or an ONNX file in onnxruntime."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pipeline import backends
from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import Manifest
from pipeline.artifact.signature import Signature
from pipeline.passes.fusion import fuse_model
from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda, tensors
from pipeline.runtime.executor import Executor
from pipeline.runtime.program import CACHED_SHAPES


def _signature_of(model: Model) -> Signature:
    """Fusing the model tells each input's role and limit for certain."""
    with contextlib.suppress(BertfuseError):  # onnxruntime also runs files that we refuse to fuse
        fuse_model(model)
    return Signature.of(model.graph)


class Session:
    """One model, ready to run. It may be shared between threads."""

    def __init__(self, path: str | os.PathLike[str] | Artifact, device: int = 0) -> None:
        """An engine folder that is loaded already is not read again."""
        loaded = path if isinstance(path, Artifact) and path.manifest else None
        path = path.path if isinstance(path, Artifact) else Path(path)
        self.manifest: Manifest | None = None
        self._process, self._told_of_fork = os.getpid(), False
        self._engine: Executor | cpu.InferenceSession | None
        if path.is_file():
            model = read_runnable(path)
            self._engine = cpu.open_checked(model, optimise=True, name=path)
            self.signature = _signature_of(model)
        else:
            self.manifest = (loaded.manifest if loaded else None) or Manifest.load_verified(path)
            self.signature = self.manifest.signature
            lowered = loaded.model if loaded else None
            self._engine = backends.open_engine(path, self.manifest, cuda.device_at(device), lowered)
        self._dtypes = {each.name: each.dtype for each in self.signature.inputs}
        check = functools.partial(
            self.signature.require_shapes, profiles=self.manifest.profiles if self.manifest else []
        )
        self._require_shapes = functools.lru_cache(CACHED_SHAPES)(check)
        self._libraries: dict[type, tensors.ArrayLibrary | tensors.Torch] = {}

    @property
    def input_names(self) -> list[str]:
        return list(self._dtypes)

    @property
    def output_names(self) -> list[str]:
        return list(self.signature.outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs by name: NumPy arrays for arrays or lists, CUDA tensors of the same library for CUDA tensors.

        With CUDA tensors the work is ordered on the stream and the call does not wait for it.
        """
        engine, values = self._opened(), self._values_of(inputs)
        if any(map(tensors.on_gpu, values)):
            return self._run_tensors(engine, inputs, values)
        arrays = self._checked(values)
        return engine.run_arrays(arrays) if isinstance(engine, Executor) else cpu.run_checked(engine, arrays)

    def start(self, inputs: Arrays) -> Arrays:
        """As `run` for NumPy arrays, but the caller goes on while the GPU works. Reading an output waits for it."""
        engine, arrays = self._opened(), self._checked(self._values_of(inputs))
        return engine.start_arrays(arrays) if isinstance(engine, Executor) else cpu.run_checked(engine, arrays)

    def _opened(self) -> Executor | cpu.InferenceSession:
        if os.getpid() != self._process:
            raise self._forked()
        if (engine := self._engine) is None:
            raise BertfuseError("the session is closed")
        return engine

    def _values_of(self, inputs: Mapping[str, Any]) -> list[Any]:
        if not isinstance(inputs, dict) or inputs.keys() != self._dtypes.keys():
            self.signature.require_names(inputs)
        return [inputs[name] for name in self._dtypes]

    def _checked(self, values: list[Any]) -> Arrays:
        arrays = {each.name: each.checked(value) for each, value in zip(self.signature.inputs, values, strict=True)}
        self._require_shapes(tuple([array.shape for array in arrays.values()]))
        arrays = {name: array.astype(self._dtypes[name], copy=False) for name, array in arrays.items()}
        if self.manifest and self.signature.may_pool_padding:
            self.signature.require_real_ends(arrays)
        return arrays

    def _run_tensors(self, engine: object, inputs: Mapping[str, Any], values: list[Any]) -> dict[str, Any]:
        if not isinstance(engine, Executor):
            raise BertfuseError("an ONNX file runs on the CPU: pass NumPy arrays, or build an engine for CUDA tensors")
        device, kind = engine.device.index, type(values[0])
        for name, value in zip(self._dtypes, values, strict=True):
            if type(value) is not kind or not tensors.on_gpu(value):
                raise BertfuseError(f"the inputs must all be CUDA tensors of one type, or none: '{name}' differs")
        if (library := self._libraries.get(kind)) is None:
            library = self._libraries[kind] = tensors.library_of(values[0], device)
        feeds = dict(inputs)
        for each, value in zip(self.signature.inputs, values, strict=True):
            if library.device_of(value) != device:
                raise BertfuseError(
                    f"the input '{each.name}' is on GPU {library.device_of(value)}, the session on {device}"
                )
            if not library.is_integral(value) and each.dtype.kind != "f":
                each.refuse_floats(value.dtype)
                feeds[each.name] = (value != 0) * 2 - (value == 1) * 1  # a mask: no fraction may round to 0 or 1
        self._require_shapes(tuple([tuple(value.shape) for value in values]))
        if engine.program and not (self.manifest and self.manifest.needs_check_on_host):
            return engine.run_tensors(feeds, library)
        with engine.device:  # standard nodes run on the host, as does the check of pooled padding, so this waits
            arrays = {name: tensors.to_host(feeds[name], dtype, library) for name, dtype in self._dtypes.items()}
            return {name: tensors.to_gpu(array, values[0], library) for name, array in self.run(arrays).items()}

    def _forked(self) -> BertfuseError:
        self._told_of_fork = True
        return BertfuseError(
            "this session was opened before the process forked, and neither CUDA nor onnxruntime's threads survive "
            'a fork: start workers with the "spawn" method, and open a session in each'
        )

    def close(self) -> None:
        """Waits for the work in flight, and frees the GPU's memory."""
        if os.getpid() != self._process:
            if self._told_of_fork:  # as at the end of a `with` block whose call has just said so
                return
            raise self._forked()
        engine, self._engine = self._engine, None
        if isinstance(engine, Executor):
            engine.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

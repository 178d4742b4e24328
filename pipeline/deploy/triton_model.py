"""The model that Triton Inference Server's Python backend runs. Stored repositories import it by this name.

Tensors pass through DLPack. Under NumPy 2, a server built for NumPy 1 silently converts them wrongly: an input's first
element stands for all, and outputs are empty.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from pipeline.artifact.loading import Artifact
from pipeline.deploy.triton_repository import ENGINE, FUSED
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.text.runner import longest_sequence, runner_of


def _failure(error: BertfuseError) -> Any:
    return server.InferenceResponse(error=server.TritonError(str(error), server.TritonError.INVALID_ARG))


def _response(outputs: Arrays) -> Any:
    dense = {name: np.ascontiguousarray(array) for name, array in outputs.items()}
    return server.InferenceResponse([server.Tensor.from_dlpack(name, array) for name, array in dense.items()])


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Rows of different lengths are padded with zeros, which the mask hides."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    stack, row = np.zeros((sum(map(len, arrays)), max(array.shape[1] for array in arrays)), arrays[0].dtype), 0
    for array in arrays:
        stack[row : row + len(array), : array.shape[1]] = array
        row += len(array)
    return stack


def _fitting(requests: Sequence[Arrays], profiles: Sequence[Sequence[int]]) -> Iterator[list[Arrays]]:
    """Triton bounds a batch's rows but not its tokens, so it is split, in order, into parts that a profile holds."""
    part: list[Arrays] = []
    rows = length = 0
    for feeds in requests:
        own_rows, own_length = max((*array.shape, 1, 1)[:2] for array in feeds.values())
        rows, length = rows + own_rows, max(length, own_length)
        if part and profiles and not any(rows <= most and length <= longest for most, longest in profiles):
            yield part
            part, rows, length = [], own_rows, own_length
        part.append(feeds)
    yield part


def _run_merged(run: Callable[[Arrays], Arrays], requests: Sequence[Arrays], by_token: Sequence[str]) -> list[Arrays]:
    if len(requests) < 2:
        return list(map(run, requests))
    outputs = run({name: _stacked([feeds[name] for feeds in requests]) for name in requests[0]})
    results: list[Arrays] = []
    row = 0
    for first in (next(iter(feeds.values())) for feeds in requests):
        own = {name: array[row : row + len(first)] for name, array in outputs.items()}
        results.append(own | {name: own[name][:, : first.shape[1]] for name in by_token})
        row += len(first)
    return results


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        version = Path(arguments["model_repository"]) / arguments["model_version"]
        target = Artifact.at(version / ENGINE if (version / ENGINE).is_dir() else version / FUSED)
        self._signature, self._profiles = target.signature, target.manifest.profiles if target.manifest else []
        parameter = json.loads(arguments["model_config"]).get("parameters", {}).get("outputs_by_token")
        self._by_token = (
            [self._signature.outputs[int(i)] for i in parameter["string_value"].split(",")] if parameter else []
        )
        self._opened, device = ExitStack(), int(arguments["model_instance_device_id"])
        self._runner = self._opened.enter_context(runner_of(target, longest_sequence(target), device))
        server.Logger.log_info(f"{arguments['model_instance_name']} runs on {self._runner.name}")

    def _checked(self, request: Any) -> Arrays | BertfuseError:
        given = {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}
        try:
            feeds = {each.name: each.checked(given[each.name]) for each in self._signature.inputs}
            self._signature.require_shapes([array.shape for array in feeds.values()], self._profiles)
        except BertfuseError as error:
            return error
        return feeds

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """A bad request fails alone."""
        checked = list(map(self._checked, requests))
        good = [feeds for feeds in checked if not isinstance(feeds, BertfuseError)]
        results = (
            each
            for part in _fitting(good, self._profiles)
            for each in _run_merged(self._runner.run, part, self._by_token)
        )
        return [_failure(each) if isinstance(each, BertfuseError) else _response(next(results)) for each in checked]

    def finalize(self) -> None:
        self._opened.close()

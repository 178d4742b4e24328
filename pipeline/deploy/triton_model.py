"""The model that Triton Inference Server's Python backend runs. Stored repositories import it by this name.

Tensors pass through DLPack. Under NumPy 2, a server built for NumPy 1 silently converts them wrongly: an input's first
element stands for all, and outputs are empty.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from pipeline.artifact.loading import Artifact
from pipeline.deploy.triton_batches import fitting, run_merged
from pipeline.deploy.triton_repository import ENGINE, FUSED
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.text.runner import longest_sequence, runner_of


def _failure(error: BertfuseError) -> Any:
    return server.InferenceResponse(error=server.TritonError(str(error), server.TritonError.INVALID_ARG))


def _response(outputs: Arrays) -> Any:
    dense = {name: np.ascontiguousarray(array) for name, array in outputs.items()}
    return server.InferenceResponse([server.Tensor.from_dlpack(name, array) for name, array in dense.items()])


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
            for part in fitting(good, self._profiles)
            for each in run_merged(self._runner.run, part, self._by_token)
        )
        return [_failure(each) if isinstance(each, BertfuseError) else _response(next(results)) for each in checked]

    def finalize(self) -> None:
        self._opened.close()

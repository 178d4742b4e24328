"""Tensor data in files beside a model. The model names them, so they must be its folder's own."""

import mmap
import os
from pathlib import Path

import onnx

from pipeline.plugins.errors import BertfuseError

MAX_REUSE = 4  # tied weights may share their bytes


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


class DataFiles:
    def __init__(self, model: Path) -> None:
        self._model = model
        self._files: dict[Path, memoryview] = {}
        self._allowance = 0

    def _open(self, name: str, location: str) -> memoryview:
        model, data = self._model, self._model.parent / location
        # The Hub's cache links a model and its data into one other folder.
        folders, real = (model.parent.resolve(), model.resolve().parent), data.resolve()
        if (
            Path(location).is_absolute()
            or os.pardir in Path(location).parts
            or not any(map(real.is_relative_to, folders))
        ):
            raise BertfuseError(f"{model}: the data of '{name}' is at '{location}', outside the model's folder")
        if not real.is_file():
            raise BertfuseError(f"{model} keeps its weights in {data}, which is missing: copy it beside the model")
        if real.stat().st_nlink > 1:
            raise BertfuseError(f"{data} has a hard link, so it may be from outside the model's folder: use a copy")
        if real not in self._files:
            self._files[real] = mapped(real)
            self._allowance += MAX_REUSE * len(self._files[real])
        return self._files[real]

    def take(self, tensor: onnx.TensorProto) -> memoryview:
        """The tensor's bytes. It then names no file any more."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._open(tensor.name, location := entries.get("location", ""))
        start = int(entries.get("offset", 0))
        size = int(entries.get("length", len(file) - start))
        if not 0 <= start <= start + size <= len(file):
            raise BertfuseError(f"{self._model.parent / location} is cut short: it lacks the data of '{tensor.name}'")
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError(f"its tensors use their data files more than {MAX_REUSE} times over, which is the limit")
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        return file[start : start + size]

"""Saves a model as an ONNX file, whole or not at all."""

import re
import secrets
from contextlib import ExitStack
from pathlib import Path

from pipeline.files import TOKEN, require_not_input, whole_file
from pipeline.passes.io.writing import write_model
from pipeline.passes.ir.model import Model
from pipeline.plugins.errors import BertfuseError


def require_onnx_target(path: Path, source: Path | None = None) -> None:
    if path.is_dir():
        raise BertfuseError(
            f"{path} is a folder: give the name of the ONNX file to write, such as {path / 'model.onnx'}"
        )
    require_not_input(path, source)
    if path.exists() and path.suffix != ".onnx":
        raise BertfuseError(f"{path} exists and is not an .onnx file: choose another output with -o")


def save_model(model: Model, path: Path) -> None:
    """A model past 2 GB gets a data file with a new name, so that the old model is whole until it is replaced."""
    data = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    with whole_file(path) as file, ExitStack() as files:
        write_model(model, file, lambda: (data.name, files.enter_context(whole_file(data))))
        file.flush()  # a full disk shows before the data file gets its name
    for other in path.parent.iterdir():
        if other != data and re.fullmatch(rf"{re.escape(path.name)}\.{TOKEN}\.data", other.name):
            other.unlink()

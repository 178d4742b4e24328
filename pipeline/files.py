"""Writes outputs whole or not at all, and never over anything of the user's."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from pipeline.passes.model import Model
from pipeline.passes.writing import write_model
from pipeline.plugins.errors import BertfuseError


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{ending}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Removes the folders that it made, if the write fails."""
    made = [parent for parent in path.parents if not parent.exists()]
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise BertfuseError(f"cannot write {path}: {error}") from error
    except BaseException:
        for parent in made:
            if parent.is_dir() and not any(parent.iterdir()):
                parent.rmdir()
        raise


@contextmanager
def whole_file(path: Path, final: Callable[[], Path] | None = None) -> Iterator[BinaryIO]:
    """`final` may name another place in the same folder, once the content is known."""
    partial = _beside(path, "partial")
    with _writing(path):
        try:
            with partial.open("xb") as file:
                yield file
            partial.replace(final() if final else path)
        finally:
            partial.unlink(missing_ok=True)


def require_not_input(path: Path, source: Path | None) -> None:
    if source is not None and path.exists() and source.exists() and path.samefile(source):
        raise BertfuseError(f"{path} is the input too: choose another output with -o")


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
    for other in path.parent.iterdir():
        if other != data and re.fullmatch(re.escape(path.name) + r"\.[0-9a-f]{8}\.data", other.name):
            other.unlink()


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def require_replaceable(folder: Path, ours: Collection[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise BertfuseError(f"{folder} is a file, not a folder: choose another output with -o")
    if folder.resolve() == Path.cwd():
        raise BertfuseError("the output cannot be the working directory, since it is replaced whole: use -o NAME")
    if foreign := [name for name in files_in(folder) if name not in ours]:
        raise BertfuseError(
            f"{folder} holds {foreign[0]}, which is not part of an engine and would be lost: "
            "move it away, or choose another output with -o"
        )


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty folder at the same depth, which then takes the place of `folder`."""
    folder = folder.resolve()
    partial, old = _beside(folder, "partial"), _beside(folder, "old")
    with _writing(folder):
        try:
            partial.mkdir()
            yield partial
            if folder.exists():
                folder.rename(old)
            partial.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(partial, ignore_errors=True)
            shutil.rmtree(old, ignore_errors=True)


def relative_path(path: Path, folder: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())

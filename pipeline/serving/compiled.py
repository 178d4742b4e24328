"""Compiles a Hub name or a model folder into the cache folder, once."""

import os
import subprocess
import sys
from pathlib import Path

from pipeline import __version__, console, files
from pipeline.artifact import manifest
from pipeline.plugins import cache
from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda

_MODEL_FILES = (".json", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index", ".txt", ".model", ".jinja", ".py")


def _identity(model: str) -> object:
    """A folder is known by its files, so that training it further is noticed. A Hub name stands for itself."""
    if not (folder := Path(model)).is_dir():
        return model
    found = []
    for parent, folders, names in folder.resolve().walk(follow_symlinks=True):
        folders[:] = [name for name in folders if name[0] != "." and parent / name != cache.folder().resolve()]
        for path in (parent / name for name in names):
            if path.suffix in _MODEL_FILES and path.is_file():
                found.append((str(path), path.stat().st_size, path.stat().st_mtime_ns))
    return str(folder.resolve()), sorted(found)


def _run_stage(stage: str, model: str, output: Path) -> None:
    """In a process of its own, so that the server never holds PyTorch."""
    command = [sys.executable, "-P", "-m", "pipeline", stage, *["--verbose"] * console.verbose, "-o", str(output)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([*command, "--", model], env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            process.wait()
        finally:
            process.terminate()
    if process.returncode:
        raise BertfuseError(f"{model} is no engine folder or ONNX file, and `bertfuse {stage}` failed on it")


def runnable(model: str) -> Path:
    """An engine folder or an ONNX file. With no GPU an export is enough, and runs faster than an engine would."""
    path = Path(model)
    if path.is_file() or path.suffix == ".onnx" or any((path / n).exists() for n in (manifest.NAME, manifest.LOWERED)):
        return path
    arch = None if cuda.why_no_gpu() else cuda.device_at(0).arch
    home = cache.folder().absolute() / "models" / cache.key_of(_identity(model), __version__, arch)[:16]
    output = home / ("engine" if arch else "model.onnx")
    with files.turn_at(home):
        if output.exists():
            console.say(f"Using {home}, made from {model} earlier. Delete it to start afresh.")
        else:
            console.say(f"Preparing {model} in {home}. Later starts reuse it.")
            _run_stage("compile" if arch else "export", model, output)
    return output

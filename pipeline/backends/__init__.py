"""The backends: which one to build with, and how to open what it built."""

from pathlib import Path

from pipeline.artifact.manifest import COPIER, DIRECT, LOWERED, RTX, TENSORRT, Manifest
from pipeline.backends import direct, tensorrt
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import Model
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.native import host, library
from pipeline.runtime import cuda
from pipeline.runtime.copier import Copier
from pipeline.runtime.executor import Executor, Stage
from pipeline.runtime.staging import Rounding


def choose(wanted: str) -> tuple[str, str | None]:
    """The backend, and why it is not TensorRT if the choice was ours."""
    if wanted == "auto":
        reason = cuda.why_no_gpu() or tensorrt.why_unusable(TENSORRT)
        return (DIRECT, reason) if reason else (TENSORRT, None)
    reason = None if wanted == DIRECT else tensorrt.why_unusable(wanted)
    if reason := reason or (cuda.why_no_gpu() if wanted == TENSORRT else None):
        raise BertfuseError(
            f"the {wanted} backend cannot be used: {reason}. `--backend direct` needs neither TensorRT nor a GPU"
        )
    return wanted, None


def open_engine(folder: Path, manifest: Manifest, device: cuda.Device, lowered: Model | None = None) -> Executor:
    """`lowered` is the folder's graph, from a caller that has read it already."""
    if manifest.backend != RTX and manifest.arch != device.arch:
        raise BertfuseError(
            f"{folder} was built for {manifest.arch}, but GPU {device.index} ({device.name}) is {device.arch}: "
            f"build it again with --arch {device.arch}"
        )
    stages: list[Stage]
    with device:
        if manifest.backend == DIRECT:
            largest = [manifest.signature.shapes_at(*profile) for profile in manifest.profiles]
            stages = direct.stages_of(
                lowered or read_model(folder / LOWERED), host.Library(folder / library.NAME), device, largest
            )
        else:
            stages = [tensorrt.load(folder, manifest, device)]
        signature = manifest.signature
        if not signature.takes_padding:
            return Executor(stages, signature.outputs, device)
        rounding = Rounding(manifest.profiles, signature.unpadded, manifest.hidden_size)
        copier = Copier(device, (folder / COPIER).read_bytes()) if COPIER in manifest.checksums else None
        return Executor(stages, signature.outputs, device, rounding, copier)

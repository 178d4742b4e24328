"""What this machine has, which backends will work on it, and how to mend each gap."""

import importlib.metadata
from collections.abc import Iterator

from pipeline.artifact.manifest import DIRECT, RTX, TENSORRT
from pipeline.backends import tensorrt
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.native import library
from pipeline.runtime import cuda

_GET_DRIVER = (
    "Install NVIDIA's driver, such as with `sudo ubuntu-drivers install`, or start the container with `--gpus all`"
)


def _gpu() -> tuple[str, str | None]:
    if reason := cuda.why_no_gpu():
        return "none", f"{reason}. {_GET_DRIVER}"
    device = cuda.device_at(0)
    try:
        Architecture.named(device.arch)
    except BertfuseError as error:
        return f"{device.name} ({device.arch})", str(error)
    return f"{device.name} ({device.arch})", None


def _compiler() -> tuple[str, str | None]:
    try:
        library.build_library()
        return " ".join(library.find_compiler()), None
    except BertfuseError as error:
        return "none that works", f"{error}. On Debian or Ubuntu: `sudo apt-get install g++`"


def _triton() -> tuple[str, str | None]:
    try:
        return importlib.metadata.version("triton"), None
    except importlib.metadata.PackageNotFoundError:
        return "none", "it compiles the GPU kernels, and only building needs it: `pip install triton`"


def _tensorrt(backend: str) -> tuple[str, str | None]:
    reason = tensorrt.why_unusable(backend)
    return ("not usable", reason) if reason else (tensorrt.module_of(backend).__version__, None)


def report() -> Iterator[str]:
    driver = cuda.driver_version()
    found = {
        "GPU": _gpu(),
        "Driver": (f"for CUDA {driver[0]}.{driver[1]}" if driver else "none", None),
        "C++ compiler": _compiler(),
        "Triton": _triton(),
        "TensorRT": _tensorrt(TENSORRT),
        "TensorRT-RTX": _tensorrt(RTX),
    }
    for name, (what, gap) in found.items():
        yield f"{name + ':':14}{what}"
        if gap:
            yield f"{'':14}{gap[0].upper()}{gap[1:]}."
    yield "\nBackends, which run an engine. One is enough, and --backend chooses it:"
    for backend, needs in {
        TENSORRT: ("C++ compiler", "Triton", "TensorRT", "GPU"),
        DIRECT: ("C++ compiler", "Triton"),
        RTX: ("TensorRT-RTX",),
    }.items():
        if missing := [name for name in needs if found[name][1]]:
            yield f"  {backend:14}will not work without: {', '.join(missing)}"
        else:
            yield f"  {backend:14}builds" + (", but its engines need a GPU to run" if found["GPU"][1] else " and runs")

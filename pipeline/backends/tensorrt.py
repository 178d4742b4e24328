"""The tensorrt and tensorrt-rtx backends: OnnxParser and the builder make a plan of lowered.onnx."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline import console
from pipeline.artifact.manifest import LOWERED, PLAN, Manifest
from pipeline.artifact.signature import Signature
from pipeline.backends.tensorrt_program import TensorRTProgram
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.native import library
from pipeline.runtime import cuda
from pipeline.settings import Settings

_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_OLDEST = (10, 7)
_registering = threading.Lock()


def _packages(backend: str, cuda_major: int) -> list[str]:
    return [f"{backend}-cu{cuda_major}", *[f"tensorrt-lean-cu{cuda_major}-libs"] * (backend == "tensorrt")]


def mismatch(backend: str, version: str, needed_cuda: int | None, driver: tuple[int, int] | None) -> str | None:
    if backend == "tensorrt" and tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        return f"TensorRT {version} is older than {'.'.join(map(str, _OLDEST))}; `pip install -U tensorrt` mends that"
    if needed_cuda and driver and driver[0] < needed_cuda:
        # Both builds install the same module, so the newer one's packages must go first.
        installed = [backend, *_packages(backend, needed_cuda)]
        installed += [f"{backend}-cu{needed_cuda}-{part}" for part in ("libs", "bindings")]
        return (
            f"this {backend} is for CUDA {needed_cuda}, but the driver supports only CUDA {driver[0]}.{driver[1]}; "
            f"update the driver, or `pip uninstall {' '.join(installed)}` and then "
            f"`pip install {' '.join(_packages(backend, driver[0]))}`"
        )
    return None


def _needed_cuda(backend: str) -> int | None:
    """The wheels are named after it."""
    for major in (13, 12):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(f"{backend}-cu{major}")
            return major
    return None


def why_unusable(backend: str) -> str | None:
    try:
        trt = importlib.import_module(_MODULES[backend])
    except (ImportError, OSError) as error:
        return (
            f"the {backend} package cannot be imported ({error}); `pip install '.[{backend}]'` in the checkout adds it"
        )
    return mismatch(backend, getattr(trt, "__version__", "0"), _needed_cuda(backend), cuda.driver_version())


def module_of(backend: str) -> Any:
    if reason := why_unusable(backend):
        raise BertfuseError(f"this engine needs {backend}: {reason}")
    return importlib.import_module(_MODULES[backend])


@functools.cache
def logger_of(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if console.verbose:
                console.say(f"[TensorRT] {message}")
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)

        def failure(self, what: str, *details: object) -> BertfuseError:
            said, self.errors = self.errors, []
            return BertfuseError("\n".join([f"TensorRT could not {what}:", *map(str, details), *said]))

    return Logger()


def _started(kind: Any, logger: Any) -> Any:
    """A builder or a runtime."""
    logger.errors.clear()
    try:
        return kind(logger)
    except (TypeError, RuntimeError) as error:  # how the bindings report a null pointer
        raise logger.failure("start; check that its CUDA version suits the driver", error) from error


def register_plugins(trt: Any, path: Path, registry: Any = None) -> None:
    """Any copy of the library with this plugin version can serve every engine: the kernels are in the engines.

    But an earlier release's lacks the later ops. Merely opening a library registers those that are still absent.
    """
    registry = trt.get_plugin_registry() if registry is None else registry
    with _registering:
        known = {(c.name, c.plugin_version, c.plugin_namespace) for c in registry.all_creators}
        is_known = [(op, ops.PLUGIN_VERSION, ops.DOMAIN) in known for op in ops.OPS]
        if not any(is_known):
            registry.load_library(str(path.resolve()))
        elif not all(is_known):
            ctypes.CDLL(str(path.resolve()))
        if registry.get_creator(ops.FC.name, ops.PLUGIN_VERSION, ops.DOMAIN) is None:
            raise logger_of(trt).failure(f"register the plugins of {path}")


def _monitor(trt: Any, show: Callable[[str, int, int], None]) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}
            self.cancelled = False

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            show(phase_name, step + 1, self.steps.get(phase_name, 1))
            return not self.cancelled

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()


def _serialized(builder: Any, network: Any, config: Any, monitor: Any) -> Any:
    """On another thread: on this one, Ctrl-C would be raised inside a callback, where the bindings swallow it."""
    config.progress_monitor = monitor
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(builder.build_serialized_network, network, config).result()
        finally:
            monitor.cancelled = True


def _parse(trt: Any, builder: Any, path: Path, plugins: int) -> tuple[Any, Any]:
    """The network, and the parser, which owns its weights."""
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)  # from 11 on, every network is
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, logger_of(trt))
    if not parser.parse_from_file(str(path)):
        raise logger_of(trt).failure(f"parse {path.name}", *map(parser.get_error, range(parser.num_errors)))
    found = sum(network.get_layer(index).type.name == "PLUGIN_V3" for index in range(network.num_layers))
    if found != plugins:
        raise logger_of(trt).failure(f"make plugin layers of {path.name}", f"it made {found} of {plugins}")
    return network, parser


def build(
    backend: str,
    folder: Path,
    plugins: int,
    signature: Signature,
    profiles: Sequence[Sequence[int]],
    settings: Settings,
    show: Callable[[str, int, int], None],
) -> str:
    """Writes the plan beside the folder's lowered.onnx, with its count of plugin nodes. Returns TensorRT's version."""
    trt = module_of(backend)
    logger = logger_of(trt)
    builder = _started(trt.Builder, logger)
    if plugins:  # a library that goes into the plan is loaded by the builder's own registry
        register_plugins(trt, folder / library.NAME, builder.get_plugin_registry() if settings.embed_plugins else None)
    network, _parser = _parse(trt, builder, folder / LOWERED, plugins)

    config = builder.create_builder_config()
    config.max_aux_streams = 0  # dependent launch needs the plugins on one stream
    if hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.workspace_size:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_size << 20)
    if settings.embed_plugins:  # TensorRT serialises libraries only into version-compatible plans
        # Those hold the lean runtime. Its wheel loads it on import, and a system-wide TensorRT finds its own.
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_lean_libs")
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        config.plugins_to_serialize = [str((folder / library.NAME).resolve())]
    for batch, sequence in profiles:
        profile = builder.create_optimization_profile()
        for each in signature.inputs:
            profile.set_shape(
                each.name, each.shape_at(1, 1), each.shape_at(batch, sequence), each.shape_at(batch, sequence)
            )
        if config.add_optimization_profile(profile) < 0:
            raise logger.failure(f"add the profile {batch} x {sequence}")
    if (plan := _serialized(builder, network, config, _monitor(trt, show))) is None:
        raise logger.failure("build the engine")
    (folder / PLAN).write_bytes(plan)
    return trt.__version__


def load(folder: Path, manifest: Manifest, device: cuda.Device) -> TensorRTProgram:
    trt = module_of(manifest.backend)
    if trt.__version__ != manifest.tensorrt_version:
        raise BertfuseError(
            f"{folder} was built with {manifest.backend} {manifest.tensorrt_version}, but this is {trt.__version__}: "
            "build it again, or install that version"
        )
    logger = logger_of(trt)
    runtime = _started(trt.Runtime, logger)
    if manifest.embeds_plugins:
        runtime.engine_host_code_allowed = True
        # The plan's library cannot be registered if another copy is in sight, as it is after a build.
        runtime.get_plugin_registry().parent_search_enabled = False
    elif library.NAME in manifest.checksums:
        register_plugins(trt, folder / library.NAME)
    if (engine := runtime.deserialize_cuda_engine((folder / PLAN).read_bytes())) is None:
        raise logger.failure(f"load {folder / PLAN}")
    return TensorRTProgram(trt, logger, runtime, engine, manifest, device)

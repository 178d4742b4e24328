"""The build stage: a fused model becomes an engine folder."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pipeline import __version__, backends, files
from pipeline.artifact import manifest, record, tokenizer
from pipeline.artifact.inspection import counted
from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import DIRECT, RTX, TENSORRT
from pipeline.artifact.saving import save_model
from pipeline.artifact.signature import Signature
from pipeline.artifact.source import SOURCE
from pipeline.backends import direct, tensorrt
from pipeline.calibration import gemm_selection
from pipeline.console import progress_bar, say
from pipeline.passes import lowering
from pipeline.passes.ir.model import Model
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.passes.quantised import trained
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.dtypes import EIGHT_BITS, PRECISIONS
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.native import host, library
from pipeline.runtime import copier, cuda
from pipeline.settings import Settings
from pipeline.stages import precision, tuning
from pipeline.stages.fuse import fused_from
from pipeline.stages.profiles import profiles_of
from pipeline.validation.slowness import SLOWER_THAN_PYTORCH, has_unfused_attention

DEFAULT_ARCH = "sm_90"


def _target(arch: str) -> Architecture:
    if arch != "auto":
        return Architecture.named(arch)
    if reason := cuda.why_no_gpu():
        say(f"Compiling for {DEFAULT_ARCH}, since {reason}. --arch chooses another GPU.")
        return Architecture.named(DEFAULT_ARCH)
    device = cuda.device_at(0)
    return replace(Architecture.named(device.arch), counted_processors=device.processors)


def _hidden_size(fused: Model) -> int:
    attentions = (node for node in ops.plugins_in(fused.graph) if ops.of(node).attends)
    return max((node.outputs[0].shape[-1] for node in attentions), default=0)


def _plugin_config(fused: Model, settings: Settings) -> lowering.PluginConfig:
    enabled = {
        ops.EmbLayerNorm.name: settings.embedding_plugin,
        ops.Embedding.name: settings.embedding_plugin,
        ops.QKVToContext.name: settings.attention_plugin,
        ops.SkipLayerNorm.name: settings.skip_layer_norm_plugin,
        ops.Residual.name: settings.skip_layer_norm_plugin,
        ops.FinishNorm.name: settings.skip_layer_norm_plugin,
        ops.FC.name: settings.gemm_plugin,
    }
    disabled = frozenset(op for op, on in enabled.items() if not on)
    keeps_clamps = gemm_selection.uses_trained_ranges(fused, settings)
    removes_padding = settings.remove_input_padding and not record.reads_padding(fused)
    return lowering.PluginConfig(disabled, removes_padding, keeps_clamps)


def _cost_notes(lowered: lowering.Lowered, backend: str) -> list[str]:
    standard = Counter(node.op for node in lowered.model.graph.nodes if not ops.is_plugin(node))
    if not standard or backend == RTX:
        return lowered.notes
    where = "on the CPU, with copies to and from the GPU" if backend == DIRECT else "as TensorRT's own layers"
    return [*lowered.notes, f"these ONNX nodes are not fused, so they run in FP32 {where}: {counted(standard)}"]


def _write_library(folder: Path) -> Path:
    (folder / library.NAME).write_bytes(library.build_library())
    return folder / library.NAME


def _run_once(folder: Path, fused: Model, export: Path | None, least_cosine: float | None) -> None:
    from pipeline.stages import validate
    from pipeline.validation.feeds import odd_feed

    built = Artifact.at(folder)
    assert built.manifest
    if built.why_not_runnable() is None:
        batch, sequence = built.manifest.usual_profile
        feed = odd_feed(built.signature, (batch, sequence), tokenizer.load(fused.metadata))
        name, reference = "fused model", fused
        if trained.dropped_pairs(fused) and export and export.is_file():  # only the export has all its clamps
            name, reference = "export", read_runnable(export)
        validate.check(built, reference, [feed], least_cosine)
        say(f"Ran the engine once on the GPU: it gives the outputs of the {name}.")


def build_into(folder: Path, fused: Model, reference: Path | None, settings: Settings) -> bool:
    """Files that are in the folder already become the engine's extras. Returns whether attention runs on the CPU."""
    if not any(map(ops.is_plugin, fused.graph.nodes)):
        raise BertfuseError("nothing in the model could be fused, so there is nothing to compile: is it BERT-like?")
    extras, profiles = files.files_in(folder), profiles_of(fused, settings)
    backend, why_direct = backends.choose(settings.backend)
    if why_direct:
        say(f"Using the direct backend, since {why_direct}.")
    target = _target(settings.arch)
    if backend == TENSORRT and target.name != (here := cuda.device_at(0).arch):
        raise BertfuseError(f"TensorRT builds for this machine's {here}, not for {target.name}: add --backend direct")
    if settings.precision in EIGHT_BITS and backend == RTX:
        raise BertfuseError(
            f"--{settings.precision} needs bertfuse's own kernels, which {backend} cannot run: use --fp16"
        )
    if settings.precision == "fp8" and not target.has_fp8:
        raise BertfuseError(f"FP8 needs sm_89 (Ada) or newer, not {target.name}: use --int8 or --fp16")
    if (settings.calib or settings.calib_path) and settings.precision not in EIGHT_BITS:
        say(f"Not calibrating, since the precision is {settings.precision or '16 bits'}: add --fp8 or --int8.")
    if settings.embed_plugins and backend != TENSORRT:
        raise BertfuseError(
            f"--embed-plugins puts the library in a plan of the tensorrt backend, but this is {backend}"
        )
    plugin_config = _plugin_config(fused, settings)
    if is_slow := backend == DIRECT and has_unfused_attention(fused.graph, plugin_config.disabled):
        say(
            f"Warning: {SLOWER_THAN_PYTORCH}. `bertfuse inspect` says why a layer was not fused. "
            "--backend tensorrt or tensorrt-rtx keeps such layers on the GPU."
        )
    settings = replace(settings, precision=precision.choose(fused, settings.precision, backend, plugin_config))
    dtype, tokens = PRECISIONS[settings.precision], max(batch * sequence for batch, sequence in profiles)
    largest = max(batch for batch, _ in profiles), max(sequence for _, sequence in profiles)
    say(f"Building the engine in {settings.precision.upper()} for {target.name}...")

    with progress_bar() as show, ThreadPoolExecutor(1) as meanwhile:
        if backend == RTX:
            lowered = lowering.lower_to_standard(fused, dtype)
        else:
            library.find_compiler()  # so that a missing one is reported at once
            library_file = meanwhile.submit(_write_library, folder)
            choose = functools.partial(gemm_selection.choose_gemms, fused, settings, show)
            lowered = lowering.lower(fused, dtype, choose if settings.precision in EIGHT_BITS else None, plugin_config)
            progress = functools.partial(show, "Compiling kernels")
            timings = tuning.TimingCache(
                Path(settings.timing_cache_file) if settings.timing_cache_file else None, settings.tune
            )
            if settings.tune:
                fullest = max(profiles, key=math.prod)
                tuning.tune(timings, lowered.model.graph, target, fullest, host.Library(library_file.result()), show)
            attach_kernels(lowered.model.graph, target, *largest, progress, timings.winner, tokens)
            library_file.result()
        model, version = lowered.model, None
        model.metadata.pop(SOURCE, None)
        tokenizer.move_to_folder(model.metadata, folder / manifest.TOKENIZER)
        save_model(model, folder / manifest.LOWERED)
        engine = Signature.of(model.graph)
        signature = replace(Signature.of(fused.graph), unpadded=engine.unpadded, ignores_padding=engine.ignores_padding)
        if signature.takes_padding:
            (folder / manifest.COPIER).write_bytes(copier.compiled(target))
        plugins = 0 if backend == RTX else direct.rehearse(model, host.Library(folder / library.NAME))
        if backend != DIRECT:
            version = tensorrt.build(backend, folder, plugins, signature, profiles, settings, show)
    for note in _cost_notes(lowered, backend):
        say(f"This will cost speed: {note}.")

    manifest.Manifest(
        format=manifest.FORMAT,
        bertfuse_version=__version__,
        plugin_version=ops.PLUGIN_VERSION,
        backend=backend,
        tensorrt_version=version,
        embeds_plugins=settings.embed_plugins,
        arch=target.name,
        precision=settings.precision,
        profiles=profiles,
        signature=signature,
        reference=files.relative_path(reference, folder) if reference else None,
        checksums={name: manifest.checksum(folder / name) for name in files.files_in(folder) if name not in extras},
        extras=extras,
        hidden_size=_hidden_size(fused),
    ).save(folder)
    _run_once(folder, fused, reference, settings.min_cosine)
    return is_slow


@contextmanager
def engine_folder(output: Path, *inputs: Path | None) -> Iterator[Path]:
    """An empty folder to build in. It becomes `output` if all goes well."""
    for path in filter(None, inputs):
        if path.exists() and path.resolve().is_relative_to(output.resolve()):
            raise BertfuseError(f"{path} is an input, and {output} would replace it: choose another output with -o")
    files.require_replaceable(output, manifest.files_of_engine(output))
    with files.whole_folder(output) as folder:
        yield folder
        files.require_replaceable(output, manifest.files_of_engine(output))
    written = manifest.Manifest.load(output)
    shapes = ", ".join(f"{batch} x {sequence}" for batch, sequence in written.profiles)
    shapes = ", or ".join(shapes.rsplit(", ", 1))
    say(
        f"Wrote {output}: an engine in {written.precision.upper()} for {written.arch} GPUs, on the {written.backend} "
        f"backend, for batches of up to {shapes} (texts x tokens)."
    )


def build(source: Path, output: Path, settings: Settings) -> None:
    """An unfused file is fused on the way."""
    fused, export = fused_from(source, settings)
    with engine_folder(output, source, export) as folder:
        is_slow = build_into(folder, fused, export, settings)
    if is_slow:
        say(f"Warning: {SLOWER_THAN_PYTORCH}.")

"""The validate stage: an engine or a fused file against the unfused export in onnxruntime."""

import functools
from pathlib import Path

from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import DIRECT
from pipeline.artifact.signature import Signature
from pipeline.backends import direct
from pipeline.console import say
from pipeline.passes.fusion import without_rounding
from pipeline.passes.ir.model import Model
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.passes.lowering.reference import as_reference
from pipeline.passes.quantised import trained
from pipeline.plugins import ops
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.native import host, library
from pipeline.runtime import cuda
from pipeline.runtime.executor import Executor
from pipeline.session import Session
from pipeline.validation import layers
from pipeline.validation.feeds import Feed
from pipeline.validation.judge import EIGHT_BIT_COSINE, Comparison, Verdict
from pipeline.validation.report import Report
from pipeline.validation.runners import ModelRunner, SessionRunner, compare
from pipeline.validation.slowness import has_unfused_attention
from pipeline.validation.suite import comparison_of, feeds_of

_SECONDS_A_SHAPE = 0.2  # for the timings on the HTML page
_MOST_TAPPED_TOKENS = 1024  # every layer's output is held at once


def _on_plugins(folder: Path, model: Model, feeds: Arrays) -> Arrays:
    with (device := cuda.device_at(0)):
        stages = direct.stages_of(model, host.Library(folder / library.NAME), device)
        return Executor(stages, [tensor.name for tensor in model.graph.outputs], device).run_arrays(feeds)


def _require_same_interface(signature: Signature, reference: Model) -> None:
    ours = {each.name for each in signature.inputs}, set(signature.outputs)
    theirs = tuple({tensor.name for tensor in side} for side in (reference.graph.inputs, reference.graph.outputs))
    if ours != theirs:
        raise BertfuseError(
            f"the reference is another model: it maps {sorted(theirs[0])} to {sorted(theirs[1])}, "
            f"not {sorted(ours[0])} to {sorted(ours[1])}"
        )


def _run(target: Artifact, references: list[tuple[Model, Comparison]]) -> tuple[str, str | None, Model, layers.Run]:
    """Fills the comparisons. Returns what ran, why no kernel did, and a model with a way to get its inner tensors."""
    obstacle, model = target.why_not_runnable(), target.model
    has_kernels = (target.path / library.NAME).exists()
    rows_stand_alone = not obstacle and all(map(ops.is_plugin, model.graph.nodes)) and not target.signature.fixed(0)
    longest = max(feed.real.shape[1] for feed in references[0][1].feeds)
    runners = [(ModelRunner(reference, rows_stand_alone, longest), comparison) for reference, comparison in references]
    if obstacle is None:
        with Session(target) as session:
            compare(SessionRunner(session.run, target.signature), *runners)
        tapped = functools.partial(_on_plugins, target.path) if has_kernels else layers.on_cpu
        return f"the engine on the GPU ({cuda.device_at(0).name})", None, model, tapped
    ran, not_run = "the file in onnxruntime on the CPU", None
    if target.manifest:
        ran, not_run = "a CPU simulation of the engine, with its own weights,", obstacle
        if has_kernels:
            direct.rehearse(model, host.Library(target.path / library.NAME))
        model = as_reference(model)
    compare(ModelRunner(model, longest=longest), *runners)
    return ran, not_run, model, layers.on_cpu


def _failure(comparison: Comparison, by_layer: list[Verdict], rounded: Comparison) -> str | None:
    if fault := comparison.first_fault:
        layer = next((verdict.output for verdict in by_layer if verdict.fault), None)
        advice = f" The first layer that diverges is {layer}." if layer else ""
        if comparison.least_cosine:
            advice += " If rounding is the cause, build with more bits, such as --fp32, or set --min-cosine."
    elif rounded.first_fault:
        fault = max(rounded.verdicts, key=lambda verdict: verdict.share_of_limit)
        advice = (
            " The cause is the export's quantisation of activations, which `fuse` dropped: without it, the two agree."
            " If the model was trained to rely on that clipping, build with --int8, which keeps it for linear layers."
            " If quantising damaged it, `bertfuse evaluate` scores both, and --min-cosine sets another limit."
        )
    else:
        return None
    return f"the output '{fault.output}' {fault.fault} on the test batch of {fault.feed}.{advice}"


def _examine(
    target: Artifact, reference: Model, feeds: list[Feed] | None, least_cosine: float | None, wants_layers: bool = False
) -> Report:
    _require_same_interface(target.signature, reference)
    feeds = feeds or feeds_of(target, on_gpu=target.why_not_runnable() is None)
    comparison = comparison_of(target, feeds, lambda: references[0][0])
    # Rounding that `fuse` dropped must not hide a mistake, so the usual limit holds against the export without it.
    rounded = Comparison(comparison.feeds, min(least_cosine or 1, EIGHT_BIT_COSINE), comparison.unpadded, by_row=True)
    references: list[tuple[Model, Comparison]] = [(reference, comparison)]
    if trained.dropped_pairs(target.model) and not comparison.by_row and (unrounded := without_rounding(reference)):
        references, reference = [(unrounded, comparison), (reference, rounded)], unrounded
        least_cosine = None if least_cosine == rounded.least_cosine else least_cosine
    if least_cosine:  # the user's limit holds for every vector
        comparison.least_cosine, comparison.rounding = least_cosine, None
    ran, not_run, model, tapped = _run(target, references)

    fault, by_layer = comparison.first_fault, []
    if (fault or wants_layers) and any(map(ops.is_plugin, model.graph.nodes)) and not comparison.by_row:
        known = {feed.label: feed for feed in comparison.feeds}
        small = [verdict for verdict in comparison.verdicts if known[verdict.feed].real.size <= _MOST_TAPPED_TOKENS]
        feed = known[(fault or max(small or comparison.verdicts, key=lambda verdict: verdict.share_of_limit)).feed]
        by_layer = list(layers.by_layer(model, tapped, reference, feed, comparison.least_cosine))
    return Report(
        ran=ran,
        not_run=not_run,
        verdicts=comparison.verdicts,
        limit=comparison.limit,
        layers=by_layer,
        failure=_failure(comparison, by_layer, rounded),
        rounded=rounded.verdicts,
        rounded_limit=rounded.limit,
        is_slow=bool(
            target.manifest and target.manifest.backend == DIRECT and has_unfused_attention(target.model.graph)
        ),
    )


def _passed(report: Report) -> Report:
    if report.failure:
        raise BertfuseError(report.failure)
    return report


def check(
    target: Artifact, reference: Model, feeds: list[Feed] | None = None, least_cosine: float | None = None
) -> Report:
    """Raises if any output leaves the reference's."""
    return _passed(_examine(target, reference, feeds, least_cosine))


def validate(
    path: Path, reference: Path | None = None, least_cosine: float | None = None, page: Path | None = None
) -> Report:
    """The page is written for a failure too."""
    if page and (page.suffix.lower() != ".html" or page.is_dir()):
        raise BertfuseError(f"--report takes a file that ends in .html, not {page}")
    target = Artifact.at(path)
    reference = target.find_reference(reference)
    say(f"Checking {path} against {reference}...")
    report = _examine(target, read_runnable(reference), None, least_cosine, wants_layers=page is not None)
    if page:
        from pipeline.profiling import bench, bench_report
        from pipeline.validation.page import write_page

        timed = target.why_not_runnable() is None
        timings = bench_report.as_text(bench.bench(path, [], [], _SECONDS_A_SHAPE)) if timed else None
        write_page(page, target, reference, report, timings)
        say(f"Wrote {page}.")
    say("\n".join([*_passed(report).lines(), report.conclusion()]))
    return report

"""The validate stage: an engine or a fused file against the unfused export in onnxruntime."""

import functools
from dataclasses import dataclass
from pathlib import Path

from pipeline import backends
from pipeline.backends import direct
from pipeline.console import say
from pipeline.passes.lowering import as_reference
from pipeline.passes.model import Model
from pipeline.passes.reading import read_model
from pipeline.plugins import host, library, ops
from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda
from pipeline.runtime.executor import Executor
from pipeline.session import Session
from pipeline.signature import Signature
from pipeline.validation import layers
from pipeline.validation.feeds import Feed
from pipeline.validation.judge import Verdict
from pipeline.validation.runners import Arrays, ModelRunner, SessionRunner, compare
from pipeline.validation.target import Target


@dataclass(frozen=True)
class Report:
    ran: str
    not_run: str | None
    verdicts: list[Verdict]

    def lines(self) -> list[str]:
        lines = [f"Ran {self.ran} on {len({verdict.feed for verdict in self.verdicts})} feeds."]
        for name in dict.fromkeys(verdict.output for verdict in self.verdicts):
            own = [verdict for verdict in self.verdicts if verdict.output == name]
            cosines = [verdict.least_cosine for verdict in own if verdict.least_cosine is not None]
            cosine = f"least cosine {min(cosines):.6f}, " if cosines else ""
            lines.append(f"  {name}: {cosine}largest difference {max(v.largest_difference for v in own):.2g}")
        return [*lines, *([f"Not run: {self.not_run}."] if self.not_run else [])]


def why_not_runnable(target: Target) -> str | None:
    if target.manifest is None:
        return "it is not an engine"
    if reason := cuda.why_no_gpu():
        return reason
    found = cuda.device_at(0).arch
    other_gpu = target.manifest.backend != backends.RTX and found != target.manifest.arch
    return f"they are for {target.manifest.arch} and this GPU is {found}" if other_gpu else None


def _on_plugins(folder: Path, model: Model, feeds: Arrays) -> Arrays:
    with (device := cuda.device_at(0)):
        stages = direct.stages_of(model, host.Library(folder / library.NAME), device, {})
        return Executor(stages, [tensor.name for tensor in model.graph.outputs], device).run_arrays(feeds)


def _require_same_interface(signature: Signature, reference: Model) -> None:
    ours = {each.name for each in signature.inputs}, set(signature.outputs)
    theirs = tuple({tensor.name for tensor in side} for side in (reference.graph.inputs, reference.graph.outputs))
    if ours != theirs:
        raise BertfuseError(
            f"the reference is another model: it maps {sorted(theirs[0])} to {sorted(theirs[1])}, "
            f"not {sorted(ours[0])} to {sorted(ours[1])}"
        )


def check(
    target: Target, reference: Model, feeds: list[Feed] | None = None, least_cosine: float | None = None
) -> Report:
    """Raises if any output leaves the reference's."""
    _require_same_interface(target.signature, reference)
    obstacle, model = why_not_runnable(target), target.model
    has_kernels = (target.path / library.NAME).exists()
    comparison = target.comparison(feeds or target.feeds(on_gpu=obstacle is None))
    comparison.least_cosine = least_cosine or comparison.least_cosine
    rows_stand_alone = all(map(ops.is_plugin, model.graph.nodes)) and not target.signature.fixed(0)
    tapped, not_run = layers.on_cpu, None
    if obstacle is None:
        with Session(target.path) as session:
            compare(
                [SessionRunner(session.run, target.signature), ModelRunner(reference, rows_stand_alone)], comparison
            )
        ran = f"the engine ({cuda.device_at(0).name})"
        tapped = functools.partial(_on_plugins, target.path) if has_kernels else tapped
    else:
        ran = "the file in onnxruntime"
        if target.manifest:
            ran, not_run = (
                "the engine's graph and weights through the reference bodies",
                f"the kernels, since {obstacle}",
            )
            if has_kernels:
                created = direct.rehearse(model, host.Library(target.path / library.NAME))
                ran = f"{created} plugins up to their first launch, and {ran}"
            model = as_reference(model)
        compare([ModelRunner(model), ModelRunner(reference)], comparison)

    if fault := next((verdict for verdict in comparison.verdicts if verdict.fault), None):
        feed = next(feed for feed in comparison.feeds if feed.label == fault.feed)
        layer = None
        if any(map(ops.is_plugin, model.graph.nodes)) and not comparison.by_row:
            layer = layers.first_divergence(model, tapped, reference, feed, comparison.least_cosine)
        where = f" The first layer that diverges is {layer}." if layer else ""
        hint = (
            " If 16-bit arithmetic is the cause, build with --fp32, or set --min-cosine."
            if comparison.least_cosine
            else ""
        )
        raise BertfuseError(f"the output '{fault.output}' {fault.fault} on the feed {fault.feed}.{where}{hint}")
    return Report(ran, not_run, comparison.verdicts)


def validate(path: Path, reference: Path | None = None, least_cosine: float | None = None) -> Report:
    target = Target.at(path)
    reference = target.find_reference(reference)
    report = check(target, read_model(reference), least_cosine=least_cosine)
    say("\n".join([*report.lines(), f"Passed against {reference}."]))
    return report

"""What a validation found, and its summary in words."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.validation.judge import Verdict
from pipeline.validation.slowness import SLOWER_THAN_PYTORCH


@dataclass(frozen=True)
class Report:
    ran: str
    not_run: str | None  # why an engine's kernels were not run
    verdicts: list[Verdict]
    limit: str
    layers: list[Verdict]  # on the first feed that fails, or else the worst small one
    failure: str | None
    rounded: list[Verdict]  # against the export as it is, if `verdicts` are against it with unrounded activations
    rounded_limit: str
    is_slow: bool  # attention runs on the CPU

    @property
    def batches(self) -> int:
        return len({verdict.feed for verdict in self.verdicts})

    def lines(self) -> list[str]:
        against = "the export without its quantisation of activations" if self.rounded else "the original model"
        lines = [f"Ran {self.ran} on {self.batches} test batches.", f"Against {against} (limit: {self.limit}):"]
        lines += _summary(self.verdicts)
        if self.rounded:
            lines += [f"Against the export as it is (limit: {self.rounded_limit}):", *_summary(self.rounded)]
        if self.not_run:
            lines.append(
                f"The GPU kernels were not run, since {self.not_run}. `bertfuse validate` on their GPU runs them."
            )
        return lines

    def conclusion(self) -> str:
        return f"Passed, but {SLOWER_THAN_PYTORCH}." if self.is_slow else "Passed."


def _summary(verdicts: list[Verdict]) -> Iterator[str]:
    for name in dict.fromkeys(verdict.output for verdict in verdicts):
        own = [verdict for verdict in verdicts if verdict.output == name]
        cosines = [verdict.least_cosine for verdict in own if verdict.least_cosine is not None]
        cosine = f"lowest cosine similarity {min(cosines):.6f}, " if cosines else ""
        yield f"  {name}: {cosine}largest difference {max(verdict.largest_difference for verdict in own):.2g}"
        if sensitive := sum(verdict.sensitive for verdict in own):
            yield (
                f"    Past the limit: {sensitive} of its vectors. Rounding moves those as far in the original model, "
                "so they pass."
            )

"""What a validation found, and its summary in words."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.validation.judge import Verdict


@dataclass(frozen=True)
class Report:
    ran: str
    not_run: str | None
    verdicts: list[Verdict]
    layers: list[Verdict]  # on the first feed that fails, or else the worst small one
    failure: str | None
    rounded: list[Verdict]  # against the export as it is, if `verdicts` are against it with unrounded activations

    def lines(self) -> list[str]:
        lines = [f"Ran {self.ran} on {len({verdict.feed for verdict in self.verdicts})} feeds."]
        lines += ["Against the export without its quantisation of activations:"] if self.rounded else []
        lines += _summary(self.verdicts)
        lines += ["Against the export as it is, by row:", *_summary(self.rounded)] if self.rounded else []
        return [*lines, *([f"Not run: {self.not_run}."] if self.not_run else [])]


def _summary(verdicts: list[Verdict]) -> Iterator[str]:
    for name in dict.fromkeys(verdict.output for verdict in verdicts):
        own = [verdict for verdict in verdicts if verdict.output == name]
        cosines = [verdict.least_cosine for verdict in own if verdict.least_cosine is not None]
        cosine = f"least cosine {min(cosines):.6f}, " if cosines else ""
        yield f"  {name}: {cosine}largest difference {max(verdict.largest_difference for verdict in own):.2g}"

"""The inputs and the tolerance that an engine or a fused file is validated with."""

from pipeline.artifact.loading import Artifact
from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.settings import DEFAULT_SEQUENCE
from pipeline.validation.feeds import PADDINGS, Feed, all_feeds
from pipeline.validation.judge import LEAST_COSINE, Comparison

_CPU_BATCH = len(PADDINGS)


def feeds_of(artifact: Artifact, on_gpu: bool) -> list[Feed]:
    """A large batch tests only kernels, so on the CPU a few rows stand for it."""
    longest = min(artifact.signature.longest or DEFAULT_SEQUENCE, DEFAULT_SEQUENCE)
    profiles = artifact.manifest.profiles if artifact.manifest else [(_CPU_BATCH, longest)]
    sizes = dict.fromkeys((batch if on_gpu else min(batch, _CPU_BATCH), length) for batch, length in profiles)
    return list(all_feeds(artifact.signature, list(sizes), artifact.tokenizer()))


def comparison_of(artifact: Artifact, feeds: list[Feed]) -> Comparison:
    precision = artifact.manifest.precision if artifact.manifest else "fp32"
    return Comparison(feeds, LEAST_COSINE[precision], artifact.signature.unpadded, by_row=precision in EIGHT_BITS)

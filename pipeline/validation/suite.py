"""The inputs and the tolerance that an engine or a fused file is validated with."""

from pipeline.artifact.loading import Artifact
from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.settings import DEFAULT_SEQUENCE
from pipeline.validation import padded_queries
from pipeline.validation.feeds import PADDINGS, Feed, all_feeds
from pipeline.validation.judge import LEAST_COSINE, Comparison

_CPU_BATCH, _CPU_LENGTH = len(PADDINGS), 2048


def feeds_of(artifact: Artifact, on_gpu: bool) -> list[Feed]:
    """Of the long profiles, the longest stands for all.

    A large batch or a great length tests only kernels, so on the CPU a few rows and a shorter length stand for it.
    """
    longest = min(artifact.signature.longest or DEFAULT_SEQUENCE, DEFAULT_SEQUENCE)
    profiles = artifact.manifest.profiles if artifact.manifest else [(_CPU_BATCH, longest)]
    short = [(batch, length) for batch, length in profiles if length <= DEFAULT_SEQUENCE]
    long = sorted((length, batch) for batch, length in profiles if length > DEFAULT_SEQUENCE)[-1:]
    if on_gpu:
        sizes = [*short, *((batch, length) for length, batch in long)]
    else:
        usual = max((length for _, length in short), default=0)
        sizes = [(min(batch, _CPU_BATCH), length) for batch, length in short if length == usual]
        sizes += [(1 if short else min(batch, _CPU_BATCH), min(length, _CPU_LENGTH)) for length, batch in long]
    return list(all_feeds(artifact.signature, list(dict.fromkeys(sizes)), artifact.tokenizer()))


def comparison_of(artifact: Artifact, feeds: list[Feed]) -> Comparison:
    precision = artifact.manifest.precision if artifact.manifest else "fp32"
    signature, unpadded = artifact.signature, artifact.signature.unpadded
    if (poolings := padded_queries.described(artifact.model).get(padded_queries.KEY)) is not None:
        feeds = [padded_queries.with_pooled_tokens_real(feed, signature, poolings) for feed in feeds]
        unpadded = [*unpadded, *padded_queries.outputs_by_token(artifact.model, signature)]
    return Comparison(feeds, LEAST_COSINE[precision], unpadded, by_row=precision in EIGHT_BITS)

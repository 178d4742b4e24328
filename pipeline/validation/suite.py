"""The inputs and the tolerance that an engine or a fused file is validated with."""

from collections.abc import Callable, Sequence

from pipeline.artifact.loading import Artifact
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.plugins.ops.attention import Attention
from pipeline.settings import DEFAULT_SEQUENCE
from pipeline.validation.feeds import PADDINGS, Feed, all_feeds
from pipeline.validation.judge import LEAST_COSINE, Comparison
from pipeline.validation.rounding import Rounding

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


def _judged_at_real_tokens(artifact: Artifact) -> Sequence[str]:
    """Under a window, a causal mask or DeBERTa's attention, a padded position may see no token.

    The kernels give it another value than the export does, even in an engine that computes padding.
    """
    graph, signature = artifact.model.graph, artifact.signature
    attentions = (Attention.of(node) for node in ops.plugins_in(graph) if ops.of(node).attends)
    if signature.unpadded or not artifact.manifest or not any(a.has_reach or a.has_position_terms for a in attentions):
        return signature.unpadded
    lengths = {tensor.name: tensor.shape[1] for tensor in graph.outputs if len(tensor.shape or ()) > 1}
    return [name for name, length in lengths.items() if not isinstance(length, int) or length == signature.fixed(1)]


def comparison_of(artifact: Artifact, feeds: list[Feed], original: Callable[[], Model] | None = None) -> Comparison:
    """Given the original, it allows for what rounding to the artifact's precision does to that."""
    precision = artifact.manifest.precision if artifact.manifest else "fp32"
    by_row, longest = precision in EIGHT_BITS, max((feed.real.shape[1] for feed in feeds), default=0)
    rounding = Rounding(original, precision, longest) if original else None
    return Comparison(feeds, LEAST_COSINE[precision], _judged_at_real_tokens(artifact), by_row, rounding)

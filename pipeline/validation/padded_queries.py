"""Models whose answer at a padded position means nothing, and depends on how they were exported.

Under a window or a causal mask, such a position may see no token at all. DeBERTa hides every token from it.
"""

from dataclasses import replace

from pipeline.artifact.signature import MASK, Signature
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.ops.attention import Attention
from pipeline.validation.feeds import Feed

KEY = "bertfuse.blind_padding"  # in an engine's metadata, since its graph may have no plugin nodes left to tell
_POSITIONS = {"first": 0, "last": -1}  # that these poolings read, whatever the mask


def described(model: Model) -> dict[str, str]:
    """The metadata of such a model: its poolings that read a fixed position. Empty for any other model."""
    if KEY in model.metadata:
        return {KEY: model.metadata[KEY]}
    nodes = ops.plugins_in(model.graph)
    attentions = (Attention.of(node) for node in nodes if ops.of(node).attends)
    if not any(each.has_reach or each.has_position_terms for each in attentions):
        return {}
    return {KEY: " ".join(sorted({node.attrs["mode"] for node in nodes if node.op == ops.Pool.name} & {*_POSITIONS}))}


def outputs_by_token(model: Model, signature: Signature) -> list[str]:
    shapes = {tensor.name: tensor.shape or () for tensor in model.graph.outputs}
    return [
        name
        for name, shape in shapes.items()
        if len(shape) > 1 and (not isinstance(shape[1], int) or shape[1] == signature.fixed(1))
    ]


def with_pooled_tokens_real(feed: Feed, signature: Signature, poolings: str) -> Feed:
    masks = {each.name: feed.arrays[each.name].copy() for each in signature.inputs if each.role == MASK}
    real = feed.real.copy()
    for mask in (real, *masks.values()):
        mask[..., [position for mode, position in _POSITIONS.items() if mode in poolings.split()]] = 1
    return replace(feed, arrays=feed.arrays | masks, real=real)

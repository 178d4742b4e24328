"""Every plugin op, declared once. Nodes, ONNX functions, the library's creators and the traits come from here."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.plugins.dtypes import FLOAT8, INT8
from pipeline.plugins.ops import attention, attention_body, bodies, body_parts, norms
from pipeline.plugins.ops.traits import DOMAIN, Attribute, Attributes, Holds, Op, Output, Reads, holding, operands

OLDEST_OPSET, OPSET_WITH_FP8 = 18, 19
# Bump this when the layout of a saved plan changes (encoding.py, csrc/plan.cpp).
PLUGIN_VERSION = "1"

MAX_ROW_WIDTH = 16384
MAX_SEQUENCE = 16384
MAX_NEIGHBOURS = 8  # of a token, each way


def _row_fits(node: gs.Node) -> str | None:
    return f"its rows are wider than {MAX_ROW_WIDTH}" if node.outputs[0].shape[-1] > MAX_ROW_WIDTH else None


_X, _SKIP = holding(Holds.DATA, "x"), holding(Holds.DATA, "skip")
_LINEAR = [*_X, *holding(Holds.WEIGHTS, "kernel bias")]
_NORM_WEIGHTS = holding(Holds.WEIGHTS, "gamma beta")
_ACTIVATION = {"activation": Attribute("none", bodies.ACTIVATIONS), "gated": Attribute(0, added_later=True)}

# Only `build` gives a node these, and an op that declares them takes part in the pass that is named.
_LAYOUT = holding(Holds.LAYOUT, "layout?")  # packing
_UPCOMING = holding(Holds.WEIGHTS, "upcoming?")  # lookahead
# Quantisation. A tensor is in FP8 if its maker and its readers have its scale, one number to multiply by. It is in
# INT8 if they have its scale_zero_point: each channel's number to multiply by, then each one's number to add.
_READS_8_BITS = holding(Holds.WEIGHTS, "x_scale? x_scale_zero_point? kernel_scale?")
_WRITES_8_BITS = holding(Holds.WEIGHTS, "y_scale? y_scale_zero_point?")
_GIVES_RESULTS = {"spreads_nan": Attribute()}  # see kernels/common/spreading.py
_OF_BUILT_GEMM = [*_READS_8_BITS, *_WRITES_8_BITS, *_UPCOMING, *_LAYOUT]

_LOOKUPS = [
    *holding(Holds.IDS, "input_ids"),
    *holding(Holds.BROADCAST_IDS, "token_type_ids? position_ids?"),
    *holding(Holds.WEIGHTS, "word_embeddings position_embeddings? token_type_embeddings?"),
]
_LOOKUP_ATTRIBUTES = {
    "positions": Attribute("sequence", bodies.POSITIONS),
    "position_offset": Attribute(0),
    "word_scale": Attribute(1.0, added_later=True),
}


def _pool_reads(attributes: Attributes) -> Reads:
    if attributes["mode"] == "first":
        return Reads.FIRST_TOKEN
    return Reads.CHOSEN_TOKEN if attributes["mode"] in bodies.CHOICES else Reads.UNMASKED_TOKENS


# The ops of a fused file.
EmbLayerNorm = Op(
    "EmbLayerNorm",
    # A mask makes padding zero, where no real token reads it. `build` drops it.
    [*_LOOKUPS, *_NORM_WEIGHTS, *holding(Holds.MASK, "mask?"), *_WRITES_8_BITS, *_UPCOMING, *_LAYOUT],
    {**norms.ATTRIBUTES, **_LOOKUP_ATTRIBUTES},
    body=bodies.embedding,
    launch="tokens.embedding",
    reads=Reads.OWN_TOKEN,
    limit=_row_fits,
    normalises=True,
    writes_residual=True,
)
Embedding = Op(
    "Embedding",
    [*_LOOKUPS, *_UPCOMING, *_LAYOUT],
    _LOOKUP_ATTRIBUTES,
    body=bodies.embedding,
    launch="tokens.embedding",
    reads=Reads.OWN_TOKEN,
    limit=_row_fits,
)
QKVToContext = Op(
    "QKVToContext",
    [*holding(Holds.DATA, "qkv"), *attention.OPERANDS, *_LAYOUT],
    attention.ATTRIBUTES,
    body=attention_body.attention,
    launch="attention.attention",
    reads=Reads.UNMASKED_TOKENS,
    limit=attention.limit,
    attends=True,
)
SkipLayerNorm = Op(
    "SkipLayerNorm",
    [*_X, *_SKIP, *_NORM_WEIGHTS, *_LAYOUT],
    norms.ATTRIBUTES,
    body=bodies.skip_layer_norm,
    launch="tokens.norm",
    reads=Reads.OWN_TOKEN,
    limit=_row_fits,
    normalises=True,
)
# The two halves of SkipLayerNorm, for a sum that has other readers, or a norm of something else.
Residual = Op(
    "Residual",
    [*_X, *_SKIP, *_LAYOUT],
    body=bodies.residual,
    launch="tokens.residual",
    reads=Reads.OWN_TOKEN,
    limit=_row_fits,
)
FinishNorm = Op(
    "FinishNorm",
    [*_X, *_NORM_WEIGHTS, *_WRITES_8_BITS, *_LAYOUT],
    {**norms.ATTRIBUTES, **_GIVES_RESULTS},
    body=bodies.finish_norm,
    launch="tokens.norm",
    reads=Reads.OWN_TOKEN,
    limit=_row_fits,
    normalises=True,
)
FC = Op(
    "FC",
    [*_LINEAR, *_OF_BUILT_GEMM],
    {**_ACTIVATION, **_GIVES_RESULTS},
    body=bodies.fc,
    launch="gemm.fc",
    reads=Reads.OWN_TOKEN,
)
# For each token, the tokens from `reach` before it to `reach` after it, side by side. Padding counts as zeros.
Neighbours = Op(
    "Neighbours",
    [*_X, *holding(Holds.MASK, "mask?"), *_LAYOUT],
    {"reach": Attribute(0)},
    body=bodies.neighbours,
    launch="tokens.neighbours",
    reads=Reads.UNMASKED_TOKENS,
    limit=_row_fits,
)
Pool = Op(
    "Pool",
    [*_X, *holding(Holds.MASK, "mask?"), *holding(Holds.IDS, "input_ids?"), *_LAYOUT],
    {
        "mode": Attribute("first", bodies.POOLINGS),
        "padding_id": Attribute(0, added_later=True),
        # Set by `build`. The picked token gives NaN if its sequence has real tokens, but none within this reach of it.
        "reach_back": Attribute(),
        "reach_ahead": Attribute(),
        **_GIVES_RESULTS,
    },
    body=bodies.pool,
    launch="tokens.pool",
    reads=_pool_reads,
    output=Output.ROW_PER_SEQUENCE,
)
Normalize = Op(
    "Normalize",
    _X,
    {"epsilon": Attribute(1e-12), **_GIVES_RESULTS},
    body=bodies.normalize,
    launch="tokens.normalize",
    reads=Reads.OWN_TOKEN,
    limit=_row_fits,
)
SpanLogits = Op(
    "SpanLogits",
    [*_X, *_LAYOUT],
    {"column": Attribute(0), "fill": Attribute(body_parts.LOWEST), **_GIVES_RESULTS},
    body=bodies.span_logits,
    launch="tokens.unpack",
    reads=Reads.OWN_TOKEN,
    output=Output.VALUE_PER_TOKEN,
    unpacks=True,
)

# The ops that only `build` writes.
Pack = Op(
    "Pack",
    [*holding(Holds.MASK, "mask"), *holding(Holds.IDS, "input_ids?")],
    {
        "keep_first": Attribute(0),
        # Or else it keeps the token that a Pool of this mode picks.
        "keep_chosen": Attribute("none", ("none", *bodies.CHOICES), added_later=True),
        "padding_id": Attribute(0, added_later=True),
        "lists_positions": Attribute(0, added_later=True),  # of the packed rows, for rotary positions
    },
    body=bodies.pack,
    launch="tokens.pack",
    reads=Reads.UNMASKED_TOKENS,
    output=Output.LAYOUT,
)
# With gamma, this is a FinishNorm too.
Unpack = Op(
    "Unpack",
    [*_X, *holding(Holds.WEIGHTS, "gamma? beta?"), *_LAYOUT],
    {**norms.ATTRIBUTES, "epsilon": Attribute(), **_GIVES_RESULTS},
    body=bodies.unpack,
    launch="tokens.unpack",
    reads=Reads.OWN_TOKEN,
    unpacks=True,
)
# A sum is sum_scale * (what is added) + skip_scale * skip. Its statistics are those of the kind `sum_norm`, and it is
# centred if that kind centres: see passes/lowering/streams.py.
_HELD_SUM = {
    "sum_scale": Attribute(1.0, added_later=True),
    "skip_scale": Attribute(1.0, added_later=True),
    "sum_norm": Attribute("layer", norms.KINDS, added_later=True),
}
# A deferred norm: FCSkip gives the sum before it, and the sum's readers normalise. `norm` and `epsilon` are always
# those of the sum that a node reads. A sum's own gamma and beta are folded into its readers, and noted for `validate`.
FCSkip = Op(
    "FCSkip",
    [*_LINEAR, *_SKIP, *holding(Holds.WEIGHTS, "skip_gamma?"), *_OF_BUILT_GEMM],
    {**norms.ATTRIBUTES, "own_norm": Attribute(), **_HELD_SUM},
    body=bodies.fc_skip,
    launch="gemm.fc_skip",
    reads=Reads.OWN_TOKEN,
    writes_residual=True,
    writes_statistics=True,
)
# Such a sum with no GEMM. With gamma, x passes a norm first.
NormSkip = Op(
    "NormSkip",
    [*_X, *holding(Holds.WEIGHTS, "gamma? beta?"), *_SKIP, *_LAYOUT],
    {**norms.ATTRIBUTES, **_HELD_SUM},
    body=bodies.norm_skip,
    launch="tokens.residual",
    reads=Reads.OWN_TOKEN,
    writes_statistics=True,
)
NormFC = Op(
    "NormFC",
    [*_LINEAR, *_OF_BUILT_GEMM],
    {**norms.ATTRIBUTES, **_ACTIVATION, **_GIVES_RESULTS},
    body=bodies.norm_fc,
    launch="gemm.fc",
    reads=Reads.OWN_TOKEN,
)
FCQKVToContext = Op(
    "FCQKVToContext",
    [*_LINEAR, *attention.OPERANDS, *_OF_BUILT_GEMM],
    {**attention.ATTRIBUTES, **norms.ATTRIBUTES, "normalizes": Attribute(0)},
    body=bodies.fc_attention,
    launch="attention.fc_attention",
    reads=Reads.UNMASKED_TOKENS,
    attends=True,
)
# An FC, then a Pool of the mode "max".
FCMaxPool = Op(
    "FCMaxPool",
    [*_LINEAR, *holding(Holds.MASK, "mask?"), *_LAYOUT],
    {"activation": Attribute("none", bodies.RISING_ACTIVATIONS), **_GIVES_RESULTS},
    body=bodies.fc_max_pool,
    launch="tokens.fc_max_pool",
    reads=Reads.UNMASKED_TOKENS,
    output=Output.ROW_PER_SEQUENCE,
)

OPS = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}


def is_plugin(node: gs.Node, *kinds: Op) -> bool:
    """Whether the node is one of ours and, if kinds are given, one of those."""
    return node.domain == DOMAIN and (not kinds or any(node.op == kind.name for kind in kinds))


def plugins_in(graph: gs.Graph) -> list[gs.Node]:
    return list(filter(is_plugin, graph.nodes))


def layout_of(graph: gs.Graph) -> gs.Variable | None:
    """Where the tokens lie, if the graph packs them."""
    return next((node.outputs[0] for node in plugins_in(graph) if of(node).output is Output.LAYOUT), None)


def of(node: gs.Node) -> Op:
    """The op of a plugin node, with its traits."""
    return OPS[node.op]


def reads(node: gs.Node) -> Reads:
    declared = of(node).reads
    return declared if isinstance(declared, Reads) else declared(node.attrs)


def picks_token(node: gs.Node) -> bool:
    """Whether it is a plugin whose output is a copy of one token of each sequence, be that real or not."""
    return is_plugin(node) and reads(node) in (Reads.FIRST_TOKEN, Reads.CHOSEN_TOKEN)


def reach_needed_by(pool: gs.Node, graph: gs.Graph) -> tuple[int, int] | None:
    """How far back and ahead of the token that a node picks a real one must lie, if there is a limit.

    Otherwise that token is padding which attends to no real token, and the export's answer comes from other padding.
    Attention that gives such a token zeros sets no limit, since the kernels do so too.
    """
    if not picks_token(pool):
        return None
    masked = [node.attrs for node in plugins_in(graph) if of(node).attends and "mask" in operands(node)]
    mixing = [each for each in masked if each["padded_queries"] != "attend"]

    def least(name: str) -> int:
        reaches = (0 if each["padded_queries"] == "mean" else each[name] for each in mixing)
        return min([MAX_SEQUENCE, *(reach for reach in reaches if reach != attention.UNLIMITED)])

    back = MAX_SEQUENCE if pool.attrs["mode"] == "first" else least("reach_back")
    ahead = MAX_SEQUENCE if pool.attrs["mode"] == "last" else least("reach_ahead")
    return None if back == ahead == MAX_SEQUENCE else (back, ahead)


def is_token_wise(node: gs.Node) -> bool:
    """Whether it is a plugin that makes each row of its output from the same row of its data, and weights alone."""
    if not is_plugin(node) or reads(node) is not Reads.OWN_TOKEN:
        return False
    op = of(node)
    return op.output is Output.ROW_PER_TOKEN and not op.embeds and not op.unpacks


def operands_holding(node: gs.Node, holds: Holds) -> dict[str, gs.Tensor]:
    roles = of(node).roles(holds)
    return {role: tensor for role, tensor in operands(node).items() if role in roles}


def arguments(node: gs.Node) -> dict[str, Any]:
    """What would make this node again."""
    return {**operands(node), **{name: node.attrs.get(name) for name in of(node).attributes}}


def eight_bits_of(node: gs.Node, role: str) -> np.dtype | None:
    """The type in which the node reads "x" or writes "y", if that has 8 bits."""
    roles = operands(node)
    return FLOAT8 if f"{role}_scale" in roles else INT8 if f"{role}_scale_zero_point" in roles else None


def announcer(node: gs.Node) -> gs.Node | None:
    """The nearest plugin upstream that can take `upcoming`, with only plugins in between."""
    while node.inputs[0].inputs and is_plugin(node := node.inputs[0].inputs[0]):
        if of(node).takes("upcoming"):
            return node
    return None

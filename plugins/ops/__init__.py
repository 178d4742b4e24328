"""Every plugin op, declared once. Nodes, ONNX functions and the library's creators come from here."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_graphsurgeon as gs

from pipeline.plugins.dtypes import FLOAT8, INT8
from pipeline.plugins.ops import bodies

DOMAIN = "bertfuse"
OLDEST_OPSET, OPSET_WITH_FP8 = 18, 19
# Bump this when the layout of a saved plan changes (encoding.py, csrc/plan.cpp).
PLUGIN_VERSION = "1"

MAX_ROW_WIDTH = 16384
MAX_HEAD_SIZE = 128
MAX_SEQUENCE = 16384

Widths = Mapping[str, int]


def _row_fits(widths: Widths, attributes: bodies.Attributes) -> str | None:
    return f"its rows are wider than {MAX_ROW_WIDTH}" if widths["y"] > MAX_ROW_WIDTH else None


def _head_fits(widths: Widths, attributes: bodies.Attributes) -> str | None:
    too_wide = widths["y"] // attributes["num_heads"] > MAX_HEAD_SIZE
    return f"its heads are wider than {MAX_HEAD_SIZE}" if too_wide else None


@dataclass(frozen=True)
class Op:
    """An op with one output. A node leaves out unused optional inputs, and lists the rest in `operands`."""

    name: str
    inputs: str  # roles in order; `?` marks an optional one
    body: Callable[[bodies.Roles, bodies.Attributes], str]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # with their defaults; None is left out
    # Why the kernels cannot run a node, given the last dimension of each operand and of the output `y`.
    limit: Callable[[Widths, bodies.Attributes], str | None] = lambda widths, attributes: None

    def __call__(self, **given: Any) -> gs.Node:
        """A node without its output, from operands and attributes by name. An operand of None is left out."""
        roles = [role.rstrip("?") for role in self.inputs.split()]
        operands = {role: tensor for role in roles if (tensor := given.pop(role, None)) is not None}
        missing = {role for role in self.inputs.split() if not role.endswith("?")} - set(operands)
        if wrong := missing | (set(given) - set(self.attributes)):
            raise TypeError(f"{self.name}: missing or unknown {sorted(wrong)}")
        attributes = {name: value for name, value in {**self.attributes, **given}.items() if value is not None}
        attributes["operands"] = ",".join(operands)
        return gs.Node(self.name, attrs=attributes, inputs=list(operands.values()), domain=DOMAIN)

    def function(self, attributes: bodies.Attributes, opset: int) -> onnx.FunctionProto:
        """The reference body of a node, as the overload that its operands and text attributes select."""
        roles = attributes["operands"].split(",")
        text = self.body(roles, attributes)
        declared = ", ".join([*self.attributes, "operands"])
        overload = f"v{zlib.crc32(f'{roles}{text}'.encode()):08x}"
        return onnx.parser.parse_function(f"""
            <domain: "{DOMAIN}", overload: "{overload}", opset_import: ["": {opset}]>
            {self.name} <{declared}> ({", ".join(roles)}) => (y) {{ {text} }}""")


# Only `build` gives a node these, in lowering's quantisation.py, lookahead.py and packing.py.
# A tensor is in FP8 if its maker and its readers have its scale, and in INT8 if they have its grid.
_NARROWED = "y_scale? y_grid?"
_BUILT = f"x_scale? x_grid? kernel_scale? {_NARROWED} upcoming? layout?"
_LINEAR = "x kernel bias"
_NORM = {"epsilon": 1e-12}
# Of the ops that can give an engine's results, in any float type: see kernels/spreading.py.
_LAST = {"spreads_nan": None}
_ATTENTION = {"num_heads": 1, "scale": 1.0}

EmbLayerNorm = Op(
    "EmbLayerNorm",
    "input_ids token_type_ids? position_ids? word_embeddings position_embeddings token_type_embeddings?"
    f" gamma beta {_NARROWED} upcoming? layout?",
    bodies.embedding,
    {**_NORM, "positions": "sequence", "position_offset": 0},
    _row_fits,
)
QKVToContext = Op("QKVToContext", "qkv mask? relative_bias? layout?", bodies.attention, _ATTENTION, _head_fits)
SkipLayerNorm = Op("SkipLayerNorm", "x skip gamma beta layout?", bodies.skip_layer_norm, _NORM, _row_fits)
FC = Op("FC", f"{_LINEAR} {_BUILT}", bodies.fc, {"activation": "none", **_LAST})
Pool = Op("Pool", "x mask? layout?", bodies.pool, {"mode": "first", **_LAST})
Normalize = Op("Normalize", "x", bodies.normalize, {**_NORM, **_LAST}, _row_fits)
SpanLogits = Op("SpanLogits", "x layout?", bodies.span_logits, {"column": 0, "fill": bodies.LOWEST, **_LAST})

# Only `build` writes these.
Pack = Op("Pack", "mask", bodies.pack, {"keep_first": 0})
# With gamma, this is a FinishNorm too.
Unpack = Op("Unpack", "x gamma? beta? layout?", bodies.unpack, {"epsilon": None, **_LAST})
# A deferred LayerNorm: FCSkip gives the sum before it, and the sum's readers normalise. `epsilon` is always that
# of the sum that a node reads. A sum's own gamma and beta are folded into its readers, and noted for `validate`.
FCSkip = Op("FCSkip", f"{_LINEAR} skip skip_gamma? {_BUILT}", bodies.fc_skip, {**_NORM, "own_norm": None})
NormFC = Op("NormFC", f"{_LINEAR} {_BUILT}", bodies.norm_fc, {**_NORM, "activation": "none", **_LAST})
FinishNorm = Op("FinishNorm", f"x gamma beta {_NARROWED} layout?", bodies.finish_norm, {**_NORM, **_LAST})
FCQKVToContext = Op(
    "FCQKVToContext",
    f"{_LINEAR} mask? relative_bias? {_BUILT}",
    bodies.fc_attention,
    {**_ATTENTION, **_NORM, "normalizes": 0},
)

OPS = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}
GIVING_RESULTS = [op for op in OPS.values() if _LAST.keys() <= op.attributes.keys()]


def is_plugin(node: gs.Node, *kinds: Op) -> bool:
    """Whether the node is one of ours and, if kinds are given, one of those."""
    return node.domain == DOMAIN and (not kinds or any(node.op == kind.name for kind in kinds))


def operands(node: gs.Node) -> dict[str, gs.Tensor]:
    return dict(zip(node.attrs["operands"].split(","), node.inputs, strict=True))


def arguments(node: gs.Node) -> dict[str, Any]:
    """What would make this node again."""
    return {**operands(node), **{name: node.attrs.get(name) for name in OPS[node.op].attributes}}


def eight_bits_of(node: gs.Node, role: str) -> np.dtype | None:
    """The type in which the node reads "x" or writes "y", if that has 8 bits."""
    roles = operands(node)
    return FLOAT8 if f"{role}_scale" in roles else INT8 if f"{role}_grid" in roles else None


def announcer(node: gs.Node) -> gs.Node | None:
    """The nearest plugin upstream that can take `upcoming`, with only plugins in between."""
    while node.inputs[0].inputs and is_plugin(node := node.inputs[0].inputs[0]):
        if "upcoming?" in OPS[node.op].inputs:
            return node
    return None

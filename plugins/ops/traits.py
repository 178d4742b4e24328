"""What an op says about itself. Passes and planners ask these questions, and keep no lists of ops."""

import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_graphsurgeon as gs

DOMAIN = "bertfuse"

type Roles = Collection[str]  # the names of the operands that a node has
type Attributes = Mapping[str, Any]


class Holds(Enum):
    """What is in an operand."""

    DATA = auto()  # activations: [batch, sequence, width], or [batch, width] after pooling
    IDS = auto()  # [batch, sequence]
    BROADCAST_IDS = auto()  # [batch, sequence], or [1, sequence] for the whole batch
    MASK = auto()  # [batch, sequence], zero at padding
    LAYOUT = auto()  # where each packed token lies: the output of Pack
    WEIGHTS = auto()  # a constant


class Reads(Enum):
    """Which tokens of its data a row of the output depends on."""

    OWN_TOKEN = auto()  # but not on its position, so tokens may be packed or left out
    FIRST_TOKEN = auto()  # position 0, even if it is padding
    CHOSEN_TOKEN = auto()  # one position, which depends on the length or the ids, even if it is padding
    UNMASKED_TOKENS = auto()  # of its sequence: all of them, if the node has neither mask nor layout


class Output(Enum):
    """The shape of the output."""

    ROW_PER_TOKEN = auto()  # the first operand's leading dimensions, then a width
    ROW_PER_SEQUENCE = auto()  # [batch, width]
    VALUE_PER_TOKEN = auto()  # [batch, sequence]
    LAYOUT = auto()


@dataclass(frozen=True)
class Operand:
    role: str
    holds: Holds
    optional: bool


def holding(holds: Holds, roles: str) -> list[Operand]:
    """Operands from their roles, with spaces between. `?` marks an optional one."""
    return [Operand(role.rstrip("?"), holds, role.endswith("?")) for role in roles.split()]


@dataclass(frozen=True)
class Attribute:
    default: Any = None  # a node leaves out an attribute of None
    choices: Collection[str] = ()  # all the values of a text attribute
    # Set this on every attribute that an op gains after its first release, and let the default mean what the op
    # did before. Stored nodes then get the default on reading, and calibration digests leave it out.
    added_later: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.default, str) and self.default not in self.choices:
            raise TypeError(f"the default '{self.default}' is not among its attribute's choices")
        if self.added_later and isinstance(self.default, float) and float(np.float32(self.default)) != self.default:
            raise TypeError(f"the default {self.default} would be another number when read from a file")


@dataclass(frozen=True)
class Op:
    """An op with one output. A node leaves out unused optional operands, and lists the rest in `operands`."""

    name: str
    operands: list[Operand]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    _: KW_ONLY
    body: Callable[[Roles, Attributes], str]  # what it computes: see bodies.py
    launch: str  # module.function under launches/
    reads: Reads | Callable[[Attributes], Reads]
    output: Output = Output.ROW_PER_TOKEN
    limit: Callable[[gs.Node], str | None] = lambda node: None  # why the kernels cannot run a node
    attends: bool = False  # see attention.py
    normalises: bool = False  # whether the output is a norm's: see norms.py
    unpacks: bool = False  # whether, given a layout, it writes each token at its position in the padded batch
    writes_residual: bool = False  # whether 8 bits are written beside the output's 16, instead of in their place
    writes_statistics: bool = False  # of each row, after the output, for the readers that finish its norm

    def takes(self, role: str) -> bool:
        return any(operand.role == role for operand in self.operands)

    def roles(self, holds: Holds) -> list[str]:
        return [operand.role for operand in self.operands if operand.holds is holds]

    @property
    def embeds(self) -> bool:
        """Whether it turns ids into data."""
        return self.takes("word_embeddings")

    @property
    def is_gemm(self) -> bool:
        """Whether it multiplies `x` by `kernel`, [outputs, inputs]."""
        return self.takes("kernel")

    @property
    def reads_8_bits(self) -> bool:
        return self.takes("x_scale")

    @property
    def writes_8_bits(self) -> bool:
        return self.takes("y_scale")

    @property
    def gives_results(self) -> bool:
        """Whether it can write an engine's results: in any float type, and with a token's NaN spread."""
        return "spreads_nan" in self.attributes

    def require_choices(self, attributes: Attributes) -> None:
        for name, attribute in self.attributes.items():
            if attribute.choices and (value := attributes.get(name)) not in attribute.choices:
                raise ValueError(f"{self.name} has no {name} {value!r}: it takes {', '.join(attribute.choices)}")

    def __call__(self, **given: Any) -> gs.Node:
        """A node without its output, from operands and attributes by name. An operand of None is left out."""
        tensors = {each.role: tensor for each in self.operands if (tensor := given.pop(each.role, None)) is not None}
        missing = {each.role for each in self.operands if not each.optional} - set(tensors)
        if wrong := missing | (set(given) - set(self.attributes)):
            raise TypeError(f"{self.name}: missing or unknown {sorted(wrong)}")
        values = {name: given.get(name, attribute.default) for name, attribute in self.attributes.items()}
        self.require_choices(values)
        attributes = {name: value for name, value in values.items() if value is not None}
        attributes["operands"] = ",".join(tensors)
        return gs.Node(self.name, attrs=attributes, inputs=list(tensors.values()), domain=DOMAIN)

    def function(self, attributes: Attributes, opset: int) -> onnx.FunctionProto:
        """The body of a node, as the overload that its operands and text attributes select."""
        self.require_choices(attributes)
        roles = attributes["operands"].split(",")
        text = self.body(roles, attributes)
        declared = ", ".join([*self.attributes, "operands"])
        overload = f"v{zlib.crc32(f'{roles}{text}'.encode()):08x}"
        return onnx.parser.parse_function(f"""
            <domain: "{DOMAIN}", overload: "{overload}", opset_import: ["": {opset}]>
            {self.name} <{declared}> ({", ".join(roles)}) => (y) {{ {text} }}""")


def operands(node: gs.Node) -> dict[str, gs.Tensor]:
    """A plugin node's inputs, by role."""
    return dict(zip(node.attrs["operands"].split(","), node.inputs, strict=True))

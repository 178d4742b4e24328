"""Rotary positions in any spelling: q * cos + rotate_half(q) * sin, interleaved, partial, or the RotaryEmbedding op.

However it is written, each channel of the result is a sum of channels of the projection, each times a column of a
*factor*: a tensor such as cos or sin that has a row for each position. Small probes tell which channel meets which
column. Only the factors are evaluated at the longest length.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.match import op, var
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.passes.probing.paths import close
from pipeline.passes.probing.probe import Probe, Sample, kept
from pipeline.passes.probing.thresholds import covering_samples, samples_to_longest
from pipeline.plugins.ops.attention import rotary_table

NOT_A_ROTATION = "its Q or K is changed by position, but not by rotating pairs of channels"


@dataclass(frozen=True)
class Factor:
    tensor: gs.Tensor
    token_axis: int

    @staticmethod
    def of(tensor: gs.Tensor, x_bsw: gs.Tensor, probe: Probe) -> "Factor":
        axes = range(len(probe.samples[0].shape(tensor)) - 1)
        fitting = [a for a in axes if all(s.shape(tensor)[a] == s.shape(x_bsw)[1] for s in probe.samples)]
        require(fitting, "its Q, K or V is not scaled alike in every channel")
        return Factor(tensor, fitting[-1])

    def table_shape(self, sample: Sample) -> tuple[int, int]:
        """Positions and columns."""
        shape = sample.shape(self.tensor)
        return shape[self.token_axis], math.prod(shape[self.token_axis + 1 :])

    def holding(self, table: np.ndarray, sample: Sample) -> np.ndarray:
        """The factor's value if it had this table."""
        shape = sample.shape(self.tensor)
        rows = np.broadcast_to(table, self.table_shape(sample)).reshape(shape[self.token_axis :])
        return np.ascontiguousarray(np.broadcast_to(rows, shape), np.float32)

    def table(self, probe: Probe) -> np.ndarray:
        """[longest, columns], which every sequence of every length starts from the top of."""
        covering_samples(probe, [self.tensor], has_table=True)
        samples = samples_to_longest(probe, has_table=True)
        values = [sample.value(self.tensor) for sample in samples]

        def read() -> np.ndarray:
            tables = [v.reshape(-1, *self.table_shape(sample)) for v, sample in zip(values, samples, strict=True)]
            longest = max(tables, key=lambda each: each.shape[1])[0]
            for each in tables:
                is_top = each.shape[2] == longest.shape[1] and all(close(row, longest[: len(row)]) for row in each)
                require(is_top, "its rotary positions change with the length, the head or the row of the batch")
            return longest

        return probe.once(("factor", self.token_axis, *map(id, values)), lambda: (read(), values))[0]


@dataclass(frozen=True)
class Term:
    """Channel d of head h gets gains[d] times the projection's columns[h, d], times a factor's factor_columns[d]."""

    gains: np.ndarray
    columns: np.ndarray
    factor_columns: np.ndarray


@dataclass(frozen=True)
class Rotation:
    order: np.ndarray  # of a head's channels, that makes neighbours of each pair
    columns: np.ndarray  # [H, D], of the projection, in that order
    table: np.ndarray  # as QKVToContext takes it


def rotation_of(still: Term, turning: list[Term], tables: list[np.ndarray], scale: float) -> Rotation:
    """`still` has the channels that no factor touches, and `turning` a term for each factor's table."""
    gains, columns = np.stack([t.gains for t in turning]) / scale, np.stack([t.columns for t in turning])
    unturned, pairs = np.flatnonzero(still.gains), dict[tuple[int, ...], list[int]]()
    require(not gains[:, unturned].any() and len(unturned) % 2 == 0, NOT_A_ROTATION)
    require((still.gains[unturned] == scale).all(), NOT_A_ROTATION)
    # Each channel's terms: the one that reads the pair's first column, and the one that reads its second.
    terms_of: dict[int, list[int]] = {}
    for channel in np.flatnonzero(still.gains == 0).tolist():
        terms = np.flatnonzero(gains[:, channel]).tolist()
        terms_of[channel] = sorted(terms, key=lambda term: columns[term, 0, channel])
        pairs.setdefault(tuple(columns[terms_of[channel], 0, channel]), []).append(channel)
    require(all(len(read) == len(written) == 2 for read, written in pairs.items()), NOT_A_ROTATION)

    def coefficients(channel: int) -> np.ndarray:
        terms = terms_of[channel]
        return np.stack([tables[t][:, turning[t].factor_columns[channel]] * gains[t, channel] for t in terms])

    length, size = len(tables[0]), len(still.gains)
    cosines, sines = np.ones((size // 2, length), np.float32), np.zeros((size // 2, length), np.float32)
    read_columns = []
    for index, (first, second) in enumerate(pairs.values()):
        # first = a cos - b sin, and second = a sin + b cos.
        (cosine, minus_sine), (sine, cosine_again) = coefficients(first), coefficients(second)
        a_and_b = columns[terms_of[first], :, first]
        require(np.array_equal(a_and_b, columns[terms_of[second], :, second]), NOT_A_ROTATION)
        require(close(cosine, cosine_again) and close(sine, -minus_sine), NOT_A_ROTATION)
        cosines[index], sines[index] = cosine, sine
        read_columns += list(a_and_b)
    order = np.array([*(channel for pair in pairs.values() for channel in pair), *unturned])
    ordered_columns = np.stack([*read_columns, *still.columns.T[unturned]], 1)
    return Rotation(order, ordered_columns, kept(rotary_table(cosines.T, sines.T)))


@rule(op.RotaryEmbedding(var("x"), var("cos"), var("sin")).named("node"))
def written_out(x: gs.Tensor, cos: gs.Tensor, sin: gs.Tensor, node: gs.Node, y: gs.Variable, probe: Probe) -> gs.Node:
    """The op in plain nodes. These also take one table for the whole batch, which PyTorch writes and the op forbids."""
    shape, names = probe.samples[0].shape(x), (f"{y.name}@{index}" for index in range(100))

    def step(kind: str, *inputs: gs.Tensor | list[int], **attributes: int) -> gs.Variable:
        tensors = [gs.Constant(next(names), np.array(i, np.int64)) if isinstance(i, list) else i for i in inputs]
        return feeding(gs.Node(kind, attrs=attributes, inputs=tensors), next(names))

    heads = node.attrs.get("num_heads", 0) if len(shape) == 3 else 1
    require(len(shape) in (3, 4) and heads > 0, "its input is not split into heads")
    size = shape[-1] // heads
    turned = node.attrs.get("rotary_embedding_dim") or size
    if positions := [tensor for tensor in node.inputs[3:] if tensor.name]:
        cos, sin = step("Gather", cos, positions[0]), step("Gather", sin, positions[0])
    cos, sin = (step("Unsqueeze", table, [2 if len(shape) == 3 else 1]) for table in (cos, sin))
    split = step("Reshape", x, [0, 0, heads, size]) if len(shape) == 3 else x
    interleaved = node.attrs.get("interleaved")
    bounds = [(0, turned, 2), (1, turned, 2)] if interleaved else [(0, turned // 2, 1), (turned // 2, turned, 1)]
    a, b = (step("Slice", split, [start], [end], [3], [stride]) for start, end, stride in bounds)
    parts = [
        step("Sub", step("Mul", a, cos), step("Mul", b, sin)),
        step("Add", step("Mul", a, sin), step("Mul", b, cos)),
    ]
    if interleaved:
        pairs = step("Concat", *(step("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [step("Reshape", pairs, [0, 0, 0, turned])]
    rest = [step("Slice", split, [turned], [size], [3])] if turned < size else []
    sizes = gs.Constant(next(names), np.array([0, 0, -1] if len(shape) == 3 else [0, 0, 0, 0], np.int64))
    return gs.Node("Reshape", inputs=[step("Concat", *parts, *rest, axis=3), sizes])

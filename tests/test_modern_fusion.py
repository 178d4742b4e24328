"""Pre-norm, rotary and disentangled models fuse from their parts, in any spelling. What only looks like them stays."""

import json
import random
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.artifact.signature import Signature
from pipeline.passes import lowering
from pipeline.passes.fusion import TEXT_RECORD, fuse_model, record_of
from pipeline.passes.io import cpu
from pipeline.passes.io.reading import read_model
from pipeline.passes.io.writing import temporary_file
from pipeline.passes.ir.graph import longest_sequence
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.errors import BertfuseError
from pipeline.validation.feeds import PADDINGS, make_feed
from tests import graphs

WIDTH, WORDS, LOWEST = 24, 50, torch.finfo(torch.float32).min


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def each_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def neighbours(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def counted(ids, mask):
    return torch.arange(ids.shape[1])[None]


@dataclass(frozen=True)
class Parts:
    heads: int = 3
    kv_heads: int = 3
    size: int = 8
    turned: int = 8
    rotate: object = halves
    rotate_keys: object = None
    positions: object = counted
    cached_positions: int = 0
    sees: object = None  # given the query's and the key's position
    rms: bool = True
    head_norm: object = None  # given the norm and [B, S, H, D]
    one_gate_layer: bool = False
    inner: int = 16
    activation: object = functional.silu
    buckets: object = None  # given the query's position minus the key's
    score_cap: float = 0
    parallel_blocks: bool = False
    convolve: object = None  # given the tokens and the mask
    head: object = None


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width) / 4)

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class PreNorm(nn.Module):
    def __init__(self, parts):
        super().__init__()
        torch.manual_seed(0)
        self.parts, self.words = parts, nn.Embedding(WORDS, WIDTH)
        counts = (parts.heads, parts.kv_heads, parts.kv_heads)
        self.q, self.k, self.v = (nn.Linear(WIDTH, count * parts.size) for count in counts)
        self.out, self.top = nn.Linear(parts.heads * parts.size, WIDTH), nn.Linear(WIDTH, 40)
        self.gate, self.up = nn.Linear(WIDTH, parts.inner), nn.Linear(WIDTH, parts.inner)
        self.both, self.down = nn.Linear(WIDTH, 2 * parts.inner), nn.Linear(parts.inner, WIDTH)
        self.norms = nn.ModuleList(RmsNorm(WIDTH) if parts.rms else nn.LayerNorm(WIDTH, bias=False) for _ in range(3))
        self.q_norm, self.k_norm = RmsNorm(parts.size), RmsNorm(parts.size)
        self.by_bucket = nn.Parameter(torch.randn(2, parts.heads, parts.size, 9))
        self.frequencies = 100 ** -(torch.arange(0, parts.turned, 2) / max(parts.turned, 1))
        self.angles = torch.arange(parts.cached_positions)[:, None] * self.frequencies

    def rotated(self, x, rotate, ids, mask):
        parts = self.parts
        if parts.cached_positions:
            angles = self.angles[: ids.shape[1]]
        else:
            angles = parts.positions(ids, mask)[:, None, :, None].float() * self.frequencies
        turned = rotate(x[..., : parts.turned], angles.cos(), angles.sin())
        return turned if parts.turned == parts.size else torch.cat([turned, x[..., parts.turned :]], -1)

    def attend(self, x, ids, mask):
        parts, (batch, length), position = self.parts, ids.shape, torch.arange(ids.shape[1])
        q, k, v = (layer(x).view(batch, length, -1, parts.size) for layer in (self.q, self.k, self.v))
        if parts.head_norm:
            q, k = parts.head_norm(self.q_norm, q), parts.head_norm(self.k_norm, k)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if parts.turned:
            q, k = (
                self.rotated(q, parts.rotate, ids, mask),
                self.rotated(k, parts.rotate_keys or parts.rotate, ids, mask),
            )
        group = parts.heads // parts.kv_heads
        k, v = (t[:, :, None].expand(-1, -1, group, -1, -1).reshape(batch, parts.heads, length, -1) for t in (k, v))
        scores, seen = q @ k.transpose(-1, -2) * 0.3, mask[:, None, None] != 0
        if parts.buckets:
            index = parts.buckets(position[:, None] - position).expand(batch, parts.heads, length, length)
            of_keys = (k @ self.by_bucket[1]).gather(-1, index.transpose(-1, -2)).transpose(-1, -2)
            scores, seen = (
                scores + (q @ self.by_bucket[0]).gather(-1, index) / 5 + of_keys / 7,
                seen & seen.transpose(2, 3),
            )
        if parts.score_cap:
            scores = (scores / parts.score_cap).tanh() * parts.score_cap
        if parts.sees:
            seen = seen & parts.sees(position[:, None], position)
        shares = scores.masked_fill(~seen, LOWEST).softmax(-1)
        return self.out((shares @ v).transpose(1, 2).reshape(batch, length, -1))

    def forward(self, ids, mask):
        x, parts = self.words(ids) * 1.5, self.parts
        x = parts.convolve(x, mask) if parts.convolve else x
        attended = self.attend(self.norms[0](x), ids, mask)
        x = x if parts.parallel_blocks else x + attended
        normal = self.norms[1](x)
        gate, up = self.both(normal).chunk(2, -1) if parts.one_gate_layer else (self.gate(normal), self.up(normal))
        fed = self.down(parts.activation(gate) * up)
        x = self.norms[2](fed + attended + x if parts.parallel_blocks else x + fed)
        return parts.head(self.top(x), ids, mask) if parts.head else x


def inputs_at(length):
    """No padding, then on the right, on the left, and in gaps. Padding has the id 0."""
    generator, right = np.random.default_rng(length), np.arange(length) <= length // 3
    mask = np.stack([right | True, right, right[::-1], (generator.random(length) < 0.5) | right[::-1]])
    return {"input_ids": generator.integers(1, WORDS, mask.shape) * mask, "attention_mask": mask.astype(np.int64)}


def fused_file(path, lengths=(1, 10, 150), positions=None):
    """Requires the same outputs, at padding too."""
    model = read_model(path)
    if positions:
        model.metadata[TEXT_RECORD] = json.dumps({"positions": positions})
    fuse_model(model)
    with temporary_file(model) as stored:
        before, after = cpu.open_session(path), cpu.open_session(read_model(stored))
    for inputs in map(inputs_at, lengths):
        np.testing.assert_allclose(after.run(None, inputs), before.run(None, inputs), atol=1e-4, rtol=1e-4)
    return model


def fused(tmp_path, parts, opset=17, **options):
    example, path = inputs_at(9), tmp_path / "model.onnx"
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    with warnings.catch_warnings(action="ignore"):
        module, tensors = PreNorm(parts).eval(), tuple(map(torch.tensor, example.values()))
        torch.onnx.export(
            module, tensors, path, input_names=[*example], dynamic_axes=axes, opset_version=opset, dynamo=False
        )
    return fused_file(path, **options)


def standard_nodes(model):
    return Counter(node.op for node in model.graph.nodes if not ops.is_plugin(node))


def only(model, op):
    (node,) = (node for node in model.graph.nodes if ops.is_plugin(node, op))
    return node


def within(back, ahead):
    return lambda query, key: (key >= query - back) & (key - query <= ahead)


@pytest.mark.parametrize("seed", range(14))
def test_random_arrangement_of_parts_fuses_fully(seed, tmp_path):
    chance = random.Random(seed)
    kv_heads, group, size = chance.choice([1, 2, 3]), chance.choice([1, 3]), chance.choice([6, 8, 20])
    back, ahead = chance.choice([1, 5, 47, 101]), chance.choice([0, 3, 101])
    parts = Parts(
        heads=kv_heads * group,
        kv_heads=kv_heads,
        size=size,
        turned=chance.choice([size, size, 4]),
        rotate=chance.choice([halves, each_half, neighbours]),
        sees=within(back, ahead),
        rms=chance.random() < 0.5,
        head_norm=chance.choice([None, lambda norm, x: norm(x)]),
        one_gate_layer=chance.random() < 0.5,
        activation=chance.choice([functional.silu, functional.gelu, torch.relu]),
    )
    model = fused(tmp_path, parts, opset=chance.choice([14, 17, 20]))
    attributes = only(model, ops.QKVToContext).attrs
    assert not standard_nodes(model)
    assert (attributes["reach_back"], attributes["reach_ahead"]) == (back, ahead)
    assert (attributes["num_kv_heads"] or parts.heads, record_of(model)["format"]) == (kv_heads, 2)


def length_of(ids):
    return torch._shape_as_tensor(ids)[1]


def clipped(distance):
    return distance.clamp(-4, 4) + 4


def norm_across_heads(norm, x):
    return norm(x.transpose(2, 3).reshape(x.shape)).view(*x.shape[:2], 8, 3).transpose(2, 3)


NEAR_MISSES = {
    "positions counted by the mask": ({"positions": lambda ids, mask: mask.cumsum(1)}, "by the values of"),
    "positions counted by the ids": ({"positions": lambda ids, mask: (ids != 0).long().cumsum(1)}, "by the values of"),
    "positions stretched past a length": (
        {"positions": lambda ids, mask: counted(ids, mask) / (length_of(ids) / 100).clamp(min=1)},
        "changes with the batch size, the length",
    ),
    "positions from the end": ({"positions": lambda ids, m: counted(ids, m) - length_of(ids)}, "the length"),
    "a reflection": ({"rotate": lambda x, cos, sin: halves(x, cos, sin) * torch.tensor([1.0] * 4 + [-1] * 4)}, "alike"),
    "no minus sign": (
        {"rotate": lambda x, cos, sin: x * cos.repeat(1, 1, 1, 2) + x.roll(4, -1) * sin.repeat(1, 1, 1, 2)},
        "not by rotating pairs",
    ),
    "keys turned the other way": ({"rotate_keys": lambda x, cos, sin: halves(x, cos, -sin)}, "rotated differently"),
    "keys in other pairs": ({"rotate_keys": neighbours}, "rotated differently"),
    "keys not turned": ({"rotate_keys": lambda x, cos, sin: x}, "only one"),
    "norm across heads": ({"head_norm": norm_across_heads}, "not head by head"),
    "window with a global token": ({"sees": lambda q, k: within(90, 90)(q, k) | (k == 0)}, "distance"),
    "one far query that sees all": ({"sees": lambda q, k: within(90, 90)(q, k) | (q == 3001)}, "distance"),
    "blocks": ({"sees": lambda q, k: q // 128 == k // 128}, "distance"),
    "far gap in a window": ({"sees": lambda q, k: (k - q).abs() != 5000}, "neither a padding mask, a window"),
    "every other key": ({"sees": lambda q, k: (k - q) % 2 == 0}, "neither a padding mask, a window"),
    "buckets by position": ({"turned": 0, "buckets": lambda d: clipped(d + (d[:, :1] > 120))}, "distance"),
}


@pytest.mark.parametrize(("changes", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_miss_keeps_its_attention(changes, reason, tmp_path):
    model = fused(tmp_path, Parts(**changes))
    (leftover,) = (each for each in record_of(model)["leftovers"] if each["op"] == "Softmax")
    assert reason in leftover["reason"]


@pytest.mark.parametrize(("positions", "rows", "reach"), [(None, 8192, 5000), (300, 300, -1), (10**6, 16384, 5000)])
def test_model_ends_where_its_checks_did_and_they_take_no_square(positions, rows, reach, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.passes.probing.probe.MAX_BYTES", 2**23)
    model = fused(tmp_path, Parts(sees=within(5000, 0)), positions=positions)
    assert (longest_sequence(model.graph), only(model, ops.QKVToContext).attrs["reach_back"]) == (rows, reach)


def test_model_ends_with_its_own_table_of_angles(tmp_path):
    model = fused(tmp_path, Parts(cached_positions=200, sees=within(7, 7)), lengths=(200,))
    assert (longest_sequence(model.graph), standard_nodes(model)) == (200, {})


def test_position_terms_fuse_without_a_square(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.passes.probing.probe.MAX_BYTES", 2**23)
    model = fused(tmp_path, Parts(turned=0, buckets=clipped))
    assert (longest_sequence(model.graph), standard_nodes(model)) == (8192, {})


def test_gate_of_an_odd_width_stays(tmp_path):
    assert standard_nodes(fused(tmp_path, Parts(inner=12))) == {"Mul": 1}


def convolved(x, size=3, **options):
    kernel = torch.randn(WIDTH, WIDTH, size, generator=torch.Generator().manual_seed(0)).numpy() / 9
    return functional.conv1d(x.transpose(1, 2), torch.tensor(kernel), **options).transpose(1, 2)


def between_masks(x, mask):
    return functional.gelu(convolved(x * mask[..., None], padding=1).masked_fill(mask[..., None] == 0, 0))


RARER_PARTS = {
    "capped scores": (Parts(score_cap=0.4, sees=within(5, 0)), 3),
    "convolution": (Parts(convolve=between_masks), 3),
    "parallel blocks": (Parts(parallel_blocks=True), 2),
}


@pytest.mark.parametrize(("parts", "version"), RARER_PARTS.values(), ids=RARER_PARTS)
def test_rarer_part_fuses_fully_and_its_engine_skips_padding(parts, version, tmp_path):
    model, inputs = fused(tmp_path, parts), inputs_at(20)
    lowered = lowering.lower(model, FLOAT32)
    assert (standard_nodes(model), lowered.notes, record_of(model)["format"]) == ({}, [], version)
    (found,), (wanted,) = (graphs.reference(each, inputs).values() for each in (as_reference(lowered.model), model))
    graphs.assert_close(found, wanted, inputs["attention_mask"], 1e-5)


def test_convolution_that_reads_padding_fuses_and_keeps_it(tmp_path):
    model = fused(tmp_path, Parts(convolve=lambda x, mask: convolved(x, 5, padding=2).relu()))
    assert not standard_nodes(model)
    assert "reads padded positions" in lowering.lower(model, FLOAT32).notes[0]


def test_dilated_convolution_stays(tmp_path):
    parts = Parts(convolve=lambda x, mask: convolved(x, padding=2, dilation=2))
    assert standard_nodes(fused(tmp_path, parts))["Conv"] == 1


def last_word(x, ids, mask):
    return x[torch.arange(x.shape[0]), (counted(ids, mask) * (ids != 0).int()).argmax(-1)]


def masked_maximum(x, mask):
    return x.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)


HEADS = {
    "SPLADE": (lambda x, ids, mask: (x.relu().log1p() * mask[..., None]).max(1).values, "max"),
    "SPLADE, masked first": (lambda x, ids, mask: (x * mask[..., None]).relu().log1p().amax(1), "max"),
    "SPLADE, curve last": (lambda x, ids, mask: masked_maximum(x, mask).relu().log1p(), "max"),
    "SPLADE, two logarithms": (lambda x, ids, mask: masked_maximum(x, mask).relu().log1p().log1p(), "max"),
    "zeros at padding": (lambda x, ids, mask: x.masked_fill(mask[..., None] == 0, 0), None),
    "last word": (last_word, "last_word"),
    "last position": (lambda x, ids, mask: x[:, -1], "last"),
    "ColBERT": (lambda x, ids, mask: functional.normalize(x, dim=-1), None),
}


@pytest.mark.parametrize(("head", "mode"), HEADS.values(), ids=HEADS)
def test_head_fuses_fully(head, mode, tmp_path):
    model = fused(tmp_path, Parts(head=head))
    assert (standard_nodes(model), model.graph.nodes[-1].attrs.get("mode")) == ({}, mode)


@pytest.mark.parametrize(
    "head",
    [lambda x, ids, mask: (x * mask[..., None]).amax(1), lambda x, ids, m: (x.relu().log1p() * ids[..., None]).amax(1)],
    ids=["negative scores", "weights"],
)
def test_product_that_does_not_take_padding_out_of_a_maximum_is_not_taken_for_its_mask(head, tmp_path):
    assert "mask" not in ops.operands(only(fused(tmp_path, Parts(head=head)), ops.Pool))


@pytest.mark.parametrize(
    ("parts", "nearest"),
    [(Parts(sees=within(3, 3)), 4), (Parts(turned=0, buckets=clipped), 1)],
    ids=["window", "terms"],
)
def test_engine_takes_just_the_rows_whose_pooled_token_it_gets_right(parts, nearest, tmp_path):
    model = fused(tmp_path, replace(parts, head=lambda x, ids, mask: x[:, 0]))
    signature, engine = Signature.of(model.graph), lowering.restructure(model).model
    feed = make_feed(signature, 4, 40, PADDINGS).arrays
    feed["attention_mask"][0] = np.arange(40) >= nearest - 1
    signature.require_real_ends(feed)
    np.testing.assert_allclose(*(cpu.open_session(each).run(None, feed) for each in (engine, model)), atol=1e-4)
    feed["attention_mask"][0] = np.arange(40) >= nearest
    with pytest.raises(BertfuseError, match="pad on the right"):
        signature.require_real_ends(feed)


def test_last_word_that_lies_in_padding_out_of_reach_is_refused_and_never_a_test_input():
    window = {"reach_back": 2, "reach_ahead": 0, "padded_queries": "attend_or_mean"}
    model = graphs.pre_norm("rms", 1, lambda b, x, mask: {"y": b.chosen(x, "last_word")}, **window)
    signature, mask = Signature.of(model.graph), np.array([[1, 1, 0, 0, 0]])
    signature.require_real_ends(make_feed(signature, 4, 40, PADDINGS).arrays)
    signature.require_real_ends({"input_ids": np.array([[5, 5, 5, 5, 0]]), "attention_mask": mask})
    with pytest.raises(BertfuseError, match="pad with the id 0"):
        signature.require_real_ends({"input_ids": np.array([[5, 5, 0, 0, 5]]), "attention_mask": mask})


OPSET_23 = """
    <ir_version: 10, opset_import: ["": 23]>
    model (int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, s, 24] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[2] middle = {{1, 2}}, int64[4] by_head = {{0, 0, -1, 8}},
     int64[3] merged = {{0, 0, -1}}> {{
        x = Gather(words, input_ids)
        normal = RMSNormalization(x, gamma)
        sizes = Shape(input_ids)
        length = Gather(sizes, one)
        counted = Range(zero, length, one)
        positions = Expand(counted, sizes)
        {parts}
        real = Cast<to=9>(attention_mask)
        keys = Unsqueeze(real, middle)
        queries = Unsqueeze(counted, last)
        any_query = GreaterOrEqual(queries, zero)
        seen = And(keys, any_query)
        context = Attention<q_num_heads=4, kv_num_heads=2, is_causal={causal}>(q_turned, k_turned, v, seen)
        out = MatMul(context, out_weights)
        y = Add(x, out)
    }}"""
PART_23 = """
    {0} = MatMul(normal, {0}_weights)
    {0}_heads = Reshape({0}, by_head)
    {0}_normal = RMSNormalization({0}_heads, {0}_gamma)
    {0}_merged = Reshape({0}_normal, merged)
    {0}_turned = RotaryEmbedding<num_heads={1}, interleaved={2}, rotary_embedding_dim={3}>
        ({0}_merged, cos, sin, positions)
"""


@pytest.mark.parametrize(("interleaved", "turned", "causal"), [(0, 8, 1), (1, 4, 0)])
def test_ops_of_opset_23_fuse_fully(interleaved, turned, causal, tmp_path):
    parts = "".join(PART_23.format(name, heads, interleaved, turned) for name, heads in (("q", 4), ("k", 2)))
    parts += "v = MatMul(normal, v_weights)\n last = Constant<value_ints=[1]>()"
    proto, generator = onnx.parser.parse_model(OPSET_23.format(parts=parts, causal=causal)), np.random.default_rng(0)
    shapes = {"words": (WORDS, 24), "gamma": 24, "q_gamma": 8, "k_gamma": 8, "out_weights": (32, 24)}
    shapes |= {"q_weights": (24, 32), "k_weights": (24, 16), "v_weights": (24, 16)}
    weights = {name: generator.normal(size=shape) / 2 for name, shape in shapes.items()}
    angles = np.arange(160)[:, None] * generator.random(turned // 2)
    for name, values in {**weights, "cos": np.cos(angles), "sin": np.sin(angles)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(proto, path := tmp_path / "model.onnx")
    model = fused_file(path)
    assert (longest_sequence(model.graph), standard_nodes(model)) == (160, {})

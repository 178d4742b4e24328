"""What only looks like padding, a pooling or an activation on small inputs keeps its own answers."""

import functools
import random
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.passes.fusion import fuse_model, record_of
from pipeline.passes.io import cpu
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.graph import longest_sequence
from tests import spellings
from tests.graphs import Builder
from tests.spellings import LONGEST, WIDTH, WORDS, additive_mask, masked_mean, window

SIZES = ((1, 1), (3, 7), (2, 23), (2, 64), (60, 5), (2, LONGEST))


class Steered(nn.Module):
    """The encoder with a third input. `parts` gives its choices from the ids and that input."""

    def __init__(self, parts, longest=LONGEST):
        super().__init__()
        self.encoder, self.parts = spellings.Encoder(), parts
        self.encoder.positions = nn.Embedding(longest, WIDTH)

    def forward(self, ids, mask, extra):
        self.encoder.choices = self.parts(ids, extra)
        return self.encoder(ids, mask)


def inputs_at(batch, length, extra_values, seed=0):
    """Rows are ragged, and the first has the same value of `extra` throughout."""
    generator = np.random.default_rng(seed)
    mask = np.arange(length) < np.append(length, generator.integers(1, length + 1, batch - 1))[:, None]
    ids, extra = generator.integers(1, WORDS, (batch, length)), generator.choice(extra_values, (batch, length))
    ids[1:, 1::3], extra[0], extra[1:, 0] = 0, extra_values[0], extra_values[-1]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "extra": extra}


def fused_alike(path, parts, sizes=SIZES, extra_values=(1, 0, 2), longest=LONGEST):
    """Exports and fuses the model, requires the same outputs, and returns the fused model."""
    example = inputs_at(2, 9, extra_values)
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    with warnings.catch_warnings(action="ignore"):
        module, tensors = Steered(parts, longest).eval(), tuple(map(torch.tensor, example.values()))
        torch.onnx.export(module, tensors, path, input_names=[*example], dynamic_axes=axes, dynamo=False)
    fuse_model(model := read_model(path))
    before, after = cpu.open_session(path), cpu.open_session(model)
    for size in sizes:
        inputs = inputs_at(*size, extra_values)
        expected, actual = cpu.run_checked(before, inputs), cpu.run_checked(after, inputs)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=f"at {size}")
    return model


def counts(model):
    return Counter(node.op for node in model.graph.nodes)


def rows(ids):
    return torch.arange(ids.shape[0])[:, None]


def positions(ids):
    return torch.arange(ids.shape[1])[None]


def masked_max(x, mask, fill=-1e9):
    return x.masked_fill(mask[..., None] == 0, fill).max(1).values


def last_real(x, mask):
    return x[torch.arange(x.shape[0]), (positions(x) * mask).argmax(-1)]


def clamped_mean(x, mask, **bounds):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).float().clamp(**bounds)


ODD_HEADS = {
    "weights from the ids": lambda x, mask, ids, extra: masked_mean(x, (ids != 0) * (1 + (ids > 40))),
    "weights as an input": lambda x, mask, ids, extra: masked_mean(x, extra),
    "index from the ids": lambda x, mask, ids, extra: last_real(x, (ids != 0) * (1 + (ids > 40))),
    "max over a segment that may be empty": lambda x, mask, ids, extra: masked_max(x, (extra == 2).long()),
    "weak fill": lambda x, mask, ids, extra: masked_max(x, mask, -2.1),
    "count with a ceiling": lambda x, mask, ids, extra: clamped_mean(x, mask, min=1e-9, max=50),
    "count with a floor": lambda x, mask, ids, extra: clamped_mean(x, mask, min=2),
    "one odd count": lambda x, mask, ids, extra: masked_mean(x, mask) * (1 + (mask.sum(1, keepdim=True) == 23)),
    "zeroed under left padding": lambda x, mask, ids, extra: last_real(x, mask) * mask[:, :1],
    "zeroed for one count": lambda x, mask, ids, extra: last_real(x, mask) * (mask.sum(1, keepdim=True) != 23),
    "zeroed past a count": lambda x, mask, ids, extra: last_real(x, mask) * (mask.sum(1, keepdim=True) < 50),
    "zeroed by another input": lambda x, mask, ids, extra: last_real(x, mask) * (extra != 2).any(1, keepdim=True),
    "first tokens only": lambda x, mask, ids, extra: masked_mean(x[:, :70], mask[:, :70]),
    "first rows only": lambda x, mask, ids, extra: x[:32, 0],
    "later rows doubled": lambda x, mask, ids, extra: masked_mean(x, mask) * (1 + (rows(ids) > 30)),
}


@pytest.mark.parametrize("head", ODD_HEADS.values(), ids=ODD_HEADS)
def test_odd_head_keeps_its_outputs(head, tmp_path):
    model = fused_alike(tmp_path / "model.onnx", lambda ids, extra: {"head": lambda x, m: head(x, m, ids, extra)})
    assert counts(model)["QKVToContext"] == 1


@pytest.mark.parametrize("picks", [lambda ids, extra: ids != 0, lambda ids, extra: (extra == 2).long()])
def test_mean_over_tokens_that_a_comparison_picks_is_fused(picks, tmp_path):
    model = fused_alike(tmp_path / "model.onnx", lambda *both: {"head": lambda x, _: masked_mean(x, picks(*both))})
    assert counts(model)["Pool"] == 1


@pytest.mark.parametrize("pool", [last_real, masked_max])
@pytest.mark.parametrize(
    "has_token",
    [lambda mask: mask.max(1, keepdim=True).values, lambda mask: mask.gather(1, mask.argmax(1, keepdim=True))],
    ids=["maximum", "gather"],
)
def test_pooling_that_zeroes_empty_rows_is_one_node(pool, has_token, tmp_path):
    model = fused_alike(tmp_path / "model.onnx", lambda *_: {"head": lambda x, mask: pool(x, mask) * has_token(mask)})
    assert counts(model)["Pool"] == 1
    assert not counts(model)["Mul"]


def hiding(hidden):
    """Padding, and the keys that `hidden` marks."""
    return lambda s, ids, mask: s.masked_fill(((mask == 0) | hidden)[:, None, None], -1e9)


def length_of(ids):
    return torch._shape_as_tensor(ids)[1]


ODD_ATTENTION = {
    "weights from the ids": lambda ids, extra: {
        "mask": lambda s, *_: s + ((ids != 0) * (1 + (ids > 40))).float().log()[:, None, None]
    },
    "weights as an input": lambda ids, extra: {"mask": lambda s, *_: s + extra.float().log()[:, None, None]},
    "one segment of three": lambda ids, extra: {
        "mask": lambda s, *_: s.masked_fill((extra[:, None, None] + 1) % 2 == 1, -1e9)
    },
    "later rows": lambda ids, extra: {"mask": hiding((rows(ids) > 30) & (positions(ids) == 1))},
    "large batches": lambda ids, extra: {"mask": hiding((torch._shape_as_tensor(ids)[0] > 8) & (positions(ids) == 1))},
    "one length": lambda ids, extra: {"mask": hiding((length_of(ids) == 64) & (positions(ids) == 1))},
    "short inputs": lambda ids, extra: {"scale": lambda s: s / torch.where(length_of(ids) < 6, 2.0, 4.0)},
    "one count": lambda ids, extra: {
        "mask": lambda s, ids, m: hiding((m.sum(1, keepdim=True) == 23) & (positions(ids) == 1))(s, ids, m)
    },
    "window after the softmax": lambda ids, extra: {
        "shares": lambda s: torch.where((positions(ids) - positions(ids).T).abs() > 20, 0.0, s.softmax(-1))
    },
    "heads scaled in later rows": lambda ids, extra: {
        "split": lambda t: t.unflatten(-1, (2, 16)).transpose(1, 2) * (1 + (rows(ids) > 30))[..., None, None]
    },
}


@pytest.mark.parametrize("parts", ODD_ATTENTION.values(), ids=ODD_ATTENTION)
def test_odd_attention_is_left_with_a_reason(parts, tmp_path):
    model = fused_alike(tmp_path / "model.onnx", parts)
    assert [each["op"] for each in record_of(model)["leftovers"]] == ["Softmax"]


@pytest.mark.parametrize("mask", [additive_mask(-1e4), lambda s, ids, m: s + (1 - m[:, None, None].float()) * -1e4])
def test_padding_mask_needs_no_particular_name(mask, tmp_path):
    def parts(ids, extra):
        return {"mask": lambda s, *_: mask(s, ids, extra), "head": lambda x, _: masked_mean(x, extra)}

    model = fused_alike(tmp_path / "model.onnx", parts, extra_values=(1, 0, 1))
    assert counts(model) == {"EmbLayerNorm": 1, "QKVToContext": 1, "SkipLayerNorm": 2, "FC": 4, "Pool": 1}


def no_positions(table, length):
    return table.weight[:1].sin()


@pytest.mark.parametrize("reach", [4100, 20_000, 10**6])
def test_wide_window_is_not_padding_in_a_model_of_any_length(reach, tmp_path):
    sizes = [(1, 4200)] if reach < 4200 else SIZES
    model = fused_alike(tmp_path / "model.onnx", lambda *_: {"mask": window(reach), "positions": no_positions}, sizes)
    assert longest_sequence(model.graph) is None
    assert not counts(model)["QKVToContext"]
    assert any("no longest length" in each["reason"] for each in record_of(model)["leftovers"])


def test_bias_by_distance_limits_a_model_without_a_position_table():
    builder = Builder()
    model = builder.model(
        y=builder.layer(builder.input("x", np.float32, 32), 2, None, relative_bias=builder.weight(2, 99))
    )
    assert longest_sequence(model.graph) == 50


def test_mask_for_each_query_fuses_at_any_length_without_being_built(tmp_path, monkeypatch):
    def square(s, ids, mask):
        return s + torch.where((positions(ids).T >= 0) & (mask[:, None, None] != 0), 0.0, -1e9)

    monkeypatch.setattr("pipeline.passes.probing.probe.MAX_BYTES", 2**20)
    model = fused_alike(tmp_path / "model.onnx", lambda *_: {"mask": square}, longest=8194)
    assert (counts(model)["QKVToContext"], longest_sequence(model.graph)) == (1, 8194)


def counted_ids(ids, skipped):
    counts = functools.reduce(torch.logical_and, [ids != each for each in skipped]).long()
    return counts.cumsum(1) * counts + skipped[0]


@pytest.mark.parametrize(("skipped", "nodes"), [((1,), 0), ((1, 77), 1)])
def test_positions_that_skip_a_second_id_are_not_robertas(skipped, nodes, tmp_path):
    def parts(ids, extra):
        return {"positions": lambda table, _: table(counted_ids(ids, skipped))}

    assert counts(fused_alike(tmp_path / "model.onnx", parts, [(50, 20)], longest=24))["CumSum"] == nodes


def test_token_types_are_not_taken_for_positions(tmp_path):
    model = fused_alike(tmp_path / "model.onnx", lambda _, extra: {"positions": lambda t, _: t(extra)}, longest=3)
    assert longest_sequence(model.graph) is None


def test_what_is_appended_only_to_long_inputs_stays(tmp_path):
    model = fused_alike(tmp_path / "model.onnx", lambda *_: {"head": lambda x, _: torch.cat([x, x[:, 50:]], 1)})
    assert counts(model)["Concat"] == 1


ODD_ACTIVATIONS = {
    "clip past FP16": lambda x: -torch.maximum(-x.relu(), torch.tensor(-1e5)),
    "spike": lambda x: x.relu() + (x - 15).relu() - 2 * (x - 16).relu() + (x - 17).relu(),
    "soft cap": lambda x: 1e8 * (functional.gelu(x) / 1e8).tanh(),
    "smooth spike": lambda x: x.tanh() + (99 * (x - 20)).sigmoid() - (99 * (x - 21)).sigmoid(),
}


@pytest.mark.parametrize("activation", ODD_ACTIVATIONS.values(), ids=ODD_ACTIVATIONS)
def test_activation_that_differs_far_out_is_kept(activation, tmp_path):
    linear, path = nn.Linear(1, 1), tmp_path / "model.onnx"
    linear.weight.data[:], linear.bias.data[:] = 1, 0
    x = torch.tensor([-1e9, -3, 0.5, 15.5, 16, 20.5, 2e5, 1e9])[:, None]
    module = type("Module", (nn.Module,), {"forward": lambda self, x: activation(self.linear(x))})()
    module.linear = linear
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, x, path, input_names=["x"], dynamo=False)
    fuse_model(model := read_model(path))
    (actual,), (expected,) = (cpu.open_session(each).run(None, {"x": x.numpy()}) for each in (model, path))
    assert counts(model)["FC"] == 1
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def random_weights(chance, ids, mask, extra):
    """One integer for each token. The first token's is at least 1."""
    bound = chance.choice([2, 15, 50])
    factors = [
        mask, mask, (ids != 0).long(), 1 + (ids > bound), extra, (extra != 0).long(), ids.clamp(max=2),
        (positions(ids) < bound).long(), 1 + (rows(ids) > bound), (mask.cumsum(1) <= bound).long(),
        1 + (length_of(ids) == 64), 1 + (mask.sum(1, keepdim=True) > bound),
    ]  # fmt: skip
    return functools.reduce(torch.mul, chance.sample(factors, chance.choice([1, 1, 2])), torch.ones_like(ids))


@pytest.mark.parametrize("seed", range(30))
def test_random_masks_and_heads_keep_their_outputs(seed, tmp_path):
    def parts(ids, extra):
        chance = random.Random(seed)
        pool = chance.choice([masked_mean, masked_max, last_real, functools.partial(clamped_mean, min=1)])
        hide = chance.choice([additive_mask(-1e4), lambda s, ids, w: s + w[:, None, None].float().log()])
        return {
            "mask": lambda s, ids, mask: hide(s, ids, random_weights(chance, ids, mask, extra)),
            "head": lambda x, mask: pool(x, random_weights(chance, ids, mask, extra)),
        }

    assert counts(fused_alike(tmp_path / "model.onnx", parts))["SkipLayerNorm"] == 2

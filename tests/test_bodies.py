"""The ops' ONNX bodies, which every other test trusts, against plain NumPy in the models' own layouts."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from pipeline.artifact.inspection import describe
from pipeline.passes import lowering
from pipeline.passes.fusions.names import assign_names
from pipeline.passes.io.reading import read_model
from pipeline.passes.io.writing import model_bytes
from pipeline.passes.ir.graph import longest_sequence
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.ops import attention, gates, stored
from tests.graphs import FAMILIES, Builder, assert_close, encoder, family, feeds_for, reference

FEEDS = feeds_for(["111111100", "000001111", "101100101"])
MASK = FEEDS["attention_mask"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rms(x):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)


def result_of(b, node, shape, **feeds):
    return reference(b.model(y=b.add(node, *shape)), feeds)["y"]


def attended(scores, values, seen):
    shares = np.exp(scores - scores.max(-1, keepdims=True)) * seen
    mixed = shares / np.maximum(shares.sum(-1, keepdims=True), 1e-30) @ values
    return mixed.transpose(0, 2, 1, 3).reshape(*MASK.shape, -1)


@pytest.mark.parametrize(("kv_heads", "back", "ahead"), [(4, -1, -1), (2, -1, 0), (1, 2, 1)])
def test_grouped_heads_with_norm_rotary_and_reach(kv_heads, back, ahead):
    b, order = Builder(), attention.halves_as_pairs(8)
    q, k, v = (normal(3, 9, count, 8, seed=seed) for seed, count in enumerate((4, kv_heads, kv_heads)))
    gammas, angles = 1 + normal(2, 8) / 4, np.arange(12)[:, None] * 0.3 ** np.arange(4)
    columns = [part.reshape(27, -1).T for part in (q[..., order], k[..., order], v)]
    qkv = attention.projection_rows(*columns, 8).T.reshape(3, 9, -1)
    node = ops.QKVToContext(
        qkv=b.input("qkv", np.float32, qkv.shape[-1]),
        mask=b.input("mask"),
        query_gamma=b.constant(gammas[0, order]),
        key_gamma=b.constant(gammas[1, order]),
        rotary=b.constant(attention.rotary_table(np.cos(angles), np.sin(angles))),
        **{"num_heads": 4, "num_kv_heads": kv_heads, "reach_back": back, "reach_ahead": ahead},
        **{"scale": 0.3, "head_epsilon": 1e-6},
    )

    def rotated(x):
        both = np.tile(angles[:9], 2)
        return x * np.cos(both) + np.concatenate([-x[..., 4:], x[..., :4]], -1) * np.sin(both)

    q, k, v = (part.repeat(4 // part.shape[2], 2).transpose(0, 2, 1, 3) for part in (q, k, v))
    scores = 0.3 * rotated(rms(q) * gammas[0]) @ rotated(rms(k) * gammas[1]).swapaxes(2, 3)
    distance = np.arange(9) - np.arange(9)[:, None]
    seen = MASK[:, None, None] * ((back < 0) | (distance >= -back)) * ((ahead < 0) | (distance <= ahead))
    found = result_of(b, node, (None, None, 32), qkv=qkv, mask=MASK)
    np.testing.assert_allclose(found, attended(scores, v, seen), atol=1e-5)


def test_position_terms():
    b, qkv = Builder(), normal(3, 9, 2, 3, 8)
    terms = b.position_terms(2, 8, longest=11)
    node = ops.QKVToContext(qkv=b.input("qkv", np.float32, 48), mask=b.input("mask"), num_heads=2, scale=0.2, **terms)
    q, k, v = qkv.transpose(3, 0, 2, 1, 4)
    bucket = terms["distance_buckets"].values[10 + np.arange(9) - np.arange(9)[:, None]]
    scores = q @ k.swapaxes(2, 3) + np.einsum("bhqd,hqkd->bhqk", q, terms["position_keys"].values[:, bucket])
    scores += np.einsum("bhkd,hqkd->bhqk", k, terms["position_queries"].values[:, bucket])
    found = result_of(b, node, (None, None, 16), qkv=qkv.reshape(3, 9, 48), mask=MASK)
    np.testing.assert_allclose(found, attended(0.2 * scores, v, MASK[:, None, None]), atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "function"),
    [("silu", lambda x: x / (1 + np.exp(-x))), ("log1p_relu", lambda x: np.log1p(x.clip(0)))],
)
def test_gate_after_an_rms_norm(activation, function):
    b, x, kernels, biases = Builder(), normal(2, 3, 5) + 1, normal(2, 24, 5), normal(2, 24)
    norm = b.normalised(b.input("x", np.float32, 5), "rms")
    weights = {"kernel": b.constant(gates.gated_rows(*kernels)), "bias": b.constant(gates.gated_rows(*biases))}
    gamma, beta = (tensor.values for tensor in norm.inputs[0].inputs[1:])
    gate, value = ((rms(x) * gamma + beta) @ kernel.T + bias for kernel, bias in zip(kernels, biases, strict=True))
    found = result_of(b, ops.FC(x=norm, **weights, activation=activation, gated=1), (None, None, 24), x=x)
    np.testing.assert_allclose(found, function(gate) * value, atol=2e-5)


@pytest.mark.parametrize(("mode", "positions"), [("last", [3, 3, 3, 3]), ("last_word", [1, 3, 2, 0])])
def test_chosen_token(mode, positions):
    b, feeds = Builder(), {"x": normal(4, 4, 5)}
    if mode == "last_word":
        feeds["ids"] = np.array([[1, 2, 7, 7], [7, 7, 0, 3], [1, 7, 2, 7], [7, 7, 7, 7]])
    ids = b.input("ids") if "ids" in feeds else None
    node = ops.Pool(x=b.input("x", np.float32, 5), input_ids=ids, mode=mode, padding_id=7)
    np.testing.assert_array_equal(result_of(b, node, (None, 5), **feeds), feeds["x"][range(4), positions])


def test_scaled_embeddings_with_no_norm():
    b = Builder()
    model = b.model(y=b.words(8, word_scale=3.0))
    table = model.graph.nodes[0].inputs[1].values
    np.testing.assert_array_equal(
        reference(model, {"input_ids": FEEDS["input_ids"]})["y"], 3 * table[FEEDS["input_ids"]]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_named_stored_and_lowered(name, tmp_path):
    model = family(name, longest=40)
    wanted = reference(model, FEEDS)
    assign_names(model.graph, Ledger())
    (path := tmp_path / "fused.onnx").write_bytes(model_bytes(model))
    model = read_model(path)
    weights = [name for name, tensor in model.graph.tensors().items() if isinstance(tensor, gs.Constant)]
    assert {"l1_attention_self_qkv_kernel", "l1_intermediate_dense_kernel", "l1_output_dense_bias"} <= set(weights)
    assert sum("rotary" in each or "buckets" in each for each in weights) == (name != "megatron")
    assert longest_sequence(model.graph) == 40
    assert max(map(stored.format_of, model.graph.nodes)) == 2
    lowered = lowering.lower(model, FLOAT32)
    assert lowered.notes == []
    assert all(map(ops.is_plugin, lowered.model.graph.nodes))
    found = reference(as_reference(lowered.model), FEEDS)
    assert_close(found["pooled"], wanted["pooled"], tolerance=1e-5)


def test_bert_needs_no_later_format():
    assert set(map(stored.format_of, encoder().graph.nodes)) == {1}


def test_inspect_describes_the_parts_before_and_after_lowering():
    model = family("gemma", heads=4, head_size=32)
    assign_names(model.graph, Ledger())
    wanted = {"hidden_size": 64, "head_size": 32, "key_value_heads": 2, "positions": "rotary", "window_reach": 3}
    wanted |= {"intermediate_size": 128, "activation": "gated gelu_tanh", "query_key_norm": True}
    for each in (model, lowering.lower(model, FLOAT32).model):
        assert wanted.items() <= describe(each)["architecture"].items()


@pytest.mark.parametrize("name", ["gemma", "deberta"])
def test_padded_heads_keep_their_norms_and_positions(name):
    model = family(name, head_size=12)
    lowered = lowering.lower(model, FLOAT32).model
    assert {attention.Attention.of(node).head_size for node in lowered.graph.nodes if ops.of(node).attends} == {16}
    assert_close(reference(as_reference(lowered), FEEDS)["hidden"], reference(model, FEEDS)["hidden"], MASK, 1e-5)

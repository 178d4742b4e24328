"""How pre-norm models are lowered: which kernels they take, how the residual stream is held, and 8 bits."""

from collections import Counter

import numpy as np
import pytest

from pipeline.passes import lowering
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.dtypes import FLOAT16, FLOAT32
from pipeline.plugins.launches import plan_of
from pipeline.validation import layers
from pipeline.validation.feeds import Feed
from tests.graphs import Builder, assert_close, feeds_for, lowered_for, pre_norm, reference

FEEDS = feeds_for(["111111100", "000001111", "101100101"])


def lowered(model, dtype=FLOAT32):
    """It must give the model's answers, on packed tokens and with no standard node."""
    result = lowering.lower(model, dtype)
    assert result.notes == []
    assert all(map(ops.is_plugin, result.model.graph.nodes))
    found = reference(as_reference(result.model), FEEDS)
    for name, wanted in reference(model, FEEDS).items():
        assert_close(found[name], wanted, FEEDS["attention_mask"], 1e-5 if dtype == FLOAT32 else 4e-3)
    return result.model


def kinds(model):
    return [node.op for node in model.graph.nodes]


def sums(model):
    return [node for node in ops.plugins_in(model.graph) if ops.of(node).writes_statistics]


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_layer_takes_as_few_nodes_as_a_post_norm_one(kind):
    model = lowered(pre_norm(kind, 3), FLOAT16)
    layer = ["FCQKVToContext", "FCSkip", "NormFC", "FCSkip"]
    assert kinds(model) == ["Pack", "Embedding", "FinishNorm", *layer * 3, "Unpack"]
    assert {node.attrs["sum_norm"] for node in sums(model)} == {kind}


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norm_after_a_block_shares_the_residuals_kernel(kind):
    layer = ["FCQKVToContext", "FC", "NormSkip", "NormFC", "FC", "NormSkip"]
    assert kinds(lowered(pre_norm(kind, both_sides=True)))[3:-1] == layer * 2


def test_stream_is_not_centred_if_any_norm_would_notice():
    model = pre_norm("layer")
    model.graph.nodes[-1].attrs["norm"] = "rms"
    model = lowered(model)
    assert {node.attrs["sum_norm"] for node in sums(model)} == {"rms"}
    assert "NormFC" not in kinds(model)


def test_layer_norm_is_not_folded_where_the_embeddings_have_a_large_mean():
    model = pre_norm("layer")
    ops.operands(model.graph.nodes[0])["word_embeddings"].values[5] += 3
    assert "NormFC" not in kinds(lowered(model))


@pytest.mark.parametrize("factor", [1e-5, 3e4])
def test_norm_is_not_folded_into_weights_that_would_leave_fp16(factor):
    b = Builder()
    x = b.pre_norm_layer(b.words(64), 2, b.input("attention_mask"), "rms", gated=False)
    y = b.fc(normal := b.normalised(x, "rms"), 8, gain=8)
    for tensor in normal.inputs[0].inputs[1:]:
        tensor.values *= factor
    assert kinds(lowered(b.model(y=y)))[-3:] == ["FinishNorm", "FC", "Unpack"]


def test_stream_is_scaled_only_after_the_last_sum_that_is_an_output():
    b = Builder()
    x, mask = b.words(64, kind="layer"), b.input("attention_mask")
    early = b.pre_norm_layer(x, 2, mask, "rms", gated=False)
    model = lowered(b.model(early=early, late=b.normalised(b.pre_norm_layer(early, 2, mask, gated=False))))
    assert Counter(kinds(model))["Residual"] == len(sums(model)) == 2


@pytest.mark.parametrize("mode", ["first", "last", "last_word"])
def test_last_layer_runs_on_the_picked_token_alone(mode):
    model = lowered(pre_norm("rms", head=lambda b, x, mask: {"y": b.fc(b.chosen(x, mode, 7), 3)}))
    last = max(index for index, node in enumerate(model.graph.nodes) if ops.of(node).attends)
    assert {len(node.outputs[0].shape) for node in model.graph.nodes[last + 1 :]} == {2}
    assert len({node.attrs["sum_scale"] for node in sums(model)}) == 1


def test_two_picked_tokens_keep_the_padding():
    model = pre_norm(head=lambda b, x, mask: {mode: b.chosen(x, mode) for mode in ("first", "last")})
    assert "pick different tokens" in lowering.lower(model, FLOAT32).notes[0]


def test_maximum_over_tokens_joins_its_gemm():
    model = pre_norm(head=lambda b, x, mask: {"y": b.pool(b.fc(x, 200, "relu"), "max", mask)})
    assert kinds(lowered(model))[-2:] == ["FinishNorm", "FCMaxPool"]


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_8_bits_survive_a_token_thousands_of_times_the_others(precision):
    model, real = pre_norm("rms"), FEEDS["attention_mask"] != 0

    def loss():
        engine = lowered_for(model, precision, FEEDS)
        gemms = [node for node in ops.plugins_in(engine.graph) if ops.of(node).is_gemm]
        assert [ops.eight_bits_of(node, "x") is not None for node in gemms] == [True] * 8
        found, wanted = (reference(each, FEEDS)["hidden"][real] for each in (as_reference(engine), model))
        return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)

    usual = loss()
    ops.operands(model.graph.nodes[0])["word_embeddings"].values[FEEDS["input_ids"][0, 0], 3] = 3e4
    assert loss() < 1.5 * usual < 0.2


def test_gemms_for_sm_90_scale_the_stream_and_do_not_normalise_it():
    first, second = (
        plan_of(node, Architecture.named("sm_90"), 1, 64).launches[0].arguments["GEMM"].epilogue
        for node in sums(lowered(pre_norm("rms", 1), FLOAT16))
    )
    assert first.sum_scale == second.sum_scale == first.skip_scale < second.skip_scale == 1
    assert (second.adds_skip, second.normalizes, second.centres) == (True, None, False)


@pytest.mark.parametrize(("kind", "both_sides"), [("layer", False), ("rms", False), ("rms", True)])
def test_layer_by_layer_check_undoes_the_scale_and_finds_a_wrong_layer(kind, both_sides):
    model = pre_norm(kind, both_sides=both_sides)
    engine = as_reference(lowered(model))
    feed = Feed("some", FEEDS, FEEDS["attention_mask"] != 0)

    def faults():
        verdicts = list(layers.by_layer(engine, layers.on_cpu, model, feed, 0.9999))
        assert {node.name for node in sums(engine)} <= {verdict.output for verdict in verdicts}
        return [verdict.output for verdict in verdicts if verdict.fault]

    assert faults() == []
    wrong = sums(engine)[1]
    shift = ops.operands(wrong)["beta" if both_sides else "bias"]
    shift.values = shift.values + np.arange(64, dtype=np.float32)
    assert faults()[0] == wrong.name

"""Ops describe themselves: a new one needs no change to a pass, and stored ones are upgraded on reading."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from pipeline.calibration.calibration_cache import digest_of
from pipeline.passes import lowering
from pipeline.passes.io.reading import read_model
from pipeline.passes.io.writing import model_bytes
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.constants import LAYOUT_HEADER
from pipeline.plugins.dtypes import FLOAT8, FLOAT16, FLOAT32, dtype_of
from pipeline.plugins.launches import plan_of, tokens
from pipeline.plugins.ops.traits import Attribute, Holds, Op, Reads, holding
from pipeline.plugins.plan import Expr, Launch
from tests.graphs import Builder, assert_close, encoder, feeds_for, lowered_for, reference

FEEDS = feeds_for(["11100", "00111", "10101"])


def declare_blend(monkeypatch, reads=Reads.OWN_TOKEN):
    """An op whose data and weights have roles that no pass has heard of."""

    def launch(call):
        arguments = {**call.buffers("left", "right", "shares", "layout"), "y": call.y}
        return [Launch("blend.blend", call.y.rows, {**arguments, "y_scale": call.scale_for(call.y)})]

    blend = Op(
        "Blend",
        [
            *holding(Holds.DATA, "left right"),
            *holding(Holds.WEIGHTS, "shares y_scale? y_scale_zero_point?"),
            *holding(Holds.LAYOUT, "layout?"),
        ],
        body=lambda has, attributes: "part = Mul(right, shares)\n y = Add(left, part)",
        launch="tokens.blend",
        reads=reads,
    )
    monkeypatch.setitem(ops.OPS, blend.name, blend)
    monkeypatch.setattr(tokens, "blend", launch, raising=False)
    return blend


def with_blend(blend, first_token=False):
    b = Builder()
    x, mask = b.embedding(64), b.input("attention_mask")
    x = b.layer(x, 2, mask)
    blended = b.add(blend(left=b.fc(x, 96, "gelu"), right=b.fc(x, 96), shares=b.weight(96)), None, None, 96)
    x = b.add(ops.SkipLayerNorm(x=b.fc(blended, 64), skip=x, **b.norm(64)), None, None, 64)
    return b.model(y=b.pool(x, "first") if first_token else x)


def only_node(model, name):
    (node,) = (node for node in model.graph.nodes if node.op == name)
    return node


def assert_same_answers(lowered, model, real=None):
    assert_close(reference(as_reference(lowered), FEEDS)["y"], reference(model, FEEDS)["y"], real)


def test_new_token_wise_op_is_packed_narrowed_and_planned(monkeypatch):
    model = with_blend(declare_blend(monkeypatch))
    lowered = lowering.lower(model, FLOAT16)
    assert lowered.notes == []
    assert all(map(ops.is_plugin, lowered.model.graph.nodes))
    node = only_node(lowered.model, "Blend")
    assert ops.operands(node)["layout"] is ops.layout_of(lowered.model.graph)
    assert [dtype_of(tensor) for tensor in (*node.inputs[:3], *node.outputs)] == [FLOAT16, FLOAT16, FLOAT32, FLOAT16]
    assert_same_answers(lowered.model, model, FEEDS["attention_mask"])

    plan = plan_of(node, Architecture.named("sm_90"), 8, 128)
    shapes = [
        tuple(Expr.of(size).evaluate([(3, 5, 96)]) for size in buffer.shape) for buffer in (*plan.inputs, plan.output)
    ]
    assert shapes == [(3, 5, 96), (3, 5, 96), (96,), (3 + 2, 2 * 5 + LAYOUT_HEADER), (3, 5, 96)]
    assert [(launch.kernel, launch.grid.evaluate(shapes)) for launch in plan.launches] == [("blend.blend", 15)]


def test_new_op_writes_8_bits_for_the_gemm_after_it(monkeypatch):
    node = only_node(lowered_for(with_blend(declare_blend(monkeypatch)), "fp8", FEEDS), "Blend")
    assert ops.eight_bits_of(node.o(), "x") == FLOAT8
    (launch,) = plan_of(node, Architecture.named("sm_90"), 8, 128).launches
    assert launch.arguments["y"].dtype == FLOAT8
    assert launch.arguments["y_scale"].shape == (1,)


def test_new_token_wise_op_runs_on_the_first_token_alone_under_a_classifier(monkeypatch):
    model = with_blend(declare_blend(monkeypatch), first_token=True)
    lowered = lowering.lower(model, FLOAT16).model
    assert len(only_node(lowered, "Blend").outputs[0].shape) == 2
    assert_same_answers(lowered, model)


def test_new_op_that_reads_other_tokens_is_neither_packed_nor_pruned(monkeypatch):
    lowered = lowering.lower(with_blend(declare_blend(monkeypatch, Reads.UNMASKED_TOKENS), first_token=True), FLOAT16)
    assert "reads padded positions" in lowered.notes[0]
    assert len(only_node(lowered.model, "Blend").outputs[0].shape) == 3


def test_weights_are_not_centred_for_a_norm_that_keeps_the_mean():
    model = encoder()
    first, _ = (node for node in model.graph.nodes if ops.is_plugin(node, ops.SkipLayerNorm))
    first.attrs["norm"] = "rms"
    found = [(node.op, node.attrs.get("norm")) for node in lowering.restructure(model).model.graph.nodes]
    assert "FCSkip" not in dict(found)


@pytest.mark.parametrize(
    ("op", "name"), [(op, name) for op in ops.OPS.values() for name, each in op.attributes.items() if each.choices]
)
def test_unknown_choice_is_an_error_in_the_node_and_in_its_body(op, name):
    operands = {each.role: gs.Variable(each.role) for each in op.operands if not each.optional}
    with pytest.raises(ValueError, match=f"{op.name} has no {name} 'swish'"):
        op(**operands, **{name: "swish"})
    with pytest.raises(ValueError, match=f"{op.name} has no {name} 'swish'"):
        op.function({**op(**operands).attrs, name: "swish"}, ops.OLDEST_OPSET)


def test_attribute_added_later_keeps_stored_files_readable_and_digests_equal(monkeypatch, tmp_path):
    (path := tmp_path / "fused.onnx").write_bytes(model_bytes(encoder()))
    digest = digest_of(read_model(path))
    monkeypatch.setitem(ops.QKVToContext.attributes, "window", Attribute(0, added_later=True))
    attention = only_node(model := read_model(path), "QKVToContext")
    assert attention.attrs["window"] == 0
    assert digest_of(model) == digest
    attention.attrs["window"] = 64
    assert digest_of(model) != digest


def test_default_that_a_file_would_round_is_refused():
    assert Attribute(float(np.float32(0.1)), added_later=True)
    with pytest.raises(TypeError, match="another number"):
        Attribute(0.1, added_later=True)

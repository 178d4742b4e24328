"""Fusion finds each spelling, declines what only looks like one, and never changes the outputs."""

import json
import math
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from onnxruntime import quantization
from torch.nn import functional

from pipeline import BertfuseError
from pipeline.passes.io import cpu
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import constants
from pipeline.plugins import ops
from pipeline.settings import Settings
from pipeline.stages.fuse import fuse
from tests import models, spellings
from tests.graphs import feeds_for
from tests.spellings import HEADS, LONGEST, SIZE, WIDTH, additive_mask, masked_mean, window

FULLY_FUSED = {"EmbLayerNorm": 1, "QKVToContext": 1, "SkipLayerNorm": 2, "FC": 4}


def fused(path, length=LONGEST, tolerance=1e-4):
    """Fuses the file, checks that the result is valid and computes the same, and returns it with its report."""
    output = path.with_name("fused.onnx")
    fuse(path, output, Settings())
    onnx.checker.check_model(output, full_check=True)
    before, after = cpu.open_session(path), cpu.open_session(output)
    for masks in (["11100", "00111", "10101"], ["1"], [np.arange(length) % 3 != 1]):
        feeds = feeds_for(masks)
        feeds["token_type_ids"] = feeds["input_ids"] % 2
        wanted, found = cpu.run_checked(before, feeds), cpu.run_checked(after, feeds)
        assert list(found) == list(wanted)
        for name in wanted:
            np.testing.assert_allclose(found[name], wanted[name], rtol=0, atol=tolerance, strict=True)
    return read_model(output).graph, json.loads(output.with_suffix(".report.json").read_text())


def weights_of(graph):
    return {tensor.name: tensor.values for tensor in constants(graph)}


def node_named(graph, name):
    return next(node for node in graph.nodes if node.name == name)


def keras_norm(norm, a, b):
    centred = (x := a + b) - x.mean(-1, keepdim=True)
    variance = (centred * centred).mean(-1, keepdim=True) - centred.mean(-1, keepdim=True) ** 2
    return centred * ((torch.maximum(variance, torch.tensor(0.0)) + 1e-12).rsqrt() * norm.weight) + norm.bias


def keras_ids(ids):
    negative = ids.float() < 0
    return negative.long() * (ids + spellings.WORDS) + ids * (~negative).long()


SPELLINGS = {
    "rows flattened for Gemm": {"flat": True, "project": lambda layer, x: layer(x.reshape(-1, WIDTH))},
    "Keras": {
        "ids": keras_ids,
        "norm": keras_norm,
        "project": lambda layer, x: (x @ layer.weight.T).view(*x.shape[:2], HEADS, SIZE) + layer.bias.view(HEADS, SIZE),
    },
    "plain": {},
    "opset 11": {"opset": 11},
    "opset 20": {"opset": 20},
    "lowest fill": {"mask": additive_mask(torch.finfo(torch.float32).min)},
    "infinite fill": {"mask": additive_mask(-math.inf)},
    "masked_fill": {"mask": lambda s, ids, mask: s.masked_fill(mask[:, None, None] == 0, -1e9)},
    "mask before scale": {"scale": lambda s: s, "mask": lambda s, ids, m: (s + (m[:, None, None] - 1) * 1e9) / 4},
    "one projection": {"merged": True},
    "batched heads": {"bmm": True},
    "softmax written out": {"shares": lambda s: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True)},
    "no biases": {"bias": False},
    "sliced positions": {"positions": lambda table, n: table.weight[:n]},
    "interleaved heads": {"split": lambda t: t.unflatten(-1, (SIZE, HEADS)).permute(0, 3, 1, 2)},
    "window wider than the model": {"mask": window(LONGEST)},
    "window seen only at full length": {"mask": window(LONGEST - 2)},
    "narrow window": {"mask": window(1)},
    "causal": {"mask": lambda s, ids, mask: s + torch.full((ids.shape[1], ids.shape[1]), -1e9).triu(1)},
}


@pytest.mark.parametrize("choices", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_fuse_fully(choices, tmp_path):
    graph, _ = fused(spellings.export(tmp_path / "model.onnx", **choices))
    assert Counter(node.op for node in graph.nodes) == FULLY_FUSED


def written_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-6).sqrt()


NEAR_MISSES = {
    "mask over queries": ({"mask": lambda s, ids, m: s + (m[:, None, :, None] - 1) * 1e4}, "neither a padding mask"),
    "weak mask": ({"mask": additive_mask(-5.0)}, "neither a padding mask"),
    "reversed mask": ({"mask": lambda s, ids, mask: s - mask[:, None, None] * 1e4}, "reversed"),
    "scale by length": ({"scale": lambda s: s / torch.ones_like(s[0, 0, 0]).sum().sqrt()}, "other tokens"),
    "scale by head": ({"scale": lambda s: s * torch.tensor([0.2, 0.3])[:, None, None]}, "scaled alike"),
    "bent scores": ({"scale": torch.sigmoid}, "not a scaled and masked product"),
    "softmax over queries": ({"shares": lambda s: s.softmax(-2)}, "not over the keys"),
    "head mask": (
        {"shares": lambda s: s.softmax(-1) * torch.tensor([1.0, 0.0])[:, None, None]},
        "not a product with V",
    ),
    "heads merged wrongly": ({"merge": lambda c: c.permute(0, 2, 3, 1)}, "out of order"),
    "tokens mixed by the split": ({"split": lambda t: t.view(t.shape[0], HEADS, -1, SIZE)}, "plain split"),
    "attention map as output": ({"expose": "shares"}, "attention map is an output"),
    "RMS norm with no scale": (
        {"norm": lambda _, a, b: (a + b) / (((a + b) ** 2).mean(-1, keepdim=True) + 1e-6).sqrt()},
        "not a LayerNorm",
    ),
    "gamma for each token": (
        {"norm": lambda _, a, b: written_norm(a + b) * torch.linspace(1, 2, LONGEST)[: a.shape[1], None] + 0.1},
        "not a LayerNorm",
    ),
    "norm over two axes": (
        {"norm": lambda _, a, b: functional.layer_norm((a + b).unflatten(-1, (2, 16)), (2, 16)).flatten(2)},
        "more than the last axis",
    ),
}


@pytest.mark.parametrize(("choices", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_are_left_with_a_reason(choices, reason, tmp_path):
    path = spellings.export(tmp_path / "model.onnx", **choices)
    _, report = fused(path)
    (leftover,) = report["leftovers"]
    assert reason in leftover["reason"]
    assert report["plugin_nodes"]["EmbLayerNorm"] == 1
    with pytest.raises(BertfuseError, match=reason):
        fuse(path, tmp_path / "strict.onnx", Settings(strict=True))
    assert not list(tmp_path.glob("*strict*"))


@pytest.mark.parametrize("norm", [lambda norm, a, b: norm(a), lambda norm, a, b: norm(a + b[:, :1])])
def test_norm_of_something_else_than_a_residual_sum_is_fused_alone(norm, tmp_path):
    _, report = fused(spellings.export(tmp_path / "model.onnx", norm=norm))
    assert (report["plugin_nodes"]["FinishNorm"], report["plugin_nodes"]["SkipLayerNorm"]) == (1, 1)


def test_mask_worked_out_from_the_ids(tmp_path):
    path = spellings.export(
        tmp_path / "model.onnx", mask=lambda s, ids, _: additive_mask(-1e4)(s, ids, (ids != 27).long())
    )
    graph, report = fused(path)
    assert not report["leftovers"]
    assert "mask" in ops.operands(node_named(graph, "l0_attention_self"))


ACTIVATIONS = {
    "gelu": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
    "gelu_new": (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "gelu_tanh"),
    "gelu_fast": (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
    "relu": (torch.relu, "relu"),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), "none"),
    "relu6": (functional.relu6, "none"),
}


@pytest.mark.parametrize(("function", "name"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activation_and_epsilon_are_kept_exactly(function, name, tmp_path):
    graph, _ = fused(spellings.export(tmp_path / "model.onnx", opset=14, activation=function, epsilon=3e-7))
    (up,) = (node for node in graph.nodes if node.op == "FC" and node.inputs[1].shape == (64, WIDTH))
    assert up.attrs["activation"] == name
    assert node_named(graph, "l0_output_layernorm").attrs["epsilon"] == np.float32(3e-7)


HEADS_ON_TOP = {
    "first": lambda x, mask: x[:, 0],
    "mean": masked_mean,
    "max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).max(1).values,
    "mean_sqrt": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).float().sqrt(),
    None: lambda x, mask: (x * mask[..., None]).mean(1),
}


@pytest.mark.parametrize("mode", HEADS_ON_TOP)
def test_pooling_and_normalising(mode, tmp_path):
    path = spellings.export(tmp_path / "model.onnx", head=lambda x, m: functional.normalize(HEADS_ON_TOP[mode](x, m)))
    graph, report = fused(path)
    assert report["plugin_nodes"]["Normalize"] == 1
    masked_modes = [node.attrs["mode"] for node in graph.nodes if node.op == "Pool" and (mode or len(node.inputs) > 1)]
    assert masked_modes == ([mode] if mode else [])
    assert not report["standard_nodes"]


@pytest.mark.parametrize("inner", ["linear", "q", "context"])
def test_inner_tensor_as_output(inner, tmp_path):
    _, report = fused(spellings.export(tmp_path / "model.onnx", expose=inner))
    assert not report["leftovers"]


@pytest.mark.parametrize("as_output", [False, True], ids=["second reader", "output"])
def test_any_inner_tensor_may_be_wanted_elsewhere(as_output, tmp_path):
    plain = onnx.shape_inference.infer_shapes(onnx.load(spellings.export(tmp_path / "plain.onnx")))
    made = {name for node in plain.graph.node if node.op_type != "Constant" for name in node.output}
    inner = [each.name for each in plain.graph.value_info if each.type.tensor_type.elem_type == 1 and each.name in made]
    assert len(inner) > 30
    for name in inner:
        graph = gs.import_onnx(plain)
        wanted = graph.tensors()[name]
        if not as_output:
            (wanted,) = graph.layer(op="Neg", inputs=[wanted], outputs=[gs.Variable("second", np.float32)])
        graph.outputs.insert(0, wanted)
        onnx.save(gs.export_onnx(graph), tmp_path / "model.onnx")
        fused(tmp_path / "model.onnx")


def test_mask_input_for_each_query_is_not_padding(tmp_path):
    module = spellings.Encoder(mask=lambda s, ids, mask: s + (mask[:, None] - 1) * 1e4)
    example, names = (torch.ones(2, 9, dtype=torch.int64), torch.ones(2, 9, 9).long()), ["input_ids", "attention_mask"]
    axes = {"input_ids": {0: "batch", 1: "sequence"}, "attention_mask": {0: "batch", 1: "sequence", 2: "sequence"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, tmp_path / "model.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
    fuse(tmp_path / "model.onnx", tmp_path / "fused.onnx", Settings())
    assert "not one value for each token" in (tmp_path / "fused.report.json").read_text()
    feeds = {"input_ids": np.arange(5)[None], "attention_mask": np.tri(5, dtype=np.int64)[None]}
    (found,), (wanted,) = (cpu.open_session(tmp_path / name).run(None, feeds) for name in ("fused.onnx", "model.onnx"))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_weights_get_demobert_names_and_layout(bert_onnx, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(bert_onnx.read_bytes())
    graph, report = fused(path)
    weights, state = weights_of(graph), {name: t.numpy() for name, t in models.make().state_dict().items()}
    assert set(report["weights"]) == set(weights)
    for role, source in (("kernel", "weight"), ("bias", "bias")):
        parts = [state[f"encoder.layer.1.attention.self.{name}.{source}"] for name in ("query", "key", "value")]
        merged = np.stack([part.reshape(2, 32, -1) for part in parts], 1).reshape(192, -1).squeeze()
        np.testing.assert_array_equal(weights[f"l1_attention_self_qkv_{role}"], merged)
    for name, source in {
        "bert_embeddings_word_embeddings": "embeddings.word_embeddings.weight",
        "bert_embeddings_position_embeddings": "embeddings.position_embeddings.weight",
        "bert_embeddings_token_type_embeddings": "embeddings.token_type_embeddings.weight",
        "bert_embeddings_layernorm_gamma": "embeddings.LayerNorm.weight",
        "l0_attention_output_dense_kernel": "encoder.layer.0.attention.output.dense.weight",
        "l0_attention_output_layernorm_beta": "encoder.layer.0.attention.output.LayerNorm.bias",
        "l1_intermediate_dense_kernel": "encoder.layer.1.intermediate.dense.weight",
        "l1_output_dense_bias": "encoder.layer.1.output.dense.bias",
        "l1_output_layernorm_gamma": "encoder.layer.1.output.LayerNorm.weight",
        "bert_pooler_dense_kernel": "pooler.dense.weight",
    }.items():
        np.testing.assert_array_equal(weights[name], state[source])
    merged = report["weights"]["l0_attention_self_qkv_bias"]
    assert [name.split(".")[-2] for name in merged["sources"]] == ["query", "key", "value"]


def disguise(graph, chance):
    """Renames everything, swaps operands, wraps tensors in nodes that do nothing, and shuffles the order."""
    ends = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    for node in list(graph.nodes):
        if node.op in ("Add", "Mul") and chance.random() < 0.5:
            node.inputs = node.inputs[::-1]
        for index, tensor in enumerate(node.inputs):
            if tensor.name and chance.random() < 0.25:
                wrappers = [[("Identity", {})]]
                if tensor.dtype == np.float32:
                    wrappers += [[("Cast", {"to": 1})], [("Cast", {"to": 11}), ("Cast", {"to": 1})]]
                for op, attrs in chance.choice(wrappers):
                    (tensor,) = graph.layer(op=op, attrs=attrs, inputs=[tensor], outputs=["wrapped"])
                node.inputs[index] = tensor
    for thing in [*graph.nodes, *graph.tensors().values()]:
        if thing.name not in ends:
            thing.name = f"n{chance.getrandbits(60)}"
    chance.shuffle(graph.nodes)
    return graph.toposort()


@pytest.mark.parametrize("seed", range(12))
def test_disguised_export_gives_the_same_weights(seed, bert_onnx, tmp_path):
    plain = tmp_path / "plain.onnx"
    if seed % 2:
        spellings.export(plain, opset=13)
    else:
        plain.write_bytes(bert_onnx.read_bytes())
    graph = disguise(gs.import_onnx(onnx.shape_inference.infer_shapes(onnx.load(plain))), random.Random(seed))
    onnx.save(gs.export_onnx(graph), tmp_path / "disguised.onnx")
    wanted = {name: values.copy() for name, values in weights_of(fused(plain)[0]).items()}
    np.testing.assert_equal(weights_of(fused(tmp_path / "disguised.onnx")[0]), wanted)


def test_one_initializer_in_two_roles(tmp_path):
    module = spellings.Encoder()
    module.out.bias = module.norms[2].bias = module.q.bias
    weights = weights_of(fused(spellings.export(tmp_path / "model.onnx", module=module))[0])
    for name in ("l0_attention_output_dense_bias", "l0_output_layernorm_beta"):
        np.testing.assert_array_equal(weights[name], module.q.bias.detach())


def test_scalar_gamma_is_broadcast(tmp_path):
    def norm(_, a, b):
        return written_norm(a + b) * 1.5 + torch.full((1, 1, WIDTH), 0.1)

    graph, _ = fused(spellings.export(tmp_path / "model.onnx", norm=norm))
    np.testing.assert_array_equal(weights_of(graph)["l0_attention_output_layernorm_gamma"], [1.5] * WIDTH)


@pytest.mark.parametrize("opset", [13, 17])
def test_fp16_file_keeps_its_types(opset, tmp_path):
    module = spellings.Encoder(mask=lambda s, ids, mask: s + (1 - mask[:, None, None].half()) * -65504).half()
    graph, _ = fused(spellings.export(tmp_path / "model.onnx", opset, module), tolerance=1e-2)
    assert Counter(node.op for node in graph.nodes) == {**FULLY_FUSED, "Cast": 1}


def test_fused_file_again_is_unchanged(bert_onnx, tmp_path):
    fuse(bert_onnx, tmp_path / "once.onnx", Settings())
    fuse(tmp_path / "once.onnx", tmp_path / "twice.onnx", Settings())
    assert onnx.load(tmp_path / "once.onnx") == onnx.load(tmp_path / "twice.onnx")


def save_text(path, body, imports='"": 18'):
    onnx.save(
        onnx.parser.parse_model(
            f"<ir_version: 10, opset_import: [{imports}]> g (float[2] x) => (float[2] y) {{{body}}}"
        ),
        path,
    )
    return path


@pytest.mark.parametrize(
    ("body", "listed"),
    [
        ("y = com.microsoft.FastGelu(x)", "1 com.microsoft.FastGelu"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "1 DynamicQuantizeLinear"),
    ],
)
def test_optimised_graph_is_refused(body, listed, tmp_path):
    with pytest.raises(BertfuseError, match=f"{listed}.*plain export"):
        fuse(save_text(tmp_path / "model.onnx", body, '"": 14, "com.microsoft": 1'), tmp_path / "out.onnx", Settings())


def test_dynamically_quantised_model_is_refused(tmp_path):
    quantization.quantize_dynamic(spellings.export(tmp_path / "plain.onnx"), tmp_path / "model.onnx")
    with pytest.raises(BertfuseError, match=r"4 DynamicQuantizeLinear, 6 MatMulInteger.*plain export"):
        fuse(tmp_path / "model.onnx", tmp_path / "out.onnx", Settings())


def test_model_past_2_gb(tmp_path):
    model = onnx.load(spellings.export(tmp_path / "small.onnx"))
    words = next(tensor for tensor in model.graph.initializer if tensor.name == "words.weight")
    with (tmp_path / "words").open("wb") as file:  # sparse: the rows that are added are zeros
        file.write(words.raw_data)
        file.truncate(2**31 + 2**20)
    words.dims[0] = (2**31 + 2**20) // (4 * WIDTH)
    onnx.external_data_helper.set_external_data(words, "words")
    words.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    try:
        graph, _ = fused(tmp_path / "model.onnx")
        assert Counter(node.op for node in graph.nodes) == FULLY_FUSED
        assert [path.stat().st_size > 2**31 for path in tmp_path.glob("fused.onnx.*.data")] == [True]
    finally:
        shutil.rmtree(tmp_path)


def test_nothing_to_fuse_says_so(tmp_path, capsys):
    fuse(save_text(tmp_path / "model.onnx", "y = Relu(x)"), tmp_path / "out.onnx", Settings())
    assert "nothing to fuse" in capsys.readouterr().err

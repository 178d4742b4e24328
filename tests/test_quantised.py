"""Quantisation-aware models fuse fully and keep their ranges, and `validate` measures what was dropped."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import CalibrationMethod, QuantType

from pipeline import BertfuseError
from pipeline.artifact.inspection import as_text, inspect
from pipeline.artifact.saving import save_model
from pipeline.passes.io import cpu
from pipeline.passes.io.reading import read_model
from pipeline.passes.quantised import trained
from pipeline.settings import Settings
from pipeline.stages.build import build
from pipeline.stages.fuse import fuse
from pipeline.stages.validate import validate
from tests import quantised, spellings
from tests.test_fusion import node_named, weights_of

EVERY_OP = {"op_types_to_quantize": None}
OPTIONS = {
    "symmetric products": {},
    "every op, int8": EVERY_OP,
    "every op, uint8, by channel": {
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
        "per_channel": True,
    },
    "float weights, a pair for each reader": {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
    "fp8": {
        "activation_type": QuantType.QFLOAT8E4M3FN,
        "weight_type": QuantType.QFLOAT8E4M3FN,
        "calibrate_method": CalibrationMethod.Distribution,
        "op_types_to_quantize": ["MatMul", "Gemm"],
    },
}


def fused(path):
    fuse(path, output := path.with_name("fused.onnx"), Settings(strict=True))
    onnx.checker.check_model(output, full_check=True)
    assert not inspect(output)["standard_nodes"]
    return output


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_onnxruntimes_files_fuse_fully(options, bert_onnx, tmp_path):
    output = fused(quantised.by_onnxruntime(bert_onnx, tmp_path / "model.onnx", **options))
    model = read_model(output)
    assert list(trained.input_ranges(model)) == [node.name for node in model.graph.nodes if node.op == "FC"]
    report = validate(output)
    assert max(verdict.largest_difference for verdict in report.verdicts) < 1e-4
    assert max(verdict.largest_difference for verdict in report.rounded) > 1e-3


def test_range_follows_the_zero_point(bert_onnx, tmp_path):
    path = quantised.by_onnxruntime(bert_onnx, tmp_path / "model.onnx", activation_type=QuantType.QUInt8)
    gelu = next(node for node in read_model(path).graph.nodes if node.op == "Gelu")
    scale, zero = (tensor.values.item() for tensor in gelu.o().inputs[1:])
    assert 0 < zero < 64
    assert trained.input_ranges(read_model(fused(path)))["l0_output_dense"] == (-zero * scale, (255 - zero) * scale)


def test_relu_that_the_quantiser_deleted_is_kept(tmp_path):
    plain = spellings.export(tmp_path / "plain.onnx", activation=torch.relu)
    path = quantised.by_onnxruntime(plain, tmp_path / "model.onnx", ["input_ids", "attention_mask"], **EVERY_OP)
    assert "Relu" not in {node.op for node in read_model(path).graph.nodes}
    assert node_named(read_model(fused(path)).graph, "l0_intermediate_dense").attrs["activation"] == "relu"


@pytest.mark.parametrize("opset", [13, 17])
def test_fake_quantised_export(opset, tmp_path, capsys):
    module = quantised.fake_quantised()
    output = fused(spellings.export(tmp_path / "model.onnx", opset, module))
    assert "Dropped 12 QuantizeLinear and DequantizeLinear pairs" in capsys.readouterr().err
    model = read_model(output)
    peaks = {"attention_self_qkv": 5, "attention_output_dense": 3, "intermediate_dense": 6, "output_dense": 3.5}
    assert trained.input_ranges(model) == {f"l0_{n}": pytest.approx((-p * 128 / 127, p)) for n, p in peaks.items()}
    np.testing.assert_array_equal(weights_of(model.graph)["l0_output_dense_kernel"], module.down.weight().detach())
    assert "Linear layers with an input range from quantisation-aware training: 4" in as_text(inspect(output))
    assert min(verdict.least_cosine for verdict in validate(output).rounded) > 0.999


@pytest.mark.parametrize(
    "choices", [{"peaks": {"q": 4.0, "k": 4.0, "up": 6.0}}, {"smoothed": ("q", "k", "v", "out", "down")}]
)
def test_gemm_without_one_clamp_on_its_own_input_has_no_range(choices, tmp_path):
    output = fused(spellings.export(tmp_path / "model.onnx", module=quantised.fake_quantised(**choices)))
    assert list(trained.input_ranges(read_model(output))) == ["l0_intermediate_dense"]
    assert min(verdict.least_cosine for verdict in validate(output).rounded) > 0.999


def test_ordinary_model_has_no_ranges_and_one_reference(bert_onnx, tmp_path):
    fuse(bert_onnx, output := tmp_path / "fused.onnx", Settings())
    assert trained.input_ranges(read_model(output)) == {}
    assert not validate(output).rounded


def test_model_that_relies_on_its_clamps_fails_validation(tmp_path):
    module = quantised.fake_quantised(norm=lambda norm, a, b: norm(a + quantised.rounded(b, 0.5)))
    output = fused(spellings.export(tmp_path / "model.onnx", module=module))
    with pytest.raises(BertfuseError, match="quantisation of activations, which `fuse` dropped"):
        validate(output, page=tmp_path / "page.html")
    assert "against the export as it is" in (tmp_path / "page.html").read_text()
    assert validate(output, least_cosine=0.5).rounded


def test_rounding_hides_no_small_mistake(tmp_path):
    model = read_model(output := fused(spellings.export(tmp_path / "model.onnx", module=quantised.fake_quantised())))
    bias = node_named(model.graph, "l0_output_dense").inputs[2]
    bias.values = bias.values * np.float32(1.02)
    save_model(model, output)
    with pytest.raises(BertfuseError, match="first layer that diverges is l0_output_dense"):
        validate(output, least_cosine=0.5)


def test_fp16_engine_is_judged_against_both(bert_onnx, tmp_path):
    path = quantised.by_onnxruntime(bert_onnx, tmp_path / "model.onnx")
    build(path, tmp_path / "engine", Settings(backend="direct", batch_size=(8,)))
    report = validate(tmp_path / "engine")
    assert min(verdict.least_cosine for verdict in report.verdicts) > 0.9999
    assert 0.99 < min(verdict.least_cosine for verdict in report.rounded) < 0.99999


def linear_layer(path, body, **tensors):
    text = f'<ir_version: 10, opset_import: ["": 21, "trt": 1]> g (float[4, 128] x) => (float[4, 96] y) {{{body}}}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in tensors.items())
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kind", ["INT8", "UINT8", "INT16", "INT4", "FLOAT8E4M3FN", "FLOAT8E5M2"])
@pytest.mark.parametrize(("layout", "shape"), [("", ()), ("<axis=-1>", (96,)), ("<axis=0, block_size=48>", (3, 96))])
def test_weights_are_rounded_as_onnxruntime_rounds_them(kind, layout, shape, tmp_path):
    generator, dtype = np.random.default_rng(0), onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    if "FLOAT" in kind and "block" in layout:
        layout, shape = "<axis=0>", (128,)
    path = linear_layer(
        tmp_path / "model.onnx",
        f"q = QuantizeLinear{layout}(v, s, z) w = DequantizeLinear{layout}(q, s, z) y = MatMul(x, w)",
        v=generator.normal(size=(128, 96)).astype(np.float32),
        s=np.asarray(generator.uniform(0.003, 0.01, shape), np.float32),
        z=np.asarray(generator.integers(0, 5, shape) * ("INT" in kind)).astype(dtype),
    )
    output, feeds = fused(path), {"x": generator.normal(size=(4, 128)).astype(np.float32)}
    found, wanted = (cpu.run_checked(cpu.open_session(each), feeds)["y"] for each in (output, path))
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert not validate(output).rounded


def test_modelopts_fp8_nodes(tmp_path):
    pair = "{0}8 = trt.TRT_FP8QuantizeLinear({0}, s) {1} = trt.TRT_FP8DequantizeLinear({0}8, s) "
    weights = np.random.default_rng(0).normal(size=(128, 96)).astype(np.float32)
    body = pair.format("x", "a") + pair.format("v", "w") + "y = MatMul(a, w)"
    output = fused(linear_layer(tmp_path / "model.onnx", body, v=weights, s=np.array(1 / 64, np.float32)))
    assert trained.input_ranges(read_model(output)) == {"dense": (-7, 7)}
    assert 0.999 < min(verdict.least_cosine for verdict in validate(output).rounded) < 0.99999


def test_pair_that_rescales_stays(tmp_path):
    body = "q = QuantizeLinear(x, s) a = DequantizeLinear(q, t) y = MatMul(a, w)"
    scales = {"s": np.array(0.1, np.float32), "t": np.array(0.2, np.float32)}
    path = linear_layer(tmp_path / "model.onnx", body, w=np.ones((128, 96), np.float32), **scales)
    fuse(path, output := tmp_path / "fused.onnx", Settings())
    assert inspect(output)["standard_nodes"] == {"QuantizeLinear": 1, "DequantizeLinear": 1}
    assert not validate(output).rounded


@pytest.mark.parametrize("ranges", [[], {"dense": [1, -1]}, {"dense": [0, float("inf")]}, {"dense": "ab"}])
def test_damaged_ranges_are_refused(ranges, bert_onnx):
    model = read_model(bert_onnx)
    model.metadata[trained.RECORD] = json.dumps({"ranges": ranges, "dropped": 0})
    with pytest.raises(BertfuseError, match="trained ranges are damaged"):
        trained.input_ranges(model)

"""`validate` passes what is right, and fails on each classic mistake."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from pipeline import BertfuseError
from pipeline.artifact.inspection import leftover_lines
from pipeline.artifact.loading import Artifact
from pipeline.artifact.saving import save_model
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.graph import reroute_output, twin
from pipeline.settings import Settings
from pipeline.stages.build import build
from pipeline.stages.fuse import fuse
from pipeline.stages.validate import validate
from pipeline.validation.judge import judge
from pipeline.validation.slowness import has_unfused_attention
from pipeline.validation.suite import comparison_of, feeds_of

ROOT = Path(__file__).parent.parent


def swap_q_and_k(nodes):
    for tensor in nodes["l1_attention_self_qkv"].inputs[1:]:
        tensor.values = tensor.values.reshape(2, 3, 32, -1)[:, [1, 0, 2]].reshape(tensor.shape)


def drop_bias(nodes):
    nodes["l0_output_dense"].inputs[2].values = np.zeros(64, np.float32)


def ignore_mask(nodes):
    for name in ("l0_attention_self", "l1_attention_self"):
        nodes[name].inputs.pop()
        nodes[name].attrs["operands"] = "qkv"


@pytest.mark.parametrize(
    ("mistake", "layer"),
    [(swap_q_and_k, "l1_attention_self"), (drop_bias, "l0_output_layernorm"), (ignore_mask, "l0_attention_self")],
)
@pytest.mark.parametrize("built", [False, True])
def test_mistake_fails_and_its_layer_is_named(mistake, layer, built, bert_onnx, tmp_path):
    fuse(bert_onnx, target := tmp_path / "fused.onnx", Settings())
    model = read_model(target)
    mistake({node.name: node for node in model.graph.nodes})
    save_model(model, target)
    if built:
        build(target, target := tmp_path / "engine", Settings(backend="direct", batch_size=(4,)))
    elif mistake is drop_bias:
        layer = "l0_output_dense"
    with pytest.raises(BertfuseError, match=f"first layer that diverges is {layer}\\."):
        validate(target)


def test_engine_passes_and_says_what_ran(bert_engine):
    report = validate(bert_engine)
    assert {verdict.output for verdict in report.verdicts} == {"last_hidden_state", "pooler_output"}
    assert min(verdict.least_cosine for verdict in report.verdicts) > 0.9999
    assert (report.not_run is None) == report.ran.startswith("the engine on the GPU (")
    with pytest.raises(BertfuseError, match="is off by"):
        validate(bert_engine, least_cosine=1 - 1e-12)


def test_feeds_have_text_every_padding_and_the_extreme_shapes(bert_engine):
    feeds = feeds_of(Artifact.at(bert_engine), on_gpu=True)
    assert {feed.real.shape for feed in feeds} == {(1, 1), (3, 37), (8, 130)}
    (left,) = (feed for feed in feeds if "text, padding: left" in feed.label)
    assert not left.real[:, 0].any()
    assert [ids[real][[0, -1]].tolist() for ids, real in zip(left.arrays["input_ids"], left.real, strict=True)] == [
        [2, 3]
    ] * 3
    assert any((np.abs(np.diff(feed.real.astype(int))).sum(1) > 2).any() for feed in feeds)
    assert any(feed.arrays["token_type_ids"].any() for feed in feeds)


@pytest.mark.parametrize("corrupt", [lambda v: v[::-1], lambda v: v * 1.1, lambda v: v * np.nan, lambda v: v * 0])
def test_one_bad_token_fails_but_padding_does_not_count(bert_engine, corrupt):
    feed = feeds_of(Artifact.at(bert_engine), on_gpu=True)[-1]
    wanted = np.random.default_rng(0).normal(size=(*feed.real.shape, 64)).astype(np.float32)
    found = wanted * feed.real[..., None]
    assert judge("y", feed, found, wanted, 0.999, unpadded=True).fault is None
    found[5, 77] = corrupt(found[5, 77])
    assert "[5, 77" in judge("y", feed, found, wanted, 0.999, unpadded=True).fault


def test_one_bad_token_of_one_row_fails_the_command(bert_onnx, tmp_path):
    fuse(bert_onnx, target := tmp_path / "fused.onnx", Settings())
    graph = (model := read_model(target)).graph

    def add(op, *inputs, **attrs):
        return graph.layer(op=op, attrs=attrs, inputs=list(inputs), outputs=[op])[0]

    y, ones = graph.outputs[0], add("Pow", graph.inputs[0], np.array(0))
    row, token = (add("Equal", add("CumSum", ones, np.array(axis)), np.array(n + 1)) for axis, n in enumerate((2, 77)))
    reroute_output(y, right := twin(y, "right"))
    chosen = add("Unsqueeze", add("And", row, token), np.array([2]))
    graph.layer(op="Where", inputs=[chosen, add("Neg", right), right], outputs=[y])
    save_model(model, target)
    with pytest.raises(BertfuseError, match=r"'last_hidden_state' is off by .* at \[2, 77\]"):
        validate(target)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_8_bit_engines_are_judged_by_row(precision, bert_engine):
    target = Artifact.at(bert_engine)
    comparison = comparison_of(replace(target, manifest=replace(target.manifest, precision=precision)), [])
    assert (comparison.least_cosine, comparison.by_row) == (0.95, True)


def test_moved_engine_asks_for_its_reference(bert_engine, bert_onnx, tmp_path):
    moved = shutil.copytree(bert_engine, tmp_path / "a" / "b" / "engine")
    with pytest.raises(BertfuseError, match="--reference"):
        validate(moved)
    assert validate(moved, bert_onnx).verdicts


def test_stock_polygraphy_commands_of_the_docs(bert_onnx, tmp_path):
    (tmp_path / "artifacts").mkdir()
    fused = tmp_path / "artifacts" / "fused.onnx"
    fuse(Path(shutil.copy(bert_onnx, tmp_path / "artifacts")), fused, Settings())
    page = (ROOT / "docs" / "validation.md").read_text()
    script = page.split("### Without a GPU")[1].split("```")[1].removeprefix("sh")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}

    def run():
        return subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert (done := run()).returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("agrees") == 16
    model = read_model(fused)
    swap_q_and_k({node.name: node for node in model.graph.nodes})
    save_model(model, fused)
    assert (done := run()).returncode != 0
    assert "is off by" in done.stdout


def test_page_of_an_engine_that_passes(bert_engine, bert_folder, bert_onnx, tmp_path):
    report = validate(bert_engine, page=tmp_path / "page.html")
    assert len(report.layers) > 8
    assert all(0 < layer.share_of_limit < 1 for layer in report.layers)
    page = (tmp_path / "page.html").read_text()
    assert all(part in page for part in (">passed</span>", "data:image/svg+xml", "l1_output_dense_bias"))
    assert "The limit: cosine similarity 0.999 for each token and text." in page
    assert f"{bert_onnx.parent.name}/model.onnx</code>" in page
    assert f"<strong>{bert_folder.name}</strong>" in page
    assert "http" not in page


def test_each_reason_for_a_missed_fusion_is_said_once():
    left = [{"op": "Softmax", "node": f"n{n}", "reason": "it is odd" if n == 5 else "it is causal"} for n in range(12)]
    assert leftover_lines({"leftovers": left}) == [
        "  11 Softmax ('n0' and others): it is causal",
        "  1 Softmax ('n5'): it is odd",
    ]


@pytest.mark.parametrize(
    ("chain", "is_attention"),
    [("Softmax Cast MatMul", True), ("Attention", True), ("MatMul Softmax ArgMax", False)],
)
def test_only_a_softmax_that_weighs_values_counts_as_unfused_attention(chain, is_attention):
    graph, tensors = gs.Graph(), [gs.Variable("x")]
    for op in chain.split():
        tensors = graph.layer(op=op, inputs=tensors, outputs=[op])
    assert has_unfused_attention(graph) == is_attention


def test_build_and_validate_end_by_saying_that_attention_runs_on_the_cpu(bert_onnx, tmp_path, capsys):
    build(bert_onnx, tmp_path / "engine", Settings(backend="direct", batch_size=(2,), attention_plugin=False))
    assert "slower than PyTorch" in capsys.readouterr().err.splitlines()[-1]
    validate(tmp_path / "engine")
    assert capsys.readouterr().err.splitlines()[-1].startswith("Passed, but the engine will be slower than PyTorch")


def test_page_of_a_failure_keeps_names_as_text(bert_onnx, tmp_path):
    fuse(bert_onnx, target := tmp_path / "fused.onnx", Settings())
    model = read_model(target)
    drop_bias(nodes := {node.name: node for node in model.graph.nodes})
    nodes["l0_output_dense"].name = "<b>$x^$ {{ 1 }}"
    save_model(model, target)
    with pytest.raises(BertfuseError, match="first layer that diverges"):
        validate(target, page=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "diverges is &lt;b&gt;$x^$ {{ 1 }}." in page
    assert "<b>" not in page

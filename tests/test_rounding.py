"""A right engine passes on a model that amplifies rounding at a few tokens, and a wrong one still fails there."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from pipeline import BertfuseError
from pipeline.artifact.loading import Artifact
from pipeline.artifact.saving import save_model
from pipeline.artifact.signature import Signature
from pipeline.passes import lowering
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.dtypes import PRECISIONS
from pipeline.settings import Settings
from pipeline.stages.build import build
from pipeline.stages.validate import validate
from pipeline.validation.feeds import Feed, make_feed
from pipeline.validation.judge import Comparison
from pipeline.validation.rounding import Rounding
from pipeline.validation.runners import ModelRunner, compare
from pipeline.validation.suite import comparison_of
from tests.graphs import Builder, lowered_for, reference


def sensitive_model(words=(7, 8, 9), left=1e-3):
    """A linear layer cancels all but a little of these words' embeddings, and a norm then enlarges what is left."""
    b = Builder()
    embedded = reference(b.model(x=b.words(64, kind="layer")), {"input_ids": np.array([words])})["x"][0]
    basis, b = np.linalg.qr(embedded.T)[0], Builder()
    x, mask = b.fc(b.words(64, kind="layer"), 64), b.input("attention_mask")
    weights = ops.operands(x.inputs[0])
    weights["kernel"].values -= (1 - left) * weights["kernel"].values @ basis @ basis.T
    weights["bias"].values *= 0
    x = b.normalised(x)
    x.inputs[0].attrs["epsilon"] = 1e-12
    return b.model(hidden=b.layer(x, 2, mask))


def verdict_on(engine, original, precision="fp16", allows_rounding=True):
    lowered = lowering.lower(engine, PRECISIONS[precision]).model
    target = Artifact(Path(), lowered, SimpleNamespace(precision=precision), Signature.of(lowered.graph), None)
    feed = make_feed(Signature.of(original.graph), 4, 100, ("none", "left"))
    comparison = comparison_of(target, [feed], (lambda: original) if allows_rounding else None)
    compare(ModelRunner(as_reference(lowered)), (ModelRunner(original), comparison))
    return comparison.verdicts[0]


@pytest.mark.parametrize(("precision", "left"), [("fp16", 1e-3), ("bf16", 4e-3)])
def test_right_engine_passes_only_because_rounding_explains_it(precision, left):
    model = sensitive_model(left=left)
    assert "is off by" in verdict_on(model, model, precision, allows_rounding=False).fault
    verdict = verdict_on(model, model, precision)
    assert verdict.fault is None
    assert 0 < verdict.sensitive < 30


def test_built_engine_passes_and_says_why_unless_the_user_set_the_limit(tmp_path):
    save_model(sensitive_model().expanded(), export := tmp_path / "model.onnx")
    build(export, engine := tmp_path / "engine", Settings(backend="direct", batch_size=(4,), sequence_length=(40,)))
    assert any("Rounding moves those as far" in line for line in validate(engine, export).lines())
    with pytest.raises(BertfuseError, match="is off by"):
        validate(engine, export, least_cosine=0.999)


def one_wrong_word(nodes):
    nodes[0].inputs[1].values[20] = nodes[0].inputs[1].values[21]


def no_bias(nodes):
    ops.operands(nodes[-2])["bias"].values *= 0


def no_mask(nodes):
    (attention,) = (node for node in nodes if ops.of(node).attends)
    attention.inputs.pop()
    attention.attrs["operands"] = "qkv"


@pytest.mark.parametrize("mistake", [one_wrong_word, no_bias, no_mask])
def test_mistakes_still_fail(mistake):
    mistake((wrong := sensitive_model()).graph.nodes)
    assert "is off by" in verdict_on(wrong, sensitive_model()).fault


def test_model_that_rounding_spoils_everywhere_fails():
    model = sensitive_model(words=list(range(50)))
    assert "is off by" in verdict_on(model, model).fault


def test_original_is_not_even_read_for_an_engine_within_the_limit():
    feed, values = Feed("", {}, np.ones((2, 3), bool)), np.ones((2, 3, 64), np.float32)
    comparison = Comparison([feed], 0.999, (), rounding=Rounding(pytest.fail, "fp16", 3))
    assert comparison({"y": values * 1.01}, {"y": values})["y"]


@pytest.mark.parametrize(
    ("scales", "moved", "batches", "passes"),
    [
        ([1, 1.2, 1], 1.1, "text ids", True),
        ([1, 1.2, 1], 1.05, "text ids", False),
        ([1, 1.5, 1], 2, "text ids", False),
        ([1, 1.2, 1.2], 2, "text ids", False),
        ([1, 1.5, 1.5], 2, "ids text", True),
        ([1, 1.5, 1.5], 1.1, "ids text", False),
        ([1, 1.5, 1], 2, "ids ids", False),
    ],
)
def test_what_rounding_excuses(scales, moved, batches, passes):
    """Only the first batch is judged."""
    feeds = [Feed("", {}, np.ones((3, 5), bool), kind == "text") for kind in batches.split()]
    wanted = np.ones((3, 64))
    rounding = SimpleNamespace(draws=lambda *_: [(moved * wanted[:1], wanted[:1])])
    assert Comparison(feeds, 0.999, (), rounding=rounding)({"y": wanted * np.c_[scales]}, {"y": wanted})["y"] == passes


def test_8_bits_may_lose_random_ids_as_rounding_does_but_never_text():
    model = sensitive_model(words=range(30), left=1e-2)
    feed = make_feed(Signature.of(model.graph), 3, 20, ("left",))
    found, wanted = (reference(m, feed.arrays) for m in (as_reference(lowered_for(model, "fp8", feed.arrays)), model))
    text = replace(feed, is_text=True)
    comparison = Comparison([feed, text], 0.95, ["hidden"], True, Rounding(lambda: model, "fp8", 20))
    assert [comparison(found, wanted)["hidden"] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("batch", ["batch", 2])
@pytest.mark.parametrize(("precision", "step"), [("fp16", 2**-10), ("bf16", 2**-7), ("fp8", 2**-3)])
def test_rounding_has_the_size_of_the_type_and_more_range(precision, step, batch):
    """The input and the weight are each rounded once."""
    x, y = (gs.Variable(name, np.float32, [batch, 3, 64]) for name in "xy")
    node = gs.Node("MatMul", inputs=[x, gs.Constant("weight", np.eye(64, dtype=np.float32))], outputs=[y])
    values = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32) * 1e6
    rounding = Rounding(lambda: Model(gs.Graph([node], [x], [y], opset=18)), precision, 3)
    rounded, exact = map(np.array, zip(*rounding.draws(Feed("", {"x": values}, None), "y", 1), strict=True))
    assert (exact == values[1]).all()
    assert step / 2 < np.abs(rounded / exact - 1).max() <= 1.1 * step
    assert len(np.unique(rounded, axis=0)) == len(rounded)

"""The kernels of pre-norm, rotary and disentangled models on a GPU, at sizes that compute-sanitizer gets through."""

import pytest

from pipeline.plugins import ops
from pipeline.plugins.launches import attention, gemm
from pipeline.plugins.plan import Expr
from tests.attending import paddings
from tests.graphs import assert_close, family, feeds_for, on_gpu, open_library, pre_norm, reference

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp16": 8e-3, "bf16": 6e-2, "fp8": 0.3, "int8": 0.16}
# One token, a block, a few blocks, and a length at which keys are prepared by a kernel of their own.
MASKS = [paddings(1)[:1], paddings(33)[1:4], paddings(100)[3:4], paddings(140)[2:3], paddings(270)[[0, 3]]]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return open_library(tmp_path_factory.mktemp("library"))


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    monkeypatch.setattr(gemm, "BOUNDS", (128,))  # only where the slots of statistics change
    monkeypatch.setattr(attention, "PROCESSORS", Expr.of(8))  # small shapes then reach the variants for a full GPU


def assert_right(model, library, precision, features=None):
    executor = on_gpu(model, library, 3, 270, precision, features, feeds_for(MASKS[-1]))
    for feeds in map(feeds_for, MASKS):
        found = executor.run_arrays(feeds)
        for name, wanted in reference(model, feeds).items():
            assert_close(found[name], wanted, feeds["attention_mask"], TOLERANCES[precision])


@pytest.mark.parametrize(
    ("name", "head_size", "precision", "features"),
    [
        ("modernbert", 64, "fp16", None),
        ("modernbert", 32, "int8", None),
        ("qwen", 128, "fp16", None),
        ("qwen", 128, "fp8", None),
        ("qwen", 128, "fp16", 89),
        ("gemma", 256, "bf16", None),
        ("deberta", 64, "fp16", None),
    ],
)
def test_family(name, head_size, precision, features, library):
    assert_right(family(name, 128, head_size=head_size, reach=40), library, precision, features)


def test_heads_neighbours_and_capped_scores(library):
    def heads(b, x, mask):
        neighbours = b.add(ops.Neighbours(x=x, mask=mask, reach=1), None, None, 3 * x.shape[-1])
        sparse = b.pool(b.fc(neighbours, 150, "log1p_relu"), "max", mask)
        return {"sparse": sparse, "word": b.chosen(x, "last_word", 7), "last": b.pool(x, "last_real", mask)}

    window = {"reach_back": 200, "reach_ahead": 200, "padded_queries": "attend_or_mean"}
    assert_right(pre_norm("rms", 1, heads, score_cap=2.0, **window), library, "fp16")

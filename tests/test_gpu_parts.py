"""The kernels of pre-norm, rotary and disentangled models on a GPU, at sizes that compute-sanitizer gets through."""

import pytest

from pipeline.plugins import ops
from pipeline.plugins.launches import attention, gemm, sm90_attention
from pipeline.plugins.plan import Expr
from tests.attending import Parts, attention_model, paddings
from tests.graphs import assert_close, family, feeds_for, on_gpu, open_library, pre_norm, reference
from tests.test_attention_parts import sampled_errors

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
    for module in (attention, sm90_attention):  # small shapes then reach the variants for a full GPU
        monkeypatch.setattr(module, "PROCESSORS", Expr.of(8))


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


@pytest.mark.parametrize(
    ("parts", "shape"),
    [
        (parts, shape)
        for parts in (
            Parts(2, 64),
            Parts(3, 64, kv_heads=1, ahead=0),
            Parts(1, 64, back=150, ahead=100),
            Parts(1, 128, ahead=0),
            Parts(2, 128, kv_heads=1, back=70),
            Parts(3, 256, kv_heads=1, back=100, ahead=100),
        )
        for shape in sm90_attention.SHAPES[parts.head_size].values()
    ],
)
def test_bands_that_share_keys(parts, shape, library, monkeypatch):
    """The ring turns over, some bands pass chunks by, and some have no queries."""
    monkeypatch.setattr(sm90_attention, "SHAPES", {parts.head_size: {0: shape}})
    monkeypatch.setattr(sm90_attention, "PROCESSORS", Expr.of(1))
    model = attention_model(parts, 900)
    executor = on_gpu(model, library, 5, 900)
    for feeds in map(feeds_for, (paddings(1), paddings(130), paddings(900)[[0, 2, 3]])):
        assert sampled_errors(model, feeds, executor.run_arrays(feeds)).max() <= 4e-3


def test_heads_neighbours_and_capped_scores(library):
    def heads(b, x, mask):
        neighbours = b.add(ops.Neighbours(x=x, mask=mask, reach=1), None, None, 3 * x.shape[-1])
        sparse = b.pool(b.fc(neighbours, 150, "log1p_relu"), "max", mask)
        return {"sparse": sparse, "word": b.chosen(x, "last_word", 7), "last": b.pool(x, "last_real", mask)}

    window = {"reach_back": 200, "reach_ahead": 200, "padded_queries": "attend_or_mean"}
    assert_right(pre_norm("rms", 1, heads, score_cap=2.0, **window), library, "fp16")

"""What Session accepts and refuses. The checks are the same for an ONNX file and for an engine."""

import multiprocessing

import numpy as np
import onnx
import pytest

from pipeline import BertfuseError, Session
from pipeline.artifact.manifest import Manifest
from pipeline.runtime import cuda
from pipeline.runtime.graphs import CAPACITY, GraphCache
from pipeline.runtime.staging import Rounding

IDS, MASK = np.array([[5, 6, 7], [8, 9, 0]]), np.array([[1, 1, 1], [1, 1, 0]])
FEEDS = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": 1 - MASK}


@pytest.fixture(scope="module", params=["bert_onnx", pytest.param("bert_engine", marks=pytest.mark.gpu)])
def session(request):
    return Session(request.getfixturevalue(request.param))


@pytest.mark.parametrize(
    "changes",
    [
        {"input_ids": IDS.astype(np.int32), "attention_mask": MASK.astype(bool)},
        {"input_ids": IDS.tolist(), "attention_mask": MASK.astype(np.float32)},
        {"input_ids": np.repeat(IDS, 2, 1)[:, ::2], "attention_mask": np.asfortranarray(MASK, np.uint8)},
    ],
)
def test_any_type_layout_and_order_gives_the_same(session, changes):
    np.testing.assert_equal(session.run(dict(reversed({**FEEDS, **changes}.items()))), session.run(FEEDS))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"input_ids": IDS * 1.0}, "'input_ids' holds float64"),
        ({"input_ids": IDS + 2**32}, "'input_ids' holds 4294967301: it takes 0 to 199"),
        ({"input_ids": -IDS}, "'input_ids' holds -5"),
        ({"input_ids": -IDS.astype(np.int8) - 100}, "'input_ids' holds -105"),
        ({"input_ids": [[2**70] * 3] * 2}, "'input_ids' holds object"),
        ({"input_ids": [[1, 2, 3], [4]]}, "'input_ids' is not a rectangular array"),
        ({"input_ids": IDS[0]}, r"'input_ids' has shape \[3\]"),
        ({"token_type_ids": MASK * 2}, "'token_type_ids' holds 2: it takes 0 to 1"),
        ({"attention_mask": MASK * 0.5}, "'attention_mask' holds 0.5"),
        ({"attention_mask": MASK[:, :2]}, "'attention_mask' has sequence size 2, but 'input_ids' has 3"),
        ({"attention_mask": None}, "'attention_mask' is missing"),
        ({"mask": MASK}, "no input 'mask'"),
        (dict.fromkeys(FEEDS, IDS[:0]), "is empty"),
        (dict.fromkeys(FEEDS, np.ones((1, 131), int)), "'input_ids'.* 131 .*130"),
    ],
)
def test_bad_input_is_named_with_its_limit(session, changes, said):
    with pytest.raises(BertfuseError, match=said):
        session.run({name: value for name, value in {**FEEDS, **changes}.items() if value is not None})


@pytest.mark.parametrize(
    ("body", "given", "said"),
    [
        ("y = Cast<to=1>(x)", 2**32 + 5, "holds 4294967301: it takes -2147483648 to 2147483647"),
        ("a = Gather(short, x) b = Gather(long, x) y = Add(a, b)", 2, "holds 2: it takes 0 to 1"),
    ],
)
def test_input_of_no_known_role_neither_wraps_nor_passes_a_table(body, given, said, tmp_path):
    tables = "<float[2] short = {0, 1}, float[3] long = {0, 0, 0}>"
    text = f'<ir_version: 10, opset_import: ["": 18]> g (int32[b, s] x) => (float[b, s] y) {tables} {{{body}}}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    session = Session(tmp_path / "model.onnx")
    assert session.run({"x": np.uint8([[1]])})["y"] == 1
    with pytest.raises(BertfuseError, match=said):
        session.run({"x": [[given]]})


def test_shape_must_fit_one_profile(bert_engine):
    signature, profiles = Manifest.load(bert_engine).signature, [(1, 128), (8, 16)]
    signature.require_shapes([(8, 16)] * 3, profiles)
    with pytest.raises(BertfuseError, match=r"2 x 17 .* 1 x 128 or 8 x 16"):
        signature.require_shapes([(2, 17)] * 3, profiles)


@pytest.mark.skipif(not cuda.why_no_gpu(), reason="this machine has a GPU")
def test_engine_without_a_gpu_says_so(bert_engine):
    with pytest.raises(BertfuseError, match="needs a GPU"):
        Session(bert_engine)


def test_graph_cache_is_bounded_and_ignores_passing_shapes():
    cache, captured = GraphCache(), []

    def ask(shape):
        return cache.get(shape, lambda: captured.append(shape) or [shape])

    assert not any(ask(shape) for shape in range(1000))
    for _ in range(20):
        kept = [shape for shape in range(1000) if ask(shape)]
    assert len(kept) == len(captured) == CAPACITY
    assert [ask("popular") for _ in range(200)][-1] == ["popular"]


@pytest.mark.parametrize(
    ("batch", "sequence", "padded"), [(1, 20, 32), (8, 17, 32), (17, 77, 80), (50, 20, 20), (1, 97, 100), (60, 99, 99)]
)
def test_small_requests_are_padded_a_little_and_within_the_profile(batch, sequence, padded):
    assert Rounding([(64, 100)], [], 384).length_for(batch, sequence) == padded


@pytest.mark.parametrize(("hidden_size", "padded"), [(384, [80, 80]), (768, [80, 77]), (1024, [77, 77])])
def test_wider_models_pad_fewer_requests(hidden_size, padded):
    assert [Rounding([(64, 100)], [], hidden_size).length_for(batch, 77) for batch in (12, 32)] == padded


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("calls", ["run close", "close"])
def test_session_after_a_fork_says_so_once(session, calls):
    def child():
        messages = []
        for call in calls.split():
            try:
                session.run(FEEDS) if call == "run" else session.close()
            except BertfuseError as error:
                messages.append(str(error))
        said.put(messages)

    fork, wanted = multiprocessing.get_context("fork"), session.run(FEEDS)
    said = fork.Queue()
    fork.Process(target=child, daemon=True).start()
    (message,) = said.get(timeout=60)
    assert "before the process forked" in message
    np.testing.assert_equal(session.run(FEEDS), wanted)

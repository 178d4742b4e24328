"""Calibration, its cache, and the accuracy guard."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from pipeline import BertfuseError
from pipeline.artifact import record, tokenizer
from pipeline.artifact.inspection import inspect
from pipeline.artifact.record import Record, Route, Task
from pipeline.calibration import unusual_examples
from pipeline.calibration.calibration_examples import draw
from pipeline.calibration.gemm_selection import choose_gemms
from pipeline.calibration.guard import Guard, Loss
from pipeline.calibration.measuring import measure_ranges
from pipeline.calibration.switching import Switchable
from pipeline.passes import lowering
from pipeline.passes.lowering.quantisation import Quantisation, quantise
from pipeline.passes.lowering.reference import as_reference
from pipeline.passes.quantised import trained
from pipeline.plugins import ops
from pipeline.plugins.dtypes import EIGHT_BITS, FLOAT32
from pipeline.settings import Settings
from pipeline.stages.build import build
from pipeline.stages.fuse import fuse
from pipeline.stages.validate import validate
from pipeline.validation.feeds import Feed
from tests import quantised, spellings
from tests.graphs import WORDS, Builder, encoder, family, feeds_for, lowered_for, reference

SENTENCES = Path(__file__).parent.parent / "pipeline/validation/sentences.txt"


@pytest.fixture(params=list(EIGHT_BITS))
def precision(request):
    return request.param


@pytest.fixture
def build_8(precision):
    defaults = {"precision": precision, "backend": "direct", "batch_size": (1,), "sequence_length": (40,)}
    return lambda source, output, **settings: build(source, output, Settings(**defaults | settings))


def test_cache_serves_another_profile_and_no_other_model(build_8, precision, bert_onnx, tmp_path, capsys):
    cache = str(tmp_path / "calibration.json")
    build_8(bert_onnx, tmp_path / "first", calib=str(SENTENCES), calib_path=cache)
    assert f"{precision.upper()}: 8 of 8 linear layers" in capsys.readouterr().err
    assert "ferry" not in Path(cache).read_text()
    assert min(verdict.least_cosine for verdict in validate(tmp_path / "first").verdicts) > 0.99
    build_8(bert_onnx, tmp_path / "second", calib_path=cache, sequence_length=(20,))
    assert inspect(tmp_path / "second")["architecture"].items() >= {"hidden_size": 64, "intermediate_size": 128}.items()
    with pytest.raises(BertfuseError, match="more than --accuracy-budget"):
        build_8(bert_onnx, tmp_path / "third", calib_path=cache, accuracy_budget=1e-7)
    with pytest.raises(BertfuseError, match="belongs to another model"):
        build_8(spellings.export(tmp_path / "other.onnx"), tmp_path / "third", calib_path=cache)

    kept, (other,) = json.loads(Path(cache).read_text()), set(EIGHT_BITS) - {precision}
    with pytest.raises(BertfuseError, match=f"is for --{precision}"):
        build_8(bert_onnx, tmp_path / "third", calib=str(SENTENCES), calib_path=cache, precision=other)
    assert json.loads(Path(cache).read_text()) == kept
    for damage in ([[0, 1], [1, 2]], [[0], [None]], [[1], [-1]], "wide"):
        Path(cache).write_text(json.dumps(kept | {"ranges": dict.fromkeys(kept["ranges"], damage)}))
        with pytest.raises(BertfuseError, match="not a bertfuse calibration cache"):
            build_8(bert_onnx, tmp_path / "third", calib_path=cache)


def test_guard_keeps_gemms_in_fp16_until_the_budget_is_met(build_8, bert_onnx, tmp_path, capsys):
    ids = np.random.default_rng(0).integers(0, 200, (16, 30))
    np.savez(tmp_path / "inputs.npz", input_ids=ids, attention_mask=ids > 30, token_type_ids=ids % 2)
    options = {"calib": str(tmp_path / "inputs.npz"), "calib_path": str(tmp_path / "cache.json")}
    build_8(bert_onnx, tmp_path / "engine", accuracy_budget=1, **options)
    budget = json.loads((tmp_path / "cache.json").read_text())["loss"] / 2
    build_8(bert_onnx, tmp_path / "engine", accuracy_budget=budget, **options)
    result = json.loads((tmp_path / "cache.json").read_text())
    assert result["loss"] <= budget
    assert 0 < len(result["in_fp16"]) < 8
    assert re.search(f"Kept in FP16.*{result['in_fp16'][0]}", capsys.readouterr().err)
    with pytest.raises(BertfuseError, match="cannot meet --accuracy-budget"):
        build_8(bert_onnx, tmp_path / "failed", accuracy_budget=1e-12, **options)
    assert not (tmp_path / "failed").exists()


def test_guard_ranks_a_damaged_gemm_first(precision):
    model, examples = lowering.restructure(encoder(layers=2)).model, [feeds_for(np.ones((1, 20)))]
    ranges = measure_ranges(model, examples)
    damaged = list(ranges)[5]
    ranges[damaged] /= 50
    guard = Guard(model, Quantisation(EIGHT_BITS[precision], ranges), examples)
    assert guard.ranking([[0]], lambda *_: None)[0] == damaged


@pytest.mark.parametrize("disabled", [(), (ops.QKVToContext.name,)])
@pytest.mark.parametrize("name", ["nomic", "qwen"])
def test_switching_gives_what_a_model_with_those_gemms_in_8_bits_does(name, disabled, precision):
    model = lowering.restructure(family(name, layers=1), lowering.PluginConfig(frozenset(disabled))).model
    feeds = feeds_for(["11111100", "01111111"])
    everything = Quantisation(EIGHT_BITS[precision], measure_ranges(model, [feeds]))
    switchable, chosen, alone = Switchable(model, everything), list(everything.ranges)[-2], model.copy()
    quantise(alone.graph, replace(everything, ranges={chosen: everything.ranges[chosen]}))
    wanted = reference(as_reference(alone), feeds)["hidden"]
    assert np.abs(wanted - reference(model, feeds)["hidden"]).max() > 1e-3
    for (found,) in switchable.run([feeds], [chosen]), dict(switchable.each_alone([feeds]))[chosen]:
        np.testing.assert_allclose(found["hidden"], wanted, atol=1e-5)


def text_model(words, **record_fields):
    """One layer, with a tokenizer that knows these words."""
    b = Builder()
    model = b.model(hidden=b.layer(b.embedding(64), 2, b.input("attention_mask")))
    reader = Tokenizer(WordLevel({word: index for index, word in enumerate(["unknown", *words])}, "unknown"))
    reader.pre_tokenizer = Whitespace()
    model.metadata[tokenizer.MAIN_KEY] = reader.to_str()
    if record_fields:
        model.metadata[record.KEY] = record.as_json(Record(Task.MULTI_VECTOR, {"": Route("hidden")}, **record_fields))
    return model


def test_guard_keeps_the_fewest_gemms_when_a_texts_loss_goes_up_and_down(monkeypatch):
    """Doubling from one GEMM meets only unlucky counts before 16."""
    model, feeds = encoder(layers=5), feeds_for(["111"])
    model = lowering.lower(model, FLOAT32).model
    unusual = [Feed("marks", feeds, feeds["attention_mask"] != 0)]
    guard = Guard(model, Quantisation(EIGHT_BITS["fp8"], measure_ranges(model, [feeds])), [feeds], unusual)
    names = guard._names
    monkeypatch.setattr(guard, "ranking", lambda *_: names)
    monkeypatch.setattr(guard._model, "run", lambda some, quantised: [len(names) - len(quantised)] * len(some))
    monkeypatch.setattr(guard, "_example_loss", lambda index, kept: 0.03 * (index and kept != 6 and kept < 16))
    assert guard.choose(0.005, lambda *_: None) == (names[:6], Loss(0, 0))


def test_guard_finds_the_gemm_that_only_a_row_of_marks_shows_up(tmp_path):
    """One neuron fires only at a mark that the examples lack, so they meet the budget with every GEMM in 8 bits."""
    model = text_model([*SENTENCES.read_text().split()[:90], "!"])
    (tmp_path / "texts.txt").write_text(SENTENCES.read_text().replace("!", ""))
    embedding, *_, up, down, _ = model.graph.nodes
    ops.operands(embedding)["word_embeddings"].values[91] = 30 * (np.arange(64) == 5)
    ops.operands(up)["kernel"].values[0], ops.operands(up)["bias"].values[0] = 40 * (np.arange(64) == 5), -160
    ops.operands(down)["kernel"].values[:, 0] = np.arange(64) == 9
    settings = Settings(precision="fp8", calib=str(tmp_path / "texts.txt"))
    chosen = choose_gemms(model, settings, lambda *_: None, restructured := lowering.restructure(model).model)
    quantise(restructured.graph, chosen)
    feeds = {"input_ids": np.full((1, 30), 91), "attention_mask": np.ones((1, 30), np.int64)}
    found, wanted = (reference(m, feeds)["hidden"] for m in (as_reference(restructured), model))
    assert len(chosen.ranges) == 3
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def test_examples_take_turns_as_plain_texts_queries_and_documents(tmp_path):
    model = text_model(["ask", "tell", *"abcdef"], prompts={"query": "ask ", "document": "tell "})
    (path := tmp_path / "texts.txt").write_text("\n".join("abcdef"))
    prompts = [example["input_ids"][0, :-1].tolist() for example in draw(path, model, 6)]
    assert prompts == [[], [1], [2]] * 2


def test_unusual_texts_need_a_tokenizer_that_fits_the_model():
    assert unusual_examples.texts(encoder()) == []
    feeds = unusual_examples.texts(text_model(["."]))
    assert any((feed.arrays["input_ids"] == 1).sum() > 100 for feed in feeds)
    assert any(not feed.real[0, 0] for feed in feeds)
    too_wordy = text_model([*map(str, range(200)), "."])
    assert all(feed.arrays["input_ids"].max() < WORDS for feed in unusual_examples.texts(too_wordy))


def test_int8_is_not_swamped_by_an_outlying_channel():
    """With one step for all channels, the others would round to zero."""
    b = Builder()
    x = b.embedding(64)
    ops.operands(x.inputs[0])["gamma"].values[7] = 300
    y = b.fc(x, 64)
    ops.operands(y.inputs[0])["kernel"].values[:, 7] /= 300
    model, feeds = b.model(y=y), {"input_ids": feeds_for(np.ones((4, 50)))["input_ids"]}
    found, wanted = (reference(m, feeds)["y"] for m in (as_reference(lowered_for(model, "int8", feeds)), model))
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)


def test_int8_keeps_attention_that_is_far_from_zero():
    """Room is added to a channel's range on its outer side, and none is taken from the other."""
    model, feeds = encoder(layers=1), feeds_for(np.ones((4, 20)))
    projection = next(node for node in model.graph.nodes if ops.is_plugin(node, ops.QKVToContext)).i()
    ops.operands(projection)["bias"].values[:] += 10
    lowered = as_reference(lowered_for(model, "int8", feeds))
    found, wanted = (reference(m, feeds)["hidden"] for m in (lowered, model))
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def test_int8_ranges_reach_past_narrow_examples(bert_onnx, tmp_path):
    """Ranges from these alone would clip most other inputs."""
    ids = np.full((8, 3), 5)
    np.savez(tmp_path / "inputs.npz", input_ids=ids, attention_mask=ids > 0, token_type_ids=ids * 0)
    sizes = {"batch_size": (1,), "sequence_length": (40,), "backend": "direct"}
    build(bert_onnx, tmp_path / "engine", Settings(precision="int8", calib=str(tmp_path / "inputs.npz"), **sizes))
    assert min(verdict.least_cosine for verdict in validate(tmp_path / "engine").verdicts) > 0.99


def test_trained_ranges_need_no_examples(build_8, precision, bert_onnx, tmp_path, capsys):
    quantised.by_onnxruntime(bert_onnx, tmp_path / "trained.onnx")
    build_8(tmp_path / "trained.onnx", tmp_path / "engine")
    assert (
        f"{precision.upper()}: 8 of 8 linear layers, 100% of their work. The ranges are the model's own"
        in capsys.readouterr().err
    )
    assert min(verdict.least_cosine for verdict in validate(tmp_path / "engine").verdicts) > 0.98


def test_model_that_relies_on_its_clamps_keeps_them(build_8, tmp_path, capsys):
    """Under a first-token head too, where the last layer would otherwise run on that token alone, in FP16."""
    peaks = {"q": 0.5, "k": 0.5, "v": 0.5, "out": 0.1, "up": 0.5, "down": 0.1}
    module = quantised.fake_quantised(peaks, norm=lambda norm, a, b: norm(a + b), head=lambda x, mask: x[:, 0])
    module.down.linear.weight.data *= 8
    module.down.steps *= 8
    path = spellings.export(tmp_path / "model.onnx", module=module)
    fuse(path, tmp_path / "fused.onnx", Settings())
    with pytest.raises(BertfuseError, match="build with --int8"):
        validate(tmp_path / "fused.onnx")
    build_8(path, tmp_path / "engine")
    assert "4 of 4 linear layers" in capsys.readouterr().err
    assert min(verdict.least_cosine for verdict in validate(tmp_path / "engine").verdicts) > 0.995


def test_clamp_that_cannot_be_kept_is_named(capsys):
    b = Builder()
    model = b.model(y=b.fc(b.fc(b.embedding(64), 64), 8))
    first, head = (node.name for node in model.graph.nodes if ops.is_plugin(node, ops.FC))
    trained.store(model, {first: (-1, 1), head: (-1, 1)})
    restructured = lowering.restructure(model).model
    assert list(choose_gemms(model, Settings(precision="int8"), print, restructured).ranges) == [first]
    assert f"not clipped: {head}." in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"PK\3\4 cut short", b"text"])
def test_damaged_tensors_are_refused(content, tmp_path):
    (path := tmp_path / "inputs.NPZ").write_bytes(content)
    with pytest.raises(BertfuseError, match=r"is not an \.npz file"):
        draw(path, encoder(layers=1), 8)


def test_missing_examples_are_asked_for(build_8, bert_onnx, tmp_path):
    with pytest.raises(BertfuseError, match="give --calib FILE"):
        build_8(bert_onnx, tmp_path / "engine")


def test_ampere_takes_int8_and_not_fp8(bert_onnx, tmp_path):
    settings = {
        "arch": "sm_80",
        "backend": "direct",
        "batch_size": (1,),
        "sequence_length": (40,),
        "calib": str(SENTENCES),
    }
    with pytest.raises(BertfuseError, match=r"sm_89 \(Ada\) or newer"):
        build(bert_onnx, tmp_path / "engine", Settings(precision="fp8", **settings))
    build(bert_onnx, tmp_path / "engine", Settings(precision="int8", **settings))
    assert inspect(tmp_path / "engine")["plugin_nodes"]["FCSkip"] == 4

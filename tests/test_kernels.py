"""The kernels against the ops' reference bodies: in Triton's interpreter, and compiled on a GPU."""

import importlib.metadata

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from pipeline.passes import lowering
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.dtypes import PRECISIONS
from pipeline.plugins.launches import portable_tiles, tiles
from pipeline.plugins.ops.bodies import ACTIVATIONS, CHOICES, POOLINGS, RISING_ACTIVATIONS
from pipeline.plugins.ops.body_parts import LOWEST
from tests.attending import paddings
from tests.graphs import (
    FAMILIES,
    WORDS,
    Builder,
    assert_close,
    encoder,
    family,
    feeds_for,
    lowered_for,
    on_gpu,
    open_library,
    pre_norm,
    ragged,
    reference,
)

MASKS = ["11100", "00111", "10101", "11111", "00001"]
_OLD_TRITON = tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) <= (3, 6)
_INTERPRETER = pytest.mark.skipif(_OLD_TRITON, reason="Triton 3.6's interpreter fails on loops with variable bounds")


@pytest.fixture(
    params=[
        pytest.param(("interpreter", 100), marks=_INTERPRETER, id="interpreter-tma"),
        pytest.param(("interpreter", 89), marks=_INTERPRETER, id="interpreter-pointers"),
        pytest.param(("gpu", None), marks=pytest.mark.gpu, id="gpu"),
        pytest.param(("gpu", 89), marks=pytest.mark.gpu, id="gpu-as-sm_89"),
    ]
)
def run(request, tmp_path):
    where, features = request.param

    def run(model, feeds, precision="fp16", examples=None):
        examples = examples or feeds
        batch, sequence = next(iter(feeds.values())).shape[:2]
        if where == "gpu":
            return on_gpu(model, open_library(tmp_path), batch, sequence, precision, features, examples).run_arrays(
                feeds
            )
        if precision == "bf16":
            pytest.skip("Triton's interpreter multiplies BF16 wrongly")
        from tests.interpreter import interpret

        return interpret(
            lowered_for(model, precision, examples), feeds, Architecture(features, features), batch, sequence
        )

    return run


def assert_runs_right(run, model, feeds, precision="fp16", tolerance=4e-3, packed=True):
    found, wanted = run(model, feeds, precision), reference(model, feeds)
    for name in wanted:
        assert_close(found[name], wanted[name], feeds.get("attention_mask") if packed else None, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 4e-3), ("bf16", 3e-2), ("fp32", 1e-5)])
def test_right_left_and_holed_masks(run, precision, tolerance):
    assert_runs_right(run, encoder(), feeds_for(MASKS), precision, tolerance)


@pytest.mark.parametrize("lengths", [(1,), (7, 3, 1), (4, 4, 4, 4), (129, 64, 65)])
def test_lengths_at_tile_edges(run, lengths):
    assert_runs_right(run, encoder(32, 1), feeds_for(ragged(*lengths)))


@pytest.mark.parametrize(("width", "heads"), [(78, 3), (50, 5), (128, 1)])
def test_awkward_widths(run, width, heads):
    assert_runs_right(run, encoder(width, heads, wider=1), feeds_for(MASKS[:3]))


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize(("precision", "agreement", "loss"), [("fp8", 0.005, 0.02), ("int8", 0.003, 0.008)])
def test_8_bit_gemms_match_their_bodies(run, activation, precision, agreement, loss):
    """A value that the two round differently moves by a whole step, so they agree only far better than with FP32."""
    b = Builder()
    x = b.embedding(64)
    x = b.add(ops.SkipLayerNorm(x=b.fc(b.fc(x, 96, activation), 64), skip=x, **b.norm(64)), None, None, 64)
    model, feeds = b.model(y=b.fc(x, 48)), {"input_ids": feeds_for(np.ones((3, 45)))["input_ids"]}
    bodies = reference(as_reference(lowered_for(model, precision, feeds)), feeds)["y"]
    errors = np.linalg.norm(run(model, feeds, precision)["y"] - bodies, axis=-1)
    assert np.median(errors) < agreement * np.linalg.norm(bodies, axis=-1).mean()
    assert np.linalg.norm(reference(model, feeds)["y"] - bodies) > loss * np.linalg.norm(bodies)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp8", 0.2), ("int8", 0.06)])
def test_8_bit_encoder_stays_near_fp32(run, precision, tolerance):
    assert_runs_right(run, encoder(layers=2), feeds_for(MASKS), precision, tolerance)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_8_bits_saturate_beyond_the_calibration(run, precision):
    """Calibrated on three tokens, many channels overflow. A cast that wrapped round would part from the bodies."""
    model, feeds, few = encoder(), feeds_for(np.ones((2, 40))), feeds_for(["111"], seed=1)
    bodies = reference(as_reference(lowered_for(model, precision, few)), feeds)
    assert_close(run(model, feeds, precision, few)["hidden"], bodies["hidden"], tolerance=0.1)


HEADS = {
    "first token": lambda b, x, mask: b.pool(x, "first"),
    "last token": lambda b, x, mask: b.pool(x, "last_real", mask),
    "hidden states": lambda b, x, mask: x,
    "token labels": lambda b, x, mask: b.fc(x, 3),
    "span logits": lambda b, x, mask: b.add(ops.SpanLogits(x=b.fc(x, 2), column=1), None, None),
    "standard node": lambda b, x, mask: b.add(gs.Node("Neg", inputs=[b.fc(x, 3)]), None, None, 3),
    "padding computed": lambda b, x, mask: b.add(
        gs.Node("Transpose", attrs={"perm": [0, 2, 1]}, inputs=[x]), None, 64, None
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_overflow_at_one_token_spoils_its_whole_sequence_though_int8_has_no_nan(run, head):
    b = Builder()
    x, mask = b.embedding(64), b.input("attention_mask")
    tables = ops.operands(x.inputs[0])
    tables["word_embeddings"].values[:, 0] = tables["position_embeddings"].values[:, 0] = 0
    tables["word_embeddings"].values[7, 0], tables["gamma"].values[0] = 100, 1e4  # word 7 gives 79,000
    model = b.model(y=HEADS[head](b, b.layer(b.layer(x, 2, mask), 2, mask), mask))
    good, feeds = feeds_for(MASKS), feeds_for(MASKS)
    good["input_ids"][good["input_ids"] == 7] = feeds["input_ids"][feeds["input_ids"] == 7] = 8
    feeds["input_ids"][3, 2] = 7
    if head != "padding computed":
        feeds["input_ids"][0, 4] = 7  # under the padding
    found = run(model, feeds, "int8", good)["y"]
    assert np.isnan(found[3]).all()
    assert np.isfinite(np.delete(found, 3, 0)).all()


def test_bad_id_spoils_its_whole_sequence_though_int8_has_no_nan(run):
    good, feeds = feeds_for(MASKS), feeds_for(MASKS)
    feeds["input_ids"][1, 3] = feeds["input_ids"][0, 4] = WORDS  # the second lies under the padding
    found = run(encoder(), feeds, "int8", good)
    assert np.isnan(found["hidden"][1, 2:]).all()
    assert np.isnan(found["pooled"][1]).all()
    assert np.isfinite(np.delete(found["pooled"], 1, 0)).all()


@pytest.mark.parametrize("bad", [2, -10000])
def test_mask_that_is_not_ones_and_zeros_spoils_its_sequence(run, bad):
    feeds = feeds_for(MASKS)
    feeds["attention_mask"][1, 0] = bad
    found = run(encoder(), feeds)["pooled"]
    assert np.isnan(found[1]).all()
    assert np.isfinite(np.delete(found, 1, 0)).all()


@_INTERPRETER
@pytest.mark.parametrize(("batch", "length"), [(1, 33), (5, 33), (15, 600)])
def test_pack_lists_each_rows_position_for_rotary_models(batch, length):
    """One block measures the first two, and the last needs kernels after that."""
    from tests.interpreter import run_node

    (pack, *_) = lowering.lower(family("modernbert", longest=600), PRECISIONS["fp16"]).model.graph.nodes
    mask = np.resize(paddings(length)[::-1], (batch, length))
    layout = run_node(pack, [mask.astype(np.int64)], Architecture(90, 90), 16, 600)
    np.testing.assert_array_equal(layout[batch:].ravel()[: mask.sum()], mask.nonzero()[1])


@_INTERPRETER
def test_pack_groups_sequences_into_tiles():
    from tests.interpreter import run_node

    lengths = np.random.default_rng(0).integers(0, 129, 130)
    (pack, *_) = lowering.lower(encoder(), PRECISIONS["fp16"]).model.graph.nodes
    mask = (np.arange(128) < lengths[:, None]).astype(np.int64)
    layout = run_node(pack, [mask], Architecture(90, 90), *mask.shape)
    sizes, firsts, filled = np.maximum(lengths, 1), [], 0  # the pooler's token 0 is always kept
    for b, size in enumerate(sizes):
        if b % 64 == 0 or filled + size > 128:
            firsts, filled = [*firsts, b], 0
        filled += size
    np.testing.assert_array_equal(layout[: len(sizes), :3].T, [sizes.cumsum() - sizes, sizes, lengths])
    np.testing.assert_array_equal(layout[: layout[0, 4], 5:7].T, [firsts, layout[firsts, 0]])


def test_row_without_real_token_is_finite_and_harms_no_other(run):
    model, feeds = encoder(), feeds_for(["11100", "00000", "01111"])
    found, wanted = run(model, feeds), reference(model, feeds)
    assert np.isfinite(found["pooled"]).all()
    assert_close(found["hidden"], wanted["hidden"], feeds["attention_mask"])
    assert_close(found["pooled"][::2], wanted["pooled"][::2])


@pytest.mark.parametrize("bad", [-1, WORDS, 2**32 + 5])
def test_bad_id_gives_nan_for_its_sequence_alone(run, bad):
    model, feeds = encoder(activation="relu"), feeds_for(MASKS[:3])
    wanted = reference(model, feeds)
    feeds["input_ids"][1, 3] = feeds["input_ids"][0, 4] = bad  # the second lies under padding
    found = run(model, feeds)
    assert np.isnan(found["hidden"][1, 2:]).all()
    assert np.isnan(found["pooled"][1]).all()
    assert_close(found["hidden"][::2], wanted["hidden"][::2], feeds["attention_mask"][::2])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1.5e-3), ("fp32", 2e-6)])
def test_activations(run, activation, precision, tolerance):
    b = Builder()
    node = ops.FC(
        x=b.input("x", np.float32, 16), kernel=b.constant(np.eye(16)), bias=b.constant([0] * 16), activation=activation
    )
    model = b.model(y=b.add(node, None, None, 16))
    points = np.concatenate([np.linspace(-9, 9, 1020), [-6e4, -300, 300, 6e4]]).astype(np.float16).astype(np.float32)
    feeds = {"x": points.reshape(2, -1, 16)}
    np.testing.assert_allclose(run(model, feeds, precision)["y"], reference(model, feeds)["y"], tolerance, tolerance)


@pytest.mark.parametrize(("rows", "n", "k"), [(1, 2, 64), (65, 9, 40), (130, 264, 72), (12000, 128, 16)])
def test_gemm_edges(run, rows, n, k):
    b = Builder()
    model = b.model(y=b.fc(b.fc(b.input("x", np.float32, k), n), 8))
    assert_runs_right(run, model, {"x": b.weight(1, rows, k, scale=1).values})


@pytest.mark.parametrize(
    ("features", "shape"), [(89, (128, 256, 64)), (89, (64, 128, 64)), (100, (128, 256, 64)), (100, (128, 128, 32))]
)
@_INTERPRETER
def test_portable_tile_past_its_edges(features, shape, monkeypatch):
    from tests.interpreter import interpret

    def ranked(problem, rows):
        """The most split one first."""
        return [tile for tile in portable_tiles.candidates(problem, rows) if (tile.m, tile.n, tile.k) == shape][::-1]

    monkeypatch.setattr(tiles, "ranked", ranked)
    b = Builder()
    skip, x = b.embedding(264), b.input("x", np.float32, 1032 if shape[:2] == (64, 128) else 136)
    summed = b.add(ops.SkipLayerNorm(x=b.fc(x, 264), skip=skip, **b.norm(264)), None, None, 264)
    model, ids = b.model(y=b.fc(summed, 136, "gelu", gated=True)), np.arange(130).reshape(1, -1) % WORDS
    feeds = {"x": b.weight(1, 130, x.shape[-1], scale=1).values, "input_ids": ids}
    found = interpret(lowered_for(model, "fp16"), feeds, Architecture(features, features), 1, 130)
    assert_close(found["y"], reference(model, feeds)["y"], np.ones_like(ids), 4e-3)


def test_split_depth_is_summed_by_the_norm(run):
    b = Builder()
    skip, x = b.embedding(40), b.input("x", np.float32, 1600)
    model = b.model(y=b.add(ops.SkipLayerNorm(x=b.fc(x, 40), skip=skip, **b.norm(40)), None, None, 40))
    assert_runs_right(run, model, {"x": b.weight(2, 3, 1600, scale=1).values, "input_ids": np.arange(6).reshape(2, 3)})


@pytest.mark.parametrize(
    ("row", "normal", "precision"),
    [
        ([8000, -8000] * 384, [1, -1] * 384, "fp16"),
        ([256] * 767 + [255], [0.036108] * 767 + [-27.6948], "fp16"),
        ([100.1] * 768, [0] * 768, "fp16"),
        ([100.1] * 768, [0] * 768, "fp32"),
    ],
)
def test_layer_norm_on_hard_rows(run, row, normal, precision):
    b = Builder()
    x, skip = b.input("x", np.float32, 768), b.input("skip", np.float32, 768)
    node = ops.SkipLayerNorm(x=x, skip=skip, gamma=b.constant([1] * 768), beta=b.constant([0.25] * 768), epsilon=1e-12)
    feeds = {"x": np.float32(row).reshape(1, 1, -1), "skip": np.zeros((1, 1, 768), np.float32)}
    found = run(b.model(y=b.add(node, None, None, 768)), feeds, precision)["y"]
    np.testing.assert_allclose(found.ravel() - 0.25, normal, rtol=5e-4, atol=3e-4)


def test_scores_past_the_range_of_fp16(run):
    b = Builder()
    node = ops.QKVToContext(qkv=b.input("qkv", np.float32, 96), num_heads=1, scale=0.125)
    model, feeds = b.model(y=b.add(node, None, None, 32)), {"qkv": b.weight(2, 9, 96, scale=400).values}
    assert_runs_right(run, model, feeds)


def test_relative_bias_follows_the_padded_positions(run):
    b = Builder()
    x = b.layer(b.embedding(32, 9), 2, b.input("attention_mask"), relative_bias=b.weight(2, 17, scale=2))
    assert_runs_right(run, b.model(hidden=x), feeds_for(MASKS))


def test_positions_from_ids_and_token_types(run):
    b = Builder()
    types = {"token_type_ids": b.input("types", np.int32), "token_type_embeddings": b.weight(2, 32)}
    x = b.embedding(32, 80, positions="ids", position_offset=1, **types)
    feeds = feeds_for(ragged(70, 5)[:, ::-1])
    feeds["input_ids"][:, ::3] = 1
    feeds["types"] = b.random.integers(0, 2, (2, 70), np.int32)
    assert_runs_right(run, b.model(hidden=b.layer(x, 1, b.input("attention_mask"))), feeds)


@pytest.mark.parametrize("rows", [1, 5])
def test_explicit_positions(run, rows):
    b = Builder()
    positions = b.input("positions")
    positions.shape = [None, "sequence"]
    model = b.model(hidden=b.embedding(32, position_ids=positions))
    feeds = {"input_ids": feeds_for(MASKS)["input_ids"], "positions": b.random.integers(0, 512, (rows, 5))}
    assert_runs_right(run, model, feeds)


@pytest.mark.parametrize("packed", [True, False])
def test_poolings(run, packed):
    """An unmasked mean reads padded positions, so they are computed too."""
    b = Builder()
    x, mask = b.embedding(32), b.input("attention_mask")
    x = b.layer(x, 1, mask)
    outputs = {mode: b.pool(x, mode, None if mode == "first" else mask) for mode in POOLINGS if mode not in CHOICES}
    outputs["unit"] = b.add(ops.Normalize(x=outputs["mean"]), None, 32)
    if not packed:
        outputs |= {"unmasked": b.pool(x, "mean"), "hidden": x}
    masks = [row + "0" * 30 + row[::-1] for row in MASKS]
    assert_runs_right(run, b.model(**outputs), feeds_for(masks), packed=packed)


def test_classifier_skips_the_last_layers_other_tokens(run):
    b = Builder()
    x = b.layer(b.embedding(32), 1, b.input("attention_mask"))
    assert_runs_right(run, b.model(logits=b.fc(b.pool(x, "first"), 3)), feeds_for(MASKS))


def test_span_logits_are_lowest_at_padding(run):
    b = Builder()
    logits = b.fc(b.layer(b.embedding(32), 1, b.input("attention_mask")), 2)
    model = b.model(
        **{n: b.add(ops.SpanLogits(x=logits, column=i), None, None) for i, n in enumerate(["start", "end"])}
    )
    feeds = feeds_for(MASKS)
    found, wanted = run(model, feeds), reference(model, feeds)
    for name in wanted:
        np.testing.assert_allclose(found[name], np.where(feeds["attention_mask"], wanted[name], LOWEST), atol=5e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(run, name):
    assert_runs_right(run, family(name), feeds_for([row + row[::-1] for row in MASKS[:3]]))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("both_sides", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 4e-3), ("bf16", 3e-2), ("fp32", 1e-5)])
def test_pre_norm(run, kind, both_sides, precision, tolerance):
    model = pre_norm(kind, layers=1, both_sides=both_sides, width=48)
    assert_runs_right(run, model, feeds_for(MASKS[:3]), precision, tolerance)


@pytest.mark.parametrize("rows", [1025, 2049])
def test_statistics_reach_their_reader_at_any_number_of_rows(run, rows):
    b = Builder()
    x = b.words(32)
    for kind in ("layer", "rms"):
        x = b.add(ops.Residual(x=b.normalised(b.fc(b.normalised(x, "rms"), 32), kind), skip=x), None, None, 32)
    assert_runs_right(run, b.model(y=b.normalised(x, "rms")), {"input_ids": np.arange(rows)[None] % WORDS})


@pytest.mark.parametrize(("kind", "both_sides"), [("layer", False), ("rms", False), ("rms", True)])
def test_residual_stream_past_the_range_of_fp16(run, kind, both_sides):
    """One channel passes 100,000, and the last norm hides it, so that the others must still be right."""
    b = Builder()
    x, mask = b.words(64, kind="layer"), b.input("attention_mask")
    for _ in range(2):
        x = b.pre_norm_layer(x, 2, mask, kind, gated=False, both_sides=both_sides)
        ops.operands(x.inputs[0].i())["beta" if both_sides else "bias"].values[3] = 6e4
    y = b.normalised(x, kind)
    gamma = ops.operands(y.inputs[0])["gamma"].values
    gamma *= 1 if kind == "layer" else np.where(np.arange(64) == 3, 0, 1e4)
    assert_runs_right(run, b.model(hidden=y), feeds_for(MASKS[:3]))


def test_stream_that_is_an_output_keeps_its_true_values(run):
    b = Builder()
    x = b.pre_norm_layer(b.words(50, word_scale=3.0), 2, b.input("attention_mask"), "rms", gated=False)
    assert_runs_right(run, b.model(stream=x, hidden=b.normalised(x, "rms")), feeds_for(MASKS[:3]))


@pytest.mark.parametrize("mode", ["first", *CHOICES])
@pytest.mark.parametrize("with_tokens", [False, True])
def test_token_that_is_picked_even_if_it_is_padding(run, mode, with_tokens):
    def head(b, x, mask):
        return {"hidden": x, "picked": b.chosen(x, mode, 7)} if with_tokens else {"y": b.chosen(b.fc(x, 3), mode, 7)}

    feeds = feeds_for(MASKS)
    feeds["input_ids"][0, 3:] = feeds["input_ids"][1, 1:] = feeds["input_ids"][4] = 7
    assert_runs_right(run, pre_norm("rms", 1, head), feeds)


@pytest.mark.parametrize(
    ("mode", "packed", "blind"), [("first", True, [1, 4]), ("last", False, [0]), ("last_word", True, [0, 4])]
)
def test_picked_token_that_sees_only_padding_gives_nan(run, mode, packed, blind):
    def head(b, x, mask):
        return {"y": b.fc(b.chosen(x, mode, 7), 3, "relu"), **({} if packed else {"mean": b.pool(x, "mean")})}

    model = pre_norm("rms", 1, head, reach_back=1, reach_ahead=1, padded_queries="attend_or_mean")
    feeds = feeds_for(["11100", "00111", "01010", "11111", "00001", "00000"])
    feeds["input_ids"][2, 1:] = feeds["input_ids"][4, 3:] = 7
    right = [row for row in range(5) if row not in blind]
    for found in (run(model, feeds)["y"], reference(as_reference(lowered_for(model, "fp16")), feeds)["y"]):
        assert np.flatnonzero(np.isnan(found).any(1)).tolist() == blind
        assert_close(found[right], reference(model, feeds)["y"][right])


@pytest.mark.parametrize(("reach", "packed"), [(0, True), (2, True), (1, False)])
def test_neighbours_of_each_token(run, reach, packed):
    b = Builder()
    x, mask = b.embedding(24), b.input("attention_mask")
    x = b.attention(x, 1, mask) if packed else x
    model = b.model(y=b.add(ops.Neighbours(x=x, mask=mask, reach=reach), None, None, 24 * (2 * reach + 1)))
    assert_runs_right(run, model, feeds_for(MASKS), packed=packed)


def test_capped_scores(run):
    b = Builder()
    context = b.attention(b.embedding(32), 2, b.input("attention_mask"), score_cap=0.7, reach_ahead=0)
    assert_runs_right(run, b.model(context=context), feeds_for(MASKS))


def test_poolings_by_the_mask_give_zeros_for_no_token(run):
    def head(b, x, mask):
        return {mode: b.pool(x, mode, mask) for mode in ("first_real", "last_real")}

    assert_runs_right(run, pre_norm("rms", 1, head), feeds_for(["0110", "0000"]))


@pytest.mark.parametrize("activation", RISING_ACTIVATIONS)
@pytest.mark.parametrize("packed", [True, False])
def test_maximum_over_tokens_of_a_gemm(run, activation, packed):
    b = Builder()
    x, mask = b.embedding(64 if packed else 40), b.input("attention_mask")
    x = b.attention(x, 1, mask) if packed else x
    model = b.model(y=b.pool(b.fc(x, 150, activation), "max", mask))
    masks = ragged(130, 0) if activation == "none" else ragged(9, 0, 3)
    assert_runs_right(run, model, feeds_for(masks[:, ::-1]))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp8", 0.2), ("int8", 0.06)])
def test_8_bit_pre_norm_stays_near_fp32(run, kind, precision, tolerance):
    assert_runs_right(run, pre_norm(kind, layers=1, both_sides=kind == "rms"), feeds_for(MASKS), precision, tolerance)


@pytest.mark.parametrize("lengths", [(9, 40, 512), (513, 7)])
def test_pack_of_a_long_engine_serves_short_and_long_requests(lengths):
    from tests.interpreter import run_node

    (pack, *_) = lowering.lower(encoder(), PRECISIONS["fp16"]).model.graph.nodes
    sizes = np.array(lengths)
    layout = run_node(pack, [ragged(*lengths).astype(np.int64)], Architecture(90, 90), 512, 8192)
    np.testing.assert_array_equal(layout[: len(sizes), :3].T, [sizes.cumsum() - sizes, sizes, sizes])

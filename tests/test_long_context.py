"""Default lengths, profiles bounded by tokens, the memory that follows them, and the choice of precision."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.artifact import record
from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import DIRECT, RTX
from pipeline.artifact.record import Record, Route, Task
from pipeline.artifact.signature import Signature
from pipeline.deploy.triton_batches import fitting
from pipeline.passes import lowering
from pipeline.passes.io import cpu
from pipeline.passes.io.query_blocks import ROWS, in_blocks
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.runtime.blueprint import Blueprint
from pipeline.settings import Settings
from pipeline.stages import precision
from pipeline.stages.profiles import profiles_of
from pipeline.text.batches import Feeder
from pipeline.validation.suite import comparison_of
from tests import graphs

SHORT = [(512, 32), (256, 64), (128, 128), (64, 256), (32, 512)]
LONG = [(16, 1024), (8, 2048), (4, 4096), (2, 8192)]


def embedder(cut, longest=8192):
    model = graphs.family("modernbert", longest=longest)
    model.metadata[record.KEY] = record.as_json(Record(Task.EMBEDDING, {"": Route("pooled", max_length=cut)}))
    return model


@pytest.mark.parametrize(
    ("cut", "longest", "settings", "wanted"),
    [
        (8192, 8192, {}, SHORT + LONG),
        (256, 8192, {}, SHORT),
        (3000, 8192, {}, [*SHORT, *LONG[:2], (5, 3000)]),
        (32768, 2048, {}, SHORT + LONG[:2]),
        (512, 100, {}, [(100, 32), (50, 64), (32, 100)]),
        (8192, 8192, {"batch_size": (1,)}, [(1, 512), (1, 8192)]),
        (2048, 8192, {"batch_size": (8,)}, [(8, 512), (4, 1024), (2, 2048)]),
        (8192, 8192, {"sequence_length": (1024,)}, [(32, 1024)]),
        (8192, 8192, {"attention_plugin": False}, SHORT),
    ],
)
def test_profiles(cut, longest, settings, wanted):
    assert profiles_of(embedder(cut, longest), Settings(**settings)) == wanted


def test_texts_are_batched_by_tokens():
    groups = Feeder(Signature.of(embedder(8192).graph)).groups(SHORT + LONG, [20] * 600 + [8000] * 2 + [500] * 32)
    assert list(map(len, groups)) == [2, 32, 512, 88]


def test_triton_batches_are_split_by_tokens():
    requests = [{"ids": np.zeros(shape)} for shape in [(300, 9), (200, 32), (1, 33), (1, 8000), (1, 5)]]
    assert [len(part) for part in fitting(requests, SHORT + LONG)] == [2, 2, 1]


def test_memory_follows_the_tokens(tmp_path):
    graph = graphs.lowered_for(graphs.family("modernbert", layers=1, longest=8192), "fp16").graph
    attach_kernels(graph, Architecture.named("sm_80"), 512, 8192, tokens=16384)
    blueprint = Blueprint(graphs.open_library(tmp_path), graph.nodes, graph.inputs)

    def room(profiles):
        return blueprint.place([(profile,) * len(graph.inputs) for profile in profiles], graph.outputs)[-1]

    assert max(room([profile]) for profile in SHORT + LONG) <= room(SHORT + LONG) <= 1.1 * room([(32, 512)])


@pytest.mark.parametrize("name", ["modernbert", "qwen"])
def test_attention_in_blocks_gives_the_same(name):
    blocked = in_blocks(model := graphs.family(name))
    assert sum(node.op == "Loop" for node in blocked.graph.nodes) == 2
    session = cpu.open_session(blocked)
    for length in (1, ROWS, ROWS + 1, 2 * ROWS + 7):
        feeds = graphs.feeds_for(graphs.ragged(length, (length + 1) // 2)[:, ::-1])
        for output, wanted in graphs.reference(model, feeds).items():
            np.testing.assert_allclose(cpu.run_checked(session, feeds)[output], wanted, atol=2e-5)


def louder(gated, gain):
    """Its gates' products, or else what they add to the residual, are about this many times as large."""
    model = graphs.family("qwen")
    gate = next(node for node in model.graph.nodes if node.attrs.get("gated"))
    kernel = ops.operands(gate if gated else gate.outputs[0].outputs[0])["kernel"]
    kernel.values = kernel.values * gain ** (0.5 if gated else 1)
    return model


def chosen(model, wanted="", backend=DIRECT):
    return precision.choose(model, wanted, backend, lowering.PluginConfig())


def test_large_residual_is_held_in_fp16_only_by_our_kernels(capfd):
    model = louder(gated=False, gain=1e5)
    assert chosen(model) == "fp16"
    assert "scaled down" in "".join(capfd.readouterr())
    assert chosen(model, backend=RTX) == "bf16"


def test_overflow_chooses_bf16_or_is_an_error(capfd):
    model = louder(gated=True, gain=1e5)
    assert chosen(model) == "bf16"
    assert "Choosing BF16" in "".join(capfd.readouterr())
    for wanted in ("fp16", "fp8"):
        with pytest.raises(BertfuseError, match=f"--{wanted} would overflow.*--bf16"):
            chosen(model, wanted)


@pytest.mark.parametrize(("name", "is_blind"), [("deberta", True), ("modernbert", True), ("nomic", False)])
def test_engine_that_computes_padding_is_not_judged_where_that_sees_nothing(name, is_blind):
    config = lowering.PluginConfig(remove_input_padding=False)
    model = lowering.lower(graphs.family(name), np.dtype("float16"), config=config).model
    engine = Artifact(Path(), model, SimpleNamespace(precision="fp16"), Signature.of(model.graph), None)
    assert list(comparison_of(engine, []).unpadded) == ["hidden"] * is_blind

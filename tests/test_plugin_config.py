"""Each plugin, and padding removal, can be switched off."""

import itertools

import numpy as np
import pytest

import pipeline
from pipeline.artifact.manifest import Manifest
from pipeline.artifact.signature import Signature
from pipeline.passes import lowering
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins.dtypes import FLOAT32
from tests.graphs import assert_close, encoder, feeds_for, reference

OPS = ("EmbLayerNorm", "QKVToContext", "SkipLayerNorm", "FC")
SWITCHES = ("embedding_plugin", "attention_plugin", "skip_layer_norm_plugin", "gemm_plugin", "remove_input_padding")


@pytest.mark.parametrize("enabled", list(itertools.product([True, False], repeat=5)))
def test_every_combination_is_right(enabled):
    disabled = frozenset(op for op, on in zip(OPS, enabled, strict=False) if not on)
    model, feeds = encoder(layers=2), feeds_for(["11100", "00111", "10101"])
    lowered = lowering.lower(model, FLOAT32, config=lowering.PluginConfig(disabled, enabled[4]))
    assert not [node.op for node in lowered.model.graph.nodes if any(op in node.op for op in disabled)]
    packs = bool(Signature.of(lowered.model.graph).unpadded)
    assert packs == (enabled[4] and disabled <= {"SkipLayerNorm"})
    assert packs != any("padding is computed" in note for note in lowered.notes)
    found = reference(as_reference(lowered.model), feeds)
    for name, wanted in reference(model, feeds).items():
        assert_close(found[name], wanted, feeds["attention_mask"] if packs else None, 1e-5)


@pytest.mark.parametrize(
    "settings", [*({name: False} for name in SWITCHES), {"precision": "fp32"}, {"precision": "bf16"}], ids=str
)
def test_engine_validates(settings, bert_onnx, tmp_path, capsys):
    """On the GPU if there is one, and else on the reference bodies."""
    config = {"backend": "direct", "batch_size": 3, "sequence_length": 40, **settings}
    manifest = Manifest.load(pipeline.compile(bert_onnx, tmp_path / "engine", config=config))
    said = capsys.readouterr().err
    assert ("This will cost speed" in said) == ("precision" not in settings)
    assert ("slower than PyTorch" in said.partition("Building")[0]) == ("attention_plugin" in settings)
    assert said.endswith("its attention runs on the CPU.\n" if "attention_plugin" in settings else "\nPassed.\n")
    assert np.array_equal([each.limit for each in manifest.signature.inputs], [200, 2, 2])

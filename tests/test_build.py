"""Lowering, compiling for each GPU, TensorRT's builder, and the engine folder."""

import importlib.util
import itertools
import json
import math
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import triton

from pipeline import BertfuseError, Session, files
from pipeline.artifact.manifest import Manifest
from pipeline.artifact.saving import save_model
from pipeline.artifact.signature import Signature
from pipeline.backends import open_engine, tensorrt
from pipeline.passes import lowering
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import constants
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import cache, ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.codegen.warpgroups import aligned
from pipeline.plugins.dtypes import BFLOAT16, FLOAT16, FLOAT32
from pipeline.plugins.launches import plan_of, portable_tiles
from pipeline.plugins.launches.attaching import plans_of
from pipeline.settings import Settings
from pipeline.stages.build import build, build_into, engine_folder
from pipeline.stages.validate import validate
from tests import spellings
from tests.graphs import Builder, assert_close, encoder, feeds_for, reference

SMALL = {"backend": "direct", "batch_size": (2,), "sequence_length": (16,)}
needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")


def dumped(binary, folder, option):
    (folder / "kernel.cubin").write_bytes(binary.cubin)
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    return subprocess.run([tool, option, folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("arch", "instructions"),
    [
        ("sm_80", ["HMMA", "LDGSTS"]),
        ("sm_86", ["HMMA", "LDGSTS"]),
        ("sm_89", ["HMMA", "LDGSTS"]),
        ("sm_90", ["HGMMA", "UTMALDG", "ACQBULK"]),
        ("sm_100", ["UTCHMMA", "UTMALDG", "ACQBULK"]),
        ("sm_120", ["HMMA", "UTMALDG", "ACQBULK"]),
    ],
)
def test_bert_base_compiles_to_tensor_core_code_within_shared_memory(arch, instructions, tmp_path):
    graph, target = lowering.lower(encoder(768, 12, layers=2), FLOAT16).model.graph, Architecture.named(arch)
    plans = plans_of(graph.nodes, target, 32, 512)
    launches = {node.name: plan.launches for node, plan in zip(graph.nodes, plans, strict=True)}
    binaries = compile_all(job_of(launch, target) for each in launches.values() for launch in each)
    assert max(binary.shared_bytes for binary in binaries.values()) <= target.shared_bytes
    widest = launches[next(node.name for node in graph.nodes if node.op == "NormFC")][-1]
    binary = binaries[job_of(widest, target)]
    toolkit = re.search(r"(?:toolkit=|Tool Kit Version: )(\d+)\.?\d", dumped(binary, tmp_path, "-elf"))
    assert toolkit[1] == "12", "a CUDA 12 driver could not load it"
    code = dumped(binary, tmp_path, "-sass")
    assert [name for name in instructions if name not in code] == []


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_largest_tiles_that_tuning_tries_fit_in_shared_memory(arch):
    graph, target = lowering.lower(encoder(768, 12), FLOAT16).model.graph, Architecture.named(arch)
    (node,) = (node for node in graph.nodes if node.op == "NormFC")
    plans = [
        plan_of(node, target, 1, 64, lambda problem, rows, index=index: portable_tiles.candidates(problem, rows)[index])
        for index in (0, 2)
    ]
    binaries = compile_all(job_of(plan.launches[0], target) for plan in plans)
    assert [0.75 < binary.shared_bytes / target.shared_bytes <= 1 for binary in binaries.values()] == [True, True]


@pytest.mark.parametrize("heads", [12, 24])
def test_attention_has_one_launch_for_each_shape_and_spreads_its_blocks(heads):
    graph, target = lowering.lower(encoder(768, heads), FLOAT16).model.graph, Architecture.named("sm_90")
    (node,) = (node for node in graph.nodes if node.op == "FCQKVToContext")
    launches = [each for each in plan_of(node, target, 64, 512).launches if "attention" in each.kernel]
    for batch, sequence in itertools.product(range(1, 65), (1, 20, 64, 65, 128, 200, 512)):
        (launch,) = (each for each in launches if each.when.evaluate([(batch, sequence)], 132))
        sharing = math.ceil(launch.grid.evaluate([(batch, sequence)], 132) / 132)
        if launch.head and sharing <= 4:
            fitting = 228 * 1024 // (launch.head + aligned(launch.tail) + 1024)  # the GPU keeps 1 KiB a block
            assert fitting == sharing if launch.warpgroups == 1 else fitting < sharing  # those serve a full GPU


def test_writers_and_readers_of_statistics_agree_on_their_slots():
    graph, target = lowering.lower(encoder(384, 12, layers=2), FLOAT16).model.graph, Architecture.named("sm_90")
    plans = [
        plan_of(node, target, 64, 128) for node in graph.nodes if node.op in ("FCSkip", "FCQKVToContext", "NormFC")
    ]
    launches = [each for plan in plans for each in plan.launches]
    launches = [each for each in launches if each.arguments.get("statistics") or each.arguments.get("y_statistics")]
    for shape in [(1, 128), (3, 43), (16, 128), (17, 121), (64, 128)]:
        running = [each.arguments for each in launches if each.when.evaluate([shape], 132)]
        assert len({each["GEMM"].epilogue.slots if "GEMM" in each else each["SLOTS"] for each in running}) == 1


def test_lowered_graph_computes_what_the_fused_one_does():
    model, feeds = encoder(layers=3), feeds_for(["11100", "00111", "10101"])
    lowered = lowering.lower(model, FLOAT32).model
    assert Counter(node.op for node in lowered.graph.nodes)["FinishNorm"] == 1
    found = reference(as_reference(lowered), feeds)
    for name, wanted in reference(model, feeds).items():
        assert_close(found[name], wanted, feeds["attention_mask"], 1e-5)


def test_weight_past_fp16_is_named_with_a_way_out():
    model = encoder()
    tensor = next(tensor for tensor in constants(model.graph) if tensor.shape == (256, 64))
    tensor.name, tensor.values[3, 3] = "l0_intermediate_dense_kernel", 1e5
    with pytest.raises(BertfuseError, match=r"'l0_intermediate_dense_kernel'.*--bf16"):
        lowering.lower(model, FLOAT16)
    assert lowering.lower(model, BFLOAT16).notes == []


def test_head_past_the_kernels_limit_runs_as_standard_nodes():
    model, feeds = encoder(288, 1), feeds_for(["110", "011"])
    lowered = lowering.lower(model, FLOAT16)
    assert "heads are wider than 256" in lowered.notes[0]
    assert_close(reference(as_reference(lowered.model), feeds)["hidden"], reference(model, feeds)["hidden"])


def test_partly_fused_graph_builds_and_says_what_it_costs(tmp_path, capsys):
    build(
        spellings.export(tmp_path / "model.onnx", mask=spellings.additive_mask(-5.0)),
        tmp_path / "engine",
        Settings(**SMALL),
    )
    said = capsys.readouterr().err
    assert "padding is computed" in said
    assert "on the CPU" in said
    assert "1 Softmax" in said
    assert not Manifest.load(tmp_path / "engine").signature.unpadded
    validate(tmp_path / "engine")


def test_folder_holds_what_the_manifest_lists(bert_engine):
    import transformers

    manifest = Manifest.load(bert_engine)
    assert files.files_in(bert_engine) == sorted([*manifest.checksums, "manifest.json"])
    assert manifest.profiles == [[8, 130]]
    assert transformers.AutoTokenizer.from_pretrained(bert_engine / "tokenizer")("a")["input_ids"] == [2, 5, 3]
    lowered = onnx.load(bert_engine / "lowered.onnx")
    assert not lowered.functions
    assert {node.domain for node in lowered.graph.node} == {ops.DOMAIN}
    assert [output.type.tensor_type.elem_type for output in lowered.graph.output] == [onnx.TensorProto.FLOAT] * 2


BAD_PROFILES = ([], None, [[8]], [[0, 8]], [[8, "130"]], [[8, 1.5]])


def with_profiles(profiles):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"profiles": profiles}))


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("libbertfuse.so", Path.unlink, r"libbertfuse\.so is missing"),
        (
            "lowered.onnx",
            lambda path: path.write_bytes(path.read_bytes()[:999]),
            r"lowered\.onnx is damaged.*manifest's",
        ),
        ("manifest.json", lambda path: path.write_text("{"), r"manifest\.json is damaged"),
        ("manifest.json", lambda path: path.write_text(json.dumps({"format": 99})), "format 99, this release reads 4"),
        *(("manifest.json", with_profiles(bad), r"manifest\.json is damaged") for bad in BAD_PROFILES),
    ],
)
def test_damaged_folder_is_refused(bert_engine, tmp_path, name, damage, said):
    damage(shutil.copytree(bert_engine, tmp_path / "engine") / name)
    with pytest.raises(BertfuseError, match=said):
        Session(tmp_path / "engine")


def test_engines_own_graph_is_no_input_of_build(bert_engine, tmp_path):
    with pytest.raises(BertfuseError, match="is an engine's lowered graph"):
        build(bert_engine / "lowered.onnx", tmp_path / "engine", Settings(backend="direct"))
    assert not any(tmp_path.iterdir())


def test_engine_for_another_architecture_names_both(bert_engine):
    manifest, device = Manifest.load(bert_engine), SimpleNamespace(arch="sm_87", index=0, name="Orin")
    with pytest.raises(BertfuseError, match=f"built for {manifest.arch}.* is sm_87.*--arch sm_87"):
        open_engine(bert_engine, manifest, device)


def test_rebuild_replaces_an_engine_but_no_file_of_the_users(bert_onnx, bert_engine, tmp_path):
    folder = shutil.copytree(bert_engine, tmp_path / "engine")
    build(bert_onnx, folder, Settings(**SMALL))
    assert Manifest.load(folder).profiles == [[2, 16]]
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(BertfuseError, match=r"holds notes\.txt"):
        build(bert_onnx, folder, Settings(**SMALL))
    assert (folder / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["engine"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"arch": "sm_75"}, "too old"),
        ({"arch": "hopper"}, "unknown GPU architecture"),
        ({"sequence_length": (131,)}, "ends at 130"),
        ({"batch_size": (10**9,)}, "too large"),
    ],
)
def test_impossible_settings_leave_nothing(bert_onnx, tmp_path, settings, said):
    with pytest.raises(BertfuseError, match=said):
        build(bert_onnx, tmp_path / "new" / "engine", Settings(**{**SMALL, **settings}))
    assert not list(tmp_path.iterdir())


def test_damaged_cache_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTFUSE_CACHE", str(tmp_path))
    b, target = Builder(), Architecture.named("sm_80")
    (node,) = b.model(y=b.add(ops.Normalize(x=b.input("x", np.float32, 8)), None, None, 8)).graph.nodes
    jobs = [job_of(launch, target) for launch in plan_of(node, target, 1, 1).launches]
    wanted = compile_all(jobs)
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compile_all(jobs) == wanted


@needs_rtx
def test_tensorrt_rtx_builds_an_engine_with_two_profiles(bert_onnx, tmp_path):
    options = ["--backend", "tensorrt-rtx", "-b", "1", "-b", "4", "-s", "64", "-w", "512", "-o", tmp_path / "engine"]
    subprocess.run([sys.executable, "-m", "pipeline", "build", bert_onnx, *options], check=True)
    manifest = Manifest.load(tmp_path / "engine")
    assert manifest.profiles == [[1, 64], [4, 64]]
    assert manifest.tensorrt_version
    assert (tmp_path / "engine" / "model.engine").stat().st_size > 100_000
    assert "libbertfuse.so" not in manifest.checksums
    with pytest.raises(BertfuseError, match=f"tensorrt-rtx 0.9, but this is {manifest.tensorrt_version}: build it"):
        tensorrt.load(tmp_path / "engine", replace(manifest, tensorrt_version="0.9"), None)
    validate(tmp_path / "engine")


@needs_rtx
@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("y = Det(x)", r"(?s)could not parse.*Det"),
        ("w = Constant<value_floats=[1.0, 2.0, 3.0]>() y = Add(x, w)", r"(?s)could not build.*profile"),
    ],
)
def test_parser_and_builder_errors_are_passed_on(body, said, tmp_path):
    text = f'<ir_version: 10, opset_import: ["": 18]> g (float[b, s] x) => (float[b, s] y) {{{body}}}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "lowered.onnx")
    signature = Signature.of(read_model(tmp_path / "lowered.onnx").graph)
    with pytest.raises(BertfuseError, match=said):
        tensorrt.build("tensorrt-rtx", tmp_path, 0, signature, [(2, 8)], Settings(), lambda *_: None)


@needs_rtx
def test_ctrl_c_stops_tensorrts_builder(tmp_path):
    save_model(model := lowering.lower_to_standard(encoder(), FLOAT16).model, tmp_path / "lowered.onnx")
    pressed = []

    def press_once(*_):
        if not pressed:
            pressed.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        tensorrt.build("tensorrt-rtx", tmp_path, 0, Signature.of(model.graph), [(2, 8)], Settings(), press_once)
    assert not (tmp_path / "model.engine").exists()


@pytest.mark.parametrize(("width", "heads"), [(64, 2), (312, 12)])
def test_hidden_states_are_normalised_while_unpacked(width, heads, tmp_path):
    model, feeds = encoder(width, heads), feeds_for(["11100", "00111", "10101"])
    with engine_folder(tmp_path / "engine") as folder:
        build_into(folder, model, None, Settings(backend="direct", arch="sm_80", batch_size=(3,), sequence_length=(8,)))
    lowered = read_model(tmp_path / "engine" / "lowered.onnx")
    (unpack,) = (node for node in lowered.graph.nodes if node.op == "Unpack")
    assert unpack.i().op == "FCSkip"
    found = reference(as_reference(lowered), feeds)
    for name, wanted in reference(model, feeds).items():
        assert_close(found[name], wanted, feeds["attention_mask"])


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8])
def test_mask_of_one_byte_is_cast_before_the_plugins(dtype):
    b = Builder()
    model = b.model(y=b.layer(b.embedding(64), 2, b.input("attention_mask", dtype)))
    (pack,) = (node for node in lowering.lower(model, FLOAT16).model.graph.nodes if node.op == "Pack")
    assert pack.inputs[0].dtype == np.int32

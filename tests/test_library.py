"""The C++ library: its fields, its build phase, and loading it into the real TensorRT lean runtime."""

import importlib.util
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from pipeline import BertfuseError, files
from pipeline.passes import lowering
from pipeline.plugins import library, ops
from pipeline.plugins.dtypes import FLOAT16
from pipeline.plugins.encoding import FIELDS
from pipeline.plugins.target import Target
from pipeline.runtime.blueprint import Blueprint
from tests.graphs import Builder, open_library

needs_lean = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_lean_bindings"), reason="needs TensorRT's lean runtime"
)


@pytest.fixture(scope="module")
def every_op():
    b = Builder()
    x, mask = b.embedding(64), b.input("attention_mask")
    x = b.layer(x, 2, mask)
    qkv = b.fc(x, 192)
    context = b.add(ops.QKVToContext(qkv=qkv, mask=mask, num_heads=2, scale=0.2), None, None, 64)
    x = b.add(ops.SkipLayerNorm(x=context, skip=x, **b.norm(64)), None, None, 64)
    unit = b.add(ops.Normalize(x=b.pool(x, "mean", mask)), None, 64)
    model = lowering.lower(
        b.model(qkv=qkv, unit=unit, start=b.add(ops.SpanLogits(x=b.fc(x, 2)), None, None)), FLOAT16
    ).model
    lowering.attach_kernels(model.graph, Target.named("sm_90"), 2, 32)
    assert {node.op for node in model.graph.nodes} == set(ops.OPS)
    return model


@pytest.fixture
def plugins(tmp_path):
    return open_library(tmp_path)


def fields_of(node):
    return {name: node.attrs[name].values.copy() for name in FIELDS}


def test_builds_without_warnings_and_links_to_neither_cuda_nor_tensorrt(tmp_path):
    (path := tmp_path / "strict.so").write_bytes(library.build_library(["-Werror", "-Wpedantic"]))
    needed = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
    assert "libstdc++" in needed
    assert "cuda" not in needed
    assert "nvinfer" not in needed


def test_build_phase_gives_shapes_and_workspace(plugins, every_op):
    graph = every_op.graph
    blueprint, shapes = Blueprint(plugins, graph.nodes, graph.inputs), ((2, 31), (2, 31))
    assert [blueprint.shape_of(tensor, shapes) for tensor in graph.outputs] == [(2, 31, 192), (2, 64), (2, 31)]
    assert max(blueprint.configure(shapes)) >= 2 * 31 * 192 * 2


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (None, "is missing"),
        (lambda v: v[:-3], "short"),
        (lambda v: v.astype(np.float32), "has type"),
        (lambda v: v[:0], "empty"),
    ],
)
def test_damaged_field_is_named(plugins, every_op, name, damage, said):
    fields = fields_of(node := every_op.graph.nodes[0])
    values = fields.pop(name)
    with pytest.raises(BertfuseError, match=f"'{name}'.*{said}"):
        plugins.create(node.op, fields | ({name: damage(values)} if damage else {}))


def test_plans_damaged_under_a_valid_checksum_never_crash(plugins, every_op, capfd):
    random, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        fields = fields_of(node := every_op.graph.nodes[random.integers(len(every_op.graph.nodes))])
        plan = fields["plan"]
        plan[random.integers(1, len(plan), 2)] = random.choice([-1, 0, 1, 7, 9, 10, 11, 200, 2**31 - 1], 2)
        plan.view(np.uint32)[0] = zlib.adler32(fields["kernels"], zlib.adler32(plan[1:]))
        try:
            plugins.create(node.op, fields).reloaded().attached()
        except BertfuseError as error:
            assert "'plan' is malformed" in str(error)
            refused += 1
    assert 500 < refused < 1500


_IN_TENSORRT = """
import ctypes, shutil, sys
from pathlib import Path
import tensorrt_lean_libs, tensorrt_lean_bindings as trt
from pipeline.backends.tensorrt import register_plugins
from pipeline.passes.reading import read_model
from pipeline.plugins import ops

folder, steps = Path(sys.argv[1]), sys.argv[2:]
registry, path = trt.get_plugin_registry(), folder / "libbertfuse.so"
for step in steps:
    if step == "open":
        ctypes.CDLL(str(path))
    elif step == "load_library":
        assert registry.load_library(str(path))
    else:
        register_plugins(trt, Path(shutil.copy(path, folder / "copy.so")) if step == "copy" else path)
for node in read_model(folder / "lowered.onnx").graph.nodes:
    creator = registry.get_creator(node.op, node.attrs["plugin_version"], node.attrs["plugin_namespace"])
    fields = [trt.PluginField(f.name, node.attrs[f.name].values, f.type) for f in creator.field_names]
    for phase in (trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME):
        plugin = creator.create_plugin(node.name, trt.PluginFieldCollection(fields), phase)
        core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
        assert (core.plugin_name, core.plugin_namespace) == (node.op, ops.DOMAIN)
        assert plugin.get_capability_interface(trt.PluginCapabilityType.BUILD).num_outputs == 1
        runtime = plugin.get_capability_interface(trt.PluginCapabilityType.RUNTIME)
        assert runtime.interface_info.kind == "PLUGIN_V3ONE_RUNTIME"
    print(node.op)
"""


@needs_lean
@pytest.mark.parametrize(
    "steps", ["register", "register register copy", "open", "open load_library", "open register", "preload"]
)
def test_tensorrt_creates_every_plugin(steps, plugins, every_op, tmp_path):
    files.save_model(every_op, tmp_path / "lowered.onnx")
    environment = dict(os.environ)
    if steps == "preload":
        runtime = Path(importlib.util.find_spec("tensorrt_lean_libs").origin).parent
        environment |= {"LD_PRELOAD": str(tmp_path / library.NAME), "LD_LIBRARY_PATH": str(runtime)}
    command = [sys.executable, "-c", _IN_TENSORRT, tmp_path, *steps.removeprefix("preload").split()]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parent.parent)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == set(ops.OPS)

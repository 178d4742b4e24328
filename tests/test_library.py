"""The C++ library: its fields, its build phase, and loading it into the real TensorRT lean runtime."""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import triton

from pipeline import BertfuseError
from pipeline.artifact.saving import save_model
from pipeline.backends import direct
from pipeline.passes import lowering
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.codegen.encoding import FIELDS
from pipeline.plugins.dtypes import FLOAT16
from pipeline.plugins.launches.attaching import attach_kernels, plans_of
from pipeline.plugins.native import host, library
from pipeline.runtime.blueprint import Blueprint
from tests.graphs import Builder, open_library

ROOT, SANITIZED = Path(__file__).parent.parent, Path(__file__).with_name("sanitized")
TARGET, LARGEST = Architecture.named("sm_90"), (4, 32)
# Not `vptr`: the caller's expression builder shares a layout with our declaration of it, not a C++ type.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all", "-O0", "-g1"]
WARNINGS = (
    "error pedantic shadow conversion no-sign-conversion old-style-cast cast-qual non-virtual-dtor format=2 undef"
)
needs_lean = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_lean_bindings"), reason="needs TensorRT's lean runtime"
)


def lowered_with_every_op():
    b = Builder()
    x, mask = b.embedding(64), b.input("attention_mask")
    x = b.layer(x, 2, mask)
    qkv = b.fc(x, 192)
    context = b.add(ops.QKVToContext(qkv=qkv, mask=mask, num_heads=2, scale=0.2), None, None, 64)
    x = b.add(ops.SkipLayerNorm(x=context, skip=x, **b.norm(64)), None, None, 64)
    doubled = b.add(ops.Residual(x=x, skip=x), *x.shape)
    stream = b.add(ops.Residual(x=doubled, skip=x), *x.shape)
    last = b.normalised(b.add(ops.Residual(x=x, skip=stream), *x.shape), "rms")
    last = b.add(ops.Neighbours(x=last, mask=mask), *last.shape)
    sparse = b.pool(b.fc(last, 40, "relu"), "max", mask)
    unit = b.add(ops.Normalize(x=b.pool(x, "mean", mask)), None, 64)
    model = lowering.lower(
        b.model(qkv=qkv, unit=unit, sparse=sparse, start=b.add(ops.SpanLogits(x=b.fc(x, 2)), None, None)), FLOAT16
    ).model
    second = ops.Embedding(input_ids=model.graph.inputs[0], word_embeddings=b.weight(9, 8))  # it would stop packing
    model.graph.outputs.append(b.add(second, None, None, 8))
    model.graph.nodes.append(second)
    assert {node.op for node in model.graph.nodes} == set(ops.OPS)
    return model


@pytest.fixture(scope="module")
def every_op():
    attach_kernels((model := lowered_with_every_op()).graph, TARGET, *LARGEST)
    return model


@pytest.fixture
def plugins(tmp_path):
    return open_library(tmp_path)


def fields_of(node):
    return {name: node.attrs[name].values.copy() for name in FIELDS}


def test_builds_without_warnings_and_links_to_neither_cuda_nor_tensorrt(tmp_path):
    (path := tmp_path / "strict.so").write_bytes(library.build_library([f"-W{name}" for name in WARNINGS.split()]))
    needed = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
    assert "libstdc++" in needed
    assert "cuda" not in needed
    assert "nvinfer" not in needed


def test_build_phase_gives_shapes_and_workspace(plugins, every_op):
    graph = every_op.graph
    blueprint, shapes = Blueprint(plugins, graph.nodes, graph.inputs), ((2, 31), (2, 31))
    wanted = [(2, 31, 192), (2, 64), (2, 40), (2, 31), (2, 31, 8)]
    assert [blueprint.shape_of(tensor, shapes) for tensor in graph.outputs] == wanted
    assert max(blueprint.configure(shapes)) >= 2 * 31 * 192 * 2


def test_library_opened_twice_and_from_a_copy(plugins, every_op, tmp_path):
    (tmp_path / "other.so").write_bytes((tmp_path / library.NAME).read_bytes() + bytes(8))
    for each in (plugins, host.Library(tmp_path / library.NAME), host.Library(tmp_path / "other.so"), plugins):
        assert direct.rehearse(every_op, each) == len(every_op.graph.nodes)


def test_file_that_is_no_library_is_refused(tmp_path):
    (tmp_path / library.NAME).write_text("not a library" * 10)
    with pytest.raises(BertfuseError, match=r"cannot be loaded.*Build the engine again"):
        host.Library(tmp_path / library.NAME)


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


@pytest.fixture(scope="module")
def sanitized(every_op, tmp_path_factory):
    """The folder that sanitized/checks.py needs, and the environment to run it in."""
    folder = tmp_path_factory.mktemp("sanitized")
    runtimes = [f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so")]
    preloaded = [subprocess.check_output(["g++", flag], text=True).strip() for flag in runtimes if shutil.which("g++")]
    if not preloaded or not all(Path(path).is_absolute() for path in preloaded):
        pytest.skip("needs g++ and its sanitizers")
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    driver = [SANITIZED / "driver.cpp", "-isystem", include, "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", *SANITIZERS, *driver], check=True)

    graph, cases = every_op.graph, []
    blueprint = Blueprint(open_library(folder), graph.nodes, graph.inputs)
    plans = plans_of(lowered_with_every_op().graph.nodes, TARGET, *LARGEST)
    for shape in [(1, 1), (3, 31), LARGEST]:
        blueprint.descriptors["dims"]["sizes"] = blueprint.sizes((shape, shape))
        by_node = np.split(blueprint.descriptors, blueprint.starts[1:-1])
        for node, plan, tensors in zip(graph.nodes, plans, by_node, strict=True):
            binaries = compile_all(jobs := [job_of(launch, TARGET) for launch in plan.launches])
            launches = [(launch, binaries[job]) for launch, job in zip(plan.launches, jobs, strict=True)]
            cases.append((node.op, fields_of(node), plan, launches, tensors.copy()))
    (folder / "cases.pickle").write_bytes(pickle.dumps(cases))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "g++")
        (folder / library.NAME).write_bytes(library.build_library(SANITIZERS))
    # Python frees little at exit, so a check of its own looks for leaks.
    options = {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(ROOT)}
    return folder, {**os.environ, **options}


@pytest.mark.parametrize(
    "check",
    [
        "launches_follow_the_plan",
        "graph_is_a_chain_of_the_same_launches",
        "damaged_plans_are_refused_or_harmless",
        "wrong_tensors_are_refused",
        "null_and_negative_fields_are_named",
        "plugins_free_what_they_take",
    ],
)
def test_under_asan_and_ubsan(sanitized, check):
    folder, environment = sanitized
    command = [sys.executable, SANITIZED / "checks.py", folder, check]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, timeout=600)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[bertfuse]" not in line)


_IN_TENSORRT = """
import ctypes, shutil, sys
from pathlib import Path
import tensorrt_lean_libs, tensorrt_lean_bindings as trt
from pipeline.backends.tensorrt import register_plugins
from pipeline.passes.io.reading import read_model
from pipeline.plugins import ops

folder, steps = Path(sys.argv[1]), sys.argv[2:]
registry, path = trt.get_plugin_registry(), folder / "libbertfuse.so"
for step in steps:
    if step == "open":
        ctypes.CDLL(str(path))
    elif step == "old":
        register_plugins(trt, folder / "old.so")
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
    "steps",
    [
        "register",
        "register register copy",
        "old old register",
        "register old",
        "open",
        "open load_library",
        "open register",
        "preload",
        "preload-by-name",
    ],
)
def test_tensorrt_creates_every_plugin(steps, plugins, every_op, tmp_path):
    save_model(every_op, tmp_path / "lowered.onnx")
    with tarfile.open(ROOT / "tests" / "stored" / "format-3.tar.xz") as archive:  # its library has fewer ops
        old = next(member for member in archive if member.name.endswith(library.NAME))
        (tmp_path / "old.so").write_bytes(archive.extractfile(old).read())
    environment = dict(os.environ)
    if steps.startswith("preload"):
        runtime = Path(importlib.util.find_spec("tensorrt_lean_libs").origin).parent
        preloaded, steps = tmp_path / library.NAME if steps == "preload" else library.NAME, ""
        environment |= {"LD_PRELOAD": str(preloaded), "LD_LIBRARY_PATH": f"{runtime}:{tmp_path}"}
    command = [sys.executable, "-c", _IN_TENSORRT, tmp_path, *steps.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == set(ops.OPS)

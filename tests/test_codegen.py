"""What compiling relies on in Triton fails loudly when it changes, and so does a mode that no kernel knows."""

import importlib.metadata
import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline import BertfuseError
from pipeline.passes import lowering
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen import assembler, compiler, parameters, sources, warpgroups
from pipeline.plugins.dtypes import FLOAT16
from pipeline.plugins.launches import plan_of
from tests.graphs import encoder, feeds_for, lowered_for
from tests.stepwise import Stepwise

SIGNATURE = {"x": "tensordesc<fp16[64, 64]>", "bias": "*fp32", "kernel": "tensordesc<fp16[1, 32, 64]>", "rows": "i32"}
MAP, POINTER = ".align 64 .b8 {}[128]", ".u64 .ptr .global .align 1 {}"
KINDS = [MAP, *[".u32 {}"] * 2, *[".u64 {}"] * 2, POINTER, MAP, *[".u32 {}"] * 3, *[".u64 {}"] * 3, ".u32 {}", POINTER]
DECLARED = ",\n".join("\t.param " + kind.format(f"gemm_param_{index}") for index, kind in enumerate(KINDS))
PTX = f"""
.extern .shared .align 16 .b8 global_smem[];
.visible .entry gemm(
{DECLARED}
)
.reqntid 128
.maxnreg 168
{{
    mov.u32 %r1, %tid.x;
    mov.b32 %r2, global_smem;
    st.shared.b32 [%r2], %r1;
    bar.sync \t0;
    bar.sync 15;
    ret;
}}
"""


def test_each_warpgroup_gets_its_own_threads_barrier_and_shared_memory():
    spread = warpgroups.spread(PTX, 3, 2, 1500)
    expected = [".reqntid 384", ".reqnctapercluster 2", "%warpgroup, 2048,", "%r1, %own_tid;", "%r2, %own_smem;"]
    assert [text for text in [*expected, "bar.sync %warpgroup, 128;", "bar.sync 15;"] if text not in spread] == []


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (".reqntid 128", ".maxntid 128", "128 threads"),
        (".reqntid 128", ".reqntid 128, 1, 1", "128 threads"),
        ("%tid.x", "%tid.y", "number threads"),
        ("ret;", "mov.u32 %r3, %warpid;", "number threads"),
        ("ret;", "mov.u32 %r3, %ntid.x;", "number threads"),
        ("global_smem", "dynamic_smem", "shared memory"),
        ("%r2, global_smem", "%r2, 1024", "shared memory"),
        ("ret;", ".shared .align 8 .b8 more[64];", "shared memory"),
        ("bar.sync \t0", "barrier.sync.aligned 0", "synchronise"),
        ("ret;", "bar.sync 1, 128;", "synchronise"),
        ("ret;", "bar.red.or.pred %p1, 0, %p2;", "synchronise"),
        (".visible", ".func helper() { bar.sync 0; }\n.visible", "inline"),
    ],
)
def test_ptx_that_the_edits_would_miss_is_refused(old, new, said):
    with pytest.raises(BertfuseError, match=f"this version of Triton.*{said}"):
        warpgroups.spread(PTX.replace(old, new), 3, 1, 1024)


def test_descriptors_are_named_by_their_place():
    assert [parameters.ptx_name("gemm", SIGNATURE, name) for name in ("x", "kernel")] == [
        "gemm_param_0",
        "gemm_param_6",
    ]
    assert parameters.checked_count(PTX, "gemm", SIGNATURE) == 15


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (".entry gemm", ".entry gemm_0d1d"),
        ("gemm_param_6", "kernel"),
        (".u32 gemm_param_1,", ".u64 gemm_param_1,"),
        (".align 64 .b8 gemm_param_6[128]", ".u64 gemm_param_6"),
        (".u64 .ptr .global .align 1 gemm_param_14", ".u32 gemm_param_14"),
        (DECLARED, DECLARED.rsplit(",", 2)[0]),
    ],
    ids=["entry", "name", "size", "descriptor by address", "appended number", "dropped argument"],
)
def test_other_parameters_are_refused(old, new):
    with pytest.raises(BertfuseError, match="this version of Triton"):
        parameters.checked_count(PTX.replace(old, new), "gemm", SIGNATURE)


@pytest.mark.parametrize("capability", [80, 86, 87, 89, 90, 100, 103, 120, 121])
def test_every_architecture_has_an_assembler_from_cuda_12(capability):
    assert assembler.assembler_for(capability).version[0] == 12


def test_a_kernel_is_keyed_by_the_modules_that_it_imports(tmp_path):
    files = {
        "pipeline/gemm.py": "import triton\nfrom pipeline import constants\nfrom pipeline.steps.sums import add",
        "pipeline/constants.py": "import pipeline.gemm",
        "pipeline/steps/sums.py": "def add():\n    from . import waits\n    from ..sizes import ROWS",
        "pipeline/steps/__init__.py": "",
        "pipeline/steps/waits.py": "",
        "pipeline/sizes.py": "",
    }
    (tmp_path / "pipeline/steps").mkdir(parents=True)
    for name, text in {**files, "pipeline/steps/unused.py": ""}.items():
        (tmp_path / name).write_text(text)
    assert sources.imported_by("pipeline.gemm", tmp_path) == sorted(tmp_path / name for name in files)
    real = {file.stem for file in sources.imported_by("pipeline.plugins.kernels.portable.gemm")}
    assert {"gemm", "statistics", "constants"} <= real
    assert not {"ptx", "attention"} & real


def last_launch(op, arch, **attributes):
    (node, *_) = (node for node in lowering.lower(encoder(), FLOAT16).model.graph.nodes if node.op == op)
    node.attrs |= attributes
    return plan_of(node, Architecture.named(arch), 1, 8).launches[-1], Architecture.named(arch)


def test_another_assembler_makes_another_job(monkeypatch):
    launch = last_launch("Pool", "sm_90")
    before = compiler.job_of(*launch)
    monkeypatch.setattr(compiler, "assembler_for", lambda n: replace(assembler.assembler_for(n), version=(13, 0, 1)))
    assert json.loads(compiler.job_of(*launch)) == json.loads(before) | {"assembler": [13, 0, 1]}


@pytest.mark.parametrize(
    ("op", "arch", "attribute", "said"),
    [
        ("NormFC", "sm_80", "activation", "unknown activation"),
        ("NormFC", "sm_90", "activation", "unknown activation"),
        ("Pool", "sm_80", "mode", "unknown pooling mode"),
        ("EmbLayerNorm", "sm_80", "positions", "unknown way to count positions"),
    ],
)
def test_unknown_mode_does_not_compile(op, arch, attribute, said):
    with pytest.raises(BertfuseError, match=rf"(?s)could not compile.*\n{said}"):
        compiler.compile_all([compiler.job_of(*last_launch(op, arch, **{attribute: "swish"}))])


@pytest.mark.skipif(importlib.metadata.version("triton").startswith("3.6"), reason="its interpreter fails on loops")
def test_each_fp8_node_matches_the_quantised_reference_and_a_small_fault_would_show():
    from tests.interpreter import interpret

    feeds = feeds_for(["11100", "10101", "11111"])
    stepwise = Stepwise(lowered_for(encoder(layers=2), "fp8", feeds))
    (*_, faulty) = (node for node in stepwise.traced.graph.nodes if node.op == "NormFC")
    scales = next(tensor for tensor in faulty.inputs if tensor.name.endswith("kernel_scale"))
    scales.values = scales.values * np.float32(1.02)
    errors = stepwise.errors(feeds, interpret(stepwise.traced, feeds, Architecture(89, 89), 3, 5))
    assert [name for name, error in errors.items() if error > 3e-3] == [f"{faulty.outputs[0].name} (NormFC in FP8)"]

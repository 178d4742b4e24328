"""One compiler process: reads a cache key and a job a line, stores the binary, and answers with any error."""

import dataclasses
import importlib
import json
import os
import re
import sys
import traceback
from types import SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from pipeline.plugins import cache
from pipeline.plugins.codegen import parameters, warpgroups
from pipeline.plugins.codegen.assembler import assembler_for
from pipeline.plugins.codegen.parameters import require_of_triton


def _constant(value: Any, entry: str, signature: parameters.Signature) -> object:
    """A job's constant as the kernel sees it. A record's members are constants too."""
    if isinstance(value, list):
        return tuple(value)
    if not isinstance(value, dict):
        return value
    if "ptx_name_of" in value:
        return parameters.ptx_name(entry, signature, value["ptx_name_of"])
    members = (gl.constexpr(_constant(member, entry, signature)) for member in value.values())
    return dataclasses.make_dataclass("Record", list(value), frozen=True)(*members)


def _laid_out(kind: str) -> str:
    """Gluon wants to be told a descriptor's layout in shared memory."""
    if not kind.startswith("tensordesc"):
        return kind
    block = parameters.block_of(kind)
    itemsize = 1 if re.match("tensordesc<(fp8|i8)", kind) else 2
    swizzle = min(itemsize * block[-1], 128) // 32 * 32
    return f"{kind[:-1]},{gl.NVMMASharedLayout(swizzle, 8 * itemsize, len(block))!r}>"


def _use_assembler(capability: int) -> None:
    path = assembler_for(capability).path
    triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell = path
    require_of_triton(get_ptxas(capability).path == path, "use the ptxas that it is given")


def _lowered(source: Any, job: dict[str, Any]) -> tuple[str, bytes, SimpleNamespace]:
    """The PTX, the binary and Triton's facts about them.

    These are the stages of `triton.compile`. That would also hash all of Triton's library in each process, and write
    every stage's result to a cache that nothing reads.
    """
    target = GPUTarget("cuda", job["ptx_capability"], 32)
    backend = triton.compiler.make_backend(target)
    options, context = backend.parse_options(job["options"]), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    del stages["cubin"]  # it is for the GPU itself, which may be newer than the PTX
    facts = {"target": target, **vars(options)}
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    code = source.make_ir(target, options, *hooks, context)
    for stage in stages.values():
        code = stage(code, facts)
    if job["warpgroups"] > 1:
        code = warpgroups.spread(code, job["warpgroups"], job["cluster"], facts["shared"])
    assembling = triton.compiler.make_backend(GPUTarget("cuda", job["capability"], 32))
    return code, assembling.make_cubin(code, facts, options, job["capability"]), SimpleNamespace(**facts)


def compile_job(line: str) -> bytes:
    job = json.loads(line)
    module, entry = job["kernel"].rsplit(".", 1)
    kernel = getattr(importlib.import_module(f"pipeline.plugins.kernels.{module}"), entry)
    types = {argument: job["types"][argument] for argument in kernel.arg_names if argument in job["types"]}
    groups = job["warpgroups"]
    signature = {argument: types.get(argument, "constexpr") for argument in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    constants = {name: _constant(value, entry, types) for name, value in job["constants"].items()}
    if kernel.is_gluon():
        source = GluonASTSource(kernel, {name: _laid_out(kind) for name, kind in signature.items()}, constants, aligned)
    else:
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    _use_assembler(job["capability"])
    ptx, cubin, metadata = _lowered(source, job)
    require_of_triton(
        not metadata.global_scratch_size and not metadata.profile_scratch_size, "do without scratch memory"
    )
    header = {
        "entry": entry,
        "threads": metadata.num_warps * 32 * groups,
        # The last of several warpgroups is the producer, which needs none.
        "shared_bytes": warpgroups.aligned(metadata.shared) * (groups - 1) if groups > 1 else metadata.shared,
        "parameters": list(types),
        "parameter_count": parameters.checked_count(ptx, entry, types),
        "descriptors": [
            {"swizzle": descriptor["swizzle"], "box": list(descriptor["block_size"])}
            for descriptor in metadata.tensordesc_meta or []
        ],
    }
    return json.dumps(header).encode() + b"\n" + cubin


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compiler prints must not pass for an answer
    for line in sys.stdin:
        key, job = line.split(" ", 1)
        try:
            cache.store(key, compile_job(job))
            failure = None
        except Exception as error:
            failure = "".join(traceback.format_exception(error, limit=0))
        print(json.dumps(failure), file=answers, flush=True)
    os._exit(0)  # at a normal exit, Triton's bindings print a list of the objects that they still hold


if __name__ == "__main__":
    main()

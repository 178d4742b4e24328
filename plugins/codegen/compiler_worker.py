"""One compiler process: reads a cache key and a job a line, stores the binary, and answers with any error."""

import dataclasses
import importlib
import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import triton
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


def _spreading(groups: int, cluster: int) -> Callable[..., object]:
    def hook(backend: object = None, stages: dict | None = None, *_: object) -> tuple[str, str]:
        if stages:
            make = stages["ptx"]
            stages["ptx"] = lambda ir, facts: warpgroups.spread(make(ir, facts), groups, cluster, facts["shared"])
        return "", ""  # Triton also asks for an addition to its cache's key

    return hook


def _use_assembler(capability: int) -> None:
    path = assembler_for(capability).path
    triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell = path
    require_of_triton(get_ptxas(capability).path == path, "use the ptxas that it is given")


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
    triton.knobs.runtime.add_stages_inspection_hook = _spreading(groups, job["cluster"]) if groups > 1 else None
    compiled = triton.compile(source, GPUTarget("cuda", job["capability"], 32), job["options"])
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    require_of_triton(groups == 1 or warpgroups.is_spread(ptx), "let the PTX of a kernel be edited")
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
    return json.dumps(header).encode() + b"\n" + compiled.asm["cubin"]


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

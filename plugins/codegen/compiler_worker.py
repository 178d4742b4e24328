"""One compiler process: reads a cache key and a job a line, stores the binary, and answers with any error."""

import dataclasses
import importlib
import json
import os
import re
import sys
import traceback
from collections.abc import Callable

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from pipeline.plugins import cache
from pipeline.plugins.codegen import warpgroups


def _frozen(values: dict) -> object:
    return dataclasses.make_dataclass("Config", list(values), frozen=True)(*map(gl.constexpr, values.values()))


def _laid_out(kind: str) -> str:
    """Gluon wants to be told a descriptor's layout in shared memory."""
    if not kind.startswith("tensordesc"):
        return kind
    block = json.loads(kind[kind.index("[") : -1])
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


def compile_job(job: str) -> bytes:
    name, types, constants, options, capability, groups, cluster = json.loads(job)
    module, function = name.rsplit(".", 1)
    kernel = getattr(importlib.import_module(f"pipeline.plugins.kernels.{module}"), function)
    signature = {argument: types.get(argument, "constexpr") for argument in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    constants = {name: _frozen(value) if isinstance(value, dict) else value for name, value in constants.items()}
    if kernel.is_gluon():
        source = GluonASTSource(kernel, {name: _laid_out(kind) for name, kind in signature.items()}, constants, aligned)
    else:
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    triton.knobs.runtime.add_stages_inspection_hook = _spreading(groups, cluster) if groups > 1 else None
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    metadata = compiled.metadata
    assert not metadata.global_scratch_size, "a plan cannot give Triton scratch memory"
    entry = re.search(r"\.entry[^(]*\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert entry
    header = {
        "entry": metadata.name,
        "threads": metadata.num_warps * 32 * groups,
        # The last of several warpgroups only feeds the others, and needs none.
        "shared_bytes": warpgroups.aligned(metadata.shared) * (groups - 1) if groups > 1 else metadata.shared,
        "parameters": [argument for argument in kernel.arg_names if argument in types],
        "parameter_count": entry[1].count(".param"),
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

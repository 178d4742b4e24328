"""One compiler process: reads a cache key and a job a line, stores the binary, and answers with any error."""

import importlib
import json
import os
import re
import sys
import traceback

import triton
from triton.backends.compiler import GPUTarget

from pipeline.plugins import cache


def compile_job(job: str) -> bytes:
    name, types, constants, options, capability = json.loads(job)
    module, function = name.split(".")
    kernel = getattr(importlib.import_module(f"pipeline.plugins.kernels.{module}"), function)
    signature = {argument: types.get(argument, "constexpr") for argument in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    metadata = compiled.metadata
    assert not metadata.global_scratch_size, "a plan cannot give Triton scratch memory"
    entry = re.search(r"\.entry[^(]*\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert entry
    header = {
        "entry": metadata.name,
        "threads": metadata.num_warps * 32,
        "shared_bytes": metadata.shared,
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
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main()

"""Compiles the kernels of launch plans ahead of time, in worker processes, through the cache."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.plugins import cache
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen import sources
from pipeline.plugins.codegen.assembler import assembler_for
from pipeline.plugins.dtypes import SPELLINGS
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.plan import Buffer, Expr, Launch, PtxName, Tiles, next_power_of_two

_HERE = Path(__file__).parent
_WORKER_SOURCES = ("compiler_worker.py", "parameters.py", "warpgroups.py")
_MAX_WORKERS = 16


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int
    parameters: list[str]  # the run-time arguments, in order
    parameter_count: int  # as the GPU sees them: Triton expands descriptors and appends pointers
    descriptors: list[dict]  # swizzle and box of each TMA descriptor


@functools.cache
def _members(record: Any) -> dict[str, Any]:
    properties = [name for name, member in vars(type(record)).items() if isinstance(member, property)]
    names = [*(field.name for field in dataclasses.fields(record)), *properties]
    return {name: getattr(record, name) for name in names}


def _spelt(constant: object) -> object:
    """What JSON has no form for."""
    if isinstance(constant, np.dtype):
        return SPELLINGS[constant].triton
    return {"ptx_name_of": constant.argument} if isinstance(constant, PtxName) else _members(constant)


def job_of(launch: Launch, target: Architecture) -> str:
    """All that decides a launch's binary, as one line of JSON."""
    signature, constants = {}, {}
    for name, value in launch.arguments.items():
        if isinstance(value, Buffer):
            signature[name] = "*" + SPELLINGS[value.dtype].triton
        elif isinstance(value, Tiles):
            signature[name] = (
                f"tensordesc<{SPELLINGS[value.buffer.dtype].triton}{list(map(next_power_of_two, value.block))}>"
            )
        elif isinstance(value, Expr):
            signature[name] = "i32"
        else:
            constants[name] = value
    constants["DEPENDENT"] = target.has_dependent_launch
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    job = {
        "kernel": launch.kernel,
        "types": signature,
        "constants": constants,
        "options": options,
        "capability": target.capability,
        "ptx_capability": min(target.features, target.capability),
        "assembler": assembler_for(target.capability).version,
        "warpgroups": launch.warpgroups,
        "cluster": launch.cluster,
    }
    return json.dumps(job, default=_spelt)


@functools.cache
def _toolchain(kernel: str) -> str:
    """Changes with Triton, the worker, and the modules that this kernel is made of."""
    modules = sources.imported_by(f"pipeline.plugins.kernels.{kernel.rpartition('.')[0]}")
    files = [*(_HERE / name for name in _WORKER_SOURCES), *modules]
    return cache.key_of(importlib.metadata.version("triton"), *(file.read_bytes() for file in files))


def _key_of(job: str) -> str:
    return cache.key_of(_toolchain(json.loads(job)["kernel"]), job)


def _cached(job: str) -> Binary | None:
    if (entry := cache.fetch(_key_of(job))) is None:
        return None
    header, cubin = entry.split(b"\n", 1)
    return Binary(cubin, **json.loads(header))


def _work(jobs: "queue.SimpleQueue[str]", advance: Callable[[], None]) -> None:
    # Not multiprocessing: that would import the caller's main module again, and inherit TRITON_INTERPRET.
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "1"
    for name in ("PTXAS_OPTIONS", "DISABLE_PTXAS_OPT"):  # these would change binaries, but not their keys
        environment.pop(name, None)
    environment["PYTHONPATH"] = os.pathsep.join([str(_HERE.parents[2]), *filter(None, sys.path)])
    command = [sys.executable, "-P", "-m", "pipeline.plugins.codegen.compiler_worker"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True, process_group=0) as worker:
        assert worker.stdin and worker.stdout
        while True:
            try:
                job = jobs.get_nowait()
            except queue.Empty:
                return
            print(_key_of(job), job, file=worker.stdin, flush=True)
            if failure := json.loads(worker.stdout.readline() or '"the compiler process died"'):
                raise BertfuseError(f"Triton could not compile the kernel {json.loads(job)['kernel']}:\n{failure}")
            advance()


def compile_all(
    jobs: Iterable[str], progress: Callable[[int, int], None] = lambda done, total: None
) -> dict[str, Binary]:
    """Each job's binary. `progress` hears how many of the uncached ones are done."""
    found = {job: _cached(job) for job in dict.fromkeys(jobs)}
    missing = [job for job, binary in found.items() if binary is None]
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
    for job in missing:
        waiting.put(job)
    done = iter(range(1, len(missing) + 1))
    workers = min(len(missing), len(os.sched_getaffinity(0)), _MAX_WORKERS)
    with ThreadPoolExecutor(_MAX_WORKERS) as pool:
        try:
            for worker in [
                pool.submit(_work, waiting, lambda: progress(next(done), len(missing))) for _ in range(workers)
            ]:
                worker.result()
        finally:
            while not waiting.empty():  # after an error or Ctrl-C, the other workers stop too
                waiting.get_nowait()
    return {job: binary for job, known in found.items() if (binary := known or _cached(job))}

"""Chooses the ptxas that assembles an architecture's kernels.

A binary from CUDA 13's ptxas does not load under a CUDA 12 driver, and Triton 3.9 would use that one from sm_90 on.
"""

import functools
import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pipeline.plugins.errors import BertfuseError


@dataclass(frozen=True)
class Assembler:
    path: str
    version: tuple[int, ...]  # such as (12, 9, 86)
    capabilities: frozenset[int]


@functools.cache
def _assembler_at(path: str) -> Assembler | None:
    try:
        about, usage = (subprocess.check_output([path, flag], text=True) for flag in ("--version", "--help"))
    except (OSError, subprocess.CalledProcessError):
        return None
    if not (version := re.search(r"\bV(\d+)\.(\d+)\.(\d+)", about)):
        return None
    return Assembler(path, tuple(map(int, version.groups())), frozenset(map(int, re.findall(r"sm_(\d+)", usage))))


def _paths(capability: int) -> list[str]:
    """Those that come with Triton, and then the one that a build of Triton without any is told about."""
    triton = importlib.util.find_spec("triton")
    if not triton or not triton.origin:
        raise BertfuseError("building needs Triton, which is not installed: pip install triton")
    names = ("ptxas-blackwell", "ptxas") if capability >= 100 else ("ptxas", "ptxas-blackwell")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin" / name) for name in names]
    return [*bundled, *filter(None, [os.environ.get("TRITON_PTXAS_PATH")])]


@functools.cache
def assembler_for(capability: int) -> Assembler:
    """The first from CUDA 12 that knows the architecture. Only if there is none, a newer one."""
    found = [each for each in map(_assembler_at, _paths(capability)) if each and capability in each.capabilities]
    if not found:
        raise BertfuseError(f"Triton has no ptxas for sm_{capability}: upgrade it, or set TRITON_PTXAS_PATH to one")
    return min(found, key=lambda assembler: assembler.version[0])

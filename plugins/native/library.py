"""Builds the C++ plugin library. A C++17 compiler is all that it takes."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.plugins import cache
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.ops import DOMAIN, OPS, PLUGIN_VERSION

NAME = "libbertfuse.so"
SOURCES = Path(__file__).parent / "csrc"
DEFINITIONS = [
    f"-DBERTFUSE_OPS={','.join(map(json.dumps, OPS))}",
    f"-DBERTFUSE_NAMESPACE={json.dumps(DOMAIN)}",
    f"-DBERTFUSE_PLUGIN_VERSION={json.dumps(PLUGIN_VERSION)}",
]
# `nodelete` keeps the creators alive in TensorRT's registry after the file is closed.
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wl,-z,nodelete"]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    looked_for = f"CXX names '{chosen[0]}', which does not exist" if chosen else "c++, g++ and clang++ are not on PATH"
    raise BertfuseError(f"no C++ compiler for the plugin library: {looked_for}. Install g++, or set CXX to a compiler")


def build_library(extra_flags: Sequence[str] = ()) -> bytes:
    """The library's content, from the cache if its sources have not changed."""
    command = [*find_compiler(), *_FLAGS, *DEFINITIONS, *extra_flags]
    sources = sorted(SOURCES.iterdir())
    key = cache.key_of(command, platform.machine(), platform.libc_ver(), *(source.read_bytes() for source in sources))
    if (content := cache.fetch(key)) is not None:
        return content
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / NAME
        units = [str(source) for source in sources if source.suffix == ".cpp"]
        done = subprocess.run([*command, *units, "-o", output, "-ldl", "-pthread"], capture_output=True, text=True)
        if done.returncode or not output.exists():
            raise BertfuseError(f"{command[0]} could not build the plugin library, which needs C++17:\n{done.stderr}")
        content = output.read_bytes()
    cache.store(key, content)
    return content

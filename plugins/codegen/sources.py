"""Finds the files that a kernel is made of, without importing them: that would load Triton."""

import ast
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[3]  # the folder that holds `pipeline`


def _names_imported(file: Path, package: str) -> Iterator[str]:
    """Some are not modules, but things in one."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))


@functools.cache
def imported_by(module: str, root: Path = _ROOT) -> list[Path]:
    """The module's file, and those of the project's modules that it imports, directly or not."""
    files, waiting = set(), [module]
    while waiting:
        if not (name := waiting.pop()).startswith("pipeline."):
            continue
        path = root.joinpath(*name.split("."))
        for file, package in ((path.with_suffix(".py"), name.rpartition(".")[0]), (path / "__init__.py", name)):
            if file not in files and file.is_file():
                files.add(file)
                waiting += _names_imported(file, package)
    return sorted(files)

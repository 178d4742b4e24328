"""How many Ray workers a model gets, and whether each has the same model."""

from pathlib import Path
from typing import Any

from pipeline.artifact import manifest
from pipeline.artifact.loading import Artifact
from pipeline.plugins.errors import BertfuseError


def workers_for(ray: Any, target: Artifact, wanted: int | None) -> tuple[int, bool]:
    """Their count, and whether each takes a GPU: one for each GPU or, with none to use, for each node."""
    gpus = int(ray.cluster_resources().get("GPU", 0)) if target.manifest else 0
    workers = wanted or gpus or sum(node["Alive"] for node in ray.nodes())
    if workers > (most := gpus or int(ray.cluster_resources().get("CPU", 0))):
        raise BertfuseError(
            f"the Ray cluster has {most} {'GPUs' if gpus else 'cores'}, too few for {workers} workers: lower --workers"
        )
    return workers, gpus > 0


def fingerprint_of(path: Path) -> str | None:
    named = path / manifest.NAME if path.is_dir() else path
    return manifest.checksum(named) if named.is_file() else None


def require_model(path: Path, fingerprint: str | None) -> None:
    if fingerprint_of(path) != fingerprint:
        raise BertfuseError(f"a Ray worker has no {path}, or another one: put the same on every node")

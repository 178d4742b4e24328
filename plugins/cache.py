"""Compiled kernels and libraries, kept between builds and safe under concurrent ones."""

import hashlib
import os
import tempfile
from pathlib import Path

from pipeline.plugins.errors import BertfuseError

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BERTFUSE_CACHE") or shared / "bertfuse")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def fetch(key: str) -> bytes | None:
    """The entry's content. A damaged or unreadable entry counts as a missing one."""
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def store(key: str, content: bytes) -> None:
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder(), suffix=".partial") as partial:
            (entry := Path(partial) / key).write_bytes(hashlib.sha256(content).digest() + content)
            entry.replace(folder() / key)
    except OSError as error:
        raise BertfuseError(
            f"cannot write to {folder()} ({error.strerror}): make room, or set BERTFUSE_CACHE to another folder"
        ) from error

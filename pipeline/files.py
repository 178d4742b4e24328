"""Writes outputs whole or not at all, and never over anything of the user's."""

import ctypes
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipeline.plugins.errors import BertfuseError

TOKEN = "[0-9a-f]{8}"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{ending}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Removes the folders that it made, if the write fails."""
    made = [parent for parent in path.parents if not parent.exists()]
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise BertfuseError(f"cannot write {path}: {error}") from error
    except BaseException:
        for parent in made:
            if parent.is_dir() and not any(parent.iterdir()):
                parent.rmdir()
        raise


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _claimed(path: Path) -> Iterator[None]:
    """Fails if a living process has claimed this file or folder."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(path: Path) -> None:
    """What killed writers of this output left. An empty one may be so new that its writer has yet to claim it."""
    for other in path.parent.glob(".*.partial"):
        if re.fullmatch(rf"\.{re.escape(path.name)}(\.{TOKEN}\.data)?\.{TOKEN}\.partial", other.name):
            with suppress(OSError):
                if any(other.iterdir()) if other.is_dir() else other.stat().st_size:
                    with _claimed(other):
                        _remove(other)


@contextmanager
def _partial(path: Path, make: Callable[[Path], None]) -> Iterator[Path]:
    """A hidden file or folder to write in, as private as the one that it is to replace."""
    partial = _beside(path, "partial")
    with _writing(path), ExitStack() as stack:
        _remove_abandoned(path)
        stack.callback(_remove, partial)
        make(partial)
        with suppress(OSError):  # some file systems have no locks, and there nothing counts as abandoned
            stack.enter_context(_claimed(partial))
        with suppress(OSError):
            partial.chmod(path.stat().st_mode & 0o7077 | partial.stat().st_mode & 0o700)
        yield partial


@contextmanager
def whole_file(path: Path, final: Callable[[], Path] | None = None) -> Iterator[BinaryIO]:
    """`final` may name another place in the same folder, once the content is known."""
    if path.exists() and not path.is_file():
        raise BertfuseError(f"cannot write {path}: it exists, and is not a plain file")
    with _partial(path, lambda partial: partial.touch(exist_ok=False)) as partial:
        with partial.open("wb") as file:
            yield file
        partial.replace(final() if final else path)


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """One process at a time, for a file that is read, changed and written again."""
    with _writing(path), path.with_name(f".{path.name}.lock").open("ab") as lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def require_not_input(path: Path, source: Path | None) -> None:
    if source is not None and path.exists() and source.exists() and path.samefile(source):
        raise BertfuseError(f"{path} is the input too: choose another output with -o")


def _contents(folder: Path, prefix: str = "") -> Iterator[str]:
    """Files and links, at any depth. A folder that cannot be read is an error, not an empty one."""
    for path in sorted(folder.iterdir()) if folder.exists() else []:
        if path.is_dir() and not path.is_symlink():
            yield from _contents(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name


def files_in(folder: Path) -> list[str]:
    return sorted(_contents(folder))


def require_replaceable(folder: Path, ours: Collection[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise BertfuseError(f"{folder} is a file, not a folder: choose another output with -o")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise BertfuseError("the output cannot hold the working directory, since it is replaced whole: use -o NAME")
    if folder.resolve().is_mount():
        raise BertfuseError(f"{folder} is a mount point, which cannot be replaced whole: use -o {folder / 'engine'}")
    if foreign := next((name for name in _contents(folder) if name not in ours), None):
        raise BertfuseError(
            f"{folder} holds {foreign}, which is not part of an engine and would be lost: "
            "move it away, or choose another output with -o"
        )


def _exchange(one: Path, other: Path) -> None:
    """In one step where the file system can, so that neither name is ever missing."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0:
        return
    aside = _beside(other, "old")
    try:
        other.rename(aside)
        one.rename(other)
    finally:
        if aside.exists():
            aside.rename(one if other.exists() else other)


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty folder at the same depth, which then takes the place of `folder`."""
    folder = folder.resolve()
    with _partial(folder, Path.mkdir) as partial:
        yield partial
        if folder.exists():
            _exchange(partial, folder)
        else:
            partial.rename(folder)


def relative_path(path: Path, folder: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())

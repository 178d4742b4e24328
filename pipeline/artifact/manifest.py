"""An engine folder's manifest: what is in the folder, and what it needs to run."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline.artifact.signature import Input, Signature
from pipeline.plugins.dtypes import PRECISIONS
from pipeline.plugins.errors import BertfuseError, require_format
from pipeline.settings import DEFAULT_SEQUENCE

FORMAT = 4
NAME = "manifest.json"
LOWERED = "lowered.onnx"
COPIER = "copier.cubin"
PLAN = "model.engine"
TOKENIZER = "tokenizer"
DIRECT, TENSORRT, RTX = "direct", "tensorrt", "tensorrt-rtx"  # the backends


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def by_tokens(tokens: int, shortest: int, longest: int) -> list[tuple[int, int]]:
    """Profiles of lengths that double, each with as many texts as the tokens allow."""
    doubling = itertools.takewhile(lambda length: length < longest, (shortest << step for step in itertools.count()))
    by_batch = {max(tokens // max(length, shortest), 1): length for length in (*doubling, longest)}
    return list(by_batch.items())


@dataclass(frozen=True)
class Manifest:
    format: int
    bertfuse_version: str
    plugin_version: str
    backend: str
    tensorrt_version: str | None
    embeds_plugins: bool
    arch: str
    precision: str
    profiles: Sequence[Sequence[int]]  # the largest batch and sequence of each
    signature: Signature
    reference: str | None  # the unfused export, relative to the folder
    checksums: Mapping[str, str]
    extras: Sequence[str]  # files that we put in the folder and that the engine can do without
    hidden_size: int = 0  # not in format 1

    def __post_init__(self) -> None:
        sizes = [size for batch, sequence in self.profiles for size in (batch, sequence)]
        if not sizes or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"its profiles are {self.profiles!r}")
        if self.precision not in PRECISIONS or not isinstance(self.checksums, Mapping):
            raise ValueError("its precision or its checksums are not valid")
        if type(self.hidden_size) is not int:
            raise ValueError(f"its hidden size is {self.hidden_size!r}")

    @property
    def usual_profile(self) -> tuple[int, int]:
        """For what can use only one. Of profiles that are bounded by tokens, it is the one for 512 tokens."""
        usual = [(batch, length) for batch, length in self.profiles if length <= DEFAULT_SEQUENCE]
        most_batch = max(batch for batch, _ in usual or self.profiles)
        is_grid = [most_batch, max(length for _, length in self.profiles)] in map(list, self.profiles)
        length, batch = max((length, batch) for batch, length in (self.profiles if is_grid else usual or self.profiles))
        return batch, length

    @property
    def needs_check_on_host(self) -> bool:
        """From format 4 on, the engine itself gives NaN for a pooled token that sees only padding."""
        return self.format < 4 and self.signature.may_pool_padding

    def save(self, folder: Path) -> None:
        (folder / NAME).write_text(json.dumps(asdict(self) | {"format": FORMAT}, indent=2) + "\n", encoding="utf-8")

    @staticmethod
    def load(folder: Path) -> "Manifest":
        path = folder / NAME
        if not path.is_file():
            found = f"has no {NAME}" if folder.is_dir() else "does not exist"
            raise BertfuseError(f"{folder} {found}: make an engine folder with `bertfuse build`")
        try:
            fields = json.loads(path.read_bytes())
            require_format(folder, fields["format"], FORMAT)
            inputs = [Input(**each) for each in fields["signature"]["inputs"]]
            return Manifest(**{**fields, "signature": Signature(**{**fields["signature"], "inputs": inputs})})
        except (ValueError, KeyError, TypeError) as error:
            raise BertfuseError(f"{path} is damaged ({error!r}): build the engine again") from error

    @staticmethod
    def load_verified(folder: Path) -> "Manifest":
        manifest = Manifest.load(folder)
        for name, wanted in manifest.checksums.items():
            if not (folder / name).is_file():
                raise BertfuseError(f"{folder / name} is missing: copy the whole engine folder, or build it again")
            if (found := checksum(folder / name)) != wanted:
                raise BertfuseError(
                    f"{folder / name} is damaged: its SHA-256 starts {found[:12]}, the manifest's {wanted[:12]}. "
                    "Copy the engine folder again, or build it again"
                )
        return manifest


def files_of_engine(folder: Path) -> list[str]:
    """The files that an earlier build left in this folder, if it is an engine."""
    try:
        manifest = Manifest.load(folder)
    except BertfuseError:
        return []
    return [NAME, *manifest.checksums, *manifest.extras]

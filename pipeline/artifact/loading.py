"""What a command runs or judges: an engine folder or an ONNX file, with what it says about itself."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.artifact import beside, record, tokenizer
from pipeline.artifact.manifest import LOWERED, RTX, TOKENIZER, Manifest
from pipeline.artifact.record import Record, Refusal
from pipeline.artifact.signature import Signature
from pipeline.artifact.source import export_of
from pipeline.passes.fusion import fuse_model
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import Model
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Artifact:
    path: Path
    model: Model
    manifest: Manifest | None
    signature: Signature
    reference: Path | None

    @staticmethod
    def at(path: Path) -> "Artifact":
        if path.is_dir():
            manifest = Manifest.load_verified(path)
            reference = path / manifest.reference if manifest.reference else None
            return Artifact(path, read_model(path / LOWERED), manifest, manifest.signature, reference)
        beside.adopt(model := read_runnable(path), path)
        return Artifact(path, model, None, Signature.of(model.graph), export_of(model, path))

    def tokenizer_files(self) -> dict[str, str]:
        return tokenizer.from_folder(self.path / TOKENIZER) if self.manifest else dict(self.model.metadata)

    @cached_property
    def text_record(self) -> Record | Refusal:
        return record.read(self.model, self.tokenizer_files())

    def record(self) -> Record:
        if isinstance(found := self.text_record, Refusal):
            raise BertfuseError(f"{found.refusal}, or read its tensors through Session")
        return found

    @cached_property
    def positions(self) -> int | None:
        """The most tokens that the model takes. An unfused file with no record of that shows it once fused."""
        if self.signature.longest or self.manifest:
            return self.signature.longest
        if isinstance(self.text_record, Record) and self.text_record.positions:
            return self.text_record.positions
        with suppress(BertfuseError):  # onnxruntime also runs files that we refuse to fuse
            fuse_model(fused := self.model.copy())
            return Signature.of(fused.graph).longest
        return None

    def tokenizer(self) -> "Tokenizer | None":
        return tokenizer.load(self.tokenizer_files())

    def why_not_runnable(self) -> str | None:
        """On this machine's GPU."""
        if self.manifest is None:
            return "it is not an engine"
        if reason := cuda.why_no_gpu():
            return reason
        found = cuda.device_at(0).arch
        other_gpu = self.manifest.backend != RTX and found != self.manifest.arch
        return f"they are for {self.manifest.arch} and this GPU is {found}" if other_gpu else None

    def find_reference(self, given: Path | None) -> Path:
        if (found := given or self.reference) is None or not (given or found.is_file()):
            recorded = f"its reference {found} is missing" if found else "it names no reference"
            raise BertfuseError(
                f"{self.path} cannot be judged, as {recorded}: give the unfused export with --reference"
            )
        return found

"""What a command runs or judges: an engine folder or an ONNX file, with what it says about itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import backends, tokenizer
from pipeline.fuse import export_of
from pipeline.manifest import LOWERED, TOKENIZER, Manifest
from pipeline.passes.cost import read_runnable
from pipeline.passes.model import Model
from pipeline.passes.reading import read_model
from pipeline.plugins.dtypes import EIGHT_BITS
from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda
from pipeline.settings import DEFAULT_SEQUENCE
from pipeline.signature import Signature
from pipeline.validation.feeds import PADDINGS, Feed, all_feeds
from pipeline.validation.judge import LEAST_COSINE, Comparison

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CPU_BATCH = len(PADDINGS)


@dataclass(frozen=True)
class Target:
    path: Path
    model: Model
    manifest: Manifest | None
    signature: Signature
    reference: Path | None

    @staticmethod
    def at(path: Path) -> "Target":
        if path.is_dir():
            manifest = Manifest.load_verified(path)
            reference = path / manifest.reference if manifest.reference else None
            return Target(path, read_model(path / LOWERED), manifest, manifest.signature, reference)
        model = read_runnable(path)
        return Target(path, model, None, Signature.of(model.graph), export_of(model, path))

    def tokenizer_files(self) -> dict[str, str]:
        if self.manifest:
            return tokenizer.from_folder(self.path / TOKENIZER)
        return tokenizer.beside(self.path) | self.model.metadata

    def tokenizer(self) -> "Tokenizer | None":
        return tokenizer.load(self.tokenizer_files())

    def why_not_runnable(self) -> str | None:
        """On this machine's GPU."""
        if self.manifest is None:
            return "it is not an engine"
        if reason := cuda.why_no_gpu():
            return reason
        found = cuda.device_at(0).arch
        other_gpu = self.manifest.backend != backends.RTX and found != self.manifest.arch
        return f"they are for {self.manifest.arch} and this GPU is {found}" if other_gpu else None

    def find_reference(self, given: Path | None) -> Path:
        if (found := given or self.reference) is None or not (given or found.is_file()):
            recorded = f"its reference {found} is missing" if found else "it names no reference"
            raise BertfuseError(
                f"{self.path} cannot be judged, as {recorded}: give the unfused export with --reference"
            )
        return found

    def feeds(self, on_gpu: bool) -> list[Feed]:
        """A large batch tests only kernels, so on the CPU a few rows stand for it."""
        longest = min(self.signature.longest or DEFAULT_SEQUENCE, DEFAULT_SEQUENCE)
        profiles = self.manifest.profiles if self.manifest else [(_CPU_BATCH, longest)]
        sizes = dict.fromkeys((batch if on_gpu else min(batch, _CPU_BATCH), length) for batch, length in profiles)
        return list(all_feeds(self.signature, list(sizes), self.tokenizer()))

    def comparison(self, feeds: list[Feed]) -> Comparison:
        precision = self.manifest.precision if self.manifest else "fp32"
        return Comparison(feeds, LEAST_COSINE[precision], self.signature.unpadded, by_row=precision in EIGHT_BITS)

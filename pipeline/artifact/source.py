"""The link from a fused file back to its unfused export."""

from pathlib import Path

from pipeline.passes.ir.model import Model

SOURCE = "bertfuse.source"  # the metadata key of a fused file's export, relative to the file
MODEL_NAME = "bertfuse.model_name"  # and of the Hub name or the folder's name that it was exported from


def export_of(model: Model, path: Path) -> Path | None:
    """The unfused export that the model at this path names. It is only ever read, and only as an ONNX model."""
    name = model.metadata.get(SOURCE, "")
    return path.parent / name if name and name.isprintable() and not Path(name).is_absolute() else None

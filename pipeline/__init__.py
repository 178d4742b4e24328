"""bertfuse: compiles BERT-family models into fused GPU engines."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.6.0"
__all__ = ["BertfuseError", "MtebEncoder", "Session", "TextModel", "compile"]

if TYPE_CHECKING:
    from pipeline.plugins.errors import BertfuseError
    from pipeline.session import Session
    from pipeline.stages.compilation import compile
    from pipeline.text.model import TextModel
    from pipeline.text.mteb_encoder import MtebEncoder

# Unless this is set when it is imported, onnxruntime stores a device id and reports on each session to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "BertfuseError": "plugins.errors",
    "MtebEncoder": "text.mteb_encoder",
    "Session": "session",
    "TextModel": "text.model",
    "compile": "stages.compilation",
}


def __getattr__(name: str) -> Any:
    """Each command imports only what it uses."""
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(f"pipeline.{_HOMES[name]}"), name)

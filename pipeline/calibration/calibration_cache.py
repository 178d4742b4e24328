"""A calibration's result, and the file that keeps it for later builds."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from pipeline import files
from pipeline.passes.ir.model import Model, constants
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.errors import BertfuseError, require_format
from pipeline.plugins.ops.stored import lasting_attributes

FORMAT = 2


@dataclass(frozen=True)
class Calibration:
    """It holds nothing of the examples' text."""

    format: int
    model: str  # a digest of the weights
    precision: str
    ranges: dict[str, list[list[float]]]  # of each GEMM's input, as in Quantisation
    in_fp16: list[str]
    loss: float  # the least budget that it meets


def digest_of(fused: Model) -> str:
    digest = hashlib.sha256(repr([(node.op, lasting_attributes(node)) for node in fused.graph.nodes]).encode())
    for tensor in sorted(constants(fused.graph), key=lambda tensor: tensor.name):
        digest.update(np.ascontiguousarray(tensor.values).data)
    return digest.hexdigest()


def _is_range(extent: np.ndarray, width: int) -> bool:
    return extent.shape in [(2, 1), (2, width)] and bool(np.isfinite(extent).all() and (extent[0] <= extent[1]).all())


def read(path: Path, digest: str, model: Model) -> Calibration:
    """`model` is the restructured form of the fused model with this digest."""
    try:
        fields = json.loads(path.read_bytes())
        require_format(f"the calibration cache {path}", fields["format"], FORMAT)
        if fields["format"] == 1:
            ranges = {name: [[-peak], [peak]] for name, peak in fields.pop("peaks").items()}
            fields |= {"precision": "fp8", "ranges": ranges}
        cached = Calibration(**fields)
        if cached.model != digest:
            raise BertfuseError(f"the calibration cache {path} belongs to another model: name another file")
        widths = {node.name: node.inputs[0].shape[-1] for node in model.graph.nodes if ops.is_plugin(node)}
        for name, extent in ((name, np.array(listed, FLOAT32)) for name, listed in cached.ranges.items()):
            if name in widths and not _is_range(extent, widths[name]):
                raise ValueError(f"the range of '{name}' is damaged")
        return replace(cached, in_fp16=list(map(str, cached.in_fp16)), loss=float(cached.loss))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BertfuseError(f"{path} is not a bertfuse calibration cache ({error}): name another file") from error


def write(path: Path, result: Calibration) -> None:
    with files.whole_file(path) as file:
        file.write(json.dumps(asdict(result)).encode())

"""What a tensor between two plugins holds. To TensorRT it is one array of 16-bit or 32-bit floats."""

from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from pipeline.plugins import ops
from pipeline.plugins.constants import MOST_SLOTS
from pipeline.plugins.dtypes import FLOAT32
from pipeline.plugins.plan import Buffer


@dataclass(frozen=True)
class Parts:
    """Each part is dense, and they follow one another in this order."""

    whole: Buffer
    values: Buffer
    statistics: Buffer | None = None  # of a deferred norm's sum: see kernels/common/statistics.py
    copy: Buffer | None = None  # in 8 bits, of values that are a residual too


def parts_of(tensor: gs.Tensor, plain: Buffer) -> Parts:
    """`plain` is the tensor as the graph describes it."""
    maker = tensor.inputs[0] if tensor.inputs and ops.is_plugin(tensor.inputs[0]) else None
    if maker is None:
        return Parts(plain, plain)
    has_statistics, narrow = ops.of(maker).writes_statistics, ops.eight_bits_of(maker, "y")
    if not has_statistics and narrow is None:
        return Parts(plain, plain)
    is_residual = ops.of(maker).writes_residual
    parts = [plain if is_residual or narrow is None else replace(plain, dtype=narrow)]
    if has_statistics:
        parts.append(replace(plain, dtype=FLOAT32, shape=(plain.rows, 2 * MOST_SLOTS), offset=parts[-1].end))
    if narrow is not None and is_residual:
        parts.append(replace(plain, dtype=narrow, offset=parts[-1].end))
    width = sum(part.width * part.dtype.itemsize for part in parts) // plain.dtype.itemsize
    whole = replace(plain, shape=(*plain.shape[:-1], width))
    return Parts(
        whole, parts[0], parts[1] if has_statistics else None, parts[-1] if narrow is not None and is_residual else None
    )

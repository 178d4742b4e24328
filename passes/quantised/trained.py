"""What a quantisation-aware model learned: the range of each GEMM's input. It travels in the file's metadata."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import READS_ONLY_SHAPE
from pipeline.passes.ir.model import Model
from pipeline.passes.probing.probe import Probe
from pipeline.passes.quantised.qdq import PRODUCTS, Range
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError

RECORD = "bertfuse.trained"


def store(model: Model, ranges: Mapping[str, Range | None], dropped: int = 0) -> None:
    """The ranges are by the names that `fuse` gives FC nodes."""
    model.metadata.pop(RECORD, None)
    ranges = {name: learned for name, learned in ranges.items() if learned}
    if ranges or dropped:
        model.metadata[RECORD] = json.dumps({"ranges": ranges, "dropped": dropped})


def _stored(model: Model) -> tuple[dict[str, Range], int]:
    if RECORD not in model.metadata:
        return {}, 0
    try:
        record = json.loads(model.metadata[RECORD])
        ranges = {name: (float(lowest), float(highest)) for name, (lowest, highest) in record["ranges"].items()}
        if not all(-math.inf < lowest < highest < math.inf for lowest, highest in ranges.values()):
            raise ValueError("a range is empty or not finite")
        return ranges, int(record["dropped"])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BertfuseError(f"the model's trained ranges are damaged ({error}): export and fuse it again") from error


def input_ranges(fused: Model) -> dict[str, Range]:
    """From the name of each FC node that has a trained range to the lowest and highest value of its clamped input."""
    return _stored(fused)[0]


def dropped_pairs(model: Model) -> int:
    """How many roundings of activations the export has, and this fused or lowered model has not."""
    return _stored(model)[1]


def widest(ranges: Iterable[Range | None]) -> Range | None:
    """The range for one GEMM that does the work of several. It has none unless each of them had one."""
    all_ranges = list(ranges)
    usable = [each for each in all_ranges if each and each[0] < each[1]]
    if not usable or len(usable) < len(all_ranges):
        return None
    return min(lowest for lowest, _ in usable), max(highest for _, highest in usable)


def _products_in(fc: gs.Node, probe: Probe) -> Iterator[str]:
    """The outputs of the export's linear layers that this FC stands for."""
    (y,) = fc.outputs
    waiting = [y.name if y.name in probe.producers else y.outputs[0].outputs[0].name]  # Q, K and V's output is new
    seen = set(waiting)
    while waiting:
        node = probe.producers.get(name := waiting.pop())
        if node is None or node.op in READS_ONLY_SHAPE:
            continue
        data = {read for read in node.inputs if probe.is_activation(gs.Variable(read))}
        if node.op in PRODUCTS and node.inputs[1] not in data:
            yield name
        else:
            waiting += data - seen
            seen |= data


def ranges_of_nodes(
    graph: gs.Graph, probe: Probe, by_product: Mapping[str, Range]
) -> list[tuple[gs.Node, Range | None]]:
    """Each FC with the range that the export's quantisers gave it."""
    nodes = [node for node in graph.nodes if ops.is_plugin(node, ops.FC)]
    return [(node, widest(map(by_product.get, _products_in(node, probe))) if by_product else None) for node in nodes]

"""A convolution along the tokens becomes Neighbours and an FC. Zeros put at padding are Neighbours with no reach.

These run once attention and the poolings have taken the masks that are theirs.
"""

import contextlib

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.fc import curve_of, path_of_curve
from pipeline.passes.ir.graph import has_one_reader, is_read_only_by, made_by, readers
from pipeline.passes.ir.match import any_of, const, is_constant, op, var
from pipeline.passes.ir.rewrite import Declined, feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.masks import is_padding, mask_of, trials
from pipeline.passes.probing.paths import paths_to
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops

_ZEROING = ("Mul", "Where")
_NOT_ZEROING = "it does not just put zeros at padding"


def _before_zeroing(y: gs.Tensor, probe: Probe) -> tuple[gs.Tensor, gs.Tensor]:
    """The tokens of which y is a copy with zeros at padding, and the padding mask."""
    path = next((path for path in paths_to(probe, y, _ZEROING) if path.nodes), None)
    if path is None or (mask := mask_of(probe, path)) is None or not is_padding(probe, mask):
        raise Declined(_NOT_ZEROING)
    for sample in covering_samples(probe, path.tensors):
        dtype, shape = sample.type(path.start)
        require(dtype == np.float32 and len(shape) == 3 and shape[:2] == sample.shape(mask), _NOT_ZEROING)
        noise = probe.noise(shape)
        for trial in trials(sample, mask):
            expected = noise * (trial.overrides[mask.name] != 0)[..., None]
            require(np.array_equal(path.apply(sample, noise, trial.overrides), expected), _NOT_ZEROING)
    return path.start, mask


@rule(op.Transpose(op.Conv(op.Transpose(var("x")).named("before"), const("kernel")).named("node")).named("after"))
def convolution(
    x: gs.Tensor,
    kernel: gs.Constant,
    before: gs.Node,
    node: gs.Node,
    after: gs.Node,
    y: gs.Variable,
    probe: Probe,
    ledger: Ledger,
) -> gs.Node:
    is_along_tokens = all(list(each.attrs.get("perm", ())) == [0, 2, 1] for each in (before, after))
    require(is_along_tokens and probe.is_activation(x) and kernel.values.dtype == np.float32, "it is not over tokens")
    (outputs, width, size), biases = kernel.shape, [tensor for tensor in node.inputs[2:] if tensor.name]
    steps = np.hstack([node.attrs.get(name, 1) for name in ("group", "strides", "dilations")])
    is_centred = size % 2 and list(node.attrs.get("pads", (0, 0))) == [size // 2] * 2
    require((steps == 1).all() and is_centred and all(map(is_constant, biases)), "it is not a plain convolution")
    require(size // 2 <= ops.MAX_NEIGHBOURS, f"it reaches further than {ops.MAX_NEIGHBOURS} tokens")
    mask = None
    with contextlib.suppress(Declined):  # it then reads padding
        _, mask = _before_zeroing(x, probe)
    window = ops.Neighbours(x=x, mask=mask, reach=size // 2)
    return ops.FC(
        x=feeding(window, f"{y.name}/neighbours", np.float32, [None, None, size * width]),
        kernel=ledger.derive([kernel], "columns by neighbour", lambda w: w.swapaxes(1, 2).reshape(outputs, -1)),
        bias=biases[0] if biases else ledger.zeros(outputs),
    )


@rule(any_of(["Mul", "Div", "Add", "Relu", "Gelu", "Swish", "Tanh", "Max"]))
def activation_of_zeroed(y: gs.Variable, graph: gs.Graph, probe: Probe) -> gs.Node:
    """Each of FC's activations keeps zero at zero, so it can come first."""
    path = path_of_curve(y, probe)
    linear, mask = _before_zeroing(path.start, probe)
    fc = made_by(linear, ops.FC)
    if fc is None or fc.attrs["activation"] != "none" or fc.attrs["gated"]:
        raise Declined("it is not a function of one FC's output")
    require(has_one_reader(graph, linear) and is_read_only_by(graph, path.start, path.nodes), "it has another reader")
    curved = ops.FC(**{**ops.arguments(fc), "activation": curve_of(path, probe)})
    shape = [None, None, probe.samples[0].shape(y)[-1]]
    return ops.Neighbours(x=feeding(curved, f"{y.name}/activated", np.float32, shape), mask=mask)


@rule(any_of(_ZEROING))
def zeroing(y: gs.Variable, probe: Probe) -> gs.Node | None:
    if not probe.is_activation(y) or not all(map(ops.is_plugin, readers(y))):
        return None
    x, mask = _before_zeroing(y, probe)
    return ops.Neighbours(x=x, mask=mask)

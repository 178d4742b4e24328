"""Products of the tokens with the padding mask: in SPLADE's head, and after DeBERTa's embeddings."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import has_one_reader, made_by, readers
from pipeline.passes.ir.match import is_scalar, number, op, var
from pipeline.passes.ir.rewrite import Declined, feeding, require, rule
from pipeline.passes.probing.masks import mask_of, trials
from pipeline.passes.probing.paths import Path, longest_path_to
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops

_NOT_SPARSE = "it is not the largest log(1 + relu) of each column"
# What may follow an FC with each activation, leaving out products with the mask.
_REST_OF_CURVE = {"none": ["Relu", "Add", "Log"], "relu": ["Add", "Log"], "log1p_relu": []}
_AFTER_LOG1P = {"relu": "log1p_relu", "log1p_relu": "log1p_log1p_relu"}


def _mask_in(factor: gs.Tensor, tokens: gs.Tensor, probe: Probe) -> gs.Tensor:
    """The mask of which `factor` is a copy, for each channel of these tokens."""
    mask = mask_of(probe, Path(tokens, tokens, [], [factor]))
    if mask is None:
        raise Declined("it is not a product with a mask")
    for sample in covering_samples(probe, [factor]):
        fits = len(sample.shape(tokens)) == 3 and sample.shape(factor)[:-1] == sample.shape(tokens)[:2]
        require(fits and sample.shape(mask) == sample.shape(tokens)[:2], "its mask is not one value for each token")
        require(sample.shape(factor)[-1] in (1, sample.shape(tokens)[-1]), "it changes the shape")
        for trial in trials(sample, mask):
            is_copy = (sample.value(factor, trial.overrides) == np.expand_dims(trial.overrides[mask.name], -1)).all()
            require(is_copy, "it is not a product with a mask")
    return mask


@rule(op.ReduceMax(var("scores")))
def sparse_pooling(scores: gs.Tensor, y: gs.Variable, graph: gs.Graph, probe: Probe) -> gs.Node:
    """log(1 + relu(x)) keeps zero at zero and gives nothing less, so a product with the mask takes padding out."""
    path = longest_path_to(probe, scores, ("Mul", "Relu", "Add", "Log"))
    fc, nodes = made_by(path.start, ops.FC), path.nodes[::-1]
    if fc is None or fc.attrs["gated"]:
        raise Declined(_NOT_SPARSE)
    kinds = [node.op for node in nodes]
    require([kind for kind in kinds if kind != "Mul"] == _REST_OF_CURVE.get(fc.attrs["activation"]), _NOT_SPARSE)
    require(all(has_one_reader(graph, node.outputs[0]) for node in [fc, *nodes]), "its scores have another reader")
    masks = []
    for index, node in enumerate(nodes):
        for side in (tensor for tensor in node.inputs if not probe.is_activation(tensor)):
            if node.op == "Mul":
                masks.append(_mask_in(side, path.start, probe))
            else:
                require(is_scalar(side) and side.values.item() == 1 and kinds[index + 1] == "Log", _NOT_SPARSE)
    require(len(set(map(id, masks))) == 1, _NOT_SPARSE)
    for sample in probe.samples:
        shape, noise = sample.shape(path.start), probe.noise(sample.shape(scores))
        require(
            noise.shape == shape and np.array_equal(sample.value(y, {scores.name: noise}), noise.max(1)), _NOT_SPARSE
        )
    curved = ops.FC(**{**ops.arguments(fc), "activation": "log1p_relu"})
    return ops.Pool(
        x=feeding(curved, f"{y.name}/scores", np.float32, [None, None, shape[-1]]), mask=masks[0], mode="max"
    )


_pooled_fc = op.Pool(op.FC().named("fc")).named("pool")


@rule(op.Log((op.Relu(_pooled_fc).named("relu") | _pooled_fc) + number(1)))
def curve_after_maximum(
    fc: gs.Node, pool: gs.Node, relu: gs.Node | None, y: gs.Variable, graph: gs.Graph, probe: Probe
) -> gs.Node:
    """The curve only rises, and keeps the zero of a sequence with no token, so it can come before the maximum."""
    before = fc.attrs["activation"]
    activation = _AFTER_LOG1P.get("relu" if relu and before == "none" else before)
    require(activation and pool.attrs["mode"] == "max" and not fc.attrs["gated"], _NOT_SPARSE)
    require(all(has_one_reader(graph, node.outputs[0]) for node in (fc, pool)), "its scores have another reader")
    require(len(probe.samples[0].shape(y)) == 2, "it changes the shape")
    curved = ops.FC(**{**ops.arguments(fc), "activation": activation})
    scores = feeding(curved, f"{y.name}/scores", np.float32, [None, None, probe.samples[0].shape(y)[-1]])
    return ops.Pool(**{**ops.arguments(pool), "x": scores})


@rule(var("embedded", lambda tensor: bool(made_by(tensor, ops.EmbLayerNorm))) * var("factor"))
def zeroed_padding(embedded: gs.Tensor, factor: gs.Tensor, y: gs.Variable, graph: gs.Graph, probe: Probe) -> gs.Node:
    """An engine skips this product, so no real token may read padding, and padding must have no meaning of its own."""
    arguments = ops.arguments(embedded.inputs[0])
    require(has_one_reader(graph, embedded) and "mask" not in arguments, "the embeddings have another reader")
    mask, waiting, seen = _mask_in(factor, embedded, probe), readers(y), set()
    is_meaningless = False
    for node in waiting:
        if id(node) not in seen:
            seen.add(id(node))
            require(ops.is_plugin(node), f"a {node.op} node may read the padding")
            skips = ops.operands(node).get("mask") is mask
            require(skips or ops.reads(node) in (ops.Reads.OWN_TOKEN, ops.Reads.FIRST_TOKEN), "it reads the padding")
            is_meaningless |= node.attrs.get("padded_queries") == "mean"
            waiting += readers(node.outputs[0]) if ops.of(node).output is ops.Output.ROW_PER_TOKEN else []
    require(is_meaningless, "the padding's own outputs would change")
    return ops.EmbLayerNorm(**arguments, mask=mask)


AFTER_POOLING = [curve_after_maximum]

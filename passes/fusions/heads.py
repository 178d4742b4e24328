"""What follows the encoder: pooling, scaling to unit length, and the span logits of question answering."""

import contextlib
import functools
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.io import cpu
from pipeline.passes.io.writing import model_bytes
from pipeline.passes.ir.graph import made_by
from pipeline.passes.ir.match import any_of, number, op, scalar, var
from pipeline.passes.ir.model import Model
from pipeline.passes.ir.rewrite import Declined, require, rule
from pipeline.passes.probing.masks import Trial, is_padding, mask_of, trials
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.paths import Path, close, longest_path_to, paths_to
from pipeline.passes.probing.probe import Probe, Sample
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops
from pipeline.plugins.ops.bodies import CHOICES, POOLINGS

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "GatherElements", "GatherND", "MatMul")
_POOLING = MOVES | {*_REDUCTIONS, "Mul", "Div", "Where", "Add"}
_LARGEST_ACTIVATION = 4096.0  # max pooling must fill padding with less than this can reach, as the usual -1e4 does


@functools.cache
def _pooler(mode: str) -> cpu.InferenceSession:
    x, mask = gs.Variable("x", np.float32), gs.Variable("mask", np.bool_)
    ids = {"input_ids": mask} if mode == "last_word" else {}  # with 0 for padding
    node = ops.Pool(x=x, mask=None if mode in CHOICES else mask, mode=mode, **ids)
    node.outputs = [gs.Variable("y", np.float32)]
    graph = gs.Graph([node], [x, mask], node.outputs, opset=ops.OLDEST_OPSET)
    return cpu.open_session(model_bytes(Model(graph)), threads=1)


def _pools_as(probe: Probe, path: Path, mask: gs.Tensor | None, mode: str) -> bool:
    def agrees(sample: Sample, trial: Trial, reach: float) -> bool:
        data = probe.noise(sample.shape(path.start), reach)
        real = np.ones(data.shape[:2], bool) if trial.real is None else trial.real
        if real.shape != data.shape[:2]:
            return False
        actual, (expected,) = (
            path.apply(sample, data, trial.overrides),
            _pooler(mode).run(None, {"x": data, "mask": real}),
        )
        # Where the export divides by an empty row's count, it has no answer to keep.
        return close(actual, expected, reach / 2) or (not real.any() and bool(np.isnan(actual).all()))

    samples = covering_samples(probe, path.tensors)
    checks = [(sample, trial, 2.0) for sample in samples for trial in trials(sample, mask)]
    checks += [(samples[0], trial, _LARGEST_ACTIVATION) for trial in trials(samples[0], mask)]
    if mask is not None and not is_padding(probe, mask):  # such a mask may well pick no token of a real text
        dtype, shape = samples[0].type(mask)
        checks.append((samples[0], Trial(np.zeros(shape, bool), {mask.name: np.zeros(shape, dtype)}), 2.0))
    return all(agrees(*check) for check in checks)


_is_word = op.Not(op.Equal(var("ids", lambda tensor: not tensor.inputs), scalar("padding")))


def _candidates(mask: gs.Tensor | None, probe: Probe) -> dict[str, dict[str, Any]]:
    """The modes to try, in order, each with its operands and attributes."""
    modes: dict[str, dict[str, Any]] = {"first": {}, "last": {}}
    modes |= {mode: {"mask": mask} for mode in POOLINGS if mode not in ("first", *CHOICES)}
    for bound in (_is_word | op.Cast(_is_word | op.Cast(_is_word))).fits(mask, {}) if mask is not None else ():
        if probe.is_looked_up(bound["ids"]):
            modes["last_word"] = {"input_ids": bound["ids"], "padding_id": int(bound["padding"].values.item())}
    return modes


@rule(any_of(sorted(_POOLING - {"Add", "Where", "Split"})))
def pooling(y: gs.Variable, probe: Probe) -> gs.Node:
    """Any spelling of one of Pool's modes, told by its values."""
    sample = probe.samples[0]
    require(probe.is_activation(y) and len(sample.shape(y)) == 2, "it is not one vector for each sequence")
    for path in reversed(list(paths_to(probe, y, _POOLING))):
        dtype, shape = sample.type(path.start)
        if dtype == np.float32 and len(shape) == 3 and (shape[0], shape[2]) == sample.shape(y):
            with contextlib.suppress(Declined):  # a shorter path may still be a pooling
                mask = mask_of(probe, path)
                for mode, arguments in _candidates(mask, probe).items():
                    if _pools_as(probe, path, mask, mode):
                        return ops.Pool(x=path.start, mode=mode, **arguments)
    raise Declined("it is not a pooling that Pool has")


@rule(op.Pool().named("pool") * var("factor"))
def zeroed_if_empty(pool: gs.Node, factor: gs.Tensor, y: gs.Variable, probe: Probe) -> gs.Node:
    """A factor that is 1 wherever the mask has a real token. A Pool with a mask gives zeros for the other sequences."""
    require(not probe.is_activation(factor), "it multiplies two results")
    path = Path(pool.outputs[0], y, y.inputs[:1], [factor])
    mask = mask_of(probe, path)
    require(mask is not None and mask is ops.operands(pool).get("mask"), "its factor does not come from the mask")
    for sample in covering_samples(probe, path.tensors):
        pooled = probe.noise(sample.shape(path.start))
        kept = (np.array_equal(path.apply(sample, pooled, each.overrides), pooled) for each in trials(sample, mask))
        require(all(kept), "its factor is not always 1")
    return ops.Pool(**ops.arguments(pool))


x = var("x")
_size = x | op.Abs(x)
_sum = op.ReduceSum(op.Pow(_size, number(2)) | x * x)
_length = (op.ReduceL2(_size) | op.Sqrt(_sum) | op.Pow(_sum, number(0.5))).named("length")
_floored = op.Clip(_length, scalar("floor")).named("clip") | op.Max(_length, scalar("floor")) | _length


@rule(x / (_floored | op.Expand(_floored)))
def normalize(
    x: gs.Tensor, length: gs.Node, floor: gs.Constant | None, clip: gs.Node | None, y: gs.Variable, probe: Probe
) -> gs.Node:
    require(clip is None or not any(tensor.name for tensor in clip.inputs[2:]), "the length has an upper bound")
    for sample in probe.samples:
        dtype, shape = sample.type(x)
        along_last = sample.shape(length.outputs[0]) == (*shape[:-1], 1) and sample.shape(y) == shape
        require(along_last and dtype == np.float32, "it is not along the last axis")
    return ops.Normalize(x=x, epsilon=0.0 if floor is None else float(floor.values.item()))


@rule(any_of(["Squeeze", "Gather", "Reshape"]))
def span_logits(y: gs.Variable, probe: Probe) -> gs.Node:
    path = longest_path_to(probe, y, MOVES)
    require(made_by(path.start, ops.FC) and not probe.sources(*path.side_inputs), "it does not follow an FC")
    require(probe.samples[0].shape(path.start)[2:] == (2,), "the FC does not give two logits a token")
    noise = {sample: probe.noise(sample.shape(path.start)) for sample in covering_samples(probe, path.tensors)}
    for column in (0, 1):
        if all(np.array_equal(path.apply(sample, data), data[..., column]) for sample, data in noise.items()):
            return ops.SpanLogits(x=path.start, column=column)
    raise Declined("it is not one of the two logits")


RULES = [pooling, zeroed_if_empty, normalize, span_logits]

"""Finds the mask that steers a path, and gives the values to try for it.

Probes try only zeros and ones, so a tensor counts as a mask only if it can hold nothing else: by its type, by the ops
that make it, or because it is the model's padding mask.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import producer
from pipeline.passes.ir.match import is_constant
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.probing.nodes import COPIES
from pipeline.passes.probing.paths import Path
from pipeline.passes.probing.probe import Overrides, Probe, Sample, require_modest
from pipeline.plugins import ops

_PADDING_NAMES = ("attention_mask", "input_mask", "padding_mask")


@dataclass(frozen=True)
class Trial:
    real: np.ndarray | None  # [batch, sequence] booleans, or None without a mask
    overrides: Overrides


def trial_masks(probe: Probe, shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
    """No padding, right padding, left padding, gaps, and one real token at either end. No row is empty."""

    def make() -> list[np.ndarray]:
        require_modest(shape, 64)
        generator, (batch, sequence) = np.random.default_rng(0), shape
        right = np.arange(sequence) < np.maximum(sequence - 2 - 2 * np.arange(batch)[:, None], 1)
        gaps = generator.random((2, batch, sequence)) < 0.6
        gaps[..., sequence // 2] = True
        single = np.broadcast_to(np.arange(sequence) == 0, shape)
        masks = (np.ones(shape), right, right[:, ::-1], *gaps, single, single[:, ::-1])
        return [np.ascontiguousarray(mask, dtype) for mask in masks]

    return probe.once(("masks", shape, dtype), make)


def trials(sample: Sample, mask: gs.Tensor | None) -> list[Trial]:
    """The first has no padding."""
    if mask is None:
        return [Trial(None, {})]
    dtype, shape = sample.type(mask)
    return [Trial(values != 0, {mask.name: values}) for values in trial_masks(sample.probe, shape, dtype)]


def _upstream(probe: Probe, tensors: list[gs.Tensor]) -> Iterator[gs.Tensor]:
    """These tensors and those that they come from, as far as their values depend on an input. Nearest first."""
    waiting, seen = list(tensors), set()
    for tensor in waiting:
        if tensor.name not in seen and probe.sources(tensor):
            seen.add(tensor.name)
            yield tensor
            waiting += node.inputs if (node := producer(tensor)) is not None else []


def _is_zero_or_one(probe: Probe, tensor: gs.Tensor) -> bool:
    """Whatever the inputs are: it is boolean, or made of booleans by ops that keep 0 and 1."""
    waiting, seen = [tensor], set()
    for each in waiting:
        if each.name in seen or probe.samples[0].type(each).dtype.kind == "b":
            continue
        seen.add(each.name)
        node = producer(each)
        if is_constant(each) and np.isin(each.values, (0, 1)).all():
            continue
        if node is None:
            return False
        if node.op in COPIES or node.op == "Cast":
            waiting.append(node.inputs[0])
        elif node.op in ("Mul", "Min", "Max", "Where", "Concat") or (node.op == "Sub" and _is(node.inputs[0], 1)):
            waiting += node.inputs
        else:
            return False
    return True


def _is(tensor: gs.Tensor, value: int) -> bool:
    return is_constant(tensor) and bool((tensor.values == value).all())


def _hides_keys_plainly(probe: Probe, path: Path) -> bool:
    """Whether attention asks only if its input is zero, or adds a multiple of it to the scores.

    In the first case every other value means what 1 does. In the second, no other value makes sense.
    """
    waiting, seen = [tensor for tensor in path.side_inputs if probe.sources(tensor)], set()
    for tensor in waiting:
        if tensor.name in seen or (node := producer(tensor)) is None:
            continue
        seen.add(tensor.name)
        read = [each for each in node.inputs if probe.sources(each)]
        dtypes = [probe.samples[0].type(each).dtype for each in (read[0], tensor)]
        if all(probe.samples[0].type(each).dtype.kind == "b" for each in read):
            waiting += read
        elif dtypes[1].kind == "b":
            tests_zero = node.op == "Cast" or (node.op == "Equal" and any(_is(each, 0) for each in node.inputs))
            if not tests_zero or not _is_copy_of_input(probe, read[0]):
                return False
        elif dtypes[0].kind == "f" != dtypes[1].kind:  # a cast that rounds
            return False
        elif len(read) == 1 and (node.op in ("Cast", "Add", "Sub", "Mul") or _copies(node, read[0])):
            waiting += read
        else:
            return False
    return True


def _copies(node: gs.Node, tensor: gs.Tensor) -> bool:
    return node.op in COPIES and node.inputs[0] is tensor


def _is_copy_of_input(probe: Probe, tensor: gs.Tensor) -> bool:
    while (node := producer(tensor)) is not None:
        before, after = (probe.samples[0].type(each).dtype for each in (node.inputs[0], tensor))
        if node.op not in COPIES and not (node.op == "Cast" and (after.kind == "f" or before.kind != "f")):
            return False
        tensor = node.inputs[0]
    return not is_constant(tensor)


def _is_named(probe: Probe, tensor: gs.Tensor, *words: str) -> bool:
    """By the convention that every tokenizer follows, such an input of integers holds only 0 and 1."""
    is_integer_input = producer(tensor) is None and probe.samples[0].type(tensor).dtype.kind in "biu"
    return is_integer_input and any(word in tensor.name.lower() for word in words)


def is_padding(probe: Probe, mask: gs.Tensor) -> bool:
    """Whether this is the mask that tells the model's real tokens from padding."""
    return _is_named(probe, mask, *_PADDING_NAMES) or any(
        ops.is_plugin(node, ops.QKVToContext) for node in mask.outputs
    )


def mask_of(probe: Probe, path: Path, hides_keys: bool = False) -> gs.Tensor | None:
    """The [batch, sequence] tensor of zeros and ones that steers the path, if any input does.

    `hides_keys` says that the path leads to attention's softmax, where the padding mask is first met.
    """
    sources, sample = probe.sources(*path.side_inputs), probe.samples[0]
    if not sources:
        return None
    require(len(sources) == 1, f"its mask depends on several inputs: {', '.join(t.name for t in sources)}")
    (source,) = sources
    require(len(sample.shape(source)) == 2, f"its mask '{source.name}' is not one value for each token")
    if not probe.is_looked_up(source) and (
        sample.type(source).dtype.kind == "b"
        or is_padding(probe, source)
        or (hides_keys and (_is_named(probe, source, "mask") or _hides_keys_plainly(probe, path)))
    ):
        return source
    # If the path also reads the input in another way, evaluating it from this tensor alone fails.
    for tensor in _upstream(probe, path.side_inputs):
        dtype, shape = sample.type(tensor)
        if shape == sample.shape(source) and dtype.kind in "bi" and _is_zero_or_one(probe, tensor):
            return tensor
    raise Declined(f"its mask comes from '{source.name}', and may hold other values than 0 and 1")

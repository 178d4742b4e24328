"""A model's inputs and outputs, what each input may hold, and the check of a request against that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import longest_sequence, made_by
from pipeline.passes.ir.match import is_constant
from pipeline.plugins import ops
from pipeline.plugins.dtypes import dtype_of
from pipeline.plugins.errors import BertfuseError

IDS, TYPES, POSITIONS, MASK, OTHER = "input_ids", "token_type_ids", "position_ids", "mask", "other"
_TABLES = {IDS: "word_embeddings", TYPES: "token_type_embeddings", POSITIONS: "position_embeddings"}
_ROLES_BY_NAME = {"mask": MASK, "type": TYPES, "segment": TYPES, "position": POSITIONS}


@dataclass(frozen=True)
class Input:
    name: str
    type: str
    shape: Sequence[int | None]  # None is the batch size on axis 0, and the sequence length on any other
    role: str
    limit: int | None  # values lie in [0, limit)

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type)

    @cached_property
    def _range(self) -> tuple[int, int] | None:
        """Without a limit, what the type holds without wrapping round."""
        if self.limit is not None or self.dtype.kind == "b":
            return 0, (self.limit or 2) - 1
        return (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if self.dtype.kind in "iu" else None

    def shape_at(self, batch: int, sequence: int) -> tuple[int, ...]:
        return tuple(size or (sequence if axis else batch) for axis, size in enumerate(self.shape))

    def refuse_floats(self, found: object) -> None:
        if self.dtype.kind != "f" and self.role != MASK:
            raise BertfuseError(f"the input '{self.name}' holds {found}, where integers are needed")

    def checked(self, value: Any) -> np.ndarray:
        """The value as an array whose every element this input can take."""
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise BertfuseError(
                f"the input '{self.name}' is not a rectangular array (pad its rows): {error}"
            ) from error
        kind = array.dtype.kind
        if kind not in "biuf":
            raise BertfuseError(f"the input '{self.name}' holds {array.dtype} values, not numbers that fit {self.type}")
        if kind == "f" and array.size:
            self.refuse_floats(array.dtype)
        if self._range and array.size:
            least, most = self._range
            if kind == "f":
                wrong = array[(array != 0) & (array != 1)]
            elif array.min() < least or array.max() > most:
                wrong = array[(array < least) | (array > most)]
            else:
                return array
            if wrong.size:
                raise BertfuseError(f"the input '{self.name}' holds {wrong[0]}: it takes {least} to {most}")
        return array


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Input]
    outputs: Sequence[str]
    longest: int | None  # the sequence length that the position table allows
    unpadded: Sequence[str]  # the outputs that hold a filler at padded positions
    ignores_padding: bool  # whether more padding leaves every output as it is
    # If the model pools the first or the last position, an engine needs a real token within so many of it. 0 is any.
    real_within: Sequence[int] = (0, 0)
    # If it pools the last id that is not padding, and needs a real token near that: the padding id, and the reach
    # back and ahead. Not in manifests before format 4.
    last_word: Sequence[int] = ()

    @staticmethod
    def of(graph: gs.Graph) -> "Signature":
        unpacking = [(t.name, node) for t in graph.outputs if (node := made_by(t)) and ops.of(node).unpacks]
        unpadded = [name for name, node in unpacking if "layout" in ops.operands(node)]
        packs = all(map(ops.is_plugin, graph.nodes)) and ops.layout_of(graph) is not None
        packs = packs and not any(ops.reads(node) is ops.Reads.CHOSEN_TOKEN for node in graph.nodes)
        outputs = [tensor.name for tensor in graph.outputs]
        inputs = list(map(_describe, graph.inputs))
        return Signature(inputs, outputs, longest_sequence(graph), unpadded, packs, *_needs_of_poolings(graph))

    @cached_property
    def may_pool_padding(self) -> bool:
        return any(self.real_within) or bool(self.last_word)

    def rows_with_stray_word(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Those whose last id that is not padding lies out of reach of every real token."""
        (padding_id, back, ahead), real = self.last_word, mask != 0
        distance = np.arange(ids.shape[1]) - (ids != padding_id).cumsum(1).argmax(1)[:, None]
        return real.any(1) & ~(real & (distance >= -back) & (distance <= ahead)).any(1)

    def require_real_ends(self, arrays: Mapping[str, np.ndarray]) -> None:
        """An export's answer for a pooled token that sees only padding comes from tokens that an engine skips."""
        for name in (each.name for each in self.inputs if each.role == MASK and len(each.shape) == 2):
            for most, end, step in zip(self.real_within, ("first", "last"), (1, -1), strict=True):
                if most and (arrays[name].any(1) & ~arrays[name][:, ::step][:, :most].any(1)).any():
                    raise BertfuseError(
                        f"the model pools each sequence's {end} position, and in '{name}' that is padding which "
                        f"attends to no real token: pad on the {'right' if end == 'first' else 'left'}"
                    )
            for ids in (each.name for each in self.inputs if each.role == IDS and self.last_word):
                if self.rows_with_stray_word(arrays[ids], arrays[name]).any():
                    raise BertfuseError(
                        f"the model pools the last token of '{ids}' that is not {self.last_word[0]}, and in '{name}' "
                        f"that is padding which attends to no real token: pad with the id {self.last_word[0]}"
                    )

    @property
    def takes_padding(self) -> bool:
        """Whether a request may be made longer on its caller's behalf."""
        return self.ignores_padding and all(list(each.shape[1:]) == [None] for each in self.inputs)

    def shapes_at(self, batch: int, sequence: int) -> dict[str, tuple[int, ...]]:
        return {each.name: each.shape_at(batch, sequence) for each in self.inputs}

    def fixed(self, axis: int) -> int | None:
        """The batch size (0) or sequence length (1), if the export fixed it."""
        return next((each.shape[axis] for each in self.inputs if each.role == IDS and len(each.shape) == 2), None)

    def require_names(self, feeds: Mapping[str, Any]) -> None:
        names = [each.name for each in self.inputs]
        if not isinstance(feeds, Mapping):
            raise BertfuseError(f"the inputs must be a dict with the keys {names}, not a {type(feeds).__name__}")
        if missing := [name for name in names if name not in feeds]:
            raise BertfuseError(f"the input '{missing[0]}' is missing: the model takes {names}")
        if unknown := [name for name in feeds if name not in names]:
            raise BertfuseError(f"the model has no input '{unknown[0]}': it takes {names}")

    def require_shapes(self, shapes: Sequence[tuple[int, ...]], profiles: Sequence[Sequence[int]]) -> None:
        """With no profile, any size that the model allows will do."""
        free: dict[bool, tuple[int, str]] = {}
        for each, shape in zip(self.inputs, shapes, strict=True):
            wanted = [size or ("sequence" if axis else "batch") for axis, size in enumerate(each.shape)]
            if len(shape) != len(wanted) or any(size and size != n for size, n in zip(each.shape, shape, strict=True)):
                raise BertfuseError(f"the input '{each.name}' has shape {list(shape)}, not {wanted}")
            if 0 in shape:
                raise BertfuseError(f"the input '{each.name}' is empty: its shape is {list(shape)}")
            for axis, size in enumerate(shape):
                known, source = (size, "") if each.shape[axis] else free.setdefault(axis > 0, (size, each.name))
                if known != size:
                    raise BertfuseError(
                        f"the input '{each.name}' has {wanted[axis]} size {size}, but '{source}' has {known}"
                    )
        (batch, _), (sequence, name) = (free.get(later, (1, self.inputs[0].name)) for later in (False, True))
        if profiles and not any(batch <= most and sequence <= longest for most, longest in profiles):
            limits = " or ".join(f"{most} x {longest}" for most, longest in profiles)
            raise BertfuseError(
                f"the input '{name}' is {batch} x {sequence} (batch x sequence), but the engine was built for at most "
                f"{limits}: split the request, or build with a larger -b or -s"
            )
        if self.longest and sequence > self.longest:
            raise BertfuseError(f"the input '{name}' has {sequence} tokens, but the model ends at {self.longest}")


def _needs_of_poolings(graph: gs.Graph) -> tuple[Sequence[int], Sequence[int]]:
    """A signature's `real_within` and `last_word`."""
    within, last_word = [0, 0], []
    for node in ops.plugins_in(graph):
        match node.attrs.get("mode"), ops.reach_needed_by(node, graph):
            case "first", (_, ahead):
                within[0] = ahead + 1
            case "last", (back, _):
                within[1] = back + 1
            case "last_word", (back, ahead):
                last_word = [node.attrs["padding_id"], back, ahead]
    return tuple(within), tuple(last_word)


def _describe(tensor: gs.Variable) -> Input:
    """Fused nodes tell an input's role for certain. Otherwise its name does."""
    role = next((role for word, role in _ROLES_BY_NAME.items() if word in tensor.name), None)
    limits, seen = [], [tensor]
    for source in seen:
        for node in source.outputs:
            if ops.is_plugin(node):
                operands = ops.operands(node)
                found = next(name for name, operand in operands.items() if operand is source)
                if found == MASK or _TABLES.get(found) in operands:
                    role = found
                    limits.append(operands[_TABLES[found]].shape[0] if found in _TABLES else 2)
            elif node.op == "Gather" and is_constant(node.inputs[0]) and not node.attrs.get("axis"):
                role = role or IDS
                limits.append(node.inputs[0].shape[0])
            elif node.op == "Reshape" or (node.op == "Cast" and dtype_of(node.outputs[0]).kind == "i"):
                seen.append(node.outputs[0])
    limit = min(limits, default=2 if role == MASK else None)
    shape = [size if isinstance(size, int) and size > 0 else None for size in tensor.shape or (None, None)]
    return Input(tensor.name, dtype_of(tensor).name, shape, role or OTHER, limit)

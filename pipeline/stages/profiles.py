"""The shapes that an engine is built for."""

import itertools
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from pipeline.artifact import record, tokenizer
from pipeline.artifact.manifest import by_tokens
from pipeline.artifact.signature import Signature
from pipeline.console import say
from pipeline.passes.ir.model import Model
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DEFAULT_BATCH, DEFAULT_SEQUENCE, Settings
from pipeline.validation.slowness import has_unfused_attention

Profile = tuple[int, int]  # the largest batch, and the longest sequence

MAX_ELEMENTS = 2**31 - 1  # in one tensor: kernels index with 32 bits
_SHORTEST = 32  # of the default profiles


def _sizes(wanted: Sequence[int], fixed: int | None, default: int, flag: str) -> list[int]:
    if fixed and set(wanted) - {fixed}:
        raise BertfuseError(
            f"the export fixed this size at {fixed}, so {flag} cannot change it: export with dynamic axes"
        )
    return sorted(set(wanted)) or [fixed or default]


def _library_length(model: Model, table_length: int | None) -> int:
    """In tokens: the longest text that the model's own library reads whole, as far as the file tells."""
    found = record.read(model, model.metadata)
    if isinstance(found, record.Record):
        if found.task is record.Task.SPAN:  # its contexts are read in short windows
            return DEFAULT_SEQUENCE
        cuts = [min(filter(None, (route.max_length, found.positions)), default=0) for route in found.routes.values()]
        if all(cuts):
            return max(cuts)
    has_table = any("position_embeddings" in ops.operands(node) for node in ops.plugins_in(model.graph))
    return tokenizer.limit(model.metadata) or (has_table and table_length) or DEFAULT_SEQUENCE


def _most_tokens(model: Model) -> int:
    """A layer as wide as the vocabulary does not count if only its maximum over the tokens is written."""

    def is_written(node: gs.Node) -> bool:
        readers = node.outputs[0].outputs
        is_pooled = len(readers) == 1 and readers[0].op == ops.Pool.name and readers[0].attrs["mode"] == "max"
        return not (is_pooled and node.op == ops.FC.name and node.attrs["activation"] in ops.bodies.RISING_ACTIVATIONS)

    by_token = (node for node in ops.plugins_in(model.graph) if ops.of(node).output is ops.Output.ROW_PER_TOKEN)
    return MAX_ELEMENTS // max((node.outputs[0].shape[-1] for node in by_token if is_written(node)), default=1)


def profiles_of(model: Model, settings: Settings) -> list[Profile]:
    """Sizes that were given are taken as they are. The others are bounded by the tokens in a batch."""
    signature, most = Signature.of(model.graph), _most_tokens(model)
    longest = min(signature.longest or ops.MAX_SEQUENCE, ops.MAX_SEQUENCE)
    batches = _sizes(settings.batch_size, signature.fixed(0), DEFAULT_BATCH, "-b")
    lengths = _sizes(settings.sequence_length, signature.fixed(1), min(longest, DEFAULT_SEQUENCE), "-s")
    if lengths[-1] > longest:
        raise BertfuseError(f"-s {lengths[-1]} is too long: this model ends at {longest} tokens")
    if (tokens := batches[-1] * lengths[-1]) > most:
        raise BertfuseError(f"-b {batches[-1]} -s {lengths[-1]} is too large: this model takes {most} tokens at a time")
    given = list(itertools.product(batches, lengths))
    if settings.sequence_length or signature.fixed(0) or signature.fixed(1):
        return given

    wanted = max(_library_length(model, signature.longest), lengths[-1])
    is_slow = not settings.attention_plugin or has_unfused_attention(model.graph)  # and its memory is quadratic
    limit = lengths[-1] if is_slow else min(wanted, longest, most)
    if DEFAULT_SEQUENCE <= limit < wanted:
        why = "its attention is not fused (-s sets another length)" if is_slow else "that is the most that it can take"
        say(f"The engine will take {limit} tokens, where the model's own library takes {wanted}: {why}.")
    shorter = [] if settings.batch_size else by_tokens(tokens, _SHORTEST, lengths[-1])
    return list(dict.fromkeys([*shorter, *given, *by_tokens(tokens, lengths[-1], limit)]))

"""Writes answers as they come: JSON Lines, Parquet, or an .npy array."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from pipeline.plugins.errors import BertfuseError
from pipeline.text.tasks import Task

_JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE


@dataclass(frozen=True)
class Records:
    """A chunk of the output, as columns."""

    columns: Mapping[str, Sequence[Any]]
    types: Mapping[str, Any] = field(default_factory=dict)  # Arrow's, of columns copied from a Parquet file


Writer = Callable[[BinaryIO, Iterable[Records]], None]


def _as_json(value: Any) -> Any:
    """Arrays, and the kinds of value that a Parquet column can hold and JSON cannot."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _json_line(record: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(record, _as_json, _JSON_OPTIONS)
    except orjson.JSONEncodeError:  # a kept integer of more than 64 bits, or half of a surrogate pair
        return json.dumps(record, default=_as_json).encode() + b"\n"


def json_lines(file: BinaryIO, chunks: Iterable[Records]) -> None:
    for chunk in chunks:
        rows = zip(*chunk.columns.values(), strict=True)
        file.writelines(_json_line(dict(zip(chunk.columns, row, strict=True))) for row in rows)
        file.flush()


def _npy(file: BinaryIO, chunks: Iterable[Records]) -> None:
    """NumPy leaves room in its header for the row count to grow."""
    rows = 0
    for chunk in chunks:
        values = np.array(chunk.columns["embedding"], "<f4")
        rows += len(values)
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, values.shape[1])}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(values.data)


def _lists(arrays: Sequence[np.ndarray]) -> Any:
    """An Arrow column of lists, or of lists of vectors, made without a Python object for each number."""
    import pyarrow as pa

    joined = np.concatenate(arrays)
    values = pa.array(joined.ravel())
    if joined.ndim == 2:
        values = pa.ListArray.from_arrays(np.arange(len(joined) + 1) * joined.shape[1], values)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), values)


def _arrow_column(name: str, values: Sequence[Any], given: Any, earlier: Any) -> Any:
    """`given` is the type that the input had, and `earlier` the one that the file has so far."""
    import pyarrow as pa

    if isinstance(values[0], np.ndarray):
        return _lists(values)
    if name == "entities" and given is earlier is None and all(each == [] for each in values):  # no row shows the type
        text, place = pa.string(), pa.int64()
        given = pa.list_(pa.struct({"label": text, "score": pa.float64(), "start": place, "end": place, "text": text}))
    try:
        column = pa.array(values, given)
        if earlier is None:
            return column.cast(pa.string()) if column.type == pa.null() else column
        both = pa.unify_schemas(
            [pa.schema({name: kind}) for kind in (earlier, column.type)], promote_options="permissive"
        )
        if both.types[0] != earlier:
            raise TypeError(f"{column.type} after {earlier}")
        return column if column.type == earlier else pa.array(values, earlier)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise BertfuseError(
            f"the values of '{name}' do not fit one Parquet type ({error}): write a .jsonl file"
        ) from error


def _parquet(file: BinaryIO, chunks: Iterable[Records]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with ExitStack() as stack:
        writer, earlier = None, dict[str, Any]()
        for chunk in chunks:
            table = pa.table(
                {
                    name: _arrow_column(name, values, chunk.types.get(name), earlier.get(name))
                    for name, values in chunk.columns.items()
                }
            )
            if writer is None:
                earlier = {each.name: each.type for each in table.schema}
                # A vector's numbers do not repeat, and looking for repeats costs more than writing them.
                flat = [name for name, kind in earlier.items() if not pa.types.is_nested(kind)]
                options = {"use_dictionary": flat, "write_statistics": flat}
                writer = stack.enter_context(parquet.ParquetWriter(file, table.schema, **options))
            writer.write_table(table)


def writer_for(path: Path, task: Task) -> Writer:
    writers: dict[str, Writer] = {".jsonl": json_lines, ".parquet": _parquet}
    writers |= {".npy": _npy} if task is Task.EMBEDDING else {}
    if path.suffix.lower() not in writers or path.is_dir():
        raise BertfuseError(f"the output of a {task.value} model is a {' or '.join(writers)} file, not {path}")
    return writers[path.suffix.lower()]

"""Writes answers as they come: JSON Lines, Parquet, or an .npy array."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.text.tasks import Answer, Task

Chunks = Iterable[Sequence[Answer]]


def json_lines(file: BinaryIO, chunks: Chunks) -> None:
    for answers in chunks:
        lines = (json.dumps(answer, ensure_ascii=False, default=np.ndarray.tolist) + "\n" for answer in answers)
        file.write("".join(lines).encode())
        file.flush()


def _npy(file: BinaryIO, chunks: Chunks) -> None:
    """NumPy leaves room in its header for the row count to grow."""
    rows = 0
    for answers in chunks:
        values = np.array([answer["embedding"] for answer in answers], "<f4")
        rows += len(values)
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, values.shape[1])}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(values.data)


def _parquet(file: BinaryIO, chunks: Chunks) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    text, number, place = pa.string(), pa.float64(), pa.int64()
    entity = pa.struct({"label": text, "score": number, "start": place, "end": place, "text": text})
    unseen = {"entities": pa.list_(entity), "text_pair": text}  # the first rows may not show these types
    with ExitStack() as stack:
        writer = None
        for answers in chunks:
            if writer is None:
                shown = pa.Table.from_pylist(list(answers[:1])).schema
                schema = pa.schema([(each.name, unseen.get(each.name, each.type)) for each in shown])
                writer = stack.enter_context(parquet.ParquetWriter(file, schema))
            writer.write_table(pa.Table.from_pylist(list(answers), writer.schema))


def writer_for(path: Path, task: Task) -> Callable[[BinaryIO, Chunks], None]:
    writers = {".jsonl": json_lines, ".parquet": _parquet} | ({".npy": _npy} if task is Task.EMBEDDING else {})
    if path.suffix.lower() not in writers or path.is_dir():
        raise BertfuseError(f"the output of a {task.value} model is a {' or '.join(writers)} file, not {path}")
    return writers[path.suffix.lower()]

"""Just enough of protobuf's wire format to step over a file's weights, and to append them, without copies."""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it ends in the middle of a number")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its bytes, and its content (empty unless the field has a length)."""
    at = 0
    while at < len(message):
        key, content = _varint(message, at)
        kind = key & 7
        if kind == _LENGTH_DELIMITED:
            size, content = _varint(message, content)
            end = content + size
        elif kind == _VARINT:
            end = content = _varint(message, content)[1]
        elif kind in _FIXED_BYTES:
            end = content = content + _FIXED_BYTES[kind]
        else:
            raise ValueError("it is not a protobuf message")
        if key < 8 or end > len(message):
            raise ValueError("it is cut short, or is not a protobuf message")
        yield key >> 3, message[at:end], message[content:end]
        at = end


class Reader:
    """Reads a limited number of fields in all."""

    def __init__(self, limit: int) -> None:
        self._limit, self._count = limit, 0

    def fields(self, message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
        for field in _fields(message):
            self._count += 1
            if self._count > self._limit:
                raise ValueError(f"it has more than {self._limit} protobuf fields, which is the limit")
            yield field

    def visit(self, message: memoryview, kind: Descriptor) -> None:
        """Counts the fields of a message and of those inside it."""
        for number, _, content in self.fields(message):
            if (field := kind.fields_by_number.get(number)) and field.message_type:
                self.visit(content, field.message_type)


def header(number: int, size: int) -> bytes:
    """What comes before `size` bytes of content in field `number`."""
    encoded = bytearray([number << 3 | _LENGTH_DELIMITED])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])

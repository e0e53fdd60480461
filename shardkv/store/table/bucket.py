"""The layout of a bucket, and reading its records.

A bucket is one bytes object: `header n ... header 1, payload 1 ... payload n`. So a search reads
only the front, and adding a record puts a header before the bucket and a payload after it. A header
is 8 bytes. A payload is the key, the content and, if there is one, the deadline. A long key or
content is a separate object in a slot (slots.py), and the payload has its number. A content may be
compressed (compression/parts.py), and is then expanded each time that it is read.
"""

from typing import Final, cast

from librt.strings import BytesWriter, read_f64_le, read_i32_le, read_i64_le
from mypy_extensions import i64, u8

from shardkv.store.compression.parts import CompressedParts, flattened_in, size_of
from shardkv.store.table.hashing import hash_of
from shardkv.store.table.slots import Slots
from shardkv.store.types.packed import write_span_as_bulk
from shardkv.store.value import (
    BYTES_OVERHEAD,
    EDITED_STRING,
    INLINE_LIMIT,
    NO_DEADLINE,
    STRING,
    Entry,
    Value,
    due_at,
)

# The fields of a header, from its lowest bit: tag, key length, KEY_IN_SLOT, payload size,
# CONTENT_IN_SLOT, HAS_DEADLINE, kind, IS_COMPRESSED, access clock.
TAG_BITS: Final = 15
TAG_MASK: Final = (1 << 15) - 1
TAG_FROM: Final = 10  # The tag is a copy of the key's hash bits from this one up.
KEY_IN_SLOT: Final = 1 << 23
IDENTITY_MASK: Final = (1 << 24) - 1
SIZE_SHIFT: Final = 24
SIZE_MASK: Final = (1 << 9) - 1
CONTENT_IN_SLOT: Final = 1 << 33
HAS_DEADLINE: Final = 1 << 34
KIND_SHIFT: Final = 35
IS_COMPRESSED: Final = 1 << 38
COMPRESSED_KIND: Final = 8  # Added to a kind, it sets IS_COMPRESSED.
CLOCK_SHIFT: Final = 39
SLOT_SIZE: Final = 4


def payload_size(header: i64) -> i64:
    return (header >> SIZE_SHIFT) & SIZE_MASK


def key_size(header: i64) -> i64:
    return (header >> TAG_BITS) & 0xFF


def saved_by(part: bytes) -> i64:
    """Exactly how much less a record takes with this part than with its plain content."""
    flattened = flattened_in(part)
    plain = flattened + SLOT_SIZE if flattened else _footprint_of(size_of(part))
    return plain - _footprint_of(len(part))


def _footprint_of(length: i64) -> i64:
    return length if length <= INLINE_LIMIT else length + BYTES_OVERHEAD + SLOT_SIZE


def headers_end(bucket: bytes) -> i64:
    at: i64 = 0
    end: i64 = len(bucket)
    while at < end:
        end -= payload_size(read_i64_le(bucket, at))
        at += 8
    return at


def overwrite_header(out: BytesWriter, at: i64, header: i64) -> None:
    # The first three bytes identify the key, and never change.
    for offset in range(i64(3), i64(8)):
        out[at + offset] = u8((header >> (offset * 8)) & 0xFF)


class Cursor:
    """Points at one record of a bucket, and reads its fields."""

    def __init__(self, slots: Slots, parts: CompressedParts) -> None:
        self.slots = slots
        self.parts = parts
        self._bucket = b""
        self._header: i64 = 0
        self._header_at: i64 = 0
        self._start: i64 = 0  # Where the record's payload starts.

    def stand_before(self, bucket: bytes) -> None:
        self._bucket = bucket
        self._header_at = -8
        self._start = len(bucket)

    def advance(self) -> bool:
        """Step to the next record of the bucket that was entered."""
        at = self._header_at + 8
        if at >= self._start:
            return False
        self._header_at = at
        self._header = read_i64_le(self._bucket, at)
        self._start -= payload_size(self._header)
        return True

    def hash_has(self, bit: i64) -> bool:
        in_tag = (bit >> TAG_FROM) & TAG_MASK
        if in_tag:
            return self._header & in_tag != 0
        key = self.key()
        return hash_of(key, 0, len(key)) & bit != 0

    def key(self) -> bytes:
        if self._header & KEY_IN_SLOT:
            return cast(bytes, self._slot_at(self._start))
        return self._bucket[self._start : self._start + key_size(self._header)]

    def content(self) -> bytes | Value:
        return self._expanded() if self._header & IS_COMPRESSED else self.stored_content()

    def stored_content(self) -> bytes | Value:
        header = self._header
        start = self._start + key_size(header)
        if header & CONTENT_IN_SLOT:
            return self._slot_at(start)
        return self._bucket[start : self._content_end()]

    def is_inline_string(self) -> bool:
        """Whether the content is a string that lies in the bucket as it is."""
        return self._header & (CONTENT_IN_SLOT | IS_COMPRESSED) == 0 and self.kind() == STRING

    def write_as_bulk(self, out: BytesWriter) -> None:
        """Append such a content as a RESP bulk string."""
        start = self._start + key_size(self._header)
        write_span_as_bulk(out, self._bucket, start, self._content_end())

    def is_compressed(self) -> bool:
        return self._header & IS_COMPRESSED != 0

    def part(self) -> bytes:
        """The content of a compressed record, as it is stored."""
        return cast(bytes, self.stored_content())

    def may_hold(self, size: i64) -> bool:
        """False if the header alone shows that the content is shorter."""
        header = self._header
        return header & CONTENT_IN_SLOT != 0 or payload_size(header) - key_size(header) >= size

    def data(self) -> bytes:
        """The content, in a table that holds nothing but bytes."""
        return cast(bytes, self.content())

    def score(self) -> float:
        """The content, in a table that holds nothing but doubles."""
        return read_f64_le(self._bucket, self._start + key_size(self._header))

    def value(self) -> Value | None:
        """The content, if it is an object."""
        if self._header & CONTENT_IN_SLOT:
            content = self.stored_content()
            if not isinstance(content, bytes):
                return content
        return None

    def kind(self) -> i64:
        kind = self.stored_kind()
        return i64(STRING) if kind == EDITED_STRING else kind

    def stored_kind(self) -> i64:
        return (self._header >> KIND_SHIFT) & 7

    def stored_form(self) -> i64:
        """The kind with which `stored_content` can be put again."""
        return (self._header >> KIND_SHIFT) & 15

    def clock(self) -> i64:
        return self._header >> CLOCK_SHIFT

    def deadline(self) -> i64:
        if self._header & HAS_DEADLINE:
            return read_i64_le(self._bucket, self._start + payload_size(self._header) - 8)
        return NO_DEADLINE

    def next_deadline(self) -> i64:
        """The earliest of the record's deadline and those of its value's fields, or NEVER."""
        due = due_at(self.deadline())
        value = self.value()
        return due if value is None else min(due, value.next_deadline())

    def entry(self) -> Entry:
        return Entry(self.key(), self.kind(), self.content(), self.deadline())

    def _expanded(self) -> bytes | Value:
        part = self.part()
        plain = self.parts.expand(part)
        if flattened_in(part):
            return cast(Value, self.parts.codec.unflatteners[self.kind()](plain))
        return plain

    def _content_end(self) -> i64:
        end = self._start + payload_size(self._header)
        return end - 8 if self._header & HAS_DEADLINE else end

    def _content_slot(self) -> i64:
        return i64(read_i32_le(self._bucket, self._start + key_size(self._header)))

    def _slot_at(self, at: i64) -> bytes | Value:
        return self.slots.get(i64(read_i32_le(self._bucket, at)))

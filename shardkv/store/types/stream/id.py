"""Stream ids: milliseconds and a sequence number, each an unsigned 64-bit integer."""

import re
from typing import Final

from librt.strings import BytesWriter, read_u64_be, write_u64_be
from mypy_extensions import i64, u64

from shardkv.protocol.numbers import INT64_MAX, write_digits

StreamId = tuple[u64, u64]  # Compiled code passes such a tuple by value.

U64_MAX: Final = 18446744073709551615
RAW_ID_SIZE: Final = 16

_DASH: Final = 45
_ZERO: Final = 48
_SAFE_DIGITS: Final = 19  # This many digits cannot overflow a u64.
_LONGEST_TEXT: Final = 127
_LOOSE_NUMBER: Final = re.compile(rb"\s*\+?\d+")
_scratch: Final = BytesWriter()


# These are functions because mypyc cannot read a Final tuple of native integers.
def zero_id() -> StreamId:
    return u64(0), u64(0)


def max_id() -> StreamId:
    return u64(U64_MAX), u64(U64_MAX)


def before(left: StreamId, right: StreamId) -> bool:
    return left[0] < right[0] or (left[0] == right[0] and left[1] < right[1])


def successor(entry_id: StreamId) -> StreamId:
    """The next id. `entry_id` must not be the greatest possible."""
    ms, sequence = entry_id
    return (ms + 1, u64(0)) if sequence == max_id()[1] else (ms, sequence + 1)


def predecessor(entry_id: StreamId) -> StreamId:
    """The previous id. `entry_id` must not be 0-0."""
    ms, sequence = entry_id
    return (ms - 1, max_id()[1]) if sequence == 0 else (ms, sequence - 1)


def write_raw_id(out: BytesWriter, entry_id: StreamId) -> None:
    write_u64_be(out, entry_id[0])
    write_u64_be(out, entry_id[1])


def pack_id(entry_id: StreamId) -> bytes:
    _scratch.truncate(0)
    write_raw_id(_scratch, entry_id)
    return _scratch.getvalue()


def raw_id_at(data: bytes, at: i64) -> StreamId:
    return read_u64_be(data, at), read_u64_be(data, at + 8)


def format_id(entry_id: StreamId) -> bytes:
    out = _scratch
    out.truncate(0)
    _write_number(out, entry_id[0])
    out.append(_DASH)
    _write_number(out, entry_id[1])
    return out.getvalue()


def as_id(text: bytes, missing_sequence: u64) -> tuple[bool, StreamId]:
    """Parse an id, with or without its sequence number. Returns whether it is valid, and the id."""
    size: i64 = len(text)
    if size > _LONGEST_TEXT:
        return False, zero_id()
    dash: i64 = 0
    while dash < size and text[dash] != _DASH:
        dash += 1
    valid, ms = _number_between(text, 0, dash)
    if not valid or dash == size:
        return valid, (ms, missing_sequence)
    valid, sequence = _number_between(text, dash + 1, size)
    return valid, (ms, sequence)


def _write_number(out: BytesWriter, number: u64) -> None:
    if number <= u64(INT64_MAX):
        write_digits(out, i64(number))
    else:
        out.write(b"%d" % int(number))


def _number_between(text: bytes, start: i64, end: i64) -> tuple[bool, u64]:
    total: u64 = 0
    for at in range(start, end):
        digit: i64 = text[at] - _ZERO
        if digit < 0 or digit > 9 or at - start >= _SAFE_DIGITS:
            return _unusual_number(text[start:end])
        total = total * 10 + u64(digit)
    return start < end, total


def _unusual_number(text: bytes) -> tuple[bool, u64]:
    if _LOOSE_NUMBER.fullmatch(text) and int(text) <= int(max_id()[0]):
        return True, u64(int(text))
    return False, u64(0)

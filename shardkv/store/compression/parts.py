"""What a table, list or stream needs in order to read the parts that it holds compressed.

A compressed part is one byte, which numbers its dictionary, and then a zstd frame, which may be
padded. If it is a whole collection, the memory that it took as an object follows.

Each holder numbers its dictionaries by itself and counts their uses. So a dictionary is freed once
nothing needs it, and a clone or a snapshot stays readable whatever happens to the original.
"""

from collections.abc import Callable
from typing import Final, final
from weakref import WeakSet

from librt.strings import BytesWriter, read_i32_le, write_i32_le
from mypy_extensions import i32, i64, u8

from shardkv.store.compression.dictionary import Dictionary, plain_size

_IS_FLAT: Final = 0x80  # In the first byte: the content is the result of `Value.flatten`.
_MOST_DICTIONARIES: Final = 0x80
# Replies, DUMP and MOVE expand whole values. With no bound on the ratio, a db that is within its
# limit could hold zeros enough to fill the machine.
HIGHEST_RATIO: Final = 16
# Work is counted in bytes expanded. Each call costs as much as so many more.
_CALL_COST: Final = 256
_COMPRESSION_COST: Final = 3  # As a multiple of the expansion's.
_scratch: Final = BytesWriter()


@final
class Codec:
    """What all the compressed parts of one db share. It belongs to the db's table."""

    def __init__(self) -> None:
        self.dictionary: Dictionary | None = None  # For what is compressed next.
        # It has an item for each dictionary that is still in use, for as long as it is.
        self.in_use: WeakSet[object] = WeakSet()
        self.unflatteners: dict[int, Callable[[bytes], object]] = {}  # By kind.
        self.waste: i64 = 0  # The work spent on parts that were then read, changed or deleted.
        self.last_chunk = b""
        self.last_expanded = b""


@final
class CompressedParts:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.count: i64 = 0
        self.saved: i64 = 0
        self.counted: i64 = 0  # The saving, when the collection's table last counted it.
        self.waste: i64 = 0  # This holder's share of the codec's.
        self.busy_size: i64 = 0  # The collection's size when it was found to be read too often.
        self._dictionaries: list[Dictionary | None] = []
        self._uses: list[int] = []

    def wrap(self, frame: bytes, dictionary: Dictionary, flattened: i64) -> bytes | None:
        """Make a part of a frame, which the caller must then `add`. None if no number is free.

        `flattened` is the footprint of the collection that it stands for, or 0.
        """
        number = self._number_for(dictionary)
        if number == _MOST_DICTIONARIES:
            return None
        _scratch.truncate(0)
        _scratch.append(u8(number | _IS_FLAT if flattened else number))
        _scratch.write(frame)
        least = max(plain_size(frame, 0), flattened) // HIGHEST_RATIO
        if len(frame) < least:
            _scratch.write(bytes(least - len(frame)))
        if flattened:
            write_i32_le(_scratch, i32(flattened))
        return _scratch.getvalue()

    def add(self, part: bytes, saving: i64) -> None:
        self._uses[_number_of(part)] += 1
        self.count += 1
        self.saved += saving

    def remove(self, part: bytes, saving: i64) -> None:
        number = _number_of(part)
        self._uses[number] -= 1
        if not self._uses[number]:
            self._dictionaries[number] = None
        self.count -= 1
        self.saved -= saving
        self._note_waste((size_of(part) + _CALL_COST) * _COMPRESSION_COST)

    def expand(self, part: bytes) -> bytes:
        dictionary = self._dictionaries[_number_of(part)]
        assert dictionary is not None
        plain = dictionary.expand(part[1:-4] if part[0] & _IS_FLAT else part[1:])
        self._note_waste(len(plain) + _CALL_COST)
        return plain

    def expand_chunk(self, part: bytes) -> bytes:
        """A consumer reads a chunk one item at a time, so the last one is kept."""
        codec = self.codec
        if part is not codec.last_chunk:
            codec.last_expanded = self.expand(part)
            codec.last_chunk = part
        return codec.last_expanded

    def is_outdated(self, part: bytes, fewest_uses: i64) -> bool:
        """Whether its dictionary has been replaced, and suited it badly or is hardly used."""
        number = _number_of(part)
        if self._dictionaries[number] is self.codec.dictionary:
            return False
        return size_of(part) < 2 * len(part) or self._uses[number] < fewest_uses

    def clone(self) -> "CompressedParts":
        if self is NO_PARTS:
            return self
        twin = CompressedParts(self.codec)
        twin.count = self.count
        twin.saved = self.saved
        twin._dictionaries = self._dictionaries.copy()
        twin._uses = self._uses.copy()
        return twin

    def _note_waste(self, work: i64) -> None:
        self.waste += work
        self.codec.waste += work

    def _number_for(self, dictionary: Dictionary) -> i64:
        dictionaries = self._dictionaries
        free: i64 = len(dictionaries)
        for number in range(i64(len(dictionaries))):
            if dictionaries[number] is dictionary:
                return number
            if dictionaries[number] is None:
                free = number
        if free < len(dictionaries):
            dictionaries[free] = dictionary
        elif free < _MOST_DICTIONARIES:
            dictionaries.append(dictionary)
            self._uses.append(0)
        return free


def size_of(part: bytes) -> i64:
    """Its length when expanded."""
    return plain_size(part, 1)


def flattened_in(part: bytes) -> i64:
    """The footprint of the collection that it stands for, or 0 if it stands for plain bytes."""
    return i64(read_i32_le(part, len(part) - 4)) if part[0] & _IS_FLAT else i64(0)


def _number_of(part: bytes) -> i64:
    return i64(part[0]) & (_MOST_DICTIONARIES - 1)


NO_PARTS: Final = CompressedParts(Codec())  # For whatever has never been compressed.

"""Finding, without replaying a log, where it changes a whole db and where it reaches a time."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.formats.aof.annotations import EVERY_SWAP, JOINING, is_uncommitted_swap
from shardkv.formats.aof.batches import BatchReader, read_stamp
from shardkv.formats.errors import FormatError, quote
from shardkv.formats.source import Source
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_int
from shardkv.protocol.parser import ANY_LENGTH, RequestParser

FLUSH: Final = "flush"
RESTORE: Final = "restore"
SWAP: Final = "swap"
JOIN: Final = "join"  # The db was off, and here the keys that it had are logged.

_PIECE: Final = 1 << 20
# A batch is parsed only if it has one of these, though a value may have them too.
_SIGNS: Final = [b"\nFLUSHDB\r", b"\nSWAPDB\r", b"\nRESTOREDB\r"]
_LONGEST_SIGN: Final = 16


@final
class Landmark:
    def __init__(self, kind: str, db: int, other: int, time: int, offset: int) -> None:
        self.kind = kind
        self.db = db
        self.other = other  # The second db of a swap, and otherwise the same as `db`.
        self.time = time
        self.offset = offset  # Where its batch starts.


@final
class LogSurvey:
    """`cut` becomes the start of the first batch of time `until` or later, from `floor` on.

    The clock may have been set back, so earlier times may follow. A cut is still a real state.
    """

    def __init__(self, until: int, floor: int, swaps: int = EVERY_SWAP) -> None:
        self.landmarks: list[Landmark] = []
        self.cut: int | None = None
        self.end: int = 0  # Where the last whole batch ends.
        self.is_torn = False
        self.is_of_format_1 = False  # Then an effect on one db may read another, as MOVE does.
        self._until: i64 = until
        self._floor: i64 = floor
        self._swaps = swaps

    def read(self, source: Source) -> None:
        """If it raises FormatError, the attributes describe all that precedes the damage."""
        reader = BatchReader(source)
        while (body := reader.next()) is not None:
            if is_uncommitted_swap(reader.annotation, self._swaps):
                return
            start, self.end = self.end, reader.sound_size
            time = read_stamp(reader.stamp)[1]
            if not time and len(body):
                self.is_of_format_1 = True
            if self.cut is None and time >= self._until and start >= self._floor:
                self.cut = start
            if _may_have_landmarks(body):
                try:
                    self._parse(body, time, start, reader.annotation == JOINING)
                except ReplyError as error:
                    raise FormatError(f"corrupt: {quote(error.text)}") from None
        self.is_torn = reader.torn

    def _parse(self, body: bytes, time: int, offset: int, is_joining: bool) -> None:
        parser = RequestParser(ANY_LENGTH)
        selected = 0
        for at in range(0, len(body), _PIECE):
            parser.feed(body[at : at + _PIECE])
            while parser.next():
                name, args = parser.name.upper(), parser.args
                if name == b"SELECT":
                    selected = _db_at(args, 0)
                elif is_joining:
                    if name != b"FLUSHDB":
                        self.landmarks.append(Landmark(JOIN, selected, selected, time, offset))
                        return
                elif name == b"FLUSHDB":
                    self.landmarks.append(Landmark(FLUSH, selected, selected, time, offset))
                elif name == b"SWAPDB":
                    first, second = _db_at(args, 0), _db_at(args, 1)
                    self.landmarks.append(Landmark(SWAP, first, second, time, offset))
                elif name == b"RESTOREDB" and args[:1] == [b"COMMIT"]:
                    db = _db_at(args, 1)
                    self.landmarks.append(Landmark(RESTORE, db, db, time, offset))


def _may_have_landmarks(body: bytes) -> bool:
    """A command is logged as its client spelled it."""
    for at in range(0, len(body), _PIECE):
        piece = body[at : at + _PIECE + _LONGEST_SIGN].upper()
        for sign in _SIGNS:
            if sign in piece:
                return True
    return False


def _db_at(args: list[bytes], at: int) -> int:
    db = as_int(args[at]) if at < len(args) else None
    if db is None:
        raise FormatError("corrupt: a command lacks the number of its db")
    return db

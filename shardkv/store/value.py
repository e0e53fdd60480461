"""What every value type has in common."""

from collections.abc import Callable
from functools import partial
from typing import Final, cast, final

from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.store.compression.parts import NO_PARTS, CompressedParts
from shardkv.store.compression.recoder import Recoder
from shardkv.store.limits import DEFAULT_LIMITS, Limits

MISSING: Final = -1
STRING: Final = 0
LIST: Final = 1
SET: Final = 2
ZSET: Final = 3
HASH: Final = 4
STREAM: Final = 5
# A kind that only records have, so that OBJECT ENCODING can say "raw" as Redis does.
EDITED_STRING: Final = 6
KIND_NAMES: Final = (b"string", b"list", b"set", b"zset", b"hash", b"stream")

NO_DEADLINE: Final = 0
NEVER: Final = 9223372036854775807

EVERYTHING: Final = 1 << 60  # A limit on work that is never reached.

INLINE_LIMIT: Final = 160  # Content up to this length is stored inside its record.
BYTES_OVERHEAD: Final = 49  # A bytes object's header and rounding, and a pointer to it.


def due_at(deadline: i64) -> i64:
    """A deadline in a form that can be compared: NO_DEADLINE becomes the latest time of all."""
    return i64(NEVER) if deadline == NO_DEADLINE else deadline


@mypyc_attr(acyclic=True)
class Value:
    """A collection, or a string that is edited in place.

    A collection's data is in immutable bytes objects, so that `clone` copies only pointers.
    """

    def __init__(self, kind: i64, limits: Limits) -> None:
        self.kind = kind
        self.limits = limits
        self.charged: i64 = 0  # Its footprint when its table last counted it.
        self.parts = NO_PARTS  # For its values or chunks that are compressed.
        # The flags stand together so that they share one word when compiled.
        self.shared = False  # A snapshot has yet to write it, so edits must go to a clone.
        self.stored = False  # A table refers to it.
        self.timed = False  # It had fields with deadlines when its table last counted it.

    def size(self) -> i64:
        """The number of elements, or of a string's bytes."""
        raise NotImplementedError

    def footprint(self) -> i64:
        """The bytes of memory that it takes as an object. This must take constant time."""
        raise NotImplementedError

    def clone(self) -> "Value":
        raise NotImplementedError

    def encoding(self) -> bytes:
        """Redis's name for the nearest representation."""
        raise NotImplementedError

    def inline(self) -> bytes | None:
        """Its packed form, or None if it needs more than that.

        If the packed form is short, the db stores it in place of this object.
        """
        return None

    def can_flatten(self) -> bool:
        return self.inline() is not None

    def flatten(self) -> bytes:
        """All of it as bytes, to be compressed as one record."""
        return self.inline() or b""

    def unflattener(self) -> Callable[[bytes], object]:
        """What makes such a value of `flatten`'s bytes. The default takes them as a packed form."""
        return partial(cast(Callable[[Limits, bytes], object], type(self)), DEFAULT_LIMITS)

    def has_parts(self) -> bool:
        """Whether it has values or chunks for `recode`."""
        return False

    def use_parts(self, parts: CompressedParts) -> None:
        """Only while none of its parts is compressed."""
        self.parts = parts

    def recode(self, cursor: i64, recoder: Recoder) -> i64:
        """Compress or expand parts into `self.parts`, until the recoder's effort is spent.

        Returns the next cursor, which is 0 at the start and at the end.
        """
        return 0

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        """A hint that members with these hash codes are about to be looked up."""

    def is_gone(self) -> bool:
        """Whether its key should be deleted, as that of an empty collection is."""
        return self.size() == 0

    def free_part(self) -> bool:
        """Free about 0.1 ms' worth of a discarded value. True once little is left."""
        return True

    def next_deadline(self) -> i64:
        """A time no later than the earliest deadline of any of its fields."""
        return NEVER

    def expire_parts(self, now: i64, effort: i64) -> list[bytes]:
        """Remove and return the fields that are due, from at most `effort` buckets."""
        return []


@final
@mypyc_attr(acyclic=True)
class Entry:
    """A key with all that it holds.

    Content that is bytes is a string, or else a collection's packed form, as `kind` says.
    """

    def __init__(
        self, key: bytes, kind: i64, content: bytes | Value, deadline: i64 = NO_DEADLINE
    ) -> None:
        self.key = key
        self.kind = kind
        self.content = content
        self.deadline = deadline

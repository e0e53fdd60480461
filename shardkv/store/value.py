"""What every value type has in common."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.store.limits import Limits

MISSING: Final = -1
STRING: Final = 0
LIST: Final = 1
SET: Final = 2
ZSET: Final = 3
HASH: Final = 4
STREAM: Final = 5
EDITED_STRING: Final = 6  # only in a record, so that OBJECT ENCODING can say "raw" as Redis does
KIND_NAMES: Final = (b"string", b"list", b"set", b"zset", b"hash", b"stream")

NO_DEADLINE: Final = 0
NEVER: Final = 9223372036854775807

EVERYTHING: Final = 1 << 60  # as a limit on work

INLINE_LIMIT: Final = 160  # the longest content that sits inside a record
BYTES_OVERHEAD: Final = 49  # a bytes object's header, its rounding, and a pointer to it


def due_at(deadline: i64) -> i64:
    """For comparing: no deadline is later than any."""
    return i64(NEVER) if deadline == NO_DEADLINE else deadline


@mypyc_attr(acyclic=True)
class Value:
    """A collection or an edited string.

    Its bulk is made of immutable pieces, so that `clone` copies pointers only.
    """

    def __init__(self, kind: i64, limits: Limits) -> None:
        self.kind = kind
        self.limits = limits
        self.charged: i64 = 0  # Its footprint when its table last counted it.
        # The flags stand together so that they share one word when compiled.
        self.shared = False  # A snapshot has yet to write it, so edits must go to a clone.
        self.stored = False  # A table refers to it.
        self.timed = False  # It had fields with deadlines when its table last counted it.

    def size(self) -> i64:
        """Elements, or a string's bytes."""
        raise NotImplementedError

    def footprint(self) -> i64:
        """Bytes of memory as an object of its own, in constant time."""
        raise NotImplementedError

    def clone(self) -> "Value":
        raise NotImplementedError

    def encoding(self) -> bytes:
        """Redis's name for the nearest representation."""
        raise NotImplementedError

    def inline(self) -> bytes | None:
        """The packed form, if that is all there is to it. A short one replaces the object."""
        return None

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        """A hint that members with these hash codes are about to be looked up."""

    def is_gone(self) -> bool:
        """Whether its key should go, as an empty collection's does."""
        return self.size() == 0

    def free_part(self) -> bool:
        """Free about 0.1 ms' worth of a discarded value. True once little is left."""
        return True

    def next_deadline(self) -> i64:
        """No later than the earliest deadline of any part."""
        return NEVER

    def expire_parts(self, now: i64, effort: i64) -> list[bytes]:
        """Remove and name the parts whose deadlines are before `now`, in `effort` buckets."""
        return []


@final
@mypyc_attr(acyclic=True)
class Entry:
    """A key with all that it holds. Bytes are a string, or a collection's packed form."""

    def __init__(
        self, key: bytes, kind: i64, content: bytes | Value, deadline: i64 = NO_DEADLINE
    ) -> None:
        self.key = key
        self.kind = kind
        self.content = content
        self.deadline = deadline

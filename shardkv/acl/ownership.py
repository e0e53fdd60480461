"""Who owns a function library.

A library that a user without `alldbs` loads is owned by that user's set of dbs, and so by every
user who has all of them. Several applications may load the same code, and then each is an owner.
A library with no owners belongs to the users who have `alldbs`.

The owners are stored as a Lua comment on the library's last line. That way they go wherever the
code goes, into the manifest, snapshots and backups, and Redis can still load those.
"""

import re
from typing import Final, final

_MARK: Final = b"\n-- shardkv owners: "
_OWNERS: Final = re.compile(rb"db=\d{1,10}(?:(?:,| db=)\d{1,10})*")


@final
class Library:
    """A library's code and owners. In the methods, `dbs` are a user's dbs, or None for all."""

    def __init__(self, code: bytes, owners: list[frozenset[int]]) -> None:
        self.code = code
        self.owners = owners

    def stored(self) -> bytes:
        rules = [b"db=" + b",".join([b"%d" % db for db in sorted(dbs)]) for dbs in self.owners]
        return self.code + _MARK + b" ".join(rules) if rules else self.code

    def other_owners(self, dbs: frozenset[int]) -> list[frozenset[int]]:
        return [owner for owner in self.owners if not owner <= dbs]

    def is_owned_by(self, dbs: frozenset[int] | None) -> bool:
        return dbs is None or len(self.other_owners(dbs)) < len(self.owners)

    def is_owned_only_by(self, dbs: frozenset[int] | None) -> bool:
        return dbs is None or (len(self.owners) > 0 and not self.other_owners(dbs))

    def is_callable_by(self, dbs: frozenset[int] | None) -> bool:
        """Whether the user may call the library's functions.

        A function runs with its caller's rights, so a user must not be led to call code that was
        loaded by a user with whom it shares no db.
        """
        return dbs is None or not self.owners or any(owner & dbs for owner in self.owners)


def parse_library(stored: bytes) -> Library:
    """Split stored text into code and owners.

    Only the last line of owners counts. Such lines just above it are dropped, so that a user cannot
    plant one that takes effect once the last is removed.
    """
    end = len(stored)
    while (start := _owners_start(stored, end)) >= 0:
        end = start
    return Library(stored[:end], owners_of(stored))


def owners_of(stored: bytes) -> list[frozenset[int]]:
    start = _owners_start(stored, len(stored))
    rules = stored[start + len(_MARK) :].split() if start >= 0 else []
    return [frozenset(map(int, rule.removeprefix(b"db=").split(b","))) for rule in rules]


def _owners_start(stored: bytes, end: int) -> int:
    """The start of the line that ends at `end` if it lists owners, and otherwise -1."""
    start = stored.rfind(b"\n", 0, end)
    is_marked = start >= 0 and stored.startswith(_MARK, start)
    return start if is_marked and _OWNERS.fullmatch(stored, start + len(_MARK), end) else -1

"""Where a command's keys are. Positions count as in Redis: the command's name is at 0."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from shardkv.protocol.numbers import as_int

# Given the arguments, it returns the keys' positions and access flags. It is for commands that no
# other kind of spec describes.
Finder = Callable[[list[bytes]], list[tuple[int, str]]]


@final
class KeySpec:
    """`access` is Redis's key-spec flags, such as "RW access update"."""

    def __init__(self, access: str, first: i64) -> None:
        self.access = access
        # The position of the first key or of the count, or where to search for the keyword.
        self.first = first
        self.last: i64 = 0  # The last key, relative to the first, or from the end if negative.
        self.step: i64 = 1
        self.share: i64 = 0  # The keys are this fraction of the remaining arguments: 2 is half.
        self.counted = False
        self.keyword = b""
        self.finder: Finder | None = None

    def locate(self, args: list[bytes]) -> list[tuple[int, str]]:
        """The positions and flags of the keys in a call that has these arguments."""
        if self.finder is not None:
            return self.finder(args)
        first: int = self.first
        if self.keyword:
            found = (at for at in range(first, len(args)) if args[at - 1].upper() == self.keyword)
            first = next(found, len(args)) + 1
        if first > len(args):
            return []
        last: int = first + self.last
        if self.counted:
            last = first + (as_int(args[first - 1]) or 0)
            first += 1
        elif self.share:
            last = first + (len(args) + 1 - first) // self.share - 1
        elif self.last < 0:
            last = len(args) + 1 + self.last
        if last > len(args):
            return []
        return [(at, self.access) for at in range(first, last + 1, int(self.step))]


def key(access: str, at: int = 1) -> list[KeySpec]:
    return [KeySpec(access, at)]


def key_range(access: str, first: int = 1, last: int = -1, step: int = 1) -> list[KeySpec]:
    """`last` is a position, or counts from the end when negative."""
    spec = KeySpec(access, first)
    spec.last = last if last < 0 else last - first
    spec.step = step
    return [spec]


def counted_keys(access: str, count_at: int = 1) -> list[KeySpec]:
    spec = KeySpec(access, count_at)
    spec.counted = True
    return [spec]


def keys_after(access: str, keyword: bytes, search_from: int = 1, share: int = 0) -> list[KeySpec]:
    """One key after an upper-case keyword or, with `share`, that fraction of what follows it."""
    spec = KeySpec(access, search_from)
    spec.keyword = keyword
    spec.share = share
    spec.last = -1 if share else 0
    return [spec]


def keys_found_by(access: str, finder: Finder) -> list[KeySpec]:
    spec = KeySpec(access, 0)
    spec.finder = finder
    return [spec]


def varying_key(access: str, finder: Finder) -> list[KeySpec]:
    """The first argument is the key, and what is done to it depends on the others."""
    spec = KeySpec(access + " variable_flags", 1)
    spec.finder = finder
    return [spec]

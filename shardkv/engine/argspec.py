"""Which of a command's arguments are dbs, channels and secrets.

Positions count as in keyspec.py: the command's name is at 0, and a subcommand's is at 1.
"""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.db_numbers import NO_SUCH_DB, DbNumbers
from shardkv.protocol.numbers import as_int

_REDACTED: Final = b"(redacted)"


@final
class DbSpec:
    """The dbs that a command uses. ACL checks, holds and memory limits all follow from it."""

    def __init__(self, uses_selected: bool = False, uses_all: bool = False) -> None:
        self.uses_selected = uses_selected
        self.uses_all = uses_all
        self.needs_all = uses_all  # Only a user with `alldbs` may run it.
        self.positions: list[int] = []  # These arguments are db numbers.
        self.keyword = b""  # So is each argument that follows this word, from `search_from` on.
        self.search_from: i64 = 1
        self.selects = False  # The db that it names becomes the selected one.
        self.is_destination = False  # The db that it names receives a key.

    def names_dbs(self) -> bool:
        return len(self.positions) > 0 or len(self.keyword) > 0

    def goes_beyond_selected(self) -> bool:
        return self.uses_all or self.names_dbs()

    def locate(self, args: list[bytes]) -> list[int]:
        """The positions of the db numbers in a call whose arity has been checked."""
        if not self.keyword:
            return self.positions
        places = range(int(self.search_from), len(args))
        return self.positions + [at + 1 for at in places if args[at - 1].upper() == self.keyword]

    def numbers(self, args: list[bytes], databases: int) -> list[int]:
        """The db numbers in a call. Invalid ones are left for its handler to refuse."""
        numbers = [as_int(args[at - 1]) for at in self.locate(args)]
        return [number for number in numbers if number is not None and 0 <= number < databases]

    def named(self, args: list[bytes], numbers: DbNumbers) -> list[int]:
        """The dbs that those numbers stand for."""
        dbs = [numbers.find(number) for number in self.numbers(args, numbers.count)]
        return [db for db in dbs if db != NO_SUCH_DB]

    def last_named(self, args: list[bytes], numbers: DbNumbers, default: i64) -> i64:
        named = self.named(args, numbers)
        return i64(named[-1]) if named else default

    def reach(self, call: Any, db: int, args: list[bytes]) -> list[int]:
        """Serves as `Command.reach` for a command whose arguments tell which dbs it uses."""
        numbers: DbNumbers = call.namespace.dbs
        return numbers.all().copy() if self.uses_all else self.named(args, numbers)


USES_NO_DB: Final = DbSpec()
SELECTED_DB: Final = DbSpec(uses_selected=True)
ALL_DBS: Final = DbSpec(uses_all=True)


def shared_by_all_dbs() -> DbSpec:
    """The command touches no db, but changes something that the clients of every db rely on."""
    spec = DbSpec()
    spec.needs_all = True
    return spec


def dbs_at(*positions: int) -> DbSpec:
    """The command uses the dbs that it names, and not the selected one."""
    spec = DbSpec()
    spec.positions = list(positions)
    return spec


def selects_db(at: int) -> DbSpec:
    spec = dbs_at(at)
    spec.selects = True
    return spec


def destination_db(at: int) -> DbSpec:
    """The command takes a key from the selected db to the one that it names."""
    spec = dbs_at(at)
    spec.uses_selected = spec.is_destination = True
    return spec


def destination_db_after(keyword: bytes, search_from: int) -> DbSpec:
    """Like `destination_db`, for an optional db that follows an upper-case keyword."""
    spec = DbSpec(uses_selected=True)
    spec.is_destination = True
    spec.keyword = keyword
    spec.search_from = search_from
    return spec


@final
class ChannelSpec:
    """The channels that ACL rules are checked against. They start at the first argument."""

    def __init__(self, only_first: bool = False, are_patterns: bool = False) -> None:
        self.only_first = only_first
        self.are_patterns = are_patterns

    def count(self, args: list[bytes]) -> i64:
        return 1 if self.only_first else len(args)


ONE_CHANNEL: Final = ChannelSpec(only_first=True)
CHANNELS: Final = ChannelSpec()
PATTERNS: Final = ChannelSpec(are_patterns=True)


@final
class SecretSpec:
    """The arguments that SLOWLOG and MONITOR must not show."""

    def __init__(self, first: int, counts: dict[bytes, int] | None) -> None:
        self._first = first
        self._counts = counts

    def redact(self, args: list[bytes]) -> list[bytes]:
        start = self._first - 1
        if self._counts is None:
            return args[:start] + [_REDACTED] * (len(args) - start)
        shown = args.copy()
        for at in range(start, len(args)):
            count = self._counts.get(args[at].lower(), 0)
            for hidden in range(at + 1, min(at + 1 + count, len(args))):
                shown[hidden] = _REDACTED
        return shown


def secrets_from(first: int) -> SecretSpec:
    """Every argument from this position on is secret."""
    return SecretSpec(first, None)


def secrets_after(counts: dict[bytes, int], search_from: int = 1) -> SecretSpec:
    """`counts` says how many secret arguments follow each lower-case keyword."""
    return SecretSpec(search_from, counts)

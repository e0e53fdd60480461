"""The db numbers that one namespace's clients use, and the server-wide numbers behind them.

`Client.db`, the keyspace and the files always have server-wide numbers. A number from a client goes
through `db_at`, and one that is shown to a client through `number_of`.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.protocol.errors import DB_OUT_OF_RANGE, ReplyError

NO_SUCH_DB: Final = -1


@final
class DbNumbers:
    def __init__(self, count: int) -> None:
        """At first each number stands for itself, as the host's do."""
        self.count: i64 = count
        self.given_away: dict[
            int, bytes
        ] = {}  # The host's dbs that tenants have, with their names.
        self._dbs: list[int] = []
        self._numbers: dict[int, int] = {}

    def assign(self, dbs: list[int]) -> None:
        self.count = len(dbs)
        self._dbs = dbs
        self._numbers = {db: number for number, db in enumerate(dbs)}

    def first(self) -> i64:
        """The db in which a connection starts."""
        return i64(self._dbs[0]) if self._dbs else i64(0)

    def find(self, number: int) -> int:
        if not 0 <= number < self.count or number in self.given_away:
            return NO_SUCH_DB
        return self._dbs[number] if self._dbs else number

    def db_at(self, number: int) -> int:
        db = self.find(number)
        if db == NO_SUCH_DB:
            raise ReplyError(self.refusal(number))
        return db

    def refusal(self, number: int) -> bytes:
        tenant = self.given_away.get(number)
        if tenant is None:
            return DB_OUT_OF_RANGE
        return b"ERR DB %d belongs to tenant %b. Log in as that tenant to use it" % (number, tenant)

    def number_of(self, db: int) -> int:
        return self._numbers.get(db, NO_SUCH_DB) if self._dbs else db

    def all(self) -> list[int]:
        return self._dbs or [db for db in range(int(self.count)) if db not in self.given_away]

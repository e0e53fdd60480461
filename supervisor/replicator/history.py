"""The ids and the bytes that a partial resync is judged by."""

import secrets
from dataclasses import dataclass
from typing import Final, final

from shardkv.replication.backlog import Backlog

NO_DB: Final = -1  # The next command must be preceded by a SELECT.


def new_id() -> bytes:
    return secrets.token_hex(20).encode()


@final
@dataclass(eq=False)
class History:
    """The data is the result of the stream `id`, up to the offset `end`."""

    id: bytes
    end: int  # A replica's backlog may go on with bytes that are not whole commands yet.
    db: int  # The one that is selected at `end`.
    backlog: Backlog
    # Up to `previous_end`, the stream is also the one that had this id.
    previous_id: bytes = b""
    previous_end: int = -1

    @staticmethod
    def at(history_id: bytes, offset: int, db: int) -> "History":
        return History(history_id, offset, db, Backlog(offset))

    def rename(self, history_id: bytes) -> None:
        """From here on it is another master's."""
        if history_id != self.id:
            self.previous_id, self.previous_end, self.id = self.id, self.end, history_id

    def continues(self, history_id: bytes, offset: int) -> bool:
        """Whether a replica that has that stream up to there needs only the backlog."""
        is_previous = history_id == self.previous_id and offset <= self.previous_end
        return (history_id == self.id or is_previous) and self.backlog.start <= offset <= self.end

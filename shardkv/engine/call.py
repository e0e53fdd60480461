"""A client's command, as its handler gets it."""

from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from shardkv.engine.client import Client
from shardkv.engine.command import Command
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.protocol.reply import Reply
from shardkv.store.database import Database
from shardkv.store.observers import Waiter

# The verdicts of `dispatch.execute`: what became of a request.
DONE: Final = 0
ELSEWHERE: Final = 1  # It must run in another process: the proxy, or another worker.
FOR_SERVER: Final = 2  # It must run in the supervisor.
NEEDS_HOLD: Final = 3  # It needs a hold on the workers of the dbs in `Call.reach`.
BLOCKED: Final = 4
POSTPONED: Final = 5
ADMITTED: Final = 6
HELD: Final = 7  # It has run, and took a hold on the way. That must end before the reply is sent.

NO_COMMAND: Final = Command(-1, b"NULL", "", 0, 0)


class Call:
    """A connection reuses one Call for all its commands. A replay or a script has its own."""

    db: Database  # The selected db. It is set only for commands of DB scope.

    def __init__(self, context: ServerContext, client: Client, reply: Reply | None = None) -> None:
        self.context: Final = context
        self.client = client
        self.namespace = context.namespaces.of(client.tenant)
        self.reply: Final = Reply(client.resp3) if reply is None else reply
        self.name = b""
        # They exclude the command's name, but include a subcommand's. The connection's next request
        # may overwrite the list, so whatever outlasts the command must keep a copy.
        self.args: list[bytes] = []
        self.command = NO_COMMAND
        self.may_block = False
        self.in_script = False
        self.waiter: Waiter | None = None
        # The command has no reply yet: it blocked, or was rolled back because it needs a hold.
        self.unserved = False
        self.took_hold = False
        self.reach: list[int] = []
        self.logged = False
        self.failure: bytes | None = None  # The last command's error.
        self.reply_start: i64 = 0
        # Where the replies to writes start and end, until those writes are in the log.
        self.unlogged = vec[i64]()

    def log(self, name: bytes, args: list[bytes]) -> None:
        """Log this command in place of the running one.

        If a handler logs nothing, a write that changed anything is logged as the client sent it.
        """
        self.logged = True
        self.context.keyspace.journal.record(self.db.index, name, args)

    def is_logging(self) -> bool:
        """Whether `log` records anything. If not, a handler need not build its arguments."""
        return self.context.keyspace.journal.wants(self.db.index)

    def dbs_told_of(self) -> list[int]:
        """The dbs whose data the arguments may reveal, which limits who sees them in MONITOR."""
        dbs: list[int] = [self.client.db]
        reach = self.command.reach
        if reach is not None and len(self.command.keys):
            dbs += reach(self, self.client.db, self.args)
        return dbs

    def note_write(self) -> None:
        self.unlogged = append(append(self.unlogged, self.reply_start), self.reply.size())

    def drop_reply(self) -> None:
        """Take back the last request's reply."""
        self.reply.truncate(self.reply_start)
        last: i64 = len(self.unlogged) - 1
        if last > 0 and self.unlogged[last] > self.reply_start:
            self.unlogged[last] = self.reply_start

    def refuse_unlogged(self, error: bytes) -> None:
        """Put an error in place of the replies to writes that are not in the log."""
        replies = self.reply.take()
        done: i64 = 0
        for at in range(i64(0), len(self.unlogged), 2):
            start = self.unlogged[at]
            end = min(self.unlogged[at + 1], i64(len(replies)))
            if start < end:
                self.reply.raw(replies[done:start])
                self.reply.error(error)
                self.namespace.stats.count_error(error)
                done = end
        self.reply.raw(replies[done:])
        self.forget_writes()

    def forget_writes(self) -> None:
        if len(self.unlogged):
            self.unlogged = vec[i64]()

    def is_blocked(self) -> bool:
        return self.waiter is not None

    def may_start_listening(self) -> bool:
        """Whether a command of proxy scope can run here and now."""
        return self.context.number == PROXY_NUMBER

    def about_to_run(self) -> None:
        """Called after a wait or an eviction.

        Events up to now may precede the reply; later may not.
        """

    def resume(self) -> None:
        """Called when a blocked command has got its reply."""

    def buffer_sizes(self) -> tuple[int, int]:
        """Bytes of input and of output that the connection holds."""
        return 0, self.reply.size()

    def descriptor(self) -> int:
        return -1

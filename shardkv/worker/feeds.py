"""Sending a worker's batches to the replicator: one sink of the change stream for each feed."""

from typing import final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.config.tenant import Tenant
from shardkv.engine.context import ServerContext
from shardkv.engine.roles import WHOLE_SERVER, role_of
from shardkv.engine.shared_state import ROLES, TENANTS
from shardkv.engine.surroundings import Peers
from shardkv.formats.aof.annotations import workers_of
from shardkv.ipc.messages import Writes
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.protocol.numbers import format_int
from shardkv.protocol.reply import write_command
from shardkv.store.journal import (
    EXEC,
    MULTI,
    NO_SECTION_DB,
    SWAP_START,
    UNIT_END,
    UNIT_START,
    Batch,
    Sink,
)


@final
class Feed(Sink):
    """A tenant's feed has its dbs alone, under its own numbers."""

    def __init__(
        self, peers: Peers, replicator: ReplicatorLink, feed_id: int, tenant: Tenant | None
    ) -> None:
        super().__init__(None if tenant is None else frozenset(tenant.dbs))
        self.id = feed_id
        self.tenant = tenant
        self._peers = peers
        self._replicator = replicator
        self._numbers = {} if tenant is None else {db: at for at, db in enumerate(tenant.dbs)}
        self._last_hold = b""

    def accept(self, batch: Batch) -> bool:
        if not batch.is_restore:  # A restore ends the feed instead.
            self.send(batch.sections(), batch.hold)
        return True

    def finish_part(self, hold: bytes) -> None:
        """The replicator waits for every part of a hold, so one with no effects is sent too."""
        if hold != self._last_hold:
            self.send([], hold)

    def send(self, sections: list[tuple[int, bytes]], hold: bytes) -> None:
        self._last_hold = hold
        parties = workers_of(hold) if len(hold) else []
        if self.tenant is not None:
            parties = [worker for worker in parties if worker in self.tenant.workers]
        is_part = len(parties) > 1  # The replicator puts all the parts into one transaction.
        # Another worker's command arrives as separate steps, so a held worker's batch is one unit.
        is_held = is_part or self._peers.holding
        out = BytesWriter()
        first_db: i64 = NO_SECTION_DB
        last_db: i64 = NO_SECTION_DB
        starts_multi = in_multi = False
        multi_is_due = is_held and not is_part
        for at, (db, effects) in enumerate(sections):
            if db == UNIT_START and not is_held:
                multi_is_due = True
            elif db == UNIT_END and not is_held:
                out.write(EXEC if in_multi else b"")
                in_multi = multi_is_due = False
            if db == NO_SECTION_DB or not len(effects):
                continue
            number: i64 = self._numbers.get(db, db)
            if multi_is_due:
                # As in Redis, a transaction's first SELECT comes after its MULTI.
                starts_multi = starts_multi or first_db == NO_SECTION_DB
                out.write(b"" if first_db == NO_SECTION_DB else MULTI)
                in_multi, multi_is_due = True, False
            if first_db == NO_SECTION_DB:
                first_db = number
            elif number != last_db:
                write_command(out, b"SELECT", [format_int(number)])
            last_db = number
            if self.tenant is not None and effects.startswith(SWAP_START):
                other = self._numbers[sections[at + 1][0]]
                write_command(out, b"SWAPDB", [format_int(number), format_int(other)])
            else:
                out.write(effects)
        if in_multi:
            out.write(EXEC)
        if len(out) or is_part:
            barrier = hold if is_part else b""
            data = out.getvalue()
            self._replicator.feed(
                Writes(0, self.id, data, first_db, last_db, starts_multi, barrier, parties)
            )


@final
class Feeds:
    def __init__(self, context: ServerContext, replicator: ReplicatorLink) -> None:
        self.has_ended: list[Feed] = []  # They leave the journal between two batches.
        self._context = context
        self._replicator = replicator
        self._by_scope: dict[bytes, Feed] = {}
        context.shared.listen(ROLES, self._review)
        context.shared.listen(TENANTS, self._review)

    def start(self) -> None:
        """The worker has loaded. A load itself is no change."""
        for scope in self._context.shared.topic(ROLES):
            self._review(scope)

    def stop(self, cause: str) -> None:
        """The worker drops writes that it may have sent."""
        self.interrupt(cause, [db.index for db in self._context.keyspace.owned])
        self.has_ended += self._by_scope.values()
        self._by_scope.clear()
        self.remove_ended()

    def interrupt(self, cause: str, dbs: list[int]) -> None:
        for feed in self._by_scope.values():
            if feed.dbs is None or not feed.dbs.isdisjoint(dbs):
                self._replicator.break_feed(feed.id, cause)

    def finish_part(self, hold: bytes) -> None:
        for feed in self._by_scope.values():
            feed.finish_part(hold)

    def send_swap(self, sections: list[tuple[int, bytes]], hold: bytes) -> None:
        """This worker's part of a swap of the host's dbs, which is in no batch."""
        if WHOLE_SERVER in self._by_scope:
            self._by_scope[WHOLE_SERVER].send(sections, hold)

    def remove_ended(self) -> None:
        while self.has_ended:
            self._context.keyspace.journal.remove_sink(self.has_ended.pop())

    def _review(self, scope: bytes | None) -> None:
        assert scope is not None
        context = self._context
        tenant = context.namespaces.by_name.get(scope)
        is_here = scope == WHOLE_SERVER or (tenant is not None and context.number in tenant.workers)
        is_fed = is_here and not context.conditions.loading
        feed_id = role_of(context.shared, scope).feed if is_fed else 0
        old = self._by_scope.get(scope)
        if old is not None and old.id == feed_id:
            if old.tenant is tenant:
                return
            context.keyspace.journal.remove_sink(old)  # Its successor takes the present batch.
        elif old is not None:
            self.has_ended.append(self._by_scope.pop(scope))
        if feed_id:
            self._by_scope[scope] = Feed(context.peers, self._replicator, feed_id, tenant)
            context.keyspace.journal.add_sink(self._by_scope[scope])

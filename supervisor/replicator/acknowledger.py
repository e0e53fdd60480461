"""Telling a master how much of its stream has been applied here, and how much is on disk."""

import contextlib

import trio

from shardkv.engine.shared_state import AOF_IS_AUTHORITATIVE, CONDITIONS
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import encode_command
from shardkv_supervisor.replication.calls import SYNC_LOGS
from shardkv_supervisor.replicator.dispatcher import Dispatcher
from shardkv_supervisor.replicator.master_connection import MasterConnection
from shardkv_supervisor.replicator.peers import Peers

_PERIOD = 1.0


class Acknowledger:
    def __init__(
        self, master: MasterConnection, dispatcher: Dispatcher, scope: bytes, peers: Peers
    ) -> None:
        self._master = master
        self._dispatcher = dispatcher
        self._scope = scope
        self._peers = peers
        self._synced = -1
        self._sent_synced = -1

    async def send(self) -> None:
        """Every second, and as soon as all that precedes a GETACK has been applied."""
        dispatcher, due = self._dispatcher, self._dispatcher.acks_due

        def is_due() -> bool:
            return self._synced > self._sent_synced or bool(due and dispatcher.applied >= due[0])

        while True:
            applied = dispatcher.applied
            while due and applied >= due[0]:
                due.popleft()
            if self._policies() == {"always"}:
                self._synced = applied
            self._sent_synced = self._synced
            on_disk = [b"FACK", b"%d" % self._synced] if self._synced >= 0 else []
            await self._master.send(encode_command(b"REPLCONF", b"ACK", b"%d" % applied, *on_disk))
            with trio.move_on_after(_PERIOD):
                await dispatcher.wait_for(is_due)

    async def follow_disk(self, after_full_sync: bool) -> None:
        """The workers sync their logs every second anyway, but do not say how far.

        As in Redis, a snapshot is put on disk whatever `appendfsync` says.
        """
        if after_full_sync and self._policies() and "off" not in self._policies():
            await self._sync(self._dispatcher.applied)
        while True:
            await trio.sleep(_PERIOD)
            self._dispatcher.note_positions()
            applied, policies = self._dispatcher.applied, self._policies()
            if (
                applied > self._synced
                and "everysec" in policies
                and policies.isdisjoint(["no", "off"])
            ):
                await self._sync(applied)

    async def _sync(self, applied: int) -> None:
        with contextlib.suppress(ReplyError):
            if await self._peers.supervisor.call(SYNC_LOGS):
                self._synced = max(self._synced, applied)
                self._dispatcher.progressed.unpark_all()

    def _policies(self) -> set[str]:
        """The `appendfsync` of the scope's dbs."""
        settings = self._peers.settings
        if AOF_IS_AUTHORITATIVE not in self._peers.shared.topic(CONDITIONS):
            return set()
        if not settings.db_appendfsync and not settings.tenant_appendfsync:
            return {settings.appendfsync}
        dbs = set(self._peers.dbs_of(self._scope)).difference(settings.retired_dbs)
        return {settings.appendfsync_of(db) for db in dbs}

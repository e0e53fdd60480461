"""Telling a master how much of its stream has been applied here, and how much is on disk."""

import contextlib
from typing import Final, final

import trio

from shardkv.engine.shared_state import AOF_IS_AUTHORITATIVE, CONDITIONS
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import format_int
from shardkv.protocol.reply import encode_command
from shardkv_supervisor.replication.calls import SYNC_LOGS
from shardkv_supervisor.replicator.dispatcher import Dispatcher
from shardkv_supervisor.replicator.master_connection import MasterConnection
from shardkv_supervisor.replicator.peers import Peers

_PERIOD: Final = 1.0


@final
class Acknowledger:
    def __init__(
        self, master: MasterConnection, dispatcher: Dispatcher, scope: bytes, peers: Peers
    ) -> None:
        self._master = master
        self._socket = master.socket
        self._dispatcher = dispatcher
        self._scope = scope
        self._peers = peers
        self._synced = -1

    async def send(self) -> None:
        """Every second, and as soon as all that precedes a GETACK has been applied."""
        self._dispatcher.on_progress = self._answer_getacks
        try:
            while True:
                self._acknowledge()
                await self._master.send(
                    b""
                )  # It waits for room, and raises if the link has failed.
                await trio.sleep(_PERIOD)
        finally:
            self._dispatcher.on_progress = None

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

    def _answer_getacks(self) -> None:
        due = self._dispatcher.acks_due
        if due and self._dispatcher.applied >= due[0]:
            self._acknowledge()

    def _acknowledge(self) -> None:
        applied, due = self._dispatcher.applied, self._dispatcher.acks_due
        while due and applied >= due[0]:
            due.popleft()
        if self._policies() == {"always"}:
            self._synced = applied
        words = [b"ACK", format_int(applied)]
        if self._synced >= 0:
            words += [b"FACK", format_int(self._synced)]
        try:
            self._socket.flush()  # If an earlier ACK is stuck, none queues up behind it.
            self._socket.unsent = encode_command(b"REPLCONF", *words)
            self._socket.flush()
        except OSError:
            pass  # `send` meets it again.

    async def _sync(self, applied: int) -> None:
        with contextlib.suppress(ReplyError):
            if await self._peers.supervisor.call(SYNC_LOGS):
                self._synced = max(self._synced, applied)
                self._acknowledge()

    def _policies(self) -> set[str]:
        """The `appendfsync` of the scope's dbs."""
        settings = self._peers.settings
        if AOF_IS_AUTHORITATIVE not in self._peers.shared.topic(CONDITIONS):
            return set()
        if not settings.db_appendfsync and not settings.tenant_appendfsync:
            return {settings.appendfsync}
        dbs = set(self._peers.dbs_of(self._scope)).difference(settings.retired_dbs)
        return {settings.appendfsync_of(db) for db in dbs}

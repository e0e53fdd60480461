"""A worker's side of replication: its feeds as a master, its appliers as a replica, and WAIT."""

from typing import Any, Final, final

from shardkv.engine.blocking import unblock
from shardkv.engine.client import CLOSING
from shardkv.engine.roles import WHOLE_SERVER, role_of
from shardkv.engine.shared_state import ROLES, SETTINGS
from shardkv.formats.aof.positions import Position
from shardkv.ipc.messages import Apply, OpenLane
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.protocol.errors import LOADING, ReplyError
from shardkv.worker.applier import Applier
from shardkv.worker.connections import ConnectionParts
from shardkv.worker.feeds import Feeds
from shardkv.worker.replica_waits import ReplicaWaits

_DEMOTED: Final = (
    b"UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)"
)


@final
class WorkerReplication:
    def __init__(
        self, parts: ConnectionParts, replicator: ReplicatorLink, waits: ReplicaWaits
    ) -> None:
        self.feeds = Feeds(parts.context, replicator)
        self._parts = parts
        self._replicator = replicator
        self._waits = waits
        self._appliers: dict[bytes, Applier] = {}
        self._following: set[bytes] = set()
        replicator.on_message = self._handle
        replicator.on_attach = waits.ask_again
        parts.context.shared.listen(ROLES, self._roles_changed)
        parts.context.shared.listen(SETTINGS, self._settings_changed)

    def start(self, positions: dict[bytes, Position]) -> None:
        """The worker has loaded its files, which had these positions."""
        self.feeds.start()
        for scope in {*positions, *self._appliers}:
            self._applier(scope).take_loaded(positions.get(scope))
        self._roles_changed(None)
        self.log_positions()

    def stop(self) -> None:
        """The worker is about to load its files again."""
        self.feeds.stop("a worker took back writes")
        for applier in self._appliers.values():
            applier.position = None
            applier.end_session()

    def before_swap(self, dbs: list[int], scope: bytes | None) -> None:
        """These dbs are being replaced, by a restore or else by that scope's full sync."""
        self.feeds.interrupt("a db was restored" if scope is None else "a full sync", dbs)
        if scope in self._appliers:
            self._appliers[scope].forget_position()

    def forget_position(self, scope: bytes) -> None:
        """Raises ReplyError unless the log has that."""
        conditions = self._parts.context.conditions
        if conditions.loading:
            raise ReplyError(LOADING)
        self._applier(scope).forget_position()
        if not self._parts.log_writer.commit():
            raise ReplyError(conditions.log_failure)

    def position_to_hand_on(self, scope: bytes) -> Position | None:
        """For dbs that move. The replicator has let every task end, unless it is a new one."""
        applier = self._applier(scope)
        if not applier.is_idle():
            applier.forget_position()
        return applier.position

    def take_position(self, scope: bytes, position: Position | None, may_log: bool) -> None:
        """Dbs are about to arrive, as of that position. All of a worker's dbs must have one."""
        applier = self._applier(scope)
        if applier.has_dbs() and (applier.position or (b"", 0))[:2] != (position or (b"", 0))[:2]:
            applier.forget_position()
            return
        applier.position = position if may_log else None
        applier.log_position()
        applier.position = position

    def log_positions(self) -> None:
        for applier in self._appliers.values():
            applier.log_position()

    def _handle(self, message: Any) -> None:
        if isinstance(message, Apply):
            self._applier(message.scope).add(message)
        elif isinstance(message, OpenLane):
            self._applier(message.scope).open(message.session)
        else:
            self._waits.take_count(message)

    def _applier(self, scope: bytes) -> Applier:
        if scope not in self._appliers:
            self._appliers[scope] = Applier(self._parts, self._replicator, scope)
        return self._appliers[scope]

    def _roles_changed(self, key: bytes | None) -> None:
        """A demotion unblocks clients. A promotion drops the position before any client writes."""
        context = self._parts.context
        if key is not None and role_of(context.shared, key).follows != (key in self._following):
            self._following ^= {key}
            for call in context.clients.calls() if key in self._following else []:
                if call.waiter is not None and key in (WHOLE_SERVER, call.namespace.tenant):
                    call.client.mode |= CLOSING
                    unblock(call, _DEMOTED)
        for applier in self._appliers.values():
            applier.review_role()
            if not applier.follows and not context.conditions.loading:
                applier.forget_position()

    def _settings_changed(self, key: bytes | None) -> None:
        if not self._parts.context.conditions.loading:
            self.log_positions()  # A db may be about to leave the log.

"""Published messages on their way to replicas, and from a master. Both pass through the proxy."""

from typing import Any, cast, final

from librt.strings import BytesWriter

from shardkv.commands.pubsub.pubsub import send_message
from shardkv.engine.context import ServerContext
from shardkv.engine.namespace import Namespace
from shardkv.engine.roles import feeds_of
from shardkv.engine.surroundings import Replicas
from shardkv.formats.reserved_channels import MESSAGE_CHANNEL, pack_fields
from shardkv.ipc.messages import Deliver, Writes
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.protocol.reply import write_command


@final
class MessageFeed(Replicas):
    def __init__(self, replicator: ReplicatorLink) -> None:
        self.unsent: list[tuple[int, int, BytesWriter]] = []  # A feed, a db and its messages.
        self._replicator = replicator

    def add_message(self, context: object, tenant: int, db: int, words: list[bytes]) -> None:
        """A replica delivers it after the earlier writes to that db."""
        assert isinstance(context, ServerContext)
        namespace = context.namespaces.of(tenant)
        if namespace.is_deleted:
            return
        for scope, feed in feeds_of(context.shared, namespace.tenant).items():
            if scope == namespace.tenant:
                self._add(feed, namespace.dbs.number_of(db), words)
            else:
                wrapped = pack_fields([namespace.tenant] + words)
                self._add(feed, db, [b"PUBLISH", MESSAGE_CHANNEL, wrapped])

    def send(self) -> None:
        for feed, db, out in self.unsent:
            self._replicator.feed(Writes(0, feed, out.getvalue(), db, db))
        self.unsent = []

    def _add(self, feed: int, db: int, words: list[bytes]) -> None:
        if not self.unsent or self.unsent[-1][0] != feed or self.unsent[-1][1] != db:
            self.unsent.append((feed, db, BytesWriter()))
        write_command(self.unsent[-1][2], words[0], words[1:])


def deliver(context: ServerContext, messages: Deliver) -> None:
    # The tuples arrive as lists, which compiled code would refuse.
    for name, db, words in cast(list[Any], messages.messages):
        tenant = context.namespaces.by_name.get(name)
        if tenant is None and name:
            continue
        namespace: Namespace = context.namespaces.of(0 if tenant is None else tenant.id)
        is_own = namespace.dbs.find(namespace.dbs.number_of(db)) == db
        send_message(context, namespace, db if is_own else namespace.dbs.first(), words)

"""Records failed logins and denied commands, for ACL LOG and INFO."""

from librt.time import time

from shardkv.acl.denials import Denial
from shardkv.engine.client import IN_MULTI, Client
from shardkv.engine.context import ServerContext


def request_context(client: Client) -> bytes:
    """ACL LOG's `context` field for a command that the client has sent itself."""
    return b"multi" if client.mode & IN_MULTI else b"toplevel"


def record_denial(context: ServerContext, client: Client, subject: list[bytes]) -> None:
    """`subject` is the entry's reason, context, object and user name."""
    counts = context.stats.access_denied
    counts[subject[0]] = counts.get(subject[0], 0) + 1
    who = b"id=%d addr=%b laddr=%b " % (client.id, client.address, client.local_address)
    what = b"name=%b db=%d cmd=%b " % (client.name, client.db, client.last_command)
    now = time() * 1000
    denial = Denial(subject, who + what + b"user=" + client.user, now, now)
    context.denials.add(denial, context.shared.settings.acllog_max_len)

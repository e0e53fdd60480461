"""Records failed logins and denied commands, for ACL LOG and INFO."""

from librt.time import time

from shardkv.acl.denials import Denial
from shardkv.engine.call import Call
from shardkv.engine.client import IN_MULTI, Client


def request_context(client: Client) -> bytes:
    """ACL LOG's `context` field for a command that the client has sent itself."""
    return b"multi" if client.mode & IN_MULTI else b"toplevel"


def record_denial(call: Call, client: Client, subject: list[bytes]) -> None:
    """`subject` is the entry's reason, context, object and user name."""
    namespace = call.namespace
    counts = namespace.stats.access_denied
    counts[subject[0]] = counts.get(subject[0], 0) + 1
    db = namespace.dbs.number_of(client.db)
    who = b"id=%d addr=%b laddr=%b " % (client.id, client.address, client.local_address)
    what = b"name=%b db=%d cmd=%b " % (client.name, db, client.last_command)
    tenant = b" tenant=" + namespace.tenant if namespace.tenant else b""
    now = time() * 1000
    denial = Denial(subject, who + what + b"user=" + client.user + tenant, now, now)
    call.context.denials.add(denial, call.context.shared.settings.acllog_max_len)

"""How log lines and the slow log say whose a client is."""

import re
from typing import Final

from shardkv.engine.call import Call
from shardkv.protocol.words import quote

_PLAIN: Final = re.compile(rb"[\w.@:-]+")


def origin(tenant: bytes, db: int, user: bytes) -> str:
    """Such as `tenant=shop db=0 user=worker`. The host has no name, and `db` is as it was typed."""
    words = b"db=%d user=%b" % (db, user if _PLAIN.fullmatch(user) else quote(user))
    return (b"tenant=%b %b" % (tenant, words) if tenant else words).decode()


def client_label(call: Call) -> str:
    """Such as `client 7 (tenant=shop db=0 user=worker)`."""
    client, namespace = call.client, call.namespace
    whose = origin(namespace.tenant, namespace.dbs.number_of(client.db), client.user)
    return f"client {client.id} ({whose})"

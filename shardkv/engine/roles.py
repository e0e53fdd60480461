"""Whether the server, or a tenant, follows a master or has replicas.

A *scope* is what one replication stream covers: a tenant, by its name, or else the whole server.
The supervisor keeps each scope's role in shared state.
"""

from typing import Final, NamedTuple

from shardkv.engine.shared_state import ROLES, SharedState

WHOLE_SERVER: Final = b""  # In place of a tenant's name.

READ_ONLY: Final = b"READONLY You can't write against a read only replica."
NO_REPLICAS: Final = b"NOREPLICAS Not enough good replicas to write."
MASTER_DOWN: Final = (
    b"MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'."
)


class Role(NamedTuple):
    follows: bool = False
    # While this is not 0, the processes send the scope's writes to the replicator under this id.
    feed: int = 0
    link_is_up: bool = False
    master_is_foreign: bool = False  # It is Redis or Valkey, or a replica of one.
    good_replicas: int = 0  # For `min-replicas-to-write`.


def role_of(shared: SharedState, scope: bytes) -> Role:
    fields = shared.topic(ROLES).get(scope)
    return Role(False, 0, False, False, 0) if fields is None else Role(*fields)


def followed_scope(shared: SharedState, tenant: bytes) -> bytes | None:
    """The scope whose master writes this tenant's dbs, if any. The server's comes first."""
    for scope in (WHOLE_SERVER, tenant):
        if role_of(shared, scope).follows:
            return scope
    return None


def feeds_of(shared: SharedState, tenant: bytes) -> dict[bytes, int]:
    """The feeds that carry this tenant's changes, by scope."""
    feeds = {scope: role_of(shared, scope).feed for scope in (WHOLE_SERVER, tenant)}
    return {scope: feed for scope, feed in feeds.items() if feed}


def refusals_of(shared: SharedState, tenant: bytes, own_need: int) -> tuple[bytes, bytes]:
    """The errors for this tenant's writes, and for its commands that need fresh data.

    `own_need` is the tenant's `min-replicas-to-write`, for which its own replicas count too.
    """
    settings = shared.settings
    scope = followed_scope(shared, tenant)
    if scope is not None:
        serves = settings.replica_serve_stale_data or role_of(shared, scope).link_is_up
        return READ_ONLY if settings.replica_read_only else b"", b"" if serves else MASTER_DOWN
    needed = settings.min_replicas_to_write if settings.min_replicas_max_lag else 0
    good = role_of(shared, WHOLE_SERVER).good_replicas
    has_enough = good >= needed and good + role_of(shared, tenant).good_replicas >= own_need
    return b"" if has_enough else NO_REPLICAS, b""

"""What a user who is confined to some dbs may learn of the others, and do about them."""

from shardkv.acl.ownership import Library, owners_of
from shardkv.acl.user import User
from shardkv.config.tenant import HOST
from shardkv.engine.call import Call
from shardkv.engine.conditions import RESTRICTED
from shardkv.engine.context import ServerContext
from shardkv.engine.namespace import Namespace


def user_of(call: Call) -> User | None:
    """None if the client's user has been deleted, or has been moved to another tenant."""
    user = call.context.user_table.find(call.client.user)
    return user if user is not None and user.tenant == call.namespace.tenant else None


def find_client(context: ServerContext, namespace: Namespace, client_id: int) -> Call | None:
    """That client of this process, if it is in the namespace."""
    call: Call | None = context.clients.find(client_id)
    return call if call is not None and call.namespace is namespace else None


def may_see_db(call: Call, db: int) -> bool:
    user = user_of(call)
    return user is not None and user.allows_db(call.namespace.dbs.number_of(db))


def dbs_of_user(call: Call) -> list[int]:
    return [db for db in call.namespace.dbs.all() if may_see_db(call, db)]


def may_hear_of_db(context: ServerContext, client_id: int, db: int) -> bool:
    """Whether a client of this process may be sent a push about a db of its namespace."""
    if not context.mode & RESTRICTED:
        return True
    call: Call | None = context.clients.find(client_id)
    return call is not None and may_see_db(call, db)


def may_call_library(call: Call, stored: bytes) -> bool:
    """Whether the client may call a library's functions, given the library's stored code."""
    dbs = dbs_of_caller(call)
    return dbs is None or Library(b"", owners_of(stored)).is_callable_by(dbs)


def dbs_of_caller(call: Call) -> frozenset[int] | None:
    """The numbers of the dbs on which the client may run this command. None stands for `alldbs`."""
    return _dbs_for(call) if call.context.mode & RESTRICTED else None


def is_confined_to(call: Call, tenant: int, dbs: list[int] | None) -> bool:
    """Whether the client's command can reach only what a user with these dbs can.

    None stands for `alldbs`, which in the host covers the tenants too.
    """
    if tenant != call.client.tenant:
        return tenant == HOST and dbs is None
    own = _dbs_for(call)
    return dbs is None or (own is not None and own.issubset(dbs))


def _dbs_for(call: Call) -> frozenset[int] | None:
    user = user_of(call) or call.context.user_table.nobody
    return user.dbs_for(call.command.number, call.args)

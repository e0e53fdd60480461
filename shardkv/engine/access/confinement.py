"""What a user who is confined to some dbs may learn of the others, and do about them."""

from shardkv.acl.ownership import Library, owners_of
from shardkv.engine.call import Call
from shardkv.engine.conditions import RESTRICTED
from shardkv.engine.context import ServerContext


def may_see_db(context: ServerContext, user: bytes, db: int) -> bool:
    known = context.user_table.users.get(user)
    return known is not None and known.allows_db(db)


def may_hear_of_db(context: ServerContext, client_id: int, db: int) -> bool:
    """In the proxy: whether a client may be sent a push that reveals something about a db."""
    if not context.mode & RESTRICTED:
        return True
    call: Call | None = context.clients.find(client_id)
    return call is not None and may_see_db(context, call.client.user, db)


def may_call_library(call: Call, stored: bytes) -> bool:
    """Whether the client may call a library's functions, given the library's stored code."""
    dbs = dbs_of_caller(call)
    return dbs is None or Library(b"", owners_of(stored)).is_callable_by(dbs)


def dbs_of_caller(call: Call) -> frozenset[int] | None:
    """The dbs on which the client may run this command. None stands for `alldbs`."""
    return _dbs_for(call) if call.context.mode & RESTRICTED else None


def is_confined_to(call: Call, dbs: list[int] | None) -> bool:
    """Whether the client's command can reach only these dbs. None stands for all of them."""
    own = _dbs_for(call)
    return dbs is None or (own is not None and own.issubset(dbs))


def _dbs_for(call: Call) -> frozenset[int] | None:
    user_table = call.context.user_table
    return user_table.users.get(call.client.user, user_table.nobody).dbs_for(
        call.command.number, call.args
    )

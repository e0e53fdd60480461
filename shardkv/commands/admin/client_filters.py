"""The filters of CLIENT LIST and CLIENT KILL: Redis's, and those that Valkey added."""

from collections.abc import Callable
from typing import Final

from shardkv.acl.user import DEFAULT_USER
from shardkv.commands.admin.server import ServerCall
from shardkv.engine.shared_state import TENANTS, USERS
from shardkv.engine.stats.client_rows import Row
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, as_int, parse_int, parse_int_between

Filter = Callable[[Row], bool]

_TYPE_SYNTAX: Final = "<NORMAL | MASTER | PRIMARY | REPLICA | SLAVE | PUBSUB>"
# Each of these has a twin whose name starts with NOT-.
_NEGATABLE: Final = {
    "ID": "client-id [client-id ...]",
    "TYPE": _TYPE_SYNTAX,
    "USER": "username",
    "ADDR": "ip:port",
    "LADDR": "ip:port",
    "IP": "ip",
    "NAME": "name",
    "FLAGS": "flags",
    "LIB-NAME": "name",
    "LIB-VER": "version",
    "DB": "db",
    "CAPA": "capabilities",
}
_FILTERS: Final = {
    **_NEGATABLE,
    "SKIPME": "<YES | NO>",
    "MAXAGE": "seconds",
    "IDLE": "seconds",
    **{f"NOT-{name}": value for name, value in _NEGATABLE.items()},
}
FILTER_SYNTAX: Final = " | ".join(f"{name} {value}" for name, value in _FILTERS.items())
FILTER_NAMES: Final = frozenset(name.encode() for name in _FILTERS)

# Each type's flag. A normal client has none of them.
_TYPES: Final = {
    b"normal": b"",
    b"pubsub": b"P",
    b"master": b"M",
    b"primary": b"M",
    b"slave": b"S",
    b"replica": b"S",
}
_FLAGS: Final = b"OSMPxbtRBdcuAUreTIiEN"  # Valkey's. No client here has some of them.
_CAPABILITIES: Final = b"r"  # No client here has any, since there is no CLIENT CAPA.


def parse_filters(call: ServerCall, args: list[bytes]) -> Filter:
    """A client must pass every filter. Of a filter that is repeated, the last counts."""
    filters: dict[bytes, Filter] = {}
    at = 0
    while at < len(args):
        option = args[at].upper()
        end = at + 2
        if option not in FILTER_NAMES or end > len(args):
            raise ReplyError(SYNTAX)
        if option in (b"ID", b"NOT-ID"):
            while end < len(args) and as_int(args[end]) is not None:
                end += 1
            accepts = _among_ids(args[at + 1 : end])
        else:
            accepts = _parse_filter(call, option, args[at + 1])
        filters[option] = _negated(accepts) if option.startswith(b"NOT-") else accepts
        at = end
    return lambda row: all(accepts(row) for accepts in filters.values())


def _parse_filter(call: ServerCall, option: bytes, value: bytes) -> Filter:
    """The filter without its NOT-, if it has one."""
    name = option.removeprefix(b"NOT-").lower()
    match name:
        case b"type":
            return _of_type(value)
        case b"maxage":
            return _at_least("age", name, value)
        case b"idle":
            return _at_least("idle", name, value)
        case b"ip":
            return lambda row: row["addr"].rpartition(b":")[0].strip(b"[]") == value
        case b"flags":
            _check_letters(option, value, _FLAGS)
            return lambda row: set(value) <= set(row["flags"] or b"N")
        case b"capa":
            _check_letters(option, value, _CAPABILITIES)
            return lambda row: not value
        case b"db":
            return _on_db(call, option, value)
        case b"skipme":
            if value.lower() not in (b"yes", b"no"):
                raise ReplyError(SYNTAX)
            return lambda row: value.lower() == b"no" or row["id"] != call.client.id
        case b"user" if not _is_known_user(call, value):
            raise ReplyError(b"ERR No such user '%b'" % value[:128])
    # A client that has set no name or library does not have the empty one.
    return lambda row: row[name.decode()] == value != b""


def _negated(accepts: Filter) -> Filter:
    return lambda row: not accepts(row)


def _among_ids(words: list[bytes]) -> Filter:
    error = b"ERR client-id should be greater than 0"
    ids = {parse_int_between(word, 1, INT64_MAX, error) for word in words}
    return lambda row: row["id"] in ids


def _of_type(name: bytes) -> Filter:
    wanted = name.lower()
    if wanted not in _TYPES:
        raise ReplyError(b"ERR Unknown client type '%b'" % name[:128])
    return lambda row: set(_TYPES[wanted]) == set(row["flags"]) & set(b"PMS")


def _at_least(field: str, name: bytes, text: bytes) -> Filter:
    seconds = parse_int(text, b"ERR %b is not an integer or out of range" % name)
    if seconds <= 0:
        raise ReplyError(b"ERR %b should be greater than 0" % name)
    return lambda row: row[field] >= seconds


def _check_letters(option: bytes, letters: bytes, known: bytes) -> None:
    if not set(letters) <= set(known):
        what = option.removeprefix(b"NOT-").lower()
        where = option if option.startswith(b"NOT-") else b"provided"
        raise ReplyError(
            b"ERR Unknown %b found in the %b filter: %b" % (what, where, letters[:128])
        )


def _on_db(call: ServerCall, option: bytes, text: bytes) -> Filter:
    """The number is the caller's own, so the host's db 0 is not that of any tenant."""
    count = call.server.shared.settings.databases if call.tenant is None else len(call.tenant.dbs)
    number = parse_int(text, b"ERR %b is not an integer or out of range" % option)
    if not 0 <= number < count:
        raise ReplyError(b"ERR %b number should be between 0 and %d" % (option, count - 1))
    return lambda row: row["db"] == number and "tenant" not in row


def _is_known_user(call: ServerCall, name: bytes) -> bool:
    """A tenant must not learn which other users exist."""
    shared, tenant = call.server.shared, call.tenant
    if tenant is None:
        return name in shared.topic(USERS) or name in shared.topic(TENANTS)
    own = tenant.name.encode()
    return name in (own, DEFAULT_USER) or b"tenant=" + own in shared.topic(USERS).get(name, [])

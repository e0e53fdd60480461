"""Whether a user's rules allow a request."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.acl.selector import READ, WRITE, Selector
from shardkv.acl.user import User
from shardkv.engine.command import NO_AUTH, PUBSUB, TAKES_SOCKET, Command
from shardkv.engine.registry import ALL_COMMANDS, implied_commands
from shardkv.protocol.numbers import as_int, format_int

# Of several selectors' refusals, the one that got furthest is reported.
REASONS: Final = [b"database", b"command", b"key", b"channel"]
_BY_DB: Final = 0
_BY_COMMAND: Final = 1
_BY_KEY: Final = 2
_BY_CHANNEL: Final = 3

_SUBSCRIBING: Final = (b"subscribe", b"ssubscribe", b"psubscribe")
_PUBLISHING: Final = (b"publish", b"spublish")

# How a command bears on dbs.
_USES_SELECTED: Final = 1
_NAMES_DBS: Final = 2
_USES_ALL: Final = 4
_SPECIAL_USES: Final = {
    b"debug": _USES_SELECTED,
    b"select": _NAMES_DBS,
    b"swapdb": _NAMES_DBS,
    b"move": _USES_SELECTED | _NAMES_DBS,
    b"copy": _USES_SELECTED | _NAMES_DBS,
    b"flushall": _USES_ALL,
    b"script|flush": _USES_ALL,  # Scripts have no owners, and every db's clients rely on them.
    b"sync": _USES_ALL,
    b"dumpall": _USES_ALL,
}
_ON_EVERY_KEY: Final = {b"dumpdb": READ, b"dumpall": READ, b"restoredb": WRITE}

_db_uses: Final[list[int]] = []  # by command number
_key_needs: Final[dict[str, int]] = {}  # by access flags


@final
class Refusal:
    def __init__(self, cause: i64, target: bytes, position: i64 = 0) -> None:
        self.cause = cause
        self.target = target  # the db, command, key or channel
        self.rank = cause << 32 | position

    def message(self, user: bytes, name_target: bool = False) -> bytes:
        if self.cause == _BY_COMMAND:
            return b"User %b has no permissions to run the '%b' command" % (user, self.target)
        noun = REASONS[self.cause]
        if not name_target:
            return b"No permissions to access " + (noun if self.cause == _BY_DB else b"a " + noun)
        if self.cause == _BY_DB:
            return b"User %b has no permissions to access database %b" % (user, self.target)
        return b"User %b has no permissions to access the '%b' %b" % (user, self.target, noun)


def refusal_of(
    user: User, command: Command, args: list[bytes], db: i64, databases: i64
) -> Refusal | None:
    """None if the user may run this with `db` selected, on a server with that many dbs."""
    if user.unrestricted:
        return None
    furthest: Refusal | None = None
    for selector in user.selectors:
        refusal = selector_refusal(selector, command, args, db, databases)
        if refusal is None:
            return None
        if furthest is None or refusal.rank > furthest.rank:
            furthest = refusal
    return furthest


def selector_refusal(
    selector: Selector, command: Command, args: list[bytes], db: i64, databases: i64
) -> Refusal | None:
    if not selector.all_dbs:
        uses = _db_use(command)
        if uses & _NAMES_DBS:
            for named in named_dbs(command, args, databases):
                if not selector.allows_db(named):
                    return Refusal(_BY_DB, format_int(named))
        if uses & _USES_ALL or (uses & _USES_SELECTED and not selector.allows_db(db)):
            return Refusal(_BY_DB, command.name)
    if not selector.allows_command(command.number, args) and not command.flags & NO_AUTH:
        return Refusal(_BY_COMMAND, command.name)
    if command.flags & TAKES_SOCKET:
        for implied in implied_commands(command, args):
            if not _allows_implied(selector, command, implied):
                return Refusal(_BY_COMMAND, implied.name)
    if command.flags & PUBSUB:
        return _channel_refusal(selector, command.name, args)
    if not selector.all_keys:
        if command.name in _ON_EVERY_KEY and not selector.grants_all(_ON_EVERY_KEY[command.name]):
            return Refusal(_BY_KEY, b"*")
        for spec in command.keys:
            for at, access in spec.locate(args):
                if not selector.allows_key(args[at - 1], _needs(access)):
                    return Refusal(_BY_KEY, args[at - 1], at)
    return None


def named_dbs(command: Command, args: list[bytes], databases: i64) -> list[int]:
    """The dbs in the arguments of SELECT, SWAPDB, MOVE or COPY. Bad ones fail the command."""
    words = args
    if command.name == b"move":
        words = args[1:]
    elif command.name == b"copy":
        words = [args[at + 1] for at in range(2, len(args) - 1) if args[at].upper() == b"DB"]
    numbers = [as_int(word) for word in words]
    return [number for number in numbers if number is not None and 0 <= number < int(databases)]


def _allows_implied(selector: Selector, command: Command, implied: Command) -> bool:
    """Granting a command by name grants its work, unless that work is also denied by name."""
    if selector.allows_command(implied.number, []):
        return True
    return selector.rule_for(command.name) is True and selector.rule_for(implied.name) is not False


def _channel_refusal(selector: Selector, name: bytes, args: list[bytes]) -> Refusal | None:
    count = 1 if name in _PUBLISHING else len(args) if name in _SUBSCRIBING else 0
    for at in range(count):
        if not selector.allows_channel(args[at], name == b"psubscribe"):
            return Refusal(_BY_CHANNEL, args[at], at)
    return None


def _db_use(command: Command) -> i64:
    while len(_db_uses) <= command.number:
        each = ALL_COMMANDS[len(_db_uses)]
        on_data = len(each.keys) > 0 or "write" in each.categories or "read" in each.categories
        usual = _USES_SELECTED if on_data and not each.flags & PUBSUB else 0
        _db_uses.append(_SPECIAL_USES.get(each.name, usual))
    return _db_uses[command.number]


def _needs(access: str) -> i64:
    needs = _key_needs.get(access)
    if needs is None:
        flags = access.split()
        writes = "insert" in flags or "update" in flags or "delete" in flags
        needs = _key_needs[access] = (READ if "access" in flags else 0) | (WRITE if writes else 0)
    return needs

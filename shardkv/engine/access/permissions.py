"""Whether a user's rules allow a request."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.acl.selector import READ, WRITE, Selector
from shardkv.acl.user import User
from shardkv.engine.argspec import ChannelSpec
from shardkv.engine.command import HOST_ONLY, NO_AUTH, PUBSUB, Command
from shardkv.engine.registry import implied_commands
from shardkv.protocol.numbers import format_int

# In the order of the checks. If every selector refuses, the one that got furthest is reported.
REASONS: Final = [b"database", b"command", b"key", b"channel"]
_BY_DB: Final = 0
_BY_COMMAND: Final = 1
_BY_KEY: Final = 2
_BY_CHANNEL: Final = 3

_key_needs: Final[dict[str, int]] = {}  # A cache of `_needs`.


@final
class Refusal:
    def __init__(self, cause: i64, target: bytes, position: i64 = 0) -> None:
        self.cause = cause
        self.target = target  # The db, command, key or channel that was refused.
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
    """None if the user may run this with `db` selected, of that many. Both are in its numbers."""
    if command.flags & HOST_ONLY and len(user.tenant):
        return Refusal(_BY_COMMAND, command.name)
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
        dbs = command.dbs
        if dbs.names_dbs():
            for named in dbs.numbers(args, databases):
                if not selector.allows_db(named):
                    return Refusal(_BY_DB, format_int(named))
        if dbs.needs_all or (dbs.uses_selected and not selector.allows_db(db)):
            return Refusal(_BY_DB, command.name)
    if not selector.allows_command(command.number, args) and not command.flags & NO_AUTH:
        return Refusal(_BY_COMMAND, command.name)
    if command.implies is not None:
        for implied in implied_commands(command, args):
            if not _allows_implied(selector, command, implied):
                return Refusal(_BY_COMMAND, implied.name)
    if command.flags & PUBSUB:
        channels = command.channels
        return None if channels is None else _channel_refusal(selector, channels, args)
    if not selector.all_keys:
        if len(command.every_key) and not selector.grants_all(_needs(command.every_key)):
            return Refusal(_BY_KEY, b"*")
        for spec in command.keys:
            for at, access in spec.locate(args):
                if not selector.allows_key(args[at - 1], _needs(access)):
                    return Refusal(_BY_KEY, args[at - 1], at)
    return None


def _allows_implied(selector: Selector, command: Command, implied: Command) -> bool:
    """Granting a command by name grants the commands that it implies, unless denied by name."""
    if selector.allows_command(implied.number, []):
        return True
    return selector.rule_for(command.name) is True and selector.rule_for(implied.name) is not False


def _channel_refusal(selector: Selector, spec: ChannelSpec, args: list[bytes]) -> Refusal | None:
    for at in range(spec.count(args)):
        if not selector.allows_channel(args[at], spec.are_patterns):
            return Refusal(_BY_CHANNEL, args[at], at)
    return None


def _needs(access: str) -> i64:
    needs = _key_needs.get(access)
    if needs is None:
        flags = access.split()
        writes = "insert" in flags or "update" in flags or "delete" in flags
        needs = _key_needs[access] = (READ if "access" in flags else 0) | (WRITE if writes else 0)
    return needs

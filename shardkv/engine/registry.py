"""The table of commands, filled by the declarations that stand beside their code."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, Final, TypeVar, final

from shardkv.config.errors import ConfigError
from shardkv.engine.argspec import SELECTED_DB, USES_NO_DB, ChannelSpec, DbSpec, SecretSpec
from shardkv.engine.command import (
    ADMIN,
    BLOCKING,
    DB,
    FAST,
    HOST_ONLY,
    OWN,
    PUBSUB,
    READONLY,
    UNDECLARED,
    WRITE,
    Command,
)
from shardkv.engine.keyspec import KeySpec
from shardkv.protocol.errors import ReplyError, wrong_arity
from shardkv.protocol.parser import NAME_SLOTS, known_name, name_slot

Handler = TypeVar("Handler", bound=Callable[[Any], Any])

ALL_COMMANDS: Final[list[Command]] = []  # By command number. It includes subcommands.
COMMANDS: Final[dict[bytes, Command]] = {}  # By lower-case name.

_QUOTED_LIMIT: Final = 128
_IMPLIED_CATEGORIES: Final = {
    WRITE: "write",
    READONLY: "read",
    ADMIN: "admin dangerous",
    PUBSUB: "pubsub",
    FAST: "fast",
    BLOCKING: "blocking",
}


@final
class Family:
    """A decorator that declares commands of one group (as in COMMAND DOCS) and ACL category."""

    def __init__(self, group: str, category: str = "", scope: int = DB) -> None:
        self._group = group
        self._category = category
        self._scope = scope

    def __call__(
        self,
        usage: str,
        summary: str,
        *,
        arity: int,
        flags: int = 0,
        keys: list[KeySpec] | None = None,
        dbs: DbSpec | None = None,
        channels: ChannelSpec | None = None,
        secrets: SecretSpec | None = None,
        every_key: str = "",
        implies: Callable[[list[bytes]], list[bytes]] | None = None,
        categories: str = "",
        in_tenant: int = UNDECLARED,
        scope: int | None = None,
        reach: Callable[[Any, int, list[bytes]], list[int]] | None = None,
        adjust_flags: Callable[[Any, int, list[bytes]], int] | None = None,
    ) -> Callable[[Handler], Handler]:
        """`usage` is the manual's syntax line, with a subcommand as in "CLIENT|SETNAME name".

        The other arguments set the fields of `Command` that have their names. Without `dbs`, a
        command that has keys, reads or writes is taken to use the selected db. `reach` is only for
        a command whose arguments do not tell which dbs it uses.

        Every command needs `in_tenant`, except an ordinary one that declares its keys.
        """
        name, _, syntax = usage.partition(" ")
        command = self._add(name.lower().encode(), arity, flags)
        command.scope = self._scope if scope is None else scope
        command.keys = keys or []
        command.syntax = syntax
        command.summary = summary
        command.channels = channels
        command.secrets = secrets
        command.every_key = every_key
        command.implies = implies
        command.adjust_flags = adjust_flags
        implied = [names for flag, names in _IMPLIED_CATEGORIES.items() if flags & flag]
        if self._category == "scripting":
            # As in Redis, +@read grants no scripts.
            implied = [names for names in implied if names != "read"]
        speed = "" if flags & FAST else "slow"
        named = " ".join([self._category, categories, speed, *implied])
        command.categories = list(dict.fromkeys(named.split()))
        command.dbs = _usual_dbs(command) if dbs is None else dbs
        command.in_tenant = OWN if in_tenant == UNDECLARED and _is_on_keys(command) else in_tenant
        if command.in_tenant != OWN:
            command.flags |= HOST_ONLY
        command.reach = reach
        if command.scope == DB and command.dbs.goes_beyond_selected():
            command.reach = command.dbs.reach

        def attach(handler: Handler) -> Handler:
            command.handler = handler
            return handler

        return attach

    def _add(self, name: bytes, arity: int, flags: int) -> Command:
        parent_name, _, own_name = name.partition(b"|")
        siblings = COMMANDS
        if own_name:
            if parent_name not in COMMANDS:
                self._add(parent_name, -2, 0).categories = ["slow"]
            COMMANDS[parent_name].stands_alone = False
            siblings = COMMANDS[parent_name].subcommands
        command = Command(len(ALL_COMMANDS), name, self._group, arity, flags)
        command.stands_alone = not own_name
        assert (own_name or name) not in siblings, name
        siblings[own_name or name] = command
        ALL_COMMANDS.append(command)
        return command


def _is_on_keys(command: Command) -> bool:
    return len(command.keys) > 0 and command.scope == DB and "dangerous" not in command.categories


def _usual_dbs(command: Command) -> DbSpec:
    categories = command.categories
    on_data = len(command.keys) > 0 or "write" in categories or "read" in categories
    return SELECTED_DB if on_data and not command.flags & PUBSUB else USES_NO_DB


def load_commands() -> None:
    """Import every module of the package, and so every declaration."""
    package = importlib.import_module("shardkv.commands")
    for module in pkgutil.walk_packages(package.__path__, "shardkv.commands."):
        importlib.import_module(module.name)
    importlib.import_module("shardkv.commands.admin.help").declare_help()


def commands_by_word(renamed: dict[str, str]) -> dict[bytes, Command]:
    """The names that clients may use, in both cases. An empty new name disables a command."""
    for old in renamed:
        if "|" in old:
            raise ConfigError(f"rename-command: '{old}' is a subcommand; deny it with an ACL rule")
    table: dict[bytes, Command] = {}
    for name, command in COMMANDS.items():
        word = renamed.get(name.decode(), name.decode()).encode(errors="surrogateescape")
        if word in table:
            both = f"'{table[word].name.decode()}' and '{name.decode()}'"
            raise ConfigError(f"rename-command: {both} would have the same name")
        if word:
            table[known_name(word.lower())] = table[known_name(word.upper())] = command
    return table


@final
class _Found:
    """What a name, spelled just so, has been found to mean in a table. Tables never change."""

    def __init__(self, table: dict[bytes, Command], name: bytes, command: Command) -> None:
        self.table: Final = table
        self.name: Final = name
        self.command: Final = command


# Finding a name here takes a third of the time that a dict takes.
_recent: Final[list[_Found | None]] = [None] * NAME_SLOTS


def look_up(table: dict[bytes, Command], name: bytes, args: list[bytes]) -> Command:
    """The command or subcommand that a request names. Its arity is not checked."""
    slot = name_slot(name, 0, len(name))
    found = _recent[slot]
    if found is None or found.table is not table or found.name != name:
        named = table.get(name)
        if named is None:
            named = table.get(name.lower())
        if named is None:
            raise _unknown_command(name, args)
        found = _recent[slot] = _Found(table, name, named)
    command = found.command
    if command.stands_alone or not args:
        return command
    subcommand = command.subcommands.get(args[0].lower())
    if subcommand is None:
        words = (_quotable(args[0], _QUOTED_LIMIT), command.word)
        raise ReplyError(b"ERR unknown subcommand '%b'. Try %b HELP." % words)
    return subcommand


def resolve(table: dict[bytes, Command], name: bytes, args: list[bytes]) -> Command:
    command = look_up(table, name, args)
    if not command.accepts(args):
        raise wrong_arity(command.name)
    if command.implies is not None:
        for implied in implied_commands(command, args):
            if table.get(implied.name) is not implied:
                words = (command.word, implied.word)
                raise ReplyError(b"ERR This %b does the work of %b, which is disabled" % words)
    return command


def implied_commands(command: Command, args: list[bytes]) -> list[Command]:
    """The commands of Redis whose work this call of one of shardkv's own commands would do.

    An operator who disabled or denied one of them could not know that ours is a way round it.
    """
    return [] if command.implies is None else [COMMANDS[name] for name in command.implies(args)]


def _unknown_command(name: bytes, args: list[bytes]) -> ReplyError:
    quoted = b""
    for arg in args:
        if len(quoted) >= _QUOTED_LIMIT:
            break
        quoted += b"'" + _quotable(arg, _QUOTED_LIMIT - len(quoted)) + b"' "
    words = (_quotable(name, _QUOTED_LIMIT), quoted)
    return ReplyError(b"ERR unknown command '%b', with args beginning with: %b" % words)


def _quotable(word: bytes, limit: int) -> bytes:
    return word[:limit].partition(b"\0")[0]

"""An ACL selector: one set of permissions for commands, keys, channels and dbs.

A request is allowed only if a single selector allows all of it.
"""

import re
from typing import Final, final

from mypy_extensions import i64

from shardkv.acl.catalog import Catalog, is_foreign
from shardkv.acl.errors import BAD_SYNTAX, UNKNOWN_NAME, RuleError
from shardkv.protocol.glob import matches

READ: Final = 1
WRITE: Final = 2

_READERS: Final = (b"get", b"hgetall", b"lrange", b"smembers", b"zrange", b"xrange")  # By type.
_KEY_PREFIXES: Final = {READ: b"%R~", WRITE: b"%W~", READ | WRITE: b"~"}
_KEY_RULE: Final = re.compile(rb"(?:%(R|W|RW|WR))?~(.*)", re.IGNORECASE | re.DOTALL)
_WORD: Final = re.compile(rb"[^\s\0]*")
_NUMBER: Final = re.compile(rb"[-+]?\d+")
_AFTER_STAR: Final = (
    b"Adding a pattern after the * pattern (or the 'all%b' flag) is not valid and does not have"
    b" any effect. Try 'reset%b' to start with an empty list of %b"
)


def is_one_word(text: bytes) -> bool:
    return _WORD.fullmatch(text) is not None


@final
class Selector:
    def __init__(self, catalog: Catalog, all_channels: bool) -> None:
        self.all_keys = False
        self.all_channels = all_channels
        self.all_dbs = True
        self._catalog = catalog
        self._keys: dict[bytes, int] = {}  # pattern: READ, WRITE or both
        self._channels: dict[bytes, None] = {}
        self.dbs: frozenset[int] = frozenset()  # These are ignored while `all_dbs` is set.
        self._from_all_commands = False
        self._command_rules: dict[bytes, bool] = {}  # oldest first
        self._allowed = [False] * len(catalog.names)
        self._first_args: dict[int, set[bytes]] = {}

    # Checking permissions

    def is_unrestricted(self) -> bool:
        return self.all_keys and self.all_channels and self.all_dbs and all(self._allowed)

    def reads_every_key(self) -> bool:
        """Whether it can read the whole of every value, of any type and in any db."""
        readers = [self._catalog.by_name.get(name) for name in _READERS]
        return (
            self.all_dbs
            and self.grants_all(READ)
            and all(numbers is not None and self._allowed[numbers[0]] for numbers in readers)
        )

    def allows_command(self, number: i64, args: list[bytes]) -> bool:
        if self._allowed[number]:
            return True
        first_args = self._first_args.get(number)
        return first_args is not None and len(args) > 0 and args[0].lower() in first_args

    def rule_for(self, name: bytes) -> bool | None:
        """Whether a rule that names this very command allows it. None if no rule names it."""
        return self._command_rules.get(name)

    def allows_db(self, db: int) -> bool:
        return self.all_dbs or db in self.dbs

    def allows_key(self, key: bytes, needs: i64) -> bool:
        for pattern, granted in self._keys.items():
            if granted & needs == needs and matches(pattern, key):
                return True
        return self.all_keys

    def grants_all(self, access: int) -> bool:
        return self.all_keys or self._keys.get(b"*", 0) & access != 0

    def allows_channel(self, channel: bytes, is_pattern: bool) -> bool:
        """As in Redis, a PSUBSCRIBE pattern is allowed only by a rule with exactly that text."""
        if self.all_channels:
            return True
        if is_pattern:
            return channel in self._channels
        return any(matches(pattern, channel) for pattern in self._channels)

    # Describing the selector as rules

    def command_rules(self) -> list[bytes]:
        changes = [(b"+" if on else b"-") + name for name, on in self._command_rules.items()]
        return [b"+@all" if self._from_all_commands else b"-@all", *changes]

    def key_rules(self) -> list[bytes]:
        if self.all_keys:
            return [b"~*"]
        rules = [_KEY_PREFIXES[granted] + pattern for pattern, granted in self._keys.items()]
        # A plain `~*` would be read back as `allkeys`, which no key rule may follow.
        return [b"%RW~*" if rule == b"~*" else rule for rule in rules]

    def channel_rules(self) -> list[bytes]:
        return [b"&*"] if self.all_channels else [b"&" + pattern for pattern in self._channels]

    def db_rule(self) -> bytes:
        if self.all_dbs:
            return b"alldbs"
        return b"db=" + b",".join([b"%d" % db for db in sorted(self.dbs)]) if self.dbs else b""

    def rules(self) -> list[bytes]:
        """The rules that rebuild this selector.

        `alldbs` is left out, so that Redis can read the rules of a user who has every db.
        """
        reset = [] if self.all_channels else [b"resetchannels"]
        dbs = [] if self.all_dbs else [self.db_rule() or b"resetdbs"]
        return self.key_rules() + reset + self.channel_rules() + dbs + self.command_rules()

    # Applying rules

    def apply(self, rule: bytes) -> None:
        word = rule.lower()
        if word in (b"allkeys", b"~*", b"resetkeys"):
            self.all_keys = word != b"resetkeys"
            self._keys.clear()
        elif word in (b"allchannels", b"&*", b"resetchannels"):
            self.all_channels = word != b"resetchannels"
            self._channels.clear()
        elif word in (b"alldbs", b"resetdbs"):
            self.all_dbs = word == b"alldbs"
            self.dbs = frozenset()
        elif word in (b"allcommands", b"+@all", b"nocommands", b"-@all"):
            self._from_all_commands = word in (b"allcommands", b"+@all")
            self._allowed = [self._from_all_commands] * len(self._allowed)
            self._command_rules.clear()
            self._first_args.clear()
        elif word.startswith(b"db="):
            self.dbs = frozenset([_parse_db(text) for text in word[3:].split(b",")])
            self.all_dbs = False
        elif word[:1] in (b"~", b"%"):
            self._add_keys(rule)
        elif word[:1] == b"&":
            self._add_channels(rule[1:])
        elif word[:1] in (b"+", b"-"):
            self._change_commands(word[1:], word[:1] == b"+")
        else:
            raise RuleError(BAD_SYNTAX)

    def _add_keys(self, rule: bytes) -> None:
        if self.all_keys:
            raise RuleError(_AFTER_STAR % (b"keys", b"keys", b"patterns"))
        found = _KEY_RULE.fullmatch(rule)
        if found is None or not is_one_word(rule):
            raise RuleError(BAD_SYNTAX)
        letters = (found[1] or b"RW").upper()
        granted = (READ if b"R" in letters else 0) | (WRITE if b"W" in letters else 0)
        self._keys[found[2]] = self._keys.get(found[2], 0) | granted

    def _add_channels(self, pattern: bytes) -> None:
        if self.all_channels:
            raise RuleError(_AFTER_STAR % (b"channels", b"channels", b"channels"))
        if not is_one_word(pattern):
            raise RuleError(BAD_SYNTAX)
        self._channels[pattern] = None

    def _change_commands(self, name: bytes, allow: bool) -> None:
        catalog = self._catalog
        is_category = name.startswith(b"@")
        numbers = catalog.by_category.get(name[1:]) if is_category else catalog.by_name.get(name)
        if numbers is None and is_foreign(name):
            numbers = []
        if numbers is None:
            if not allow:
                raise RuleError(UNKNOWN_NAME)
            self._allow_first_arg(name)
        elif is_category:
            for number in numbers:
                self._set_allowed(catalog.by_name[catalog.names[number]], allow)
        else:
            for number in numbers:
                self._command_rules.pop(catalog.names[number], None)
            self._set_allowed(numbers, allow)
        self._command_rules.pop(name, None)
        self._command_rules[name] = allow

    def _set_allowed(self, numbers: list[int], allow: bool) -> None:
        for number in numbers:
            self._allowed[number] = allow
            for arg in self._first_args.pop(number, set()):
                self._command_rules.pop(self._catalog.names[number] + b"|" + arg, None)

    def _allow_first_arg(self, name: bytes) -> None:
        command, _, arg = name.rpartition(b"|")
        numbers = self._catalog.by_name.get(command)
        if numbers is None:
            raise RuleError(UNKNOWN_NAME)
        if b"|" in command:
            raise RuleError(b"Allowing first-arg of a subcommand is not supported")
        if not arg or not is_one_word(arg):
            raise RuleError(BAD_SYNTAX)
        if len(numbers) > 1:
            raise RuleError(UNKNOWN_NAME)
        self._first_args.setdefault(numbers[0], set()).add(arg)


def _parse_db(text: bytes) -> int:
    if not _NUMBER.fullmatch(text):
        raise RuleError(BAD_SYNTAX)
    if len(text) > 20 or not 0 <= int(text) < 2**31:
        raise RuleError(b"The provided database ID is out of range")
    return int(text)

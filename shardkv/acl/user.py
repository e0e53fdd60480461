"""An ACL user: whether it is enabled, its passwords and its selectors."""

import hashlib
import hmac
import re
from typing import Final, final

from shardkv.acl.catalog import Catalog
from shardkv.acl.errors import BAD_SYNTAX, RuleError
from shardkv.acl.selector import Selector, is_one_word

DEFAULT_USER: Final = b"default"

_DIGEST: Final = re.compile(rb"[0-9a-f]{64}")
_BAD_DIGEST: Final = (
    b"The password hash must be exactly 64 characters and contain only lowercase hexadecimal"
    b" characters"
)


@final
class User:
    """`all_channels` says whether a new selector allows every channel (acl-pubsub-default)."""

    def __init__(self, catalog: Catalog, rules: list[bytes], all_channels: bool = False) -> None:
        self._catalog = catalog
        self._reset(all_channels)
        self.apply(rules, all_channels)

    def accepts(self, password: bytes) -> bool:
        """Check a password, in a time that reveals nothing about the stored ones."""
        digest = _digest(password)
        matched = [hmac.compare_digest(digest, known) for known in self.digests]
        return self.enabled and (self.no_password or any(matched))

    def allows_db(self, db: int) -> bool:
        return any(selector.allows_db(db) for selector in self.selectors)

    def dbs_for(self, command: int, args: list[bytes]) -> frozenset[int] | None:
        """The dbs on which the user may run the command of that number. None means all dbs."""
        dbs: frozenset[int] = frozenset()
        for selector in self.selectors:
            if selector.allows_command(command, args):
                if selector.all_dbs:
                    return None
                dbs = dbs | selector.dbs if dbs else selector.dbs
        return dbs

    def allows_channel(self, channel: bytes, is_pattern: bool) -> bool:
        return any(selector.allows_channel(channel, is_pattern) for selector in self.selectors)

    def flags(self) -> list[bytes]:
        no_password = [b"nopass"] if self.no_password else []
        return [b"on" if self.enabled else b"off", *no_password, self._sanitizing]

    def rules(self) -> list[bytes]:
        """The rules that rebuild this user when they are applied to a new one."""
        extras = [b"(" + b" ".join(selector.rules()) + b")" for selector in self.selectors[1:]]
        passwords = [b"#" + digest for digest in self.digests]
        tenant = [b"tenant=" + self.tenant] if self.tenant else []
        return self.flags() + passwords + tenant + self.selectors[0].rules() + extras

    def apply(self, rules: list[bytes], all_channels: bool = False) -> None:
        """Apply rules in order. After a RuleError the user is half changed, and must be dropped."""
        for rule in _join_selectors(rules):
            try:
                self._apply(rule, all_channels)
            except RuleError as error:
                raise RuleError(error.reason, rule) from None
        self.unrestricted: bool = any(selector.is_unrestricted() for selector in self.selectors)
        self.reads_every_key: bool = any(selector.reads_every_key() for selector in self.selectors)

    def _reset(self, all_channels: bool) -> None:
        self.enabled: bool = False
        self.no_password: bool = False
        self.tenant: bytes = b""  # Its name. The user's rules then apply within that tenant.
        self.digests: dict[bytes, None] = {}
        self.selectors: list[Selector] = [Selector(self._catalog, all_channels)]
        # This flag is only reported back: RESTORE payloads are always checked.
        self._sanitizing: bytes = b"sanitize-payload"

    def _apply(self, rule: bytes, all_channels: bool) -> None:
        word = rule.lower()
        if word in (b"on", b"off"):
            self.enabled = word == b"on"
        elif word in (b"sanitize-payload", b"skip-sanitize-payload"):
            self._sanitizing = word
        elif word in (b"nopass", b"resetpass"):
            self.no_password = word == b"nopass"
            self.digests.clear()
        elif word[:1] in (b">", b"#"):
            self.digests[_digest_in(rule)] = None
            self.no_password = False
        elif word[:1] in (b"<", b"!"):
            digest = _digest_in(rule)
            if digest not in self.digests:
                raise RuleError(
                    b"The password you are trying to remove from the user does not exist"
                )
            del self.digests[digest]
        elif word.startswith(b"("):
            selector = Selector(self._catalog, all_channels)
            for part in rule[1:-1].split():
                selector.apply(part)
            self.selectors.append(selector)
        elif word.startswith(b"tenant="):
            if not is_one_word(rule):
                raise RuleError(BAD_SYNTAX)
            self.tenant = rule[len(b"tenant=") :]
        elif word == b"clearselectors":
            del self.selectors[1:]
        elif word == b"reset":
            self._reset(all_channels)
        elif word:
            self.selectors[0].apply(rule)


def password_rules(password: bytes) -> list[bytes]:
    """What `requirepass` does to the default user."""
    return [b"resetpass", b">" + password] if password else [b"nopass"]


def default_user(catalog: Catalog, password: bytes) -> User:
    return User(catalog, [b"on", b"~*", b"&*", b"+@all", *password_rules(password)])


def _digest(password: bytes) -> bytes:
    return hashlib.sha256(password).hexdigest().encode()


def _digest_in(rule: bytes) -> bytes:
    if rule[:1] in (b">", b"<"):
        return _digest(rule[1:])
    if not _DIGEST.fullmatch(rule[1:]):
        raise RuleError(_BAD_DIGEST)
    return rule[1:]


def _join_selectors(words: list[bytes]) -> list[bytes]:
    """Join the words of each parenthesised selector into a single rule."""
    rules: list[bytes] = []
    unclosed: list[bytes] = []
    for word in words:
        if unclosed or word.startswith(b"("):
            unclosed.append(word)
            if word.endswith(b")"):
                rules.append(b" ".join(unclosed))
                unclosed = []
        else:
            rules.append(word)
    if unclosed:
        raise RuleError(b"Unmatched parenthesis in acl selector starting at '%b'." % unclosed[0])
    return rules

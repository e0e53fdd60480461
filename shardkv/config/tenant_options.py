"""A tenant's options, as the `tenant` directive and TENANT SET take them.

Options are kept as canonical text, by name. Parsing raises ValueError, whose text names the
option and never quotes a value, which may be a password.
"""

import hashlib
import re
from difflib import get_close_matches
from typing import Any

from shardkv.config.kinds import (
    DB_FSYNC,
    MAX_DATABASES,
    MAX_WORKERS,
    POLICY,
    AnyText,
    EventClasses,
    Flag,
    Integer,
    Kind,
    Size,
    Word,
)
from shardkv.config.master_address import MasterUrl
from shardkv.config.text import to_bytes

Options = dict[str, str]  # In a change, an empty value restores the option's default.

OWN = "own"
PASSWORD_HASH = "password-hash"
_LONGEST_SOCKET_PATH = 107


class _Digest(Word[str]):
    syntax = "SHA256"

    def read(self, word: str) -> str:
        if not re.fullmatch(r"[0-9a-f]{64}", word.lower()):
            raise ValueError("argument must be a SHA-256 hash, as 64 hexadecimal digits")
        return word.lower()


class _Password(Word[str]):
    syntax = "PASSWORD"

    def read(self, word: str) -> str:
        return hashlib.sha256(to_bytes(word)).hexdigest()


class _SocketPath(AnyText):
    syntax = "PATH"

    def read(self, word: str) -> str:
        if not word.startswith("/") or len(to_bytes(word)) > _LONGEST_SOCKET_PATH:
            raise ValueError(
                f"argument must be an absolute path of at most {_LONGEST_SOCKET_PATH} bytes"
            )
        return super().read(word)


class _DbList(Word[str]):
    syntax = "DB,DB..."

    def read(self, word: str) -> str:
        if not re.fullmatch(r"[0-9]+(,[0-9]+)*", word):
            raise ValueError("argument must be db numbers with commas and no spaces, such as 3,4")
        dbs = [Integer(0, MAX_DATABASES - 1).read(number) for number in word.split(",")]
        if len(set(dbs)) < len(dbs):
            raise ValueError("a db is named twice")
        return word


class WorkerPin(Word[str]):
    syntax = f"N|{OWN}"

    def read(self, word: str) -> str:
        if word.lower() == OWN:
            return OWN
        if not word.isdigit():
            raise ValueError(f"argument must be a worker's number, or {OWN}")
        return str(Integer(0, MAX_WORKERS - 1).read(word))


OPTIONS: dict[str, Word[Any]] = {
    "password": _Password(),
    PASSWORD_HASH: _Digest(),
    "port": Integer(0, 65535),
    "unixsocket": _SocketPath(),
    "databases": Integer(1, MAX_DATABASES),
    "dbs": _DbList(),
    "maxmemory": Size(),
    "maxmemory-policy": POLICY,
    "compression": Flag(),
    "appendfsync": DB_FSYNC,
    "maxclients": Integer(1, 2**32 - 1),
    "weight": Integer(1, 1000),
    "worker": WorkerPin(),
    "replicaof": MasterUrl(),
    "min-replicas-to-write": Integer(0, 2**31 - 1),
    "notify-keyspace-events": EventClasses(),
}


def check_name(name: str) -> str:
    """A name goes into URLs, INFO and metrics, so it has only characters that are safe in all."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError(
            "a tenant's name has 1 to 64 letters, digits, '_', '.' and '-', and starts with a"
            " letter or a digit"
        )
    if name == "default":
        raise ValueError("a tenant cannot be named 'default', which is the host's user")
    return name


def parse_options(words: list[str]) -> Options:
    options: Options = {}
    for word in words:
        given, equals, text = word.partition("=")
        name = given.lower()
        if name not in OPTIONS:
            raise ValueError(_unknown(name, is_pair=bool(equals)))
        kind = OPTIONS[name]
        if not equals:
            raise ValueError(f"{name}: expected {name}={kind.syntax}")
        try:
            value = text and kind.show(kind.read(text))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        options[PASSWORD_HASH if name == "password" else name] = value
    return options


def option_words(options: Options) -> list[str]:
    return [f"{name}={options[name]}" for name in OPTIONS if name in options]


def _unknown(name: str, is_pair: bool) -> str:
    if not is_pair or not re.fullmatch(r"[a-z0-9_-]{1,32}", name):
        return "expected OPTION=VALUE, and a value with spaces needs quotes"
    nearest = get_close_matches(name, OPTIONS, n=1)
    return f"unknown option '{name}'" + (f". Did you mean '{nearest[0]}'?" if nearest else "")


class TenantLines(Kind[dict[str, Options]]):
    """The options that the lines name, by tenant. Several lines for one tenant add up."""

    syntax = "NAME OPTION=VALUE..."

    def parse(self, words: list[str], current: dict[str, Options]) -> dict[str, Options]:
        if words:
            name = check_name(words[0])
            current[name] = current.get(name, {}) | parse_options(words[1:])
        return current

    def lines(self, value: dict[str, Options]) -> list[list[str]]:
        return [[name, *option_words(options)] for name, options in value.items()]

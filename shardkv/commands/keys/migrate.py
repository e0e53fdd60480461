"""MIGRATE: moving keys to another server. As in Redis, nothing else runs until it ends."""

from collections.abc import Iterator
from typing import Final

from shardkv.engine.argspec import secrets_after
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, NO_SCRIPT, REFUSED, WRITE
from shardkv.engine.keyspec import KeySpec, key, keys_after
from shardkv.engine.outbound import Target, refusal
from shardkv.engine.registry import Family
from shardkv.formats.rdb.dump import dump_value
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import format_int, parse_int, parse_int_between
from shardkv.protocol.reply import encode_command
from shardkv.store.value import Entry

command: Final = Family("generic", "keyspace")

_ACCESS: Final = "RW access delete"
_FIRST_OPTION: Final = 5
_OPTION_VALUES: Final = {b"COPY": 0, b"REPLACE": 0, b"AUTH": 1, b"AUTH2": 2}
_DEFAULT_MILLISECONDS: Final = 1000
_MOST_MILLISECONDS: Final = (1 << 31) - 1  # The kernel's poll takes no more.


def _read_options(args: list[bytes]) -> tuple[list[tuple[bytes, list[bytes]]], int]:
    """The options with their values, and the index of the first word that is none, such as KEYS."""
    options: list[tuple[bytes, list[bytes]]] = []
    at = _FIRST_OPTION
    while at < len(args):
        count = _OPTION_VALUES.get(args[at].upper())
        if count is None or at + count >= len(args):
            break
        options.append((args[at].upper(), args[at + 1 : at + 1 + count]))
        at += 1 + count
    return options, at


def _locate_single_key(args: list[bytes]) -> list[tuple[int, str]]:
    return [(3, _ACCESS)] if _read_options(args)[1] >= len(args) else []


def _locate_listed_keys(args: list[bytes]) -> list[tuple[int, str]]:
    return [(at, _ACCESS) for at in range(_read_options(args)[1] + 2, len(args) + 1)]


def _key_specs() -> list[KeySpec]:
    specs = key(_ACCESS, 3) + keys_after(_ACCESS, b"KEYS", _FIRST_OPTION + 1, 1)
    # A password or a key named "keys" must not hide the real keys from access rules.
    specs[0].finder = _locate_single_key
    specs[1].finder = _locate_listed_keys
    return specs


@command(
    "MIGRATE host port key destination-db timeout [COPY] [REPLACE]"
    " [AUTH password | AUTH2 username password] [KEYS key [key ...]]",
    "Moves keys to another server. With KEYS, the third argument is an empty string.",
    arity=-6,
    # A script may be undone and run again, but what it has sent cannot be taken back.
    flags=WRITE | ALSO_READS | NO_SCRIPT,
    keys=_key_specs(),
    secrets=secrets_after({b"auth": 1, b"auth2": 2}, search_from=_FIRST_OPTION + 1),
    categories="dangerous",
    in_tenant=REFUSED,
)
def migrate(call: Call) -> None:
    args = call.args
    options, end = _read_options(args)
    if end < len(args) and args[end].upper() != b"KEYS":
        raise ReplyError(SYNTAX)
    if end < len(args) and len(args[2]):
        raise ReplyError(
            b"ERR When using MIGRATE KEYS option, the key argument must be set to the empty string"
        )
    target = _parse_target(args, [values for _, values in options if values])
    names = args[end + 1 :] if end < len(args) else [args[2]]
    found = [call.db.entry(name) for name in dict.fromkeys(names)]
    entries = [entry for entry in found if entry is not None]
    if not entries:
        call.reply.simple(b"NOKEY")
        return

    words = [word for word, _ in options]
    requests = _restores(entries, call.db.execution.now, b"REPLACE" in words)
    answers: list[bytes] = []
    try:
        call.context.outbound.exchange(target, requests, answers)
    finally:
        if b"COPY" not in words:
            _delete(call, [entries[at].key for at in range(len(answers)) if answers[at] == b"+OK"])
    for answer in answers:
        if answer != b"+OK":
            raise refusal(answer)
    call.reply.ok()


def _parse_target(args: list[bytes], logins: list[list[bytes]]) -> Target:
    milliseconds = parse_int(args[4])
    if milliseconds <= 0:
        milliseconds = _DEFAULT_MILLISECONDS
    preamble = [encode_command(b"AUTH", *logins[-1])] if logins else []
    preamble.append(encode_command(b"SELECT", format_int(parse_int(args[3]))))
    port = parse_int_between(args[1], 1, 65535, b"ERR port must be between 1 and 65535")
    return Target(args[0], port, preamble, min(milliseconds, _MOST_MILLISECONDS) / 1000)


def _restores(entries: list[Entry], now: int, replace: bool) -> Iterator[bytes]:
    """Lifetimes are sent as relative, since the two servers' clocks may differ."""
    for entry in entries:
        lifetime = max(int(entry.deadline) - now, 1) if entry.deadline else 0
        args = [entry.key, format_int(lifetime), dump_value(entry.kind, entry.content)]
        if replace:
            args.append(b"REPLACE")
        yield encode_command(b"RESTORE", *args)


def _delete(call: Call, names: list[bytes]) -> None:
    for name in names:
        call.db.delete(name)
    if names:
        call.log(b"DEL", names)

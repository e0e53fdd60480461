"""The longest common subsequence of two strings."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64, u8

from shardkv.commands.strings.substrings import is_too_long
from shardkv.engine.call import Call
from shardkv.engine.command import READONLY
from shardkv.engine.keyspec import key_range
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_int

command: Final = Family("string", "string")

# Redis's cell size, for the same limit. A cell here is one bit, but the limit also bounds time.
_CELL_BYTES: Final = 4
_BLOCK: Final = 62  # The columns in one word, leaving room for a carry.
_FULL: Final = (1 << _BLOCK) - 1

# Where a common stretch starts in each string, and its length.
Run = tuple[int, int, int]


@command(
    "LCS key1 key2 [LEN] [IDX] [MINMATCHLEN min-match-len] [WITHMATCHLEN]",
    "Finds the longest common subsequence of two strings.",
    arity=-3,
    flags=READONLY,
    keys=key_range("RO access", 1, 2),
)
def lcs(call: Call) -> None:
    try:
        first = call.db.string(call.args[0]) or b""
        second = call.db.string(call.args[1]) or b""
    except ReplyError:
        raise ReplyError(b"ERR The specified keys must contain string values") from None
    options, shortest = _parse_options(call.args)
    if is_too_long(call, (len(first) + 1) * (len(second) + 1) * _CELL_BYTES):
        raise ReplyError(
            b"ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len"
        )
    runs = _common_runs(first, second) if first and second else []
    total = sum(run[2] for run in runs)
    if b"IDX" in options:
        shown = 3 if b"WITHMATCHLEN" in options else 2
        matches = [
            [[at, at + size - 1], [other_at, other_at + size - 1], size][:shown]
            for at, other_at, size in runs
            if size >= shortest
        ]
        call.reply.tree({b"matches": matches, b"len": total})
    elif b"LEN" in options:
        call.reply.integer(total)
    else:
        call.reply.bulk(b"".join([first[at : at + size] for at, _, size in reversed(runs)]))


def _parse_options(args: list[bytes]) -> tuple[set[bytes], int]:
    options: set[bytes] = set()
    shortest = 0
    at = 2
    while at < len(args):
        option = args[at].upper()
        at += 1
        if option == b"MINMATCHLEN" and at < len(args):
            shortest = parse_int(args[at])
            at += 1
        elif option in (b"IDX", b"LEN", b"WITHMATCHLEN"):
            options.add(option)
        else:
            raise ReplyError(SYNTAX)
    if b"IDX" in options and b"LEN" in options:
        raise ReplyError(b"ERR If you want both the length and indexes, please just use IDX.")
    return options, shortest


def _common_runs(first: bytes, second: bytes) -> list[Run]:
    """The matching ranges of one longest subsequence, last first. Ties are broken as in Redis."""
    height: i64 = len(first)
    flat = _flat_steps(first, second)
    runs: list[Run] = []
    row: i64 = len(first) - 1
    column: i64 = len(second) - 1
    while row >= 0 and column >= 0:
        size: i64 = 0
        while row >= 0 and column >= 0 and first[row] == second[column]:
            size += 1
            row -= 1
            column -= 1
        if size:
            runs.append((row + 1, column + 1, size))
        elif flat[column // _BLOCK * height + row] >> column % _BLOCK & 1:
            column -= 1
        else:
            row -= 1
    return runs


def _flat_steps(first: bytes, second: bytes) -> vec[i64]:
    """The usual table of lengths by Hyyrö's bit-parallel method, a block of columns at a time.

    A block has a word for each row, and a bit is set where the length is the same as to its left.
    """
    height: i64 = len(first)
    width: i64 = len(second)
    table = vec[i64]([0] * ((width + _BLOCK - 1) // _BLOCK * height))
    carries = vec[u8]([0] * height)
    places = vec[i64]([0] * 256)
    for start in range(i64(0), width, _BLOCK):
        stop = min(start + _BLOCK, width)
        for column in range(start, stop):
            places[second[column]] |= i64(1) << column - start
        top = start // _BLOCK * height
        flat: i64 = _FULL
        for row in range(height):
            matched = flat & places[first[row]]
            total = flat + matched + i64(carries[row])
            carries[row] = u8(total >> _BLOCK)
            flat = (total | (flat - matched)) & _FULL
            table[top + row] = flat
        for column in range(start, stop):
            places[second[column]] = 0
    return table

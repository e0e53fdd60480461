"""The cursor, options and reply that SCAN, HSCAN, SSCAN and ZSCAN share."""

import re
from typing import Final, final

from mypy_extensions import i64

from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.glob import matches
from shardkv.protocol.numbers import INT64_MAX, as_int, format_int, parse_int
from shardkv.protocol.reply import Reply

_INVALID_CURSOR: Final = b"ERR invalid cursor"
# This is what C's strtoull accepts, as Redis's parser does.
_LAX_CURSOR: Final = re.compile(rb"\s*([+-]?)0*(\d{1,20})")
# It is more than any table holds, and can be multiplied without overflow.
_MOST_COUNT: Final = 1 << 48


def parse_cursor(text: bytes) -> i64:
    """Accept any unsigned 64-bit number. No table is large enough to use its top bit."""
    cursor = as_int(text)
    if cursor is not None:
        if cursor < 0:
            raise ReplyError(_INVALID_CURSOR)
        return cursor
    match = _LAX_CURSOR.fullmatch(text)
    if match is None or int(match[2]) >> 64:
        raise ReplyError(_INVALID_CURSOR)
    return int(match[1] + match[2]) & INT64_MAX


@final
class ScanOptions:
    def __init__(self, args: list[bytes], own_option: bytes = b"") -> None:
        """`args` are those after the cursor. `own_option` is TYPE, NOVALUES or NOSCORES."""
        self.count: i64 = 10
        self.names_only = False
        self.type_name: bytes | None = None  # in lower case
        self.pattern: bytes | None = None
        at: i64 = 0
        while at < len(args):
            option = args[at].upper()
            at += 1
            if option == b"NOVALUES" or option == own_option == b"NOSCORES":
                if option != own_option:
                    raise ReplyError(b"ERR NOVALUES option can only be used in HSCAN")
                self.names_only = True
                continue
            if at == len(args):
                raise ReplyError(SYNTAX)
            if option == b"COUNT":
                count = parse_int(args[at])
                if count < 1:
                    raise ReplyError(SYNTAX)
                self.count = min(count, _MOST_COUNT)
            elif option == b"MATCH":
                self.pattern = None if args[at] == b"*" else args[at]
            elif option == own_option == b"TYPE":
                self.type_name = args[at].lower()
            else:
                raise ReplyError(SYNTAX)
            at += 1

    def accepts(self, name: bytes) -> bool:
        return self.pattern is None or matches(self.pattern, name)


def reply_scan(reply: Reply, cursor: i64, items: list[bytes]) -> None:
    reply.array(2)
    reply.bulk(format_int(cursor))
    reply.bulk_array(items)

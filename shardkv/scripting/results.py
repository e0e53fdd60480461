"""Converting a script's result to a reply.

lua/result.lua returns a string, a number, a boolean or nil as it is. Anything else comes as a tuple
whose first item is a *form*. A table is flattened into a *row* of items, which may take several
such tuples, called pieces. In a row, nil is an escape: the next two items are a *mark* and its
operand, such as _ARRAY and a length.
"""

from typing import Final

from mypy_extensions import i64

from shardkv.protocol.reply import Reply

# The forms.
LAST: Final = 1  # The last piece of a row follows.
MORE: Final = 2
REFUSED: Final = 3  # The script returned an error. Its text and RunError's `counted` follow.
FAILED: Final = 4  # The script raised an error. Its text, `counted` and its source line follow.
ITEMS: Final = 5  # The items of an array of strings and numbers follow.
COMMAND: Final = 6  # The script has not ended. It waits for the reply to the words that follow.
# The marks.
_ARRAY: Final = 7
_MAP: Final = 8
_SET: Final = 9
_STATUS: Final = 10
_ERROR: Final = 11
_DOUBLE: Final = 12
_BIG_NUMBER: Final = 13
_VERBATIM: Final = 14
_NULL: Final = 15

BY_NAME: Final = {
    b"LAST": LAST,
    b"MORE": MORE,
    b"REFUSED": REFUSED,
    b"FAILED": FAILED,
    b"ITEMS": ITEMS,
    b"COMMAND": COMMAND,
    b"ARRAY": _ARRAY,
    b"MAP": _MAP,
    b"SET": _SET,
    b"STATUS": _STATUS,
    b"ERROR": _ERROR,
    b"DOUBLE": _DOUBLE,
    b"BIG_NUMBER": _BIG_NUMBER,
    b"VERBATIM": _VERBATIM,
    b"NULL": _NULL,
}
_ONE_LINE: Final = bytes.maketrans(b"\r\n", b"  ")


def one_line(text: bytes) -> bytes:
    return text.translate(_ONE_LINE)


def write_value(reply: Reply, value: object, has_booleans: bool) -> None:
    """Write a scalar. `has_booleans` is true once the script has called redis.setresp(3)."""
    if isinstance(value, bytes):
        reply.bulk(value)
    elif isinstance(value, bool):
        if has_booleans and reply.resp3:
            reply.raw(b"#t\r\n" if value else b"#f\r\n")
        elif has_booleans or value:
            reply.integer(1 if value else 0)
        else:
            reply.null()
    elif isinstance(value, int):
        reply.integer(value)
    elif isinstance(value, float):
        # A number out of range gives the lowest integer, as Redis's C cast does on x86.
        reply.integer(int(value) if abs(value) < 2.0**63 else -(2**63))
    else:
        reply.null()


def write_piece(reply: Reply, piece: tuple[object, ...], has_booleans: bool) -> None:
    at: i64 = 1
    end: i64 = len(piece)
    while at < end:
        item = piece[at]
        if item is None:
            mark = piece[at + 1]
            assert isinstance(mark, int)
            _write_marked(reply, mark, piece[at + 2])
            at += 3
        else:
            write_value(reply, item, has_booleans)
            at += 1


def _write_marked(reply: Reply, mark: i64, operand: object) -> None:
    if isinstance(operand, bytes):
        _write_text(reply, mark, operand)
    elif isinstance(operand, float):
        reply.double(operand)
    else:
        assert isinstance(operand, int)
        if mark == _ARRAY:
            reply.array(operand)
        elif mark == _MAP:
            reply.map(operand)
        elif mark == _SET:
            reply.set(operand)
        elif mark == _DOUBLE:
            reply.double(float(operand))
        else:
            reply.null()


def _write_text(reply: Reply, mark: i64, text: bytes) -> None:
    if mark == _STATUS:
        reply.simple(one_line(text))
    elif mark == _ERROR:
        reply.error(text)
    elif not reply.resp3:
        reply.bulk(one_line(text) if mark == _BIG_NUMBER else text[4:])
    elif mark == _BIG_NUMBER:
        reply.raw(b"(%b\r\n" % one_line(text))
    else:
        reply.raw(b"=%d\r\n%b\r\n" % (len(text), text))

"""JSON to Lua values, as cjson reads it."""

from librt.vecs import append, pop, vec
from mypy_extensions import i64

from shardkv.scripting.codecs.json_tokens import (
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    END,
    OPEN_ARRAY,
    OPEN_OBJECT,
    STRING,
    Tokens,
)
from shardkv.scripting.outcomes import BadInput
from shardkv.scripting.tables import Builder


def read_json(tokens: Tokens, out: Builder, deepest: i64) -> None:
    """Decode one document into `out`. Raises BadInput or NoRoom.

    It does not recurse, because a script can raise the depth limit.
    """
    # The token that closes the innermost container, its number of values so far, and its position
    # in `out`. `outer` is a stack of the same for the enclosing containers, two numbers for each.
    closer: i64 = END
    size: i64 = 0
    position: i64 = 0
    outer = vec[i64]()
    token = tokens.next()
    while True:
        if token in (OPEN_ARRAY, OPEN_OBJECT):
            if len(outer) >= 2 * deepest:
                raise _too_deep(len(outer) // 2 + 1, tokens)
            outer = append(append(outer, size << 8 | closer), position)
            position = out.begin_array(0) if token == OPEN_ARRAY else out.begin_map(0)
            closer = i64(CLOSE_ARRAY) if token == OPEN_ARRAY else i64(CLOSE_OBJECT)
            size = 0
            token = tokens.next()
            if token != closer:
                token = _past_key(tokens, token, closer)
                continue
        elif tokens.is_value():
            size += 1
            token = tokens.next()
        else:
            raise tokens.unexpected(b"value")
        while token == closer:
            if closer == END:
                return
            out.set_size(position, size)
            outer, position = pop(outer)
            outer, waiting = pop(outer)
            closer, size = waiting & 0xFF, (waiting >> 8) + 1
            token = tokens.next()
        if closer == END:
            raise tokens.unexpected(b"the end")
        if token != COMMA:
            kind = b"array" if closer == CLOSE_ARRAY else b"object"
            raise tokens.unexpected(b"comma or " + kind + b" end")
        token = _past_key(tokens, tokens.next(), closer)


def _past_key(tokens: Tokens, token: i64, closer: i64) -> i64:
    """In an object, skip the key and the colon. Returns the first token of the value."""
    if closer == CLOSE_ARRAY:
        return token
    if token != STRING:
        raise tokens.unexpected(b"object key string")
    if tokens.next() != COLON:
        raise tokens.unexpected(b"colon")
    return tokens.next()


def _too_deep(depth: int, tokens: Tokens) -> BadInput:
    words = (depth, tokens.start + 1)
    return BadInput(b"Found too many nested data structures (%d) at character %d" % words)

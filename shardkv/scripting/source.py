"""What can be learned from a script's text without running it."""

import hashlib
import re
from typing import Final

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.words import split_words

NO_WRITES: Final = 1
ALLOW_OOM: Final = 2
ALLOW_STALE: Final = 4
NO_CLUSTER: Final = 8
ALLOW_CROSS_SLOT_KEYS: Final = 16
FLAGS: Final = {
    b"no-writes": NO_WRITES,
    b"allow-oom": ALLOW_OOM,
    b"allow-stale": ALLOW_STALE,
    b"no-cluster": NO_CLUSTER,
    b"allow-cross-slot-keys": ALLOW_CROSS_SLOT_KEYS,
}
# A script with no shebang declares nothing, so its commands are checked one by one.
UNDECLARED: Final = 32

BAD_NAME: Final = (
    b"Library names can only contain letters, numbers, or underscores(_) "
    b"and must be at least one character long"
)


def sha1hex(text: bytes) -> bytes:
    return hashlib.sha1(text, usedforsecurity=False).hexdigest().encode()


def script_flags(body: bytes) -> int:
    """The flags in an EVAL body's shebang, or UNDECLARED."""
    if not body.startswith(b"#!"):
        return UNDECLARED
    words = _shebang(body, b"ERR Invalid script shebang", b"ERR Invalid engine in script shebang")
    if words[0] != b"#!lua":
        raise ReplyError(b"ERR Unexpected engine in script shebang: " + words[0])
    flags = 0
    for option in words[1:]:
        if not option.startswith(b"flags="):
            raise ReplyError(b"ERR Unknown lua shebang option: " + option)
        names = option.removeprefix(b"flags=")
        for name in names.split(b",") if names else []:
            if name not in FLAGS:
                raise ReplyError(b"ERR Unexpected flag in script shebang: " + name)
            flags |= FLAGS[name]
    return flags


def library_name(code: bytes) -> bytes:
    """The name in a library's shebang."""
    if not code.startswith(b"#!"):
        raise ReplyError(b"ERR Missing library metadata")
    words = _shebang(code, b"ERR Invalid library metadata", b"ERR Invalid library metadata")
    name: bytes | None = None
    for option in words[1:]:
        if option[:5].lower() != b"name=":
            raise ReplyError(b"ERR Invalid metadata value given: " + option)
        if name is not None:
            raise ReplyError(b"ERR Invalid metadata value, name argument was given multiple times")
        name = option[5:]
    if name is None:
        raise ReplyError(b"ERR Library name was not given")
    if not re.fullmatch(rb"\w+", name):
        raise ReplyError(b"ERR " + BAD_NAME)
    engine = words[0][2:]
    if engine.lower() != b"lua":
        raise ReplyError(b"ERR Engine '" + engine + b"' not found")
    return name


def without_shebang(body: bytes) -> bytes:
    """The body without its shebang, which must be valid. Line numbers stay the same."""
    return body[body.index(b"\n") :] if body.startswith(b"#!") else body


def _shebang(text: bytes, if_unended: bytes, if_unbalanced: bytes) -> list[bytes]:
    end = text.find(b"\n")
    if end < 0:
        raise ReplyError(if_unended)
    try:
        return split_words(text[:end])
    except ValueError:
        raise ReplyError(if_unbalanced) from None

"""Messages as bytes: each is its length, then its msgpack. No I/O."""

import struct
from typing import Any, Final, final

import msgpack
from librt.strings import read_i64_le
from mypy_extensions import i64

from shardkv.ipc.messages import KINDS

_CODES: Final[dict[Any, int]] = {kind: code for code, kind in enumerate(KINDS)}
_HEADER_SIZE: Final = 8
_LARGE: Final = 65536
_TEXT: Final = "surrogateescape"  # settings may hold any bytes
_pack_header: Final[Any] = struct.Struct("<q").pack
_unpack: Final[Any] = msgpack.unpackb
_new_message: Final[Any] = tuple.__new__


def _new_packer() -> Any:
    return msgpack.Packer(unicode_errors=_TEXT, buf_size=4096)


@final
class Encoder:
    def __init__(self) -> None:
        self._packer = _new_packer()

    def encode(self, message: Any) -> list[bytes]:
        """The frame, in one piece or two. Raises if msgpack cannot hold the message."""
        body: bytes = self._packer.pack((_CODES[type(message)], message))
        header: bytes = _pack_header(len(body))
        if len(body) < _LARGE:
            return [header + body]
        self._packer = _new_packer()  # the old one would keep its large buffer
        return [header, body]


@final
class Decoder:
    """It keeps nothing but the part of one frame that has yet to be completed."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._missing: i64 = 0  # bytes that the header or the body in `_partial` still lacks
        self._in_body = False

    def feed(self, data: bytes, messages: list[Any]) -> None:
        """Append the messages that `data` completes."""
        at: i64 = 0
        end: i64 = len(data)
        while at < end:
            if self._missing:
                at = self._complete(data, at, messages)
            elif end - at < _HEADER_SIZE:
                self._missing = _HEADER_SIZE
            else:
                size = read_i64_le(data, at)
                at += _HEADER_SIZE
                if size <= end - at:
                    messages.append(_decode(data[at : at + size]))
                    at += size
                else:
                    self._missing = size
                    self._in_body = True

    def _complete(self, data: bytes, at: i64, messages: list[Any]) -> i64:
        """Add to the unfinished header or body, and say where in `data` the rest starts."""
        taken = min(self._missing, i64(len(data)) - at)
        self._partial.extend(data[at : at + taken])
        self._missing -= taken
        if not self._missing:
            whole = self._partial
            self._partial = bytearray()
            self._in_body = not self._in_body
            if self._in_body:
                self._missing = read_i64_le(bytes(whole), 0)
            else:
                messages.append(_decode(whole))
        return at + taken


def _decode(body: Any) -> Any:
    code, fields = _unpack(body, strict_map_key=False, unicode_errors=_TEXT)
    return _new_message(KINDS[code], fields)

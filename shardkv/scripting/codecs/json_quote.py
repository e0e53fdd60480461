"""A string in JSON, escaped as cjson does it."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

_NAMED: Final = dict(zip(b'"\\/\b\f\n\r\t', b'"\\/bfnrt', strict=True))


def _spelling(code: int) -> bytes:
    if code in _NAMED:
        return b"\\%c" % _NAMED[code]
    return b"\\u%04x" % code if code < 32 or code == 127 else b"%c" % code


_SPELLINGS: Final = [_spelling(code) for code in range(256)]
_WIDTHS: Final = bytes([len(spelling) for spelling in _SPELLINGS])


def quoted_size(text: bytes) -> i64:
    widths = _WIDTHS
    size: i64 = 2
    for at in range(i64(len(text))):
        size += i64(widths[i64(text[at])])
    return size


def quoted(text: bytes, size: i64) -> bytes:
    """The text in quotes, with escapes. `size` must be `quoted_size(text)`."""
    widths = _WIDTHS
    out = BytesWriter()
    out.append(ord('"'))
    if size == len(text) + 2:
        out.write(text)
    else:
        for at in range(i64(len(text))):
            code = text[at]
            if widths[i64(code)] == 1:
                out.append(u8(code))
            else:
                out.write(_SPELLINGS[code])
    out.append(ord('"'))
    return out.getvalue()

"""Redis's quoting rules, shared by inline commands, configuration files and MONITOR."""

import re
from typing import Final

# A word is unquoted bytes, then at most one quoted part, which must end the word. Possessive
# repeats keep the match linear in time, and stop `\'` from being read again as a backslash and a
# closing quote.
_WORD: Final = re.compile(
    rb"""([^ \t\r\n"']*+)(?:"((?:[^"\\]++|\\.)*+)"|'((?:[^'\\]++|\\'?+)*+)')?(?:\s+|\Z)""",
    re.DOTALL,
)
_ESCAPE: Final = re.compile(rb"\\(x[0-9a-fA-F]{2}|.)", re.DOTALL)
_NEEDS_ESCAPE: Final = re.compile(rb'[^ -~]|["\\]')
_CONTROLS: Final = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"a": b"\a"}
_ESCAPED: Final = {
    **{bytes([byte]): b"\\x%02x" % byte for byte in range(256)},
    **{control: b"\\" + letter for letter, control in _CONTROLS.items()},
    b'"': b'\\"',
    b"\\": b"\\\\",
}


def split_words(line: bytes) -> list[bytes]:
    """The words of `line`. Raises ValueError on unbalanced quotes."""
    line = line.lstrip()
    words: list[bytes] = []
    position = 0
    while position < len(line):
        found = _WORD.match(line, position)
        if found is None:
            raise ValueError("unbalanced quotes")
        word, double_quoted, single_quoted = found.groups(b"")
        if double_quoted:
            word += _ESCAPE.sub(_unescape, double_quoted)
        elif single_quoted:
            word += single_quoted.replace(b"\\'", b"'")
        words.append(word)
        position = found.end()
    return words


def quote(word: bytes) -> bytes:
    """`word` in double quotes and printable ASCII, as `split_words` reads it back."""
    return b'"' + _NEEDS_ESCAPE.sub(_escape, word) + b'"'


def _unescape(found: re.Match[bytes]) -> bytes:
    code = found[1]
    return bytes([int(code[1:], 16)]) if len(code) == 3 else _CONTROLS.get(code, code)


def _escape(found: re.Match[bytes]) -> bytes:
    return _ESCAPED[found[0]]

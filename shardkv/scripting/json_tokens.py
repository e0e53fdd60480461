"""JSON's tokens, with cjson's leniencies and its names for them."""

import re
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

# Punctuation is its own byte. The other tokens follow.
END: Final = 0
COMMA: Final = ord(",")
COLON: Final = ord(":")
OPEN_ARRAY: Final = ord("[")
CLOSE_ARRAY: Final = ord("]")
OPEN_OBJECT: Final = ord("{")
CLOSE_OBJECT: Final = ord("}")
STRING: Final = 256
NUMBER: Final = 257
BOOLEAN: Final = 258
NULL: Final = 259
_MALFORMED: Final = 260

_NAMES: Final = {
    END: b"T_END",
    COMMA: b"T_COMMA",
    COLON: b"T_COLON",
    OPEN_ARRAY: b"T_ARR_BEGIN",
    CLOSE_ARRAY: b"T_ARR_END",
    OPEN_OBJECT: b"T_OBJ_BEGIN",
    CLOSE_OBJECT: b"T_OBJ_END",
    STRING: b"T_STRING",
    NUMBER: b"T_NUMBER",
    BOOLEAN: b"T_BOOLEAN",
    NULL: b"T_NULL",
}
_UNESCAPED: Final = {
    letter: bytes([meaning])
    for letter, meaning in zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)
}
_UNICODE_ESCAPE: Final = re.compile(
    rb"\\u(?i:(d[89ab][0-9a-f]{2})(?-i:\\u)(d[c-f][0-9a-f]{2})|(?!d[89a-f])([0-9a-f]{4}))"
)
# What C's strtod takes beyond decimals.
_ODD_NUMBER: Final = re.compile(rb"[-+]?(?:0x[0-9a-f]+|infinity|inf|nan)", re.IGNORECASE)
_EXACT_DIGITS: Final = 15


class JsonError(Exception):
    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.text = text


@final
class Tokens:
    def __init__(self, text: bytes, lenient: bool) -> None:
        if len(text) > 1 and (text[0] == END or text[1] == END):
            raise JsonError(b"JSON parser does not support UTF-16 or UTF-32")
        self._text = text
        self._size: i64 = len(text)
        self._lenient = lenient
        self._complaint = b""
        self._at: i64 = 0
        self._kind: i64 = END
        self.start: i64 = 0
        self.value: object = None  # of a string, a number or a boolean

    def next(self) -> i64:
        at = self._at
        code = self._byte(at)
        while code == ord(" ") or code == ord("\n") or code == ord("\t") or code == ord("\r"):
            at += 1
            code = self._byte(at)
        self.start = at
        self._at = at + 1
        self._kind = self._token(code)
        return self._kind

    def unexpected(self, expected: bytes) -> JsonError:
        found = self._complaint or _NAMES[self._kind]
        words = (expected, found, self.start + 1)
        return JsonError(b"Expected %b but found %b at character %d" % words)

    def _byte(self, at: i64) -> i64:
        return i64(self._text[at]) if at < self._size else i64(END)

    def _token(self, code: i64) -> i64:
        if code == ord('"'):
            return self._string()
        if code in (COMMA, COLON, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT, END):
            return code
        if code == ord("n") and self._takes(b"null"):
            return NULL
        if (code == ord("t") and self._takes(b"true")) or (
            code == ord("f") and self._takes(b"false")
        ):
            self.value = code == ord("t")
            return BOOLEAN
        return self._number(code)

    def _takes(self, word: bytes) -> bool:
        after = self.start + len(word)
        if self._text[self.start : after] != word:
            return False
        self._at = after
        return True

    def _malformed(self, complaint: bytes, at: i64) -> i64:
        self._complaint = complaint
        self.start = at
        return _MALFORMED

    def _plain_run(self) -> bytes:
        """A string's bytes up to its end or its next escape."""
        start = at = self._at
        code = self._byte(at)
        while code != ord('"') and code != ord("\\") and code != END:
            at += 1
            code = self._byte(at)
        self._at = at
        return self._text[start:at]

    def _string(self) -> i64:
        text = self._plain_run()
        if self._byte(self._at) == ord("\\"):
            unescaped = BytesWriter()
            unescaped.write(text)
            while self._byte(self._at) == ord("\\"):
                if not self._unescape(unescaped):
                    return _MALFORMED
                unescaped.write(self._plain_run())
            text = unescaped.getvalue()
        if self._byte(self._at) == END:
            return self._malformed(b"unexpected end of string", self._at)
        self._at += 1
        self.value = text
        return STRING

    def _unescape(self, out: BytesWriter) -> bool:
        letter = self._byte(self._at + 1)
        if letter in _UNESCAPED:
            out.write(_UNESCAPED[letter])
            self._at += 2
            return True
        units = _UNICODE_ESCAPE.match(self._text, self._at)
        if units is None:
            kind = b"unicode escape" if letter == ord("u") else b"escape"
            self._malformed(b"invalid " + kind + b" code", self._at)
            return False
        out.write(bytes.fromhex(b"".join(units.groups(b"")).decode()).decode("utf-16-be").encode())
        self._at = units.end()
        return True

    def _after_digits(self, at: i64) -> i64:
        while _is_digit(self._byte(at)):
            at += 1
        return at

    def _number(self, code: i64) -> i64:
        start = self.start
        signed = code == ord("-") or (code == ord("+") and self._lenient)
        first = start + 1 if signed else start
        at = self._after_digits(first)
        before_x = self._byte(at) == ord("x") or self._byte(at) == ord("X")
        if self._lenient and (at == first or before_x) and self._odd_number():
            return NUMBER
        if at == start:
            return self._malformed(b"invalid token", start)
        if not self._lenient and self._byte(first) == ord("0") and (at > first + 1 or before_x):
            return self._malformed(b"invalid number", start)
        whole_end = at
        digits = at - first
        if self._byte(at) == ord("."):
            at = self._after_digits(at + 1)
            digits += at - whole_end - 1
        if digits == 0:
            return self._malformed(b"invalid number", start)
        self._at = self._after_exponent(at)
        if self._at == at and digits <= _EXACT_DIGITS:
            magnitude = self._short_decimal(first, at)
            self.value = -magnitude if code == ord("-") else magnitude
        else:
            self.value = float(self._text[start : self._at])
        return NUMBER

    def _after_exponent(self, at: i64) -> i64:
        if self._byte(at) != ord("e") and self._byte(at) != ord("E"):
            return at
        sign = self._byte(at + 1)
        first = at + 2 if sign == ord("-") or sign == ord("+") else at + 1
        after = self._after_digits(first)
        return after if after > first else at

    def _short_decimal(self, start: i64, end: i64) -> float:
        """Both operands are exact, so the division rounds as strtod does."""
        digits: i64 = 0
        scale: i64 = 0
        for at in range(start, end):
            code = self._byte(at)
            if code == ord("."):
                scale = 1
            else:
                digits = digits * 10 + code - ord("0")
                scale *= 10
        return float(digits) / float(scale) if scale else float(digits)

    def _odd_number(self) -> bool:
        found = _ODD_NUMBER.match(self._text, self.start)
        if found is None:
            return False
        text = found[0].decode()
        try:
            self.value = float.fromhex(text)
        except OverflowError:
            self.value = float("-inf" if text.startswith("-") else "inf")
        self._at = found.end()
        return True


def _is_digit(code: i64) -> bool:
    return code >= ord("0") and code <= ord("9")

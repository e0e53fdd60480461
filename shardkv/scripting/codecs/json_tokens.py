"""A JSON tokenizer that accepts what cjson accepts, and uses cjson's token names in errors."""

import re
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from shardkv.protocol.compare import equal_at
from shardkv.scripting.outcomes import BadInput
from shardkv.scripting.tables import Builder

# The code of a punctuation token is its byte. Other tokens have codes from 256.
END: Final = 0
COMMA: Final = ord(",")
COLON: Final = ord(":")
OPEN_ARRAY: Final = ord("[")
CLOSE_ARRAY: Final = ord("]")
OPEN_OBJECT: Final = ord("{")
CLOSE_OBJECT: Final = ord("}")
STRING: Final = 256
_NUMBER: Final = 257
_BOOLEAN: Final = 258
_NULL: Final = 259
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
    _NUMBER: b"T_NUMBER",
    _BOOLEAN: b"T_BOOLEAN",
    _NULL: b"T_NULL",
}
_MEANINGS: Final = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True))
_UNESCAPED: Final = bytes([_MEANINGS.get(letter, 0) for letter in range(256)])
_UNICODE_ESCAPE: Final = re.compile(
    rb"\\u(?i:(d[89ab][0-9a-f]{2})(?-i:\\u)(d[c-f][0-9a-f]{2})|(?!d[89a-f])([0-9a-f]{4}))"
)
# The numbers other than decimals that C's strtod accepts, and so cjson does.
_ODD_NUMBER: Final = re.compile(rb"[-+]?(?:0x[0-9a-f]+|infinity|inf|nan)", re.IGNORECASE)
_EXACT_DIGITS: Final = 15


@final
class Tokens:
    """Reading a string, a number, a boolean or a null also adds it to `out`."""

    def __init__(self, text: bytes, lenient: bool, out: Builder) -> None:
        self._text = text
        self._size: i64 = len(text)
        self._lenient = lenient
        self._out = out
        self._complaint = b""
        self._at: i64 = 0
        self._kind: i64 = END
        self.start: i64 = 0
        if len(text) > 1 and (text[0] == END or text[1] == END):
            raise BadInput(b"JSON parser does not support UTF-16 or UTF-32")

    def next(self) -> i64:
        at = self._at
        code = self._byte(at)
        while code <= ord(" ") and code in (ord(" "), ord("\n"), ord("\t"), ord("\r")):
            at += 1
            code = self._byte(at)
        self.start = at
        self._at = at + 1
        if code == ord('"'):
            code = self._string()
        elif code not in (COMMA, COLON, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT, END):
            code = self._word(code)
        self._kind = code
        return code

    def is_value(self) -> bool:
        return STRING <= self._kind <= _NULL

    def unexpected(self, expected: bytes) -> BadInput:
        found = self._complaint or _NAMES[self._kind]
        words = (expected, found, self.start + 1)
        return BadInput(b"Expected %b but found %b at character %d" % words)

    def _byte(self, at: i64) -> i64:
        return i64(self._text[at]) if at < self._size else i64(END)

    def _word(self, code: i64) -> i64:
        if code == ord("n") and self._takes(b"null"):
            self._out.add_null()
            return _NULL
        if (code == ord("t") and self._takes(b"true")) or (
            code == ord("f") and self._takes(b"false")
        ):
            self._out.add_boolean(code == ord("t"))
            return _BOOLEAN
        return self._number(code)

    def _takes(self, word: bytes) -> bool:
        after = self.start + len(word)
        if after > self._size or not equal_at(self._text, self.start, word):
            return False
        self._at = after
        return True

    def _malformed(self, complaint: bytes, at: i64) -> i64:
        self._complaint = complaint
        self.start = at
        return _MALFORMED

    def _string(self) -> i64:
        text = self._text
        size = self._size
        start = at = self._at
        while at < size:
            code = text[at]
            if code == ord('"'):
                self._out.add_span(text, start, at)
                self._at = at + 1
                return STRING
            if code == ord("\\") or code == END:
                break
            at += 1
        unescaped = BytesWriter()
        unescaped.write(text[start:at])
        return self._rest_of_string(unescaped, at)

    def _rest_of_string(self, out: BytesWriter, at: i64) -> i64:
        while True:
            code = self._byte(at)
            if code == ord('"'):
                self._out.add_text(out.getvalue())
                self._at = at + 1
                return STRING
            if code == END:
                return self._malformed(b"unexpected end of string", at)
            if code == ord("\\"):
                self._at = at
                if not self._unescape(out):
                    return _MALFORMED
                at = self._at
            else:
                out.append(u8(code))
                at += 1

    def _unescape(self, out: BytesWriter) -> bool:
        letter = self._byte(self._at + 1)
        if _UNESCAPED[letter]:
            out.append(u8(_UNESCAPED[letter]))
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
            return _NUMBER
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
            self._out.add_number(-magnitude if code == ord("-") else magnitude)
        else:
            self._out.add_number(float(self._text[start : self._at]))
        return _NUMBER

    def _after_exponent(self, at: i64) -> i64:
        if self._byte(at) != ord("e") and self._byte(at) != ord("E"):
            return at
        sign = self._byte(at + 1)
        first = at + 2 if sign == ord("-") or sign == ord("+") else at + 1
        after = self._after_digits(first)
        return after if after > first else at

    def _short_decimal(self, start: i64, end: i64) -> float:
        """Parse up to 15 digits. Both operands of the division are exact, so it rounds as strtod
        does.
        """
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
            number = float.fromhex(text)
        except OverflowError:
            number = float("-inf" if text.startswith("-") else "inf")
        self._out.add_number(number)
        self._at = found.end()
        return True


def _is_digit(code: i64) -> bool:
    return code >= ord("0") and code <= ord("9")

"""Recognising a command's options, in any case."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

_LONGEST: Final = 8
_NO_CODE: Final = 0


@final
class Keywords:
    """A few ASCII words of up to eight characters, each with a number other than 0.

    A word is compared as one integer. That is faster than a dict, which must hash each argument.
    """

    def __init__(self, numbers: dict[bytes, int]) -> None:
        self._codes: Final = vec[i64]([_code_of(word) for word in numbers])
        self._numbers: Final = vec[i64](list(numbers.values()))
        assert _NO_CODE not in self._codes and 0 not in self._numbers

    def number_of(self, word: bytes) -> i64:
        """0 if it is none of the words."""
        code = _code_of(word)
        for at in range(len(self._codes)):
            if self._codes[at] == code:
                return self._numbers[at]
        return 0


def _code_of(word: bytes) -> i64:
    """A 1, which marks the length, and then seven bits for each character in upper case."""
    size: i64 = len(word)
    if size > _LONGEST:
        return _NO_CODE
    code: i64 = 1
    for at in range(size):
        character: i64 = word[at]
        if character > 127:
            return _NO_CODE
        code = code << 7 | (character - 32 if 97 <= character <= 122 else character)
    return code

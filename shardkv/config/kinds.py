"""The types of directives that take one word.

Parsing raises ValueError with Redis's reason. A reason never quotes the input, which may be a
password.
"""

import re
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

T = TypeVar("T")

INT_MAX = 2**31 - 1
LONG_MAX = 2**63 - 1
MAX_DATABASES = 65536
MAX_WORKERS = 256
WRONG_COUNT = "wrong number of arguments"

_UNITS = {"": 1, "b": 1, "k": 10**3, "m": 10**6, "g": 10**9, "kb": 2**10, "mb": 2**20, "gb": 2**30}


class Kind(ABC, Generic[T]):
    """How the value of a directive is read and written."""

    syntax: str

    @abstractmethod
    def parse(self, words: list[str], current: T) -> T:
        """The value after a line with these arguments. It may be `current`, changed in place."""

    @abstractmethod
    def lines(self, value: T) -> list[list[str]]:
        """The arguments of each line that it takes to state `value` in a file."""

    def undo_lines(self, earlier: T, value: T) -> list[list[str]]:
        """The lines needed to cancel `earlier`, for a directive whose lines add up."""
        return []

    def show(self, value: T) -> str:
        """The value as CONFIG GET prints it."""
        return " ".join(word for line in self.lines(value) for word in line)


class Word(Kind[T]):
    @abstractmethod
    def read(self, word: str) -> T: ...

    def show(self, value: T) -> str:
        return str(value)

    def parse(self, words: list[str], current: T) -> T:
        if len(words) != 1:
            raise ValueError(WRONG_COUNT)
        return self.read(words[0])

    def lines(self, value: T) -> list[list[str]]:
        return [[self.show(value)]]


class Flag(Word[bool]):
    syntax = "yes|no"

    def read(self, word: str) -> bool:
        if word.lower() not in ("yes", "no"):
            raise ValueError("argument must be 'yes' or 'no'")
        return word.lower() == "yes"

    def show(self, value: bool) -> str:
        return "yes" if value else "no"


class Integer(Word[int]):
    syntax = "N"

    def __init__(self, low: int = 0, high: int = LONG_MAX) -> None:
        self._low = low
        self._high = high

    def read(self, word: str) -> int:
        number = self._number(word)
        if not self._low <= number <= self._high:
            low, high = self.show(self._low), self.show(self._high)
            raise ValueError(f"argument must be between {low} and {high} inclusive")
        return number

    def _number(self, word: str) -> int:
        if (
            not re.fullmatch(r"0|-?[1-9][0-9]{0,18}", word)
            or not ~LONG_MAX <= int(word) <= LONG_MAX
        ):
            raise ValueError("argument couldn't be parsed into an integer")
        return int(word)


class Frequency(Integer):
    """The type of `hz`. As in Redis, a value out of range is clamped and not refused."""

    def read(self, word: str) -> int:
        return min(max(super().read(word), 1), 500)


class Octal(Integer):
    syntax = "OCTAL"

    def _number(self, word: str) -> int:
        if not re.fullmatch(r"[0-7]{0,21}", word):
            raise ValueError("argument couldn't be parsed as an octal number")
        return int(word or "0", 8)

    def show(self, value: int) -> str:
        return f"{value:o}"


class Size(Integer):
    syntax = "SIZE"
    _unreadable = "argument must be a memory value"

    def _number(self, word: str) -> int:
        # As in Redis, no digits mean 0, which is what an unset variable in "${SIZE}mb" gives.
        found = re.fullmatch(r"([0-9]{0,20})([kmg]?b?)", word.lower())
        if found is None:
            raise ValueError(self._unreadable)
        size = int(found[1] or "0") * _UNITS[found[2]]
        return LONG_MAX if LONG_MAX < size < 2**64 else size  # Redis's sizes are unsigned.


class SizeOrPercent(Size):
    """A percentage is kept as a negative number."""

    syntax = "SIZE|N%"
    _unreadable = "argument must be a memory or percent value"

    def read(self, word: str) -> int:
        if not re.fullmatch(r"[0-9]{1,19}%", word):
            return super().read(word)
        if int(word[:-1]) > 100:
            raise ValueError("percentage argument must be less or equal to 100")
        return -int(word[:-1])

    def show(self, value: int) -> str:
        return f"{-value}%" if value < 0 else str(value)


class Choice(Word[str]):
    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.syntax = "|".join(choices)

    def read(self, word: str) -> str:
        if word.lower() not in self.choices:
            listed = ", ".join(self.choices)
            raise ValueError(f"argument(s) must be one of the following: {listed}")
        return word.lower()


class Password(Word[str]):
    syntax = "PASSWORD"

    def read(self, word: str) -> str:
        return word


class AnyText(Word[str]):
    syntax = "TEXT"

    def read(self, word: str) -> str:
        if "\0" in word:
            raise ValueError("argument must not contain a NUL byte")
        return word


class FilePath(AnyText):
    """A path. A relative one is made absolute when the configuration is read."""

    syntax = "PATH"


class Directory(AnyText):
    syntax = "PATH"

    def read(self, word: str) -> str:
        if not word:
            raise ValueError("argument can't be empty")
        return super().read(word)


class FileName(Directory):
    syntax = "NAME"

    def __init__(self, if_empty: str = "") -> None:
        self._if_empty = if_empty

    def read(self, word: str) -> str:
        if "/" in word:
            raise ValueError("argument can't be a path, just a name inside dir")
        return super().read(word or self._if_empty)


class Label(Word[str]):
    syntax = "NAME"

    def read(self, word: str) -> str:
        # INFO separates its fields with these, and has no way to escape them.
        if len(word) > 128 or not word.isprintable() or "," in word or "=" in word:
            raise ValueError("a name has at most 128 printable characters, and no ',' or '='")
        return word


class EventClasses(Word[str]):
    syntax = "LETTERS"
    _ALL = "g$lshzxetd"
    # Redis 8 added a, o, c and the four kinds of channel for subkeys.
    _ORDER = _ALL + "anocKEmSTIV"

    def read(self, word: str) -> str:
        given = set(word.replace("A", self._ALL))
        if not given.issubset(self._ORDER):
            raise ValueError("Invalid event class character. Use 'Ag$lshzxeKEtmdnocaSTIV'.")
        # Redis omits `n`, `o` and `c` after `A`. They are kept here, because this text is also the
        # stored setting, and dropping them would turn those events off.
        letters = "".join(letter for letter in self._ORDER if letter in given)
        return re.sub(f"{re.escape(self._ALL)}a?", "A", letters)


DB_FSYNC = Choice("always", "everysec", "no", "off")
POLICY = Choice(
    "volatile-lru",
    "volatile-lfu",
    "volatile-random",
    "volatile-ttl",
    "volatile-lrm",
    "allkeys-lru",
    "allkeys-lfu",
    "allkeys-random",
    "allkeys-lrm",
    "noeviction",
)

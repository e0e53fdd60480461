"""Converting the arguments of redis.call to a command's name and arguments."""

from typing import Any, Final

from mypy_extensions import i64

from shardkv.protocol.numbers import format_double, format_int
from shardkv.scripting.lua_memory import NoRoom
from shardkv.scripting.outcomes import BadWords

_LARGEST_WHOLE_WORD: Final = 2**62 - 1
_NO_WORDS: Final = b"ERR Please specify at least one argument for this redis lib call"
_NOT_A_WORD: Final = b"ERR Lua redis lib command arguments must be strings or integers"


def passed_words(values: tuple[object, ...], first: i64) -> tuple[bytes, list[bytes]]:
    """The command in `values[first:]`, which Lua passed as arguments. Raises BadWords."""
    count: i64 = len(values) - first - 1
    if count < 0:
        raise BadWords(_NO_WORDS)
    name = _word(values[first])
    args = [name] * count
    for at in range(count):
        args[at] = _word(values[first + 1 + at])
    return name, args


def listed_words(table: Any, count: i64, most_bytes: i64) -> tuple[bytes, list[bytes]]:
    """The command in a Lua table of `count` values.

    Raises BadWords, or NoRoom as soon as the words exceed `most_bytes`.
    """
    words: list[bytes] = []
    size: i64 = 0
    for value in table.values():
        word = _word(value)
        size += len(word)
        if size > most_bytes:
            raise NoRoom
        words.append(word)
    if len(words) < count:  # Iterating over a table skips its nils.
        raise BadWords(_NOT_A_WORD)
    return passed_words(tuple(words), 0)


def _word(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        if -_LARGEST_WHOLE_WORD <= value <= _LARGEST_WHOLE_WORD:
            return format_int(value)
        return format_double(float(value))
    if isinstance(value, float):
        return format_double(value)
    raise BadWords(_NOT_A_WORD)

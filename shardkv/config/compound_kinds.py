"""The types of directives that take several words, or that add up over several lines."""

import re
from typing import Generic

from shardkv.config.kinds import INT_MAX, WRONG_COUNT, AnyText, Choice, Integer, Kind, Size, T, Word
from shardkv.config.text import join_text


def _groups(words: list[str], size: int, complaint: str = WRONG_COUNT) -> list[list[str]]:
    if len(words) % size:
        raise ValueError(complaint)
    return [words[start : start + size] for start in range(0, len(words), size)]


class Addresses(Kind[list[str]]):
    syntax = "ADDRESS..."

    def parse(self, words: list[str], current: list[str]) -> list[str]:
        if len(words) > 16:
            raise ValueError("Too many bind addresses specified.")
        if any(word.startswith("#") or word == "-" for word in words):
            raise ValueError("argument must be an address")
        return [AnyText().read(word) for word in words if word]

    def lines(self, value: list[str]) -> list[list[str]]:
        return [value]


class SavePoints(Kind[list[list[int]]]):
    syntax = "SECONDS CHANGES..."

    def parse(self, words: list[str], current: list[list[int]]) -> list[list[int]]:
        try:
            return [
                [Integer(1).read(seconds), Integer().read(changes)]
                for seconds, changes in _groups(words, 2)
            ]
        except ValueError:
            raise ValueError("Invalid save parameters") from None

    def lines(self, value: list[list[int]]) -> list[list[str]]:
        return [[str(seconds), str(changes)] for seconds, changes in value] or [[]]

    def undo_lines(self, earlier: list[list[int]], value: list[list[int]]) -> list[list[str]]:
        return [[]] if earlier and value else []


class OutputLimits(Kind[dict[str, list[int]]]):
    syntax = "CLASS HARD SOFT SECONDS"

    def parse(self, words: list[str], current: dict[str, list[int]]) -> dict[str, list[int]]:
        place = "in buffer limit configuration."
        for name, hard, soft, seconds in _groups(words, 4, f"Wrong number of arguments {place}"):
            name = name.lower().replace("slave", "replica")
            if name not in current:
                raise ValueError(f"Invalid client class specified {place}")
            try:
                current[name] = [Size().read(hard), Size().read(soft), Integer().read(seconds)]
            except ValueError:
                raise ValueError(f"Error in hard, soft or soft_seconds setting {place}") from None
        return current

    def lines(self, value: dict[str, list[int]]) -> list[list[str]]:
        return [[name, *map(str, limit)] for name, limit in value.items()]

    def show(self, value: dict[str, list[int]]) -> str:
        return super().show(value).replace("replica", "slave")


class Percentiles(Kind[list[str]]):
    """A list of percentiles, each kept as the decimal text that names it in INFO."""

    syntax = "PERCENTILE..."

    def parse(self, words: list[str], current: list[str]) -> list[str]:
        name = "latency-tracking-info-percentiles"
        if not all(re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", w) for w in words):
            raise ValueError(f"Invalid {name} parameters")
        if not all(0 <= float(word) <= 100 for word in words):
            raise ValueError(f"{name} parameters should sit between [0.0,100.0]")
        return [f"{abs(float(word)):f}".rstrip("0").rstrip(".") for word in words]

    def lines(self, value: list[str]) -> list[list[str]]:
        return [value]


class Choices(Kind[str]):
    """Any of a few words, kept in a fixed order with spaces between."""

    def __init__(self, *choices: str) -> None:
        self._choice = Choice(*choices)
        self.syntax = f"{self._choice.syntax}..."

    def parse(self, words: list[str], current: str) -> str:
        given = {self._choice.read(word) for word in words}
        return " ".join(choice for choice in self._choice.choices if choice in given)

    def lines(self, value: str) -> list[list[str]]:
        return [value.split()]


class ShutdownOptions(Choices):
    def __init__(self) -> None:
        super().__init__("default", "save", "nosave", "now", "force", "safe", "failover")

    def parse(self, words: list[str], current: str) -> str:
        given = super().parse(words, current).split()
        if "save" in given and "nosave" in given:
            raise ValueError("shutdown options SAVE and NOSAVE can't be used simultaneously")
        return " ".join(option for option in given if option != "default") or "default"


class PerDatabase(Kind[dict[int, T]], Generic[T]):
    """Pairs of a db and its value. Dbs that are not named keep theirs, and `unset` removes one."""

    def __init__(self, each: Word[T], syntax: str, unset: str) -> None:
        self._each = each
        self._unset = unset
        self.syntax = f"DB {syntax}"

    def parse(self, words: list[str], current: dict[int, T]) -> dict[int, T]:
        for index, word in _groups(words, 2):
            db = Integer(0, INT_MAX).read(index)
            if word.lower() == self._unset or self._each.show(self._each.read(word)) == self._unset:
                current.pop(db, None)
            else:
                current[db] = self._each.read(word)
        return current

    def lines(self, value: dict[int, T]) -> list[list[str]]:
        return [[str(db), self._each.show(value[db])] for db in sorted(value)]

    def undo_lines(self, earlier: dict[int, T], value: dict[int, T]) -> list[list[str]]:
        return [[str(db), self._unset] for db in sorted(earlier) if db not in value]

    def show(self, value: dict[int, T]) -> str:
        return " ".join(join_text(line) for line in self.lines(value))


class Users(Kind[list[list[str]]]):
    """Each user's name and rules. The rules are checked later, by the ACL code."""

    syntax = "NAME RULE..."

    def parse(self, words: list[str], current: list[list[str]]) -> list[list[str]]:
        if words:
            current.append(words)
        return current

    def lines(self, value: list[list[str]]) -> list[list[str]]:
        return sorted(value)


class Renames(Kind[dict[str, str]]):
    syntax = "COMMAND NAME"

    def parse(self, words: list[str], current: dict[str, str]) -> dict[str, str]:
        if len(words) != 2:
            raise ValueError(WRONG_COUNT)
        old, new = words[0].lower(), words[1].lower()
        # A command that has been renamed already goes by its new name.
        command = next((each for each, name in current.items() if name == old), old)
        current[command] = new
        return current

    def lines(self, value: dict[str, str]) -> list[list[str]]:
        return [[command, name] for command, name in value.items()]


class AnyWords(Kind[str]):
    syntax = "TEXT..."

    def parse(self, words: list[str], current: str) -> str:
        return " ".join(" ".join(words).split())

    def lines(self, value: str) -> list[list[str]]:
        return [value.split()]

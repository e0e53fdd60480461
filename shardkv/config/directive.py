"""The description of a directive, and the function that declares one as a field of `Settings`."""

from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from shardkv.config.kinds import Kind, T, Word
from shardkv.config.text import split_text


class Mutability(Enum):
    """When a directive can change."""

    LIVE = "live"
    STARTUP = "start-up"
    PROTECTED = "protected"  # Like STARTUP, but CONFIG SET gives another error.
    UNLISTED = "unlisted"  # CONFIG GET and CONFIG SET do not know it


@dataclass(frozen=True)
class Directive:
    name: str
    kind: Kind[Any]
    default: Any
    help: str = ""
    change: Mutability = Mutability.LIVE
    old_names: tuple[str, ...] = ()
    hidden: bool = False  # CONFIG GET returns it for its exact name, but not for a pattern.
    has_effect: bool = True
    refusal: str = ""  # If set, only the default is accepted, and this is the reason given.

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")

    def parse(self, words: list[str], current: Any) -> Any:
        """Like `Kind.parse`, but one word may also hold all the arguments, as in CONFIG SET."""
        if len(words) == 1 and not isinstance(self.kind, Word):
            words = split_text(words[0])
            if words == [""]:
                words = []  # With no shell in between, `--save ""` arrives with its quotes.
        value = self.kind.parse(words, current)
        if self.refusal and value != self.default:
            raise ValueError(self.refusal)
        return value


def directive(
    kind: Kind[T],
    default: T,
    help: str,
    change: Mutability = Mutability.LIVE,
    *,
    old: str = "",
    hidden: bool = False,
) -> T:
    """A dataclass field that is a directive; it takes its name from the field."""
    declared = Directive("", kind, default, help, change, tuple(old.split()), hidden)
    return field(default_factory=lambda: deepcopy(default), metadata={"directive": declared})

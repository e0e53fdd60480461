"""Splits configuration files and command lines into directives and their arguments."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

from shardkv.config.errors import ConfigError
from shardkv.config.text import split_text, to_text


@dataclass(frozen=True, repr=False)
class Statement:
    place: str
    name: str
    words: list[str]
    line_index: int = -1


def file_statements(source: str, content: bytes) -> Iterator[Statement]:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        raise ConfigError(f"{source}: not a UTF-8 text file. Save it as UTF-8.")
    for index, raw in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines()):
        line = raw.strip()
        if line and not line.startswith(b"#"):
            place = f"{source}:{index + 1}"
            name, *words = _split(place, to_text(line))
            yield Statement(place, name.lower(), words, index)


def flag_statements(arguments: list[str]) -> Iterator[Statement]:
    """Reads `--name value ...`, `--name=value` and the one argument `"--name value"`."""
    place = "command line"
    flags: list[list[str]] = []
    for argument in arguments:
        # A value may start with dashes, so a flag always takes one. Only --save needs none.
        wants_value = bool(flags) and len(flags[-1]) == 1 and flags[-1][0].lower() != "save"
        if argument.startswith("--") and not wants_value:
            assignment = re.fullmatch(r"--([\w-]+)=(.*)", argument, re.DOTALL)
            words = list(assignment.groups()) if assignment else _split(place, argument[2:])
            flags.append(words or [""])
        elif flags:
            flags[-1].append(argument)
        else:
            raise ConfigError(f"{place}: expected [FILE] [--directive value ...]. Try --help.")
    for name, *words in flags:
        yield Statement(place, name.lower(), words)


def _split(place: str, line: str) -> list[str]:
    try:
        return split_text(line)
    except ValueError:
        raise ConfigError(f"{place}: unbalanced quotes") from None

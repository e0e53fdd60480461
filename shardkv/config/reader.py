"""Reads `[redis.conf] [--directive value ...]` as redis-server does."""

import glob
import os
import re
import sys
from collections.abc import Iterable
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from shardkv.config.catalog import BY_NAME, EFFECTIVE, with_values
from shardkv.config.conflicts import conflicts
from shardkv.config.directive import Directive
from shardkv.config.errors import ConfigError
from shardkv.config.kinds import WRONG_COUNT, FilePath, Password
from shardkv.config.settings import Settings
from shardkv.config.statements import Statement, file_statements, flag_statements

MAX_BYTES = 16 * 2**20
MAX_FILES = 1000
MAX_INCLUDE_DEPTH = 16


def read_settings(arguments: list[str]) -> tuple[Settings, list[str]]:
    """The settings, and the names of the given directives that have no effect."""
    flags = list(arguments)
    path = flags.pop(0) if flags and not flags[0].startswith("-") else None
    reader = Reader()
    if path:  # An unset variable in a shell script gives an empty path.
        reader.take_file(path)
    # A lone dash, first or last, means standard input. Straight after a flag it is that flag's
    # value instead.
    if flags[:1] == ["-"] or (flags[-1:] == ["-"] and not flags[-2].startswith("--")):
        flags.pop(0 if flags[0] == "-" else -1)
        reader.take_content("standard input", sys.stdin.buffer.read(MAX_BYTES + 1))
    reader.take(flag_statements(flags))
    settings = reader.settings(os.path.abspath(path) if path else "")
    for name, reason in conflicts(settings):
        raise ConfigError(f"{reader.places[name]}: {name}: {reason}")
    without_effect = list(settings.remembered)
    if subkey_classes := re.sub("[^STIV]", "", settings.notify_keyspace_events):
        without_effect.append(f"{subkey_classes} in notify-keyspace-events")
    return settings, without_effect


class Reader:
    """Gathers directives in the order given."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}  # where each directive was last given
        self._values: dict[str, Any] = {}
        self._open_files: list[str] = []
        self._files_read = 0
        self._bytes_read = 0

    def settings(self, config_file: str = "") -> Settings:
        """What has been read, with absolute paths."""
        values = {**self._values, "dir": os.path.abspath(self._values.get("dir", Settings().dir))}
        for directive in EFFECTIVE:
            if isinstance(directive.kind, FilePath) and values.get(directive.name):
                values[directive.name] = os.path.join(self._base(), values[directive.name])
        defaults = Settings(config_file=config_file, appendonly_given="appendonly" in values)
        return with_values(defaults, values)

    def take_file(self, path: str) -> None:
        self._take_file(path, "")

    def take_content(self, source: str, content: bytes) -> None:
        self._bytes_read += len(content)
        if self._bytes_read > MAX_BYTES:
            raise ConfigError(f"{source}: the configuration is over {MAX_BYTES >> 20} MB")
        self.take(file_statements(source, content))

    def take(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if statement.name == "include":
                self._include(statement)
            elif statement.name in BY_NAME:
                self._set(BY_NAME[statement.name], statement)
            else:
                raise ConfigError(f"{statement.place}: {_unknown(statement)}")

    def _base(self) -> str:
        # Redis changes into `dir`, so that is where relative paths in its files start.
        return os.path.abspath(str(self._values.get("dir", ".")))

    def _set(self, directive: Directive, statement: Statement) -> None:
        name = directive.name
        current = self._values[name] if name in self._values else deepcopy(directive.default)
        try:
            if not statement.words and name != "save" and not directive.refusal:
                raise ValueError(WRONG_COUNT)
            value = directive.parse(statement.words, current)
        except ValueError as error:
            advice = _advice(directive, statement)
            raise ConfigError(f"{statement.place}: {statement.name}: {error}{advice}") from None
        # The first save point replaces the defaults; later ones add to it.
        if name == "save" and value and name in self._values:
            current.extend(value)
        else:
            self._values[name] = value
        self.places[name] = statement.place

    def _include(self, statement: Statement) -> None:
        prefix = f"{statement.place}: include: "
        if len(statement.words) != 1 or "\0" in statement.words[0]:
            raise ConfigError(f"{prefix}expected one path")
        pattern, base = statement.words[0], self._base()
        is_glob = any(char in pattern for char in "*?[")
        for path in sorted(glob.glob(pattern, root_dir=base)) if is_glob else [pattern]:
            self._take_file(os.path.join(base, path), prefix)

    def _take_file(self, path: str, prefix: str) -> None:
        identity = os.path.realpath(path)
        self._files_read += 1
        if identity in self._open_files:
            raise ConfigError(f"{prefix}{path} includes itself")
        if len(self._open_files) > MAX_INCLUDE_DEPTH or self._files_read > MAX_FILES:
            limits = f"{MAX_FILES} files, nested {MAX_INCLUDE_DEPTH} deep"
            raise ConfigError(f"{prefix}too many includes: the limit is {limits}")
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{prefix}cannot read {path}: {error.strerror}") from None
        self._open_files.append(identity)
        self.take_content(path, content)
        self._open_files.pop()


def _advice(directive: Directive, statement: Statement) -> str:
    if directive.refusal:
        return ". Remove it to run without."
    if any(word.startswith("#") for word in statement.words):
        return " (a comment needs a line of its own)"
    return f" (usage: {statement.name} {directive.kind.syntax})"


def _unknown(statement: Statement) -> str:
    name = re.split(r"[^a-z0-9_.-]", statement.name[:64])[0]
    if name != statement.name and name in BY_NAME:
        return f"expected a space after '{name}'"
    nearest = get_close_matches(name, [*BY_NAME, "include"], n=1)
    if not nearest:
        # A word alone on its line is not shown, since it may be the end of a wrapped password.
        return f"unknown directive '{name}'" if name and statement.words else "unknown directive"
    # Nor is a near miss of a password directive, which may be that directive and the password with
    # no space between them.
    secret = nearest[0] in BY_NAME and isinstance(BY_NAME[nearest[0]].kind, Password)
    shown = f" '{name}'" if statement.words and not secret else ""
    return f"unknown directive{shown}. Did you mean '{nearest[0]}'?"

"""CONFIG GET and CONFIG SET."""

from copy import deepcopy
from typing import Any

from shardkv.config.catalog import BY_NAME, value_of, with_values
from shardkv.config.conflicts import conflicts
from shardkv.config.directive import Directive, Mutability
from shardkv.config.errors import ConfigError
from shardkv.config.settings import Settings
from shardkv.config.text import to_bytes, to_text
from shardkv.protocol.glob import matches

_LISTED = {
    name.encode(): directive
    for name, directive in BY_NAME.items()
    if directive.change is not Mutability.UNLISTED
}
_FIXED = {
    Mutability.STARTUP: "can't set immutable config",
    Mutability.PROTECTED: "can't set protected config",
}


def config_get(settings: Settings, patterns: list[bytes]) -> list[tuple[bytes, bytes]]:
    """Each name that a pattern matches, once, with its value."""
    spellings: dict[bytes, bytes] = {}
    for pattern in patterns:
        if pattern.lower() in _LISTED:
            spellings.setdefault(pattern.lower(), pattern)
        elif any(symbol in pattern for symbol in b"*?["):
            for name, directive in _LISTED.items():
                if not directive.hidden and matches(pattern, name, True):
                    spellings.setdefault(name, name)
    return [(spelling, _shown(settings, _LISTED[name])) for name, spelling in spellings.items()]


def config_set(settings: Settings, pairs: list[tuple[bytes, bytes]]) -> Settings:
    """New settings with every change made. The error's text is the reply, without `ERR `."""
    seen: set[bytes] = set()
    for name, text in pairs:
        directive = _LISTED.get(name.lower())
        if directive is None:
            given = to_text(name[:128])
            raise ConfigError(f"Unknown option or number of arguments for CONFIG SET - '{given}'")
        if directive.change in _FIXED and not _is_present(settings, directive, text):
            raise config_failure(to_text(name), _FIXED[directive.change])
        if name.lower() in seen:
            raise config_failure(to_text(name), "duplicate parameter")
        seen.add(name.lower())
    for name, text in pairs:
        directive = _LISTED[name.lower()]
        try:
            settings = with_values(settings, {directive.name: _parse(settings, directive, text)})
        except ValueError as error:
            raise config_failure(to_text(name.lower()), str(error)) from None
    for culprit, reason in conflicts(settings):
        if culprit.encode() in seen:
            raise config_failure(culprit, reason)
    return settings


def _shown(settings: Settings, directive: Directive) -> bytes:
    return to_bytes(directive.kind.show(value_of(settings, directive)))


def _parse(settings: Settings, directive: Directive, text: bytes) -> Any:
    return directive.parse([to_text(text)], deepcopy(value_of(settings, directive)))


def _is_present(settings: Settings, directive: Directive, text: bytes) -> bool:
    try:
        return bool(_parse(settings, directive, text) == value_of(settings, directive))
    except ValueError:
        return False


def config_failure(name: str, reason: str) -> ConfigError:
    return ConfigError(f"CONFIG SET failed (possibly related to argument '{name}') - {reason}")

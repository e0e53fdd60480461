"""Every directive by name, and its value in a `Settings`."""

from dataclasses import fields, replace
from typing import Any

from shardkv.config.directive import Directive, Mutability
from shardkv.config.foreign import INERT, REFUSED
from shardkv.config.settings import Settings

EFFECTIVE: list[Directive] = [
    replace(field.metadata["directive"], name=field.name.replace("_", "-"))
    for field in fields(Settings)
    if field.metadata
]
DIRECTIVES = EFFECTIVE + INERT + REFUSED
BY_NAME = {name: each for each in DIRECTIVES for name in (each.name, *each.old_names)}


def value_of(settings: Settings, directive: Directive) -> Any:
    if directive.has_effect:
        return getattr(settings, directive.attribute)
    return settings.remembered.get(directive.name, directive.default)


def with_values(settings: Settings, values: dict[str, Any]) -> Settings:
    """A copy of `settings` with new values for the named directives."""
    changes: dict[str, Any] = {
        "remembered": dict(settings.remembered),
        "configured": dict(settings.configured),
    }
    for name, value in values.items():
        directive = BY_NAME[name]
        if directive.has_effect:
            changes[directive.attribute] = value
            # A value set at run time replaces the configured one for CONFIG REWRITE. CONFIG SET
            # accepts other directives only with the value that they already have.
            if directive.change is Mutability.LIVE:
                changes["configured"].pop(directive.attribute, None)
        elif not directive.refusal:
            changes["remembered"][directive.name] = value
    return replace(settings, **changes)

"""`shardkv --check-config`: the start-up checks that need no port and no data directory."""

import re

from shardkv.commands.admin.acl import initial_users
from shardkv.config.catalog import value_of
from shardkv.config.compound_kinds import Renames, Users
from shardkv.config.directive import Directive
from shardkv.config.kinds import Password
from shardkv.config.layout import Layout
from shardkv.config.rewrite import differences
from shardkv.config.settings import Settings
from shardkv.config.tenant_options import PASSWORD_HASH, TenantLines
from shardkv.config.text import join_text
from shardkv.engine.registry import commands_by_word, load_commands
from shardkv.net.tls_context import server_context
from shardkv.runtime.log_setup import check_log_file
from shardkv_supervisor.system.listening_sockets import socket_group

_HIDDEN = "(hidden)"


def check_config(settings: Settings, without_effect: list[str]) -> str:
    """List the settings that differ from the defaults. Raises the error that a start would."""
    check_log_file(settings.logfile)
    socket_group(settings, settings.unixsocket)
    if settings.tls_port:
        server_context(settings)
    load_commands()
    commands_by_word(settings.rename_command)
    initial_users(settings, Layout.at_start(settings, {}).tenants)
    lines = [
        join_text([directive.name, *(words or [""])])
        for directive in differences(Settings(), settings)
        if directive.has_effect
        for words in _without_secrets(directive, settings)
    ]
    if without_effect:
        lines.append(f"# These have no effect here: {', '.join(without_effect)}")
    return "\n".join([*lines, "# The configuration is valid."])


def _without_secrets(directive: Directive, settings: Settings) -> list[list[str]]:
    lines = directive.kind.lines(value_of(settings, directive))
    match directive.kind:
        case Password():
            return [[_HIDDEN]]
        case Users():
            return [[name, _HIDDEN] for name, *_ in lines]
        case TenantLines():
            return [
                [re.sub(f"^{PASSWORD_HASH}=.+", f"password={_HIDDEN}", word) for word in line]
                for line in lines
            ]
        case Renames():
            return [[command, name and _HIDDEN] for command, name in lines]
    return lines

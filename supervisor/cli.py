"""The `shardkv` command."""

import gc
import importlib
import os
import signal
import sys
from difflib import get_close_matches

from shardkv.config.catalog import BY_NAME
from shardkv.config.errors import ConfigError
from shardkv.config.reader import read_settings
from shardkv.config.reference import help_text
from shardkv.config.text import to_bytes
from shardkv.runtime.log_setup import check_log_file
from shardkv.version import build, version
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.system.pid1 import leave_init_behind

_OVERVIEW = """\
Examples:
  shardkv                                 Serve ./shardkv-data on port 6379.
  shardkv /etc/redis/redis.conf           Use the file that Redis used.
  shardkv --bind '*' --requirepass WORD   Serve other machines too.
  shardkv --save "" --appendonly no       Keep nothing on disk.
  shardkv tenant add shop --maxmemory 1gb Give an application its own Redis.

Usage:
  shardkv [FILE] [--directive value ...]  Run the server. Flags override FILE.
  shardkv --check-config [FILE] [...]     Check the settings, and exit.
  shardkv tenant add|set|list|remove      Manage a running server's tenants.
  shardkv migrate URL [--tenant NAME]     Move a running Redis in.
  shardkv top                             Show what workers and dbs are doing.
  shardkv backup [OPTIONS] FILE           Save the server, a --tenant or a --db.
  shardkv restore OPTIONS FILE            Load a --tenant or --db from RDB.
  shardkv restore OPTIONS --until TIME    Put one back as it was at TIME.
  shardkv history                         List the times and flushes in reach.
  shardkv check FILE | [--repair] DIR     Verify a backup or a data directory.
  shardkv COMMAND --help                  List a command's options.
  shardkv --help all                      List every directive.
  shardkv --version

Common directives:"""
_COMMON = "port bind requirepass dir appendonly maxmemory workers metrics-port logfile"
# Modules of tools/, each with a main(arguments).
_TOOLS = ("backup", "check", "history", "migrate", "restore", "tenant", "top")
_OWN_WORDS = (*_TOOLS, "--check-config", "--help", "--version")


def main() -> None:
    match sys.argv[1:]:
        case [tool, *arguments] if tool in _TOOLS:
            importlib.import_module(f"shardkv_supervisor.tools.{tool}").main(arguments)
        case ["--help" | "-h", "all"]:
            _show(help_text())
        case ["--help" | "-h", *_] | [*_, "--help"]:
            _show(f"{_OVERVIEW}\n{help_text(_COMMON.split())}")
        case ["--version" | "-v"]:
            print(f"shardkv {version()} ({build()})")
        case arguments:
            try:
                _refuse_misspelling(arguments)
                if "--check-config" in arguments:
                    _check(arguments)
                else:
                    _serve(arguments)
            except (ConfigError, FatalError) as error:
                sys.exit(f"shardkv: {error}")


def _show(text: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error.
    print(text)


def _refuse_misspelling(arguments: list[str]) -> None:
    """A mistyped command would otherwise be reported as a missing file or an unknown directive."""
    word = arguments[0] if arguments else ""
    if word.startswith("-"):
        is_unknown = word not in _OWN_WORDS and word.lstrip("-").lower() not in BY_NAME
    else:
        is_unknown = word.replace("-", "").isalpha() and not os.path.exists(word)
    cutoff = 0.8 if word.startswith("-") else 0.6
    if is_unknown and (nearest := get_close_matches(word.lower(), _OWN_WORDS, 1, cutoff)):
        what = "option" if word.startswith("-") else "command or file"
        raise ConfigError(f"there is no {what} '{word}'. Did you mean '{nearest[0]}'?")


def _check(arguments: list[str]) -> None:
    from shardkv_supervisor.config_check import check_config

    arguments.remove("--check-config")
    sys.stdout.buffer.write(to_bytes(check_config(*read_settings(arguments)) + "\n"))


def _serve(arguments: list[str]) -> None:
    is_first_process = os.getpid() == 1
    if is_first_process:
        leave_init_behind()
    gc.disable()  # Until `Service.run`. Imports make many objects, and hardly any garbage.
    from shardkv_supervisor.launch import serve

    settings, without_effect = read_settings(arguments)
    check_log_file(settings.logfile)
    if is_first_process:
        # Process 1 exits when its child does, so daemonizing would end the container.
        settings = settings.adjusted(daemonize=False)
    serve(settings, without_effect)

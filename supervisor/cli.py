"""The `shardkv` command."""

import importlib
import os
import sys

from shardkv.config.errors import ConfigError
from shardkv.config.reader import help_text, read_settings
from shardkv.version import build, version
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.first_process import leave_init_behind

_USAGE = """\
usage: shardkv [redis.conf] [--directive value ...]
       shardkv top [--help]
       shardkv backup [--db N] FILE
       shardkv restore --db N [--from-db N] [--replace] FILE
       shardkv check [--repair] DIR
       shardkv --help | --version

Runs a Redis-compatible server in the foreground. A flag overrides the file.
"""
# Modules of tools/, each with a main(arguments).
_TOOLS = ("backup", "check", "restore", "top")


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in (["--help"], ["-h"]):
        print(_USAGE, help_text(), sep="\n")
    elif arguments in (["--version"], ["-v"]):
        print(f"shardkv {version()} ({build()})")
    elif arguments and arguments[0] in _TOOLS:
        importlib.import_module(f"shardkv_supervisor.tools.{arguments[0]}").main(arguments[1:])
    else:
        if os.getpid() == 1:
            leave_init_behind()
            arguments += ["--daemonize", "no"]  # that would end the container
        from shardkv_supervisor.launch import serve

        try:
            serve(*read_settings(arguments))
        except (ConfigError, FatalError) as error:
            sys.exit(f"shardkv: {error}")

"""The `shardkv` command."""

import sys

from shardkv.config.errors import ConfigError
from shardkv.config.reader import help_text, read_settings
from shardkv.version import build, version
from shardkv_supervisor.errors import FatalError

_USAGE = """\
usage: shardkv [redis.conf] [--directive value ...]
       shardkv --help | --version

Runs a Redis-compatible server in the foreground. A flag overrides the file.
"""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in (["--help"], ["-h"]):
        print(_USAGE, help_text(), sep="\n")
    elif arguments in (["--version"], ["-v"]):
        print(f"shardkv {version()} ({build()})")
    else:
        from shardkv_supervisor.launch import serve

        try:
            serve(*read_settings(arguments))
        except (ConfigError, FatalError) as error:
            sys.exit(f"shardkv: {error}")

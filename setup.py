"""Builds shardkv, compiling the modules on a command's path with mypyc."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup

COMPILED = [
    "protocol/*.py",
    "store/*.py",
    "acl/*.py",
    "formats/*.py",
    "scripting/*.py",
    "commands/*.py",
    "net/backlog.py",
    "net/board.py",
    "net/client_memory.py",
    "net/connection.py",
    "net/link.py",
    "net/poller.py",
    "net/station.py",
    "proxy/router.py",
    "worker/log.py",
    "worker/shard.py",
    "worker/visitors.py",
]


def wants_compiling() -> bool:
    # An editable install would go on running a stale extension after an edit.
    building_a_wheel = "bdist_wheel" in sys.argv or "build_ext" in sys.argv
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    allowed = os.environ.get("SHARDKV_COMPILE") != "no"
    return building_a_wheel and allowed and has_headers and shutil.which(compiler) is not None


def extensions() -> list[Extension]:
    from mypyc.build import mypycify

    paths = [path for pattern in COMPILED for path in sorted(Path("shardkv").glob(pattern))]
    sources = [str(path) for path in paths if path.name != "__init__.py"]
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    level = os.environ.get("SHARDKV_OPT", "2")
    return mypycify(
        options + sources, opt_level=level, debug_level="0", group_name="shardkv.native"
    )


setup(
    packages=[
        *find_packages(include=["shardkv", "shardkv.*"]),
        "shardkv_supervisor",
        *(f"shardkv_supervisor.{name}" for name in find_packages("supervisor")),
    ],
    # PyPI's supervisord owns the import name `supervisor`.
    package_dir={"shardkv": "shardkv", "shardkv_supervisor": "supervisor"},
    package_data={"": ["*.lua", "py.typed"]},
    ext_modules=extensions() if wants_compiling() else [],
)

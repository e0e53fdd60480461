"""Which shardkv this is."""

import importlib.metadata
import importlib.util
from functools import cache

REDIS_VERSION = "7.4.0"  # clients gate features on it


@cache  # what is installed may change under a running server
def version() -> str:
    return importlib.metadata.version("shardkv")


@cache
def build() -> str:
    spec = importlib.util.find_spec("shardkv.store.table.table")
    return "interpreted" if spec is None or str(spec.origin).endswith(".py") else "compiled"

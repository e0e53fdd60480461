"""Which shardkv this is."""

import importlib.metadata
import importlib.util

REDIS_VERSION = "7.4.0"  # clients gate features on it


def version() -> str:
    return importlib.metadata.version("shardkv")


def build() -> str:
    spec = importlib.util.find_spec("shardkv.store.table")
    return "interpreted" if spec is None or str(spec.origin).endswith(".py") else "compiled"
